"""Stopping a Pydantic AI agent, with its run or without."""

import asyncio
import threading

import pytest
from providers import Provider, Reply
from pydantic_ai import (
    CancellationToken,
)
from pydantic_ai.exceptions import RunCancelled, RunTimedOut
from pydantic_ai_kit import (
    calling,
    durable,
    failure_of,
    openai,
    refunding,
    start,
)

import forerun as fr

pytestmark = pytest.mark.subprocess_without_ray  # The OpenAI client runs `uname`.


@pytest.mark.parametrize("stream", [None, "text"])
@pytest.mark.parametrize("during", ["model", "tool", "approval"])
def test_cancelling_the_run_stops_what_the_agent_is_doing(local, during, stream):
    began = threading.Event()

    def reply(request):
        if during == "model":
            began.set()
        return Reply(fault="stall") if during == "model" else Reply(tool_calls=[("work", {})])

    with Provider(reply) as provider:
        agent = durable(openai(provider.url), stream=stream)

        @agent.tool_plain(requires_approval=during == "approval")
        async def work() -> None:
            began.set()
            await asyncio.Event().wait()

        run = start(agent)
        assert run.next_suspension() if during == "approval" else began.wait(60)
        run.cancel()
        with pytest.raises(fr.RunCancelled):
            run.result()
    assert run.steps()[-1].status == ("completed" if during == "approval" else "cancelled")
    assert run.suspensions() == []


@pytest.mark.parametrize("decorate", [lambda fn: fn, fr.step])
def test_a_cancelled_run_waits_for_a_tool_s_thread(local, decorate):
    began, compensated, order = threading.Event(), threading.Event(), []

    def charge() -> None:
        began.set()
        compensated.wait(0.3)
        order.append("charged")

    @fr.step
    async def refund():
        order.append("refunded")
        compensated.set()

    agent = durable(calling(("charge", {})), tools=[decorate(charge)])

    @fr.workflow
    async def buy():
        try:
            await agent.run("go")
        finally:
            await refund()

    run = buy.start()
    assert began.wait(60)
    run.cancel()
    with pytest.raises(fr.RunCancelled):
        run.result()
    assert order == ["charged", "refunded"]


def test_an_agent_run_s_timeout_covers_its_approvals(local):
    run = start(refunding(), timeout=3600)
    assert run.next_suspension().request["tool"] == "refund"
    assert isinstance(failure_of(run), RunTimedOut)


def test_a_message_can_stop_one_answer_and_the_workflow_goes_on(local):
    began = threading.Event()

    async def work() -> None:
        began.set()
        await asyncio.Event().wait()

    agent = durable(calling(("work", {})), tools=[work])

    @fr.workflow
    async def chat():
        token = CancellationToken()
        asyncio.ensure_future(fr.hook("stop")).add_done_callback(lambda _: token.cancel())
        try:
            await agent.run("go", cancellation_token=token)
        except RunCancelled as stopped:
            return len(stopped.all_messages())

    run = chat.start()
    assert began.wait(60)
    run.send("stop", None)
    assert run.result() >= 2
