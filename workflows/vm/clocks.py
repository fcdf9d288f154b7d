"""What the standard library's clocks do in workflow code: each gives the time that `fr.now()` gives."""

import time
from collections.abc import Callable
from datetime import UTC, date, datetime, tzinfo
from functools import partial
from typing import Any

from forerun.workflows.vm.call_paths import workflow_caller
from forerun.workflows.vm.core import current_vm
from forerun.workflows.vm.loop import this_thread


def _workflow_time() -> float | None:
    # A log of an earlier format may have gone on past a deadline that the workflow's clock would enforce.
    if (vm := current_vm()) and vm.log_format >= 3 and workflow_caller(skip=2):
        return vm.read_clock()
    return None


def _counter(convert: Callable[[float], float], real: Callable[[], float]) -> Callable[[], float]:
    def read() -> float:
        # Every event loop calls this all the time, so the usual case comes first and makes no other call.
        if this_thread.loop is None or (now := _workflow_time()) is None:
            return real()
        return convert(now)

    return read


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e6) * 1000


def _with_default_time(index: int, convert: Callable[[float], object], real: Any) -> Callable[..., Any]:
    """For a function that takes the time as its last argument, at `index`, and reads the clock without it."""

    def call(*args: Any) -> Any:
        if len(args) >= index and args[index:] in ((), (None,)) and (now := _workflow_time()) is not None:
            return real(*args[:index], convert(now))
        return real(*args)

    return call


def _now(real: Any) -> Callable[..., Any]:
    def now(tz: tzinfo | None = None) -> Any:
        return real(tz) if (at := _workflow_time()) is None else real.__self__.fromtimestamp(at, tz)

    return now


def _utcnow(real: Any) -> Callable[[], Any]:
    def utcnow() -> Any:
        at = _workflow_time()
        return real() if at is None else real.__self__.fromtimestamp(at, UTC).replace(tzinfo=None)

    return utcnow


def _today(real: Any) -> Callable[[], Any]:
    return lambda: real() if (at := _workflow_time()) is None else real.__self__.fromtimestamp(at)


_COUNTERS = "time", "monotonic", "perf_counter"
FUNCTIONS: dict[tuple[Any, str], Callable[[Any], Any]] = {
    **{(time, name): partial(_counter, float) for name in _COUNTERS},
    **{(time, f"{name}_ns"): partial(_counter, _nanoseconds) for name in _COUNTERS},
    **{(time, name): partial(_with_default_time, 0, float) for name in ("gmtime", "localtime", "ctime")},
    (time, "asctime"): partial(_with_default_time, 0, time.localtime),
    (time, "strftime"): partial(_with_default_time, 1, time.localtime),
}
CLASS_METHODS: dict[tuple[type, str], Callable[[Any], Any]] = {
    (datetime, "now"): _now,
    (datetime, "utcnow"): _utcnow,
    (date, "today"): _today,
}
