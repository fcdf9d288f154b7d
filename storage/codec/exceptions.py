"""An exception in the form that logs and outcomes store."""

import traceback

import msgspec

from forerun.storage.codec.exception_state import clip, dump, load, printable, safe_text
from forerun.storage.codec.values import CODEC

__all__ = ["Failure", "capture", "printable", "rebuild"]

_MAX_TRACEBACK = 32 * 1024


class Failure(msgspec.Struct, array_like=True, frozen=True):
    """An exception as the log keeps it. With empty `data`, it comes back as a StepError."""

    kind: str
    message: str
    traceback: str
    data: bytes


def capture(error: BaseException) -> Failure:
    """Records the exception. Never raises."""
    kind, message, data = dump(CODEC, error)
    trace = safe_text(lambda value: "".join(traceback.format_exception(value)), error)
    return Failure(kind, message, clip(trace, _MAX_TRACEBACK), data)


def rebuild(failure: Failure, importing: bool = False) -> BaseException:
    """A new exception like the captured one. With `importing`, a missing class raises UnreadableValue."""
    return load(CODEC, [failure.kind, failure.message, failure.data], importing)
