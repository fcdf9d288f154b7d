"""Marks the functions whose calls a workflow must await. `unawaited.py` keeps track of those calls."""

import sys
from collections.abc import Callable, Coroutine
from functools import update_wrapper
from types import MethodType
from typing import Any, TypeVar, cast

from forerun.workflows.vm.core import current_vm

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])


def pose_as_async(wrapper: Any, fn: Any) -> None:
    """Makes `inspect.iscoroutinefunction` true of the wrapper, so that frameworks await its calls."""
    wrapper.__code__, wrapper.__defaults__, wrapper.__kwdefaults__ = fn.__code__, None, None


class _Watched:
    """Stands for an `async def`, and tells the VM of each call that a workflow makes to it."""

    def __init__(self, fn: Any) -> None:
        update_wrapper(self, fn)
        self._fn = fn
        pose_as_async(self, fn)
        self.__annotations__ = fn.__annotations__

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        coroutine = self._fn(*args, **kwargs)
        if vm := current_vm():
            caller = sys._getframe(1)
            vm.loop.unawaited.add(coroutine, caller.f_code, caller.f_lasti)
        return coroutine

    def __reduce__(self) -> str:
        return str(self._fn.__qualname__)


def must_be_awaited(fn: F) -> F:
    """Marks an `async def` whose call a workflow must await or close, or else its run fails."""
    return cast(F, _Watched(fn))
