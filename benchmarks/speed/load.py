"""Many runs at once, many runs in the store, none at all, and a long stretch of work."""

import asyncio
import time
from functools import partial
from statistics import median
from typing import Any

import workloads
from systems.on_forerun import Forerun, chain
from timing import check

import forerun as fr
from speed.bench import LINEAR, Bench, Measure, elapsed_ms, ratio, results, typical
from speed.usage import cpu_percent, memory_mb, of_the_engine, pool_has_ended


@fr.step
async def work_until(deadline: float) -> float:
    began = time.time()
    await asyncio.sleep(deadline - began)
    return began


@fr.workflow
async def slow(deadline: float) -> float:
    return await work_until(deadline)


async def in_flight(bench: Bench) -> None:
    async def cost(runs: int) -> float:
        """The time to get every run into its step, plus the time to end them all."""
        began = time.time()
        deadline = began + 3 + runs / 500
        last_began = max(await results(await slow.start_many.aio([(deadline,)] * runs)))
        if last_began > deadline:
            raise AssertionError(f"{runs:,} runs were never all in flight at once")
        return (last_began - began + time.time() - deadline) * 1000 / runs

    await typical(lambda: workloads.throughput(Forerun()))
    await bench.scaling("a run, one of {} in flight at once", cost, 1000)


async def ended_runs(bench: Bench) -> None:
    count = bench.size(100_000)
    for _ in range(count // 2000):
        check(await results(await chain.start_many.aio([(0, 1)] * 2000)), [1] * 2000)
    size = sum(path.stat().st_size for path in bench.folder.rglob("*") if path.is_file())
    bench.report("disk for a one-step run", size / count, "bytes")
    costs: dict[str, Measure] = {
        "a one-step run": lambda: workloads.one_step(Forerun()),  # first, so that both have runs to list
        "listing 50 runs": lambda: elapsed_ms(fr.list_runs.aio(limit=50)),
        "listing failed runs": lambda: elapsed_ms(fr.list_runs.aio(status="failed")),
    }
    for what, cost in costs.items():
        growth = await ratio(cost, partial(bench.on_small_store, cost))
        bench.report(f"{what}, with {count:,} ended", await typical(cost), "ms")
        bench.report(f"{what}, over the same in a new store", growth, "x", most=LINEAR)


async def idle(bench: Bench) -> None:
    await workloads.throughput(Forerun())
    import ray

    class BareActor:
        async def start(self) -> None: ...

    bare: Any = ray.remote(BareActor).options(num_cpus=0).remote()
    await bare.start.remote()
    await asyncio.sleep(15)  # Ray's dashboard is still starting
    for when in ("just after work", "once the run actors have ended"):
        shares = await cpu_percent()
        bench.report(f"CPU of the engine, {when}", of_the_engine(shares), "% core", most=3)
        bench.report("CPU of one bare Ray actor meanwhile", shares["BareActor"], "% core")
        bench.report("CPU of Ray's own services meanwhile", shares["Ray"], "% core")
        await pool_has_ended()


async def soak(bench: Bench) -> None:
    deadline, readings = time.monotonic() + bench.soak_minutes * 60, list[float]()
    while time.monotonic() < deadline or len(readings) < 4:
        for workload in workloads.WORKLOADS.values():
            await workload.measure(Forerun())
        readings.append(memory_mb())
    quarter = len(readings) // 4  # caches fill in the first
    early, late = median(readings[quarter : 2 * quarter]), median(readings[-quarter:])
    bench.report(f"memory in the second quarter of {len(readings):,} rounds", early, "MB")
    bench.report("memory in the last quarter", late, "MB")
    bench.report("growth", late / early, "x", most=1.05)
