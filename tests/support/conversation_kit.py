"""A chat whose messages tell it what to do, for the tests of calls, start-or-send and closing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import until

import forerun as fr
from forerun.storage.model import events as ev

GATES = []  # The last is this test's. A killed run's step may still stand at an earlier one.
HEARD = []


@pytest.fixture
def fresh_chat():
    GATES.append(threading.Semaphore(0))
    HEARD.clear()
    yield
    GATES[-1].release(10)


@fr.step
def wait_at_gate():
    HEARD.append("at the gate")
    assert GATES[-1].acquire(timeout=30)


@fr.step
async def hear(value):
    HEARD.append(value)
    return value


def let_one_pass():
    GATES[-1].release()


def at_gate():
    until(lambda: "at the gate" in HEARD)
    HEARD.remove("at the gate")


@fr.workflow
async def chat(history: tuple[str, ...] = ()):
    """Replies with all that this run has heard. Some words tell it what to do next."""
    say = fr.hook("say", str, reply=tuple[str, ...])
    async for request in say:
        history += (await hear(word := request.value),)
        fr.set_state(history)
        if "mute" not in word:
            request.reply(history)
        if "close" in word:
            left = await say.close()
            for each in left:
                each.reply(("too late",))
            history += (f"left {[each.value for each in left]}",)
        if "gate" in word:
            await wait_at_gate()
        if "shut" in word:
            history += (f"left {[each.value for each in await say.close()]}",)
        if "continue" in word:
            fr.continue_as_new(history)
        if "fail" in word:
            raise ValueError("told to")
        if "bye" in word:
            break
    return history


user = chat.options(id="user")


def calling(call, *args, **options):
    """A call that is stored, and whose caller waits on another thread."""
    run = fr.get_run("user")
    before = sum(isinstance(each, ev.Message) for each in run.history())
    future = ThreadPoolExecutor(1).submit(call, *args, **options)
    until(lambda: sum(isinstance(each, ev.Message) for each in run.history()) > before)
    return future
