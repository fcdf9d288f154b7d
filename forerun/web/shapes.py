"""What successful replies hold, for OpenAPI. Handlers send the views' plain data, and build none of these."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from forerun.storage.model.rows import Status

Time = Annotated[float, Field(description="Seconds since the epoch.")]
Value = Annotated[
    Any, Field(description='Any JSON. A large value that is left out is `{"large_value": key}`.')
]


class Error(BaseModel):
    kind: str
    message: str
    traceback: str


class Engine(BaseModel):
    namespace: str
    private: bool
    pid: int | None = Field(description="The process with which a private engine ends.")
    dashboard: str | None


class EngineState(BaseModel):
    engine: Engine | None
    now: Time


class RunSummary(BaseModel):
    id: str
    workflow: str
    status: Status
    detail: str | None = Field(description="What it waits for, or why it stalled, failed or was cancelled.")
    created_at: Time
    updated_at: Time
    ended_at: Time | None
    parent: str | None
    queue: str | None
    version: str


class RunPage(BaseModel):
    runs: list[RunSummary]
    next: str | None


class Wait(BaseModel):
    """Its other fields depend on `kind`. A `hook` has `name` and `token`, and a `suspension` has `id`."""

    model_config = ConfigDict(extra="allow")
    kind: str
    text: str


class Span(BaseModel):
    """Its other fields depend on `kind`. A `step` has `attempts`, `tries` and, once completed, `value`."""

    model_config = ConfigDict(extra="allow")
    kind: Literal["step", "timer", "hook", "suspension", "run", "event"]
    id: str
    name: str
    status: str
    started_at: Time
    ended_at: Time | None


class Message(BaseModel):
    name: str = Field(description="Its hook's.")
    sent_at: Time
    value: Value


class RunDetail(RunSummary):
    result: Value
    error: Error | None
    arguments: Value
    attributes: dict[str, str]
    children: list[RunSummary] = Field(description="The newest ones, of `child_count`.")
    child_count: int
    holder: str | None = Field(description="The name of the run actor that holds it.")
    cancelling: bool
    continued: bool
    retries: int
    forked_from: str | None
    forks: list[RunSummary] = Field(description="The newest 20.")
    streams: dict[str, int] = Field(description="Each stream's number of chunks.")
    engine: Engine | None
    waits: list[Wait]
    timeline: list[Span] = Field(description="The last ones, of `span_count`.")
    span_count: int
    unread: list[Message] = Field(description="The oldest ones, of `unread_count`.")
    unread_count: int = Field(description="How many messages it ended without reading.")


class History(BaseModel):
    format: int
    run_id: str
    events: list[dict[str, Any]] = Field(description="For reading. Each has a `type`.")
    log: str = Field(description="The stored events in base64, for a replay.")
    values: dict[str, str] = Field(description="Large values in base64, by key.")


class OpenSuspension(BaseModel):
    run_id: str
    workflow: str
    id: str
    since: Time
    request: Any
    answer_schema: Any = Field(alias="schema", description="The JSON Schema of a valid answer.")
    fingerprint: str
    cursor: int


class InboxPage(BaseModel):
    suspensions: list[OpenSuspension]
    next: int | None


class CandidateHealth(BaseModel):
    route: str
    key: str
    state: Literal["healthy", "failing", "cooling", "open", "half-open"]
    streak: int
    kind_failures: dict[str, int]
    last_failure: Time | None
    open_until: Time | None
    cooldown_until: Time | None


class RouteHealth(BaseModel):
    candidates: list[CandidateHealth]


class Stored(BaseModel):
    stored: Literal[True]
    pending: bool = Field(False, description="The run's own code has yet to validate it, and may refuse it.")
