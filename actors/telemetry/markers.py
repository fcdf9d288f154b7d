"""Rows for the dashboard's table of tasks. Each is a named call to an actor, which costs no process.

Ray's metrics keep a series for every task name for as long as the caller lives, and its table holds only so
many rows. So names that are new each time are rationed.
"""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from forerun.actors.cluster.address import Address
from forerun.actors.telemetry.notices import as_one_line


class Failed(Exception):
    """Makes Ray show a task as failed, with this text."""


class Ration:
    """Allows `burst` uses at once, and after those one in every `seconds`."""

    def __init__(self, burst: int, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._burst, self._seconds, self._clock = burst, seconds, clock
        self._left, self._counted_at = float(burst), clock()

    def take(self) -> bool:
        now = self._clock()
        self._left = min(self._left + (now - self._counted_at) / self._seconds, self._burst)
        self._counted_at = now
        if allowed := self._left >= 1:
            self._left -= 1
        return allowed


def ration_of_names() -> Ration:
    """For runs and remote steps that are under way."""
    return Ration(500, 5.0)


def ration_of_failures() -> Ration:
    return Ration(100, 10.0)


def step_task_name(name: str, run_id: str, step_id: str, detail: str) -> str:
    return as_one_line(f"{name} {run_id} (step {step_id}, {detail})")


def submit(method: Any, name: str, *args: object) -> None:
    """Calls an actor's method as a task that the dashboard lists, and doesn't wait for it."""
    # Ray would log an error that nobody has asked for, and making a future counts as asking.
    method.options(name=as_one_line(name), enable_task_events=True).remote(*args).future()


class Markers:
    """One actor's markers. That actor passes its `marker` calls to `serve`. Use it on the actor's loop."""

    def __init__(self, address: Address, actor_name: str) -> None:
        self._address, self._actor_name = address, actor_name
        self._actor: Any = None
        self._numbers = itertools.count()
        self._endings: dict[int, asyncio.Future[str]] = {}

    def open(self, name: str) -> Callable[[str], None]:
        """Shows a running task. Returns what ends it, given an error's text, or none for a success."""
        self._actor = self._actor or self._address.actor(self._actor_name)
        submit(self._actor.marker, name, number := next(self._numbers))
        ending = self._endings[number] = asyncio.get_running_loop().create_future()
        return ending.set_result

    async def serve(self, number: int) -> None:
        # The shield lets someone cancel the task through Ray, which does nothing to what it stands for.
        if (ending := self._endings.pop(number, None)) and (error := await asyncio.shield(ending)):
            raise Failed(error)


class Banner:
    """A running task whose name is a text that changes. Each change finishes it and begins another."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._changes = Ration(20, 60.0)
        self._text = ""
        self._end: Callable[[str], None] | None = None

    def show(self, text: str) -> None:
        """An empty text takes it down. Call it again and again, since a change may have to wait."""
        if text != self._text and (not text or self._changes.take()):
            if self._end:
                self._end("")
            self._text, self._end = "", None
            with suppress(ValueError):  # The engine is ending, and its actors' names are gone.
                self._text, self._end = text, self._markers.open(text) if text else None
