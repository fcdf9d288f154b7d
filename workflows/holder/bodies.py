"""Runs the user's functions: an `async def` as a task, and a `def` on a thread.

Inline steps, remote steps, mocks and candidates' methods all run here, so they start, stop and fail alike.
"""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, copy_context
from enum import Enum, auto
from typing import Any

from forerun.errors import LimitExceeded, StepError, UnstorableValue
from forerun.workflows.holder.body_loop import Inbox, Owner, current_owner
from forerun.workflows.vm.calls import encode_as

THREADS = 1024
_THREADS_LEFT_BEHIND = 3 * THREADS

Load = Callable[[], tuple[list[Any], dict[str, Any]]]


class Phase(Enum):
    QUEUED = auto()
    ON_THREAD = auto()
    ON_LOOP = auto()
    ENDED = auto()


class Body(Owner):
    """One call of `fn`, with the arguments that `load` gives. `label` names it in errors."""

    outlines = False  # Whether its encoded result may be an outline.

    def __init__(self, label: str, fn: Callable[..., Any], is_async: bool, load: Load, context: Context):
        self.label = label
        self.fn = fn
        self.is_async = is_async
        self.load = load
        self.context = context
        self.phase = Phase.QUEUED
        self.cancelling = False
        self.final = False  # Another try would fail in the same way.
        self.task: asyncio.Task[None] | None = None

    def began(self) -> None:
        """Called on the body's own thread, just before the user's code."""

    def ended(self, outcome: bytes | BaseException) -> None:
        """Called once, on any thread: with the encoded result, an `Exception`, or the cancellation."""
        raise NotImplementedError


class BodyExecutor:
    """Starts and cancels bodies, with at most `THREADS` on threads at once. Any thread may call it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, thread_name: str = "forerun-step") -> None:
        self.inbox = Inbox(loop)
        self.left_behind: set[Body] = set()  # Their threads go on, but nobody waits for them.
        self._threads = ThreadPoolExecutor(THREADS + _THREADS_LEFT_BEHIND, thread_name)
        self._loop_thread: int | None = None  # From there, a body starts without waking the loop.
        self._lock = threading.Lock()
        self._on_threads: set[Body] = set()
        self._awaiting_threads: dict[Body, None] = {}
        self._on_loop: set[Body] = set()  # The loop itself doesn't keep its tasks alive.

    def start(self, body: Body) -> None:
        if body.is_async and threading.get_ident() == self._loop_thread:
            self._spawn(body, None)
        elif body.is_async:
            self.inbox.post(self._spawn, body, None)
        else:
            with self._lock:
                self._awaiting_threads[body] = None
            self._fill_threads()

    def withdraw(self, body: Body) -> bool:
        """Takes back a body that hasn't begun, which then never does. False if it is too late."""
        return self._leave_queue(body, Phase.ENDED)

    def cancel(self, body: Body) -> None:
        """A thread can't be interrupted, so a `def` goes on to its end."""
        if not body.cancelling:  # A second cancellation would cut its clean-up short.
            body.cancelling = True
            if self.withdraw(body):
                body.ended(asyncio.CancelledError())
            else:
                self.interrupt(body)

    def interrupt(self, body: Body) -> None:
        self.inbox.post(lambda: body.task and body.task.cancel())

    def leave_behind(self, body: Body) -> None:
        """Nobody waits for it any more, so its thread stops counting against other bodies."""
        with self._lock:
            if body in self._on_threads:
                self._on_threads.remove(body)
                self.left_behind.add(body)
        self._fill_threads()

    async def call(self, label: str, fn: Callable[..., Any], load: Load) -> bytes:
        """Runs a body for a task. A cancellation reaches the task once the body has ended."""
        body = _Awaited(label, fn, inspect.iscoroutinefunction(fn), load, copy_context())
        body.outcome = asyncio.get_running_loop().create_future()
        self.start(body)
        try:
            outcome = await asyncio.shield(body.outcome)
        except asyncio.CancelledError:
            self.cancel(body)
            await asyncio.shield(body.outcome)
            raise
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def close(self) -> None:
        with self._lock:
            self._awaiting_threads.clear()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _leave_queue(self, body: Body, phase: Phase) -> bool:
        with self._lock:
            if body.phase is not Phase.QUEUED:
                return False
            body.phase = phase
            self._awaiting_threads.pop(body, None)
            return True

    def _fill_threads(self) -> None:
        while True:
            with self._lock:
                if not self._awaiting_threads or len(self._on_threads) >= THREADS:
                    return
                del self._awaiting_threads[body := next(iter(self._awaiting_threads))]
                self._on_threads.add(body)
            # If the system refuses another thread, the pool has queued the body for one that it has.
            with suppress(RuntimeError):
                self._threads.submit(self._use_thread, body)

    def _use_thread(self, body: Body) -> None:
        try:
            if self._leave_queue(body, Phase.ON_THREAD):
                # The loop may enter the context too, and two threads can't be in one at once.
                body.context.copy().run(self._run_on_thread, body)
        finally:
            with self._lock:
                self._on_threads.discard(body)
                self.left_behind.discard(body)
            self._fill_threads()

    def _run_on_thread(self, body: Body) -> None:
        try:
            value = _begin(body)
            if inspect.iscoroutine(value):  # It is an `async def` under a plain decorator, or a lambda.
                body.phase = Phase.ON_LOOP
                self.inbox.post(self._spawn, body, value)
                return
            outcome: bytes | BaseException = _encoded(body, value)
        except BaseException as error:
            outcome = _as_failure(body, error)
        _end(body, outcome)

    def _spawn(self, body: Body, begun: Awaitable[Any] | None) -> None:
        self._loop_thread = threading.get_ident()
        self._on_loop.add(body)
        body.context.run(current_owner.set, body)
        self.inbox.loop.create_task(self._run_on_loop(body, begun), context=body.context)

    async def _run_on_loop(self, body: Body, begun: Any) -> None:
        try:
            if begun is None and not self._leave_queue(body, Phase.ON_LOOP):
                return
            body.task = asyncio.current_task()
            if begun is not None and body.cancelling:
                begun.close()
                raise asyncio.CancelledError
            outcome: bytes | BaseException = _encoded(body, await (begun or _begin(body)))
        except BaseException as error:
            outcome = _as_failure(body, error)
        finally:
            body.task = None
            self._on_loop.discard(body)
        _end(body, outcome)


class _Awaited(Body):
    outcome: asyncio.Future[bytes | BaseException]

    def ended(self, outcome: bytes | BaseException) -> None:
        Inbox(self.outcome.get_loop()).post(self.outcome.set_result, outcome)


def _begin(body: Body) -> Any:
    args, kwargs = body.load()
    body.began()
    return body.fn(*args, **kwargs)


def _encoded(body: Body, value: Any) -> bytes:
    try:
        return encode_as(value, "the result of", body.label, body.outlines)
    except (UnstorableValue, LimitExceeded):
        body.final = True
        raise


def _as_failure(body: Body, error: BaseException) -> BaseException:
    """Raised in a caller, the likes of `SystemExit` and `StopIteration` would not read as a failed call."""
    is_cancellation = isinstance(error, asyncio.CancelledError)
    if (is_cancellation and body.cancelling) or (
        isinstance(error, Exception) and not isinstance(error, StopIteration)
    ):
        return error
    failure = StepError(f"{body.label} raised {error!r}")
    failure.__cause__ = None if is_cancellation else error
    return failure


def _end(body: Body, outcome: bytes | BaseException) -> None:
    body.phase = Phase.ENDED
    body.ended(outcome)
