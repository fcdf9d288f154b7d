"""One hold on one run: feeds its VM from the log and from its own unconfirmed writes."""

import math
import threading
import traceback
from collections.abc import Callable, Iterable
from typing import Protocol

from msgspec.structs import replace

from forerun.errors import ForerunError, StoreUnavailable
from forerun.storage.codec.exceptions import printable
from forerun.storage.model import events as ev
from forerun.storage.model.messages import Append, Claim, Confirm, Park
from forerun.storage.model.requests import Start
from forerun.storage.model.rows import STATE
from forerun.workflows.define.definition import Body
from forerun.workflows.holder import admission, gate
from forerun.workflows.holder.attempts import Attempts, Runner
from forerun.workflows.holder.parking import reason_to_park
from forerun.workflows.holder.pipeline import Pipeline
from forerun.workflows.holder.reviser import Blobs, Reviser, RunBlobs
from forerun.workflows.vm.monkeypatches import muting_repeats
from forerun.workflows.vm.vm import VM

DEFAULT_DEPTH = 2
# When workflow code has failed, its running steps get this long to end before they are cancelled. Some would
# never end by themselves, because they wait for that code to stop them.
PATIENCE_SECONDS = 10.0


class Interrupted(BaseException):
    """Raised from another thread in workflow code that never yields. `except Exception` lets it pass."""


class _Superseded(Exception):
    """The run was upgraded during this hold, so this code must decide nothing more for it."""


class HoldOwner(Protocol):
    """What a hold needs of its holder."""

    runner: Runner
    blobs: Blobs
    clock: Callable[[], float]
    body_of: Callable[[str], Body]
    linger: float
    slow_seconds: float
    begins_overlapped: dict[str, bool]
    append_bytes: int
    is_crowded: bool
    draining: bool
    stopping: bool
    drains: int
    inert_boundaries: int
    running: tuple[str, VM] | None
    lock: threading.Lock

    def schedule(self, hold: "Hold") -> None: ...

    def trace_of(self, hold: "Hold") -> dict[str, str] | None: ...

    def retrying(self, hold: "Hold", event: ev.StepRetrying) -> None: ...

    def unwind(self, vm: VM) -> None: ...


