"""Ordinary Python that the log can't hold as it is, or that asyncio orders by address."""

import asyncio
import copy
import enum
from functools import partial
from typing import Literal

import numpy as np
import pytest

import forerun as fr


class Stage(enum.StrEnum):
    PAID = "paid"


class OldStage(str, enum.Enum):  # noqa: UP042
    PAID = "paid"


@fr.step
async def echo(value=None):
    return value


@fr.workflow
async def receives():
    return await fr.hook("paid")


def run_of(body):
    @fr.workflow
    async def flow():
        return await body()

    return flow.start()


@pytest.mark.parametrize("text", [Stage.PAID, OldStage.PAID, np.str_("paid")], ids=type)
def test_a_subclass_of_str_is_logged_as_its_text(local, text):
    @fr.step
    async def report():
        fr.set_attributes(step=text)
        await fr.emit(1, text)

    async def body():
        fr.set_attributes(**{text: text})
        await report()
        other = await receives.options(id=text, attributes={"stage": text}).start.aio()
        await other.send.aio(text, 2, key=text)
        async with fr.hook(text, token=text) as hook:
            await fr.send.aio(text, 3)
            return await other.result.aio() + await hook

    run = run_of(body)
    assert run.result(timeout=10) == 5
    assert run.attributes() == {"step": "paid", "paid": "paid"}
    assert [chunk.value for chunk in run.stream("paid")] == [1]


@pytest.mark.parametrize("number", [np.float64, np.float32, np.int64])
def test_a_delay_may_be_a_numpy_number(local, number):
    @fr.step
    async def limited():
        if fr.step_info().attempt == 1:
            raise fr.RetryableError(retry_after=number(1000))

    async def body():
        began = fr.now()
        await asyncio.wait_for(asyncio.sleep(number(100)), number(200))
        await limited()
        return (fr.now() - began).total_seconds()

    assert 1100 <= run_of(body).result(timeout=10) < 1150


def test_a_schema_does_not_depend_on_the_types_that_were_used_before(local):
    def choices(kind):
        return run_of(lambda: fr.suspend("Which?", kind)).next_suspension().response_schema["enum"]

    assert choices(Literal["up", "down"]) == ["up", "down"]
    assert choices(Literal["down", "up"]) == ["down", "up"]


def test_the_attributes_of_steps_are_counted_across_holds(local):
    @fr.step(retry=fr.Retry(attempts=1))
    async def label(batch):
        fr.set_attributes(**{f"{batch}.{index}": "x" for index in range(30)})

    async def body():
        for batch in range(3):
            await label(batch)
            await asyncio.sleep(60)

    run = run_of(body)
    local.skip(90)
    for holder in local._engine._holders.values():
        local._engine.loop.call_soon_threadsafe(holder.evict, run.id)
    with pytest.raises(fr.RunFailed, match="64 attributes"):
        run.result(timeout=10)
    assert len(run.attributes()) == 60


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: fr.hook("a", {"type": "integer"}), "hook's type must be a type"),
        (lambda: fr.suspend("?", "boolean"), "schema must be a dict"),
        (lambda: fr.suspend("?", False), "schema must be a dict"),
        (lambda: fr.suspension_middleware(5).__enter__(), "middleware is an `async def`"),
        (lambda: fr.Abort().on_abort(echo.fn), "plain `def`"),
        (lambda: fr.step(partial(echo.fn, 1)), "has none"),
        (lambda: fr.workflow(partial(receives.fn)), "has none"),
        (lambda: receives.options(num_gpus=True)(), "whole number"),
        (lambda: receives.options(resources={1: 1})(), "resource's name"),
    ],
)
def test_bad_input_names_its_cause(local, misuse, message):
    with pytest.raises(fr.RunFailed, match=message) as failed:
        run_of(misuse).result(timeout=10)
    assert isinstance(failed.value.cause, fr.ForerunError)


def test_futures_that_are_done_already_come_in_the_given_order(local):
    async def body():
        pairs = [asyncio.gather(echo(number)) for number in range(20)]
        done, _ = await asyncio.wait(pairs[:10])
        await asyncio.sleep(1)
        for pair in pairs[10:]:
            done.add(pair)
        assert copy.copy(done) == done
        popped = [done.pop().result() for _ in pairs]
        return popped, [await each for each in asyncio.as_completed(pairs)], list(asyncio.as_completed([]))

    expected = [[number] for number in range(20)]
    assert run_of(body).result(timeout=10) == (expected, expected, [])
