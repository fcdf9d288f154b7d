"""Works out which failures ended a run, and which of its calls followed from them.

A repair needs both, and has none of the run's code, so the VM finds them and the log's last event keeps them.
Nothing is traced before the first failure. From then on, a task is influenced by a failure if it gets that
failure, if an influenced task starts, wakes or cancels it, or if an influenced task of its own ends. Being
let through by a semaphore or a lock is no influence. A call follows from a failure if an influenced task
makes it, unless it is made where the failed call was, by a batch that goes on to its next item.
A later round that makes the very call that failed is no next item: it takes that call's place.

Influence is a graph whose nodes are numbered in the order of their making. Node 0 stands for none.
"""

import asyncio
import dis
import gc
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from traceback import walk_tb
from types import CodeType
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct, json

from forerun.storage.model.events import Blame, Mark
from forerun.workflows.vm.cancel_scopes import task_of, waiting_frames
from forerun.workflows.vm.loop import Loop, Task

_WAITS_FOR_ROOM = frozenset(
    each.__code__ for each in (asyncio.Semaphore.acquire, asyncio.Lock.acquire, asyncio.Queue.put)
)
_CONTAINERS = (list, tuple, set, dict, deque, asyncio.Future, BaseException)
_OBJECTS_SEARCHED = 1_000_000


@dataclass(eq=False)
class _Setback:
    """A failed call, a timeout or a cancellation."""

    mark: Mark
    node: int
    site: int
    task: Task | None
    errors: list[BaseException] = field(default_factory=list)  # what the code got for it
    is_one_item: bool = False  # whether later calls from its site are other items of a batch
    work: int | None = None  # the same for equal calls from one place

    def task_error(self) -> BaseException | None:
        task = self.task
        return task.exception() if task and task.done() and not task.cancelled() else None

    def ended_its_task(self) -> bool:
        return any(error is self.task_error() for error in self.errors)

    def task_returned(self) -> bool:
        task = self.task
        return task is not None and task.done() and not task.cancelled() and task.exception() is None


class _Influenced(Struct, array_like=True):
    """A call that an influenced task made, and that has ended."""

    mark: Mark
    node: int
    site: int | None  # None for a timer, which is no sign that the code went on with its work
    is_harmless: bool
    work: int | None  # as in `_Setback`, but None if it is harmless


