"""What an engine's processes cost on a cluster of this machine's nodes, with PostgreSQL.

By default the engine is idle, on 1, 2, 4 and 8 nodes with two run actors each. CPU is a process's own time
over a fixed spell. Its open calls are those that it has made and that have no answer yet, and for a log actor
also those that it holds. Each figure is the largest among the processes of that kind.

With --work it reads their CPU time around fixed work, with every run on another node than the head.
"""

import argparse
import asyncio
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))

import psutil
import ray
from clusters import Nodes, local_nodes
from harness import describe, engine_actor, run_actors, until
from postgres import Postgres

import forerun as fr

CPUS_A_NODE = 2
SETTLE_SECONDS = 4


@fr.step
async def nothing() -> None: ...


@fr.workflow
async def chain(steps: int) -> None:
    for _ in range(steps):
        await nothing()


def together(runs: int, steps: int) -> None:
    async def all_results() -> None:
        await asyncio.gather(*(run.result.aio() for run in await chain.start_many.aio([(steps,)] * runs)))

    asyncio.run(all_results())


def fill_pool(client: Any, size: int) -> None:
    def is_full() -> bool:
        together(4 * size, 1)
        time.sleep(0.3)
        workers = [each for each in run_actors(client).values() if each["pid"] and not each["draining"]]
        return len(workers) >= size

    until(is_full, 120)


def actors_by_role(client: Any) -> dict[str, list[Any]]:
    engine = describe(engine_actor(client, "supervisor"))
    names = {
        "supervisor": ["supervisor"],
        "home log actor": ["log-0"],
        "node's log actor": engine["node_logs"],
        "run actor": list(engine["run_actors"]),
    }
    return {role: [engine_actor(client, name) for name in some] for role, some in names.items() if some}


def process_of(actor: Any) -> psutil.Process:
    return psutil.Process(ray.get(actor.__ray_call__.remote(lambda _: psutil.Process().pid)))


def calls_made(actor: Any) -> int:
    """Ray has no public list of a process's open calls, so this counts the results that it waits for."""

    def count(_: object) -> int:
        references = ray._private.worker.global_worker.core_worker.get_all_reference_counts()
        return sum(not id.startswith(b"f" * 16) for id in references)  # The others are actors' handles.

    return int(ray.get(actor.__ray_call__.remote(count)))


def cpu_ms(processes: list[psutil.Process], work: Callable[[], object]) -> dict[psutil.Process, float]:
    before = {each: sum(each.cpu_times()[:2]) for each in processes}
    work()
    return {each: 1000 * (sum(each.cpu_times()[:2]) - used) for each, used in before.items()}


def show(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def measure_idle(client: Any, nodes: Nodes, port: int | None, counts: list[int], seconds: float) -> None:
    show("nodes", "process", "how many", "ms of CPU a second", "calls made", "calls held", "connections")
    show(*["---"] * 7)
    for count in sorted(counts):  # Nodes are only ever added.
        while len(nodes.ids()) < count:
            nodes.add(cpus=CPUS_A_NODE)
        fill_pool(client, count * CPUS_A_NODE)
        roles = actors_by_role(client)
        processes = {actor: process_of(actor) for actors in roles.values() for actor in actors}
        time.sleep(SETTLE_SECONDS)
        used = cpu_ms(list(processes.values()), lambda: time.sleep(seconds))
        for role, actors in roles.items():
            cpu = max(used[processes[each]] for each in actors) / seconds
            held = max(describe(each)["open_calls"] for each in actors) if "log" in role else ""
            connections = max(
                sum(bool(one.raddr) and one.raddr.port == port for one in processes[each].net_connections())
                for each in actors
            )
            show(count, role, len(actors), f"{cpu:.1f}", max(map(calls_made, actors)), held, connections)


def measure_work(client: Any) -> None:
    fill_pool(client, CPUS_A_NODE)
    roles = {role: list(map(process_of, actors)) for role, actors in actors_by_role(client).items()}
    show("ms of CPU for", *roles)
    show(*["---"] * (len(roles) + 1))
    for what, count, work in (
        ("a one-step run, 4,000 at once", 4000, lambda: together(4000, 1)),
        ("a step, in 400 chains at once", 20_000, lambda: together(400, 50)),
        ("a step, in one chain", 1000, lambda: chain.run(1000)),
        ("a one-step run, alone", 300, lambda: [chain.run(1) for _ in range(300)]),
    ):
        used = cpu_ms([each for some in roles.values() for each in some], work)
        show(what, *(f"{sum(used[each] for each in some) / count:.2g}" for some in roles.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--seconds", type=float, default=10, help="the length of each idle spell")
    parser.add_argument("--work", action="store_true", help="measure runs and steps instead")
    options = parser.parse_args()
    with Postgres() as server, local_nodes() as nodes:
        address = nodes.start(cpus=0 if options.work else CPUS_A_NODE)["RAY_ADDRESS"]
        if options.work:
            nodes.add(cpus=CPUS_A_NODE)
        ray.init(address, log_to_driver=False, logging_level="ERROR")
        try:
            client = fr.init(server.url, address=address, log_actors=1, idle_after=600, add_nodes_after=None)
            if options.work:
                measure_work(client)
            else:
                measure_idle(client, nodes, urlsplit(server.url).port, options.nodes, options.seconds)
        finally:
            fr.shutdown()
            ray.shutdown()


if __name__ == "__main__":
    main()
