"""What a program, or a workflow, can ask of the store. Requests are also stored in logs."""

from typing import Literal

from msgspec import Struct

from forerun.storage.codec.exceptions import Failure, capture

GENERATED_KEY = "\0"  # This begins a random idempotency key. No key of a user's can have it.


class QueueLimits(Struct, array_like=True, frozen=True):
    """A queue's name, how many may be under way, how many may begin in some seconds, and one key's share."""

    name: str
    concurrency: int | None = None
    rate: tuple[int, float] | None = None
    per_key: int | None = None


class Options(Struct, frozen=True, omit_defaults=True):
    """How a run is to be run. Fixed at its start."""

    run_ahead: int | None = None
    dedicated: bool | None = None
    all_dedicated: bool | None = None  # the program's default, which children inherit
    resources: dict[str, float] | None = None
    timeout: float | None = None
    queue: QueueLimits | None = None
    priority: int = 0
    # The user chose `run_ahead`, and so lets every step start early. Format 1 stored its default there too.
    all_speculative: bool = False
    environment: str = ""  # an id from environments.py. Empty stands for the engine's own
    on_failure: "Handler | None" = None
    # It is a failure's handler, or was started by one, and so starts no handler itself.
    in_handler: bool = False
    key_hash: str = ""  # of its key in its queue, if it has one
    tick: str = ""  # the time that a schedule started it for, in ISO 8601


class Handler(Struct, array_like=True, frozen=True):
    """The workflow to start when a run fails or stalls. It is in that run's code version."""

    workflow: str
    options: Options
    attributes: dict[str, str | None] | None = None


class Outcome(Struct, array_like=True, frozen=True):
    """The answer to a request: `ok`, `refused` with a failure, or how an awaited run ended.

    A message or an answer may also get `screen` or `pending`: see verdicts.py.
    """

    status: Literal["ok", "refused", "completed", "failed", "cancelled", "stalled", "screen", "pending"]
    value: bytes = b""
    failure: Failure | None = None
    reason: str = ""


OK = Outcome("ok")
PENDING = Outcome("pending")


def refusal(error: Exception) -> Outcome:
    """The outcome that makes the sender raise this error."""
    return Outcome("refused", failure=capture(error.with_traceback(None)))


class Request(Struct, array_like=True, frozen=True, tag=True):
    """Every request can be sent twice with the effect of once. A class's name is its stored tag."""

    run_id: str


class Start(Request, frozen=True):
    """Creates a run, unless the same start has created it already."""

    workflow: str  # module:qualname
    version: str  # empty from a workflow: its children inherit its version
    args: bytes
    options: Options
    attributes: dict[str, str | None] | None = None  # as in `SetAttributes`, None is no value
    wait: bool = False  # answer with the result of the id's first run, and not once it is stored
    trace: dict[str, str] | None = None


class Send(Request, frozen=True):
    """To the hook `name` of the run, or, with an empty `run_id`, to whichever hook holds `token`."""

    name: str
    token: str
    value: bytes
    key: str
    screened: bytes | None = None  # the digest of a `Screen` that it passed. None asks the run's code
    wait: bool = False  # answer with the run's reply, and not once it is stored
    start: Start | None = None  # what to start if no run of that id is open
    workflows: tuple[str, ...] = ()  # with `start`, the references that a run of that id may have


class CloseHook(Request, frozen=True):
    """From a workflow, for its own run: refuse further messages by this name."""

    name: str


class Answer(Request, frozen=True):
    """Answers one of the run's suspensions."""

    suspension_id: str
    value: bytes  # canonical JSON
    screened: bytes | None = None  # as in `Send`


class Cancel(Request, frozen=True):
    """Asks the run's code to cancel, which lets it clean up."""


class Kill(Request, frozen=True):
    """Ends the run at once, without running its code."""


# As a wake-up's target it is no operation's position, so a stalled run is tried again and no wait ends.
STALL = "stall"


class Wake(Request, frozen=True):
    """Ends the run's sleeps early, or `only` one. `key` makes a resend harmless."""

    key: str
    only: str = ""  # a `wait_id`, or a position in whichever log is the current one

    @property
    def position(self) -> str:
        return self.only.partition("@")[0]

    def is_for_log(self, base: int) -> bool:
        return self.only in (self.position, wait_id(self.position, base))


def wait_id(position: str, base: int) -> str:
    """Positions start over in each of a run's logs, so a wait's id also says where its log begins."""
    return f"{position}@{base}"


class SetAttributes(Request, frozen=True):
    """Changes the run's searchable attributes. None removes one."""

    values: dict[str, str | None]


class PauseQueue(Request, frozen=True):
    """Pauses or resumes a queue, and is about no run. The limits count only if the queue is new."""

    queue: QueueLimits
    paused: bool


class Describe(Request, frozen=True):
    """Asks for the run's `RunInfo`, on behalf of a workflow, which can't read the store."""


class AwaitResult(Request, frozen=True):
    """Answered once the run has ended or stalled."""


class AwaitSuspension(Request, frozen=True):
    """Answered once the run has an open suspension, or has ended or stalled."""


class AwaitChunks(Request, frozen=True):
    """Answered once the stream has a chunk at `start`, or the run has ended."""

    stream: str
    start: int
    log_length: int | None = None  # If set, it is also answered once the log is longer than this.


class AwaitVerdict(Request, frozen=True):
    """Answered once the run's code has judged a message or an answer, or can't for now."""

    receipt: int


class AwaitReply(Request, frozen=True):
    """What a call waits for once it is stored. `generation` is that of the run at the time."""

    call: str
    generation: int


class AwaitEnd(Request, frozen=True):
    """A program's wait for a result. It names one run, so a resend means the same if the id has gone on."""

    generation: int


WorkflowRequest = (
    Start
    | Send
    | CloseHook
    | Answer
    | Cancel
    | Kill
    | Wake
    | SetAttributes
    | Describe
    | PauseQueue
    | AwaitResult
)
Wait = AwaitResult | AwaitSuspension | AwaitChunks | AwaitVerdict | AwaitEnd
AnyRequest = WorkflowRequest | Wait
