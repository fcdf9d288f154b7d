"""A process's tracer, and the spans of runs, holds and steps. Imported only when tracing is on.

A run's span outlives any process. Its ids derive from the log's nonce, so each holder can name it as a
parent, and the one that commits the ending sends it.
"""

import hashlib
import os
import threading
import time
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from typing import Any, cast

from opentelemetry import context, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from forerun.actors.telemetry.callers import end_span, mark_failed, trace_headers
from forerun.storage.model import events as ev
from forerun.workflows.failover.trace import describe
from forerun.workflows.holder import gate
from forerun.workflows.holder.attempts import Attempt
from forerun.workflows.holder.hold import Hold
from forerun.workflows.vm.core import VMPhase, is_replaying

# The SDK's own 5 s is longer than an idle dedicated actor lives.
_DEFAULTS = {"OTEL_BSP_SCHEDULE_DELAY": "500", "OTEL_BSP_MAX_QUEUE_SIZE": "16384"}
_chosen_ids: ContextVar[tuple[int, int] | None] = ContextVar("forerun.ids", default=None)


class _Ids(RandomIdGenerator):
    """From the system, since a step that seeds `random` would make the SDK's ids repeat."""

    def generate_trace_id(self) -> int:
        return ids[0] if (ids := _chosen_ids.get()) else int.from_bytes(os.urandom(16))

    def generate_span_id(self) -> int:
        return ids[1] if (ids := _chosen_ids.get()) else int.from_bytes(os.urandom(8))


class _Processor(BatchSpanProcessor):
    def on_end(self, span: ReadableSpan) -> None:
        if not is_replaying():
            super().on_end(span)


def _exporter() -> SpanExporter:
    name = (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").strip().lower()
    if name == "console":
        return ConsoleSpanExporter()
    if name != "otlp":
        raise ValueError(f"OTEL_TRACES_EXPORTER must be otlp, console or none: got {name!r}")
    named = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    if named not in (None, "", "http/protobuf"):
        raise ValueError(f"the OTLP protocol must be http/protobuf, usually on port 4318: got {named!r}")
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    except ImportError:
        raise ImportError(
            "the OTLP exporter is missing. On every node, in Forerun's checkout: pip install '.[otlp]'"
        ) from None
    return OTLPSpanExporter()


def _extract(headers: dict[str, str] | None) -> context.Context:
    return TraceContextTextMapPropagator().extract(headers or {}, context.Context())


@dataclass
class _Held:
    began: int = field(default_factory=time.time_ns)
    run: trace.Span | None = None


class Tracing:
    """Opens and sends the spans of one process."""

    def __init__(self, settings: dict[str, str]) -> None:
        self.settings = settings
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        processor, resource = _Processor(_exporter()), Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "forerun"}))
        self._provider = TracerProvider(resource=resource, id_generator=_Ids(), shutdown_on_exit=False)
        self._provider.add_span_processor(processor)
        trace.set_tracer_provider(self._provider)  # for the spans that steps open
        self._tracer = self._provider.get_tracer("forerun")
        self._held: dict[Hold, _Held] = {}
        self._steps: dict[Attempt, trace.Span] = {}
        self._flushing: threading.Thread | None = None

    def flush(self, seconds: float) -> None:
        """On a thread, since the SDK's flush lasts as long as its exporter retries."""
        if self._flushing and self._flushing.is_alive():
            return
        self._flushing = threading.Thread(target=self._provider.force_flush, daemon=True)
        self._flushing.start()
        self._flushing.join(seconds)

    def attach(self, headers: dict[str, str] | None) -> None:
        """Makes that span current, for the rest of this task."""
        context.attach(_extract(headers))

    def began(self, hold: Hold) -> None:
        self._held[hold] = _Held()

    def parent_for_others(self, hold: Hold) -> dict[str, str] | None:
        return trace_headers(self._run_span(hold, held)) if (held := self._held.get(hold)) else None

    def step_began(self, attempt: Attempt, body: Context) -> None:
        """Opens the attempt's span, and makes it the current one in the body's context."""
        hold, call = cast(Hold, attempt.hold), attempt.call
        if (held := self._held.get(hold)) is None:
            return
        attributes: dict[str, Any] = {
            "forerun.run.id": hold.run_id,
            "forerun.step.id": call.position,
            "forerun.step.attempt": attempt.number,
        }
        parent = trace.set_span_in_context(self._run_span(hold, held))
        span = self._tracer.start_span(f"step {call.step.name}", parent, attributes=attributes)
        body.run(context.attach, trace.set_span_in_context(span, context.Context()))
        self._steps[attempt] = span

    def step_ended(self, attempt: Attempt, error: BaseException | None) -> None:
        if span := self._steps.pop(attempt, None):
            end_span(span, error)

    def ended(self, hold: Hold, outcome: str) -> None:
        if held := self._held.pop(hold, None):
            self._end_hold(hold, held, outcome)

    def interrupt(self) -> None:
        """The process is about to end, so what is open ends here."""
        while self._steps:
            span = self._steps.popitem()[1]
            span.set_attribute("forerun.outcome", "interrupted")
            span.end()
        for hold in list(self._held):
            self.ended(hold, "interrupted")

    def _end_hold(self, hold: Hold, held: _Held, outcome: str) -> None:
        run, vm = self._run_span(hold, held), hold.vm
        attributes: dict[str, Any] = {
            "forerun.run.id": hold.run_id,
            "forerun.outcome": outcome,
            "forerun.boundaries": hold.boundaries,
            "forerun.inert_boundaries": hold.inert_boundaries,
        }
        # A hold that gave up has closed its VM already.
        if seen := hold.observation or (None if vm.phase is VMPhase.CLOSED else gate.observe(vm, hold.now)):
            attributes |= {f"forerun.{name}": value for name, value in seen._asdict().items()}
        parent = trace.set_span_in_context(run)
        span = self._tracer.start_span(
            f"hold {hold.name}", parent, attributes=attributes, start_time=held.began
        )
        if outcome == "stalled" and hold.broken:
            mark_failed(span, "stalled", hold.broken.detail)
        span.end()
        if vm.ending and outcome == type(vm.ending).__name__.lower():
            run.set_attribute("forerun.outcome", outcome)
            if isinstance(vm.ending, ev.Failed):
                mark_failed(
                    run,
                    vm.ending.failure.kind,
                    describe(Exception(vm.ending.failure.message)).removeprefix("Exception: "),
                )
            run.end()

    def _run_span(self, hold: Hold, held: _Held) -> trace.Span:
        """Every hold makes the same span, which is sent only if that hold ends it."""
        if held.run is None:
            vm, started = hold.vm, hold.vm.started or _first_event(hold)
            ids = hashlib.blake2b(b"trace", key=vm.core.nonce or (started.nonce if started else b"")).digest()
            # A fork's first event is its source's.
            is_own = started is not None and started.run_id == hold.run_id
            token = _chosen_ids.set((int.from_bytes(ids[:16]), int.from_bytes(ids[16:24])))
            held.run = self._tracer.start_span(
                f"run {hold.name}",
                _extract(started.trace if started else None),
                attributes={"forerun.run.id": hold.run_id, "forerun.workflow": hold.name},
                start_time=int(started.at * 1e9) if started and is_own else held.began,
            )
            _chosen_ids.reset(token)
        return held.run


def _first_event(hold: Hold) -> ev.Started | None:
    """For a hold whose code could not be imported."""
    entry = next(iter(hold.claim.entries), None)
    first = ev.unpack_events(entry)[0] if entry else None
    return first if isinstance(first, ev.Started) else None
