"""Queues and child runs, against plain runs of the same five steps."""

import asyncio
from statistics import median
from typing import Any

from systems.on_forerun import chain, wait_for_message
from timing import timed

import forerun as fr
from speed.bench import FLAT, Bench, ratio, results

RUNS = 1000


@fr.workflow
async def parent(children: int) -> list[int]:
    return await asyncio.gather(*(chain(number, 5) for number in range(children)))


async def bulk_cost(workflow: Any, runs: int = RUNS) -> float:
    async def finish() -> list[int]:
        return await results(await workflow.start_many.aio((number, 5) for number in range(runs)))

    return await timed(finish(), list(range(5, runs + 5))) / runs


async def child_cost(runs: int = RUNS) -> float:
    return await timed(parent.run.aio(runs), list(range(5, runs + 5))) / runs


async def queued_runs(bench: Bench) -> None:
    queued = chain.options(queue=fr.Queue("wide", concurrency=100))
    share = await ratio(lambda: bulk_cost(chain), lambda: bulk_cost(queued))
    bench.report("the rate of queued runs, over that of plain runs", share, "x", least=0.5)
    await bench.scaling("a queued run, one of {}", lambda runs: bulk_cost(queued, runs), RUNS)


async def child_runs(bench: Bench) -> None:
    share = await ratio(lambda: bulk_cost(chain), child_cost)
    bench.report("the rate of child runs, over that of plain runs", share, "x", least=0.5)
    await bench.scaling("a child run, one of {}", child_cost, RUNS)


async def admission(bench: Bench) -> None:
    """The queue has one slot, so each run that ends admits the next from the backlog."""
    queued = wait_for_message.options(queue=fr.Queue("narrow", concurrency=1))
    line: list[fr.Run[int]] = []
    turns, medians = 100, []

    async def serve_next() -> int:
        run = line.pop(0)
        await run.send.aio("inbox", 1)
        return await run.result.aio()

    for backlog in (100, bench.size(10_000)):
        line += await queued.start_many.aio([()] * (backlog + turns - len(line)))
        medians.append(median([await timed(serve_next(), 2) for _ in range(turns)]))
        bench.report(f"admitting and ending a run with {backlog:,} queued", medians[-1], "ms")
    bench.report(f"admission with {backlog:,} queued, over 100", medians[1] / medians[0], "x", most=FLAT)
