"""The inside of a VM: the state that its parts share, and that a workflow's code reaches by `current_vm`.

Each part (step calls, timers, hooks and so on) depends on this module, and `vm.py` puts the parts together.
"""

import hashlib
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeVar

from forerun.errors import DefinitionError
from forerun.storage.codec import blobs, outlines
from forerun.storage.codec.deltas import Sketch
from forerun.storage.codec.revisions import Revision
from forerun.storage.codec.values import decode
from forerun.storage.model import events as ev
from forerun.workflows.vm.agenda import Agenda
from forerun.workflows.vm.causes import Causes
from forerun.workflows.vm.loop import Loop, Waiter, after_close, this_thread
from forerun.workflows.vm.recent_blobs import RecentBlobs
from forerun.workflows.vm.seeding import Loans, Seeded

P = TypeVar("P")
_NO_LEEWAY = ev.Leeway()


class VMPhase(Enum):
    """Where a VM is in its life. It only moves down this list, and it can be closed in any phase."""

    NEW = auto()  # The code hasn't begun: the VM has had no `Started` event, or the run is in a queue.
    RUNNING = auto()
    WINDING_UP = auto()  # The workflow function is over, and its leftover steps and children are ending.
    ENDED = auto()  # `ending` has the run's last event.
    CLOSED = auto()  # The code is unwound, and nothing that it still does is logged or run.


class BlobStore(Protocol):
    """Holds the values that are stored beside the log."""

    def keep(self, key: str, data: bytes) -> None: ...

    def fetch(self, key: str | Revision) -> bytes: ...


class Earlier(NamedTuple):
    """The id, nonce and times that the code saw before a retry or fork, on its way to a kept result."""

    run_id: str
    nonce: bytes
    clock: dict[str, float]
    last_operations: dict[str, int]  # The highest operation number that this covers, by task path.


