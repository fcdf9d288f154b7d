"""The rows that a transaction changes.

Each is stored whole, in its table's `state` column. `COLUMNS` names what is copied out for queries.
"""

import zlib
from typing import ClassVar, Literal, NamedTuple

from msgspec import Struct, field

from forerun.storage.codec.revisions import Revision
from forerun.storage.model.events import HookOpened, Leeway, Suspended
from forerun.storage.model.requests import Options, Outcome, QueueLimits

Status = Literal["queued", "running", "waiting", "suspended", "stalled", "completed", "failed", "cancelled"]
PARKED = ("waiting", "suspended", "stalled")
SLOTS = 1024
CHECKPOINT = "checkpoint "  # A step's idempotency key follows this in the name of its `LatestRow`.
STATE = "state"  # the name of the `LatestRow` that `set_state` writes
# How three of the states in run_states.py are stored. Other modules ask that one, and don't use these.
ISOLATED_STRIKES = 2  # the `strikes` from which a run gets an actor to itself
BACKLOG_PREFIX = "?"  # with a pool's name after it, the `holder` of a run that waits for room in that pool
BEING_DELETED = 0.0  # the `ended_at` of a run whose deletion takes several commits, and has begun


def full_name(reference: str) -> str:
    """A workflow's `module:qualname` as users write it, with dots alone."""
    return reference.replace(":", ".")


def slot_of(run_id: str) -> int:
    """The run's hash slot. Each shard has a range of slots, so the count of shards can change between
    engines.
    """
    return zlib.crc32(run_id.encode()) % SLOTS


