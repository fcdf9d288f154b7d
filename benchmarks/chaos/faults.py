"""What goes wrong. Each function returns once its fault is over, and says what it saw."""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import chaos_flows as flows
import ray
from callers import Callers
from clusters import Nodes
from harness import describe, engine_actor, is_running, kill, paused, run_actors, until
from hosts import LOOPBACK, Host, Network
from judge import Effects, Stale
from postgres import Postgres
from postgres_failover import ask
from ray_hosts import starting_on

import forerun as fr
from forerun.actors.cluster.address import node_log_name
from forerun.storage.model.messages import Drain, Evict

HOMES = ["log-0", "log-1"]
PATIENCE = 180.0


def url_of(servers: list[Postgres]) -> str:
    places = ",".join(f"{each.host.address}:{each.port}" for each in servers)
    return f"{servers[0].url.partition('@')[0]}@{places}/postgres"


@dataclass
class Scene:
    folder: Path
    dice: random.Random
    nodes: Nodes
    network: Network | None
    servers: list[Postgres]  # the primary, and any standby
    callers: Callers
    effects: Effects
    crowd: int
    client: Any = None
    hosts: dict[str, Host] = field(default_factory=dict)  # by node
    stale: list[Stale] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    recoveries: list[tuple[str, float, float]] = field(default_factory=list)  # what, seconds, target
    numbers: Iterator[int] = field(default_factory=itertools.count)

    def __post_init__(self) -> None:
        self.here = self.network.here if self.network else LOOPBACK  # The head and the callers share it.
        self.server = self.servers[0]

    def add_node(self) -> None:
        with starting_on(host := self.network.add_host() if self.network else LOOPBACK):
            self.hosts[self.nodes.add()] = host

    def replace_lost_nodes(self) -> None:
        """Ray may give a node up some seconds after its partition has healed."""
        for node in {each["NodeID"] for each in ray.nodes() if not each["Alive"]} & {*self.nodes.ids()}:
            self.nodes.kill(node)
            self.add_node()

    def start_cluster(self) -> None:
        with starting_on(self.here):
            address = self.nodes.start()["RAY_ADDRESS"]
        self.hosts = {self.nodes.ids()[0]: self.here}
        self.add_node()
        self.add_node()
        ray.init(address, log_to_driver=False, logging_level="ERROR")
        self.client = fr.init(
            url_of(self.servers),
            address=address,  # Without it, nodes that are this process's children count as its own Ray.
            log_actors=len(HOMES),
            add_nodes_after=None,
        )
        self.client.start()

    def leave_cluster(self) -> None:
        fr.shutdown()
        ray.shutdown()

    def actor(self, name: str) -> Any:
        return engine_actor(self.client, name)

    def pid(self, name: str) -> int:
        return until(lambda: is_running(pid := describe(self.actor(name))["pid"]) and pid)

    def log_of(self, node: str) -> str:
        """Empty for the head, whose run actors use the home logs."""
        return node_log_name(node, self.nodes.ids()[0])

    def any_log(self) -> str:
        of_nodes = filter(None, (self.log_of(each["node"]) for each in self.holders().values()))
        return self.dice.choice([*HOMES, *sorted(set(of_nodes))])

    def holders(self) -> dict[int, dict[str, Any]]:
        """The shared pools' live actors, by process id."""
        members = [{**each, "name": name} for name, each in run_actors(self.client).items()]
        shared = [each for each in members if each["pid"] and "/" not in each["pool"]]
        return {each["pid"]: each for each in shared if is_running(each["pid"]) and not each["draining"]}


