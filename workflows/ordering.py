"""Makes the two asyncio functions that order things by address repeatable inside a workflow.

Outside one, both do what they always did.
"""

import asyncio
from collections.abc import Iterable, Iterator
from functools import wraps
from typing import Any

from forerun.workflows.loop import current_vm

_as_completed, _wait = asyncio.as_completed, asyncio.wait


class _OrderedSet(set[Any]):
    """A set that iterates in the order in which its members were given to `wait`."""

    def __init__(self, members: Iterable[Any], rank: dict[Any, int]) -> None:
        super().__init__(members)
        self._rank = rank

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=lambda member: self._rank.get(member, len(self._rank))))

    def pop(self) -> Any:
        for first in self:
            self.remove(first)
            return first
        return super().pop()


@wraps(_as_completed)
def as_completed(fs: Any, *, timeout: float | None = None) -> Any:
    if current_vm() and not asyncio.isfuture(fs) and not asyncio.iscoroutine(fs):
        fs = [asyncio.ensure_future(each) for each in dict.fromkeys(fs)]
    return _as_completed(fs, timeout=timeout)


@wraps(_wait)
async def wait(fs: Any, **options: Any) -> Any:
    if not current_vm() or asyncio.isfuture(fs) or asyncio.iscoroutine(fs):
        return await _wait(fs, **options)
    rank = {each: index for index, each in enumerate(fs)}
    done, pending = await _wait(list(rank), **options)
    return _OrderedSet(done, rank), _OrderedSet(pending, rank)


def install(namespace: dict[str, Any]) -> None:
    """Also covers a module that imported the two by name before Forerun was loaded."""
    for names in (vars(asyncio), namespace):
        for name, value in list(names.items()):
            if value is _as_completed or value is _wait:
                names[name] = as_completed if value is _as_completed else wait
