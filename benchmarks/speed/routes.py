"""Routed steps and durable streams."""

import asyncio
import time
from statistics import median

from timing import check, rate, timed

import forerun as fr
from speed.bench import Bench, ratio, typical


class Adder:
    def __init__(self, alive: bool) -> None:
        self._alive = alive

    async def add_one(self, value: int) -> int:
        if not self._alive:
            raise fr.ProviderError("this candidate is down", status=503)
        return value + 1


healthy = fr.route("healthy", {"live": fr.candidate(Adder, True)})
degraded = fr.route(
    "degraded",
    {"dead": fr.candidate(Adder, False), "live": fr.candidate(Adder, True)},
    health=fr.HealthPolicy(failure_threshold=1, open_duration=3600),
)


@fr.workflow
async def routed_chain(steps: int, dead_first: bool) -> int:
    route, value = degraded if dead_first else healthy, 0
    for _ in range(steps):
        value = await route.add_one(value)
    return value


@fr.step
async def emit_numbers(count: int) -> None:
    for number in range(count):
        await fr.emit(number)


@fr.step
async def emit_times(count: int) -> None:
    for _ in range(count):
        await asyncio.sleep(0.02)
        await fr.emit(time.time())


@fr.workflow
async def flood(count: int) -> None:
    await emit_numbers(count)


@fr.workflow
async def trickle(count: int) -> None:
    await emit_times(count)


async def step_cost(dead_first: bool = False, steps: int = 200) -> float:
    return await timed(routed_chain.run.aio(steps, dead_first), steps) / steps


async def serve_call() -> float:
    from ray import serve

    await asyncio.to_thread(serve.start, proxy_location="Disabled")
    application = serve.deployment(Adder, logging_config={"enable_access_log": False}).bind(True)
    handle = await asyncio.to_thread(serve.run, application, route_prefix=None)
    try:
        return await typical(lambda: timed(handle.add_one.remote(1), 2))
    finally:
        await asyncio.to_thread(serve.shutdown)


async def routed_step(bench: Bench) -> None:
    await bench.in_round_trips("a routed step", await typical(step_cost), 1.5)
    try:
        bench.report("a Ray Serve handle call, which stores nothing", await serve_call(), "ms")
    except ImportError:
        print("  Ray Serve is skipped: install the bench dependency group")


async def dead_candidate(bench: Bench) -> None:
    slowdown = await ratio(lambda: step_cost(dead_first=True), step_cost, seconds=5)
    bench.report("a routed step behind an open circuit, over a healthy one", slowdown, "x", most=1.05)


async def routed_runs(bench: Bench) -> None:
    async def cost(runs: int) -> float:
        return 1000 / await rate(lambda _: step_cost(steps=5), runs, at_once=100)

    await bench.scaling("a run of five routed steps, one of {}", cost, 600)


async def stream_rate(bench: Bench) -> None:
    async def read(count: int) -> list[int]:
        run = await flood.start.aio(count)
        return [chunk.value async for chunk in run.stream()]

    async def cost(count: int) -> float:
        return await timed(read(count), list(range(count))) / count

    bench.report("small chunks", 1000 / await typical(lambda: cost(20_000)), "a second", least=20_000)
    await bench.scaling("a chunk in a stream of {}", cost, 20_000)


async def lone_chunk(bench: Bench) -> None:
    run = await trickle.start.aio(100)
    delays = [(time.time() - chunk.value) * 1000 async for chunk in run.stream()]
    check(len(delays), 100)
    await bench.in_round_trips("a lone chunk, from emit to its reader", median(delays), 5)
