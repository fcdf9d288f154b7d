"""What anyio needs changed to run in a workflow. `cancel_scopes.py` has the loop's side of it."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

from forerun.workflows.vm.cancel_scopes import ANYIO_BACKEND
from forerun.workflows.vm.core import in_workflow
from forerun.workflows.vm.loop import refusal, this_thread
from forerun.workflows.vm.patching import decorate, when_imported, wrap


def apply(undo: ExitStack) -> None:
    when_imported(undo, ANYIO_BACKEND, partial(_patch, undo))


def _patch(undo: ExitStack, backend: ModuleType) -> None:
    decorate(undo, backend.CancelScope, "__init__", _with_ordered_children)
    wrap(undo, backend.AsyncIOBackend, "run_sync_in_worker_thread", _run_in_thread)


class _Scopes(dict[object, None]):
    """A scope's children, which are cancelled in the order of their making, not of their addresses."""

    __slots__ = ()
    add = dict.setdefault
    remove = dict.__delitem__

    def discard(self, scope: object) -> None:
        self.pop(scope, None)


def _with_ordered_children(original: Callable[..., None]) -> Callable[..., None]:
    def make_scope(scope: Any, *args: Any, **kwargs: Any) -> None:
        original(scope, *args, **kwargs)
        if this_thread.loop:
            scope._child_scopes = _Scopes()

    return make_scope


def _run_in_thread(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """anyio has threads of its own, so the loop would hear of the function only after it had run."""
    if in_workflow():
        raise refusal("threads")
    return original(*args, **kwargs)
