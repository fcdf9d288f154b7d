"""The holder's state machine: messages from one log go in, and appends come out."""

import math
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from forerun.storage.model.events import Continued, StepRetrying
from forerun.storage.model.messages import Append, Claim, Confirm, Fenced, FromLog, Hello, LogGrew, ToLog
from forerun.workflows.define import definition
from forerun.workflows.holder.attempts import Runner
from forerun.workflows.holder.hold import Hold, Interrupted
from forerun.workflows.holder.reviser import Blobs
from forerun.workflows.vm.agenda import Agenda
from forerun.workflows.vm.vm import VM

_APPEND_BYTES = 1 << 20
_SLOW_SECONDS = 0.0005  # This is about what a commit takes.
_CACHED_VMS = 1000
_CACHED_BYTES = 256 << 20


class Observer:
    """Is told when holds begin and end and when steps are to be retried, for telemetry."""

    def began(self, hold: Hold) -> None: ...

    def ended(self, hold: Hold, fenced: bool) -> None: ...

    def retrying(self, hold: Hold, event: StepRetrying) -> None: ...

    def trace_of(self, hold: Hold) -> dict[str, str] | None:
        """The trace context for the run's children and its continuation."""
        return None


class Holder:
    """Runs the workflows that one log has given it.

    It does no I/O. Its driver supplies a clock and a step runner, passes it the log's messages (`receive`),
    lets it work (`advance`), and sends the log what it has written (`take`).
    """

    def __init__(
        self,
        runner: Runner,
        blobs: Blobs,
        clock: Callable[[], float],
        on_work: Callable[[], object],
        *,
        linger: float = 0.02,
        slow_seconds: float = _SLOW_SECONDS,
        cached_vms: int = _CACHED_VMS,
        append_bytes: int = _APPEND_BYTES,
        observer: Observer | None = None,
        body_of: Callable[[str], definition.Body] = definition.body_of,
    ) -> None:
        """`on_work` is called when `advance` has something to do.

        `slow_seconds` is how long a run's code may hold its results up before they are sent ahead of it.
        """
        self.runner = runner
        self.blobs = blobs
        self.clock = clock
        self.linger = linger
        self.slow_seconds = slow_seconds
        self.begins_overlapped: dict[str, bool] = {}  # by workflow: whether its last run's code was that slow
        self.append_bytes = append_bytes
        self.body_of = body_of
        self.holds: dict[str, Hold] = {}
        self.inert_boundaries = self.drains = 0  # These count over all its holds, for metrics.
        self.is_crowded = False  # Whether several holds have work now, and so fill each other's waits.
        self.draining = False  # If true, each run is released as soon as none of its steps is running.
        self.stopping = False  # If true, no run starts another step here.
        # These two are for a watchdog on another thread. While it has the lock, no step starts and
        # `running`, which is the run whose code has this thread, is not cleared.
        self.running: tuple[str, VM] | None = None
        self.lock = threading.Lock()
        self._on_work = on_work
        self._observer = observer
        self._ready: dict[Hold, None] = {}
        self._advanced: dict[Hold, None] = {}
        self._agenda = Agenda()
        self._cached_vms = cached_vms
        self._cache: dict[str, tuple[VM, int]] = {}  # parked VMs with their last epoch, oldest first
        self._cached_bytes = 0

    def hello(self, pool: str, capacity: int) -> list[ToLog]:
        """Opens a session with the log. Messages may have been lost, so every hold resends or asks again."""
        messages: list[ToLog] = [Hello(pool, capacity, {id: hold.epoch for id, hold in self.holds.items()})]
        self.advance()  # Each hold first reads what it has been sent already.
        for hold in self.holds.values():
            hold.length = hold.known  # A failover may have lost entries that it was told of.
            messages.append(hold.pipeline.in_flight or hold.ask_for_news())
        return messages

    def receive(self, messages: Iterable[FromLog]) -> None:
        for each in messages:
            if isinstance(each, Claim):
                self._claim(each)
            elif isinstance(each, Confirm | Fenced | LogGrew) and (hold := self.holds.get(each.run_id)):
                if isinstance(each, LogGrew):
                    hold.length = max(hold.length, each.length)
                    self.schedule(hold)
                elif each.epoch != hold.epoch:
                    continue
                elif isinstance(each, Fenced):
                    self._end(hold, fenced=True)
                else:
                    self._confirm(hold, each)

    def schedule(self, hold: Hold) -> None:
        """Marks the hold as having work for the next `advance`."""
        if not self._ready:
            self._on_work()
        self._ready[hold] = None

    def drain(self, draining: bool = True) -> None:
        """Begins or stops giving runs up. The driver also tells the log to send none meanwhile."""
        self.draining = draining
        for hold in self.holds.values():
            self.schedule(hold)

    def keep_only(self, count: int) -> None:
        """Gives up the other runs as they come free. Those with the longest logs to replay stay."""
        staying = [hold for hold in self.holds.values() if not hold.is_surplus]
        for hold in sorted(staying, key=lambda hold: hold.claim.base - hold.known)[count:]:
            hold.is_surplus = True
            self.schedule(hold)

    def surrender(self) -> list[str]:
        """Drains, from any thread. Returns the runs that must stay: the rest may be taken away at once."""
        with self.lock:
            self.draining = True
            return [hold.run_id for hold in list(self.holds.values()) if hold.has_work_in_flight]

    def advance(self) -> bool:
        """Runs every hold to its next boundary. False if none had anything to do."""
        if self._agenda.times:
            for run_id in self._agenda.pop_due(self.clock()):
                self._ready[self.holds[run_id]] = None
        ready, self._ready = self._ready, {}
        self.is_crowded = len(ready) > 1
        for hold in ready:
            hold.advance()
            self._advanced[hold] = None
            if (due := hold.next_due()) < math.inf:
                self._agenda.set(hold.run_id, due)
        return bool(ready)

    def take(self) -> list[Append]:
        """What to send now. Call it when the runs can go no further, so that batches are large."""
        advanced, self._advanced = self._advanced, {}
        appends = [append for hold in advanced if hold not in self._ready and (append := hold.take())]
        for hold in advanced:
            if hold.sends_first:
                hold.sends_first = False
                self.schedule(hold)
        return appends

    def next_due(self) -> float:
        return self._agenda.first()

    def trace_of(self, hold: Hold) -> dict[str, str] | None:
        return self._observer.trace_of(hold) if self._observer else None

    def retrying(self, hold: Hold, event: StepRetrying) -> None:
        if self._observer:
            self._observer.retrying(hold, event)

    def evict(self, run_id: str) -> None:
        if vm := self._uncache(run_id):
            self.unwind(vm[0])

    def unwind(self, vm: VM) -> None:
        """Closes a VM, which runs its code's `finally` blocks."""
        with suppress(Interrupted):
            try:
                self.running = vm.core.run_id, vm
                vm.close()
            finally:
                with self.lock:
                    self.running = None

    def close(self) -> None:
        for hold in list(self.holds.values()):
            self._end(hold, fenced=True)
        for run_id in list(self._cache):
            self.evict(run_id)

    def _claim(self, claim: Claim) -> None:
        if old := self.holds.get(claim.run_id):
            if old.epoch >= claim.epoch:
                return
            self._end(old, fenced=True)
        cached = self._uncache(claim.run_id)
        if cached and (cached[1] != claim.epoch - 1 or claim.start == claim.base):
            self.unwind(cached[0])
            cached = None
        hold = self.holds[claim.run_id] = Hold(self, claim, cached[0] if cached else None)
        if self._observer:
            self._observer.began(hold)
        self.schedule(hold)

    def _confirm(self, hold: Hold, confirm: Confirm) -> None:
        flight = hold.pipeline.in_flight
        if flight is None or flight.number != confirm.number:
            return
        if confirm.released:
            hold.pipeline.confirmed = hold.pipeline.sent  # `in_flight` stays set, for the observer.
            parked = flight.leave is not None and not isinstance(flight.leave, Continued) and not hold.broken
            self._end(hold, fenced=False, keep=parked)
        else:
            hold.confirm(confirm)
            self.schedule(hold)

    def _end(self, hold: Hold, fenced: bool, keep: bool = False) -> None:
        del self.holds[hold.run_id]
        self._ready.pop(hold, None)
        self._advanced.pop(hold, None)
        self._agenda.discard(hold.run_id)
        if self._observer:
            self._observer.ended(hold, fenced)
        if keep:
            hold.attempts.abandon()
            self._keep(hold)
        else:
            hold.drop()
        del hold.attempts.hold  # This reference cycle would keep the VM's memory until a collection.

    def _keep(self, hold: Hold) -> None:
        self._cache[hold.run_id] = hold.vm, hold.epoch
        self._cached_bytes += hold.vm.loaded_bytes
        while len(self._cache) > self._cached_vms or self._cached_bytes > _CACHED_BYTES:
            self.evict(next(iter(self._cache)))

    def _uncache(self, run_id: str) -> tuple[VM, int] | None:
        if cached := self._cache.pop(run_id, None):
            self._cached_bytes -= cached[0].loaded_bytes
        return cached
