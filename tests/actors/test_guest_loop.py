"""The holders' loop keeps its alarm and hears its files, whether its host is idle, busy or blocked."""

import asyncio
import socket
import threading
import time

import pytest

from forerun.actors.run.guest_loop import GuestLoop, _HostSelector
from forerun.actors.tuning import PunctualSelector


@pytest.fixture(params=["idle", "busy", "blocked"])
def loop(request):
    guest, over = GuestLoop(lambda: False), threading.Event()

    async def occupy():
        while request.param == "busy" and not over.is_set():
            await asyncio.sleep(0)
        if request.param == "blocked":
            over.wait()

    asyncio.run_coroutine_threadsafe(occupy(), guest.host)
    yield guest
    over.set()
    guest.host.end(patience=5)


def test_only_the_latest_alarm_goes_off_and_not_before_its_time(loop):
    rang, done, due = [], threading.Event(), time.time() + 0.05

    def set_twice():
        loop.set_alarm(0.0, lambda: rang.append("replaced"))
        loop.set_alarm(due, lambda: (rang.append(time.time() >= due), done.set()))

    loop.call_soon_threadsafe(set_twice)
    assert done.wait(30)
    assert rang == [True]


def test_a_file_is_heard(loop):
    heard, (ours, theirs) = threading.Event(), socket.socketpair()
    with ours, theirs:
        loop.call_soon_threadsafe(loop.add_reader, ours, lambda: (loop.remove_reader(ours), heard.set()))
        theirs.send(b"x")
        assert heard.wait(30)


@pytest.mark.parametrize(("timer", "waits"), [(None, 60), (3600, 60), (5, 5), (0, 0)])
def test_the_host_looks_at_the_wall_clock_every_minute_whatever_its_own_timers(monkeypatch, timer, waits):
    monkeypatch.setattr(PunctualSelector, "select", lambda _, timeout: timeout)
    with _HostSelector() as selector:
        selector.turn_at = time.time() + 7200
        assert selector.select(timer) == waits
