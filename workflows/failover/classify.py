"""Turns an error into a classification, and lets the error carry it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from forerun.errors import DefinitionError, RetryableError
from forerun.workflows.failover.clients import failure_kind
from forerun.workflows.failover.errors import AfterOutputError, ProviderError, UnavailableError
from forerun.workflows.failover.refusals import classify_response
from forerun.workflows.failover.responses import read_response
from forerun.workflows.failover.retry_after import MAX_RETRY_AFTER, parse_retry_after
from forerun.workflows.failover.verdicts import KINDS, Classification, Disposition, Effect, status_kind

_MAX_CHAIN = 32
_CARRIED = "_forerun_classification"

E = TypeVar("E", bound=BaseException)

# A route's own rule. None leaves the error to the usual ones.
Classifier = Callable[[BaseException], Classification | ProviderError | None]


def attach(error: E, classification: Classification) -> E:
    """Makes `error` carry a classification, which then outranks every rule."""
    vars(error)[_CARRIED] = classification.to_data()
    return error


def carried(error: BaseException) -> Classification | None:
    data = vars(error).get(_CARRIED)
    return None if data is None else Classification.from_data(data)


def is_terminal(error: BaseException) -> bool:
    """Whether a route has found that no other try would do better."""
    found = carried(error)
    return found is not None and found.disposition is Disposition.TERMINAL


def classify(
    error: BaseException,
    now: float,
    classifier: Classifier | None = None,
    max_retry_after: float = MAX_RETRY_AFTER,
) -> Classification:
    """The outermost error that can be classified decides. `now` is Unix time, for dates in Retry-After."""
    for link in _chain(error):
        if found := _classify_one(link, now, classifier):
            return replace(found, retry_after=parse_retry_after(found.retry_after, now, max_retry_after))
    if isinstance(error, RetryableError):  # It comes last, because a cause says more about health.
        wait = parse_retry_after(error.retry_after, now, max_retry_after)
        return Classification.of("retry_requested", retry_after=wait)
    return Classification.of("unclassified")


def asked_delay(error: BaseException, now: float) -> float | None:
    """Seconds to wait before a retry, by the outermost error that asks for a wait. This never raises.

    What a provider asks is capped. A `RetryableError` is the user's own word, and keeps its full length.
    """
    with suppress(Exception):  # An error that can't be read asks for nothing.
        for link in _chain(error):
            if isinstance(link, RetryableError) and (wait := parse_retry_after(link.retry_after, now)):
                return wait
            found = _classify_one(link, now, None)
            if found and (wait := parse_retry_after(found.retry_after, now, MAX_RETRY_AFTER)):
                return wait
    return None


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The errors that a traceback would show, outermost first."""
    chain = [error]
    for link in chain:
        yield link
        inner: list[object] = list(link.exceptions) if isinstance(link, BaseExceptionGroup) else []
        inner.append(link.__cause__ if link.__suppress_context__ else link.__context__)
        inner.append(vars(link).get("cause"))  # where Ray keeps a remote call's error
        for found in inner:
            if isinstance(found, BaseException) and len(chain) < _MAX_CHAIN:
                chain.append(found)


def _classify_one(error: BaseException, now: float, classifier: Classifier | None) -> Classification | None:
    if isinstance(error, AfterOutputError):
        return Classification.of("after_output")
    chosen = carried(error) or (classifier(error) if classifier else None)
    if isinstance(chosen, Classification):
        return chosen
    if chosen is not None and not isinstance(chosen, ProviderError):
        raise DefinitionError(
            f"classify must return a Classification, a ProviderError or None: got {chosen!r}"
        )
    error = chosen or error
    if isinstance(error, ProviderError):
        return _declared(error, now)
    if isinstance(error, UnavailableError):
        return Classification.of("unavailable", retry_after=error.retry_after)
    with suppress(Exception):  # A half-built error, such as a test's mock, must not hide itself.
        if response := read_response(error):
            return classify_response(response, now)
    return Classification.of(kind) if (kind := failure_kind(error)) else None


def _declared(error: ProviderError, now: float) -> Classification | None:
    wait = parse_retry_after(error.retry_after, now)
    usual = error.kind if error.kind in KINDS else status_kind(error.status)
    if usual is None and wait and not error.failover:
        usual = "rate_limit"
    flags = (error.retryable, error.failover, error.circuit_failure)
    if usual is None and error.kind is None and flags == (None, None, None):
        return None
    disposition, effect = KINDS[usual or "unclassified"]
    if error.retryable:
        disposition = Disposition.RETRYABLE
    elif error.failover is not None:
        disposition = Disposition.FAILOVER if error.failover else Disposition.TERMINAL
    elif error.retryable is False and disposition is Disposition.RETRYABLE:
        disposition = Disposition.FAILOVER
    if error.circuit_failure:
        effect = Effect.FAILURE
    elif error.circuit_failure is False and effect is Effect.FAILURE:
        effect = Effect.NEUTRAL
    return Classification(error.kind or usual or "provider", disposition, effect, error.status, wait)
