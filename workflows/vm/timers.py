"""A run's sleeps and timeouts. The log has when each is due, so a replay never works it out again."""

import math
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any, Literal

from forerun.errors import InvalidInput
from forerun.storage.model.events import TimerSet
from forerun.workflows.vm.core import Core
from forerun.workflows.vm.loop import Handle

Kind = Literal["sleep", "timeout"]
RUN_TIMEOUT = "timeout"  # the position of the run's own timer


class Timer(Handle):
    """The handle that `call_later` returns in a workflow."""

    kind: Kind = "timeout"
    position: str = ""
    time: float = 0.0
    timers: "Timers | None" = None  # It is set with the timer.

    def cancel(self) -> None:
        self.callback = None
        if self.timers:
            self.timers.remove(self.position)

    def when(self) -> float:
        return self.time


class Timers:
    """One run's open timers, by position. A timer fires only when the log says that it has."""

    def __init__(self, vm: Core) -> None:
        self._vm = vm
        self.open: dict[str, Timer] = {}

    def add(self, delay: float, callback: Callable[..., object], args: Any, context: Context | None) -> Timer:
        """The delay counts from now on the holder's clock: the code's own stands still between events."""
        if math.isnan(delay):
            raise InvalidInput("a timer's delay can't be NaN")
        vm, delay = self._vm, float(delay)  # the log can't hold a NumPy number
        is_sleep = getattr(callback, "__name__", "") == "_set_result_unless_cancelled"  # asyncio.sleep's
        timer = Timer(callback, args, copy_context() if context is None else context)
        timer.time = vm.now + delay
        due = max(vm.wall, vm.now) + delay
        return self.set(timer, vm.loop.next_position(), "sleep" if is_sleep else "timeout", due)

    def set(self, timer: Timer, position: str, kind: Kind, due: float) -> Timer:
        timer.timers, timer.position, timer.kind = self, position, kind
        self.open[position] = timer
        vm = self._vm
        vm.agenda.set(position, due)
        vm.decide(TimerSet(vm.wall, position, kind, due))
        if vm.causes.is_tracing:
            vm.causes.opened(position)
        if vm.earlier:
            vm.match_kept(timer)
        return timer

    def remove(self, position: str) -> Timer | None:
        self._vm.agenda.discard(position)
        if self._vm.causes.is_tracing:
            self._vm.causes.dropped(position)
        return self.open.pop(position, None)

    def restore(self, logged: TimerSet) -> None:
        """Takes a timer's due time from the log, in place of the one that this replay worked out."""
        if logged.position in self.open:
            self._vm.agenda.set(logged.position, logged.due)

    def fire(self, position: str, at: float) -> None:
        vm, mark = self._vm, (position, at)
        if vm.causes.is_tracing:
            vm.causes.ended(position, mark, None, is_harmless=True)
        if timer := self.remove(position):
            if position == RUN_TIMEOUT:
                vm.causes.interrupted(mark)
            elif timer.kind == "timeout":
                vm.causes.timed_out(position, mark)
            vm.tick(at)
            vm.loop.ready.append(timer)

    def end_sleeps(self, at: float) -> None:
        """Fires every sleep early, for a wake-up. Timeouts stay as they are."""
        for position in [position for position, timer in self.open.items() if timer.kind == "sleep"]:
            self.fire(position, at)
