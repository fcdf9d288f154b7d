"""Messages, tokens and aborts."""

import asyncio
import time
from datetime import date

import pytest
from pydantic import BaseModel, Field, field_validator

import forerun as fr
from forerun.storage.model import events as ev

pytestmark = pytest.mark.usefixtures("local")


@fr.step
async def echo(value):
    return value


class Approval(BaseModel):
    approved_by: str = Field(alias="by")
    on: date

    @field_validator("approved_by")
    @classmethod
    def not_nobody(cls, name):
        if name == "nobody":
            raise ValueError("someone must approve")
        return name


def rejections(run):
    return [event.reason for event in run.history() if isinstance(event, ev.Rejected)]


def test_messages_are_kept_in_order_until_a_hook_wants_them():
    @fr.workflow
    async def late():
        await fr.hook("begin")
        received = []
        async with fr.hook("items", int) as items:
            async for item in items:
                received.append(await echo(item))
                if item == 3:
                    items.dispose()
        return received

    run = late.start()
    for item, key in [(1, "a"), (1, "a"), (2, None), (2, None), (3, None), (4, None)]:
        run.send("items", item, key=key)
    run.send("begin", None)
    assert run.result() == [1, 2, 2, 3]
    run.send("items", 1, key="a")
    with pytest.raises(fr.RunEnded):
        run.send("items", 5)


def test_waits_that_timed_out_take_no_message(local):
    @fr.workflow
    async def patient():
        inbox, timeouts = fr.hook("inbox"), 0
        while True:
            try:
                return await asyncio.wait_for(inbox, 100), timeouts
            except TimeoutError:
                timeouts += 1

    run = patient.start()
    local.skip(350)
    run.send("inbox", "hello")
    assert run.result() == ("hello", 3)


def test_a_payload_of_the_wrong_type_never_fails_the_run(local):
    @fr.workflow
    async def approve():
        await fr.hook("begin")
        return await fr.hook("approval", Approval)

    run = approve.start()
    run.send("approval", "too early to be checked")
    run.send("begin", None)
    local.skip()
    with pytest.raises(fr.InvalidInput, match=r"\$\.by"):
        run.send("approval", {"by": 7, "on": "2030-01-01"})
    with pytest.raises(fr.InvalidInput, match=r"\$\.by: .*someone must approve"):
        run.send("approval", {"by": "nobody", "on": "2030-01-01"})
    run.send("approval", Approval(by="ops", on=date(2030, 1, 2)))
    assert run.result() == Approval(by="ops", on=date(2030, 1, 2))
    (early,) = rejections(run)
    assert "the hook 'approval'" in early


def test_a_token_works_as_soon_as_a_step_has_it():
    @fr.step
    async def call_back(token):
        await fr.send.aio(token, "pong")
        return token

    @fr.workflow(run_ahead=10)
    async def ping():
        async with fr.hook("reply") as reply:
            token = await call_back(reply.token)
            return await reply, token

    (reply, token), (_, other) = ping.run(), ping.run()
    assert reply == "pong" and token != other and len(token) > 32
    with pytest.raises(fr.NotFound):
        fr.send(token, "late")


def test_a_second_click_on_an_old_token_does_not_answer_the_next_hook(local):
    tokens = []

    @fr.step
    async def publish(token):
        tokens.append(token)
        if len(tokens) == 1:
            await fr.send.aio(token, "first")
            await fr.send.aio(token, "first again")

    @fr.workflow
    async def twice():
        answers = []
        for _ in range(2):
            async with fr.hook("approval") as approval:
                await publish(approval.token)
                answers.append(await approval)
        return answers

    run = twice.start()
    local.skip()
    fr.send(tokens[1], "second")
    assert run.result() == ["first", "second"]


@fr.workflow
async def listener(force):
    received = []
    try:
        async with fr.hook("chat", token="room-1", force=force) as chat:
            await fr.hook("read")
            async for line in chat:
                if line == "bye":
                    break
                received.append(line)
    except (fr.HookConflict, fr.HookDisposed) as error:
        received.append(type(error).__name__)
    return received


def test_a_token_has_one_holder_until_it_is_taken_or_given_up(local):
    first = listener.start(False)
    local.skip()
    assert listener.run(False) == ["HookConflict"]
    fr.send("room-1", "one", key="k")
    fr.send("room-1", "one", key="k")
    second = listener.start(True)
    local.skip()
    for line in ("two", "bye"):
        fr.send("room-1", line)
    for run in (first, second):
        run.send("read", None)
    assert (first.result(), second.result()) == (["one", "HookDisposed"], ["two"])
    third = listener.start(False)
    local.skip()
    assert third.status() == "waiting"
    third.kill()
    with pytest.raises(fr.NotFound):
        fr.send("room-1", "anyone?")


def test_a_buffered_payload_does_not_move_the_clock(local):
    @fr.workflow
    async def unaware():
        inbox, began = fr.hook("inbox"), fr.now()
        await fr.hook("other")
        woken = fr.now()
        await inbox
        return woken - began, fr.now() - woken

    run = unaware.start()
    run.send("inbox", 1)
    local.skip(100)
    run.send("other", 1)
    waited, afterwards = run.result()
    assert waited.total_seconds() >= 100 and afterwards.total_seconds() == 0


def test_workflows_send_to_each_other():
    @fr.workflow
    async def receiver():
        return await fr.hook("inbox", int)

    @fr.workflow
    async def sender(other):
        await other.send.aio("inbox", 5)
        try:
            await fr.send.aio("nobody-has-this", 1)
        except fr.NotFound:
            return await other.result.aio()

    assert sender.run(receiver.start()) == 5


def test_a_workflow_aborts_its_steps():
    @fr.step
    async def download(abort):
        return await abort.wait()

    @fr.step
    def crunch(abort):
        while not abort.aborted:
            time.sleep(0.005)
        return abort.reason

    @fr.workflow
    async def impatient():
        abort = fr.Abort()
        work = asyncio.gather(download(abort), crunch(abort))
        await asyncio.sleep(0.05)
        abort.abort({"why": "late"})
        abort.abort("ignored")
        return await work, await download(abort)

    assert impatient.run() == ([{"why": "late"}] * 2, {"why": "late"})


def test_a_step_aborts_the_workflow_and_other_steps():
    @fr.step
    def watch(abort):
        abort.abort("quota")

    @fr.step
    async def work(abort):
        return await abort.wait()

    @fr.workflow
    async def guarded():
        abort, heard = fr.Abort(), []
        abort.on_abort(heard.append)
        before = abort.aborted
        results = await asyncio.gather(work(abort), watch(abort), abort.wait())
        return before, abort.aborted, heard, results

    assert guarded.run() == (False, True, ["quota"], ["quota", None, "quota"])
