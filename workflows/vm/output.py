"""What user code logs and prints: labelled with its run and step, and dropped when it is a repeat."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from forerun.workflows.define.steps import running_step
from forerun.workflows.vm.core import current_vm, is_replaying

_BELOW_EVERY_HANDLER = logging.NOTSET - 1


class RecordLabeller:
    """A log-record factory that adds `forerun_run` and `forerun_step`, and drops repeated records."""

    def __init__(self, wrapped: Callable[..., logging.LogRecord], prefix: bool) -> None:
        self.wrapped = wrapped
        self.prefix = prefix  # Whether messages begin with the run and step too.

    def __call__(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = self.wrapped(*args, **kwargs)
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
        if run and self.prefix and isinstance(record.msg, str) and record.name != "forerun":
            label = f"[run {run!r} step {step}] " if step else f"[run {run!r}] "
            record.msg = (label.replace("%", "%%") if record.args else label) + record.msg
        return record


class MutedStream:
    """Wraps a text stream, and drops what repeated workflow code writes to it."""

    def __init__(self, stream: Any) -> None:
        self.unmuted = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unmuted, name)

    def write(self, text: str) -> Any:
        return len(text) if is_replaying() else self.unmuted.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)