class Causes:
    """Traces the influence of one run's failures, and produces the `Blame` when the run ends badly."""

    def __init__(self, loop: Loop) -> None:
        self.is_tracing = False
        self._loop = loop

    def _begin(self) -> None:
        self.is_tracing = True
        self.clock: dict[str, float] = {}  # what `now()` gave, by the position that came next
        self._parents: list[tuple[int, int]] = [(0, 0)]
        self._nodes: dict[str, int] = {}  # by a task's path
        self._tasks = WeakValueDictionary({task.path: task for task in self._loop.live_tasks()})
        self._open: dict[str, int] = {}  # by a call's position
        self._calls = bytearray()  # Each `_Influenced` is a line of JSON, since there can be a million.
        self._setbacks: list[_Setback] = []
        self._timeouts: list[_Setback] = []
        self._cut_short: list[_Setback] = []  # calls that were cancelled, and didn't succeed all the same
        self._by_outcome: dict[int, tuple[object, _Setback]] = {}
        self._represented: dict[int, list[BaseException]] = {}  # by the id of the first of them
        self._interruption: _Setback | None = None
        self._all = 0
        # Set on the instance, so that a run without a failure pays nothing for it.
        vars(self._loop)["call_soon"] = self._call_soon

    def close(self) -> None:
        vars(self._loop).pop("call_soon", None)
        self.is_tracing = False

    # What the VM reports. Call `opened` and `ended` only while it is tracing.

    def opened(self, position: str) -> None:
        if node := self._current():
            self._open[position] = node

    def ended(
        self, position: str, mark: Mark, name: str | None, is_harmless: bool = False, args: Hashable = None
    ) -> None:
        if node := self._open.pop(position, 0):
            site = None if name is None else _site(self._task_at(position), name)
            work = None if is_harmless else _work(site, args)
            self._calls += json.encode(_Influenced(mark, node, site, is_harmless, work)) + b"\n"

    def dropped(self, position: str) -> None:
        self._open.pop(position, None)

    def failed(self, position: str, mark: Mark, name: str, got: object, args: Hashable = None) -> None:
        """Notes a failed call. `got` is its exception, or an outcome that is later passed to `explain`."""
        setback = self._add(position, mark, name)
        setback.work = _work(setback.site, args)
        if isinstance(got, BaseException):
            setback.errors.append(got)
        else:
            self._by_outcome[id(got)] = got, setback

    def explain(self, outcome: object, *errors: BaseException) -> None:
        """Says which exceptions stand for a failed outcome."""
        if self.is_tracing and (found := self._by_outcome.pop(id(outcome), None)):
            found[1].errors += errors

    def stands_for(self, error: BaseException, others: Iterable[BaseException]) -> None:
        """Says that a run which ends with `error` has ended because of the `others` too."""
        if self.is_tracing:
            self._represented.setdefault(id(error), [error]).extend(others)

    def timed_out(self, position: str, mark: Mark) -> None:
        setback = self._add(position, mark, "")  # This may begin the tracing, which makes `_timeouts`.
        self._timeouts.append(setback)

    def interrupted(self, mark: Mark) -> None:
        if not (self.is_tracing and self._interruption):
            self._interruption = self._add("", mark, "interruption")

    def cut_short(self, position: str, mark: Mark) -> None:
        self._cut_short.append(_Setback(mark, len(self._parents), 0, self._task_at(position)))

    # Tracing.

    def _add(self, position: str, mark: Mark, name: str) -> _Setback:
        if not self.is_tracing:
            self._begin()
        task = self._task_at(position)
        self._parents.append((0, 0))
        self._setbacks.append(setback := _Setback(mark, len(self._parents) - 1, _site(task, name), task))
        setback.is_one_item = _works_through_items(task)
        self._all = self._join(self._all, setback.node)
        if task:
            self._influence(task, setback.node)
        return setback

    def _task_at(self, position: str) -> Task | None:
        return self._tasks.get(position[: position.rfind(".") + 1])

    def _join(self, one: int, other: int) -> int:
        if not one or not other or one == other or other in self._parents[one]:
            return one or other
        self._parents.append((one, other))
        return len(self._parents) - 1

    def _current(self) -> int:
        task = asyncio.current_task(self._loop)
        node = self._nodes.get(task.path, 0) if isinstance(task, Task) else 0
        # asyncio doesn't say who cancelled a task, so any failure so far may have.
        if task and task.cancelling():
            return self._join(node, self._all)
        return self._join(node, self._interruption.node) if self._interruption else node

    def _influence(self, task: Task, node: int) -> None:
        if task.path not in self._nodes:
            task.add_done_callback(self._pass_up)
        self._nodes[task.path] = self._join(self._nodes.get(task.path, 0), node)

    def _pass_up(self, task: Any) -> None:
        node, parent = self._nodes.pop(task.path), task.parent
        while parent and parent.done():
            parent = parent.parent
        if parent:
            self._influence(parent, node)

    def _call_soon(self, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:
        if isinstance(task := task_of(callback), Task) and not task.done():
            self._tasks[task.path] = task
            frames = waiting_frames(task)
            if not (frames and frames[-1].f_code in _WAITS_FOR_ROOM) and (node := self._current()):
                self._influence(task, node)
        return Loop.call_soon(self._loop, callback, *args, context=context)

    # The verdict.

    def blame(self, error: BaseException | None) -> Blame | None:
        """The causes and their consequences, for a run that ended with `error`, or None for a cancel."""
        if not self.is_tracing:
            return None
        named = self._named_by(error)
        calls = json.Decoder(_Influenced).decode_lines(self._calls)
        redone = self._redone(calls)
        left = [each for each in self._not_gone_on_from(named, calls) if each not in redone]
        if named and left:
            # Of several failures that the code has collected, it often raises only one.
            held = _held_by(error)
            left = [each for each in left if each.ended_its_task() or held & set(map(id, each.errors))]
        causes = [*named, *left]
        if is_guess := not causes:
            causes = [each for each in self._setbacks if each.site == self._setbacks[-1].site]
        first, marks = min(each.node for each in causes), {each.mark for each in causes}
        sites = {each.site for each in causes if each.is_one_item}
        reached = self._reached_from(causes)
        repeated = {each.work for each in causes if each in redone}
        followers = [
            each
            for each in calls
            if reached[each.node]
            and (each.work in repeated or (each.site not in sites and each.mark not in marks))
        ]
        stopped = [each for each in self._cut_short if each.node > first and not each.task_returned()]
        return Blame(
            [each.mark for each in (*causes, *stopped)],
            [each.mark for each in followers if not each.is_harmless],
            [each.mark for each in followers if each.is_harmless],
            is_guess,
            self.clock,
        )

    def _redone(self, calls: list[_Influenced]) -> set[_Setback]:
        """The failed calls that ended their tasks, and that led to an equal call from the same place."""
        pending: dict[int | None, dict[int, _Setback]] = {}  # by work, and then in the order of their nodes
        for each in self._setbacks:
            if each.work is not None and each.task and each.task.parent and each.task_error() is not None:
                pending.setdefault(each.work, {})[each.node] = each
        works: dict[int, set[int | None]] = {}  # by a node, which all the calls of one round share
        for call in calls:
            if call.work in pending:
                works.setdefault(call.node, set()).add(call.work)
        by_node, redone = {each.node: each for each in self._setbacks}, set()
        for node in sorted(works):
            first = min(next(iter(pending[work]), node + 1) for work in works[node])
            for found in self._ancestors(node, first):
                setback = by_node.get(found)
                if setback and setback.work in works[node] and pending[setback.work].pop(found, None):
                    redone.add(setback)
        return redone

    def _ancestors(self, node: int, first: int) -> set[int]:
        """The node and all that influenced it, back to the node `first`."""
        found, pending = set[int](), [node]
        while pending:
            if (each := pending.pop()) >= first and each not in found:
                found.add(each)
                pending += self._parents[each]
        return found

    def _named_by(self, error: BaseException | None) -> list[_Setback]:
        """The setbacks whose exceptions are this error, its group's members, or in its chain of causes."""
        for timeout in {each.task: each for each in self._timeouts}.values():
            if (ended_with := timeout.task_error()) is not None and _is_timeout(ended_with):
                timeout.errors.append(ended_with)
        known = {id(error): each for each in self._setbacks for error in each.errors}
        named: dict[_Setback | None, None] = {}
        pending, seen = [asyncio.CancelledError() if error is None else error], set()
        while pending:
            if id(each := pending.pop()) in seen:
                continue
            seen.add(id(each))
            pending += self._represented.get(id(each), ())
            if id(each) in known:  # Its context is skipped, since the code had already handled that error.
                named[known[id(each)]] = None
            elif _is_timeout(each) and self._timeouts:
                named[self._timeouts[-1]] = None
            elif isinstance(each, asyncio.CancelledError):
                named[self._interruption] = None
            else:
                members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
                pending += [link for link in (each.__cause__, each.__context__, *members) if link is not None]
        return [each for each in named if each]

    def _not_gone_on_from(self, named: list[_Setback], calls: list[_Influenced]) -> list[_Setback]:
        """The other setbacks that the code never recovered from.

        Recovering means making a call from a new place, unless one of the `named` setbacks led to that call.
        """
        excused = self._reached_from(named)
        # Two sites are enough to know that one differs from a setback's own.
        sites: list[frozenset[int]] = [frozenset()] * len(self._parents)

        def add(node: int, more: Iterable[int]) -> None:
            if len(sites[node]) < 2:
                sites[node] = sites[node].union(more)

        for call in calls:
            if call.site is not None and not excused[call.node]:
                add(call.node, [call.site])
        for node in reversed(range(len(sites))):
            for parent in self._parents[node]:
                add(parent, sites[node])
        return [each for each in self._setbacks if not excused[each.node] and sites[each.node] <= {each.site}]

    def _reached_from(self, setbacks: list[_Setback]) -> list[bool]:
        reached = [False] * len(self._parents)
        for each in setbacks:
            reached[each.node] = True
        for node, (one, other) in enumerate(self._parents):
            reached[node] = reached[node] or reached[one] or reached[other]
        return reached


def _work(site: int | None, args: Hashable) -> int | None:
    return None if args is None else hash((site, args))


def _site(task: Task | None, name: str) -> int:
    """The same for two calls of one step from one place in the code."""
    if task is None:
        return hash(name)
    return hash(
        (name, task.spawn_site, *((id(frame.f_code), frame.f_lasti) for frame in waiting_frames(task)))
    )


def _works_through_items(task: Task | None) -> bool:
    """True in a `for` loop, and in a task that the workflow started, such as one worker of a pool.

    A `while` loop in the workflow's own task may be a state machine, whose next call is a compensation.
    """
    if task is None or task.parent is not None:
        return True
    return any(frame.f_lasti in loop for frame in waiting_frames(task) for loop in _for_loops(frame.f_code))


@lru_cache(maxsize=256)
def _for_loops(code: CodeType) -> list[range]:
    """The bytecode offsets of each `for` loop. An `async for` doesn't say where it ends."""
    return [
        range(each.offset, each.argval if each.opname == "FOR_ITER" else len(code.co_code))
        for each in dis.get_instructions(code)
        if each.opname in ("FOR_ITER", "GET_ANEXT")
    ]


def _is_timeout(error: BaseException) -> bool:
    return type(error) is TimeoutError and isinstance(error.__context__, asyncio.CancelledError)


def _held_by(error: BaseException | None) -> set[int]:
    """The ids of what the variables of the frames that an error passed through still hold."""
    pending: list[object] = [error, *_variables(error)]
    seen: set[int] = set()
    while pending and len(seen) < _OBJECTS_SEARCHED:
        each = pending.pop()
        is_container = isinstance(each, _CONTAINERS) or hasattr(type(each), "__dataclass_fields__")
        if is_container and id(each) not in seen:
            seen.add(id(each))
            pending += gc.get_referents(each)
    return seen


def _variables(error: BaseException | None) -> Iterator[object]:
    for frame, _ in walk_tb(None if error is None else error.__traceback__):
        yield from frame.f_locals.values()
