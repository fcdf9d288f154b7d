"""The workloads of the comparison, and what a system must offer to run them."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from timing import check, rate, repeat, timed

NAP_SECONDS = 0.005
SETTLE_SECONDS = 0.04
RATE_SECONDS = 3.0


class System(Protocol):
    """A step on a number adds one to it. Each module in `systems/` has a `connect` that yields one."""

    async def chain(self, start: int, steps: int) -> int:
        """Runs a workflow that passes `start` through that many steps in turn."""

    async def slow_chain(self, start: int, steps: int) -> int:
        """The same, with steps that first sleep for `NAP_SECONDS`."""

    async def fan_out(self, steps: int) -> list[int]:
        """Runs a workflow that gathers a step for each of `range(steps)`."""

    async def echo(self, text: str) -> str:
        """Runs a workflow that passes `text` through one step."""

    async def start_waiter(self) -> Any:
        """Starts a workflow that passes one message through one step, and returns a handle."""

    async def send(self, waiter: Any, value: int) -> None: ...

    async def result(self, waiter: Any) -> int: ...


class Talker(Protocol):
    """A system in which a caller can get a reply from something that lives on. DBOS has no such call."""

    async def start_tally(self) -> Any:
        """Starts something that keeps a durable total, and returns a handle."""

    async def call(self, tally: Any, value: int) -> int:
        """Passes `value` through one step, adds the result to the total, and returns the new total."""


async def chain(system: System, steps: int = 300) -> float:
    return await timed(system.chain(7, steps), 7 + steps) / steps


async def overhead(system: System, steps: int = 50) -> float:
    # A sleep overshoots, so subtract what the same sleeps really take with no engine.
    began = time.perf_counter()
    for _ in range(steps):
        await asyncio.sleep(NAP_SECONDS)
    bare = (time.perf_counter() - began) * 1000
    return (await timed(system.slow_chain(7, steps), 7 + steps) - bare) / steps


async def throughput(system: System, runs: int | None = None) -> float:
    """With no number of runs, a sample lasts as long on a fast system as on a slow one."""

    async def one(number: int) -> None:
        check(await system.chain(number, 5), number + 5)

    return await rate(one, runs or 1, at_once=100, seconds=0 if runs else RATE_SECONDS)


async def gather(system: System, steps: int = 500) -> float:
    return await timed(system.fan_out(steps), list(range(1, steps + 1)))


async def message(system: System, value: int = 41) -> float:
    waiter = await system.start_waiter()
    result = asyncio.ensure_future(system.result(waiter))
    await asyncio.sleep(SETTLE_SECONDS)  # the run and its caller are both waiting when the clock starts

    async def deliver() -> int:
        await system.send(waiter, value)
        return await result

    return await timed(deliver(), value + 1)


async def call(system: Talker, calls: int = 50) -> float:
    tally = await system.start_tally()
    check(await system.call(tally, 0), 1)  # The conversation is open when the clock starts.

    async def converse() -> list[int]:
        return [await system.call(tally, 1) for _ in range(calls)]

    return await timed(converse(), list(range(3, 2 * calls + 2, 2))) / calls


async def one_step(system: System, value: int = 41) -> float:
    return await timed(system.chain(value, 1), value + 1)


async def document(system: System, size: int = 1_000_000) -> float:
    text = secrets.token_urlsafe(size * 3 // 4)  # new each time, and hard to compress
    return await timed(system.echo(text), text)


async def page(system: System, size: int = 50_000) -> float:
    return await document(system, size)


@dataclass(frozen=True)
class Workload:
    title: str
    measure: Callable[..., Awaitable[float]]
    targets: dict[str, float]  # by set-up, how many times better than Restate Forerun's defaults should be
    warm_up_size: int
    is_rate: bool = False
    needs: str = "chain"  # a method without which a system is left out

    async def sample(self, system: System, seconds: float) -> list[float]:
        await repeat(lambda: self.measure(system, self.warm_up_size), seconds / 5, at_least=1)
        # One sample of a rate already lasts seconds.
        return await repeat(lambda: self.measure(system), seconds, at_least=1 if self.is_rate else 3)


WORKLOADS = {
    "one_step": Workload("a one-step run, start to result, ms", one_step, {"node": 4, "cluster": 1.5}, 1),
    "message": Workload("message to result, ms", message, {"node": 3.5, "cluster": 2}, 1),
    "call": Workload("call to reply, with one step, ms", call, {"node": 2}, 10, needs="call"),
    "chain": Workload("a step in a chain of 300, ms", chain, {"node": 3, "cluster": 2}, 50),
    "overhead": Workload("overhead on a 5 ms step, ms", overhead, {"node": 2.5, "cluster": 2}, 5),
    "gather": Workload("a gather of 500 steps, ms", gather, {"node": 25, "cluster": 20}, 50),
    "throughput": Workload(
        "five-step runs a second, 100 at a time", throughput, {"node": 8, "cluster": 6}, 100, is_rate=True
    ),
    "page": Workload("50 kB of text through a one-step run, ms", page, {"node": 2}, 50_000),
    "document": Workload("1 MB of text through a one-step run, ms", document, {"node": 2}, 1_000_000),
}