class Pacers:
    """Runs that never let go of their holder, and so show how long a fault stops them."""

    def __init__(self, scene: Scene) -> None:
        self._scene, self._ids = scene, list[str]()
        self.group = f"pacer{next(scene.numbers)}"

    def add(self, count: int, pause: float = 0.1) -> None:
        for _ in range(count):
            self._ids.append(id := f"{self.group}-{len(self._ids)}")
            self._scene.callers.start(id, flows.pacer, str(self._scene.folder), pause)
        until(lambda: all(self._scene.effects.by_run()[id] for id in self._ids), PATIENCE)

    def on(self, *pids: int) -> list[str]:
        effects = self._scene.effects.by_run()
        return [id for id in self._ids if effects[id][-1].pid in pids]

    def holder(self, fits: Callable[[dict[str, Any]], bool] = bool) -> dict[str, Any]:
        """One that has pacers, in a pool that has others to take them."""

        def attempt() -> dict[str, Any] | None:
            self._scene.replace_lost_nodes()
            holders = self._scene.holders()
            if len(self._ids) < 60:
                self.add(3)
            found = [each for pid, each in holders.items() if fits(each) and self.on(pid)]
            pools = [each["pool"] for each in holders.values()]  # All the pacers are in one of these.
            if found and pools.count(found[0]["pool"]) > 1:
                return self._scene.dice.choice(found)
            time.sleep(0.5)
            return None

        return until(attempt, PATIENCE)

    def holder_on_a_worker(self) -> dict[str, Any]:
        return self.holder(lambda each: each["node"] in self._scene.nodes.ids()[1:])

    def moved(self, ids: list[str], *pids: int) -> float:
        """When the last of them began a step in a process other than these."""

        def first_elsewhere(id: str) -> float | None:
            effects = self._scene.effects.by_run()[id]
            left = max(each.at for each in effects if each.pid in pids)
            return next((each.at for each in effects if each.at > left), None)

        return max(until(lambda id=id: first_elsewhere(id), PATIENCE) for id in ids)

    def check_no_repeats(self, ids: list[str], pid: int, though: str) -> None:
        """Looks at their steps from the first in that process."""
        for id in ids:
            since = itertools.dropwhile(lambda each: each.pid != pid, self._scene.effects.by_run()[id])
            if len(steps := [each.step for each in since]) != len(set(steps)):
                self._scene.faults.append(f"{id} repeated a step, though {though}")

    def stop(self) -> None:
        (self._scene.folder / f"stop-{self.group}").touch()

    def all_move(self) -> None:
        """Waits until each has gone further than it could without a commit."""
        effects = self._scene.effects.by_run
        goal = {id: len(effects()[id]) + flows.DEPTH + 2 for id in self._ids}
        until(lambda: all(len(effects()[id]) >= count for id, count in goal.items()), PATIENCE)


@contextmanager
def pacing(scene: Scene) -> Iterator[Pacers]:
    pacers = Pacers(scene)
    try:
        yield pacers
        pacers.all_move()
    finally:
        pacers.stop()


def kill_run_actor(scene: Scene) -> str:
    with pacing(scene) as pacers:
        pid = pacers.holder()["pid"]
        held, began = pacers.on(pid), time.time()
        kill(pid)
        seconds = pacers.moved(held, pid) - began
    scene.recoveries.append(("a killed actor's runs move", seconds, 2))
    return f"its runs moved after {seconds:.2f} s"


def kill_log_actor(scene: Scene) -> str:
    with pacing(scene) as pacers:
        pacers.add(6)
        kill(scene.pid(name := scene.any_log()))
    return name


def kill_node_log_actor(scene: Scene) -> str:
    with pacing(scene) as pacers:
        holder = pacers.holder_on_a_worker()
        kill(scene.pid(name := scene.log_of(holder["node"])))
    return name


def kill_router(scene: Scene) -> str:
    router = fr.router(flows.model).actor()
    kill(before := describe(router)["pid"])
    until(lambda: describe(router)["pid"] != before)
    return "it restarted"


def kill_supervisor(scene: Scene) -> str:
    with pacing(scene) as pacers:
        pid = pacers.holder()["pid"]
        held, began = pacers.on(pid), time.time()
        kill(scene.pid("supervisor"), pid)
        return f"with a run actor, whose runs moved after {pacers.moved(held, pid) - began:.2f} s"


def kill_node(scene: Scene) -> str:
    with pacing(scene) as pacers:
        holder = pacers.holder_on_a_worker()
        held = pacers.on(holder["pid"])
        scene.nodes.kill(node := holder["node"])
        until(lambda: not any(each["Alive"] for each in ray.nodes() if each["NodeID"] == node))
        noticed = time.time()
        seconds = max(pacers.moved(held, holder["pid"]) - noticed, 0)
    scene.add_node()
    scene.recoveries.append(("a lost node's runs move, after Ray notices", seconds, 5))
    return f"its runs moved {seconds:.2f} s after Ray noticed"


def drain_node(scene: Scene) -> str:
    with pacing(scene) as pacers:
        holder = pacers.holder_on_a_worker()
        held, pid = pacers.on(holder["pid"]), holder["pid"]
        scene.nodes.drain(holder["node"])
        drained = time.time()
        seconds = max(pacers.moved(held, pid) - drained, 0)
        until(lambda: not is_running(pid))
        pacers.check_no_repeats(held, pid, "its node was only drained")
        scene.nodes.kill(holder["node"])
    scene.add_node()
    return f"its runs moved after {seconds:.2f} s"


