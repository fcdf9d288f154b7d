"""Sampling and checking, shared by every benchmark. Standard library only: the peers import it too."""

import asyncio
import math
import reprlib
import time
from collections.abc import Awaitable, Callable


def check(actual: object, expected: object) -> None:
    if actual != expected:
        raise AssertionError(f"wrong result: {reprlib.repr(actual)}, expected {reprlib.repr(expected)}")


def percentile(samples: list[float], share: float) -> float:
    """By nearest rank, so the p99 of fewer than 100 samples is the largest."""
    return sorted(samples)[math.ceil(share * len(samples)) - 1]


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


async def timed(work: Awaitable[object], expected: object) -> float:
    """The milliseconds that `work` takes to give the expected result."""
    began = time.perf_counter()
    result = await work
    elapsed = time.perf_counter() - began
    check(result, expected)
    return elapsed * 1000


async def repeat(measure: Callable[[], Awaitable[float]], seconds: float, at_least: int = 3) -> list[float]:
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < at_least or time.perf_counter() < deadline:
        samples.append(await measure())
    return samples


async def rate(
    one: Callable[[int], Awaitable[object]], count: int, at_once: int, seconds: float = 0.0
) -> float:
    """Calls a second, for `one(0)`, `one(1)` and so on, with `at_once` of them in flight.

    It starts `count` calls, and more until `seconds` have passed. The time runs until the last has ended.
    """
    started = 0

    async def lane() -> None:
        nonlocal started
        while started < count or time.perf_counter() - began < seconds:
            started += 1
            await one(started - 1)

    began = time.perf_counter()
    await asyncio.gather(*(lane() for _ in range(at_once)))
    return started / (time.perf_counter() - began)
