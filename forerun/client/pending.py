"""A request that is on its way, and how its outcome gets back to a thread or an event loop."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Iterable
from itertools import count

from forerun.client.generations import GenerationReader
from forerun.storage.model.messages import Ask
from forerun.storage.model.requests import AnyRequest, AwaitEnd, Outcome, Request
from forerun.workflows.vm.loop import resolve

_numbers = count()


class LoopWaker:
    """Wakes an event loop once for a whole batch of outcomes. Its tasks' next requests then form a batch."""

    def __init__(self, loop: asyncio.AbstractEventLoop, generations: GenerationReader) -> None:
        self.loop = loop
        self.generations = generations
        self.ready: deque[asyncio.Future[None]] = deque()
        self.flush_scheduled = False

    def wake(self) -> None:
        try:
            self.loop.call_soon_threadsafe(self._resolve_ready)
        except RuntimeError:  # The loop has closed.
            self.ready.clear()

    def _resolve_ready(self) -> None:
        while self.ready:
            resolve(self.ready.popleft())


class ThreadWaiter:
    """Blocks a thread until a number of requests have their outcomes."""

    __slots__ = ("_done", "left")

    def __init__(self, requests: int) -> None:
        self.left = requests
        self._done = threading.Lock()
        self._done.acquire()

    def wait(self, timeout: float | None) -> bool:
        return self._done.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX))

    def finish(self, wakers: set[LoopWaker]) -> None:
        self._done.release()


class LoopWaiter:
    """Resolves a future once a number of requests have their outcomes."""

    __slots__ = ("_waker", "future", "left")

    def __init__(self, requests: int, waker: LoopWaker) -> None:
        self.left = requests
        self.future: asyncio.Future[None] = waker.loop.create_future()
        self._waker = waker

    def finish(self, wakers: set[LoopWaker]) -> None:
        self._waker.ready.append(self.future)
        wakers.add(self._waker)


class Pending:
    """A request that a caller is waiting on. A reply names it by its `number`."""

    __slots__ = ("made_at", "number", "outcome", "request", "stored", "wait", "waiter")

    def __init__(self, request: AnyRequest, waiter: ThreadWaiter | LoopWaiter) -> None:
        self.number = next(_numbers)
        self.made_at = time.monotonic()
        self.request = request
        self.waiter = waiter
        self.stored = False  # True once its write is known to be committed, so that only its wait is left.
        self.wait: Request | None = None  # That wait, once a poll has bound it to a run.
        self.outcome: Outcome | Exception | None = None

    def ask(self) -> Ask:
        """The mail that carries it to a log, for the first time or again."""
        return Ask(self.number, self.wait if type(self.wait) is AwaitEnd else self.request)


def settle(outcomes: Iterable[tuple[Pending, Outcome | Exception]]) -> None:
    """Gives requests their outcomes, and wakes each caller that has all of its own."""
    wakers: set[LoopWaker] = set()
    for pending, outcome in outcomes:
        pending.outcome = outcome
        pending.waiter.left -= 1
        if not pending.waiter.left:
            pending.waiter.finish(wakers)
    for waker in wakers:
        waker.wake()
