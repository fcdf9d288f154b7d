"""Cancelling, killing, waking and timing out."""

import asyncio
import threading

import pytest

import forerun as fr
from forerun.storage.admin import queries
from forerun.storage.model import events as ev

pytestmark = pytest.mark.usefixtures("local")


@pytest.fixture
def saga():
    undone = []

    @fr.step
    async def undo(what):
        undone.append(what)

    @fr.workflow
    async def saga():
        try:
            await fr.hook("never")
        finally:
            await undo("first")
            await asyncio.sleep(100)
            await undo("second")

    saga.undone = undone
    return saga


def test_a_second_cancel_does_not_interrupt_the_compensation(local, saga):
    run = saga.start()
    run.cancel()
    local.skip()
    run.cancel()
    with pytest.raises(fr.RunCancelled):
        run.result()
    assert (run.status(), saga.undone) == ("cancelled", ["first", "second"])
    run.cancel(), run.kill(), run.wake_up()


def test_kill_runs_no_more_code(local, saga):
    run = saga.start()
    local.skip()
    run.kill()
    with pytest.raises(fr.RunCancelled, match="killed"):
        run.result()
    local.skip(1000)
    assert saga.undone == []


def test_kill_cancels_a_running_body():
    running, ended = threading.Event(), threading.Event()

    @fr.step
    async def forever():
        running.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    @fr.workflow
    async def busy():
        await forever()

    run = busy.start()
    running.wait()
    run.kill()
    assert ended.wait(30)


def test_a_timeout_compensates_and_fails_the_run(saga):
    with pytest.raises(fr.RunFailed, match="timeout") as failed:
        saga.options(timeout=60).run()
    assert isinstance(failed.value.cause, TimeoutError) and saga.undone == ["first", "second"]


def test_a_workflow_may_turn_a_cancel_into_a_result():
    @fr.workflow
    async def stubborn():
        try:
            await fr.hook("never")
        except asyncio.CancelledError:
            return "partial"

    run = stubborn.start()
    run.cancel()
    assert run.result() == "partial"


def test_a_cancel_ends_a_wait_between_attempts(local):
    @fr.step(retry=fr.Retry(delay=3600))
    async def failing():
        raise OSError

    @fr.workflow
    async def retrying():
        await failing()

    run = retrying.start()
    local.skip()
    run.cancel()
    local.skip()
    assert (run.status(), run.steps()[0].status) == ("cancelled", "cancelled")


def test_wake_up_ends_sleeps_and_not_timeouts(local):
    @fr.workflow
    async def napper():
        async with asyncio.timeout(1e7):
            await asyncio.gather(asyncio.sleep(1e6), fr.sleep(fr.now().replace(year=2999)))
            fr.set_attributes(awake="yes")
            await asyncio.sleep(1e6)

    run = napper.start()
    local.skip()
    run.wake_up()
    local.skip()
    assert (run.status(), run.attributes()) == ("waiting", {"awake": "yes"})


def test_a_cancelled_sleep_leaves_no_timer(local):
    @fr.workflow
    async def restless():
        nap = asyncio.create_task(asyncio.sleep(10))
        await fr.hook("stop")
        nap.cancel()
        await fr.hook("never")

    run = restless.start()
    run.send("stop", None)
    local.skip()
    assert local.access.call(queries.get_run, run.id).due_at is None
    local.skip(100)
    assert not any(isinstance(event, ev.TimerFired) for event in run.history())
