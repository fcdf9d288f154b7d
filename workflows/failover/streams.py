"""Holds back a stream's first frames, so that a failure before any output can still fail over."""

import logging
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Generic, TypeVar

from forerun.errors import InvalidInput
from forerun.workflows.failover.trace import C, describe

F = TypeVar("F")
MAX_HELD = 64

_log = logging.getLogger("forerun.failover")


class Opening(Generic[C, F]):
    """The current try's stream, read as far as its first output."""

    def __init__(
        self, start: Callable[[C], AsyncIterable[F]], is_output: Callable[[F], bool] | None, max_held: int
    ) -> None:
        if type(max_held) is not int or max_held < 1:
            raise InvalidInput(f"max_held must be a whole number from 1: got {max_held!r}")
        self._start = start
        self._is_output = is_output
        self._max_held = max_held
        self._held: list[F] = []
        self.rest: AsyncIterator[F] | None = None

    async def read(self, candidate: C) -> None:
        self._held = []
        self.rest = aiter(self._start(candidate))
        try:
            async for frame in self.rest:
                self._held.append(frame)
                if self._is_output is None or self._is_output(frame) or len(self._held) >= self._max_held:
                    return
        except Exception:
            await self.close()
            raise
        await self.close()

    def take_held(self) -> list[F]:
        held, self._held = self._held, []
        return held

    async def close(self) -> None:
        rest, self.rest = self.rest, None
        aclose: Callable[[], Awaitable[object]] | None = getattr(rest, "aclose", None)
        try:
            if aclose is not None:
                await aclose()
        except Exception as error:  # It must not replace the stream's own outcome.
            _log.warning("A candidate's stream failed to close: %s", describe(error))
