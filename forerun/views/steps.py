"""A run's steps, as its log tells them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from forerun.storage.codec.exceptions import Failure
from forerun.storage.model import events as ev

StepStatus = Literal["running", "retrying", "completed", "failed", "cancelled"]
STEP_STATUS: dict[type, StepStatus] = {
    ev.StepStarted: "running",
    ev.StepRetrying: "retrying",
    ev.StepCompleted: "completed",
    ev.StepFailed: "failed",
    ev.StepCancelled: "cancelled",
}


@dataclass
class StepRecord:
    """One call of a step, as `Run.steps` lists it. Times are seconds since the epoch."""

    id: str
    name: str
    started_at: float
    status: StepStatus = "running"
    attempts: int = 0
    ended_at: float | None = None
    error: Failure | None = None  # This is from the latest attempt that failed.
    trace: list[Any] = field(default_factory=list)  # The candidates that a routed step reached, in order.


def steps_of(history: Iterable[ev.Event]) -> list[StepRecord]:
    """A step that a repair has run again is one record, with its last outcome and its earlier error."""
    steps: dict[str, StepRecord] = {}
    displaced: list[StepRecord] = []
    for event in history:
        if isinstance(event, ev.StepEvent):
            step = steps.get(event.position)
            # After a repair, another call may have the position of one that was set aside.
            if step and (step.name != event.name or step.status == "completed"):
                displaced.append(steps.pop(event.position))
            began = getattr(event, "began", event.at)
            step = steps.setdefault(event.position, StepRecord(event.position, event.name, began))
            step.ended_at = None
            step.status, step.attempts = STEP_STATUS[type(event)], event.attempt
            step.error = getattr(event, "failure", step.error)
            step.trace += getattr(event, "trace", None) or []
            if isinstance(event, ev.StepOutcome):
                step.ended_at = event.at
        elif isinstance(event, ev.Killed):
            for step in steps.values():
                if step.ended_at is None:
                    step.status, step.ended_at = "cancelled", event.at
    return sorted([*displaced, *steps.values()], key=lambda step: step.started_at)
