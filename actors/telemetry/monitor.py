"""Watches a run actor's holds and steps, for metrics, traces and the dashboard's list of tasks."""

import itertools
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from forerun.actors.cluster.address import Address
from forerun.actors.telemetry import markers, notices
from forerun.actors.telemetry.metrics import Meter, Sample
from forerun.storage.model.events import Failed, StepRetrying
from forerun.storage.model.messages import Park
from forerun.storage.model.notices import Notice
from forerun.workflows.holder.attempts import Attempt
from forerun.workflows.holder.hold import Hold
from forerun.workflows.holder.holder import Holder, Observer

if TYPE_CHECKING:
    from forerun.actors.telemetry.spans import Tracing

logger = logging.getLogger("forerun")

SHOWN_HOLDS = 50
_PAUSE_AFTER_FAULT = 60.0
_STEP_NAMES = 200
_TICK_SECONDS = 0.9  # a little under the time between two heartbeats


class Monitor(Observer):
    """`tick` runs on the actor's own loop, so it works while a run blocks the holds' loop."""

    def __init__(self, address: Address, actor_name: str, tracing: "Tracing | None") -> None:
        self.tracing = tracing
        self._address, self._actor_name = address, actor_name
        self._meter = Meter(address.engine)
        self._steps: dict[str, Sample] = {}
        self._outcomes: Counter[str] = Counter()
        self._ticked_at = 0.0
        self.markers = markers.Markers(address, actor_name)
        self._overflow = markers.Banner(self.markers)
        self._names, self._failures_shown = markers.ration_of_names(), markers.ration_of_failures()
        self._seen: set[Hold] = set()
        self._shown: dict[Hold, Callable[[str], None]] = {}  # with what ends each one's marker
        self._over: deque[tuple[Hold, Notice | None]] = deque()  # those to deal with at the next tick

    def began(self, hold: Hold) -> None:
        if self.tracing:
            self.tracing.began(hold)

    def ended(self, hold: Hold, fenced: bool) -> None:
        outcome = "fenced" if fenced else _outcome(hold)
        self._outcomes[outcome] += 1
        has_failed = outcome in ("failed", "stalled")
        if hold in self._seen or hold in self._shown or (has_failed and self._failures_shown.take()):
            self._over.append((hold, _notice(hold) if has_failed else None))
        if self.tracing:
            self.tracing.ended(hold, outcome)

    def retrying(self, hold: Hold, event: StepRetrying) -> None:
        notices.log(notices.of_retry(hold.run_id, event), encrypted=bool(self._address.keys))

    def trace_of(self, hold: Hold) -> dict[str, str] | None:
        return self.tracing.parent_for_others(hold) if self.tracing else None

    def attempt_ended(self, attempt: Attempt) -> None:
        steps, name = self._steps, attempt.call.step.name
        if (sample := steps.get(name)) is None:
            sample = steps.setdefault(name if len(steps) < _STEP_NAMES else "other", Sample())
        sample.add(time.time() - attempt.began)

    def tick(self, holders: Sequence[Holder]) -> None:
        if (now := time.monotonic()) - self._ticked_at >= _TICK_SECONDS:
            self._ticked_at = now
            try:
                self._publish(holders)
                self._show_holds(holders)
            except Exception:  # A heartbeat that fails would cost the actor its runs.
                self._ticked_at = now + _PAUSE_AFTER_FAULT
                logger.exception("a run actor's telemetry failed, and will pause")

    def _publish(self, holders: Sequence[Holder]) -> None:
        meter = self._meter
        meter.total("inert_boundaries", sum(holder.inert_boundaries for holder in holders))
        meter.total("drains", sum(holder.drains for holder in holders))
        meter.total("fenced_writes", self._outcomes["fenced"])
        for outcome, count in list(self._outcomes.items()):
            meter.total("holds", count, outcome=outcome)
        for name, sample in list(self._steps.items()):
            meter.total("steps", sample.count, step=name)
            meter.observe("step_seconds", sample, step=name)

    def _show_holds(self, holders: Sequence[Holder]) -> None:
        """A hold gets a marker once two ticks have seen it, or when its run fails or stalls."""
        holds = [list(holder.holds.values()) for holder in holders]  # each with its oldest first
        by_turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*holds)))
        oldest = list(itertools.islice(by_turns, SHOWN_HOLDS))
        lasting = [hold for hold in oldest if hold in self._seen]
        for hold in lasting:
            if hold not in self._shown and len(self._shown) < SHOWN_HOLDS and self._names.take():
                self._shown[hold] = self._open_marker(hold)
        # Only now, so that `ended` finds a hold that is getting its marker in one of the two.
        self._seen = set(oldest)
        while self._over:
            hold, notice = self._over.popleft()
            if notice:
                end = self._shown.pop(hold, None) or self._open_marker(hold)
                end(notices.as_task_error(notice, encrypted=bool(self._address.keys)))
            elif hold in self._shown:
                self._shown.pop(hold)("")
        held = sum(map(len, holds))
        is_partial = (lasting and held > SHOWN_HOLDS) or any(hold not in self._shown for hold in lasting)
        hidden = held - len(self._shown) if is_partial else 0
        self._overflow.show(f"Forerun: {hidden:,} more runs not shown, on {self._actor_name}" * (hidden > 0))

    def _open_marker(self, hold: Hold) -> Callable[[str], None]:
        return self.markers.open(f"{hold.name} {hold.run_id}")


def _notice(hold: Hold) -> Notice:
    if isinstance(hold.vm.ending, Failed) and not hold.broken:
        return Notice.of_failure(hold.run_id, hold.name, hold.vm.ending.failure)
    return Notice.of_stall(hold.run_id, hold.name, hold.broken.detail if hold.broken else "")


def _outcome(hold: Hold) -> str:
    flight = hold.pipeline.in_flight
    if flight and isinstance(flight.leave, Park):
        return flight.leave.status
    # With no ending either, the run has killed itself.
    return type(hold.vm.ending).__name__.lower() if hold.vm.ending else "cancelled"
