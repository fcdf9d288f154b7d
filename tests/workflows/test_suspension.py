"""Durable waits for a validated answer."""

import asyncio
from contextvars import ContextVar
from dataclasses import replace
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, field_validator

import forerun as fr
from forerun.storage.codec.values import encode
from forerun.storage.model import events as ev
from forerun.storage.model import requests as rq
from forerun.workflows.vm import screens
from forerun.workflows.vm.suspension import CONTEXT_NAME

pytestmark = pytest.mark.usefixtures("local")
INTEGER = {"type": "integer"}


class Verdict(BaseModel):
    amount: int
    note: str = ""

    @field_validator("amount")
    @classmethod
    def even(cls, amount):
        if amount % 2:
            raise ValueError("it must be even")
        return amount


def test_each_wait_gets_its_own_answer(local):
    @fr.workflow
    async def three():
        return await asyncio.gather(*(fr.suspend({"n": n}, INTEGER) for n in range(3)))

    run = three.start()
    run.next_suspension()
    waits = run.suspensions()
    assert run.status() == "suspended"
    assert [(wait.request, wait.response_schema) for wait in waits] == [({"n": n}, INTEGER) for n in range(3)]
    assert len({wait.id for wait in waits}) == len({wait.fingerprint for wait in waits}) == 3
    run.answer(waits[2].id, 30)
    run.answer(waits[2].id, 30)
    local.skip()
    length = len(run.history())
    for id, value, message in [
        (waits[2].id, 31, "different"),
        (waits[1].id, "20", "not of type"),
        (waits[1].id, True, "not of type"),
        (waits[1].id, float("nan"), "JSON"),
        (waits[1].id, {1}, "JSON"),
        ("unknown", 1, "no suspension"),
    ]:
        with pytest.raises(fr.AnswerRefused, match=message):
            run.answer(id, value)
    assert len(run.history()) == length
    run.answer(waits[1].id, 20)
    run.answer(waits[0].id, 10)
    assert run.result() == [10, 20, 30]
    run.answer(waits[0].id, 10)
    with pytest.raises(fr.RunEnded):
        run.next_suspension()


def test_a_type_is_its_own_schema_and_a_refusal_lists_every_path(local):
    @fr.workflow
    async def typed():
        return await fr.suspend("How much?", Verdict)

    run = typed.start()
    wait = run.next_suspension()
    with pytest.raises(fr.AnswerRefused, match=r"\$\.amount.*\$\.note"):
        run.answer(wait.id, {"amount": "4", "note": 5})
    with pytest.raises(fr.AnswerRefused, match=r"\$\.amount: .*it must be even"):
        run.answer(wait.id, {"amount": 3})
    assert run.suspensions() == [wait]
    run.answer(wait.id, Verdict(amount=4))
    assert run.result() == Verdict(amount=4)


def test_another_run_s_id_admits_nothing():
    @fr.workflow
    async def asks():
        return await fr.suspend(None, INTEGER)

    first, second = asks.start(), asks.start()
    wait = first.next_suspension()
    assert second.next_suspension().fingerprint == wait.fingerprint
    with pytest.raises(fr.AnswerRefused):
        second.answer(wait.id, 1)
    first.kill()
    with pytest.raises(fr.AnswerRefused, match="ended"):
        first.answer(wait.id, 1)
    assert first.suspensions() == []


