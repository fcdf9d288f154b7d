"""Workflows for the tests of what the page does and says."""

import asyncio
import datetime
from decimal import Decimal

from pydantic import BaseModel, Field, field_validator
from web_kit import Address, once_in_a_while

import forerun as fr


class Refund(BaseModel):
    on: datetime.date
    amount: Decimal = Field(decimal_places=2)
    rate: float | None = None
    to: Address | None = None
    until: datetime.date | None = None


class Order(BaseModel):
    boxes: int
    price: Decimal | None = None
    size: float | str = "any"

    @field_validator("boxes")
    @classmethod
    def is_even(cls, boxes):
        if boxes % 2:
            raise ValueError("it must be even")
        return boxes


@fr.workflow
async def refunds() -> Refund:
    return await fr.suspend("Refund?", Refund)


@fr.workflow
async def orders() -> Order:
    return await fr.suspend("How many?", Order)


@fr.workflow
async def asks(question: str = "Why?", schema: dict | None = None):
    return await fr.suspend(question, schema or str)


@fr.workflow
async def listens(count: int) -> list[str]:
    heard = []
    for _ in range(count):
        heard.append(await (hook := fr.hook("say", str)))
        hook.dispose()
        await asyncio.sleep(3600)
    return heard


@fr.workflow
async def retries_and_sleeps() -> None:
    await asyncio.gather(once_in_a_while(7), asyncio.sleep(30 * 86400))


@fr.step(retry=fr.Retry(attempts=3, delay=3600))
async def stammers() -> None:
    if (attempt := fr.step_info().attempt) < 3:
        await fr.emit(f"try {attempt}")
        raise OSError(f"jam {attempt}")


@fr.step
async def recite(text: str) -> str:
    await fr.emit(text[:9])
    return text


@fr.workflow
async def speaks(first: bool = True) -> None:
    await recite("one" if first else "two")
    if first:
        await fr.continue_as_new(False)
    await stammers()


@fr.workflow
async def is_wordy() -> int:
    return len(await recite("word " * 60_000 + "end"))


@fr.workflow
async def fails(depth: int = 0) -> None:
    if not depth:
        raise OSError("the root of it")
    await asyncio.gather(
        asks.options(id=f"bystander-{depth}")(), fails.options(id=f"level-{depth - 1}")(depth - 1)
    )


@fr.workflow
async def forgets() -> None:
    await fails.options(id="forgotten").start.aio()
    await recite("fine")


@fr.step(barrier=True)
async def hang() -> None:
    await asyncio.Event().wait()


@fr.workflow
async def hangs() -> None:
    await hang()
