"""The type of each view. They are plain JSON data, which `--json` prints and the HTTP API sends as it is.

The OpenAPI document is made from these, so their names, docstrings and descriptions are public.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from typing_extensions import TypedDict  # Before Python 3.12, pydantic can't read the standard one.

from forerun.storage.model.events import MapStatus
from forerun.storage.model.rows import Status

T = TypeVar("T")
Json = dict[str, Any]


@dataclass(frozen=True)
class Described:
    """A field's description. Pydantic's own `Field` would make every command import pydantic."""

    text: str

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Json:
        return {**handler(schema), "description": self.text}


class _Unlisted:
    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Json:
        from pydantic_core import PydanticOmit

        raise PydanticOmit


def _allows_more_fields(shape: type[T]) -> type[T]:
    shape.__pydantic_config__ = {"extra": "allow"}  # type: ignore[attr-defined]
    return shape


Time = Annotated[float, Described("Seconds since the epoch.")]
Value = Annotated[Any, Described('Any JSON. A large value that is left out is `{"large_value": key}`.')]
# A field that only some kinds of wait or span have. OpenAPI allows these, and doesn't list them.
ByKind = Annotated[T, _Unlisted()]
SpanKind = Literal["step", "timer", "hook", "suspension", "run", "event"]
CircuitState = Literal["healthy", "failing", "cooling", "open", "half-open"]


class Error(TypedDict):
    kind: str
    message: str
    traceback: str


class Engine(TypedDict):
    namespace: str
    private: bool
    pid: Annotated[int | None, Described("The process with which a private engine ends.")]
    dashboard: str | None


class RunSummary(TypedDict):
    id: str
    workflow: str
    status: Status
    detail: Annotated[str | None, Described("What it waits for, or why it stalled, failed or was cancelled.")]
    created_at: Time
    updated_at: Time
    ended_at: Time | None
    parent: str | None
    queue: str | None
    version: str


class RunOutcome(RunSummary):
    result: Value
    error: Error | None


class Question(TypedDict):
    """What an open suspension asks."""

    run_id: str
    id: str
    since: Time
    request: Any
    schema: Annotated[Any, Described("The JSON Schema of a valid answer.")]
    fingerprint: str


class OpenSuspension(Question):
    workflow: str
    cursor: int


class Fault(TypedDict):
    path: Annotated[str, Described("Such as `$.address.city`.")]
    message: str


class RefusedAnswer(TypedDict):
    answer: Any
    faults: list[Fault]
    message: str


class SuspensionState(TypedDict):
    """What has become of a suspension."""

    status: Literal["open", "pending", "answered", "left"]
    answer: Annotated[Any, Described("The accepted answer, or the first of those that await a verdict.")]
    refusal: Annotated[RefusedAnswer | None, Described("If it is open, the last that its code refused.")]


class WaitDetails(TypedDict, total=False):
    id: ByKind[str]
    name: ByKind[str]
    since: ByKind[float]
    due: ByKind[float | None]
    run_id: ByKind[str]
    token: ByKind[str]
    replies: ByKind[bool]
    request: ByKind[Any]
    schema: ByKind[Any]
    fingerprint: ByKind[str]
    error: ByKind[Error | None]
    resources: ByKind[dict[str, float] | None]


@_allows_more_fields
class Wait(WaitDetails):
    """Its other fields depend on `kind`. A `hook` has `name` and `token`, and a `suspension` has `id`."""

    kind: str
    text: str


class StepTry(TypedDict):
    """One attempt of a step. `trace` has the candidates that its routed calls reached."""

    attempt: int
    status: str
    started_at: float
    ended_at: float | None
    error: Error | None
    trace: list[Json]


class SpanDetails(TypedDict, total=False):
    tries: ByKind[list[StepTry]]
    attempts: ByKind[int]
    retry_at: ByKind[float | None]
    unmet: ByKind[dict[str, float]]  # These are the resources that a step needs and no node has.
    value: ByKind[Any]
    due: ByKind[float | None]
    token: ByKind[str]
    replies: ByKind[bool]
    schema: ByKind[Any]
    request: ByKind[Any]
    answer: ByKind[Any]
    run_id: ByKind[str]
    error: ByKind[Error | None]


@_allows_more_fields
class Span(SpanDetails):
    """Its other fields depend on `kind`. A `step` has `attempts`, `tries` and, once completed, `value`."""

    kind: SpanKind
    id: str
    name: str
    status: str
    started_at: Time
    ended_at: Time | None


class Message(TypedDict):
    name: Annotated[str, Described("Its hook's.")]
    sent_at: Time
    value: Value


class MapProgress(TypedDict):
    """How far one `map` has come. A completed one may have failed items, which it has tolerated."""

    id: str
    name: Annotated[str, Described("That of its step or workflow.")]
    status: MapStatus
    total: Annotated[int | None, Described("Null while a generator of items has more to give.")]
    done: Annotated[int, Described("The items that have succeeded.")]
    failed: int
    running: int


class RunDetail(RunOutcome):
    arguments: Value
    attributes: dict[str, str]
    children: Annotated[list[RunSummary], Described("The newest ones, of `child_count`.")]
    child_count: int
    child_statuses: Annotated[dict[str, int], Described("How many children have each status that any has.")]
    caused_by: Annotated[list[RunSummary], Described("The run whose failure failed it, then that one's.")]
    holder: Annotated[str | None, Described("The name of the run actor that holds it.")]
    cancelling: bool
    continued: bool
    retries: int
    forked_from: str | None
    forks: Annotated[list[RunSummary], Described("The newest 20.")]
    streams: Annotated[dict[str, int], Described("Each stream's number of chunks.")]
    engine: Engine | None
    waits: list[Wait]
    maps: Annotated[list[MapProgress], Described("The latest 20, oldest first.")]
    timeline: Annotated[list[Span], Described("The last ones, of `span_count`.")]
    span_count: int
    unread: Annotated[list[Message], Described("The oldest ones, of `unread_count`.")]
    unread_count: Annotated[int, Described("How many messages it ended without reading.")]


class DamagedRun(RunOutcome):
    """What can still be read of a run whose log is damaged."""

    attributes: dict[str, str]
    damaged_entries: list[int]
    events: list[Json]


class History(TypedDict):
    format: int
    run_id: str
    events: Annotated[list[Json], Described("For reading. Each has a `type`.")]
    log: Annotated[str, Described("The stored events in base64, for a replay.")]
    values: Annotated[dict[str, str], Described("Large values in base64, by key.")]


class QueueState(TypedDict):
    """A queue's limits, and how many runs and step attempts it has admitted or keeps waiting."""

    name: str
    paused: bool
    running: int
    waiting: int
    concurrency: int | None
    per_key: int | None
    rate: tuple[int, float] | None


class SavedHealth(TypedDict):
    """A `HealthState`, as the store keeps it."""

    streak: int
    kind_failures: dict[str, int]
    last_failure: Time | None
    open_until: Time | None
    cooldown_until: Time | None


class CandidateHealth(SavedHealth):
    route: str
    key: str
    state: CircuitState