class Core:
    """One run's identity, clocks and event loop, and the decisions that its code has made."""

    fn: Callable[..., Any]  # The workflow function, known from the `Started` event on.

    def __init__(self, blob_store: BlobStore) -> None:
        self.phase = VMPhase.NEW
        self.replaying = False  # True while the code repeats what it did before, or is being unwound.
        self.run_id = ""
        self.nonce = b""
        self.scheduled_for = ""  # as `Options.tick`
        self.log_format = 1  # A log that began under an older format keeps that format's rules.
        self.leeway = _NO_LEEWAY
        self.now = 0.0  # The code's clock, which moves when an event is delivered to it.
        self.wall = 0.0  # The holder's clock, which stamps decisions.
        self.seeded: Seeded | None = None  # What `random` draws from, once the code has seeded it.
        self.loans: Loans | None = None

        self.loop = Loop(self)  # type: ignore[abstract]  # It lacks what a workflow may not use.
        self.agenda = Agenda()  # When each timer and retry is due, by position.
        self.causes = Causes(self.loop)
        self.parts: dict[type, Any] = {}
        self.open_step: Callable[[Any, tuple[Any, ...], dict[str, Any]], Waiter] = after_close

        self.open_calls: dict[str, Any] = {}  # The `StepCall`s without an outcome, by position.
        self.unwritten: dict[tuple[type, str], ev.Decision] = {}  # Decisions that the log doesn't have yet.
        self.excused: dict[str, ev.Event] = {}  # Logged calls whose arguments the leeway allows to differ.
        self.attribute_names: set[str] = set()
        self.continuation: bytes | None = None  # The arguments that `continue_as_new` was given.
        self.ending: ev.Ending | None = None

        self.blob_store = blob_store
        self.blob_keys: list[str] = []  # New large values, which the next append must store.
        self.stored_keys: set[str] = set()  # The blobs that the run has, once that append is stored.
        self.recent_blobs = RecentBlobs()
        self.loaded_bytes = 0
        # The size and sketch of each step's last results. They are here to outlast a hold: see reviser.py.
        self.sketches: dict[str, deque[tuple[int, Sketch]]] = {}

        # `kept.py` fills these in after a retry or fork that kept some results.
        self.earlier: list[Earlier] = []
        self.step_keys: dict[str, str] = {}  # Replaces a position in a step's idempotency key.
        self.reused_positions: set[str] = set()
        self.match_kept: Callable[[object], None] = after_close  # Offers a new operation its kept result.

    @property
    def closed(self) -> bool:
        return self.phase is VMPhase.CLOSED

    @property
    def outlines(self) -> bool:
        """Whether the code's values may be outlines. An earlier format's log has digests of whole values."""
        return self.log_format >= 3

    def part(self, kind: type[P]) -> P:
        """The VM's part of that class, such as its `Hooks`."""
        found: P = self.parts[kind]
        return found

    def decide(self, decision: ev.Decision) -> None:
        """Records a decision of the code. A live run logs it, and a replay compares it with the log."""
        self.unwritten[type(decision), decision.position] = decision

    def tick(self, at: float) -> None:
        """Moves the code's clock forward to the time of an event that the code is being given."""
        if at > self.now:
            self.now = at

    def read_clock(self) -> float:
        """The time that the code sees. On its way to a kept result, that is the time that it saw before."""
        time = self.now
        if self.earlier and (earlier := self.earlier_at(position := self.loop.coming_position())):
            time = earlier.clock.get(position, time)
        if self.causes.is_tracing:
            self.causes.clock[self.loop.coming_position()] = time
        return time

    def as_of(self, at: float, read: Callable[..., P], *args: Any) -> P:
        """Validates a value with the clock at the time when it was sent, whenever a replay comes to it."""
        now = self.now
        self.now = at if self.log_format >= 3 else now
        try:
            return read(*args)
        finally:
            self.now = now

    def derive(self, purpose: str, position: str) -> str:
        """32 hex digits that belong to this position of this log, and that nobody can guess."""
        nonce = self.nonce
        if self.earlier and purpose == "step":
            position = self.step_keys.get(position, position)
        elif self.earlier and purpose != "child" and (earlier := self.earlier_at(position)):
            nonce = earlier.nonce
        return hashlib.blake2b(f"{purpose}/{position}".encode(), key=nonce, digest_size=16).hexdigest()

    def earlier_at(self, position: str) -> Earlier | None:
        """What the code saw here before a repair. Seeing it again makes it ask for the same kept results."""
        path, _, number = position.rpartition(".")
        if not number.isdecimal():
            return None
        return next((each for each in self.earlier if int(number) <= each.last_operations.get(path, 0)), None)

    def shrink(self, data: bytes, revision: Revision | None = None) -> bytes:
        """Moves a large encoded value to the blob store and returns a reference. A small one is unchanged."""
        return blobs.shrink(data, self.keep, self.stored_keys, revision)

    def expand(self, data: bytes) -> bytes:
        """The reverse of `shrink`."""
        if blobs.is_reference(data):
            self.stored_keys.update(blobs.blob_keys(data))
            data = blobs.expand(data, self.blob_store.fetch)
        if type(data) is outlines.Outline:
            self.recent_blobs.add(data)
            self.loaded_bytes += outlines.whole_size(data)
        else:
            self.loaded_bytes += len(data)
        return data

    def load(self, data: bytes) -> Any:
        """Decodes a value from the log, for the code."""
        return decode(self.expand(data), importing=True)

    def detach(self) -> None:
        """Drops the references that form cycles, so that the VM is freed without the garbage collector."""
        self.loop.detach()
        self.causes = Causes(self.loop)
        self.open_step = self.match_kept = after_close
        self.parts.clear()
        self.recent_blobs = RecentBlobs()
        self.open_calls.clear()

    def keep(self, key: str, data: bytes) -> None:
        """Has a blob stored before the next append, which records that the run uses it."""
        if not self.closed:
            self.blob_keys.append(key)
            self.stored_keys.add(key)
            self.blob_store.keep(key, data)


def current_vm() -> Core | None:
    """The core of the VM whose workflow code is running on this thread. None in a step or a program."""
    loop = this_thread.loop
    return loop and loop.owner  # type: ignore[return-value]  # A cast costs a call.


def in_workflow() -> bool:
    """Whether the caller is a workflow's own code, at any depth of call. It is false in a step."""
    return this_thread.loop is not None


def is_replaying() -> bool:
    """Whether the caller is workflow code that repeats what it did before, or is being unloaded.

    It is for keeping logs and metrics free of repeats. A workflow that decides by it will diverge.
    """
    return (vm := current_vm()) is not None and vm.replaying


def require_vm(name: str) -> Core:
    """Like `current_vm`, but raises outside a workflow. `name` is the function that the user called."""
    if (vm := current_vm()) is None:
        raise DefinitionError(f"{name} works only in a workflow's own code, not in a step or a program")
    return vm
