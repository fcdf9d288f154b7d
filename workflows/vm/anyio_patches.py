"""What anyio needs changed to run in a workflow. `cancel_scopes.py` has the loop's side of it."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

from forerun.workflows.vm.cancel_scopes import ANYIO_BACKEND
from forerun.workflows.vm.core import in_workflow
from forerun.workflows.vm.loop import refusal
from forerun.workflows.vm.patching import when_imported, wrap


def apply(undo: ExitStack) -> None:
    when_imported(undo, ANYIO_BACKEND, partial(_patch, undo))


def _patch(undo: ExitStack, backend: ModuleType) -> None:
    wrap(undo, backend.TaskGroup, "__init__", _make_group)
    wrap(undo, backend.AsyncIOBackend, "run_sync_in_worker_thread", _run_in_thread)


class _Scopes(dict[object, None]):
    """A scope's children, which are cancelled in the order of their making, not of their addresses."""

    __slots__ = ()
    add = dict.setdefault
    remove = dict.__delitem__

    def discard(self, scope: object) -> None:
        self.pop(scope, None)


def _make_group(original: Callable[..., None], group: Any) -> None:
    """Only a group's scope has several tasks, and so several children to cancel."""
    original(group)
    if in_workflow():
        group.cancel_scope._child_scopes = _Scopes()


def _run_in_thread(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """anyio has threads of its own, so the loop would hear of the function only after it had run."""
    if in_workflow():
        raise refusal("threads")
    return original(*args, **kwargs)