class Shard(Struct, frozen=True):
    """The share of the runs that one log actor looks after."""

    index: int = 0
    count: int = 1

    @property
    def slots(self) -> tuple[int, int]:
        return -(-self.index * SLOTS // self.count), -(-(self.index + 1) * SLOTS // self.count)

    def owning(self, slot: int) -> int:
        return slot * self.count // SLOTS


class Pool(NamedTuple):
    """The parts of a pool's name. A pool is the set of actors that may hold a certain kind of run."""

    version: str
    kind: str = "shared"  # or "alone", for runs that may be crashing actors, or "run", for a dedicated one
    key: str = ""  # the shard, or the run's id
    environment: str = ""

    @classmethod
    def named(cls, name: str) -> "Pool":
        code, _, rest = name.partition("/")
        version, _, environment = code.partition("@")
        kind, _, key = rest.partition("/")
        return cls(version, kind or "shared", key, environment)


class Row(Struct, omit_defaults=True):
    """A row of `TABLE`."""

    TABLE: ClassVar[str]
    COLUMNS: ClassVar[tuple[str, ...]]
    # For a column that is a property, the field that it depends on, which is quicker to watch for a change.
    SOURCES: ClassVar[dict[str, str]] = {}

    id: str


class Watcher(Struct, array_like=True, frozen=True):
    """The place in a workflow that awaits another run's result."""

    run_id: str
    created_at: float  # tells its run from a later one that has the same id, after a prune
    base: int
    position: str

    @classmethod
    def at(cls, run: "RunRow", position: str) -> "Watcher":
        return cls(run.id, run.created_at, run.base, position)

    def is_in(self, run: "RunRow") -> bool:
        return self.run_id == run.id and self.created_at == run.created_at


class TypedHook(Struct, array_like=True, frozen=True):
    """What the store needs in order to have a message checked against an open hook's type."""

    position: str
    token: str
    screen_digest: bytes | None  # format 1 had no screens
    closed: bool = False  # It stands for a name that takes no more messages.

    @classmethod
    def of(cls, hook: HookOpened) -> "TypedHook | None":
        """None for a hook that takes any value."""
        if hook.screen or hook.schema:
            return cls(hook.position, hook.token, hook.screen.digest if hook.screen else None)
        return None


class Source(Struct, array_like=True, frozen=True):
    """A revision that the run's next ones may copy from."""

    name: str  # of the step whose result it is, or of its other role
    revision: Revision
    cost: int  # of reading its series up to here, in bytes


class RunRow(Row):
    """All that the store knows of a run apart from its log. Only run_states.py changes its state."""

    TABLE = "runs"
    COLUMNS = (
        "slot",
        "name",
        "version",
        "status",
        "holder",
        "due_at",
        "ended_at",
        "parent",
        "queue",
        "priority",
        "key_hash",
        "workflow",
        "created_at",
    )
    SOURCES: ClassVar[dict[str, str]] = {
        "slot": "id",
        "name": "workflow",
        "queue": "options.queue",
        "priority": "options.priority",
        "key_hash": "options.key_hash",
    }

    workflow: str
    version: str
    digest: bytes  # of the workflow and the arguments that it was started with
    options: Options
    created_at: float
    updated_at: float
    status: Status = "running"
    detail: str = ""  # what it waits for, or why it is stalled
    ended_at: float | None = None
    outcome: Outcome | None = None
    due_at: float | None = None  # when its log actor should look at it next

    # Rises whenever the run changes hands. A write that carries an earlier one is refused, or "fenced".
    epoch: int = field(default=0, name="token")
    holder: str | None = None  # a holder's name, or `run_states.backlog_of` a pool
    node: str = ""  # the node's log that has claimed it, until that has been told of the hold's end
    followed: bool = False  # A caller waits for more than its end, so a node's log reports every write.
    appended: int = 0  # the number of this hold's last append
    strikes: int = 0  # the stored form of `run_states.Isolation`
    progressed: bool = False  # A step has reached its outcome during this hold.
    parked_by: str = ""  # the last holder, if it may still have the run's VM in its cache
    seen: int = 0  # the length at a holder's last write: feeding those entries again is a replay

    base: int = 0  # the entry at which the current log begins; those before it were continued
    length: int = 0  # in entries, those of earlier logs included
    size: int = 0  # in bytes

    leeway: Leeway | None = None  # how the code may differ from the current log

    cancelling: bool = False
    parent: str | None = None
    forked_to: str | None = None  # its latest fork
    earlier_forks: list[str] = []  # the last few before that one
    forked_from: str | None = None
    # What `on_failure` has been started for: see `lifecycle.start_handler`.
    handled: Literal["", "stalled", "failed"] = ""
    news: str = ""  # what to tell the operator's log when it is next claimed
    retries: int = 0  # how often the current log has been retried
    outdated_hold: int = 0  # the epoch of a hold that an upgrade has overtaken
    watchers: list[Watcher] = []  # the first few: see watchers.py
    admitted: bool = field(default=False, name="has_slot")  # It counts against its queue's concurrency.
    tickets: int = 0  # how many of its steps wait in queues, or have slots there
    has_children: bool = False
    has_checkpoints: bool = False  # It may stay true after the last is deleted.
    hook_tokens: int = field(default=0, name="tokens")  # at least as many as it has rows in `tokens`
    open_suspensions: int = 0
    receipts: int = 0  # how many writes were left to its code to judge: see verdicts.py
    judged: int = 0  # how many of those have their verdict
    typed_hooks: dict[str, TypedHook] = {}  # the first few, by name: see hook_types.py
    hook_schemas: dict[str, bytes] = {}  # what format 1 kept in their place
    # True if some typed hooks overflowed into their own table.
    hook_types_overflowed: bool = field(default=False, name="has_more_schemas")
    streams: dict[str, int] = {}  # the lengths of the first few: see streams.py
    has_calls: bool = False

    # See succession.py.
    is_conversation: bool = False  # Start-or-send has reached its id.
    generation: int = 0  # rises when its id goes on to a new run
    # How many messages that may start a run it began with, or has ended with. None if there may be more.
    inherited: int | None = None
    is_superseded: bool = False  # It had the id of its `parent`, which has gone on to a new run.
    revisions: int = 0  # how many it has had
    sources: list[Source] = []  # a few, the newest first
    logged_series: list[int] = []  # those of the sources' that an event refers to

    @property
    def slot(self) -> int:
        return slot_of(self.id)

    @property
    def name(self) -> str:
        return self.workflow.partition(":")[2]

    @property
    def queue(self) -> str | None:
        return self.options.queue.name if self.options.queue else None

    @property
    def priority(self) -> int:
        return self.options.priority

    @property
    def key_hash(self) -> str:
        return self.options.key_hash

    @property
    def held(self) -> bool:
        """Whether a holder is running it."""
        return self.holder is not None and self.holder[:1] != BACKLOG_PREFIX

    @property
    def alone(self) -> bool:
        """Whether it is isolated, and so gets an actor to itself."""
        return self.strikes >= ISOLATED_STRIKES

    def pool(self, shard: Shard) -> str:
        """The name of the actors that may hold it."""
        options = self.options
        code = f"{self.version}@{options.environment}" if options.environment else self.version
        if options.all_dedicated if options.dedicated is None else options.dedicated:
            return f"{code}/run/{self.id}"
        return f"{code}/alone/{shard.index}" if self.alone else code


class TokenRow(Row):
    """An open hook, whose token is the row's id. `base` says which of the run's logs opened it."""

    TABLE = "tokens"
    COLUMNS = ("run_id",)

    run_id: str
    base: int
    hook: HookOpened


class OverflowRow(Row):
    """An entry that didn't fit in its run's row: see log/overflow.py."""

    COLUMNS = ("run_id",)
    ORDER: ClassVar[str] = ""  # the SQL that sorts one run's rows, if their order matters

    run_id: str

    @staticmethod
    def key(run_id: str, name: str) -> str:
        """The id of a run's entry of that name. The length keeps names with slashes apart."""
        return f"{len(name)}/{name}/{run_id}"


class WatcherRow(OverflowRow):
    """A workflow that awaits the result of the run `run_id`."""

    TABLE = "watchers"
    ORDER = " ORDER BY number"

    watcher: Watcher


class StreamRow(OverflowRow):
    """How many chunks one of a run's streams has."""

    TABLE = "streams"

    name: str
    length: int = 0


class ExecutionRow(Row):
    """An execution of a step that has emitted chunks and has not completed."""

    TABLE = "executions"
    COLUMNS = ("run_id",)

    run_id: str
    execution: str
    abandoned: bool = False

    @staticmethod
    def name_of(epoch: int, attempt: int, position: str) -> str:
        """A name for an execution that no other in its run has."""
        return f"{epoch}.{attempt}:{position}"

    @classmethod
    def new(cls, run_id: str, execution: str) -> "ExecutionRow":
        return cls(f"{execution}/{run_id}", run_id, execution)

    def is_running(self, run: RunRow) -> bool:
        """A hold that crashes can't mark its executions, so they end with its epoch."""
        return not self.abandoned and run.held and self.execution.startswith(f"{run.epoch}.")


class LatestRow(OverflowRow):
    """A value of a run's that each write replaces: see log/latest.py."""

    TABLE = "latest"

    name: str
    value: bytes


class HookTypeRow(OverflowRow):
    """The typed hook that gets the messages which are sent to a run under one name."""

    TABLE = "hook_types"

    hook: TypedHook


class KeyRow(Row):
    """Remembers what became of a message or an answer, under its idempotency key or under its receipt."""

    TABLE = "write_keys"
    COLUMNS = ("run_id", "open_to")

    run_id: str
    receipt: int = 0  # set in the row of an idempotency key
    # The next three are set in the row of a receipt, which is deleted if the write is accepted.
    key: str = ""
    watchers: list[Watcher] = []
    refusal: Outcome | None = None
    starts: bool = False  # The receipt's message is kept even if the run ends before it is judged.
    # The rest, and `watchers`, are set in the row of a call's key: see calls.py.
    open_to: Literal["run", "id"] | None = None  # who may still reply
    reply: Outcome | None = None
    is_spent: bool = True  # False if the call's value was refused, so that the key may be used again.


class SuspensionRow(Row):
    """A question that a run has asked, and what has become of it."""

    TABLE = "suspensions"
    COLUMNS = ("run_id", "status")

    run_id: str
    wait: Suspended
    status: Literal["open", "answered", "left"] = "open"
    answer: bytes | None = None
    # Answers that await the code's verdict, by receipt. While there is one, the wait counts as answered.
    unjudged: dict[int, bytes] = {}

    def judge(self, receipt: int, accepted: bool) -> bool:
        """Records the verdict on an answer. Returns whether a refusal has opened the suspension again."""
        if (value := self.unjudged.pop(receipt, None)) is not None and accepted:
            self.answer = value
        reopens = self.status == "answered" and self.answer is None and not self.unjudged
        if reopens:
            self.status = "open"
        return reopens

    @staticmethod
    def key(run_id: str, suspension_id: str) -> str:
        """A fork shares suspension ids with its source, so the row's id has the run's too."""
        return f"{suspension_id}/{run_id}"


class QueueRow(Row):
    """A queue's limits, and the counts that they are checked against."""

    TABLE = "queues"
    COLUMNS = ("due_at",)

    limits: QueueLimits
    running: int = 0
    waiting: int = 0
    admissions: list[tuple[float, int]] = []  # when and how many, within the rate's window
    due_at: float | None = None
    paused: bool = False
    turns: int = 0  # the last turn that a lane was given
    reopening: bool = False  # `per_key` has changed, and some full lanes may have room now.
    limited_at: float = 0.0  # when the run began that last changed the limits
