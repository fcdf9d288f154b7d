"""The replies that wrap views, for OpenAPI. Handlers send plain data, and build none of these."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from forerun.client.schedules import ScheduleInfo
from forerun.storage.model.rows import Status
from forerun.views.shapes import CandidateHealth, Engine, OpenSuspension, QueueState, RunSummary, Time


class EngineState(BaseModel):
    engine: Engine | None
    now: Time


class RunPage(BaseModel):
    runs: list[RunSummary]
    next: str | None


class RunCounts(BaseModel):
    counts: dict[Status, int]


class InboxPage(BaseModel):
    suspensions: list[OpenSuspension]
    next: int | None
    total: int = Field(description="How many are open, on all pages.")


class ChunkPage(BaseModel):
    chunks: list[dict[str, Any]] = Field(description="Each is as the data of its server-sent event.")
    abandoned: list[str] = Field(description="Executions whose chunks from before `start` are void.")


class RouteHealth(BaseModel):
    candidates: list[CandidateHealth]


class QueuePage(BaseModel):
    queues: list[QueueState]
    next: str | None


class ScheduleList(BaseModel):
    schedules: list[ScheduleInfo]


class RunIds(BaseModel):
    runs: list[str]


class Reply(BaseModel):
    reply: Any


class State(BaseModel):
    state: Any


class Stored(BaseModel):
    stored: Literal[True]
    pending: bool = Field(False, description="The run's own code has yet to validate it, and may refuse it.")
