"""Takes a hold's step calls through their attempts: when each may start, and what its ending means."""

import asyncio
from collections import deque
from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, Any, Protocol

from forerun.storage import events as ev
from forerun.storage.errors import FatalError, ForerunError, StepCrashed, StepError
from forerun.storage.failures import capture
from forerun.storage.protocol import Chunk
from forerun.workflows.abort import Abort
from forerun.workflows.calls import Call
from forerun.workflows.steps import StepInfo

if TYPE_CHECKING:
    from forerun.workflows.hold import Hold

_OUTCOMES_TO_REJOIN = 20


class Runner(Protocol):
    """Runs bodies. It ends each attempt once, later, with `complete`, `fail` or `cancelled`."""

    def start(self, attempt: "Attempt") -> None: ...

    def cancel(self, attempt: "Attempt") -> None: ...


class Attempt:
    """One execution of a step's body. Once it has ended, or its hold has, its methods do nothing."""

    __slots__ = ("attempts", "began", "call", "hold", "live", "number", "signals", "work")

    def __init__(self, attempts: "Attempts", call: Call) -> None:
        self.attempts = attempts
        self.hold = attempts.hold
        self.call = call
        self.number = call.failed + 1
        self.began = attempts.hold.clock()
        self.live = True
        self.signals: dict[str, Abort] = {}
        self.work: Any = None  # the runner's own; None until the body starts

    def info(self) -> StepInfo:
        hold, position = self.hold, self.call.position
        return StepInfo(hold.run_id, position, self.number, hold.vm.derive("step", position))

    def complete(self, value: bytes, trace: Any = None) -> None:
        if self._end():
            hold = self.hold
            hold.write(ev.StepCompleted(*self.head(), self.began, hold.vm.shrink(value), trace))

    def fail(self, error: BaseException, trace: Any = None, final: bool = False) -> None:
        if not self._end():
            return
        if not isinstance(error, Exception) or isinstance(error, StopIteration):
            # In the workflow these would not read as a step that failed.
            error = _caused(StepError(f"the step {self.call.step.name} raised {error!r}"), error)
        pause = None if final else self._pause(error)
        head, failure = self.head(), capture(error)
        if pause is None:
            self.hold.write(ev.StepFailed(*head, self.began, failure, trace))
        else:
            self.attempts.rest(ev.StepRetrying(*head, self.began, failure, head[0] + pause, trace))

    def cancelled(self) -> None:
        if self._end():
            self.hold.write(ev.StepCancelled(*self.head()))

    def emit(self, stream: str, value: bytes) -> None:
        if self.live:
            hold = self.hold
            execution = f"{hold.token}.{self.number}"
            hold.pipeline.write_chunk(Chunk(stream, hold.vm.shrink(value), self.call.position, execution))
            hold.stir()

    def set_attributes(self, values: dict[str, str | None]) -> None:
        if self.live:
            self.hold.write(ev.StepAttributesSet(self.hold.clock(), values))

    def signal(self, position: str, announce: Callable[[bytes], object]) -> Abort:
        """Its view of one of the run's `Abort`s."""
        if position not in self.signals:
            view = Abort.view(position, announce, self.attempts.abort_reason(position))
            self.signals[position] = view
            if self.live and not view.aborted:
                self.attempts.views.setdefault(position, {})[view] = None
        return self.signals[position]

    def abort(self, position: str, reason: bytes) -> None:
        if self.live and self.attempts.abort_reason(position) is None:
            self.hold.write(ev.Aborted(self.hold.clock(), position, reason))
            self.attempts.spread_abort(position, reason)

    def head(self) -> tuple[float, str, str, bytes, int]:
        call = self.call
        return self.hold.clock(), call.position, call.step.name, call.digest, self.number

    def _end(self) -> bool:
        if not self.live:
            return False
        self.live = False
        self.attempts.ended(self.call.position)
        for position, view in self.signals.items():
            self.attempts.views.get(position, {}).pop(view, None)
        return True

    def _pause(self, error: Exception) -> float | None:
        """How long to rest before the next attempt, or None if there is to be none."""
        retry = self.call.step.retry
        if self.number >= retry.attempts or isinstance(error, FatalError) or self.call.waiter.held_back:
            return None
        try:
            pause = retry.pause(self.number, error)
        except Exception as fault:
            error.add_note(f"It was not retried, because its retry policy raised {fault!r}")
            return None
        asked = getattr(error, "retry_after", None) if isinstance(error, ForerunError) else None
        return max(pause, float(asked)) if isinstance(asked, Real) else pause


