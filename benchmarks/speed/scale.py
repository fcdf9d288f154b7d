"""The CPU that each kind of process spends on PostgreSQL, from which a large cluster's limits follow."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Awaitable
from pathlib import Path

from systems.on_forerun import chain

import forerun as fr
from speed.bench import Bench, results
from speed.usage import cpu_seconds

POOL = 8
ROLES = {
    "LogActor": "log actor",
    "RunActor": "run actors",
    "Supervisor": "supervisor",
    "PostgreSQL": "PostgreSQL",
}


async def _cost(work: Awaitable[object]) -> dict[str, float]:
    """In ms of CPU."""
    before = cpu_seconds()
    await work
    used = cpu_seconds() - before
    return {title: used[role] * 1000 for role, title in ROLES.items()}


async def _together(runs: int, steps: int) -> None:
    await results(await chain.start_many.aio([(0, steps)] * runs))


async def _in_turn(runs: int) -> None:
    for _ in range(runs):
        await chain.run.aio(0, 1)


async def actor_costs(bench: Bench) -> None:
    sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/support"))
    from postgres import Postgres

    fr.shutdown()
    os.environ["FORERUN_SOCKETS"] = "0"  # as between nodes
    with Postgres() as server, contextlib.ExitStack() as stack:
        stack.callback(fr.shutdown)
        fr.init(server.url, pool_size=POOL, log_actors=1, idle_after=600, dashboard=False)
        for _ in range(4):  # until the pool is full
            await _together(500, 5)
            await asyncio.sleep(3)
        for what, count, work in (
            ("a one-step run, 4,000 at once", 4000, lambda: _together(4000, 1)),
            ("a step, in 400 chains at once", 20_000, lambda: _together(400, 50)),
            ("a one-step run, alone", 300, lambda: _in_turn(300)),
            ("an idle run actor's second", POOL * 10, lambda: asyncio.sleep(10)),
        ):
            for role, spent in (await _cost(work())).items():
                bench.report(f"{what}: {role}", spent / count, "ms CPU")
