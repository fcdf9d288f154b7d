"""Schedules, from Python."""

from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Generic, ParamSpec, Protocol
from zoneinfo import ZoneInfo

from forerun.actors.cluster.address import Address
from forerun.checks import check_name
from forerun.client.operations import (
    AsStep,
    ClientCall,
    Method,
    Operation,
    call_store,
    function,
    list_from_store,
    outside_workflow,
)
from forerun.client.runs import Run
from forerun.client.setup import ClientConfig, Mode, mode_for
from forerun.client.transport.in_workflow import InWorkflow
from forerun.errors import InvalidInput, StoreError
from forerun.storage.log import schedules
from forerun.storage.log.schedules import Overlap, ScheduleRow
from forerun.storage.model.requests import Start
from forerun.workflows.define.retry import Retry
from forerun.workflows.define.steps import Step, step_info

P = ParamSpec("P")


@dataclass(frozen=True)
class ScheduleInfo:
    """A schedule's settings and progress, as `Schedule.describe` gives them."""

    id: str
    workflow: str
    cron: str
    tz: str
    overlap: Overlap
    paused: bool
    next_tick: datetime | None
    last_run: str | None
    skipped: int  # This counts ticks that started no run, because the last one was still under way.


class Schedule:
    """A handle on a stored schedule, which starts a workflow at each tick of a cron expression."""

    def __init__(self, id: str, address: Address | None = None) -> None:
        self.id = id
        self._address = address

    def __repr__(self) -> str:
        return f"Schedule({self.id!r})"

    @Method
    def describe(self) -> Operation[ScheduleInfo]:
        """Its settings, its next tick and its last run."""
        row = yield from call_store(mode_for(self._address), schedules.get, self.id)
        tick = None if row.due_at is None else datetime.fromtimestamp(row.due_at, ZoneInfo(row.zone))
        name = row.start.workflow.partition(":")[2]
        return ScheduleInfo(
            row.id, name, row.cron, row.zone, row.overlap, row.paused, tick, row.last_run, row.skipped
        )

    @Method
    def pause(self) -> Operation[None]:
        """Starts no more runs until `resume`. Those under way go on."""
        yield from call_store(mode_for(self._address), schedules.set_paused, self.id, True)

    @Method
    def resume(self) -> Operation[None]:
        """Goes on from the next tick. Those that passed meanwhile never run."""
        yield from call_store(mode_for(self._address), schedules.set_paused, self.id, False)

    @Method
    def trigger(self, key: str | None = None) -> Operation[Run[Any]]:
        """Starts one more run now, also while it is paused. A repeated `key` gives the same run."""
        key = None if key is None else check_name(key, "a key")
        if isinstance(client := mode_for(self._address), InWorkflow):
            return Run((yield AsStep(_TRIGGER, (self.id, key))))
        run_id = yield from call_store(client, schedules.trigger, self.id, key)
        yield client.start
        return Run(run_id, client.address)

    @Method
    def backfill(self, start: datetime, end: datetime) -> Operation[list[Run[Any]]]:
        """The run of each past tick from `start` to `end`, both included.

        A tick that never had a run gets one. One whose run has been pruned or deleted is left out.
        """
        since, until = _timestamp(start, "start"), _timestamp(end, "end")
        if since > until:
            raise InvalidInput(f"a backfill's start, {start}, is after its end, {end}")
        if isinstance(client := mode_for(self._address), InWorkflow):
            return [Run(id) for id in (yield AsStep(_BACKFILL, (self.id, start, end)))]
        ids = yield from call_store(client, schedules.backfill, self.id, since, until)
        yield client.start
        return [Run(id, client.address) for id in ids]

    @Method
    def delete(self) -> Operation[None]:
        """Removes the schedule. Runs that it has started go on."""
        yield from call_store(mode_for(self._address), schedules.delete, self.id)


def _timestamp(time: datetime, what: str) -> float:
    if not isinstance(time, datetime) or time.utcoffset() is None or time.timestamp() < 0:
        raise InvalidInput(f"a backfill's {what} is a datetime with a time zone, from 1970 on: got {time!r}")
    return time.timestamp()


class _Startable(Protocol):
    """What a schedule needs of its `Workflow`."""

    _config: ClientConfig | None

    @property
    def full_name(self) -> str: ...

    @property
    def references(self) -> tuple[str, ...]: ...

    def request(self, mode: Mode, args: Any, kwargs: Any, *, outline: bool) -> Operation[Start]: ...


class Cron(Generic[P]):
    """A schedule that `start` has yet to store."""

    def __init__(
        self, workflow: _Startable, expression: str, id: str | None, tz: str, overlap: Overlap
    ) -> None:
        is_chosen = id is not None
        id = workflow.full_name if id is None else id
        schedules.check(id, expression, tz, overlap)
        self._workflow = workflow
        self._row = partial(ScheduleRow, id, expression, tz, overlap, has_chosen_id=is_chosen)

    @property
    def start(self) -> ClientCall[P, Schedule]:
        """Stores the schedule, replacing one with the same id."""
        return ClientCall(self._start)

    def _start(self, /, *args: Any, **kwargs: Any) -> Operation[Schedule]:
        client = outside_workflow(mode_for(self._workflow._config))
        row = self._row((yield from self._workflow.request(client, args, kwargs, outline=False)))
        yield from call_store(
            client, schedules.put, row, () if row.has_chosen_id else self._workflow.references
        )
        yield client.start
        return Schedule(row.id, client.address)


@function
def list_schedules() -> Operation[list[Schedule]]:
    """A handle on each of the store's schedules."""
    client = outside_workflow(mode_for())
    ids = yield from list_from_store(client, schedules.ids)
    return [Schedule(id, client.address) for id in ids]


@function
def get_schedule(id: str) -> Operation[Schedule]:
    """A handle on the schedule with this id. Raises `NotFound` if there is none."""
    check_name(id, "a schedule's id")
    if isinstance(client := mode_for(), InWorkflow):
        return Schedule((yield AsStep(_GET, (id,))))
    id = yield from call_store(client, schedules.id_for, id)
    return Schedule(id, client.address)


# A workflow makes these calls as steps. Their names are stored, and repeating one starts no second run.


async def _get(id: str) -> str:
    return (await get_schedule.aio(id)).id


async def _trigger(id: str, key: str | None) -> str:
    return (await Schedule(id).trigger.aio(step_info().idempotency_key if key is None else key)).id


async def _backfill(id: str, start: datetime, end: datetime) -> list[str]:
    return [run.id for run in await Schedule(id).backfill.aio(start, end)]


_step = partial(Step[Any, Any], retry=Retry(on=StoreError))
_GET = _step(_get, name="get_schedule")
_TRIGGER = _step(_trigger, name="Schedule.trigger")
_BACKFILL = _step(_backfill, name="Schedule.backfill")
