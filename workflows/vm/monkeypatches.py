"""Every change that running a workflow makes to the standard library's state. Importing this makes none.

| change | lasts |
|---|---|
| `asyncio.wait`, `asyncio.as_completed`, the log-record factory | in `applied`, or after `apply_for_good` |
| `sys.stdout`, `sys.stderr` | in `muting_repeats` |
| a thread's running loop, current task and async-generator hooks | from `enter_loop` to `leave_loop` |

Code outside a workflow, on any thread, behaves as usual under all of them.
"""

import asyncio
import inspect
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from types import FunctionType
from typing import Any

from forerun.workflows.vm import ordering
from forerun.workflows.vm.loop import Loop, running_loop
from forerun.workflows.vm.output import MutedStream, RecordLabeller

ThreadState = tuple[Any, Any, Any]  # The running loop, its current task, and the async-generator hooks.

_STREAMS = "stdout", "stderr"
_lock = threading.RLock()
_appliers = _muters = 0  # How many blocks are open, on all threads.
_prefixing = False
_originals: dict[FunctionType, FunctionType] = {}  # A copy of each patched function as it was.
# Wrappers are cached because `print` on another thread uses `sys.stdout` without keeping it alive.
_muted = lru_cache(maxsize=8)(MutedStream)


def apply_for_good() -> None:
    """For the engine's own processes, where log messages also begin with their run and step."""
    global _prefixing
    _prefixing = True
    _apply()


@contextmanager
def applied() -> Iterator[None]:
    """Wrap whatever runs workflows in a user's process. The last block to end restores everything."""
    _apply()
    try:
        yield
    finally:
        _restore()


@contextmanager
def muting_repeats() -> Iterator[None]:
    """Like `applied`, and also drops what workflow code prints while it is replayed or unwound."""
    global _muters
    with _lock:
        _apply()
        _muters += 1
        for name in _STREAMS:
            if (stream := getattr(sys, name)) is not None and not isinstance(stream, MutedStream):
                setattr(sys, name, _muted(stream))
    try:
        yield
    finally:
        with _lock:
            _muters -= 1
            for name in () if _muters else _STREAMS:
                if isinstance(stream := getattr(sys, name), MutedStream):
                    setattr(sys, name, stream.unmuted)
            _restore()


def enter_loop(loop: Loop) -> ThreadState:
    """Makes a VM's loop this thread's running loop, and returns what `leave_loop` must put back."""
    outer = running_loop()
    # From Python 3.14, a thread has one current task for all its loops, so the caller's task steps aside.
    if task := outer and asyncio.current_task(outer):
        asyncio._leave_task(outer, task)
    state = outer, task, sys.get_asyncgen_hooks()
    asyncio._set_running_loop(loop)
    # The outer loop would finalise a dropped generator whenever it liked, outside the workflow.
    sys.set_asyncgen_hooks(loop.generators.append, None)
    return state


def leave_loop(state: ThreadState) -> None:
    """Gives the thread back to the loop and the task that had it."""
    outer, task, hooks = state
    asyncio._set_running_loop(outer)
    sys.set_asyncgen_hooks(*hooks)
    if task:
        asyncio._enter_task(outer, task)


def _apply() -> None:
    global _appliers
    with _lock:
        if not _appliers:
            _redirect(asyncio.tasks.wait, _wait, ordering.wait)
            _redirect(asyncio.tasks.as_completed, _as_completed, ordering.as_completed)
        _appliers += 1
        # The user may have installed another factory since the last time.
        if isinstance(factory := logging.getLogRecordFactory(), RecordLabeller):
            factory.prefix = _prefixing
        else:
            logging.setLogRecordFactory(RecordLabeller(factory, _prefixing))


def _restore() -> None:
    global _appliers
    with _lock:
        _appliers -= 1
        if _appliers:
            return
        while _originals:
            function, original = _originals.popitem()
            function.__code__ = original.__code__
            function.__kwdefaults__ = original.__kwdefaults__
        if isinstance(factory := logging.getLogRecordFactory(), RecordLabeller):
            logging.setLogRecordFactory(factory.wrapped)


def _redirect(target: Callable[..., Any], stub: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Makes `target` call `replacement`, by giving it the code of `stub`.

    The function object stays the same, so this reaches every `from asyncio import wait`, whenever that ran,
    and no module's globals have to be rewritten.
    """
    function = inspect.unwrap(target)
    original = _originals[function] = FunctionType(function.__code__, function.__globals__)
    original.__kwdefaults__ = function.__kwdefaults__
    # The defaults change first and are restored last, so a call on another thread always finds what it needs.
    function.__kwdefaults__ = {**function.__kwdefaults__, "_forerun": partial(replacement, original)}
    function.__code__ = stub.__code__


# These stubs run with asyncio's globals, so they can use nothing but their parameters.


async def _wait(fs: Any, *, timeout: Any, return_when: Any, _forerun: Any) -> Any:
    return await _forerun(fs, timeout=timeout, return_when=return_when)


def _as_completed(fs: Any, *, timeout: Any, _forerun: Any) -> Any:
    return _forerun(fs, timeout)
