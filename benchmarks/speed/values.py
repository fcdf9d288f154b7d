"""A value's round trip: into a run, through a step and back. Each is new, as equal ones are stored once."""

import asyncio
import itertools
import operator
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from pydantic import BaseModel
from systems.on_forerun import echo
from timing import check, timed

import forerun as fr
from forerun.storage.db.database import Database
from forerun.storage.log.store import open_database
from speed.bench import Bench, elapsed_ms, typical
from speed.usage import Peaks


class Item(BaseModel):
    name: str
    price: float
    tags: list[str]


class Order(BaseModel):
    number: int
    items: list[Item]


@fr.step
async def same_orders(orders: list[Order]) -> list[Order]:
    return orders


@fr.workflow
async def echo_orders(orders: list[Order]) -> list[Order]:
    return await same_orders(orders)


async def trip(workflow: Any, make: Callable[[], object]) -> float:
    async def once() -> float:
        value = make()
        return await timed(workflow.run.aio(value), value)

    return await typical(once, seconds=0.5)


async def byte_values(bench: Bench) -> None:
    async def cost(size: int) -> float:
        return await trip(echo, lambda: os.urandom(size))

    for size in (100, 10_000, 1_000_000):
        bench.report(f"a value of {size:,} bytes", await cost(size), "ms")


async def model_values(bench: Bench) -> None:
    def order(number: int) -> Order:
        items = [Item(name=f"item {n}", price=random.random(), tags=["new", "boxed"]) for n in range(5)]
        return Order(number=number, items=items)

    async def cost(count: int) -> float:
        return await trip(echo_orders, lambda: [order(number) for number in range(count)]) / count

    await bench.scaling("each of {} nested pydantic models", cost, 1000)


def _table(size: int) -> Any:
    rows = size // 32  # two numbers, an offset and twelve characters
    chance = np.random.default_rng()
    names = pa.array(chance.integers(10**11, 10**12, rows)).cast(pa.string())
    return pa.table({"id": chance.integers(2**62, size=rows), "score": chance.random(rows), "name": names})


# How to make a new value of a size, and how to compare two.
KINDS: dict[str, tuple[Callable[[int], Any], Callable[[Any, Any], bool]]] = {
    "bytes": (os.urandom, operator.eq),
    "str": (lambda size: os.urandom(size // 2).hex(), operator.eq),
    "array": (lambda size: np.random.default_rng().random((size // 8000, 1000)), np.array_equal),
    "Arrow table": (_table, operator.eq),
}


@fr.step
async def backwards(value: bytes) -> bytes:
    return value[::-1]


@fr.workflow
async def echo_backwards(value: bytes) -> bytes:
    return await backwards(value)


async def large_values(bench: Bench) -> None:
    """A figure is the median of three trips after a warm-up, each from the call to its result.

    Peak memory is the most that one process grows in those trips. The program's counts its own value.
    """

    async def once(workflow: Any, kind: str, size: int) -> tuple[float, float]:
        make, is_equal = KINDS[kind]
        value = make(size)
        peaks = Peaks()
        returned = asyncio.ensure_future(workflow.run.aio(value))
        elapsed, grown = await elapsed_ms(returned), peaks.growth()
        grown["program"] += size
        check(is_equal(returned.result(), value if workflow is echo else value[::-1]), True)
        return elapsed * 1e6 / size, max(grown.values()) / size

    for workflow, kind in [*((echo, kind) for kind in KINDS), (echo_backwards, "bytes")]:
        await once(workflow, kind, 10_000_000)
        for megabytes in (10, 100):
            costs, peaks = zip(
                *[await once(workflow, kind, megabytes * 10**6) for _ in range(3)], strict=True
            )
            what = f"{megabytes} MB of {kind}{'' if workflow is echo else ' that the step changes'}"
            bench.report(f"{what}, each MB", median(costs), "ms", most=8 if workflow is echo else None)
            bench.report(f"{what}, peak memory", max(peaks), "x", most=4)


@fr.step(num_cpus=1)
def byte_at(value: bytes, index: int) -> int:
    return value[index]


@fr.workflow
async def fan_out(value: bytes, count: int) -> list[int]:
    return await asyncio.gather(*(byte_at(value, index) for index in range(count)))


async def shared_values(bench: Bench) -> None:
    """One new value goes to 500 remote steps. The time is the whole run's."""
    for size in (1000, 1000, 10_000_000):  # The first is a warm-up, and is reported too.
        value = os.urandom(size)
        elapsed = await timed(fan_out.run.aio(value, 500), list(value[:500]))
        bench.report(f"each of 500 remote steps that share {size:,} bytes", elapsed / 500, "ms")


@fr.step
async def with_turn(history: list[dict[str, str]], text: str) -> list[dict[str, str]]:
    return [*history, {"role": "user", "content": text}]


@fr.workflow
async def chat(history: list[dict[str, str]]) -> list[dict[str, str]]:
    if text := await fr.hook("say"):
        history = await with_turn(history, text)
        fr.set_state(history)
        fr.continue_as_new(history)
    return history


@fr.step
async def with_answer(history: list[dict[str, str]], text: str) -> list[dict[str, str]]:
    answer = os.urandom(len(text) // 2).hex()
    return [*history, {"role": "user", "content": text}, {"role": "assistant", "content": answer}]


@fr.workflow
async def answering_chat(history: list[dict[str, str]]) -> None:
    request = await fr.hook("say", str, reply=str)
    history = await with_answer(history, request.value)
    fr.set_state(history)
    request.reply(history[-1]["content"])
    fr.continue_as_new(history)


def messages(local: Any, turns: int, size: int) -> None:
    run = chat.start([])
    for _ in range(turns):
        run.send("say", os.urandom(size // 2).hex())
        local.skip()
    run.send("say", "")
    check(len(run.result()), turns)


def calls(local: Any, turns: int, size: int) -> None:
    run = answering_chat.start([])
    for _ in range(turns):
        run.call("say", os.urandom(size // 4).hex())
    check(len(run.state()), turns * 2)


def _report_chats(bench: Bench, bytes_used: Callable[[Any], int]) -> None:
    lengths = (200, 2000) if bench.large else (200,)
    for talk, turns, size in itertools.product((messages, calls), lengths, (200, 2000)):
        with fr.testing.local() as local:
            talk(local, 1, size)  # This stores the code.
            query = local.access.open().query
            before = bytes_used(query)
            talk(local, turns, size)
            grown = bytes_used(query) - before
        bench.report(
            f"{turns:,} turns of {size:,} bytes as {talk.__name__}", grown / turns / size, "x", most=10
        )


async def chat_storage(bench: Bench) -> None:
    """How much a SQLite file grows for each byte said. At every turn the history is returned by a step, set
    as the state and passed to `continue_as_new`. The text is random, and the testing kit drives the run.

    One chat is sent messages, and returns its history at the end. In the other, half of a turn is a call
    and half is its reply.
    """
    _report_chats(bench, lambda query: query("PRAGMA page_count")[0][0] * query("PRAGMA page_size")[0][0])


async def chat_storage_postgres(bench: Bench) -> None:
    """The same for PostgreSQL's tables and indexes, in a new database that is never vacuumed."""
    sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/support"))
    from postgres import Postgres

    sql = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
    with Postgres(autovacuum="off") as server:

        def new_database(path: str) -> Database:
            return open_database(server.new_database(), create=True)

        with patch("forerun.testing.engine.Sqlite", new_database):
            _report_chats(bench, lambda query: int(query(sql)[0][0]))
