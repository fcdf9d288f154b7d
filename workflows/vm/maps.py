"""`map`: one call for each item, with only so many under way at once.

Each item gets a task whose path is the map's position and the item's index. So an item's calls have the same
positions and idempotency keys in whatever order the others end, also after a retry.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sized
from functools import partial
from inspect import isawaitable
from numbers import Real
from typing import Any, Generic, Literal, TypeVar, overload

from forerun import checks
from forerun.errors import DefinitionError, InvalidInput, LimitExceeded
from forerun.storage.codec.exceptions import printable
from forerun.storage.model.events import MapProgress, MapStatus
from forerun.workflows.define.steps import Step
from forerun.workflows.vm.core import Core, require_vm
from forerun.workflows.vm.loop import Task, resolve
from forerun.workflows.vm.must_await import must_be_awaited

T = TypeVar("T")
R = TypeVar("R")
CONCURRENCY = 64
_FAILURES_NAMED = 10


@overload
async def map(
    fn: Callable[[T], Awaitable[R]],
    items: Iterable[T],
    concurrency: float = CONCURRENCY,
    tolerate: Literal[0] = 0,
) -> list[R]: ...
@overload
async def map(
    fn: Callable[[T], Awaitable[R]], items: Iterable[T], concurrency: float = CONCURRENCY, tolerate: float = 0
) -> list[R | Exception]: ...
@must_be_awaited
async def map(
    fn: Callable[[T], Awaitable[R]], items: Iterable[T], concurrency: float = CONCURRENCY, tolerate: float = 0
) -> list[Any]:
    """Calls a step, a route's method or a workflow on each item, and returns the results in the items' order.

    Up to `tolerate` failures stand in the list as exceptions. After one more, no other item begins, and that
    failure is raised once those under way have ended. `math.inf` lifts either limit.
    """
    vm = require_vm("map()")
    if not callable(fn):
        raise InvalidInput(f"map() takes a step or a workflow first: got {fn!r}")
    for what, limit, least in (("concurrency", concurrency, 1), ("tolerate", tolerate, 0)):
        is_number = isinstance(limit, int | float | Real) and not isinstance(limit, bool)
        if not is_number or limit < least or (limit != math.inf and limit % 1):
            raise InvalidInput(f"{what} must be a whole number from {least}, or math.inf: got {limit!r}")
    if hasattr(type(items), "columns"):  # pandas, polars and Arrow all iterate over a table's columns.
        raise InvalidInput(
            f"map() would go over the columns of this {type(items).__name__}. Give it the rows: "
            "to_dict('records') in pandas, to_dicts() in polars, or to_pylist() in Arrow"
        )
    try:
        remaining = iter(items)
    except TypeError:
        raise InvalidInput(f"map() takes an iterable of items, not a {type(items).__name__}") from None
    total = len(items) if isinstance(items, Sized) else None
    if isinstance(fn, Step) and (total or 0) > checks.STEPS:
        raise LimitExceeded(
            f"a run can have {checks.STEPS:,} steps, and the map has {total:,} items. Map over batches"
        )
    return await _Map(vm, fn, total, concurrency, tolerate).run(remaining)


class _Map(Generic[T]):
    """One call of `map`.

    A task of its own begins the items, and no item's failure reaches that task. So `causes.py` finds that no
    item follows from another's failure, while all that the caller does afterwards does.
    """

    def __init__(
        self,
        vm: Core,
        fn: Callable[[T], Awaitable[Any]],
        total: int | None,
        concurrency: float,
        tolerate: float,
    ) -> None:
        self._vm, self._fn, self._total = vm, fn, total
        self._concurrency, self._tolerate = concurrency, tolerate
        self._position, self._name = vm.loop.next_position(), _name_of(fn)
        self._results: list[Any] = []
        self._running: dict[asyncio.Task[Any], int] = {}  # each with its item's index
        self._failures: dict[int, BaseException] = {}
        self._done = 0
        self._error: BaseException | None = None  # Once this is set, no other item begins.
        self._an_item_ended = vm.loop.create_future()

    async def run(self, items: Iterator[T]) -> list[Any]:
        status: MapStatus = "cancelled"
        try:
            await self._vm.loop.create_task(self._feed(items))
            if (error := self._error) is None:
                status = "completed"
                return self._results
            if isinstance(error, Exception):
                status = "failed"
                self._explain(error)
            raise error
        finally:
            self._report(status)

    async def _feed(self, items: Iterator[T]) -> None:
        feeder = asyncio.current_task()
        assert isinstance(feeder, Task)
        try:
            for item in items:
                self._begin(item, feeder)
                while len(self._running) >= self._concurrency:
                    await self._wait()
                if self._error is not None:
                    break
            else:
                self._total = len(self._results)
        except asyncio.CancelledError as cancellation:
            self._cancel(cancellation)
        except Exception as error:  # A generator of items has failed.
            self._stop(error)
        while self._running:
            try:
                await self._wait()
            except asyncio.CancelledError as cancellation:
                self._cancel(cancellation)

    def _begin(self, item: T, feeder: Task) -> None:
        index = len(self._results)
        path = f"{self._position}.{index}"
        task = self._vm.loop.spawn(self._call(item), f"{path}.", name=path)
        task.parent, task.spawn_site = feeder.parent, feeder.spawn_site
        task.add_done_callback(self._end)
        self._running[task] = index
        self._results.append(None)

    async def _call(self, item: T) -> Any:
        if not isawaitable(call := self._fn(item)):
            raise DefinitionError(f"map() awaits what {self._name} returns, so it must be a step or async")
        return await call

    def _wait(self) -> Awaitable[None]:
        self._report("running")
        self._an_item_ended = self._vm.loop.create_future()
        return self._an_item_ended

    def _end(self, task: asyncio.Task[Any]) -> None:
        index = self._running.pop(task)
        if task.cancelled():
            self._stop(asyncio.CancelledError())
        elif (error := task.exception()) is None:
            self._results[index] = task.result()
            self._done += 1
        elif not isinstance(error, Exception):
            self._stop(error)
        else:
            self._results[index] = self._failures[index] = error
            # A mistake in the code is no bad item, and would fail all the others too.
            if len(self._failures) > self._tolerate or isinstance(error, DefinitionError):
                self._stop(error)
        resolve(self._an_item_ended)

    def _stop(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error

    def _cancel(self, cancellation: asyncio.CancelledError) -> None:
        self._error = cancellation
        for task in self._running:
            task.cancel()

    def _explain(self, error: Exception) -> None:
        """One error is raised for all the failed items, so people and repairs are told of the others."""
        if failed := sorted(self._failures):
            self._vm.causes.stands_for(error, self._failures.values())
            listed = ", ".join(str(index) for index in failed[:_FAILURES_NAMED])
            more = f" and {len(failed) - _FAILURES_NAMED:,} more" if failed[_FAILURES_NAMED:] else ""
            error.add_note(
                f"The map over {self._name} tolerates {self._tolerate:,.0f} failed items. "
                f"Those with these indexes failed: {listed}{more}"
            )

    def _report(self, status: MapStatus) -> None:
        """Each report replaces the one before it, unless the driver has taken that one for the log."""
        counts = self._total, self._done, len(self._failures), len(self._running)
        self._vm.decide(MapProgress(self._vm.wall, self._position, self._name, status, *counts))


def _name_of(fn: Any) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    name = getattr(fn, "name", None) or getattr(fn, "__name__", type(fn).__name__)
    return printable(str(name))[: checks.NAME_BYTES]