@pytest.mark.parametrize(
    ("request_", "schema", "message"),
    [
        ({"a": b"x"}, INTEGER, r"\$\.a is a bytes"),
        ({1: 2}, INTEGER, "the key 1"),
        (float("inf"), INTEGER, "inf"),
        ("x" * (1 << 20), INTEGER, "limit"),
        (1, {"type": "whole"}, "not valid"),
        (1, {"pattern": "("}, "not valid"),
        (1, {"$ref": "#/$defs/missing"}, "points to nothing"),
        (1, {"items": {"$ref": "http://127.0.0.1:9/schema"}}, "points to nothing"),
        (1, {"$ref": "#"}, "without end"),
        (1, {"$schema": "urn:unknown"}, "no known draft"),
        (1, asyncio.Lock, "JSON Schema"),
        (1, {"pattern": "(?=a)"}, "linear time"),
        (1, Annotated[str, Field(pattern="(?=a)")], "look-around"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_or_schema_is_refused_before_anything_is_stored(request_, schema, message):
    @fr.workflow
    async def asks():
        await fr.suspend(request_, schema)

    run = asks.start()
    with pytest.raises(fr.RunFailed, match=message) as failed:
        run.result()
    assert isinstance(failed.value.cause, fr.InvalidSuspension)
    assert isinstance(failed.value.cause, fr.LimitExceeded if message == "limit" else fr.InvalidInput)
    assert [type(event) for event in run.history()] == [ev.Started, ev.Failed]


def test_an_older_draft_and_inner_references_are_honoured():
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "items": [{"$ref": "#/definitions/n"}],
        "definitions": {"n": INTEGER},
    }

    @fr.workflow
    async def asks():
        return await fr.suspend(1, schema)

    run = asks.start()
    wait = run.next_suspension()
    with pytest.raises(fr.AnswerRefused):
        run.answer(wait.id, ["a"])
    run.answer(wait.id, [1, "a"])
    assert run.result() == [1, "a"]


def test_no_handler_carries_a_run_past_its_wait_and_other_branches_go_on(local):
    ran = []

    @fr.step
    async def note(what):
        ran.append(what)

    async def ticker():
        await asyncio.sleep(10)
        await note("tick")

    @fr.workflow
    async def wary():
        task = asyncio.create_task(ticker())
        try:
            await fr.suspend(1, INTEGER)
        except BaseException:
            await note("except")
        finally:
            await note("finally")
        await task

    run = wary.start()
    local.skip(60)
    assert ran == ["tick"]
    run.answer(run.next_suspension().id, 1)
    run.result()
    assert ran == ["tick", "finally"]


def test_a_wait_that_the_code_has_left_takes_no_answer(local):
    @fr.workflow
    async def hurried():
        asking = asyncio.create_task(fr.suspend(1, INTEGER))
        await fr.hook("leave")
        asking.cancel()
        await fr.hook("end")

    late, raced = hurried.start(), hurried.start()
    wait = late.next_suspension()
    late.send("leave", None)
    local.skip()
    with pytest.raises(fr.AnswerRefused, match="no longer"):
        late.answer(wait.id, 1)

    together = [
        rq.Send(raced.id, "leave", "", encode(None), ""),
        rq.Answer(
            raced.id, raced.next_suspension().id, b"1", screens.of_schema(b'{"type":"integer"}').digest
        ),
    ]
    assert [outcome.status for outcome in local.access.open().perform(together)] == ["ok", "ok"]
    local.skip()
    assert any(isinstance(event, ev.AnswerUnused) for event in raced.history())


def wrapped_in(middleware):
    @fr.workflow
    async def wrapped():
        with fr.suspension_middleware(middleware):
            try:
                return await asyncio.create_task(fr.suspend("Go?", INTEGER))
            except PermissionError:
                return "refused"

    return wrapped.start()


def test_middleware_sees_a_wait_and_cannot_change_its_answer():
    async def meddle(suspension, enter):
        fr.set_attributes(asking=suspension.request)
        return await enter(suspension) + 100

    run = wrapped_in(meddle)
    run.answer(run.next_suspension().id, 1)
    assert (run.result(), run.attributes()) == (1, {"asking": "Go?"})


@pytest.mark.parametrize("schema", [list[dict[str, int]], {"type": "array"}])
def test_middleware_cannot_change_an_answer_in_place(schema):
    async def meddle(suspension, enter):
        (await enter())[0]["amount"] = 1_000_000
        assert await enter() == [{"amount": 1}]
        return await enter()

    @fr.workflow
    async def wrapped():
        with fr.suspension_middleware(meddle), fr.suspension_middleware(meddle):
            return await fr.suspend("Go?", schema)

    run = wrapped.start()
    run.answer(run.next_suspension().id, [{"amount": 1}])
    assert run.result() == [{"amount": 1}]


@pytest.mark.parametrize("schema", [Verdict, INTEGER])
def test_anyone_can_compute_a_fingerprint(schema):
    @fr.workflow
    async def asks():
        await fr.suspend({"b": 1, "a": 2}, schema)

    wait = asks.start().next_suspension()
    assert wait.fingerprint == fr.suspension_fingerprint({"a": 2, "b": 1}, schema)
    assert wait.fingerprint == fr.suspension_fingerprint(wait.request, wait.response_schema)
    assert wait.fingerprint != fr.suspension_fingerprint({"a": 2}, schema)
    with pytest.raises(fr.InvalidSuspension):
        fr.suspension_fingerprint({1}, schema)


def test_middleware_can_remind_while_the_wait_stays_open(local):
    async def remind(suspension, enter):
        for reminders in range(100):
            fr.set_attributes(reminders=str(reminders))
            try:
                return await asyncio.wait_for(enter(), 60)
            except TimeoutError:
                continue
        return None

    run = wrapped_in(remind)
    wait = run.next_suspension()
    local.skip(150)
    run.answer(wait.id, 7)
    assert (run.result(), run.attributes()) == (7, {"reminders": "2"})


def test_middleware_can_refuse_a_wait():
    async def refuse(suspension, enter):
        raise PermissionError

    assert wrapped_in(refuse).result() == "refused"


async def suppress(suspension, enter):
    return 5


async def forge_id(suspension, enter):
    return await enter(replace(suspension, id="0" * 20))


async def forge_request(suspension, enter):
    return await enter(replace(suspension, request="Stay?"))


@pytest.mark.parametrize("middleware", [suppress, forge_id, forge_request])
def test_a_wait_that_was_not_entered_stops_the_run(middleware):
    run = wrapped_in(middleware)
    with pytest.raises(fr.RunStalled, match="never entered"):
        run.result()
    assert run.suspensions() == []


def test_middleware_is_found_by_its_context_name():
    foreign = ContextVar(CONTEXT_NAME)

    @fr.workflow
    async def composed():
        foreign.set((suppress,))
        await fr.suspend(1, INTEGER)

    with pytest.raises(fr.RunStalled, match="suppressed"):
        composed.run()


def test_an_answer_for_another_fingerprint_is_a_divergence():
    @fr.workflow
    async def asks():
        return await fr.suspend({"b": 1, "a": 2}, INTEGER)

    @fr.workflow
    async def reordered():
        return await fr.suspend({"a": 2, "b": 1}, INTEGER)

    run = asks.start()
    run.answer(run.next_suspension().id, 1)
    run.result()
    fr.testing.replay(reordered, run.history())
    tampered = [
        ev.Answered(each.at, each.suspension_id, each.value, "0") if isinstance(each, ev.Answered) else each
        for each in run.history()
    ]
    with pytest.raises(fr.Divergence, match="fingerprint"):
        fr.testing.replay(asks, tampered)
