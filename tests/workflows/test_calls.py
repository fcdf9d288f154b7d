"""Calls and their replies."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from conversation_kit import GATES, HEARD, at_gate, calling, let_one_pass, user
from conversation_kit import fresh_chat as fresh_chat
from harness import until
from pydantic import BaseModel, field_validator

import forerun as fr

pytestmark = pytest.mark.usefixtures("fresh_chat")


def test_a_call_gets_its_reply_and_a_repeated_key_the_same_one(local_on_each_database):
    run = user.start()
    assert run.call("say", "a", key="1") == run.state() == ("a",)
    assert asyncio.run(run.call.aio("say", "b")) == ("a", "b")
    run.send("say", "bye", key="2")
    run.result()
    assert run.call("say", "other", key="1") == user.call("say", "other", key="1") == ("a",)
    with pytest.raises(fr.RunEnded):
        run.call("say", "c")
    with pytest.raises(fr.InvalidInput, match="sent with no call"):
        run.call("say", "bye", key="2")
    assert HEARD == ["a", "b", "bye"]


def test_a_call_that_timed_out_can_be_repeated_and_callers_with_one_key_share_the_reply(local):
    user.send("say", "gate")
    at_gate()
    with pytest.raises(fr.WaitTimeout, match="key"):
        user.call("say", "a", key="k", timeout=0.05)
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(user.call, "say", "a", key="k") for _ in range(3)]
        let_one_pass()
    assert [each.result() for each in calls] == [("gate", "a")] * 3


@pytest.mark.parametrize("ending", ["bye", "fail", "continue"])
def test_a_call_that_was_read_and_left_unanswered_is_refused(local, ending):
    reason = {"bye": "completed", "fail": "ValueError: told to", "continue": "continued as new"}[ending]
    for _ in range(2):
        with pytest.raises(fr.RunEnded, match=reason):
            user.call("say", f"mute {ending}", key="k")
    assert user.call("say", "next")[-1] == "next"
    with pytest.raises(fr.RunEnded, match=reason):
        user.call("say", f"mute {ending}", key="k")
    assert [f"mute {ending}", "next"] == HEARD


def test_a_retried_run_answers_the_call_that_it_failed_on(local):
    @fr.step(retry=fr.Retry(attempts=1))
    async def fragile():
        assert GATES[-1].acquire(blocking=False)

    @fr.workflow
    async def once():
        request = await fr.hook("ask", reply=int)
        await fragile()
        request.reply(7)

    run = once.start()
    with pytest.raises(fr.RunEnded, match="failed"):
        run.call("ask", None, key="k")
    let_one_pass()
    run.retry()
    assert run.call("ask", None, key="k") == 7


class Order(BaseModel):
    count: int

    @field_validator("count")
    @classmethod
    def positive(cls, count):
        if count < 1:
            raise ValueError("it must be positive")
        return count


def test_values_and_replies_are_checked_and_a_refusal_leaves_the_key_free(local):
    @fr.workflow
    async def shop():
        plain = asyncio.ensure_future(fr.hook("plain"))
        async for request in fr.hook("order", Order, reply=Order):
            with pytest.raises(fr.InvalidInput, match="reply type"):
                request.reply({"count": "4"})
            request.reply({"count": request.value.count * 2})
            with pytest.raises(fr.DefinitionError, match="one reply"):
                request.reply(request.value)
            assert not plain.done()

    mine = shop.options(id="shop")
    for wrong in ({"count": "4"}, {"count": "4"}, {"count": 0}):  # The first comes before its hook.
        with pytest.raises(fr.InvalidInput) as refusal:
            mine.call("order", wrong, key="k")
        assert [path for path, _ in refusal.value.faults] == ["$.count"]
    with pytest.raises(fr.InvalidInput, match="no reply type"):
        mine.call("plain", 1)
    assert mine.call("order", {"count": 2}, key="k") == Order(count=4)


def test_large_values_cross_in_both_directions_and_to_the_next_run(local):
    user.send("say", "gate bye")
    at_gate()
    waiting = calling(user.call, "say", large := "x" * 300_000)
    let_one_pass()
    assert waiting.result() == (large,)


def test_workflows_call_and_start_each_other_and_own_nothing_that_they_start(local):
    @fr.workflow
    async def caller():
        first = await user.call.aio("say", "a")
        await user.send.aio("say", "b")
        run = await fr.get_run.aio("user")
        with pytest.raises(fr.RunEnded, match="completed"):
            await run.call.aio("say", "mute bye", key="k")
        with pytest.raises(fr.RunEnded):
            await run.call.aio("say", "mute bye", key="k")
        return first, await asyncio.gather(user.call.aio("say", "c"), user.call.aio("say", "d"))

    run = caller.start()
    assert run.result() == (("a",), [("c",), ("c", "d")])
    run.delete()
    assert fr.get_run("user").state() == ("c", "d")


def test_a_caller_that_is_retried_waits_for_the_same_call(local):
    @fr.workflow
    async def caller():
        return await user.call.aio("say", "a")

    user.send("say", "gate")
    at_gate()
    run = caller.start()
    until(lambda: fr.get_run("user").unread())
    run.kill()
    run.retry()
    let_one_pass()
    assert run.result() == user.call("say", "b")[:-1] == ("gate", "a")


def test_a_replay_that_replies_otherwise_diverges(local):
    def version(reply):
        @fr.workflow
        async def once():
            (await fr.hook("ask", reply=int)).reply(reply)

        return once

    (run := version(1).start()).call("ask", None)
    run.result()
    with pytest.raises(fr.Divergence, match="a reply"):
        fr.testing.replay(version(2), run.history())
