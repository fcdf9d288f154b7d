"""Gives a module's top level the asyncio of an ordinary program, whichever loop imports it.

There, no loop is running, so `asyncio.run` works, and `asyncio.get_event_loop` gives an idle one.
"""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from forerun.workflows.vm.loop import this_thread


@contextmanager
def outside_any_loop() -> Iterator[None]:
    """The running loop and its task step aside for this block."""
    with ExitStack() as undo:
        if loop := asyncio._get_running_loop():
            # From Python 3.14, a thread has one current task for all its loops.
            if task := asyncio.current_task(loop):
                asyncio._leave_task(loop, task)
                undo.callback(asyncio._enter_task, loop, task)
            asyncio._set_running_loop(None)
            undo.callback(asyncio._set_running_loop, loop)
            undo.callback(setattr, this_thread, "loop", this_thread.loop)
            this_thread.loop = None
            # asyncio makes a loop on demand only for the main thread.
            if threading.current_thread() is not threading.main_thread():
                undo.callback(asyncio.set_event_loop, _loop_of_this_thread())
                asyncio.set_event_loop(_idle_loop())
        yield


def _loop_of_this_thread() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_event_loop()
    except RuntimeError:
        return None


def _idle_loop() -> asyncio.AbstractEventLoop:
    """It stays open, since a module may keep it."""
    if _shared_loop().is_closed():
        _shared_loop.cache_clear()
    return _shared_loop()


_shared_loop = cache(asyncio.new_event_loop)
