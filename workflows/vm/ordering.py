"""Makes the two asyncio functions that order things by address repeatable inside a workflow.

Outside one, both do what they always did.
"""

import asyncio
import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import wraps
from itertools import chain, islice
from typing import Any

from forerun.workflows.code.sources import is_users, namespace_of
from forerun.workflows.vm.loop import current_vm
from forerun.workflows.vm.sets import PoppedInOrder

_as_completed, _wait = asyncio.as_completed, asyncio.wait


class _OrderedSet(PoppedInOrder):
    """A set that iterates in the order in which its members were given to `wait`, or added since."""

    def __init__(self, members: Iterable[Any], rank: dict[Any, int] | None = None) -> None:
        super().__init__(members)
        self._rank = rank or {}

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=lambda member: self._rank.get(member, len(self._rank))))

    def add(self, member: Any) -> None:
        self._rank.setdefault(member, len(self._rank))
        super().add(member)


@wraps(_as_completed)
def as_completed(fs: Any, *, timeout: float | None = None) -> Any:
    if not (vm := current_vm()) or asyncio.isfuture(fs) or asyncio.iscoroutine(fs):
        return _as_completed(fs, timeout=timeout)
    rank = {asyncio.ensure_future(each): index for index, each in enumerate(dict.fromkeys(fs))}
    ready = vm.loop.ready
    before = len(ready)
    completed: Any = _as_completed(list(rank), timeout=timeout)
    if inspect.isgenerator(completed):  # before Python 3.13, it does nothing until it is read
        completed = chain(list(islice(completed, 1)), completed)
    # It has queued a callback for each future that is done already, in the order of a set.
    queued = [ready.pop() for _ in range(len(ready) - before)]
    ready.extend(sorted(queued, key=lambda handle: rank[handle.args[0]]))
    return completed


@wraps(_wait)
async def wait(fs: Any, **options: Any) -> Any:
    if not current_vm() or asyncio.isfuture(fs) or asyncio.iscoroutine(fs):
        return await _wait(fs, **options)
    rank = {each: index for index, each in enumerate(fs)}
    done, pending = await _wait(list(rank), **options)
    return _OrderedSet(done, rank), _OrderedSet(pending, rank)


def install(namespace: dict[str, Any]) -> None:
    """Puts ours in the place of asyncio's, under whatever names a module has them."""
    for name, value in list(namespace.items()):
        if value is _as_completed or value is _wait:
            namespace[name] = as_completed if value is _as_completed else wait


def _install_in_loaded_modules() -> None:
    """A workflow's helpers may import the two by name, before Forerun or after it."""
    for name in list(sys.modules):
        if is_users(name, namespace := namespace_of(name)) or name == "asyncio":
            install(namespace)


_install_in_loaded_modules()
