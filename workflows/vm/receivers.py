"""Decides whether a repair may give a kept result to a method step whose `self` can't be stored.

The log has nothing of such an object, so `one.price("tea")` and `other.price("tea")` look alike in it.
What is left to go by is where each call was made, and which objects the tasks have used since the repair.
"""

import weakref
from collections.abc import Callable


def task_of(position: str) -> str:
    return position.rpartition(".")[0]


class Receivers:
    """The one object on which each task has called each step, as long as there has been only one."""

    def __init__(self) -> None:
        self._only: dict[tuple[str, str], Callable[[], object]] = {}

    def note(self, step: str, position: str, receiver: object) -> None:
        key = step, task_of(position)
        if self._only.setdefault(key, _reference_to(receiver))() is not receiver:
            self._only[key] = lambda: None

    def is_only(self, step: str, position: str, receiver: object) -> bool:
        """Whether the task of that position has called the step on this object, and on no other."""
        reference = self._only.get((step, task_of(position)))
        return reference is not None and reference() is receiver


def _reference_to(receiver: object) -> Callable[[], object]:
    """It is weak if it can be, so that a batch with a client for each item doesn't keep them all."""
    try:
        return weakref.ref(receiver)
    except TypeError:
        return lambda: receiver
