"""Tries candidates in order until one serves."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, Protocol

from forerun.storage.errors import DefinitionError
from forerun.workflows.failover.classify import Classifier, attach, classify
from forerun.workflows.failover.errors import UnavailableError
from forerun.workflows.failover.health import Availability, Clock
from forerun.workflows.failover.retry_after import MAX_RETRY_AFTER
from forerun.workflows.failover.trace import Attempt, C, R, Result
from forerun.workflows.failover.verdicts import Classification, Disposition
from forerun.workflows.retry import Duration, Retry, seconds

Sleep = Callable[[float], Awaitable[object]]


class Health(Protocol):
    """Either method may return an awaitable, for the rare answer that needs another process."""

    def available(self, key: str) -> Availability | Awaitable[Availability]: ...

    def record(self, key: str, error: BaseException | None) -> Awaitable[object] | None: ...


class Executor(Generic[C]):
    """With no `retry` each candidate is tried once. A Retry-After above `max_wait` moves on at once."""

    def __init__(
        self,
        *,
        now: Clock,
        sleep: Sleep,
        health: Health | None = None,
        key: Callable[[C], str] = str,
        retry: Retry | None = None,
        classifier: Classifier | None = None,
        max_wait: Duration = 10.0,
        max_retry_after: Duration = MAX_RETRY_AFTER,
    ) -> None:
        self.now = now
        self._sleep = sleep
        self._health = health
        self._key = key
        self._retry = retry or Retry(attempts=1)
        self._classifier = classifier
        self._max_wait = seconds(max_wait, "max_wait")
        self._max_retry_after = seconds(max_retry_after, "max_retry_after")

    async def call(
        self,
        candidates: Iterable[C],
        invoke: Callable[[C], Awaitable[R]],
        health: Health | None = None,
        result: Result[C, R] | None = None,
    ) -> Result[C, R]:
        """Returns a candidate's failure in the result, beside the trace. Cancellation is raised.

        `health` replaces the executor's own. Pass a `result` to have the trace after a cancellation too.
        """
        health = self._health if health is None else health
        result = Result() if result is None else result
        for candidate in candidates:
            attempt = Attempt(candidate, self._key(candidate))
            if health is not None:
                answer = health.available(attempt.key)
                available, attempt.until = answer if isinstance(answer, tuple) else await answer
                attempt.unavailable = not available
            result.attempts.append(attempt)
            if attempt.unavailable:
                continue
            value = await self._try(attempt, invoke)
            result.error = attempt.error
            if health is not None and (reporting := health.record(attempt.key, attempt.error)) is not None:
                await reporting
            if attempt.error is None:
                result.value, result.candidate = value, candidate
                return result
            if result.terminal:
                break
        if result.error is None:
            result.error = self._unavailable(result.attempts)
        return result

    async def _try(self, attempt: Attempt[C], invoke: Callable[[C], Awaitable[R]]) -> R | None:
        started = self.now()
        try:
            while True:
                attempt.tries += 1
                try:
                    value = await invoke(attempt.candidate)
                except Exception as error:
                    found = classify(error, self.now(), self._classifier, self._max_retry_after)
                    attempt.error, attempt.classification = attach(error, found), found
                    if not self._repeats(attempt.tries, found):
                        return None
                else:
                    attempt.error = attempt.classification = None
                    return value
                if pause := max(self._retry.pause(attempt.tries, attempt.error), found.retry_after or 0.0):
                    await self._sleep(pause)
        except BaseException as error:
            kind = "unclassified" if isinstance(error, Exception) else "cancelled"
            attempt.error, attempt.classification = error, Classification.of(kind)
            raise
        finally:
            attempt.duration = self.now() - started

    def _repeats(self, tries: int, found: Classification) -> bool:
        patient = (found.retry_after or 0.0) <= self._max_wait
        return found.disposition is Disposition.RETRYABLE and tries < self._retry.attempts and patient

    def _unavailable(self, skipped: list[Attempt[Any]]) -> UnavailableError:
        if not skipped:
            raise DefinitionError("a route needs at least one candidate")
        message = f"no candidate is available: skipped {', '.join(attempt.key for attempt in skipped)}"
        until = min((attempt.until for attempt in skipped if attempt.until is not None), default=None)
        if until is None:
            return UnavailableError(message)
        wait = max(until - self.now(), 0.0)
        return UnavailableError(f"{message}; the first is back in {wait:.1f} s", wait, until)
