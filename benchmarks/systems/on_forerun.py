"""Forerun through its awaitable client calls, on a private Ray or on a cluster."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Any

from workloads import NAP_SECONDS

import forerun as fr


@fr.step
async def add_one(value: int) -> int:
    return value + 1


@fr.step
async def nap_and_add_one(value: int) -> int:
    await asyncio.sleep(NAP_SECONDS)
    return value + 1


@fr.step
async def same(value: Any) -> Any:
    return value


@fr.workflow
async def echo(value: Any) -> Any:
    return await same(value)


@fr.workflow
async def chain(value: int, steps: int) -> int:
    for _ in range(steps):
        value = await add_one(value)
    return value


@fr.workflow
async def slow_chain(value: int, steps: int) -> int:
    for _ in range(steps):
        value = await nap_and_add_one(value)
    return value


@fr.workflow
async def fan_out(steps: int) -> list[int]:
    return await asyncio.gather(*(add_one(value) for value in range(steps)))


@fr.workflow
async def wait_for_message() -> int:
    return await add_one(await fr.hook("inbox", int))


@fr.workflow
async def tally() -> None:
    total = 0
    async for request in fr.hook("add", int, reply=int):
        total += await add_one(request.value)
        request.reply(total)


class Forerun:
    async def chain(self, start: int, steps: int) -> int:
        return await chain.run.aio(start, steps)

    async def slow_chain(self, start: int, steps: int) -> int:
        return await slow_chain.run.aio(start, steps)

    async def fan_out(self, steps: int) -> list[int]:
        return await fan_out.run.aio(steps)

    async def echo(self, text: str) -> Any:
        return await echo.run.aio(text)

    async def start_waiter(self) -> "fr.Run[int]":
        return await wait_for_message.start.aio()

    async def send(self, waiter: "fr.Run[int]", value: int) -> None:
        await waiter.send.aio("inbox", value)

    async def result(self, waiter: "fr.Run[int]") -> int:
        return await waiter.result.aio()

    async def start_tally(self) -> "fr.Run[None]":
        return await tally.start.aio()

    async def call(self, tally: "fr.Run[None]", value: int) -> Any:
        return await tally.call.aio("add", value)


def versions() -> str:
    return f"forerun {version('forerun')}, ray {version('ray')}"


@contextlib.asynccontextmanager
async def connect(
    database: str = "sqlite:///forerun.db", sockets: bool = True, node: str = "", **settings: Any
) -> AsyncIterator[Forerun]:
    """On a cluster, `node` is the address of the caller's own."""
    if node:
        import ray

        ray.init(settings["address"], _node_ip_address=node, logging_level="ERROR")
    os.environ["FORERUN_SOCKETS"] = str(int(sockets))  # without them, every hop is as between nodes
    fr.init(database, **settings)
    try:
        yield Forerun()
    finally:
        fr.shutdown()
