"""Streams that fail over before their first output, and never after it."""

import logging
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from typing import Generic, TypeVar

from forerun.storage.errors import InvalidInput
from forerun.workflows.failover.errors import AfterOutputError
from forerun.workflows.failover.executor import Executor, Health
from forerun.workflows.failover.trace import C, Result, describe
from forerun.workflows.failover.verdicts import Classification

F = TypeVar("F")
MAX_HELD = 64

_log = logging.getLogger("forerun.failover")


async def stream(
    executor: Executor[C],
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
    if type(max_held) is not int or max_held < 1:
        raise InvalidInput(f"max_held must be a whole number from 1: got {max_held!r}")
    result = Result() if result is None else result
    opening = _Opening(start, is_output, max_held)
    try:
        (await executor.call(candidates, opening.read, health, result)).unwrap()
        attempt, committed = result.attempts[-1], executor.now()
        for frame in opening.held:
            yield frame
        opening.held = []
        while opening.rest is not None:
            try:
                frame = await anext(opening.rest)
            except StopAsyncIteration:
                break
            except Exception as error:
                late = AfterOutputError(f"{attempt.key} failed after its output began: {describe(error)}")
                result.error = attempt.error = late
                attempt.classification = Classification.of("after_output")
                attempt.duration += executor.now() - committed
                raise late from error
            yield frame
        attempt.duration += executor.now() - committed
    finally:
        await opening.close()


class _Opening(Generic[C, F]):
    """The current try's stream, read as far as its first output."""

    def __init__(
        self, start: Callable[[C], AsyncIterable[F]], is_output: Callable[[F], bool] | None, max_held: int
    ) -> None:
        self._start = start
        self._is_output = is_output
        self._max_held = max_held
        self.held: list[F] = []
        self.rest: AsyncIterator[F] | None = None

    async def read(self, candidate: C) -> None:
        self.held = []
        self.rest = aiter(self._start(candidate))
        try:
            async for frame in self.rest:
                self.held.append(frame)
                if self._is_output is None or self._is_output(frame) or len(self.held) >= self._max_held:
                    return
        except Exception:
            await self.close()
            raise
        await self.close()

    async def close(self) -> None:
        rest, self.rest = self.rest, None
        aclose: Callable[[], Awaitable[object]] | None = getattr(rest, "aclose", None)
        try:
            if aclose is not None:
                await aclose()
        except Exception as error:  # it must not replace the stream's own outcome
            _log.warning("A candidate's stream failed to close: %s", describe(error))
