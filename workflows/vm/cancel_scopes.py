"""Lets a VM become idle inside a cancelled scope of anyio's.

Such a scope cancels its tasks again at every turn of the loop, until they have all left it. A task that
awaits a step leaves only once the step's body has ended, which takes an event, and a VM gets no event until
it is idle. So the scope's next round is put off until one of its tasks has begun to wait for something new.
"""

import sys
from asyncio import Task
from collections import Counter, deque
from typing import Any

ANYIO_BACKEND = "anyio._backends._asyncio"
# A task may answer each cancellation by waiting again in the same place, as `asyncio.TaskGroup` does.
_ROUNDS_IN_ONE_PLACE = 100


def is_next_round(callback: object) -> bool:
    """Whether this is the callback by which a cancelled scope goes on cancelling."""
    return getattr(callback, "__name__", "") == "_deliver_cancellation"


class CancelRounds:
    """The rounds that one loop has put off."""

    def __init__(self) -> None:
        self.put_off: dict[Any, Any] = {}  # each round's handle, by its scope
        self.waits = Counter[object]()  # how often each task has waited in each place, since the last event
        self._task_states = sys.modules[ANYIO_BACKEND]._task_states
        self._tidy_at = 16

    def add(self, handle: Any) -> None:
        self.put_off[handle.callback.__self__] = handle
        if len(self.put_off) > self._tidy_at:
            self.put_off = {scope: each for scope, each in self.put_off.items() if scope._host_task}
            self._tidy_at = 16 + 2 * len(self.put_off)

    def resume_after(self, callback: object, ready: deque[Any]) -> None:
        """Queues a scope's round, if the callback that has just run left one of its tasks waiting."""
        if not (latest := next(reversed(self.put_off)))._host_task:
            del self.put_off[latest]  # The scope has ended, and need not slow every later callback.
        task = task_of(callback)
        if task is None or task.done() or not (scopes := self._put_off_around(task)):
            return
        place = task, *((id(frame.f_code), frame.f_lasti) for frame in waiting_frames(task))
        self.waits[place] += 1
        if self.waits[place] <= _ROUNDS_IN_ONE_PLACE:
            # A task that only yields its turn must find the cancellation there when it goes on.
            next_turn = [ready.pop()] if ready and task_of(ready[-1].callback) is task else []
            ready.extend([*map(self.put_off.pop, scopes), *next_turn])

    def _put_off_around(self, task: Task[Any]) -> list[Any]:
        """The scopes whose round is put off, among those that can cancel this task."""
        found, scope = [], getattr(self._task_states.get(task), "cancel_scope", None)
        while scope is not None:
            if scope in self.put_off:
                found.append(scope)
            scope = None if scope.shield else scope._parent_scope
        return found


def task_of(callback: object) -> Task[Any] | None:
    """asyncio starts or wakes a task by scheduling one of that task's own methods."""
    owner = getattr(callback, "__self__", None)
    return owner if isinstance(owner, Task) else None


def waiting_frames(task: Task[Any]) -> list[Any]:
    """Where a task is waiting, outermost first."""
    frames: list[Any] = []
    awaited: Any = task.get_coro()
    while (frame := getattr(awaited, "cr_frame", None)) is not None:
        frames.append(frame)
        awaited = awaited.cr_await
    return frames
