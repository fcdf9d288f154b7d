"""Finds the durable calls that a run's code made and never awaited, and which therefore never ran.

Python only warns of these, whenever its garbage collector finds one. Here the VM keeps each call's coroutine
until it has begun, and looks at what is left when the workflow returns. So a replay reaches the same verdict.
"""

import asyncio
import gc
import linecache
from collections import deque
from collections.abc import Coroutine, Iterator
from functools import partial
from inspect import CORO_CREATED, getcoroutinestate
from types import CellType, CodeType, CoroutineType
from typing import Any

from forerun.errors import DefinitionError

_CALLS_NAMED = 5
# Where a task may keep the calls that it means to await later.
_CONTAINERS = (list, tuple, set, dict, deque, CellType, partial, asyncio.Queue, Coroutine, Iterator)


class Unawaited:
    """The durable calls that one run's code has made and that may not have begun."""

    def __init__(self) -> None:
        # Each call's coroutine, with the code and the bytecode offset that made it, oldest first.
        self._calls: list[tuple[Any, CodeType, int]] = []
        self._tidy_at = 64
        self._excused: set[Any] = set()
        self._searched: dict[int, object] = {}  # by id, and kept so that no other object gets that id

    def add(self, coroutine: Any, code: CodeType, offset: int) -> None:
        calls = self._calls
        while calls and calls[-1][0].cr_frame is None:  # It has finished.
            calls.pop()
        calls.append((coroutine, code, offset))
        if len(calls) > self._tidy_at:  # Calls that overlap would otherwise keep all those before them.
            calls[:] = [call for call in calls if _is_waiting(call[0])]
            self._tidy_at = 64 + 2 * len(calls)
        if self._searched:
            self._searched.clear()

    def excuse_held_by(self, task: asyncio.Task[Any]) -> None:
        """A task that is cancelled didn't forget the calls that it was still going to await."""
        while self._calls and not self._is_owed(self._calls[-1][0]):
            self._calls.pop()
        pending = gc.get_referents(task.get_coro()) if self._calls else []
        while pending:
            held = pending.pop()
            if isinstance(held, _CONTAINERS) and id(held) not in self._searched:
                # Tasks that are cancelled together often share a large list, which is searched once.
                self._searched[id(held)] = held
                pending += gc.get_referents(held)
                if type(held) is CoroutineType and _is_waiting(held):
                    self._excused.add(held)

    def error(self) -> DefinitionError | None:
        """What the run fails with, if it ends now."""
        places = list(dict.fromkeys(_describe(*call) for call in self._calls if self._is_owed(call[0])))
        if not places:
            return None
        advice = "Add `await`, or call `.close()` on a call that isn't wanted"
        return DefinitionError(f"{'; '.join(places[:_CALLS_NAMED])}. {advice}")

    def close(self) -> None:
        """Closes the calls that never began, so that Python doesn't warn about each."""
        for coroutine in filter(_is_waiting, [*self._excused, *(call[0] for call in self._calls)]):
            coroutine.close()

    def _is_owed(self, coroutine: Any) -> bool:
        return _is_waiting(coroutine) and coroutine not in self._excused


def _is_waiting(coroutine: Any) -> bool:
    return getcoroutinestate(coroutine) == CORO_CREATED


def _describe(coroutine: Any, code: CodeType, offset: int) -> str:
    line = next(line or 0 for start, end, line in code.co_lines() if start <= offset < end)
    name = getattr(coroutine.cr_frame.f_locals.get("self"), "name", coroutine.__name__)
    source = linecache.getline(code.co_filename, line).strip()
    place = f"{code.co_filename}:{line}" + (f" (`{source}`)" if source else "")
    return f"{name} was called at {place} and never awaited, so it did not run"