def resume_stale_holder(scene: Scene) -> str:
    """The supervisor would also kill it. This gives only its order, so the holder lives to go on."""
    with pacing(scene) as pacers:
        holder = pacers.holder()
        pid, actor = holder["pid"], scene.actor(holder["name"])
        logs = [*filter(None, [scene.log_of(holder["node"])]), *HOMES]
        with ExitStack() as silence:
            with paused(pid):
                held = pacers.on(pid)
                kill(*map(scene.pid, logs))  # so that the news can't be waiting for it when it wakes
                log_pids = [scene.pid(name) for name in logs]
                for name in logs:
                    log, order = scene.actor(name), (Evict if name in HOMES else Drain)(holder["name"])
                    until(lambda log=log, order=order: ray.get(log.order.remote(order)))
                pacers.moved(held, pid)
                for log_pid in log_pids:
                    silence.enter_context(paused(log_pid))
                resumed = time.time()
            time.sleep(1)  # long enough for ten steps
        with suppress(ray.exceptions.RayActorError):  # a slow takeover outlasts its lease
            until(lambda: not ray.get(actor.runs.remote()))
            time.sleep(0.5)
        lived = is_running(pid)
        kill(pid)
    scene.stale.append(Stale(pid, resumed, time.time()))
    effects = scene.effects.by_run()
    most = max(sum(each.pid == pid and each.at >= resumed for each in effects[id]) for id in held)
    return f"it {'went on' if lived else 'was ended'}, and started at most {most} steps of a run"


def freeze_holder(scene: Scene) -> str:
    with pacing(scene) as pacers:
        pid, began = pacers.holder()["pid"], time.time()
        with paused(pid):
            seconds = pacers.moved(pacers.on(pid), pid) - began
            resumed = time.time()
        until(lambda: not is_running(pid))
    scene.stale.append(Stale(pid, resumed, time.time()))
    return f"its lease ran out, and its runs moved after {seconds:.2f} s"


def pause_log_actor(scene: Scene) -> str:
    with pacing(scene) as pacers:
        pacers.add(6)
        with paused(scene.pid(name := scene.any_log())):
            time.sleep(2)
    return name


def freeze_log_actor(scene: Scene) -> str:
    with pacing(scene) as pacers:
        pacers.add(12)
        began = time.time()
        with paused(pid := scene.pid(name := scene.any_log())):
            until(lambda: not is_running(pid))
    return f"{name} was replaced, and runs moved after {time.time() - began:.2f} s"


def crash_postgres(scene: Scene) -> str:
    with pacing(scene) as pacers:
        pacers.add(6)
        scene.server.crash()
        time.sleep(scene.dice.uniform(0.5, 3))
        scene.server.restart()
    return "it restarted"


def crash_postgres_in_takeover(scene: Scene) -> str:
    with pacing(scene) as pacers:
        pacers.add(scene.crowd, pause=0.5)
        pids = until(lambda: list(scene.holders()))
        held = pacers.on(*pids)
        kill(*pids)
        scene.server.restart()  # once while they are being released, and once as they begin to move
        until(lambda: len(pacers.on(*pids)) < len(held), PATIENCE)
        scene.server.crash()
        waiting = len(pacers.on(*pids))
        scene.server.restart()
        pacers.moved(held, *pids)
    return f"{len(held)} runs lost their holders, and {waiting} had not yet moved at the second crash"


def fail_over_postgres(scene: Scene) -> str:
    """On the test network the primary's host falls silent first, so nobody is told that it has gone."""
    with pacing(scene) as pacers, ExitStack() as silence:
        pacers.add(6)
        old, scene.server = scene.servers
        until(lambda: ask(old, "SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'"))
        if scene.network:
            others = [*scene.hosts.values(), scene.server.host]
            silence.enter_context(scene.network.cut(*((old.host, each) for each in others)))
        old.crash()
        assert ask(scene.server, "SELECT pg_promote()")
        promoted = time.time()
        pacers.all_move()
        return f"runs went on {time.time() - promoted:.2f} s after the standby's promotion"


def replace_cluster(scene: Scene) -> str:
    with pacing(scene) as pacers:
        pacers.add(6)
        scene.callers.pause()
        scene.leave_cluster()
        pacers.all_move()  # the engine outlives its submitter
        scene.nodes.destroy()
        scene.start_cluster()
        scene.callers.resume()
    return "a new one took over"


SHORT = [
    kill_run_actor,
    kill_log_actor,
    kill_node_log_actor,
    kill_router,
    kill_supervisor,
    kill_node,
    resume_stale_holder,
    pause_log_actor,
    crash_postgres_in_takeover,
]
FULL = [
    *SHORT,
    kill_run_actor,
    kill_run_actor,
    kill_log_actor,
    kill_node,
    freeze_holder,
    freeze_log_actor,
    crash_postgres,
    drain_node,
    fail_over_postgres,
]
