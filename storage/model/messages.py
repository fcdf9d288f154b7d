"""What travels between the log and its peers, which are holders and clients. None of it is stored as is."""

from typing import Literal

import msgspec
from msgspec import Struct

from forerun.storage.model.events import Continued, Effect, Leeway
from forerun.storage.model.requests import AnyRequest, Outcome


class Mail(Struct, array_like=True, tag=True):
    pass


class Chunk(Struct, array_like=True):
    """One value of a durable stream. This one is stored as is."""

    stream: str
    value: bytes
    step_id: str
    execution: str


class Park(Struct, array_like=True, tag=True):
    """Gives a run up. Unless forced, it is refused if the log has events that the holder hasn't seen."""

    status: Literal["waiting", "suspended", "stalled", "running"]
    detail: str
    wake_at: float | None = None
    force: bool = False
    isolate: bool = False  # it harmed its neighbours, so its next hold gets an actor of its own


# To the log.


class Hello(Mail):
    """Opens a holder's session. Runs that the store has down as its own, and it doesn't, are released."""

    pool: str
    capacity: int
    holds: dict[str, int]


class Append(Mail):
    """A hold's next writes. With none, it just reads the log on from `known`."""

    run_id: str
    epoch: int
    number: int  # counts this hold's appends from 1, so that a resent one is stored once
    known: int  # how many of the log's entries the holder has
    events: bytes = b""
    effects: list[Effect] = []
    blobs: list[str] = []
    chunks: list[Chunk] = []
    progress: bool = False  # a step reached its outcome
    leave: Park | Continued | None = None


class Ask(Mail):
    ticket: int
    request: AnyRequest


class Forget(Mail):
    """The asker no longer waits."""

    ticket: int


class Drain(Mail):
    """Give this holder no more runs."""

    holder: str


class Evict(Mail):
    """Take a holder's runs away, and add `strikes` to each."""

    holder: str
    strikes: int = 0
    culprit: str = ""  # the run that `remedy` is for. Without one, a stall is for them all
    remedy: Literal["explain", "isolate", "stall"] = "explain"
    reason: str = ""
    spared: frozenset[str] = frozenset()  # runs that stay with the holder


class Capacity(Mail):
    """Changes how many runs the sender may hold. A blocked holder asks for none."""

    runs: int
    number: int  # Calls can overtake each other, and the change with the highest number holds.


# From the log.


class Claim(Mail):
    run_id: str
    epoch: int
    workflow: str
    seen: int
    base: int  # where the current log begins
    start: int  # where `entries` begins: later than `base` if this holder parked the run last
    entries: list[bytes | None]
    length: int
    alone: bool
    crashed: bool  # the last hold was alone too, and was lost
    leeway: Leeway | None = None


class Confirm(Mail):
    run_id: str
    epoch: int
    number: int
    entries: list[bytes | None]  # the log from `known` on, with None for the append's own entry
    length: int
    released: bool


class Fenced(Mail):
    run_id: str
    epoch: int


class LogGrew(Mail):
    """Someone else wrote to a held run."""

    run_id: str
    length: int


class Reply(Mail):
    ticket: int
    outcome: Outcome


ToLog = Hello | Append | Ask | Forget | Drain | Evict | Capacity
FromLog = Claim | Confirm | Fenced | LogGrew | Reply

unpack_chunks = msgspec.msgpack.Decoder(list[Chunk]).decode
