"""Lets a VM become idle inside a cancelled scope of anyio's.

Such a scope cancels its tasks again at every turn of the loop, until they have all left it. A task that
awaits a step leaves only once the step's body has ended, which takes an event, and a VM gets no event until
it is idle. So the scope's next round is put off until some task has begun to wait for something new.
"""

import asyncio
from collections import Counter, deque
from typing import Any

# A task may answer each cancellation by waiting again in the same place, as `asyncio.TaskGroup` does.
_ROUNDS_IN_ONE_PLACE = 100


def is_next_round(callback: object) -> bool:
    """Whether this is the callback by which a cancelled scope goes on cancelling."""
    return getattr(callback, "__name__", "") == "_deliver_cancellation"


class CancelRounds:
    """The rounds that one loop has put off."""

    def __init__(self) -> None:
        self.put_off: list[Any] = []
        self.waits = Counter[object]()  # how often each task has waited in each place, since the last event

    def resume_after(self, callback: object, ready: deque[Any]) -> None:
        """Queues the rounds, if the callback that has just run left a task waiting."""
        task = task_of(callback)
        if task is None or task.done():
            return
        place = task, *((id(frame.f_code), frame.f_lasti) for frame in waiting_frames(task))
        self.waits[place] += 1
        if self.waits[place] <= _ROUNDS_IN_ONE_PLACE:
            # A task that only yields its turn must find the cancellation there when it goes on.
            next_turn = [ready.pop()] if ready and task_of(ready[-1].callback) is task else []
            ready.extend(self.put_off + next_turn)
            self.put_off.clear()


def task_of(callback: object) -> asyncio.Task[Any] | None:
    """asyncio starts or wakes a task by scheduling one of that task's own methods."""
    owner = getattr(callback, "__self__", None)
    return owner if isinstance(owner, asyncio.Task) else None


def waiting_frames(task: asyncio.Task[Any]) -> list[Any]:
    """Where a task is waiting, outermost first."""
    frames: list[Any] = []
    awaited: Any = task.get_coro()
    while (frame := getattr(awaited, "cr_frame", None)) is not None:
        frames.append(frame)
        awaited = awaited.cr_await
    return frames
