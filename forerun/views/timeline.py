"""Folds a run's log into spans: its steps with their tries, its waits, and what others did to it."""

import json
import math
from collections.abc import Callable, Iterable
from typing import Unpack, cast

from msgspec.structs import replace

from forerun.storage.codec.exceptions import Failure
from forerun.storage.model import events as ev
from forerun.storage.model import requests as rq
from forerun.views.export import plain_value
from forerun.views.shapes import Error, Span, SpanDetails, SpanKind
from forerun.views.steps import STEP_STATUS

SpanKey = tuple[SpanKind, str]  # A span's kind and id.

_MARKS: dict[type, str] = {
    ev.Admitted: "admitted by its queue",
    ev.CancelRequested: "cancel requested",
    ev.Killed: "killed",
    ev.Retried: "retried",
    ev.AnswerUnused: "an answer came too late",
}


def error_view(failure: Failure | None) -> Error | None:
    if failure is None:
        return None
    return {"kind": failure.kind, "message": failure.message, "traceback": failure.traceback}


class Timeline:
    """Builds a run's spans. Feed it events in log order, all at once or as they come."""

    def __init__(self, events: Iterable[ev.Event] = ()) -> None:
        self._spans: list[Span] = []
        self.open: dict[SpanKey, Span] = {}
        self._answered: dict[str, Span] = {}  # The run's code may still reject these answers.
        self._unjudged: dict[str, ev.Answered] = {}  # Answers awaiting a verdict, by receipt.
        # A repair sets a stretch of the log aside. These are how many of its events are still to come,
        # and the spans that were open before it.
        self._aside = 0
        self._open_before: dict[SpanKey, Span] = {}
        self.feed(events)

    def feed(self, events: Iterable[ev.Event]) -> None:
        for event in events:
            if isinstance(event, ev.StepEvent):
                self._step(event)
            else:
                self._wait(event)
                self._mark(event)
            if self._aside:
                self._aside -= 1
                if not self._aside:
                    self._end_stretch(event.at)
            elif isinstance(event, ev.SetAside):
                self._aside, self._open_before = event.count, dict(self.open)

    def _end_stretch(self, at: float) -> None:
        """The run is back where it was before the stretch, except that answers stay given."""
        for kind, id in [key for key in self.open if key not in self._open_before]:
            self._end(kind, id, "cancelled" if kind == "step" else "left", at)
        for key, span in self._open_before.items():
            if span["status"] != "answered":
                span["status"], span["ended_at"] = "open", None
                self.open[key] = span

    def __len__(self) -> int:
        return len(self._spans)

    def spans(self, limit: int | None = None, load: Callable[[bytes], bytes] = bytes) -> list[Span]:
        """The last `limit` to begin, in that order. `load` may replace a reference with its value."""
        ordered = sorted(self._spans, key=lambda span: span["started_at"])
        return [
            _shown(span, load) for span in ordered[0 if limit is None else max(len(ordered) - limit, 0) :]
        ]

    def forget_ended(self) -> None:
        """Drops ended spans, so that following a long run takes bounded memory."""
        self._spans = list(self.open.values())

    def settle_timers(self, next_due: float | None) -> None:
        """The log doesn't say when code drops a timer. But none that is kept is due before the next."""
        for (kind, id), span in list(self.open.items()):
            if kind == "timer" and (next_due is None or (span["due"] or math.inf) < next_due):
                self._end(kind, id, "dropped", None)

    def _begin(self, kind: SpanKind, id: str, name: str, at: float, **more: Unpack[SpanDetails]) -> Span:
        span: Span = {
            "kind": kind,
            "id": id,
            "name": name,
            "status": "open",
            "started_at": at,
            "ended_at": None,
            **more,
        }
        self._spans.append(span)
        self.open[kind, id] = span
        return span

    def _end(
        self, kind: SpanKind, id: str, status: str, at: float | None, **more: Unpack[SpanDetails]
    ) -> Span | None:
        if span := self.open.pop((kind, id), None):
            span["status"], span["ended_at"] = status, at
            cast(SpanDetails, span).update(more)
            if (tries := span.get("tries")) and tries[-1]["status"] == "running":  # Its run ended under it.
                tries[-1]["status"], tries[-1]["ended_at"] = status, at
        return span

    def _step(self, event: ev.StepEvent) -> None:
        began, status = getattr(event, "began", event.at), STEP_STATUS[type(event)]
        span = self.open.get(("step", event.position))
        span = span or self._begin("step", event.position, event.name, began, tries=[])
        span["status"], span["attempts"] = status, event.attempt
        span["retry_at"] = _time(getattr(event, "retry_at", None))
        span.pop("unmet", None)
        if isinstance(event, ev.StepStarted) and event.unmet:
            span["unmet"] = event.unmet
        if span["tries"] and span["tries"][-1]["attempt"] == event.attempt:
            began = min(began, span["tries"].pop()["started_at"])
        span["tries"].append(
            {
                "attempt": event.attempt,
                "status": "failed" if status == "retrying" else status,
                "started_at": began,
                "ended_at": None if status == "running" else event.at,
                "error": error_view(getattr(event, "failure", None)),
                "trace": getattr(event, "trace", None) or [],
            }
        )
        if isinstance(event, ev.StepCompleted):
            span["value"] = event.value
        if isinstance(event, ev.StepOutcome):
            self._end("step", event.position, status, event.at)

    def _wait(self, event: ev.Event) -> None:
        at = event.at
        match event:
            case ev.TimerSet():
                self._begin("timer", event.position, event.kind, at, due=_time(event.due))
            case ev.TimerFired():
                self._end("timer", event.position, "fired", at)
            case ev.Woken():
                for kind, id in [key for key, span in self.open.items() if span["name"] == "sleep"]:
                    if kind == "timer":
                        self._end(kind, id, "woken", at)
            case ev.HookOpened():
                schema = json.loads(event.schema) if event.schema else None
                self._begin(
                    "hook",
                    event.position,
                    event.name,
                    at,
                    token=event.token,
                    schema=schema,
                    replies=event.replies,
                )
            case ev.Upgraded():
                for hook in event.hooks:
                    if span := self.open.get(("hook", hook.position)):
                        span["schema"] = json.loads(hook.schema) if hook.schema else None
            case ev.HookClosed():
                self._end("hook", event.position, "closed", at)
            case ev.HookTaken():
                self._end("hook", event.position, "taken", at)
            case ev.Suspended():
                self._begin("suspension", event.suspension_id, "", at, request=json.loads(event.request))
            case ev.Answered() if event.receipt:
                self._unjudged[str(event.receipt)] = event
            case ev.Judged() if (judged := self._unjudged.pop(event.position, None)) and not event.refusal:
                self._wait(replace(judged, receipt=0))
            case ev.Answered():
                answer = json.loads(event.value)
                if span := self._end("suspension", event.suspension_id, "answered", at, answer=answer):
                    self._answered[event.suspension_id] = span
            case ev.Rejected() if span := self._answered.pop(event.suspension_id, None):
                del span["answer"]
                span["status"], span["ended_at"] = "open", None
                self.open["suspension", event.suspension_id] = span
            case ev.SuspensionLeft():
                self._end("suspension", event.suspension_id, "left", at)
            case ev.Requested(request=rq.Start() as start):
                name = start.workflow.partition(":")[2]
                self._begin("run", event.position, name, at, run_id=start.run_id)
                if not start.wait:
                    self._end("run", event.position, "started", at)
            case ev.Requested(request=(rq.AwaitResult() | rq.Send(wait=True)) as wait):
                self._begin("run", event.position, "", at, run_id=wait.run_id)
            case ev.Replied(outcome=outcome):
                self._end("run", event.position, outcome.status, at, error=error_view(outcome.failure))
                if outcome.status == "refused":
                    self._end("hook", event.position, "refused", at, error=error_view(outcome.failure))
            case ev.Completed() | ev.Failed() | ev.Cancelled() | ev.Killed():
                self.settle_timers(None)
                for kind, id in list(self.open):
                    self._end(kind, id, "cancelled" if kind == "step" else "left", at)

    def _mark(self, event: ev.Event) -> None:
        more: SpanDetails = {}
        match event:
            case ev.Message():
                name, more = (
                    f"{'call' if event.call else 'message'} for the hook {event.name!r}",
                    {"value": event.value},
                )
            case ev.CallAnswered():
                name, more = "reply", {"value": event.value}
            case ev.Requested(request=rq.CloseHook() as close):
                name = f"closed the hook {close.name!r}"
            case ev.Backlog():
                name = f"{event.count:,} unread messages carried over for the hook {event.name!r}"
            case ev.Answered() if event.receipt:
                name = "an answer to validate"
            case ev.Judged() if event.refusal:
                name = f"refused: {event.refusal}"
            case ev.Rejected():
                name = f"rejected {event.reason}"
            case ev.Failed() if self._aside:
                name = f"failed with {event.failure.kind}: {event.failure.message}"
            case ev.Cancelled() if self._aside:
                name = "cancelled"
            case ev.WakeRequested():
                name = f"wake requested for {event.only}" if event.only else "wake requested"
            case ev.Patched():
                name = f"the patch {event.position!r} is in force"
            case ev.Forked():
                name = f"forked from {event.source}"
            case ev.Upgraded():
                name = f"upgraded to the code version {event.version}"
            case ev.Aborted() | ev.AbortRaised():
                name, more = "aborted", {"value": event.reason}
            case _:
                name = _MARKS.get(type(event), "")
        if name:
            self._begin("event", "", name, event.at, **more)
            self._end("event", "", "refused" if isinstance(event, ev.Judged | ev.Rejected) else "", event.at)


def _shown(span: Span, load: Callable[[bytes], bytes]) -> Span:
    """Values stay packed until here, as most of a long log is never shown."""
    return {**span, "value": plain_value(load(span["value"]))} if "value" in span else span


def _time(at: float | None) -> float | None:
    return at if at is not None and math.isfinite(at) else None
