"""Takes a hold's step calls through their attempts: when each may start, and what its ending means."""

import math
from collections import deque
from collections.abc import Callable
from itertools import takewhile
from typing import Any, Protocol

from forerun.errors import DefinitionError, FatalError, StepCrashed
from forerun.storage.codec.exceptions import capture
from forerun.storage.model import events as ev
from forerun.storage.model.messages import Chunk, Park
from forerun.storage.model.requests import QueueLimits
from forerun.storage.model.rows import ExecutionRow
from forerun.workflows.define.steps import StepInfo
from forerun.workflows.failover.classify import asked_delay
from forerun.workflows.holder import admission
from forerun.workflows.holder.checkpoints import Checkpoints
from forerun.workflows.holder.pipeline import Pipeline
from forerun.workflows.vm.arguments import LARGE_BYTES
from forerun.workflows.vm.calls import StepCall
from forerun.workflows.vm.vm import VM

_OUTCOMES_TO_REJOIN = 20
_START_LOGGED_AFTER = 0.02  # A step that ends sooner has only its outcome written, which saves a commit.
_BATCH_SECONDS = 0.001
COPIED_BYTES = 256 << 20  # One run's running steps may hold this much in copies of their arguments.


class HeldRun(Protocol):
    """What attempts and their runners need of the hold that they belong to."""

    run_id: str
    epoch: int
    alone: bool
    harms_neighbours: bool
    broken: Park | None
    vm: VM
    pipeline: Pipeline
    clock: Callable[[], float]
    now: float

    @property
    def should_move(self) -> bool: ...

    @property
    def is_stopping(self) -> bool: ...

    def schedule(self) -> None: ...

    def write(self, event: ev.Event) -> None: ...

    def schedule_retry(self, event: ev.StepRetrying) -> None: ...


class Runner(Protocol):
    """Runs bodies. It ends each attempt once, later, with `complete`, `fail` or `cancelled`."""

    def start(self, attempt: "Attempt") -> None: ...

    def has_begun(self, attempt: "Attempt") -> bool: ...

    def withdraw(self, attempt: "Attempt") -> bool:
        """Takes back a body that hasn't begun, and doesn't end its attempt. False if it is too late."""

    def cancel(self, attempt: "Attempt") -> None: ...