class Hold:
    """A holder's possession of one run, from a claim until the run parks, ends or is fenced.

    It replays the log into the VM, starts the steps that the code calls, and queues every new event for
    the log.
    """

    def __init__(self, holder: HoldOwner, claim: Claim, cached: VM | None) -> None:
        self.holder = holder
        self.clock: Callable[[], float] = holder.clock
        self.claim = claim
        self.run_id, self.epoch, self.alone = claim.run_id, claim.epoch, claim.alone
        self.vm = cached or VM(lambda: holder.body_of(claim.workflow), RunBlobs(holder.blobs, claim.run_id))
        self._reviser = Reviser(claim, self.vm.core)
        self.pipeline = Pipeline(claim.run_id, claim.epoch, self._reviser.stored)
        if claim.leeway:
            self.vm.allow(claim.leeway)
        self.now = 0.0  # The clock's reading when the latest `advance` began.
        self.attempts = Attempts(self, holder.runner, claim.checkpoints)
        self.known = claim.start if cached else claim.base  # how many of the log's entries the VM has had
        self.length = claim.length
        self.caught_up = False
        self._replays = cached is None and claim.seen > claim.base
        # This is set when the VM can't go on. Earlier writes and running steps' outcomes are still committed.
        self.broken: Park | None = None
        self.interruption = ""  # why another thread has raised `Interrupted` in its code
        self.harms_neighbours = False
        self.is_surplus = False  # Its holder has more than its share of the runs.
        self.observation: gate.OutOfBandObservation | None = None
        self.boundaries = self.inert_boundaries = 0
        self._entries: list[bytes | None] = claim.entries if self.known == claim.start else []
        self._confirmed: list[ev.Event] = []
        self._delivering: set[type] = set()
        self._ending_written = False
        self._drained_at = -1
        self._held_up = 0.0  # For how long the code's work on early results has kept them from the log.
        # Whether the next result goes to the log before it goes to the code.
        self._overlaps = holder.begins_overlapped.get(claim.workflow, False)
        self.sends_first = False  # Whether to advance it again as soon as its writes have been taken.
        self._cancel_bodies_at = math.inf

    @property
    def name(self) -> str:
        return self.claim.workflow.partition(":")[2]

    @property
    def should_move(self) -> bool:
        """Whether to give the run up as soon as it has no body in flight."""
        is_unwanted = self.holder.draining or self.is_surplus or self.is_stopping
        return is_unwanted or (self.alone and self.attempts.has_proved_itself)

    @property
    def is_stopping(self) -> bool:
        """Whether to start no step at all, and give the run up once those that are running have ended."""
        return self.holder.stopping or self.broken is not None

    @property
    def has_work_in_flight(self) -> bool:
        """Whether a body, or the record of one, would be lost if the run were taken away now."""
        return bool(self.attempts.live) or self.pipeline.written > self.pipeline.confirmed

    def schedule(self) -> None:
        self.holder.schedule(self)

    def write(self, event: ev.Event) -> None:
        self.pipeline.write(event)
        self.holder.schedule(self)

    def schedule_retry(self, event: ev.StepRetrying) -> None:
        self.vm.schedule_retry(event)
        self.holder.retrying(self, event)

    def confirm(self, confirm: Confirm) -> None:
        self._confirmed = self.pipeline.confirm()
        self._entries = confirm.entries
        if not self._confirmed and self._entries == [None]:  # The code has had it all already.
            self.known, self._entries = self.known + 1, []
        self.length = max(self.length, confirm.length)
        if self.attempts.on_confirm:
            self.attempts.confirmed()

    def advance(self) -> None:
        """Gives the code all that it may have now, and acts on what it decides."""
        pipeline, vm = self.pipeline, self.vm
        if (flight := pipeline.in_flight) and flight.leave:
            return
        self.now = self.clock()
        if self._overlaps and pipeline.has_unseen and not (flight or self._entries):
            # Sent now, the result is committed while the code works, and the next step needn't wait as long.
            self._overlaps, self.sends_first = False, True
            return
        vm.set_clock(self.now)
        early, written = self.inert_boundaries, pipeline.written
        if not self.broken and (self._entries or pipeline.has_unseen):
            try:
                self._feed()
            except (Exception, Interrupted) as error:
                self._break(error)
        if self.interruption and not self.broken:  # The code caught `Interrupted`, and can't be trusted.
            self._break(Interrupted())
        if not self.broken and (self.caught_up or self._catch_up()):
            self._act()
            if self.inert_boundaries > early:
                self._weigh_overlap(has_written=pipeline.written > written, is_first=not early)
        elif self.broken:
            with self.holder.lock:
                self.attempts.review()
            if self.now >= self._cancel_bodies_at:
                self._cancel_bodies_at = math.inf
                self.attempts.interrupt()

    def take(self) -> Append | None:
        """The next append, if one is needed and none is in flight. Call it after `advance`."""
        pipeline = self.pipeline
        if pipeline.in_flight:
            return None
        leave = None if self.attempts.live else self.broken or self._leaving()
        if not (leave or (self.known < self.length and not self.broken) or self._has_writes_to_send()):
            return None
        if self.now < self.attempts.batch_until() and not self.broken:
            return None
        append = pipeline.send(self.known, self.holder.append_bytes)
        if state := append.latest.get(STATE):
            append.latest[STATE] = self._reviser.state(state)
        if not pipeline.unsent:
            append.leave = self._reviser.stored(leave) if isinstance(leave, ev.Continued) else leave
        append.revised = self._reviser.take()
        if self.vm.ending:
            append.left = self.vm.hooks.leftovers()
            append.effects = list(map(self._reviser.for_row, append.effects))
        if keys := self.vm.take_blob_keys():
            append.blobs = keys
        return append

    def ask_for_news(self) -> Append:
        """An append with no writes, whose confirmation brings what others have written."""
        return self.pipeline.send(self.known, room=0)

    def next_due(self) -> float:
        flight, vm = self.pipeline.in_flight, self.vm
        busy = self.caught_up and not self.broken and not vm.ending and not (flight and flight.leave)
        if not busy:
            return self._cancel_bodies_at if self.attempts.live else math.inf
        due = min(vm.next_due(), self.attempts.next_start_due())
        return min(due, until) if (until := self.attempts.batch_until()) > self.now else due

    def drop(self) -> None:
        self.attempts.abandon()
        self.holder.unwind(self.vm)

    def _has_writes_to_send(self) -> bool:
        """That a message was read needs no commit of its own if a step's start or outcome follows soon."""
        unsent = self.pipeline.unsent
        if unsent and self.attempts.next_start_due() < math.inf and not self.broken:
            return any(type(each) is not ev.MessagesRead for each in reversed(unsent))
        return bool(unsent)

    def _feed(self) -> None:
        holder = self.holder
        try:
            holder.running = self.run_id, self.vm
            with self.vm:
                if self._entries and self.known < self.claim.seen:
                    with muting_repeats():
                        self._consume_log()
                elif self._entries:
                    self._consume_log()
                if self.pipeline.has_unseen:
                    self._run_ahead()
        finally:
            with holder.lock:
                holder.running = None

    def _consume_log(self) -> None:
        vm, entries, self._entries = self.vm, self._entries, []
        for entry in entries:
            replaying = self.known < self.claim.seen
            if entry is None:
                for event in self._confirmed:
                    self._deliver(event)
            else:
                for event in ev.unpack_events(entry):
                    if type(event) is ev.Upgraded and self.known >= self.claim.length:
                        raise _Superseded
                    if type(event) is ev.StepCompleted:
                        self._reviser.note(event.name, event.value)
                    vm.feed(event, replaying)
            self.known += 1

    def _run_ahead(self) -> None:
        pipeline, vm = self.pipeline, self.vm
        depth = 0 if self.alone else DEFAULT_DEPTH if vm.options.run_ahead is None else vm.options.run_ahead
        while pipeline.ahead < min(depth, len(pipeline.inputs)):
            event = pipeline.inputs[pipeline.ahead]
            if type(event) is not ev.StepCompleted or vm.calls.open_calls[event.position].step.barrier:
                return
            if self._drained_at == pipeline.confirmed:
                return
            self.boundaries += 1
            self.observation = gate.observe(vm, self.now)
            if not self.observation.inert:
                self._drained_at = pipeline.confirmed
                self.holder.drains += 1
                return
            self.inert_boundaries += 1
            self.holder.inert_boundaries += 1
            pipeline.step_ahead()
            self._deliver(event)

    def _weigh_overlap(self, has_written: bool, is_first: bool) -> None:
        """A result that waits for the code shares its commit with what the code decides, such as the ending.

        So results go first only once that wait has cost as much as a commit, and has brought nothing.
        """
        is_in_chain = self.attempts.is_gated and not (has_written or self.holder.is_crowded)
        self._held_up = self._held_up * is_in_chain + self.clock() - self.now
        self._overlaps = self._held_up > self.holder.slow_seconds
        if is_first:
            self.holder.begins_overlapped[self.claim.workflow] = self._overlaps and is_in_chain

    def _deliver(self, event: ev.Event) -> None:
        if isinstance(event, ev.StepEvent):
            self.attempts.delivered(event.position)
        else:
            self._delivering.discard(type(event))
        self.vm.feed(event)

    def _catch_up(self) -> bool:
        if self.known < self.claim.length:
            return False
        self.caught_up = True
        if self._replays and self.vm.slots.tickets:  # A cached VM has the same code, and may have many.
            admission.release_unwanted(self.vm, self.pipeline)
        if self._replays and self.vm.calls.any_started():
            self._write_decisions(self.vm.take_decisions())
            self.attempts.recover(self.claim.crashed, self.claim.loss)
        elif self.claim.crashed:
            reason = "its process died again and again with no step running: look at the workflow's own code"
            cause = f" ({self.claim.loss})" if self.claim.loss else ""
            self.broken = Park("stalled", reason + cause, force=True)
            return False
        return True

    def _act(self) -> None:
        vm, pipeline = self.vm, self.pipeline
        if vm.state.unsaved is not None:  # It goes first, so that whoever gets a reply finds the new state.
            pipeline.save(STATE, vm.state.take())
        if decisions := vm.take_decisions():
            self._write_decisions(decisions)
        if vm.ending:
            if not self._ending_written and not isinstance(vm.ending, ev.Continued):
                self._ending_written = True
                pipeline.write(vm.ending)
            return
        for kind in (ev.CancelDelivered, ev.Woken) if vm.owed_events else ():
            if kind in vm.owed_events:
                self._deliver_request(kind)
        for fired in vm.take_due_timers():
            pipeline.write(fired)
        with self.holder.lock:
            self.attempts.review()

    def _write_decisions(self, decisions: Iterable[ev.Decision]) -> None:
        for decision in decisions:
            self.pipeline.write(self._traced(decision) if type(decision) is ev.Requested else decision)
            if isinstance(decision, ev.HookOpened):
                self.attempts.wait_for_writes()  # The next step may give the hook's token to outsiders.
            elif isinstance(decision, ev.AbortRaised):
                self.attempts.spread_abort(decision.position, decision.reason)

    def _traced(self, asked: ev.Requested) -> ev.Requested:
        """Adds the trace context to a child's start. The VM never sees it, so it can't affect a replay."""
        if isinstance(asked.request, Start) and (trace := self.holder.trace_of(self)):
            return replace(asked, request=replace(asked.request, trace=trace))
        return asked

    def _deliver_request(self, kind: type[ev.CancelDelivered | ev.Woken]) -> None:
        if kind not in self._delivering:
            self._delivering.add(kind)
            self.pipeline.write(kind(self.now))

    def _leaving(self) -> Park | ev.Continued | None:
        vm, pipeline = self.vm, self.pipeline
        if not self.caught_up or self.known < self.length:
            return None
        if isinstance(vm.ending, ev.Continued):
            trace = (vm.started and vm.started.trace) or self.holder.trace_of(self)
            return replace(vm.hand_over(vm.ending), trace=trace)
        if vm.ending or pipeline.has_unseen:
            return None
        if pipeline.asked_through > pipeline.confirmed:
            return None  # If the queue has room, the slot comes with the confirmation.
        if not self.should_move:
            return reason_to_park(vm, self.now + self.holder.linger)
        park = None if vm.calls.changed else reason_to_park(vm, self.now)
        return replace(park or Park("running", ""), isolate=self.harms_neighbours, elsewhere=self.is_surplus)

    def _break(self, error: BaseException) -> None:
        self._cancel_bodies_at = self.clock() + PATIENCE_SECONDS
        if isinstance(error, _Superseded):
            self.broken = Park("running", "", force=True)
            return
        if isinstance(error, StoreUnavailable):
            self.broken = Park("waiting", printable(str(error)), self.clock() + 1, force=True)
            return
        text = self.interruption or (
            str(error)
            if isinstance(error, ForerunError)
            else "".join(traceback.format_exception(error, limit=-2))
        )
        self.broken = Park("stalled", printable(text.strip()[-4000:]), force=True)
