"""What travels between the log and its peers, which are holders and clients. None of it is stored as is."""

from typing import Literal

import msgspec
from msgspec import Struct

from forerun.storage.model.events import Backlog, Continued, Effect, Leeway, Message
from forerun.storage.model.requests import AnyRequest, Outcome
from forerun.storage.model.rows import Source


class Mail(Struct, array_like=True, tag=True):
    """A message between a log and one of its peers."""


class Chunk(Struct, array_like=True):
    """One value of a durable stream. This one is stored as is."""

    stream: str
    value: bytes
    step_id: str
    execution: str


# How an execution that has emitted chunks stands. One that is cut off by a crash stays "running".
ExecutionState = Literal["running", "completed", "abandoned"]


class Revised(Struct, array_like=True):
    """A run's new revisions, each as its series, number and packed recipe, and its sources from now on."""

    rows: list[tuple[int, int, bytes]]
    sources: list[Source]
    logged: list[int]  # the series that the append's events refer to


class Park(Struct, array_like=True, tag=True):
    """Ends a hold. Unless forced, it is refused if the log has events that the holder hasn't seen."""

    status: Literal["waiting", "suspended", "stalled", "running"]
    detail: str
    wake_at: float | None = None
    force: bool = False
    isolate: bool = False  # it harmed its neighbours, so its next hold gets an actor of its own
    elsewhere: bool = False  # Its holder has more than its share, so a cached VM must not bring it back.


class Leftovers(Struct, array_like=True):
    """What code that has ended leaves undone."""

    unread: list[Message | Backlog]  # those that start the next run
    unanswered: list[str]  # the calls that it has read and not replied to


# To the log.


class Hello(Mail):
    """Opens a holder's session, and lists the epoch of each run that it holds.

    The log takes back any other run that the store has recorded as this holder's.
    """

    pool: str
    capacity: int
    holds: dict[str, int]


class Append(Mail):
    """A hold's next writes. One with no writes just asks for the log's entries from `known` on."""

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
    executions: dict[str, ExecutionState] = {}
    latest: dict[str, bytes | None] = {}  # by name. None removes one
    left: Leftovers | None = None
    revised: Revised | None = None


class Ask(Mail):
    """A client's request. Its `Reply` will carry the same `ticket`."""

    ticket: int
    request: AnyRequest


class Forget(Mail):
    """The client no longer waits for the reply to this ticket."""

    ticket: int


class Drain(Mail):
    """Give this holder no more runs."""

    holder: str


class Evict(Mail):
    """Takes a holder's runs away, except those in `spared`, and adds `strikes` of suspicion to each.

    The `culprit` gets the `remedy` instead. With `explain` it stays where it is, and shows `reason` to
    users. With `isolate` it gets an actor to itself. With `stall` it stops until it is repaired, and if no
    culprit is named, all of the holder's runs do. With strikes and no culprit, `reason` is why it died.
    """

    holder: str
    strikes: int = 0
    culprit: str = ""
    remedy: Literal["explain", "isolate", "stall"] = "explain"
    reason: str = ""
    spared: frozenset[str] = frozenset()  # runs that stay with the holder


class Capacity(Mail):
    """Changes how many runs the sender may hold. A blocked holder asks for none."""

    runs: int
    number: int  # Calls can overtake each other, and the change with the highest number holds.


# From the log.


class Claim(Mail):
    """Gives a holder a run, with the first page of its log. The hold lasts as long as `epoch` is current."""

    run_id: str
    epoch: int
    workflow: str
    seen: int  # Earlier holders have run the code over this many entries, so those are a replay.
    base: int  # where the current log begins
    start: int  # where `entries` begins: later than `base` if this holder parked the run last
    entries: list[bytes | None]
    length: int
    alone: bool  # The run is isolated on an actor of its own.
    crashed: bool  # Its last hold was isolated too, and that actor was lost.
    leeway: Leeway | None = None
    revisions: int = 0  # This and the next are as in the run's row.
    sources: list[Source] = []
    checkpoints: dict[str, bytes] = {}  # of its steps, by name
    loss: str = ""  # why its last holder died, if that is known


class Confirm(Mail):
    """An append is committed. `released` says whether the hold has ended with it."""

    run_id: str
    epoch: int
    number: int
    entries: list[bytes | None]  # the log from `known` on, with None for the append's own entry
    length: int
    released: bool


class Fenced(Mail):
    """The hold with this epoch is over, and its further appends will be refused."""

    run_id: str
    epoch: int


class LogGrew(Mail):
    """Someone other than the holder has written to a held run, so the holder should read on."""

    run_id: str
    length: int


class Reply(Mail):
    """The outcome of the `Ask` that had this ticket."""

    ticket: int
    outcome: Outcome


# Between a home log and a node's log. These are hints: each tells only what the store has already.

CARRIED_BYTES = 80 << 10  # of values in a hint. Ray takes a call of over 100 kB through its object store.


class Vacancy(Struct, array_like=True, frozen=True):
    """A holder that can take more runs."""

    holder: str
    pool: str
    load: int  # how many runs it has
    room: int


class Vacancies(Mail):
    """All of a node's holders that have room. It opens the node's session, and is sent again at a change."""

    number: int  # Calls can overtake each other, and the report with the highest number holds.
    last_offer: int  # the number of the last offer that it takes into account
    holders: list[Vacancy]
    term: int  # It rises with each session, and whenever the node may have taken back a grant on its way.
    relay_key: bytes = b""  # under which hints can be relayed to it: see log/relay.py


class Sighting(Struct, array_like=True):
    """A run as one commit left it. It saves the next from reading that: see db/guesses.py."""

    length: int  # of its log, which tells the later of two sightings
    state: bytes  # of its row, as stored
    entries: dict[int, bytes]  # its latest entries that no holder wrote, by their place in the log
    others: dict[tuple[str, str], bytes]  # the states of a few of its other rows, by table and id


class Grant(Struct, array_like=True):
    """A claim that a home has committed for one of a node's holders."""

    holder: str
    claim: Claim


class Offer(Mail):
    """The run's row now says that the receiving node should find it a holder, or it has the `grant`."""

    run_id: str
    number: int  # counts the session's offers from 1
    term: int  # of the last report that the home had
    sighting: Sighting | None = None
    grant: Grant | None = None
    relay_key: bytes = b""  # The home's. It invites the node to have one `Look` relayed.


class Look(Mail):
    """The run's row has changed in a way that concerns the receiver."""

    run_id: str
    sighting: Sighting | None = None
    replies: dict[str, Outcome] = {}  # to calls, by their keys' ids, as of the sighting's commit
    freed: str = ""  # the holder that the run has just left


class LookAgain(Mail):
    """A node's session has begun, so whatever it was sent before may have been lost."""


Hint = Vacancies | Offer | Look | LookAgain
ToLog = Hello | Append | Ask | Forget | Drain | Evict | Capacity | Hint
FromLog = Claim | Confirm | Fenced | LogGrew | Reply | Offer | Look | LookAgain

unpack_chunks = msgspec.msgpack.Decoder(list[Chunk]).decode
