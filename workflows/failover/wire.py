"""What a caller and a candidate say to each other. Each message is one short string of bytes."""

from typing import Any

import msgspec
from msgspec import Struct

from forerun.errors import UnreadableValue
from forerun.storage.codec.exceptions import Failure, capture, rebuild
from forerun.storage.codec.values import decode
from forerun.workflows.failover.classify import attach
from forerun.workflows.failover.verdicts import Classification


class Invoke(Struct, array_like=True, tag=0):
    """Calls a method that returns one value."""

    id: str
    method: str
    args: bytes
    timeout: float | None
    caller: tuple[str, str] = ("", "")  # its run and step, for the label of what the candidate logs


class Open(Struct, array_like=True, tag=1):
    """Starts a stream and reads from its beginning."""

    id: str
    method: str
    args: bytes
    caller: tuple[str, str] = ("", "")


class Read(Struct, array_like=True, tag=2):
    """Asks for a stream's next frames."""

    id: str
    cursor: int  # how many frames the reader has had


class Keep(Struct, array_like=True, tag=3):
    """The stream's reader is alive, however slow."""

    id: str


class Cancel(Struct, array_like=True, tag=4):
    """Answered once the call or stream has ended."""

    id: str


class Fault(Struct, array_like=True):
    """An error with the classification that it got where it was raised."""

    failure: Failure
    classification: Classification

    @classmethod
    def of(cls, error: BaseException, classification: Classification) -> "Fault":
        return cls(capture(error), classification)

    def error(self) -> BaseException:
        try:
            error = rebuild(self.failure, importing=True)
        except UnreadableValue:  # Its library may be in the candidate's environment only.
            error = rebuild(self.failure)
        error.add_note(f"In the candidate:\n{self.failure.traceback.rstrip()}")
        return attach(error, self.classification)


class CandidateReply(Struct, array_like=True):
    """A candidate's answer to any request."""

    values: list[bytes] = []  # a call's result, or frames
    ended: bool = True
    fault: Fault | None = None  # If there is one, it came after the values.


Request = Invoke | Open | Read | Keep | Cancel
KEEP_EVERY = 10.0

pack = msgspec.msgpack.Encoder().encode
unpack_request = msgspec.msgpack.Decoder(Request).decode
unpack_reply = msgspec.msgpack.Decoder(CandidateReply).decode


def load(data: bytes) -> Any:
    """The two sides hold different code, so a class that this one lacks comes as a `Record`."""
    try:
        return decode(data, importing=True)
    except UnreadableValue:
        return decode(data)