def _caused(error: Exception, cause: BaseException) -> Exception:
    error.__cause__ = None if isinstance(cause, asyncio.CancelledError) else cause
    return error


class Attempts:
    def __init__(self, hold: "Hold", runner: Runner) -> None:
        self.hold = hold
        self._runner = runner
        self.live: dict[str, Attempt] = {}
        self.on_room: list[Callable[[], object]] = []  # emitters that wait for the pipeline
        self.views: dict[str, dict[Abort, None]] = {}  # those of live attempts, by their `Abort`'s position
        self._settled: set[str] = set()  # their outcome is written, and the code hasn't had it
        self._unlogged: dict[str, Attempt] = {}
        self._gated: deque[tuple[int, Attempt]] = deque()  # each waits until so many writes are confirmed
        self._floor = self._outcomes = 0
        self._abort_reasons: dict[str, bytes] = {}
        self._reasons_of_code = hold.vm.aborts.reasons

    @property
    def has_proved_itself(self) -> bool:
        """Whether an isolated run, now between steps, should make room for others that need isolating."""
        return self._outcomes >= _OUTCOMES_TO_REJOIN and not self.live

    def abort_reason(self, position: str) -> bytes | None:
        return self._abort_reasons.get(position) or self._reasons_of_code.get(position)

    def wait_for_writes(self) -> None:
        """No step starts until all that is written so far is committed."""
        self._floor = self.hold.pipeline.written

    def recover(self, crashed: bool) -> None:
        """Deals with the attempts that an earlier holder started and never ended."""
        for call in list(self.hold.vm.calls.open_calls.values()):
            if call.started and (crashed or call.step.retry.attempts == 1):
                self._open(call).fail(StepCrashed(f"the process that ran the step {call.step.name} died"))

    def review(self) -> None:
        """Starts what may start, and cancels what the code has cancelled."""
        vm = self.hold.vm
        if vm.cancel_requested:  # nothing new starts before the code has heard of it
            return
        if self.hold.alone and self.has_proved_itself:
            return
        stirred, vm.calls.stirred = vm.calls.stirred, {}
        for position, call in stirred.items():
            if position in self._settled:
                continue
            if call.waiter.held_back:
                self._cancel(call)
            elif not call.resting and position not in self.live:
                self._begin(call)
        gated = self._gated
        while gated and gated[0][0] <= self.hold.pipeline.confirmed:
            if (attempt := gated.popleft()[1]).live:
                self._runner.start(attempt)

    def log_starts(self) -> None:
        """Called when a batch leaves. A step that has ended by then needs no start in the log."""
        for attempt in self._unlogged.values():
            self.hold.pipeline.write(ev.StepStarted(*attempt.head()))
        self._unlogged.clear()

    def ended(self, position: str) -> None:
        del self.live[position]
        self._unlogged.pop(position, None)
        self._settled.add(position)

    def delivered(self, position: str) -> None:
        self._outcomes += 1
        self._settled.discard(position)

    def rest(self, event: ev.StepRetrying) -> None:
        self._settled.discard(event.position)
        self.hold.vm.calls.retrying(event)
        self.hold.write(event)

    def spread_abort(self, position: str, reason: bytes) -> None:
        self._abort_reasons.setdefault(position, reason)
        for view in self.views.pop(position, ()):
            view.trip(reason)

    def make_room(self) -> None:
        waiting, self.on_room = self.on_room, []
        for resume in waiting:
            resume()

    def abandon(self) -> None:
        for attempt in list(self.live.values()):
            attempt.live = False
            if attempt.work is not None:
                self._runner.cancel(attempt)
        self.live.clear()
        self.views.clear()
        self._unlogged.clear()
        self.make_room()

    def _open(self, call: Call) -> Attempt:
        attempt = self.live[call.position] = Attempt(self, call)
        return attempt

    def _begin(self, call: Call) -> None:
        hold, attempt = self.hold, self._open(call)
        if call.step.barrier or hold.alone:
            hold.pipeline.write(ev.StepStarted(*attempt.head()))
            self._gated.append((hold.pipeline.written, attempt))
            return
        self._unlogged[call.position] = attempt
        if self._floor > hold.pipeline.confirmed:
            self._gated.append((self._floor, attempt))
        else:
            self._runner.start(attempt)

    def _cancel(self, call: Call) -> None:
        attempt = self.live.get(call.position) or self._open(call)
        if attempt.work is None:
            attempt.cancelled()
        else:
            self._runner.cancel(attempt)
