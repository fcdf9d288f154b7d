"""A hold's writes on their way to the log: in order, with one append in flight."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, get_args

from msgspec import Raw

from forerun.storage.codec.blobs import INLINE_BYTES
from forerun.storage.model import events as ev
from forerun.storage.model.messages import Append, Chunk, ExecutionState

_BACKLOG_BYTES = 2 << 20
CHUNK_OVERHEAD = 64
_EFFECTS = frozenset(get_args(ev.Effect))
_PROGRESS = frozenset((ev.StepCompleted, ev.StepFailed))
# The events that are fed to the code. The rest only record what it has done.
_INPUTS = frozenset((*get_args(ev.StepOutcome), ev.TimerFired, ev.Aborted, ev.CancelDelivered, ev.Woken))


class Mark(NamedTuple):
    """An execution's new state. It takes no room in an append, so the write after it shares its commit."""

    execution: str
    state: ExecutionState


class Latest(NamedTuple):
    """A value that replaces the run's last one of that name. None removes it."""

    name: str
    value: bytes | None


class Pipeline:
    """Queues a hold's events and stream chunks, and counts how many are written, sent and confirmed."""

    def __init__(self, run_id: str, epoch: int, stored: Callable[[ev.Event], ev.Event]) -> None:
        """`stored` gives an event the form in which it is sent."""
        self._stored = stored
        self._run_id = run_id
        self._epoch = epoch
        self._appends = 0
        self.unsent: deque[ev.Event | Chunk | Latest | Mark] = deque()
        self.in_flight: Append | None = None
        self.inputs: deque[ev.Event] = deque()  # the unconfirmed events that the code is to be given
        self.ahead = 0  # how many of `inputs` the code has been given already
        self.written = 0  # This and the next three count events and chunks since the hold began.
        self.confirmed = 0
        self.sent = 0
        self.seen_through = 0  # `written` as of the last input that the code has been given early
        self.asked_through = 0  # `written` as of the last request for a slot in a queue
        self._input_ends: deque[int] = deque()  # `written` as of each of `inputs`
        self._inputs_in_flight = 0
        self._chunk_bytes = 0

    def write(self, event: ev.Event) -> None:
        self.unsent.append(event)
        self.written += 1
        if type(event) in _INPUTS:
            self.inputs.append(event)
            self._input_ends.append(self.written)

    @property
    def has_unseen(self) -> bool:
        """Whether it has an input that the code hasn't been given."""
        return len(self.inputs) > self.ahead

    def step_ahead(self) -> None:
        """The code is given the next input before that is confirmed."""
        self.seen_through = self._input_ends[self.ahead]
        self.ahead += 1

    def write_chunk(self, chunk: Chunk) -> None:
        self.unsent.append(chunk)
        self.written += 1
        self._chunk_bytes += len(chunk.value) + CHUNK_OVERHEAD

    def mark(self, execution: str, state: ExecutionState) -> None:
        self.unsent.append(Mark(execution, state))
        self.written += 1

    def save(self, name: str, value: bytes | None) -> None:
        self.unsent.append(Latest(name, value))
        self.written += 1

    @property
    def is_backed_up(self) -> bool:
        return self._chunk_bytes > _BACKLOG_BYTES

    def send(self, known: int, room: int) -> Append:
        """Makes the next append, from as many of the unsent writes as fit."""
        self._appends += 1
        append = self.in_flight = Append(self._run_id, self._epoch, self._appends, known)
        unsent, packed, size, inputs = self.unsent, [], 0, 0
        while unsent and size < room:
            item = unsent.popleft()
            if isinstance(item, Chunk):
                append.chunks.append(item)
                size += (weight := len(item.value) + CHUNK_OVERHEAD)
                self._chunk_bytes -= weight
                continue
            if isinstance(item, Mark):
                append.executions[item.execution] = item.state
                continue
            if isinstance(item, Latest):
                size += _inline_size(item.value) - _inline_size(append.latest.get(item.name))
                append.latest[item.name] = item.value
                continue
            data, kind = ev.pack(self._stored(item)), type(item)
            packed.append(Raw(data))
            size += len(data)
            if kind in _INPUTS:
                inputs += 1
                append.progress = append.progress or kind in _PROGRESS
            elif kind in _EFFECTS:
                append.effects.append(item)  # type: ignore[arg-type]
        if packed:
            append.events = ev.pack(packed)
        self.sent, self._inputs_in_flight = self.written - len(unsent), inputs
        return append

    def confirm(self) -> list[ev.Event]:
        """The append in flight is stored. Returns those of its inputs that the code hasn't had."""
        stored = [self.inputs.popleft() for _ in range(self._inputs_in_flight)]
        for _ in stored:
            self._input_ends.popleft()
        seen = min(self.ahead, len(stored))
        self.ahead -= seen
        self.in_flight, self.confirmed = None, self.sent
        return stored[seen:]


def _inline_size(value: bytes | None) -> int:
    """The most room that it will take in an append."""
    return min(len(value or b""), INLINE_BYTES)
