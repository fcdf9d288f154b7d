"""Finds out whose code keeps a run actor's loop from turning."""

import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Literal

from forerun.actors.hold_loop import HoldLoop
from forerun.storage.failures import printable
from forerun.workflows.hold import Hold
from forerun.workflows.loop import Loop
from forerun.workflows.runner import LoopRunner

_STALL_FACTOR = 4  # workflow code that is only slow gets this much longer before its run stalls
_IMPORT_FACTOR = 24  # large libraries take long to import
_OURS = str(Path(__file__).parent.parent)


@dataclass(frozen=True)
class Blockage:
    run_id: str
    verdict: Literal["keep", "isolate", "stall"]
    reason: str


class Watchdog:
    """Counts checks and not seconds, so that pausing the whole process blames nobody."""

    def __init__(self, driver: HoldLoop, stuck_after: float, interval: float) -> None:
        self._driver = driver
        self._limit = stuck_after
        self._interval = interval
        self._turned = True
        self._suspect: object = None
        self._blocked_for = 0.0

    def check(self) -> Blockage | None:
        if self._turned:
            self._turned, self._suspect = False, None
            self._driver.loop.call_soon_threadsafe(setattr, self, "_turned", True)
            return None
        top = sys._current_frames().get(self._driver.thread.ident or 0)
        frames = [frame for frame, _ in traceback.walk_stack(top)] if top else []
        by_code = {frame.f_code: frame for frame in frames}
        importing = any(frame.f_code.co_name == "_find_and_load" for frame in frames)
        patience = self._limit * (_IMPORT_FACTOR if importing else 1)
        if frame := by_code.get(LoopRunner._run.__code__):
            attempt = frame.f_locals["attempt"]
            step = attempt.call.step
            if not self._has_blocked(attempt, patience):
                return None
            overdue = step.timeout is not None and self._blocked_for > step.timeout
            reason = f"the async step {step.name} blocks its actor's loop at {_place(frames)}"
            return Blockage(attempt.hold.run_id, "isolate" if overdue else "keep", reason)
        if frame := by_code.get(Loop.run_until_idle.__code__):
            vm = frame.f_locals["self"].vm
            # Its thread goes on meanwhile, and may have closed it.
            run_id, suspect = vm.run_id, (vm, None if vm.closed else vm.calls.count)
        elif importing and (frame := by_code.get(Hold.advance.__code__)):
            run_id = suspect = frame.f_locals["self"].run_id
        else:
            self._suspect = None
            return None
        if not self._has_blocked(suspect, patience):
            return None
        reason = f"its workflow code runs on and on without waiting for anything, at {_place(frames)}"
        return Blockage(run_id, "stall" if self._blocked_for >= patience * _STALL_FACTOR else "keep", reason)

    def _has_blocked(self, suspect: object, patience: float) -> bool:
        self._blocked_for = self._interval + (self._blocked_for if suspect == self._suspect else 0.0)
        self._suspect = suspect
        return self._blocked_for >= patience


def _place(frames: list[FrameType]) -> str:
    """The innermost line that belongs to neither Python, a library nor Forerun."""
    libraries = (sys.prefix, sys.base_prefix, _OURS, "<frozen")
    frame = next((each for each in frames if not each.f_code.co_filename.startswith(libraries)), frames[0])
    return printable(f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}")
