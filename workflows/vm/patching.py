"""Ways to change a library for a while. Each adds what undoes it to an `ExitStack`."""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import FunctionType, ModuleType
from typing import Any


def wrap(undo: ExitStack, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes a method, or a module's attribute, call `wrapper(original, ...)`."""

    def decorator(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await wrapper(original, *args, **kwargs)

        # Frameworks ask a function whether it must be awaited.
        return call_async if inspect.iscoroutinefunction(original) else call

    decorate(undo, owner, name, decorator)


def decorate(undo: ExitStack, owner: object, name: str, decorator: Callable[[Any], Any]) -> None:
    """Applies a decorator to a method or a module's attribute. Its calls cost less than `wrap`'s."""
    original = getattr(owner, name)
    wrapped = wraps(original)(decorator(original))
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, staticmethod(wrapped) if inspect.ismethod(original) else wrapped)


def redirect(undo: ExitStack, target: Any, stub: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    """Makes a Python function call `wrapper(original, ...)`, by giving it the code of `stub`.

    The function object stays the same, so this reaches every `from asyncio import wait`, whenever that ran,
    and no module's globals have to be rewritten. The stub gets the wrapper as its parameter `_forerun`.
    """
    function = inspect.unwrap(target)
    original = FunctionType(function.__code__, function.__globals__)
    original.__kwdefaults__ = function.__kwdefaults__
    # The defaults change first and are restored last, so a call on another thread always finds what it needs.
    undo.callback(setattr, function, "__kwdefaults__", original.__kwdefaults__)
    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_forerun": partial(wrapper, original)}
    undo.callback(setattr, function, "__code__", original.__code__)
    function.__code__ = stub.__code__


def when_imported(undo: ExitStack, name: str, patch: Callable[[ModuleType], None]) -> None:
    """Patches an optional library's module: now if it is loaded, and otherwise as its import ends."""
    if name in sys.modules:
        patch(__import__(name, fromlist=["*"]))  # This waits, if another thread is still importing it.
        return
    finder = _Finder(name, patch)
    # The list is replaced and not changed, since another thread may be going through it.
    sys.meta_path = [finder, *sys.meta_path]
    undo.callback(finder.remove)


class _Finder:
    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name, self._patch = name, patch

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self._name else None
        if spec and spec.loader:
            vars(spec.loader)["exec_module"] = partial(self._execute, spec.loader.exec_module)
        return spec

    def remove(self) -> None:
        sys.meta_path = [each for each in sys.meta_path if each is not self]

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        if self in sys.meta_path:
            self._patch(module)
