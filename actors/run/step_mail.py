"""What passes between a run actor and the Ray task of one attempt."""

from typing import Any, NamedTuple

from forerun.actors.cluster.address import Address
from forerun.actors.cluster.environment import Environment
from forerun.actors.run.parcels import Parcel
from forerun.storage.codec.exceptions import Failure
from forerun.workflows.define.steps import StepInfo


class Order(NamedTuple):
    """Tells a task which step to run, and how to reach the run actor."""

    address: Address
    environment: Environment
    holder: str  # the run actor's name
    number: int  # It tells this task from that actor's others.
    version: str
    reference: str
    name: str
    is_async: bool
    reports_at_once: bool  # that it has begun
    ahead: bool
    info: StepInfo
    checkpoint: bytes | None
    in_handler: bool


class Emitted(NamedTuple):
    """A chunk that the body wrote to a stream."""

    stream: str
    value: bytes


class AbortedHere(NamedTuple):
    """The body aborted one of the run's `Abort`s."""

    position: str
    reason: bytes


class Checkpointed(NamedTuple):
    """Progress that the body has saved for its next attempt."""

    value: bytes


# A dict is a change to the run's attributes.
Write = Emitted | Checkpointed | AbortedHere | dict[str, str | None]


class News(NamedTuple):
    """What the run actor tells a running task."""

    cancelling: bool
    reasons: dict[str, bytes]  # of the attempt's `Abort`s, by position


class Ending(NamedTuple):
    """What a task returns, or raises inside a `StepFailed`."""

    result: bytes | Parcel | Failure | None  # None if it was cancelled
    final: bool
    wait: float | None  # what its error asked for, as with Retry-After
    trace: Any
    writes: list[Write]  # those not yet sent


class StepFailed(Exception):
    """A task whose body raised must raise too, or Ray would show it as finished."""

    def __init__(self, text: str, ending: Ending) -> None:
        super().__init__(text, ending)
        self.text, self.ending = text, ending

    def __str__(self) -> str:
        return self.text
