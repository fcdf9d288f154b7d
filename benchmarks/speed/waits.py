"""Messages, suspensions and timers."""

import asyncio
import time
from datetime import UTC, datetime
from functools import partial
from statistics import median

import workloads
from systems.on_forerun import Forerun, add_one
from timing import check, timed

import forerun as fr
from speed.bench import FLAT, Bench, all_parked, elapsed_ms, ratio, results, typical
from speed.usage import cpu_percent, memory_mb, of_the_engine, pool_has_ended


@fr.step
async def read_clock() -> float:
    return time.time()


@fr.workflow
async def chain_with_hook(steps: int) -> int:
    value = 0
    async with fr.hook("unused", int):
        for _ in range(steps):
            value = await add_one(value)
    return value


@fr.workflow
async def ask(number: int) -> int:
    answer: int = await fr.suspend({"add to": number}, {"type": "integer"})
    return number + answer


@fr.workflow
async def seconds_late(due: float) -> float:
    await fr.sleep(datetime.fromtimestamp(due, UTC))
    return await read_clock() - due


async def message(bench: Bench) -> None:
    await bench.in_round_trips("message to result", await typical(lambda: workloads.message(Forerun()), 3), 6)


async def unawaited_hook(bench: Bench) -> None:
    slowdown = await ratio(
        lambda: timed(chain_with_hook.run.aio(300), 300), lambda: timed(Forerun().chain(0, 300), 300)
    )
    bench.report("a chain with an unawaited hook, over one without", slowdown, "x", most=1.1)


async def suspended(bench: Bench) -> None:
    count = bench.size(10_000)
    fr.init(bench.store).start()
    await asyncio.sleep(15)  # Ray's dashboard is still starting
    idle_cpu = of_the_engine(await cpu_percent())
    # The pool's own memory isn't the runs', and each code version has its own pool.
    await typical(lambda: elapsed_ms(lateness([time.time()] * 100)), 6)
    memory = memory_mb()
    sample = []
    for first in range(0, count, 1000):
        runs = await ask.start_many.aio((number,) for number in range(first, first + 1000))
        sample += runs[::100]
    await all_parked()
    what = f"{count:,} suspended runs"
    bench.report(f"{what}: memory added", memory_mb() - memory, "MB", most=200 if bench.large else None)
    holding = sum([await run.actor.aio() is not None for run in sample])
    bench.report(f"{what}: of {len(sample):,} sampled, holding an actor", holding, "runs", most=0)
    await pool_has_ended()  # as at the first reading
    bench.report(f"{what}: CPU added", of_the_engine(await cpu_percent()) - idle_cpu, "% core", most=1)
    await sample[1].answer.aio((await sample[1].next_suspension.aio()).id, 5)
    check(await sample[1].result.aio(), 105)


async def lateness(dues: list[float]) -> list[float]:
    late = await results(await seconds_late.start_many.aio((due,) for due in dues))
    check(min(late) > -0.001, True)
    return late


async def timer_cost(bench: Bench) -> None:
    async def put_to_sleep(count: int) -> None:
        await seconds_late.start_many.aio([(time.time() + 86_400,)] * count)
        await all_parked()

    async def late_ms() -> float:
        return 1000 * median(await lateness([time.time() + 0.3 + n * 0.023 for n in range(20)]))

    await put_to_sleep(count := bench.size(10_000))
    await bench.on_small_store(partial(put_to_sleep, 100))
    growth = await ratio(late_ms, partial(bench.on_small_store, late_ms), seconds=15)
    bench.report(f"a timer's lateness with {count:,} runs asleep", await typical(late_ms), "ms")
    bench.report(f"lateness with {count:,} asleep, over 100", growth, "x", most=FLAT)


async def timer_burst(bench: Bench) -> None:
    await lateness([time.time()])
    late = await lateness([time.time() + 15] * 10_000)  # time enough for all of them to fall asleep
    bench.report("the last of 10,000 timers due together", max(late), "s", most=10)
