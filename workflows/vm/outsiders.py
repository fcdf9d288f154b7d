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
from forerun.workflows.vm.patching import decorate

_MARK = "_forerun_signalled"


def apply(undo: ExitStack) -> None:
    decorate(undo, asyncio.Event, "set", _signalling)
    decorate(undo, asyncio.Queue, "put_nowait", _signalling)
    decorate(undo, asyncio.Event, "is_set", _reading)
    decorate(undo, asyncio.Queue, "get_nowait", _reading)
    decorate(undo, asyncio.Event, "wait", _awaiting)


def _signalling(original: Callable[..., Any]) -> Callable[..., Any]:
    def signal(shared: object, *args: Any, **kwargs: Any) -> Any:
        if running_step.get():
            setattr(shared, _MARK, True)
        return original(shared, *args, **kwargs)

    return signal


def _reading(original: Callable[..., Any]) -> Callable[..., Any]:
    def read(shared: object) -> Any:
        if hasattr(shared, _MARK):
            _note_signal()
        return original(shared)

    return read


def _awaiting(original: Callable[..., Any]) -> Callable[..., Any]:
    async def wait(shared: object) -> Any:
        if hasattr(shared, _MARK):
            _note_signal()
        return await original(shared)

    return wait


def _note_signal() -> None:
    if vm := current_vm():
        vm.loop.note_outsider()
