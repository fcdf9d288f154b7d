"""Tells whether a clock or a random number is asked for by workflow code, and from where in that code.

More than the workflow runs on its thread while its VM does: a first import, a log handler, the engine's read
of a large value. A replay may do those or not, so they get the real thing, and leave no trace in the run.
"""

import dis
import inspect
import sys
from collections import Counter
from enum import Enum, auto
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from forerun.workflows.code.set_sites import STABLE
from forerun.workflows.vm.core import Core

# The modules that wait with a timeout are among these, since a clock that stands still would hang them.
_NOT_REPLAYED = (
    *("importlib.", "logging.", "opentelemetry.sdk.", "agents.tracing.processors.", "tempfile."),
    *("concurrent.", "multiprocessing.", "queue.", "selectors.", "subprocess.", "threading."),
    *("forerun.actors.", "forerun.storage.db.", "forerun.workflows.holder."),
)
_ENTRANCES = {("forerun.workflows.vm.loop", "Loop.run_until_idle"), ("forerun.workflows.vm.vm", "VM.feed")}
# A replay may validate a message earlier than the live run did, so its draws are counted apart.
_VERDICT = "_give_verdict"
_CALLS = "CALL", "CALL_KW", "CALL_FUNCTION_EX"
_LOGGED = "logged "
_LOGGING = frozenset({"debug", "info", "warning", "error", "exception", "critical", "log", "print"})
_CACHED = 4096
_known_calls: dict[tuple[int, int], tuple[tuple[str, int], CodeType]] = {}  # The code keeps its id taken.


class _Role(Enum):
    ENTRANCE = auto()  # The VM calls the workflow's code from here.
    NOT_REPLAYED = auto()
    PLUMBING = auto()  # It is Python's or Forerun's, so its name may change while a run is under way.
    CODE = auto()


@lru_cache(maxsize=_CACHED)
def _role(module: str, function: str) -> _Role:
    if (module, function) in _ENTRANCES:
        return _Role.ENTRANCE
    if f"{module}.".startswith(_NOT_REPLAYED):
        return _Role.NOT_REPLAYED
    package = module.partition(".")[0]
    is_ours = package == "forerun" and not function.endswith(_VERDICT)
    return _Role.PLUMBING if is_ours or package in sys.stdlib_module_names else _Role.CODE


def workflow_frames(skip: int) -> list[FrameType] | None:
    """The calls by which workflow code came here, innermost first, or None if it is other code that did.

    `skip` is how many of the callers are known to be Forerun's own.
    """
    frames, code, plumbing = [], _Role.CODE, _Role.PLUMBING  # An enum's members are slow to look up.
    frame: FrameType | None = sys._getframe(skip + 1)
    while frame is not None:
        role = _role(frame.f_globals.get("__name__") or "", frame.f_code.co_qualname)
        if role is code:
            frames.append(frame)
        elif role is not plumbing:
            return frames if role is _Role.ENTRANCE else None
        frame = frame.f_back
    return None


def workflow_caller(skip: int) -> FrameType | None:
    """The first of `workflow_frames`, for less. It is the VM's own frame if the code has none there.

    Only the VM's loop can be running a coroutine here, so the frames beyond one need no look.
    """
    caller, code, plumbing = None, _Role.CODE, _Role.PLUMBING
    frame: FrameType | None = sys._getframe(skip + 1)
    while frame is not None:
        function = frame.f_code
        role = _role(frame.f_globals.get("__name__") or "", function.co_qualname)
        if role is code:
            caller = caller or frame
            if function.co_flags & inspect.CO_COROUTINE:
                return caller
        elif role is not plumbing:
            return caller or frame if role is _Role.ENTRANCE else None
        frame = frame.f_back
    return None


def call_path(vm: Core, frames: list[FrameType]) -> str:
    """Names a chain of calls without files or lines, so that most edits to the code leave the name as it is.

    Of the workflow's own function only the callee counts, since upgrades rename and rearrange that function.
    """
    own = getattr(inspect.unwrap(vm.fn), "__code__", None)
    parts = []
    for frame in frames:
        code = frame.f_code
        callee, number = _call_of(frame)
        parts.append(callee if code is own else f"{code.co_name}:{callee}:{number}")
    return "/".join(parts)


def is_in_log_line(frames: list[FrameType]) -> bool:
    """Whether one of these calls is among the arguments of a log line."""
    return any(callee_of(frame).startswith(_LOGGED) for frame in frames)


def callee_of(frame: FrameType) -> str:
    """The name that this frame is calling, as its source spells it."""
    return _call_of(frame)[0]


def _call_of(frame: FrameType) -> tuple[str, int]:
    """Looks the code up by its id, since hashing it would go through all its instructions and constants."""
    key = id(frame.f_code), frame.f_lasti
    if (known := _known_calls.get(key)) is None:
        if len(_known_calls) >= _CACHED:
            _known_calls.clear()
        known = _known_calls[key] = _call_at(frame.f_code, frame.f_lasti), frame.f_code
    return known[0]


def _call_at(code: CodeType, offset: int) -> tuple[str, int]:
    """The name that is called or awaited at this offset, and how many calls of that name stand before it.

    A call in a log line's arguments gets a name of its own, since a log level may decide whether it is made.
    """
    callees, awaited = _calls_in(code)
    log_lines = [span for span, callee in callees.items() if callee in _LOGGING]
    names = {
        span: _LOGGED + callee if any(_is_within(span, line) for line in log_lines) else callee
        for span, callee in callees.items()
    }
    here = list(code.co_positions())[offset // 2]
    if (here := awaited.get(here, here)) not in names:
        return "", 0
    return names[here], [span for span, name in names.items() if name == names[here]].index(here)


def _calls_in(code: CodeType) -> tuple[dict[Any, str], dict[Any, Any]]:
    """Each call's callee, and the call that each `await` follows. Both go by spans in the source.

    The calls that `set_sites.py` adds are left out, since only an engine's copy of the code has them.
    """
    loaded: dict[Any, Any] = {}  # the last name that was loaded by an expression which begins at each place
    callees: dict[Any, str] = {}
    awaited, latest = {}, None
    instructions = list(dis.get_instructions(code))
    written = Counter(each.positions for each in instructions if each.opname in _CALLS)
    written.subtract(each.positions for each in instructions if _loaded_name(each) == STABLE)
    for each in instructions:
        span = each.positions or dis.Positions()
        start = span.lineno, span.col_offset
        if (name := _loaded_name(each)) not in (None, STABLE):
            loaded[start] = name
        elif each.opname in _CALLS and written[each.positions] > 0:
            callees.setdefault(latest := span, loaded.get(start, ""))
        elif each.opname == "GET_AWAITABLE":
            awaited[span] = latest
    return callees, awaited


def _loaded_name(instruction: dis.Instruction) -> str | None:
    is_name = instruction.opname.startswith("LOAD_") and isinstance(instruction.argval, str)
    return instruction.argval if is_name else None


def _is_within(inner: Any, outer: Any) -> bool:
    if None in (*inner, *outer):
        return False
    begins_after = (inner.lineno, inner.col_offset) >= (outer.lineno, outer.col_offset)
    return begins_after and (inner.end_lineno, inner.end_col_offset) <= (
        outer.end_lineno,
        outer.end_col_offset,
    )
