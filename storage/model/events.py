"""The events of a run's log.

A class's name is its stored tag and its fields are stored in order. So never rename a class, and add
fields only at the end, with a default.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from forerun.checks import plain_text
from forerun.errors import AnswerRefused, Faults, InvalidInput, invalid_value
from forerun.storage.codec.exceptions import Failure
from forerun.storage.model.requests import Options, Outcome, QueueLimits, WorkflowRequest


class Event(Struct, array_like=True, frozen=True, tag=True):
    """One fact in a run's log. `at` is when it was recorded, in seconds since 1970."""

    at: float


# Written by the store, for anyone but the run's holder.


class Started(Event, frozen=True):
    """The first event of every log. `nonce` is the secret that the run's keys and randomness derive from."""

    run_id: str
    workflow: str
    args: bytes
    nonce: bytes
    options: Options
    queued: bool = False  # the code begins at `Admitted`
    trace: dict[str, str] | None = None
    format: int = 1  # the store's, when this log began. A log is always replayed by that format's rules.


class Admitted(Event, frozen=True):
    """The run's queue has let it begin."""


class StepAdmitted(Event, frozen=True):
    """The next attempt of the step at `position` has a slot in that queue."""

    position: str
    queue: str


class SlotsRevoked(Event, frozen=True):
    """The run has stalled or lost its holder, so its steps have lost their slots and places in queues."""


class Message(Event, frozen=True):
    """For any hook called `name`, or with a `token`, only for the hook that holds it."""

    name: str
    token: str
    value: bytes
    receipt: int = 0  # if its sender waits for a verdict: see `Judged`
    judge: str = ""  # the position of the hook whose type gives that verdict
    strict: bool = False  # whether that verdict rules out coercion, as those in the earliest logs did not
    call: str = ""  # if its sender waits for a reply: see log/calls.py
    starts: bool = False  # If the run ends without reading it, it goes to the next run of that id.

    def carried(self, token: str = "") -> "Message":
        """Its form in a later log, where no sender waits for a verdict."""
        strict = self.strict and bool(self.call)
        return Message(self.at, self.name, token, self.value, 0, "", strict, self.call, self.starts)


class Page(Struct, array_like=True, frozen=True):
    """Part of a `Backlog`. It is stored as a large value is, under the digest of its content."""

    messages: list[tuple[int, Message]]  # each with its number, oldest first
    link: str  # the key of the next page in its list, if there is one

    @classmethod
    def read(cls, fetch: Callable[[str], bytes], key: str) -> "Page":
        return msgspec.msgpack.decode(fetch(key), type=cls)

    @classmethod
    def read_list(cls, fetch: Callable[[str], bytes], key: str) -> Iterator[tuple[str, "Page"]]:
        while key:
            yield key, (page := cls.read(fetch, key))
            key = page.link


class Backlog(Event, frozen=True):
    """Stands for one mailbox's unread messages from earlier logs, which lie in pages beside the log.

    The pages never change and form two linked lists, so that a later log can take from one end of the queue
    and add to the other without copying what lies between.
    """

    name: str
    token: str
    count: int
    newest: int  # the number of its last message. Numbers give the order across mailboxes
    front: str  # the key of the oldest page, which links to newer ones
    skip: int  # how many messages of that page have been read
    back: str  # the key of the newest page, which links to older ones that the front doesn't reach
    starting: int = 0  # how many of its messages there are, up to the last one that `starts`
    is_mixed: bool = False  # Some of them may be messages that start no run.

    def messages(self, fetch: Callable[[str], bytes]) -> Iterator[tuple[int, Message]]:
        """Oldest first, each with its number."""
        for key, page in Page.read_list(fetch, self.front):
            yield from page.messages[self.skip if key == self.front else 0 :]
        for _, page in reversed(list(Page.read_list(fetch, self.back))):
            yield from page.messages


def mailbox_of(event: Message | Backlog) -> str:
    """The name of the queue in which the message waits to be read."""
    return f"token:{event.token}" if event.token else f"name:{event.name}"


class HookTaken(Event, frozen=True):
    """Another hook has claimed, by force, the token of the hook at `position`."""

    position: str


class Answered(Event, frozen=True):
    """Someone has answered a suspension."""

    suspension_id: str
    value: bytes
    fingerprint: str
    receipt: int = 0  # if its sender waits for a verdict: see `Judged`
    strict: bool = False  # as a `Message`'s


class AnswerUnused(Event, frozen=True):
    """The code stopped waiting for a suspension just as its answer was stored."""

    suspension_id: str


class Replied(Event, frozen=True):
    """The store's reply to a hook's claim of a token, or to a `Requested`. For a child, it is the result."""

    position: str
    outcome: Outcome


class CancelRequested(Event, frozen=True):
    """Someone has asked the run to cancel. Its code learns of that at `CancelDelivered`."""


class WakeRequested(Event, frozen=True):
    """Someone has asked to end the run's sleeps early, which happens at `Woken`."""

    only: str = ""  # If set, the sleep or retry delay at this position falls due, and no `Woken` follows.


