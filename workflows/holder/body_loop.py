"""The event loop on which the `async` bodies of many runs take turns, on a thread of its own.

A body that blocks this loop delays the others, and must do them no other harm. So the loop publishes whose
callback is running, and it stops the others' timeouts for as long as a callback blocks.
"""

import asyncio
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar
from selectors import BaseSelector
from typing import Any

_BLOCKING_SECONDS = 0.05
_HELPER_THREADS = 1024


class Owner:
    """What a callback runs on behalf of. Tasks and timers inherit their owner through the context."""

    blocked_for = 0.0


current_owner: ContextVar[Owner | None] = ContextVar("forerun.owner", default=None)


def _allow_subprocesses() -> None:
    """Before Python 3.14, a loop asks the process's policy to watch its subprocesses.

    A program may have set uvloop's policy, which can't, since uvloop's own loops have no need of it.
    """
    if sys.version_info < (3, 14):
        policy = asyncio.get_event_loop_policy()
        if type(policy).get_child_watcher is asyncio.AbstractEventLoopPolicy.get_child_watcher:
            vars(policy).setdefault("get_child_watcher", asyncio.DefaultEventLoopPolicy().get_child_watcher)


class BodyLoop(asyncio.SelectorEventLoop):
    """An asyncio loop that times each callback, and extends timeouts by the time that others blocked it."""

    _ready: deque[asyncio.Handle]

    def __init__(self, selector: BaseSelector | None = None) -> None:
        super().__init__(selector)
        _allow_subprocesses()
        self.running: tuple[Owner | None, float] | None = None  # the current callback's owner and start
        self.left_behind: set[Future[Any]] = set()  # threads that go on after their awaiter was cancelled
        self._blocked_for = 0.0
        self._ending = False
        # asyncio's own pool is so small that a few hung `to_thread` calls would starve every run.
        self._helpers = ThreadPoolExecutor(_HELPER_THREADS, "forerun-helper")
        self.thread = threading.Thread(target=self._run, name="forerun-bodies", daemon=True)
        self.thread.start()

    @property
    def is_blocked(self) -> bool:
        return (running := self.running) is not None and self.time() - running[1] > _BLOCKING_SECONDS

    def wake_at(self, when: float, callback: Callable[[], object]) -> None:
        """As `call_at`, for a timer that is no body's timeout, and so is never put off."""
        super().call_at(when, self.call, callback, ())

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self.thread.ident

    def time_lost(self, owner: Owner | None) -> float:
        """For how long others have blocked the loop so far. Any thread may ask."""
        running = self.running
        lost = self._blocked_for - (owner.blocked_for if owner else 0.0)
        if running and running[0] is not owner and (spent := self.time() - running[1]) > _BLOCKING_SECONDS:
            lost += spent
        return lost

    def end(self, patience: float) -> None:
        """Cancels what is left, and waits a while for it. A body that blocks keeps the thread."""
        asyncio.run_coroutine_threadsafe(self._wind_down(patience), self)
        self.thread.join(2 * patience)
        self._helpers.shutdown(wait=False, cancel_futures=True)

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> asyncio.Handle:  # type: ignore[override]
        self._ready.append(handle := asyncio.Handle(self.call, (callback, args), self, context))
        return handle

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        if self.is_current:  # The loop is awake, so that saves a system call.
            return self.call_soon(callback, *args, context=context)
        return super().call_soon_threadsafe(self.call, callback, args, context=context)

    def call_at(  # type: ignore[override]
        self, when: float, callback: Any, *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        if (
            getattr(callback, "__name__", "") == "_set_result_unless_cancelled"
        ):  # `asyncio.sleep` isn't extended.
            return super().call_at(when, callback, *args, context=context)
        owner = current_owner.get() if context is None else context.get(current_owner)
        call_at, lost_before = super().call_at, self.time_lost(owner)

        def expire() -> None:
            due = when + self.time_lost(owner) - lost_before
            if timer.cancelled():
                return
            if due > when and due > self.time():
                call_at(due, expire)
            else:
                self.call(callback, args)

        timer = call_at(when, expire, context=context)
        return timer

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        if executor is not None:
            return super().run_in_executor(executor, func, *args)
        thread = self._helpers.submit(func, *args)

        def note_if_left_behind(awaited: asyncio.Future[Any]) -> None:
            if awaited.cancelled():
                self.left_behind.add(thread)
                thread.add_done_callback(self.left_behind.discard)

        awaited = asyncio.wrap_future(thread, loop=self)
        awaited.add_done_callback(note_if_left_behind)
        return awaited

    def call(self, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        """Every callback passes through here, so that the loop knows who blocks it."""
        owner, began = self.running = current_owner.get(), self.time()
        try:
            callback(*args)
        finally:
            if (spent := self.time() - began) > _BLOCKING_SECONDS:
                self._blocked_for += spent
                if owner:
                    owner.blocked_for += spent
            self.running = None

    def _run(self) -> None:
        # asyncio leaves the loop when any task calls `sys.exit()`, once that task has kept the exception.
        while not self._ending:
            with suppress(SystemExit, KeyboardInterrupt):
                self.run_forever()
        self.close()

    async def _wind_down(self, patience: float) -> None:
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=patience)
        self._ending = True
        self.stop()


class Inbox:
    """Calls functions on a loop, in order, from any thread. A burst of them wakes the loop once."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._lock = threading.Lock()
        self._calls: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self._context = Context()

    def post(self, fn: Callable[..., object], *args: Any) -> None:
        with self._lock:
            self._calls.append((fn, args))
            if len(self._calls) > 1:
                return
        with suppress(RuntimeError):  # The loop has closed, so nobody is left to hear of it.
            self.loop.call_soon_threadsafe(self._drain, context=self._context)

    def _drain(self) -> None:
        with self._lock:
            calls, self._calls = self._calls, []
        for fn, args in calls:
            try:
                fn(*args)
            except Exception as error:  # The calls after it belong to other runs.
                self.loop.call_exception_handler({"message": f"{fn!r} raised", "exception": error})
