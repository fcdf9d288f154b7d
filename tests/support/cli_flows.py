"""Workflows for the tests of the views and the command line."""

import asyncio
import enum
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import forerun as fr

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e"


class Size(enum.Enum):
    SMALL = "small"


@dataclass
class Parcel:
    to: str
    grams: int


@fr.step
async def double(n: int) -> int:
    print("doubling")
    return 2 * n


@fr.step(retry=fr.Retry(attempts=2, delay=3600))
async def jam(message: str) -> None:
    raise OSError(message)


@fr.workflow
async def twice(n: int) -> int:
    return await double(n)


@fr.workflow
async def family(n: int) -> list[int]:
    return await asyncio.gather(twice(n), twice(n + 1))


@fr.workflow
async def broken(message: str) -> None:
    await double(1)
    await jam(message)


@fr.workflow
async def mended(message: str) -> int:
    return await double(1) + await double(20)


@fr.workflow
async def asks(question: str) -> Parcel:
    return await fr.suspend({"question": question}, Parcel)


@fr.workflow
async def listens() -> int:
    return await fr.hook("it's due", int, token="door")


@fr.workflow
async def naps() -> None:
    async with asyncio.timeout(60):
        await double(1)
    await asyncio.sleep(86_400)


@fr.workflow
async def echo(value):
    return value


@fr.workflow
async def typed(
    text: str, n: int = 0, *rest: float, day: date | None = None, size: Size | None = None, **more: Parcel
) -> None: ...


@fr.workflow
async def optional(path: Path | None = None, label: str | None = None) -> None: ...


@fr.workflow
async def refuses() -> None:
    raise ValueError("no")
