"""Sources of the programs that the cluster tests submit. Each deletes its files once it has imported them."""

FLOWS = """
import os
from dataclasses import dataclass

import forerun as fr

@dataclass
class Item:
    count: int

@fr.step
async def double(item: Item) -> Item:
    return Item(item.count * 2)

@fr.workflow
async def doubled(item: Item) -> Item:
    return await double(item)
"""

HEAD = """
import asyncio, os, sys, time

import pydantic, ray

import flows
import forerun as fr
from harness import *

class Order(pydantic.BaseModel):
    name: str

@fr.step(num_cpus=1)
def shout(text: str) -> str:
    return text.upper()

@fr.workflow
async def greet(order: Order) -> Order:
    return Order(name=f"hello {order.name}")

@fr.workflow
async def patient(word: str) -> str:
    return await shout(word + await fr.hook("inbox", str))

def forget_files():
    os.remove(__file__)
    os.remove(flows.__file__)

def version(run):
    from forerun.storage.admin.queries import get_run
    return fr.client.setup.current().access.call(get_run, run.id).version

def on(resource, fn):
    return ray.remote(fn).options(resources={resource: 0.01}, num_cpus=0)
"""

SUBMIT_AND_LEAVE = """
if __name__ == "__main__":
    forget_files()
    patient.options(id="same").start(sys.argv[1])
"""

REUSED_WORKERS = """
@fr.step(resources={"far": 1})
def look() -> tuple[int, str]:
    return os.getpid(), os.environ["KEY"]

@fr.step
async def rest() -> None:
    await asyncio.sleep(0.45)  # Ray looks for idle workers to end five times a second.

@fr.workflow(dedicated=True)  # Each run actor has workers of its own.
async def looks() -> list[tuple[int, str]]:
    seen = []
    for _ in range(3):
        seen.append(await look())
        await rest()
    return seen

def pid_of(actor):
    return ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))

if __name__ == "__main__":
    client = fr.init()
    seen = looks.run()
    assert len(set(seen)) == 1 and seen[0][1] == "of up", seen
    driver, = psutil.Process(pid_of(engine_actor(client, "job"))).children()
    client.stop()
    until(lambda: not is_running(driver.pid))
    print("done")
"""

FROM_TASKS = """
def start(name):
    run = greet.options(attributes={"from": "task"}).start(Order(name=name))
    assert run.result(timeout=90) == Order(name=f"hello {name}")
    assert greet.get(run.id) == run
    return run

def start_given(workflow, count):
    try:
        workflow.start({"count": "many"})
    except fr.InvalidArguments:
        run = workflow.start({"count": count})
        return run, run.result(timeout=90).count, run.attributes()

def without_a_store():
    try:
        fr.list_runs()
    except fr.EngineError as error:
        return str(error)

class Sender:
    def send(self, run):
        run.send("inbox", "b")
        return run.result(timeout=90)

if __name__ == "__main__":
    forget_files()
    ray.init(logging_level="ERROR")
    # No engine yet, and no store: the first task starts both, as this program would have.
    run = ray.get(on("far", start).remote("task"))
    assert run.result() == Order(name="hello task")
    assert fr.list_runs(attributes={"from": "task"}) == [run]
    assert version(run) == version(greet.start(Order(name="driver")))

    chosen = flows.doubled.options(id="chosen", attributes={"a": "b"})
    run, *seen = ray.get(on("far", start_given).remote(chosen, 4))
    assert (run.id, run.result(), seen) == ("chosen", flows.Item(8), [8, {"a": "b"}])

    sender = on("far", Sender).remote()
    assert ray.get(sender.send.remote(patient.start("a"))) == "AB"
    assert "no default store" in ray.get(on("far", without_a_store).remote())

    fr.init().stop()
    assert ray.get(on("far", lambda: run.status()).remote()) == "completed"
    assert ray.util.list_named_actors(all_namespaces=True) == []
    print("done")
"""

FAR_HOLDER = """
@fr.step
async def large() -> tuple[str, bytes]:
    import socket
    return socket.gethostname(), b"x" * 1_000_000

@fr.workflow(resources={"far": 0.01})
async def afar() -> tuple[str, int]:
    host, data = await large()
    return host, len(data)

if __name__ == "__main__":
    forget_files()
    assert afar.start().result(timeout=90) == ("elsewhere", 1_000_000)
    fr.init().stop()
    print("done")
"""

FROM_SERVE = """
from ray import serve

@serve.deployment(ray_actor_options={"num_cpus": 0})
class Front:
    async def order(self, name):
        run = await greet.start.aio(Order(name=name))
        return run.id, (await run.result.aio(timeout=90)).name

if __name__ == "__main__":
    forget_files()
    ray.init(logging_level="ERROR")
    client = fr.init(sys.argv[1])
    serve.start(proxy_location="Disabled")
    id, name = serve.run(Front.bind(), route_prefix=None).order.remote("serve").result()
    assert name == fr.get_run(id).result().name == "hello serve"
    serve.shutdown()
    client.stop()
    print("done")
"""

