"""Reads which run has an id now, so that a wait for its result can name that run."""

import asyncio
import time
from contextvars import Context
from functools import partial

from forerun.actors.cluster.store_access import StoreAccess
from forerun.errors import StoreUnavailable
from forerun.storage.admin import queries

_OUTAGE_PAUSE = 0.1
_Asked = list[tuple[str, asyncio.Future[int]]]


def read_generations(access: StoreAccess, run_ids: list[str]) -> list[int]:
    """In an outage it pauses before it raises, since its callers try again."""
    try:
        return access.call(queries.generations, run_ids)
    except StoreUnavailable:
        time.sleep(_OUTAGE_PAUSE)
        raise


class GenerationReader:
    """Reads for all the tasks of one event loop together, so that they take one thread and one query."""

    def __init__(self, loop: asyncio.AbstractEventLoop, access: StoreAccess) -> None:
        self._loop, self._access = loop, access
        self._asked: _Asked = []
        self._is_busy = False

    def read(self, run_id: str) -> asyncio.Future[int]:
        self._asked.append((run_id, answer := self._loop.create_future()))
        if not self._is_busy:
            self._is_busy = True
            # The batch is no one step's work, so it doesn't take the first caller's context.
            self._loop.call_soon(self._begin, context=Context())
        return answer

    def _begin(self) -> None:
        asked, self._asked = self._asked, []
        self._is_busy = bool(asked)
        if not asked:
            return
        try:
            found = self._loop.run_in_executor(None, read_generations, self._access, [id for id, _ in asked])
        except RuntimeError as error:  # The loop's executor has been shut down.
            (found := self._loop.create_future()).set_exception(error)
        found.add_done_callback(partial(self._answer, asked))

    def _answer(self, asked: _Asked, found: asyncio.Future[list[int]]) -> None:
        error = asyncio.CancelledError() if found.cancelled() else found.exception()
        for index, (_, answer) in enumerate(asked):
            if answer.cancelled():
                continue
            if error:
                answer.set_exception(error)
            else:
                answer.set_result(found.result()[index])
        self._begin()
