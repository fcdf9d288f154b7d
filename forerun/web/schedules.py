"""Lists, pauses and resumes schedules, and starts their runs by hand."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, Path, Query

from forerun.client.schedules import Schedule, ScheduleInfo, get_schedule, list_schedules
from forerun.client.setup import current
from forerun.inputs import read_time_in
from forerun.storage.admin import queries
from forerun.views import reports, shapes
from forerun.web import pages
from forerun.web.parameters import Key, segment
from forerun.web.replies import JsonReply

router = APIRouter(prefix="/api/schedules", tags=["schedules"])


def _schedule(id: Annotated[str, Path(description="The schedule's id, percent-encoded.")]) -> Schedule:
    return get_schedule(segment(id))


Named = Annotated[Schedule, Depends(_schedule)]


@router.get("", response_model=pages.ScheduleList)
def schedules() -> JsonReply:
    """All `schedules`, by id."""
    return JsonReply({"schedules": msgspec.to_builtins([each.describe() for each in list_schedules()])})


@router.post("/{id}/pause", response_model=ScheduleInfo)
def pause_schedule(schedule: Named) -> JsonReply:
    """Its ticks start no runs until it is resumed."""
    schedule.pause()
    return JsonReply(msgspec.to_builtins(schedule.describe()))


@router.post("/{id}/resume", response_model=ScheduleInfo)
def resume_schedule(schedule: Named) -> JsonReply:
    """It goes on from its next tick."""
    schedule.resume()
    return JsonReply(msgspec.to_builtins(schedule.describe()))


@router.post("/{id}/trigger", status_code=201, response_model=shapes.RunSummary)
def trigger(schedule: Named, key: Key = None) -> JsonReply:
    """Starts one more run now."""
    return JsonReply(reports.summary(current().access.call(queries.get_run, schedule.trigger(key).id)), 201)


@router.post("/{id}/backfill", status_code=201, response_model=pages.RunIds)
def backfill(
    schedule: Named,
    start: Annotated[str, Query(description="Without an offset, a time is in the schedule's zone.")],
    end: Annotated[str, Query(description="The last time to include. By default it is now.")] = "0s",
) -> JsonReply:
    """Starts a run for each past tick in the range that never had one. `runs` has all that exist."""
    zone = schedule.describe().tz
    runs = schedule.backfill(read_time_in(start, zone), read_time_in(end, zone))
    return JsonReply({"runs": [run.id for run in runs]}, 201)
