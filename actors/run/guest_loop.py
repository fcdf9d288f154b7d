"""The holders' event loop. It normally borrows the thread of the bodies' loop.

Handing every step to another thread and back would cost more than the step's commit does. So the two loops
take turns on one thread, and a second thread stands in only while a body blocks the first.
"""

import asyncio
import math
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any

from forerun.actors.tuning import PunctualSelector
from forerun.workflows.holder.body_loop import BodyLoop

_LOOK_SECONDS = 0.1
_STAND_IN_SECONDS = 0.005
_LONGEST_SECONDS = 60.0  # The wall clock may be set during a longer wait.
_ITERATIONS_A_TURN = 8  # The bodies get their turn even if this loop is never idle.


class _Selector(selectors.DefaultSelector):
    """A selector that never waits, since the host does the waiting."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        return super().select(0)


class _HostSelector(PunctualSelector):
    """Gives the guest a turn that is due, once for all the host's callbacks of one iteration."""

    def __init__(self) -> None:
        super().__init__()
        self.turn: Callable[[], None] = lambda: None
        self.turn_at = math.inf  # on the wall clock
        self.is_turn_due = self._has_polled = False

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if self.is_turn_due or (left := self.turn_at - time.time()) <= 0:
            self.is_turn_due, timeout = False, 0  # The turn may give the host more to do.
            self.turn()
        elif timeout != 0:
            timeout = min(timeout or left, left, _LONGEST_SECONDS)
        # A step takes several iterations, and a poll costs more than most of them.
        self._has_polled = timeout != 0 or not self._has_polled
        return super().select(timeout) if self._has_polled else []


class GuestLoop(asyncio.SelectorEventLoop):
    """`is_host_stuck` reports the blocks that the host can't see for itself, as in a protocol's callback."""

    _ready: deque[Any]

    def __init__(self, is_host_stuck: Callable[[], bool]) -> None:
        self._host_selector = _HostSelector()
        self.host = host = BodyLoop(self._host_selector)
        vars(host)["time"] = time.monotonic  # It is read twice for each callback, and this saves a call.
        self._context = Context()
        self._host_selector.turn = asyncio.Handle(host.call, (self._turn_on_host, ()), host, Context())._run
        self._lock = threading.Lock()
        self._on_alarm: Callable[[], object] = lambda: None
        self.thread: threading.Thread | None = None  # the one that is running this loop right now
        super().__init__(files := _Selector())
        # A selector is itself readable whenever one of the files that it watches is ready.
        reader = files.fileno(), host.call, self._turn_on_host, (True,)
        host.call_soon_threadsafe(host.add_reader, *reader, context=self._context)
        threading.Thread(
            target=self._stand_by, args=(is_host_stuck,), name="forerun-holds", daemon=True
        ).start()

    def set_alarm(self, when: float, callback: Callable[[], object]) -> None:
        """Replaces the loop's one alarm, which is on the wall clock. Unlike a timer, it is free to move."""
        self._host_selector.turn_at, self._on_alarm = when, callback

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> asyncio.Handle:  # type: ignore[override]
        self._ready.append(handle := asyncio.Handle(callback, args, self, context))
        return handle

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        if not self.host.is_current:
            return super().call_soon_threadsafe(callback, *args, context=context)
        if self.thread is not self.host.thread:
            self._make_turn_due()
        return self.call_soon(callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        turn = partial(self._turn_on_host, True)
        self.host.call_soon_threadsafe(self.host.wake_at, when, turn, context=self._context)
        return super().call_at(when, callback, *args, context=context)

    def _turn_on_host(self, has_input: bool = False) -> None:
        with self._lock:
            self._turn(has_input)
        if self._ready:
            self._ask_for_turn()

    def _ask_for_turn(self) -> None:
        self.host.call_soon_threadsafe(self._make_turn_due, context=self._context)

    def _make_turn_due(self) -> None:
        self._host_selector.is_turn_due = True

    def _turn(self, has_input: bool) -> None:
        """`has_input` says that a file may be ready or a timer due. Other turns need no system call."""
        outer, self.thread, ready = asyncio._get_running_loop(), threading.current_thread(), self._ready
        asyncio._set_running_loop(self)
        try:
            if self._host_selector.turn_at <= time.time():
                self._host_selector.turn_at = math.inf
                self.call_soon(self._on_alarm, context=self._context)
            if has_input:
                self._run_once()  # type: ignore[attr-defined]
            for _ in range(_ITERATIONS_A_TURN):
                if not ready:
                    break
                for _ in range(len(ready)):
                    if not (handle := ready.popleft())._cancelled:
                        handle._run()
        finally:
            asyncio._set_running_loop(outer)
            self.thread = None

    def _stand_by(self, is_host_stuck: Callable[[], bool]) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            while (self.host.is_blocked or is_host_stuck()) and self._lock.acquire(blocking=False):
                try:
                    self._turn(has_input=True)
                finally:
                    self._lock.release()
                # A host that is moving again may have gone to sleep before this turn had set the alarm.
                if self._ready or not self.host.is_blocked:
                    self._ask_for_turn()
                time.sleep(_STAND_IN_SECONDS)
