"""Pydantic AI's approvals and deferred calls as suspensions."""

from datetime import timedelta

import pytest
from pydantic_ai import (
    CallDeferred,
    DeferredToolRequests,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai_kit import calling, durable, refunding, start

import forerun as fr


def test_each_approval_is_a_suspension(local):
    run = start(refunding())
    local.skip(timedelta(days=30))
    first, second = run.suspensions()
    assert first.request == {"wants": "approval", "agent": "bot", "tool": "refund", "arguments": {"order": 1}}
    with pytest.raises(fr.AnswerRefused):
        run.answer(first.id, "no")
    run.answer(second.id, True)
    run.answer(first.id, False)
    assert sorted(run.result().split(", ")) == ["The tool call was denied.", "refunded 2"]


def test_a_deferred_call_is_answered_with_its_result(local):
    async def measure() -> int:
        raise CallDeferred(metadata={"job": 7})

    run = start(durable(calling(("measure", {})), tools=[measure]))
    wait = run.next_suspension()
    assert (wait.request["wants"], wait.request["metadata"]) == ("result", {"job": 7})
    run.answer(wait.id, {"metres": 3})
    assert run.result() == "{'metres': 3}"


def test_the_user_s_own_handling_of_approvals_comes_first(local):
    handler = HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))
    assert start(refunding(handler)).result() == "refunded 1, refunded 2"
    assert len(start(refunding(output_type=[str, DeferredToolRequests])).result().approvals) == 2


def test_a_resume_token_is_a_hook_s_token(local):
    tokens = []
    handler = HandleDeferredToolCalls(lambda ctx, requests, token: tokens.append(token), timeout=timedelta(1))
    run = start(refunding(handler))
    local.skip()
    fr.send(tokens[0], {"approvals": {"call_0": True, "call_1": True}})
    assert run.result() == "refunded 1, refunded 2" and len(tokens) == 1
    assert "No answer came within 1 day" in start(refunding(handler)).result()