class Attempt:
    """One execution of a step's body. Once it has ended, or its hold has, its methods do nothing."""

    __slots__ = (
        "attempts",
        "began",
        "call",
        "execution",
        "hold",
        "is_logged_first",
        "listens_to",
        "live",
        "number",
        "rests_on",
        "work",
    )

    def __init__(self, attempts: "Attempts", call: StepCall) -> None:
        self.attempts = attempts
        self.hold = attempts.hold
        self.call = call
        self.number = call.failed + 1
        self.began = attempts.hold.clock()
        # Once this many writes are confirmed, every result that the code had seen is committed.
        self.rests_on = attempts.hold.pipeline.seen_through
        self.live = True
        self.is_logged_first = False  # Whether its start is committed before its body begins.
        self.execution = ""  # its name in the run's streams, once it has emitted
        self.listens_to: tuple[str, ...] = ()
        self.work: Any = None  # the runner's own; None until the runner has it

    @property
    def ahead(self) -> bool:
        return self.rests_on > self.hold.pipeline.confirmed

    def info(self) -> StepInfo:
        hold, position = self.hold, self.call.position
        key, tick = hold.vm.idempotency_key(position), hold.vm.options.tick or None
        return StepInfo(hold.run_id, position, self.number, key, tick=tick)

    def complete(self, value: bytes, trace: Any = None) -> None:
        if self.live:
            self._end(ev.StepCompleted(*self.head(), self.began, value, trace))

    def fail(
        self, error: Exception, trace: Any = None, final: bool = False, wait: float | None = None
    ) -> None:
        """`wait` is the delay that the error asked for in another process, before it lost its headers."""
        if not self.live:
            return
        pause = None if final else self._pause(error, wait)
        head, failure = self.head(), capture(error)
        if pause is None:
            self._end(ev.StepFailed(*head, self.began, failure, trace))
        else:
            self._end(ev.StepRetrying(*head, self.began, failure, head[0] + pause, trace))

    def cancelled(self) -> None:
        if self.live and self.call.waiter.held_back:
            self._end(ev.StepCancelled(*self.head()))
        elif self.live:  # The code didn't ask for it, so the step is left to the run's next hold.
            self.attempts.close(self)
            self.hold.schedule()

    def emit(self, stream: str, value: bytes) -> None:
        if self.live:
            hold = self.hold
            if not self.execution:
                self.execution = ExecutionRow.name_of(hold.epoch, self.number, self.call.position)
                self.attempts.log_start(self)
                hold.pipeline.mark(self.execution, "running")
            hold.pipeline.write_chunk(
                Chunk(stream, hold.vm.core.shrink(value), self.call.position, self.execution)
            )
            hold.schedule()

    def set_attributes(self, values: dict[str, str | None]) -> None:
        if self.live:
            self.attempts.log_start(self)
            self.hold.write(ev.StepAttributesSet(self.hold.clock(), values))

    def checkpoint(self, value: bytes, then: Callable[[bool], object]) -> None:
        """Calls `then` with whether the value was committed."""
        if not self.live:
            then(False)
            return
        pipeline = self.hold.pipeline
        self.attempts.log_start(self)  # A repair keeps the key only of a call that the log mentions.
        self.attempts.checkpoints.save(self.call.position, value)
        self.hold.schedule()
        stored_at = pipeline.written
        self._when(lambda: pipeline.confirmed >= stored_at, lambda: then(pipeline.confirmed >= stored_at))

    def when_room(self, after_large_value: bool, then: Callable[[], object]) -> None:
        """Calls `then` when the step may emit more. Blobs aren't counted, so they go one at a time."""
        pipeline = self.hold.pipeline
        stored_at = pipeline.written if after_large_value else 0
        self._when(lambda: not pipeline.is_backed_up and pipeline.confirmed >= stored_at, then)

    def when_committed(self, then: Callable[[bool], object]) -> None:
        """Calls `then` with whether the results that this attempt started on were committed."""
        self._when(lambda: not self.ahead, lambda: then(not self.ahead))

    def listen(self, position: str, on_abort: Callable[[bytes], object]) -> None:
        """Calls `on_abort` with the reason, if the run's `Abort` at that position is or gets aborted."""
        if (reason := self.attempts.abort_reason(position)) is not None:
            on_abort(reason)
        elif self.live:
            self.listens_to += (position,)
            self.attempts.listeners.setdefault(position, {})[self] = on_abort

    def abort(self, position: str, reason: bytes) -> None:
        if self.live and self.attempts.abort_reason(position) is None:
            self.hold.write(ev.Aborted(self.hold.clock(), position, reason))
            self.attempts.spread_abort(position, reason)

    def head(self) -> tuple[float, str, str, bytes, int]:
        call = self.call
        return self.hold.clock(), call.position, call.step.name, call.digest, self.number

    def _when(self, condition: Callable[[], bool], then: Callable[[], object]) -> None:
        if condition() or self.attempts.abandoned:
            then()
        else:
            self.attempts.on_confirm.append(lambda: self._when(condition, then))

    def _end(self, event: ev.StepOutcome | ev.StepRetrying) -> None:
        if self.execution:
            self.hold.pipeline.mark(
                self.execution, "completed" if type(event) is ev.StepCompleted else "abandoned"
            )
        self.hold.write(event)
        self.attempts.ended(self, event)

    def _pause(self, error: Exception, wait: float | None) -> float | None:
        """How long to wait before the next attempt, or None if there is to be none."""
        retry = self.call.step.retry
        if self.number >= retry.attempts or isinstance(error, FatalError) or self.call.waiter.held_back:
            return None
        try:
            if not retry.covers(error):
                return None
            pause = retry.pause(self.number, error)
        except Exception as fault:
            error.add_note(f"It was not retried, because its retry policy raised {fault!r}")
            return None
        return max(pause, wait or asked_delay(error, self.hold.clock()) or 0.0)