class Killed(Event, frozen=True):
    """The run was ended from outside, without running any more of its code."""


class Leeway(Struct, array_like=True, frozen=True):
    """How code may differ from a log that other code began. A replay must know it from the first event."""

    unpatched: dict[str, int] = {}  # how many calls of `patched` are false, for each name
    other_arguments_until: float = 0.0  # steps and children logged up to then may have other arguments
    forced: bool = False  # a step that a repair has kept may run again, with other arguments


class SetAside(Event, frozen=True):
    """The next `count` events happened, and a repair has taken them out of what a replay follows."""

    count: int


class Keep(Struct, array_like=True, frozen=True):
    """Says how a retry or a fork reuses one event that it set aside. Indexes count from the `SetAside`."""

    # A `result` or `follower` goes to the code when it asks. A step that runs `again` keeps its key.
    role: Literal["result", "follower", "again"]
    position: str
    index: int
    asked: int  # the index of the event that says what the code had asked for
    run_id: str = ""  # If set, the code waits for that run, in place of getting the event.


class Forked(Event, frozen=True):
    """Ends the part that was copied from another run."""

    run_id: str
    nonce: bytes
    source: str
    kept: list[Keep] = []
    clock: dict[str, float] = {}  # as in `Blame`
    leeway: Leeway | None = None


class Retried(Event, frozen=True):
    """Ends the part that was copied from the run's own earlier log."""

    run_id: str
    nonce: bytes
    kept: list[Keep] = []
    clock: dict[str, float] = {}  # as in `Blame`
    leeway: Leeway | None = None


class Upgraded(Event, frozen=True):
    """The run has moved to another version of its code."""

    workflow: str
    version: str
    leeway: Leeway | None = None
    hooks: "list[HookOpened]" = []  # the open ones whose types have changed


Repair = Forked | Retried | Upgraded

# Written by the holder, about steps. A quick step that is no barrier has no `StepStarted`.


class StepEvent(Event, frozen=True):
    """An event of the step call at `position`. `digest` identifies the call's arguments."""

    position: str
    name: str
    digest: bytes
    attempt: int


class StepStarted(StepEvent, frozen=True):
    """An attempt has begun.

    For a remote step it is written again when no node has its resources, and when one has them after all.
    """

    unmet: dict[str, float] | None = None  # its resources, while no node has them
    at_most_once: bool = False


class StepRetrying(StepEvent, frozen=True):
    """An attempt has failed, and the next is due at `retry_at`."""

    began: float
    failure: Failure
    retry_at: float
    trace: Any = None


class StepCompleted(StepEvent, frozen=True):
    """The step has returned `value`."""

    began: float
    value: bytes
    trace: Any = None


class StepFailed(StepEvent, frozen=True):
    """The step's last attempt has failed."""

    began: float
    failure: Failure
    trace: Any = None


class StepCancelled(StepEvent, frozen=True):
    """The step was cancelled before it had an outcome."""


class StepQueued(Event, frozen=True):
    """The next attempt of the step at `position` asks for a slot."""

    position: str
    queue: QueueLimits
    key_hash: str


class SlotReleased(Event, frozen=True):
    """The step at `position` needs its slot, or its place in the queue, no longer."""

    position: str


# Written by the holder, and fed to the code like a step's outcome.


class TimerFired(Event, frozen=True):
    """The timer that was set at `position` has come due."""

    position: str


class Aborted(Event, frozen=True):
    """A step aborted the `Abort` that was made at `position`."""

    position: str
    reason: bytes


class CancelDelivered(Event, frozen=True):
    """The point at which the code was told to cancel."""


class Woken(Event, frozen=True):
    """The point at which the code's sleeps were ended early."""


class StepAttributesSet(Event, frozen=True):
    """A step's body has changed the run's attributes."""

    values: dict[str, str | None]


# Decisions of the code. A replay must make each one again.


class Decision(Event, frozen=True):
    """Something that the workflow's code did. `position` is its task's path and that task's count of
    calls.
    """

    position: str


class TimerSet(Decision, frozen=True):
    """The code began a sleep or a timeout."""

    kind: Literal["sleep", "timeout"]
    due: float


class Screen(Struct, array_like=True, frozen=True):
    """What a sender can check of a value without the run's code. It is no part of the code's decision."""

    digest: bytes
    core: bytes  # a type's core schema without its classes and functions. Empty for a plain JSON Schema
    exact: bool  # whether what passes it is sure to be accepted
    marked: bytes = b""  # its JSON Schema with each `Decimal` marked, if it has one: see decimals.py


class HookOpened(Decision, frozen=True):
    """The code opened a hook. `claim` says whether its token was generated, chosen, or taken by force."""

    name: str
    token: str
    schema: bytes  # empty if any payload will do
    claim: Literal["generated", "chosen", "forced"]
    screen: Screen | None = None
    replies: bool = False  # Whether it has a reply type. It is for display, and a replay need not agree.