JOB = """
if __name__ == "__main__":
    try:
        patient.start("lost")
    except fr.EngineError as error:
        print(error)
    fr.init(sys.argv[1])
    patient.options(id="job").start("job ")
"""

GROW_AND_SHRINK = """
@fr.step
def burn(stop: str) -> str:
    while not os.path.exists(stop):
        sum(range(100_000))
    return ray.get_runtime_context().get_node_id()

@fr.workflow
async def busy(stop: str) -> str:
    return await burn(stop)

def requests():
    groups = ray.util.placement_group_table().values()
    return [len(each["bundles"]) for each in groups if each["state"] == "PENDING"]

def is_idle(node):
    from ray.autoscaler.v2.sdk import get_cluster_status
    return node in [each.node_id for each in get_cluster_status(os.environ["RAY_ADDRESS"]).idle_nodes]

if __name__ == "__main__":
    # The nodes share this machine's cores with whatever else runs on it.
    client = fr.init(idle_after=1, add_nodes_after=1, busy_share=0.02)
    stop = os.path.abspath("stop")
    runs = busy.start_many([(stop,)] * 8)
    until(lambda: requests() == [3])
    print("wants a node")
    node = until(lambda: marks("added"))[0][0]
    until(lambda: any(each["node"] == node and each["pid"] for each in run_actors(client).values()))

    def lands_there():
        runs.append(busy.start(stop))
        there = [each["pid"] for each in run_actors(client).values() if each["node"] == node]
        return holder_pid(runs[-1]) in there

    until(lands_there)
    until(lambda: not is_idle(node))  # Ray hears of a node's work with its next report
    mark(stop)
    assert len({run.result(timeout=90) for run in runs} | {node}) > 1
    until(lambda: not run_actors(client) and not requests() and is_idle(node))
    client.stop()
"""

LOSE_THE_STORE_S_NODE = """
@fr.step
async def held_up(path: str) -> str:
    await gate(path)
    return "through"

@fr.workflow(resources={"far": 0.01})
async def waits(path: str) -> str:
    return await held_up(path)

def engines():
    return {each["namespace"] for each in ray.util.list_named_actors(all_namespaces=True)}

def node_of(actor):
    return ray.get(actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id()))

if __name__ == "__main__":
    ray.init(logging_level="ERROR")
    others, doomed, path = engines(), sys.argv[2], os.path.abspath("gate")

    client = fr.init(sys.argv[1])
    ray.get(on("doomed", lambda: greet.start(Order(name="x"))).remote())
    assert doomed not in [node_of(engine_actor(client, name)) for name in ("log-0", "supervisor")]
    client.stop()
    fr.shutdown()

    client = fr.init()
    run = ray.get(on("doomed", lambda: waits.start(path)).remote())
    assert node_of(engine_actor(client, "log-0")) == doomed
    orphan, before = holder_pid(run), engines() - others
    print("ready")
    until(lambda: marks("killed"))
    mark(path)
    assert run.result(timeout=90) == "through"
    until(lambda: not is_running(orphan) and not before & engines())
    client.stop()
"""

JOB_WITH_SECRETS = """
import os, sys
from pathlib import Path

import forerun as fr

def look():
    return os.environ["KEY"], [name for name in os.environ if "ONLY_" in name], Path("data.txt").read_text()

class Model:
    def look(self):
        return look()

model = fr.route("model", {"only": fr.candidate(Model)})

@fr.step
def inline():
    return look()

@fr.step(num_cpus=1)
def remote():
    return look()

@fr.workflow
async def curious():
    await fr.hook("inbox")
    return [await inline(), await remote(), await model.look()]

if __name__ == "__main__":
    fr.init(sys.argv[1])
    curious.options(id=sys.argv[2]).start()
    curious.options(id=sys.argv[2] + "-later").start()
"""

OUTSIDER = """
import os, sys

import forerun as fr

@fr.step
def key():
    return os.environ["KEY"]

@fr.workflow
async def whose():
    return await key()

if __name__ == "__main__":
    fr.init(sys.argv[1])
    print(whose.run())
"""

DRAINED = """
@fr.step(retry=fr.Retry(attempts=1))
async def pay(folder: str, turn: int) -> str:
    mark(f"{folder}/payments", fr.run_id(), turn)
    await gate(f"{folder}/go")
    return ray.get_runtime_context().get_node_id()

@fr.workflow
async def pay_twice(folder: str) -> list[str]:
    return [await pay(folder, 1), await pay(folder, 2)]

if __name__ == "__main__":
    client, node, runs = fr.init(), sys.argv[1], []
    client.start()

    def on_the_node():
        return [each for each in run_actors(client).values() if each["node"] == node and each["pid"]]

    def pays_on_the_node():
        runs.append(run := pay_twice.start(os.getcwd()))
        until(lambda: len(marks("payments")) == len(runs))
        return holder_pid(run) in [each["pid"] for each in on_the_node()]

    until(pays_on_the_node)
    print("paying")
    until(lambda: all(each["draining"] for each in on_the_node()))
    newcomers = pay_twice.start_many([(os.getcwd(),)] * 8)
    until(lambda: len(marks("payments")) == len(runs) + 8)
    open("go", "w").close()
    first, second = runs[-1].result()
    assert first == node != second
    assert not any(node in run.result() for run in newcomers)
    client.stop()
"""

