"""Joins the span that is current in any process. Where OpenTelemetry is not loaded, there is none."""

import sys
from asyncio import CancelledError
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, TypeVar

from forerun.workflows.failover.router import Replica
from forerun.workflows.failover.trace import describe

T = TypeVar("T")


def current_span() -> Any:
    # Another thread may be halfway through importing it.
    get = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    return span if get and (span := get()).get_span_context().is_valid else None


def trace_headers(span: Any = None) -> dict[str, str] | None:
    """W3C headers for that span, or the current one. Baggage is left out, as these are stored."""
    if (span := span or current_span()) is None:
        return None
    from opentelemetry.trace import set_span_in_context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers, set_span_in_context(span))
    return headers


def mark_failed(span: Any, kind: str, text: str) -> None:
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR, text)


def end_span(span: Any, error: BaseException | None) -> None:
    """An error's text is shortened, and loses the secrets in its URLs."""
    if isinstance(error, Exception):
        mark_failed(span, type(error).__qualname__, describe(error))
    elif isinstance(error, CancelledError):
        span.set_attribute("forerun.outcome", "cancelled")
    span.end()


@contextmanager
def ending(span: Any) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        end_span(span, error)
        raise
    end_span(span, None)


def traced_call(name: str, call: Callable[[Replica], Awaitable[T]]) -> Callable[[Replica], Awaitable[T]]:
    """Gives each try of a route's method a span."""
    if current_span() is None:
        return call

    async def traced(replica: Replica) -> T:
        from opentelemetry.trace import use_span

        span = _try_span(name, replica)
        with ending(span), use_span(span, record_exception=False, set_status_on_exception=False):
            return await call(replica)

    return traced


def traced_stream(
    name: str, stream: Callable[[Replica], AsyncGenerator[T, None]]
) -> Callable[[Replica], AsyncIterable[T]]:
    if current_span() is None:
        return stream

    async def traced(replica: Replica) -> AsyncGenerator[T, None]:
        with ending(_try_span(name, replica)):  # It isn't made current, since the reader runs between frames.
            async with aclosing(stream(replica)) as frames:
                async for frame in frames:
                    yield frame

    return traced


def _try_span(name: str, replica: Replica) -> Any:
    from opentelemetry.trace import SpanKind, get_tracer

    attributes = {"forerun.candidate": replica.candidate, "forerun.candidate.key": replica.key}
    return get_tracer("forerun").start_span(f"try {name}", kind=SpanKind.CLIENT, attributes=attributes)
