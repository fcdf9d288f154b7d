"""A value's round trip: into a run, through a step and back. Each is new, as equal ones are stored once."""

import asyncio
import os
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from pydantic import BaseModel
from systems.on_forerun import echo
from timing import check, timed

import forerun as fr
from speed.bench import Bench, elapsed_ms, typical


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

    async def cost_a_megabyte(megabytes: int) -> float:
        return await cost(megabytes * 1_000_000) / megabytes

    for size in (100, 10_000, 1_000_000):
        bench.report(f"a value of {size:,} bytes", await cost(size), "ms")
    await bench.scaling("each MB of a {} MB value", cost_a_megabyte, 10)


async def model_values(bench: Bench) -> None:
    def order(number: int) -> Order:
        items = [Item(name=f"item {n}", price=random.random(), tags=["new", "boxed"]) for n in range(5)]
        return Order(number=number, items=items)

    async def cost(count: int) -> float:
        return await trip(echo_orders, lambda: [order(number) for number in range(count)]) / count

    await bench.scaling("each of {} nested pydantic models", cost, 1000)


async def array_values(bench: Bench) -> None:
    async def once(megabytes: int) -> float:
        array = np.random.default_rng().random((megabytes * 125, 1000))
        returned = asyncio.ensure_future(echo.run.aio(array))
        elapsed = await elapsed_ms(returned)
        check(np.array_equal(returned.result(), array), True)
        return elapsed / megabytes

    await bench.scaling("each MB of a {} MB NumPy array", lambda size: typical(lambda: once(size), 0.5), 10)
