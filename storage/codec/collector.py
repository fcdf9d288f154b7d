"""Holds off Python's cycle collector, above all while a large value is taken apart or built.

Such work makes many containers and no garbage, yet it sets off one full collection after another, which
makes decoding a long list of models take nearly twice as long. The threshold is raised, rather than the
collector disabled, so that the program's own settings always win.
"""

import gc
import os
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_RAISED = 9_999_991  # no number that a program would choose, and still a bound on other threads' garbage
_usual: dict[object, int] = {}


def hold_off(owner: object) -> None:
    """Call inside a `try` whose `finally` has `release`. Of overlapping owners, only the first counts."""
    threshold = gc.get_threshold()[0]
    if 0 < threshold < _RAISED:
        _usual[owner] = threshold
        gc.set_threshold(_RAISED)


def release(owner: object) -> None:
    """Puts the threshold back, unless the program has set its own meanwhile."""
    if threshold := _usual.get(owner):
        if gc.get_threshold()[0] == _RAISED:
            gc.set_threshold(threshold)
        del _usual[owner]


def call_without(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls the function with the collector held off."""
    owner = object()
    try:
        hold_off(owner)
        return function(*args, **kwargs)
    finally:
        release(owner)


def _release_all() -> None:
    for owner in list(_usual):
        release(owner)


os.register_at_fork(after_in_child=_release_all)  # The owners' threads are gone in a child.
