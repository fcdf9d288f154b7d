"""Notices a step that signals to its workflow through an `asyncio.Event` or `Queue`. A replay runs no step.

The loop itself notices when a waiting task is woken. These patches are for a signal that comes first, and
that the workflow finds without waiting. An object that only steps use, or only the workflow, is left alone.
"""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from forerun.workflows.define.steps import running_step
from forerun.workflows.vm.core import current_vm
from forerun.workflows.vm.patching import wrap

_MARK = "_forerun_signalled"


def apply(undo: ExitStack) -> None:
    for owner, name in (asyncio.Event, "set"), (asyncio.Queue, "put_nowait"):
        wrap(undo, owner, name, _signal)
    for owner, name in (asyncio.Event, "wait"), (asyncio.Event, "is_set"), (asyncio.Queue, "get_nowait"):
        wrap(undo, owner, name, _read)


def _signal(original: Callable[..., Any], shared: object, *args: Any, **kwargs: Any) -> Any:
    if running_step.get():
        vars(shared)[_MARK] = True
    return original(shared, *args, **kwargs)


def _read(original: Callable[..., Any], shared: object) -> Any:
    if _MARK in vars(shared) and (vm := current_vm()):
        vm.loop.note_outsider()
    return original(shared)
