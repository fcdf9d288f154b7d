"""Every change that running a workflow makes to other libraries' state. Importing this makes none.

| change | lasts |
|---|---|
| `asyncio.wait`, `asyncio.as_completed`, the log-record factory | in `applied`, or after `apply_for_good` |
| `asyncio.Event` and `Queue` (`outsiders.py`), anyio (`anyio_patches.py`) | the same |
| the clocks (`clocks.py`), `random`, `uuid4` and `os.urandom` (`draws.py`) | the same |
| importlib's lock on a module (`imports.py`) | the same |
| the collector's callbacks, and on 3.11 `ast.parse` and `sys._current_frames` (`finalizers.py`) | the same |
| `sys.stdout`, `sys.stderr` | in `muting_repeats` |
| a thread's running loop, current task and async-generator hooks | from `enter_loop` to `leave_loop` |

Code outside a workflow, on any thread, behaves as usual under all of them.
"""

import asyncio
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from forerun.workflows.vm import anyio_patches, clocks, draws, finalizers, imports, ordering, outsiders
from forerun.workflows.vm.loop import Loop, running_loop, this_thread
from forerun.workflows.vm.output import MutedStream, RecordLabeller
from forerun.workflows.vm.patching import redirect

if TYPE_CHECKING:
    from forerun.workflows.vm.swaps import Swaps

ThreadState = tuple[Loop | None, Any, Any, Any]  # its VM's loop, running loop, task and generator hooks

_STREAMS = "stdout", "stderr"
_lock = threading.RLock()
_appliers = _muters = 0  # How many blocks are open, on all threads.
_for_good = False
_undo = ExitStack()
# Wrappers are cached because `print` on another thread uses `sys.stdout` without keeping it alive.
_muted = lru_cache(maxsize=8)(MutedStream)


def apply_for_good() -> None:
    """For the engine's own processes, where log messages also begin with their run and step."""
    global _for_good
    _for_good = True
    _apply()


def is_applied_for_good() -> bool:
    """Whether this is one of the engine's own processes, and not a user's program or test."""
    return _for_good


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
    state = this_thread.loop, outer, task, sys.get_asyncgen_hooks()
    this_thread.loop = loop
    asyncio._set_running_loop(loop)
    # The outer loop would finalise a dropped generator whenever it liked, outside the workflow.
    sys.set_asyncgen_hooks(loop.generators.append, None)
    return state


def leave_loop(state: ThreadState) -> None:
    """Gives the thread back to the loop and the task that had it."""
    this_thread.loop, outer, task, hooks = state
    asyncio._set_running_loop(outer)
    sys.set_asyncgen_hooks(*hooks)
    if task:
        asyncio._enter_task(outer, task)


def _apply() -> None:
    global _appliers
    with _lock:
        if not _appliers:
            redirect(_undo, asyncio.tasks.wait, _wait, ordering.wait)
            redirect(_undo, asyncio.tasks.as_completed, _as_completed, ordering.as_completed)
            outsiders.apply(_undo)
            imports.apply(_undo)
            finalizers.apply(_undo)
            anyio_patches.apply(_undo)
            draws.apply(_undo)
            _swaps().apply(_undo)
        _appliers += 1
        # The user may have installed another factory since the last time.
        if isinstance(factory := logging.getLogRecordFactory(), RecordLabeller):
            factory.prefix = _for_good
        else:
            logging.setLogRecordFactory(RecordLabeller(factory, _for_good))


@cache
def _swaps() -> "Swaps":
    from forerun.workflows.vm.swaps import Swaps  # It loads ctypes, which `import forerun` has no use for.

    return Swaps({**clocks.FUNCTIONS, **draws.FUNCTIONS}, clocks.CLASS_METHODS)


def _restore() -> None:
    global _appliers
    with _lock:
        _appliers -= 1
        if _appliers:
            return
        _undo.close()
        if isinstance(factory := logging.getLogRecordFactory(), RecordLabeller):
            logging.setLogRecordFactory(factory.wrapped)


# These stubs run with asyncio's globals, so they can use nothing but their parameters.


async def _wait(fs: Any, *, timeout: Any, return_when: Any, _forerun: Any) -> Any:
    return await _forerun(fs, timeout=timeout, return_when=return_when)


def _as_completed(fs: Any, *, timeout: Any, _forerun: Any) -> Any:
    return _forerun(fs, timeout)
