"""A timer on an event loop, for the earliest of several times on the wall clock."""

import asyncio
import math
import time
from collections.abc import Callable

_LONGEST_SECONDS = 60.0  # The wall clock may be set during a longer wait.


class Alarm:
    """It may fire early, so its owner must look at what is due and set it again."""

    def __init__(self, loop: asyncio.AbstractEventLoop, fire: Callable[[], object]) -> None:
        self._loop = loop
        self._fire = fire
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf

    def set(self, due: float) -> None:
        """Does nothing if it is set to fire sooner."""
        if due < self._due:
            if self._timer:
                self._timer.cancel()
            delay = min(max(due - time.time(), 0.0), _LONGEST_SECONDS)
            self._timer, self._due = self._loop.call_later(delay, self._go_off), due

    def _go_off(self) -> None:
        self._timer, self._due = None, math.inf
        self._fire()
