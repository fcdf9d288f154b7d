"""What a run's row says about it."""

from dataclasses import dataclass

from forerun.storage.model.rows import RunRow, Status


@dataclass(frozen=True)
class RunInfo:
    """A run at one moment, as `Run.info` gives it. Times are seconds since the epoch."""

    id: str
    workflow: str
    status: Status
    detail: str  # This says what it waits for, or why it stalled, failed or was cancelled.
    created_at: float
    updated_at: float
    ended_at: float | None
    parent: str | None
    queue: str | None
    version: str


def info_of(run: RunRow) -> RunInfo:
    detail = run.detail
    if outcome := run.outcome:
        detail = f"{outcome.failure.kind}: {outcome.failure.message}" if outcome.failure else outcome.reason
    times = run.created_at, run.updated_at, run.ended_at
    return RunInfo(run.id, run.name, run.status, detail, *times, run.parent, run.queue, run.version)
