"""Tries candidates in order until one serves."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any, Generic, Protocol

from forerun.errors import DefinitionError, InvalidInput
from forerun.workflows.define.retry import Duration, Retry, seconds
from forerun.workflows.failover.classify import Classifier, attach, classify
from forerun.workflows.failover.errors import AfterOutputError, UnavailableError
from forerun.workflows.failover.health import Availability, Clock, check_rule
from forerun.workflows.failover.retry_after import MAX_RETRY_AFTER
from forerun.workflows.failover.streams import MAX_HELD, F, Opening
from forerun.workflows.failover.trace import Attempt, C, R, Result, describe
from forerun.workflows.failover.verdicts import Classification, Disposition

Sleep = Callable[[float], Awaitable[object]]
MAX_WAIT = 10.0


class Health(Protocol):
    """Either method may return an awaitable, for the rare answer that needs another process."""

    def available(self, key: str) -> Availability | Awaitable[Availability]: ...

    def record(self, key: str, error: BaseException | None) -> Awaitable[object] | None: ...


class Executor(Generic[C]):
    """With no `retry` each candidate is tried once. A Retry-After above `max_wait` moves on at once.

    `key` names a candidate in `health` and in the trace. A candidate that is text is its own name.
    """

    def __init__(
        self,
        *,
        now: Clock,
        sleep: Sleep,
        health: Health | None = None,
        key: Callable[[C], str] | None = None,
        retry: Retry | None = None,
        classifier: Classifier | None = None,
        max_wait: Duration = MAX_WAIT,
        max_retry_after: Duration = MAX_RETRY_AFTER,
    ) -> None:
        check_rule(key, "key")
        check_rule(classifier, "classify")
        if not isinstance(retry, Retry | None):
            raise InvalidInput(f"retry must be a forerun.Retry: got {retry!r}")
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
        await self._find_server(candidates, invoke, health, result)
        if result.error is None:
            await _record(health, result.attempts[-1].key, None)
        return result

    async def stream(
        self,
        candidates: Iterable[C],
        start: Callable[[C], AsyncIterable[F]],
        *,
        is_output: Callable[[F], bool] | None = None,
        max_held: int = MAX_HELD,
        health: Health | None = None,
        result: Result[C, None] | None = None,
    ) -> AsyncGenerator[F, None]:
        """Yields the frames of the first candidate that gives output, ends cleanly or fills `max_held`.

        Failures are raised. Pass a `result` to have the trace.
        """
        health = self._health if health is None else health
        result = Result() if result is None else result
        opening = Opening(start, is_output, max_held)
        try:
            await self._find_server(candidates, opening.read, health, result)
            result.unwrap()
            attempt, committed = result.attempts[-1], self.now()
            try:
                for frame in opening.take_held():
                    yield frame
                if opening.rest is not None:
                    async for frame in opening.rest:
                        yield frame
            except GeneratorExit:
                # The reader has had all that it wants. If that counted for nothing, readers that
                # stop at a closing frame would never end a streak or close a circuit.
                if not _is_cancelling():
                    await _record(health, attempt.key, None)
                raise
            except Exception as error:
                result.error = await self._broke_off(attempt, error, health)
                raise result.error from error
            finally:
                attempt.duration += self.now() - committed
            await _record(health, attempt.key, None)
        finally:
            await opening.close()

    async def _find_server(
        self,
        candidates: Iterable[C],
        invoke: Callable[[C], Awaitable[R]],
        health: Health | None,
        result: Result[C, R],
    ) -> None:
        """Fills `result` and records the failures. A success is not recorded yet, as a stream may break."""
        result.value = result.candidate = result.error = None
        result.attempts = []
        for candidate in candidates:
            attempt = Attempt(candidate, self._key_of(candidate, health))
            if health is not None:
                answer = health.available(attempt.key)
                available, attempt.until = answer if isinstance(answer, tuple) else await answer
                attempt.unavailable = not available
            result.attempts.append(attempt)
            if attempt.unavailable:
                continue
            value = await self._try(attempt, invoke)
            result.error = attempt.error
            if attempt.error is None:
                result.value, result.candidate = value, candidate
                return
            await _record(health, attempt.key, attempt.error)
            if result.terminal:
                return
        if result.error is None:
            result.error = self._unavailable(result.attempts)

    def _key_of(self, candidate: C, health: Health | None) -> str:
        if self._key is not None:
            return self._key(candidate)
        if isinstance(candidate, str):
            return candidate
        # An object's own text is no name: it may hold an API key, or differ between equal objects.
        name = type(candidate).__name__
        if health is not None:
            raise DefinitionError(f"to track the health of a {name}, give the executor a `key` that names it")
        return name

    async def _broke_off(self, attempt: Attempt[C], cause: Exception, health: Health | None) -> Exception:
        """Records a failure that came after output, by its cause, and makes the reader's error."""
        late = AfterOutputError(f"{attempt.key} failed after its output began: {describe(cause)}")
        attempt.error, attempt.classification = late, Classification.of("after_output")
        try:
            found = self._classify(cause)
            attempt.classification = replace(found, kind="after_output", disposition=Disposition.TERMINAL)
            await _record(health, attempt.key, cause)
        except Exception as fault:  # Any other error would be retried, and so repeat the output.
            late.add_note(f"The candidate's health was not recorded, because of {describe(fault)}")
        return late

    def _classify(self, error: Exception) -> Classification:
        """The error carries the classification from here on, so that health reads it the same way."""
        found = classify(error, self.now(), self._classifier, self._max_retry_after)
        attach(error, found)
        return found

    async def _try(self, attempt: Attempt[C], invoke: Callable[[C], Awaitable[R]]) -> R | None:
        started = self.now()
        try:
            while True:
                attempt.tries += 1
                try:
                    value = await invoke(attempt.candidate)
                except Exception as error:
                    found = self._classify(error)
                    attempt.error, attempt.classification = error, found
                    if not (self._repeats(attempt.tries, found) and self._retry.covers(error)):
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


async def _record(health: Health | None, key: str, error: BaseException | None) -> None:
    if health is not None and (reporting := health.record(key, error)) is not None:
        await reporting


def _is_cancelling() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
