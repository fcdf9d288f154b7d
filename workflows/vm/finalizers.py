"""Takes the garbage collector's work out of whichever workflow it interrupts.

The garbage may be anyone's, and a replay collects at other moments. An HTTP client's `__del__`, for one,
starts a task on the running loop, which would shift the positions of all that the workflow does next.
"""

import asyncio
import gc
from contextlib import ExitStack

from forerun.workflows.vm.loop import Loop, this_thread

_interrupted: list[Loop] = []  # Only one collection runs at a time.


def apply(undo: ExitStack) -> None:
    # The exception that stops a spinning workflow may end one call, and the second then gives the loop back.
    for _ in range(2):
        gc.callbacks.append(_step_aside)
        undo.callback(gc.callbacks.remove, _step_aside)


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