ON_A_NODE_S_LOG = """
@fr.step
async def speak(path: str) -> None:
    await fr.emit("first")
    await gate(path)

@fr.workflow(resources={"far": 0.01})
async def afar(path: str) -> str:
    await speak(path)
    await asyncio.sleep(0.2)
    word = await fr.hook("inbox")
    return word + await fr.hook("inbox")

@fr.step(retry=fr.Retry(1))
def fills() -> None:
    from forerun.actors.cluster import memory, memory_guard

    ballast = b"x" * memory_guard.LEAST_VICTIM
    # This stands in for the node's guard, which finds the node far from full.
    memory_guard.Guard(str(memory._folder()), 0, 0).kill_largest([os.getpid()], 0, 0)

@fr.workflow(resources={"far": 0.01})
async def dies_afar() -> str:
    try:
        await fills()
    except fr.StepCrashed as error:
        return str(error)

def node_logs():
    return describe(engine_actor(client, "supervisor"))["node_logs"]

if __name__ == "__main__":
    client, path = fr.init(sys.argv[1]), os.path.abspath("gate")
    run = afar.start(path)
    assert next(iter(run.stream())).value == "first"
    (name,), (holder,) = node_logs(), run_actors(client)
    assert describe(engine_actor(client, name))["holders"] == {holder: 1}
    assert describe(engine_actor(client, "log-0"))["holders"] == {}

    epoch = describe(engine_actor(client, holder), run.id)["token"]
    kill(describe(engine_actor(client, name))["pid"], log_pid(client), supervisor_pid(client))
    run.send("inbox", "a")
    assert describe(engine_actor(client, holder), run.id)["token"] == epoch
    mark(path)
    run.send("inbox", "b")
    assert run.result(timeout=90) == "ab"
    assert "died: out of memory: it held" in dies_afar.run()

    until(lambda: not run_actors(client) and not node_logs())
    until(lambda: name not in [each["name"] for each in ray.util.list_named_actors(all_namespaces=True)])
    client.stop()
    print("done")
"""

SPREADING = """
@fr.step
async def pace(folder: str, turn: int) -> bool:
    mark(f"{folder}/paces", fr.run_id(), turn)
    mark(f"{folder}/on-{ray.get_runtime_context().get_node_id()}")
    await asyncio.sleep(0.3)
    return os.path.exists(f"{folder}/stop")

@fr.workflow
async def walk(folder: str) -> None:
    turn = 0
    while not await pace(folder, turn):
        turn += 1

if __name__ == "__main__":
    client = fr.init(sys.argv[1])
    runs = walk.start_many([(os.getcwd(),)] * 12)
    until(lambda: len({each[0] for each in marks("paces")}) == 12)
    print("under way")
    node = until(lambda: marks("added"))[0][0]
    until(lambda: os.path.exists(f"on-{node}"))
    mark("stop")
    for run in runs:
        run.result(timeout=90)
    client.stop()
"""

CUT_OFF = """
from forerun.errors import StoreUnavailable

@fr.step
async def where(folder: str) -> str:
    mark(f"{folder}/{fr.run_id()}", node := ray.get_runtime_context().get_node_id())
    await gate(f"{folder}/{fr.run_id()}-go")
    return node

@fr.workflow
async def placed(folder: str) -> str:
    return await where(folder)

def lose_store(log):
    def refuse():
        raise StoreUnavailable("no route")

    log._open_log = refuse

def skip_the_lease(supervisor, name):
    supervisor._node_logs.by_name[name].without_store = 3600
    return supervisor._node_logs.cut_off

if __name__ == "__main__":
    client, runs = fr.init(sys.argv[1]), []
    supervisor = engine_actor(client, "supervisor")
    (far,) = [each["NodeID"] for each in ray.nodes() if each["Alive"] and "far" in each["Resources"]]

    def two_on_the_node():
        runs.append(run := placed.start(os.getcwd()))
        until(lambda: marks(run.id))
        time.sleep(0.1)
        return len(afar := [each for each in runs if marks(each.id) == [(far,)]]) == 2 and afar

    quick, slow = until(two_on_the_node)
    (name,) = [each for each in describe(supervisor)["node_logs"] if far[:12] in each]
    ray.get((log := engine_actor(client, name)).__ray_call__.remote(lose_store))
    until(lambda: describe(log)["trouble"])
    until(lambda: ray.get(supervisor.__ray_call__.remote(skip_the_lease, name)))

    mark(f"{quick.id}-go")
    assert quick.result(timeout=90) != far
    assert len(marks(slow.id)) == 1  # Its body is in flight, so it has stayed.
    mark(f"{slow.id}-go")
    assert slow.result(timeout=90) != far
    until(lambda: far not in {each["node"] for each in run_actors(client).values()})

    ray.get(log.__ray_call__.remote(lambda log: delattr(log, "_open_log")))
    until(lambda: not describe(supervisor)["cut_off"])
    for run in runs:
        mark(f"{run.id}-go")
    client.stop()
    print("done")
"""