class Attempts:
    """All the attempts of one hold, and the rules for when each may start."""

    def __init__(self, hold: HeldRun, runner: Runner, checkpoints: dict[str, bytes]) -> None:
        self.hold = hold
        self._runner = runner
        self.checkpoints = Checkpoints(hold.vm, hold.pipeline, checkpoints)
        self.live: dict[str, Attempt] = {}
        self.abandoned = False
        self.on_confirm: list[Callable[[], object]] = []
        self.listeners: dict[str, dict[Attempt, Callable[[bytes], object]]] = {}  # by an `Abort`'s position
        self._settled: set[str] = set()  # calls whose outcome is written, but not yet given to the code
        self._unlogged: dict[Attempt, float] = {}  # when each one's start is due in the log, earliest first
        self._gated: deque[tuple[int, Attempt]] = deque()  # Each waits until so many writes are confirmed.
        self._awaiting_memory: dict[str, StepCall] = {}
        self._copied_bytes = 0
        self._latest_ahead: Attempt | None = None
        self._batch_began = 0.0
        self._last_effect = 0  # the write that holds the latest outcome of a step that isn't speculative
        self._required_writes = self._outcomes = 0
        self._abort_reasons: dict[str, bytes] = {}
        self._reasons_of_code = hold.vm.aborts.reasons

    @property
    def has_proved_itself(self) -> bool:
        """Whether an isolated run should make room for others that need isolating."""
        return self._outcomes >= _OUTCOMES_TO_REJOIN

    @property
    def is_gated(self) -> bool:
        """Whether a step is waiting for a commit."""
        return bool(self._gated)

    def abort_reason(self, position: str) -> bytes | None:
        return self._abort_reasons.get(position) or self._reasons_of_code.get(position)

    def wait_for_writes(self) -> None:
        """No step starts until all that is written so far is committed."""
        self._required_writes = self.hold.pipeline.written

    def recover(self, crashed: bool, cause: str) -> None:
        """Deals with the attempts that an earlier holder started and never ended."""
        died = f"died: {cause}" if cause else "died"
        for call in list(self.hold.vm.calls.open_calls.values()):
            if call.started and (crashed or _runs_at_most_once(call)):
                self._open(call).fail(StepCrashed(f"the process that ran the step {call.step.name} {died}"))

    def review(self) -> None:
        """Starts what may start, and cancels what the code has cancelled."""
        hold, vm = self.hold, self.hold.vm
        if vm.hooks.has_undoable_read:  # No step may act on a message that another run can still get.
            vm.hooks.has_undoable_read = False
            self._log_slow_starts(math.inf)  # Otherwise the read's commit would wait for these.
            self.wait_for_writes()
        elif self._unlogged:
            self._log_slow_starts(hold.now)
        if hold.should_move:
            self._withdraw_unbegun()
            if not self.live:
                return
        if ev.CancelDelivered in vm.owed_events and not hold.broken:
            return  # No step starts until the code has been told of the cancellation.
        for call in () if hold.broken else vm.take_changed_calls():
            position = call.position
            if position in self._settled:
                continue
            if call.waiter.held_back:
                self._cancel(call)
            elif call.resting or position in self.live:
                continue
            elif hold.is_stopping:
                call.mark_changed()  # It is left to the VM's next hold.
            else:
                self._begin(call)
        gated = self._gated
        while gated and gated[0][0] <= hold.pipeline.confirmed:
            if (attempt := gated.popleft()[1]).live:
                self._launch(attempt)

    def log_start(self, attempt: Attempt) -> None:
        if self._unlogged.pop(attempt, None) is not None:
            self.hold.pipeline.write(ev.StepStarted(attempt.began, *attempt.head()[1:]))

    def next_start_due(self) -> float:
        return next(iter(self._unlogged.values()), math.inf)

    def batch_until(self) -> float:
        """While a step runs ahead, the results before it wait a moment so that its own can join them."""
        hold = self.hold
        if self._latest_ahead is None or self._last_effect > hold.pipeline.sent:
            return -math.inf
        # There is no wait if the clock was set back, since it would last too long.
        return self._batch_began + _BATCH_SECONDS if self._batch_began <= hold.now else -math.inf

    def ended(self, attempt: Attempt, event: ev.StepOutcome | ev.StepRetrying) -> None:
        self.close(attempt)
        if not self._may_run_ahead(attempt.call):
            self._last_effect = self.hold.pipeline.written
        if isinstance(event, ev.StepRetrying):
            self.hold.schedule_retry(event)
        else:
            self._settled.add(event.position)
            if self.checkpoints.saved:
                self.checkpoints.end(event.position, isinstance(event, ev.StepCompleted))

    def delivered(self, position: str) -> None:
        self._outcomes += 1
        self._settled.discard(position)

    def spread_abort(self, position: str, reason: bytes) -> None:
        self._abort_reasons.setdefault(position, reason)
        for on_abort in self.listeners.pop(position, {}).values():
            on_abort(reason)

    def confirmed(self) -> None:
        waiting, self.on_confirm = self.on_confirm, []
        for resume in waiting:
            resume()

    def interrupt(self) -> None:
        """Cancels the bodies that another hold may repeat."""
        for attempt in list(self.live.values()):
            if attempt.work is not None and not _runs_at_most_once(attempt.call):
                self._runner.cancel(attempt)

    def abandon(self) -> None:
        self.abandoned = True
        for attempt in list(self.live.values()):
            attempt.live = False
            if attempt.work is not None:
                self._runner.cancel(attempt)
        self.live.clear()
        self.listeners.clear()
        self._unlogged.clear()
        self._latest_ahead = None
        self.confirmed()

    def _may_run_ahead(self, call: StepCall) -> bool:
        return call.step.speculative or self.hold.vm.options.all_speculative

    def _open(self, call: StepCall) -> Attempt:
        attempt = self.live[call.position] = Attempt(self, call)
        self._copied_bytes += _copied_bytes(call)
        return attempt

    def close(self, attempt: Attempt) -> None:
        attempt.live = False
        del self.live[attempt.call.position]
        if attempt.call.step.queue:
            admission.release(self.hold.vm, self.hold.pipeline, attempt.call.position, self.hold.clock())
        self._unlogged.pop(attempt, None)
        for position in attempt.listens_to:
            self.listeners.get(position, {}).pop(attempt, None)
        if attempt is self._latest_ahead:
            self._latest_ahead = None
        self._copied_bytes -= _copied_bytes(attempt.call)
        room = COPIED_BYTES - self._copied_bytes
        # With no live attempt the run may be released, so every waiting call goes back to the VM.
        while self._awaiting_memory and (room > 0 or not self.live):
            call = self._awaiting_memory.pop(next(iter(self._awaiting_memory)))
            room -= _copied_bytes(call)
            call.mark_changed()

    def _begin(self, call: StepCall) -> None:
        if call.step.queue and not self._is_admitted(call, call.step.queue):
            return
        if self._copied_bytes >= COPIED_BYTES and _copied_bytes(call):
            self._awaiting_memory[call.position] = call
            return
        attempt, pipeline = self._open(call), self.hold.pipeline
        # A retry undoes a cancellation, and gives the clean-up's positions to other steps. It must know
        # which of their keys have been used, even if the run is killed now.
        if call.step.barrier or self.hold.alone or self.hold.vm.is_interrupted:
            attempt.is_logged_first = True
            pipeline.write(ev.StepStarted(*attempt.head(), at_most_once=_runs_at_most_once(call)))
            needed = pipeline.written
        else:
            needed = (
                self._required_writes
                if self._may_run_ahead(call)
                else max(self._required_writes, attempt.rests_on)
            )
        if needed > pipeline.confirmed:
            self._gated.append((needed, attempt))
        else:
            self._launch(attempt)

    def _is_admitted(self, call: StepCall, queue: QueueLimits) -> bool:
        try:
            return admission.is_admitted(self.hold.vm, self.hold.pipeline, call, queue)
        except DefinitionError as error:
            self._open(call).fail(error, final=True)
            return False

    def _launch(self, attempt: Attempt) -> None:
        if not attempt.is_logged_first:
            self._unlogged[attempt] = self.hold.now + _START_LOGGED_AFTER
        if attempt.ahead:
            self._latest_ahead, self._batch_began = attempt, self.hold.now
        self._runner.start(attempt)

    def _log_slow_starts(self, now: float) -> None:
        for attempt in list(takewhile(lambda each: self._unlogged[each] <= now, self._unlogged)):
            self.log_start(attempt)

    def _withdraw_unbegun(self) -> None:
        """Takes back the steps that haven't begun, unless the run is only draining and has one running."""
        waiting = [each for each in self.live.values() if not self._is_in_flight(each)]
        if len(waiting) == len(self.live) or self.hold.is_stopping:
            for attempt in waiting:
                if attempt.work is None or self._runner.withdraw(attempt):
                    self.close(attempt)
                    attempt.call.mark_changed()

    def _is_in_flight(self, attempt: Attempt) -> bool:
        """Once an at-most-once step's start is written, another holder would take it to have crashed."""
        return _runs_at_most_once(attempt.call) or (
            attempt.work is not None and self._runner.has_begun(attempt)
        )

    def _cancel(self, call: StepCall) -> None:
        self._awaiting_memory.pop(call.position, None)
        attempt = self.live.get(call.position) or self._open(call)
        if attempt.work is None:
            attempt.cancelled()
        else:
            self._runner.cancel(attempt)


def _runs_at_most_once(call: StepCall) -> bool:
    return call.step.retry.attempts == 1 and not call.step.speculative


def _copied_bytes(call: StepCall) -> int:
    """A remote step's copy is in another process, and small arguments never wait."""
    size = call.args.copied_bytes
    return size if size >= LARGE_BYTES and call.step.remote is None else 0
