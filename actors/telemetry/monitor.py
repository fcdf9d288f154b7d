"""Watches a run actor's holds and steps, for metrics, traces and the dashboard's list of tasks."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from forerun.actors.cluster.address import Address
from forerun.actors.telemetry.metrics import Meter, Sample
from forerun.storage.model.messages import Park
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
    """`tick` and `show` run on the actor's own loop, so they work while a run blocks the holds' loop."""

    def __init__(self, address: Address, actor_name: str, tracing: "Tracing | None") -> None:
        self.tracing = tracing
        self._address, self._actor_name = address, actor_name
        self._meter = Meter(address.engine)
        self._steps: dict[str, Sample] = {}
        self._outcomes: Counter[str] = Counter()
        self._ticked_at = 0.0
        self._actor: Any = None
        self._seen: set[Hold] = set()
        self._shown: dict[tuple[str, int], asyncio.Event] = {}

    def began(self, hold: Hold) -> None:
        if self.tracing:
            self.tracing.began(hold)

    def ended(self, hold: Hold, fenced: bool) -> None:
        outcome = "fenced" if fenced else _outcome(hold)
        self._outcomes[outcome] += 1
        if self.tracing:
            self.tracing.ended(hold, outcome)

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
                self._show_long_holds(holders)
            except Exception:  # A heartbeat that fails would cost the actor its runs.
                self._ticked_at = now + _PAUSE_AFTER_FAULT
                logger.exception("a run actor's telemetry failed, and will pause")

    async def show(self, run_id: str, epoch: int) -> None:
        if over := self._shown.get((run_id, epoch)):
            await over.wait()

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

    def _show_long_holds(self, holders: Sequence[Holder]) -> None:
        """A hold that two ticks have seen gets a named call to this actor, which costs no process."""
        holds = [list(holder.holds.values()) for holder in holders]  # each with its oldest first
        by_turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*holds)))
        oldest = set(itertools.islice(by_turns, SHOWN_HOLDS))
        lasting, self._seen = {(hold.run_id, hold.epoch): hold for hold in oldest & self._seen}, oldest
        for key in self._shown.keys() - lasting.keys():
            self._shown.pop(key).set()
        for key in lasting.keys() - self._shown.keys():
            self._shown[key] = asyncio.Event()
            self._actor = self._actor or self._address.actor(self._actor_name)
            name = f"{lasting[key].name} {lasting[key].run_id}"
            self._actor.holding.options(name=name, enable_task_events=True).remote(*key)


def _outcome(hold: Hold) -> str:
    flight = hold.pipeline.in_flight
    if flight and isinstance(flight.leave, Park):
        return flight.leave.status
    # With no ending either, the run has killed itself.
    return type(hold.vm.ending).__name__.lower() if hold.vm.ending else "cancelled"
