"""What user code logs and prints: labelled with its run and step, and dropped when it is a repeat."""

import logging
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

from forerun.workflows.define.steps import running_step
from forerun.workflows.vm.core import current_vm, is_replaying

_BELOW_EVERY_HANDLER = logging.NOTSET - 1


class Origin(NamedTuple):
    """Whose code a line of a log is from. Any part may be empty."""

    run: str = ""
    step: str = ""
    candidate: str = ""

    @property
    def label(self) -> str:
        parts = {"run": self.run and repr(self.run), "step": self.step, "candidate": self.candidate}
        words = " ".join(f"{name} {value}" for name, value in parts.items() if value)
        return f"[{words}] " if words else ""


# It is set while a candidate serves a call, since the step that made the call is elsewhere.
served_origin: ContextVar[Origin] = ContextVar("forerun.origin", default=Origin())  # noqa: B039


def current_origin() -> Origin:
    if vm := current_vm():
        return Origin(vm.run_id)
    if running := running_step.get():
        info = running.info()
        return Origin(info.run_id, info.step_id)
    return served_origin.get()


class _LabelledObject:
    """A message that isn't text, such as an exception. It becomes text only if a handler wants it."""

    def __init__(self, label: str, message: object) -> None:
        self._label, self._message = label, message

    def __str__(self) -> str:
        return self._label + str(self._message)


class _LabelledDict(dict[Any, Any]):
    """Libraries for structured logs pass their fields as the message, and need to get a dict back."""

    label = ""

    def __str__(self) -> str:
        return self.label + repr(self)


def _labelled(label: str, message: object) -> object:
    if isinstance(message, str):
        return label + message
    if isinstance(message, dict):
        fields = _LabelledDict(message)
        fields.label = label
        return fields
    return _LabelledObject(label, message)


class RecordLabeller:
    """A log-record factory that adds `forerun_run` and `forerun_step`, and drops repeated records."""

    def __init__(self, wrapped: Callable[..., logging.LogRecord], prefix: bool) -> None:
        self.wrapped = wrapped
        self.prefix = prefix  # Whether messages begin with the run and step too.

    def __call__(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = self.wrapped(*args, **kwargs)
        if hasattr(record, "forerun_run"):  # the user's factory wraps an earlier one of ours
            return record
        if is_replaying():  # a filter would have to be added to every logger or handler
            record.levelno = _BELOW_EVERY_HANDLER
        origin = current_origin()
        vars(record).update(forerun_run=origin.run, forerun_step=origin.step)
        if self.prefix and record.name != "forerun" and (label := origin.label):
            record.msg = _labelled(label.replace("%", "%%") if record.args else label, record.msg)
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
