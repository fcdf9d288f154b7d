"""Takes the garbage collector's work out of whichever workflow it interrupts.

The garbage may be anyone's, and a replay collects at other moments. An HTTP client's `__del__`, for one,
starts a task on the running loop, which would shift the positions of all that the workflow does next.
"""

import ast
import asyncio
import gc
import sys
from contextlib import ExitStack

from forerun.storage.codec import collector
from forerun.workflows.vm.loop import Loop, this_thread
from forerun.workflows.vm.patching import wrap

_interrupted: list[Loop] = []  # Only one collection runs at a time.


def apply(undo: ExitStack) -> None:
    # The exception that stops a spinning workflow may end one call, and the second then gives the loop back.
    for _ in range(2):
        gc.callbacks.append(_step_aside)
        undo.callback(gc.callbacks.remove, _step_aside)
    # Python 3.11 collects in the middle of built-in functions, and the callback lets other threads run then.
    # That makes the first of these raise `SystemError`, and the second freeze the process.
    if sys.version_info < (3, 12):
        wrap(undo, ast, "parse", collector.call_without)
        wrap(undo, sys, "_current_frames", collector.call_without)


def _step_aside(phase: str, _: object) -> None:
    if phase == "start":
        if (loop := this_thread.loop) and asyncio._get_running_loop() is loop:
            _interrupted.append(loop)
            _set_loop(None)
    elif _interrupted:
        _set_loop(_interrupted[0])
        _interrupted.clear()


def _set_loop(loop: Loop | None) -> None:
    this_thread.loop = loop
    asyncio._set_running_loop(loop)
