"""Notices when a run actor's loops stop turning, and keeps the blocking run from harming the others.

| blocked for | what happens |
|---|---|
| one check | The actor takes no new runs, and lets go of those with no body in flight. |
| `stuck_after` | The run is named, and a shared actor is retired: it ends once its last run has left. |
| 4 times that | Workflow code is interrupted, and its run stalls. |
| `hung_after` | The actor counts as hung for good. |
"""

import asyncio
import ctypes
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Literal

from forerun.actors.cluster.settings import Settings
from forerun.actors.run.hold_loop import HoldLoop
from forerun.storage.codec.exceptions import printable
from forerun.workflows.holder.hold import Interrupted
from forerun.workflows.holder.runner import Execution
from forerun.workflows.vm.loop import Loop

_STALL_FACTOR = 4  # Workflow code that is only slow gets this much longer before its run stalls.
_IMPORT_FACTOR = 24  # Large libraries take long to import.
_ABANDONED_FACTOR = 12  # for a body that still blocks after its timeout, or after its run was killed
_OURS = str(Path(__file__).parents[2])


@dataclass(frozen=True)
class Blockage:
    """A blocked loop, as reported to the supervisor."""

    run_id: str  # empty if no run is to blame
    # `stall` and `isolate` need the actor's end, which the supervisor decides on.
    remedy: Literal["explain", "isolate", "stall"]
    reason: str
    spared: frozenset[str]  # the runs that can't move yet


class _LoopProbe:
    """Counts checks and not seconds, so that pausing the whole process blames nobody."""

    def __init__(self, loop: asyncio.AbstractEventLoop, interval: float) -> None:
        self._loop = loop
        self._interval = interval
        self._suspect: object = None
        self.turned = True
        self.blocked_for = self.suspect_for = 0.0

    def is_blocked(self) -> bool:
        if self.turned:
            self.turned, self._suspect, self.blocked_for = False, None, 0.0
            self._loop.call_soon_threadsafe(setattr, self, "turned", True)
        else:
            self.blocked_for += self._interval
        return self.blocked_for > 0

    def suspect(self, suspect: object) -> None:
        self.suspect_for = self._interval + (self.suspect_for if suspect == self._suspect else 0.0)
        self._suspect = suspect


class Watchdog:
    """The run actor calls `check` before each heartbeat, on Ray's own loop."""

    def __init__(self, driver: HoldLoop, settings: Settings, interval: float) -> None:
        self._driver = driver
        self._settings = settings
        self._bodies = _LoopProbe(driver.runner.body_loop, interval)
        self._holds = _LoopProbe(driver.loop, interval)

    def check(self) -> Blockage | None:
        # Workflow code that has the bodies' thread blocks them too, but no step is to blame for that.
        lent = self._driver.loop.thread is self._driver.runner.body_loop.thread
        in_step = self._check_bodies() if self._bodies.is_blocked() and not lent else None
        in_workflow = self._check_workflows() if self._holds.is_blocked() else None
        return in_workflow or in_step

    def _check_bodies(self) -> Blockage | None:
        driver, probe, settings = self._driver, self._bodies, self._settings
        driver.pause_until_bodies_move()
        running = driver.runner.body_loop.running
        execution = running[0] if running and isinstance(running[0], Execution) else None
        abandoned = execution is not None and not execution.attempt.live
        probe.suspect((running, abandoned))
        if probe.blocked_for < settings.stuck_after:
            return None
        patience = _ABANDONED_FACTOR * settings.stuck_after if abandoned else settings.hung_after
        remedy: Literal["explain", "isolate"] = "isolate" if probe.suspect_for >= patience else "explain"
        place = _place(_stack(driver.runner.body_loop.thread))
        if execution is None:
            return Blockage("", remedy, f"a step blocks its actor's loop at {place}", driver.retire())
        reason = f"the async step {execution.attempt.call.step.name} blocks its actor's loop at {place}"
        return Blockage(execution.attempt.hold.run_id, remedy, reason, driver.retire())

    def _check_workflows(self) -> Blockage | None:
        driver, probe, settings = self._driver, self._holds, self._settings
        holder, running = next(
            ((each, now) for each in driver.holders if (now := each.running)), (None, None)
        )
        thread = driver.loop.thread
        stack = _stack(thread)
        importing = any(frame.f_code.co_name == "_find_and_load" for frame in stack)
        in_code = importing or any(frame.f_code is Loop.run_until_idle.__code__ for frame in stack)
        if holder is None or running is None or thread is None or not in_code:
            # The loop may be waiting for the store, which is no run's fault.
            probe.suspect(object())
            return None
        run_id, vm = running
        probe.suspect((vm, vm.calls.count))  # A long replay makes calls, and so is no suspect.
        patience = settings.stuck_after * (_IMPORT_FACTOR if importing else 1)
        if probe.suspect_for < patience:
            return None
        reason = f"its workflow code runs on and on without waiting for anything, at {_place(stack)}"
        spared = driver.retire()
        if probe.suspect_for < patience * _STALL_FACTOR:
            return Blockage(run_id, "explain", reason, spared)
        if spared <= {run_id} or probe.suspect_for >= settings.hung_after:
            return Blockage(run_id, "stall", reason, spared)
        # Ending the process would crash the other runs' steps, so the code is stopped from within.
        with holder.lock:
            if holder.running is running:
                if (hold := holder.holds.get(run_id)) and hold.vm is vm:
                    hold.interruption = reason
                ident = ctypes.c_ulong(thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Interrupted))
        return Blockage(run_id, "explain", reason, spared)


def _stack(thread: threading.Thread | None) -> list[FrameType]:
    top = sys._current_frames().get(thread.ident or 0) if thread else None
    return [frame for frame, _ in traceback.walk_stack(top)] if top else []


def _place(stack: list[FrameType]) -> str:
    """The innermost line that belongs to neither Python, a library nor Forerun."""
    libraries = (sys.prefix, sys.base_prefix, _OURS, "<frozen")
    frame = next((each for each in stack if not each.f_code.co_filename.startswith(libraries)), stack[0])
    return printable(f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}")
