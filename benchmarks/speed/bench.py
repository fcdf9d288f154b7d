"""What each benchmark is given: the bare round trip to compare with, and a way to report."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

from timing import figure, repeat, timed

import forerun as fr
from forerun.actors.cluster.address import Address
from forerun.client.setup import current, using

T = TypeVar("T")
Measure = Callable[[], Awaitable[float]]

FLAT = 1.25  # the largest ratio that counts as "the same cost", given run-to-run noise
LINEAR = 1.5  # how much dearer each unit may get when the job is ten times the size


@dataclass
class Bench:
    folder: Path
    large: bool
    soak_minutes: float
    missed: bool = False

    @property
    def store(self) -> str:
        return f"sqlite:///{self.folder / 'forerun.db'}"

    async def on_small_store(self, work: Callable[[], Awaitable[T]]) -> T:
        """Works on a second store and engine, so that a large store and a small one can take turns."""
        with using(current(Address(f"sqlite:///{self.folder / 'small.db'}"))):
            return await work()

    def size(self, usual: int) -> int:
        return usual * 10 if self.large else usual

    def report(
        self, what: str, value: float, unit: str, *, most: float | None = None, least: float | None = None
    ) -> None:
        line = f"  {what:58}{figure(value):>10} {unit:9}"
        if (bound := least if most is None else most) is not None:
            met = value >= bound if most is None else value <= bound
            self.missed |= not met
            line += f"target {'>=' if most is None else '<='} {figure(bound)}: {'met' if met else 'MISSED'}"
        print(line.rstrip(), flush=True)

    async def round_trip(self) -> float:
        """Measures and reports R, in ms, on the Ray that the engine is using."""
        import ray

        class Echo:
            async def echo(self, value: int) -> int:
                return value

        actor: Any = ray.remote(Echo).options(num_cpus=0).remote()
        elapsed = await typical(lambda: timed(actor.echo.remote(1), 1))
        ray.kill(actor)
        self.report("R, a bare async actor call", elapsed, "ms")
        return elapsed

    async def in_round_trips(self, what: str, elapsed: float, most: float) -> None:
        self.report(what, elapsed, "ms")
        self.report(what, elapsed / await self.round_trip(), "R", most=most)

    async def scaling(self, what: str, cost: Callable[[int], Awaitable[float]], usual: int) -> None:
        """Reports the median `cost(size)`, in ms a unit, and with --large its growth. Sizes fill `{}`."""
        await cost(max(1, usual // 10))
        sizes = [usual, usual * 10] if self.large else [usual]
        turns = [[await cost(size) for size in sizes] for _ in range(3)]
        costs = [median(column) for column in zip(*turns, strict=True)]
        for size, each in zip(sizes, costs, strict=True):
            self.report(what.format(f"{size:,}"), each, "ms")
        if self.large:
            self.report("growth in unit cost at ten times the size", costs[1] / costs[0], "x", most=LINEAR)


async def typical(measure: Measure, seconds: float = 1.5) -> float:
    """The median, after a warm-up."""
    await measure()  # may wait for processes to start
    await repeat(measure, seconds / 3, at_least=1)
    return median(await repeat(measure, seconds))


async def ratio(measure: Measure, baseline: Measure, seconds: float = 3) -> float:
    """The two take turns, so that a change in the machine's load falls on both."""

    async def pair() -> float:
        return await measure() / await baseline()

    return await typical(pair, seconds)


async def elapsed_ms(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return (time.perf_counter() - began) * 1000


async def results(runs: "Iterable[fr.Run[Any]]") -> list[Any]:
    return await asyncio.gather(*(run.result.aio() for run in runs))


async def all_parked() -> None:
    """Waits until no run has work to do."""
    for status in ("queued", "running"):
        while await fr.list_runs.aio(status=status, limit=1):
            await asyncio.sleep(0.2)
