"""A request that is on its way, and how its outcome gets back to a thread or an event loop."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Iterable
from itertools import count

from forerun.storage.model.requests import AnyRequest, Outcome
from forerun.workflows.vm.loop import resolve

_numbers = count()


class Ticket:
    __slots__ = ("made_at", "number", "outcome", "request", "stored", "waiter")

    def __init__(self, request: AnyRequest, waiter: "Waiter") -> None:
        self.number = next(_numbers)
        self.made_at = time.monotonic()
        self.request = request
        self.waiter = waiter
        self.stored = False  # its write is known to be committed, and only its wait is left
        self.outcome: Outcome | Exception | None = None


class Waiter:
    """Waits for some tickets, on a thread."""

    __slots__ = ("_done", "left")

    def __init__(self, tickets: int) -> None:
        self.left = tickets
        self._done = threading.Lock()
        self._done.acquire()

    def wait(self, timeout: float | None) -> bool:
        return self._done.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX))

    def wake(self, doorbells: set["Doorbell"]) -> None:
        self._done.release()


class Doorbell:
    """Wakes an event loop once for a whole batch, which then also sends its next requests as one."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.ready: deque[asyncio.Future[None]] = deque()
        self.flush_scheduled = False

    def ring(self) -> None:
        try:
            self.loop.call_soon_threadsafe(self._answer)
        except RuntimeError:  # the loop has closed
            self.ready.clear()

    def _answer(self) -> None:
        while self.ready:
            resolve(self.ready.popleft())


class LoopWaiter(Waiter):
    __slots__ = ("_doorbell", "future")

    def __init__(self, tickets: int, doorbell: Doorbell) -> None:
        self.left = tickets
        self.future: asyncio.Future[None] = doorbell.loop.create_future()
        self._doorbell = doorbell

    def wake(self, doorbells: set[Doorbell]) -> None:
        self._doorbell.ready.append(self.future)
        doorbells.add(self._doorbell)


def settle(outcomes: Iterable[tuple[Ticket, Outcome | Exception]]) -> None:
    doorbells: set[Doorbell] = set()
    for ticket, outcome in outcomes:
        ticket.outcome = outcome
        ticket.waiter.left -= 1
        if not ticket.waiter.left:
            ticket.waiter.wake(doorbells)
    for doorbell in doorbells:
        doorbell.ring()