class HookClosed(Decision, frozen=True):
    """The code closed a hook, which frees its token."""

    name: str
    token: str


class Suspended(Decision, frozen=True):
    """The code asked a question, and waits for an answer that fits `schema`."""

    suspension_id: str
    request: bytes
    schema: bytes
    fingerprint: str
    screen: Screen | None = None


class SuspensionLeft(Decision, frozen=True):
    """The code stopped waiting without an answer."""

    suspension_id: str


class Rejected(Decision, frozen=True):
    """A payload or an answer did not fit the type that the code asked for."""

    reason: str
    suspension_id: str = ""
    call: str = ""
    faults: Faults = ()


class CallAnswered(Decision, frozen=True):
    """The code replied to the message whose `call` is `position`."""

    value: bytes


class Judged(Decision, frozen=True):
    """The verdict on the message or answer whose receipt is `position`."""

    refusal: str  # empty if it is accepted
    suspension_id: str = ""
    faults: Faults = ()

    def error(self) -> AnswerRefused | InvalidInput:
        """What the sender of a refused value gets."""
        return invalid_value(self.refusal, self.faults, is_answer=bool(self.suspension_id))


class MessagesRead(Decision, frozen=True):
    """How many messages this log has taken from the mailbox `position`. A replay need not agree."""

    count: int


class Requested(Decision, frozen=True):
    """The code made a request of the store, such as starting a child or sending a message."""

    request: WorkflowRequest


class ChildCancelled(Decision, frozen=True):
    """The code cancelled its wait for a child, and so the child too."""

    child_id: str


class AbortRaised(Decision, frozen=True):
    """The code itself aborted an `Abort`."""

    reason: bytes


class AttributesSet(Decision, frozen=True):
    """The code changed the run's attributes. None removes one."""

    values: dict[str, str | None]


MapStatus = Literal["running", "completed", "failed", "cancelled"]


class MapProgress(Decision, frozen=True):
    """How far the map at `position` has come. It is for people to read, so a replay need not agree."""

    name: str
    status: MapStatus
    total: int | None  # None while a generator of items has more to give
    done: int
    failed: int
    running: int


class Patched(Decision, frozen=True):
    """The patch named `position` is in force from here on. Later code need not ask about it."""

    false_answers: int


# The last event of a log.

Mark = tuple[str, float]  # an event's position and time


class Blame(Struct, array_like=True, frozen=True):
    """Why a run went wrong, as workflows/vm/causes.py found it. Each mark is that of a call's outcome."""

    causes: list[Mark]  # with the calls that were cancelled on their account
    followers: list[Mark]
    harmless_followers: list[Mark]
    is_guess: bool  # The code went on from every failure, and its error doesn't say which it is about.
    clock: dict[str, float]  # what `now()` gave after the first failure, by the position that came next


class Completed(Event, frozen=True):
    """The workflow has returned `value`."""

    value: bytes


class Failed(Event, frozen=True):
    """The workflow has raised an exception."""

    failure: Failure
    blame: Blame | None = None


class Cancelled(Event, frozen=True):
    """The run has ended because it was cancelled."""

    blame: Blame | None = None


class Continued(Event, frozen=True):
    """The code called `continue_as_new`. A new log follows, which inherits the unread messages."""

    args: bytes
    timeout: float | None  # what is left of the run's
    unread: list[Message | Backlog]
    trace: dict[str, str] | None = None


Ending = Completed | Failed | Cancelled | Continued
StepOutcome = StepCompleted | StepFailed | StepCancelled

# The holder's events that the store has to act on, and not only keep.
Effect = (
    HookOpened
    | HookClosed
    | Suspended
    | SuspensionLeft
    | Rejected
    | CallAnswered
    | Judged
    | Requested
    | ChildCancelled
    | AttributesSet
    | StepAttributesSet
    | StepQueued
    | SlotReleased
    | Completed
    | Failed
    | Cancelled
)
AnyEvent = (
    Started
    | Admitted
    | StepAdmitted
    | SlotsRevoked
    | Message
    | Backlog
    | MessagesRead
    | HookTaken
    | Answered
    | AnswerUnused
    | Replied
    | CancelRequested
    | WakeRequested
    | Killed
    | SetAside
    | Repair
    | Patched
    | MapProgress
    | StepStarted
    | StepRetrying
    | StepOutcome
    | TimerFired
    | Aborted
    | CancelDelivered
    | Woken
    | TimerSet
    | AbortRaised
    | Effect
    | Continued
)


def _base_value(value: object) -> object:
    """Users pass subclasses, such as NumPy's, as ids and amounts."""
    for kind, convert in ((str, plain_text), (float, float), (int, int)):
        if isinstance(value, kind):
            return convert(value)
    raise NotImplementedError(f"{type(value).__name__} is neither text nor a number")


pack = msgspec.msgpack.Encoder(enc_hook=_base_value).encode
unpack_events = msgspec.msgpack.Decoder(list[AnyEvent]).decode
