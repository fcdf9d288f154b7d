"""Repeatable forms of the two asyncio functions that order futures by their addresses.

`monkeypatches.py` installs them. Each is given asyncio's own function, and outside a workflow just calls it.
"""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from forerun.workflows.vm.core import current_vm
from forerun.workflows.vm.sets import PoppedInOrder


class _OrderedSet(PoppedInOrder):
    """A set that iterates in the order in which its members were given to `wait`, or added since."""

    def __init__(self, members: Iterable[Any], rank: dict[Any, int] | None = None) -> None:
        super().__init__(members)
        self._rank = rank or {}

    def __iter__(self) -> Iterator[Any]:
        if len(self) < 2:
            return super().__iter__()
        return iter(sorted(super().__iter__(), key=lambda member: self._rank.get(member, len(self._rank))))

    def add(self, member: Any) -> None:
        self._rank.setdefault(member, len(self._rank))
        super().add(member)


def as_completed(original: Callable[..., Any], fs: Any, timeout: float | None) -> Any:
    """`asyncio.as_completed`, which yields futures that are already done in the order given."""
    if not (vm := current_vm()) or asyncio.isfuture(fs) or asyncio.iscoroutine(fs):
        return original(fs, timeout=timeout)
    rank = {asyncio.ensure_future(each): index for index, each in enumerate(dict.fromkeys(fs))}
    ready = vm.loop.ready
    before = len(ready)
    completed: Any = original(list(rank), timeout=timeout)
    if inspect.isgenerator(completed):  # before Python 3.13, it does nothing until it is read
        completed = chain(list(islice(completed, 1)), completed)
    # It has queued a callback for each future that is done already, in the order of a set.
    queued = [ready.pop() for _ in range(len(ready) - before)]
    ready.extend(sorted(queued, key=lambda handle: rank[handle.args[0]]))
    return completed


async def wait(original: Callable[..., Any], fs: Any, **options: Any) -> Any:
    """`asyncio.wait`, whose two sets iterate in the order given."""
    if not current_vm() or asyncio.isfuture(fs) or asyncio.iscoroutine(fs):
        return await original(fs, **options)
    rank = {each: index for index, each in enumerate(fs)}
    done, pending = await original(list(rank), **options)
    return _OrderedSet(done, rank), _OrderedSet(pending, rank)
