"""What user code logs and prints: labelled with its run and step, and dropped when it is a repeat."""

import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from forerun.workflows.define.steps import running_step
from forerun.workflows.vm.loop import current_vm

_BELOW_EVERY_HANDLER = logging.NOTSET - 1
_STREAMS = "stdout", "stderr"
_lock = threading.Lock()
_muters = 0
_prefixing = False


def is_repeat() -> bool:
    """Whether this thread is in workflow code that is being replayed or unwound."""
    return (vm := current_vm()) is not None and vm.replaying


def label_records(prefix: bool = False) -> None:
    """Gives each record `forerun_run` and `forerun_step`. With `prefix`, messages begin with them too."""
    global _prefixing
    _prefixing = _prefixing or prefix
    if not isinstance(factory := logging.getLogRecordFactory(), _Labeller):
        logging.setLogRecordFactory(_Labeller(factory))


@contextmanager
def muting_repeats() -> Iterator[None]:
    """Wrap whatever replays or unwinds a VM. Other threads, and live code, are heard as usual."""
    global _muters
    label_records()
    with _lock:
        _muters += 1
        for name in _STREAMS:
            if (stream := getattr(sys, name)) is not None and not isinstance(stream, _Muted):
                setattr(sys, name, _muted(stream))
    try:
        yield
    finally:
        with _lock:
            _muters -= 1
            for name in () if _muters else _STREAMS:
                if isinstance(stream := getattr(sys, name), _Muted):
                    setattr(sys, name, stream.unmuted)


class _Labeller:
    def __init__(self, make: Callable[..., logging.LogRecord]) -> None:
        self._make = make

    def __call__(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = self._make(*args, **kwargs)
        if hasattr(record, "forerun_run"):  # the user's factory wraps an earlier one of ours
            return record
        run = step = ""
        if vm := current_vm():
            run = vm.run_id
            if vm.replaying:  # a filter would have to be added to every logger or handler
                record.levelno = _BELOW_EVERY_HANDLER
        elif running := running_step.get():
            info = running.info()
            run, step = info.run_id, info.step_id
        vars(record).update(forerun_run=run, forerun_step=step)
        if run and _prefixing and isinstance(record.msg, str) and record.name != "forerun":
            label = f"[run {run!r} step {step}] " if step else f"[run {run!r}] "
            record.msg = (label.replace("%", "%%") if record.args else label) + record.msg
        return record


class _Muted:
    def __init__(self, stream: Any) -> None:
        self.unmuted = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unmuted, name)

    def write(self, text: str) -> Any:
        return len(text) if is_repeat() else self.unmuted.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)


# Cached because `print` on another thread uses `sys.stdout` without keeping it alive.
_muted = lru_cache(maxsize=8)(_Muted)
