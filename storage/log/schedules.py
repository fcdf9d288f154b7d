"""Schedules. A tick starts its run in the commit that moves the schedule on, so each starts one run."""

import logging
from collections.abc import Collection, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice, takewhile
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from msgspec.structs import replace

from forerun.checks import NAME_BYTES, check_name
from forerun.errors import InvalidInput, LimitExceeded, NotFound, StoreError
from forerun.storage.codec.blobs import blob_key
from forerun.storage.db.database import Database
from forerun.storage.db.salvage import REPLACEMENTS, StandIn
from forerun.storage.db.transaction import Rows, Transaction, blob_name
from forerun.storage.log import commands, lifecycle, queues
from forerun.storage.log.store import Store
from forerun.storage.model.queue_limits import hash_of
from forerun.storage.model.requests import OK, Options, QueueLimits, Start
from forerun.storage.model.rows import Row, full_name

logger = logging.getLogger("forerun")

Overlap = Literal["skip", "allow"]
_TICK_FORMAT = "@%Y-%m-%dT%H:%M:%SZ"
_ID_BYTES = NAME_BYTES - len("@2000-01-01T00:00:00Z")
_CLOCK_CHANGE_SECONDS = 7200
BACKFILL_TICKS = 10_000
_TICKS_A_COMMIT = 500
_SPANS_KEPT = 256
# Each schedule has a key in it, which keeps that schedule's ticks, triggers and backfills from overlapping.
_ONE_AT_A_TIME = QueueLimits("forerun.schedules", per_key=1)
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


class Span(NamedTuple):
    """Consecutive ticks that have each had a run, which may since have been pruned."""

    cron: str
    zone: str
    first: float
    until: float  # the tick after the last


class ScheduleRow(Row):
    """A cron schedule, with the start that it repeats at each tick."""

    TABLE = "schedules"
    COLUMNS = ("version", "due_at")

    cron: str
    zone: str
    overlap: Overlap
    start: Start
    due_at: float | None = None  # None while it is paused
    paused: bool = False
    last_run: str | None = None
    skipped: int = 0
    has_chosen_id: bool = False  # Format 1 didn't record it.
    created_at: float = 0.0  # It is part of its queue key, so it never waits for a deleted namesake's runs.
    started: tuple[Span, ...] = ()  # The one that grew last is at the end.

    @property
    def version(self) -> str:
        return self.start.version


class DamagedSchedule(ScheduleRow, StandIn):
    """Stays paused until it is stored again or deleted."""

    @classmethod
    def of(cls, db: Database, id: str) -> "DamagedSchedule":
        ((version,),) = db.query("SELECT version FROM schedules WHERE id = ?", (id,))
        return cls(id, "(damaged)", "UTC", "skip", Start("", ":", version, b"", Options()), paused=True)


REPLACEMENTS[ScheduleRow] = DamagedSchedule.of


def check(id: str, cron: str, zone: str, overlap: str) -> None:
    """Raises `InvalidInput` or `LimitExceeded` unless these make a valid schedule."""
    from cronsim import CronSimError

    if len(check_name(id, "a schedule's id").encode()) > _ID_BYTES:
        raise LimitExceeded(f"a schedule's id can have {_ID_BYTES} bytes, since its runs' ids add the time")
    if overlap not in ("skip", "allow"):
        raise InvalidInput(f"overlap is 'skip' or 'allow': got {overlap!r}")
    try:
        ZoneInfo(check_name(zone, "a time zone"))
    except (KeyError, ValueError, OSError):
        raise InvalidInput(f"{zone!r} is no known time zone. Use a name such as 'Europe/Paris'") from None
    try:
        next(_ticks(check_name(cron, "a cron expression"), zone, 0.0))
    except (CronSimError, StopIteration) as error:
        why = str(error) or "it never matches"
        raise InvalidInput(f"the cron expression {cron!r} is wrong: {why}") from None


def put(store: Store, new: ScheduleRow, references: Collection[str] = ()) -> None:
    """Stores a schedule. One with the same id gets the new code and arguments, and keeps its next tick.

    The same goes for one that was stored under another default id of the workflow with these `references`.
    """

    def work(tx: Transaction) -> None:
        schedules = tx.table(ScheduleRow)
        row = replace(
            new, due_at=_next_tick(new, tx.now), start=_without_limits(new.start), created_at=tx.now
        )
        if queue := new.start.options.queue:
            queues.set_limits(tx, queue)
        old = schedules.get(new.id)
        for twin in _under_other_default_ids(schedules, new.id, references):
            old = old or twin
            schedules.delete(twin.id)
            _drop_values(tx, twin.id)
        if old and not isinstance(old, StandIn):
            row.paused, row.last_run, row.skipped = old.paused, old.last_run, old.skipped
            row.created_at, row.started = old.created_at, old.started
            if old.paused or (old.cron, old.zone) == (new.cron, new.zone):
                row.due_at = old.due_at
        _drop_values(tx, new.id)
        if key := blob_key(new.start.args):
            tx.db.insert("schedule_blobs", ("id", "blob_id"), [(new.id, blob_name(tx.db, key))])
        schedules.put(row)

    store.transact(work)


def _under_other_default_ids(
    schedules: Rows[ScheduleRow], id: str, references: Collection[str]
) -> list[ScheduleRow]:
    """In format 1 the default id was the function's name alone."""
    ids = {name for each in references for name in (each.partition(":")[2], full_name(each))} - {id}
    rows = filter(None, map(schedules.get, sorted(ids)))
    return [row for row in rows if not row.has_chosen_id and row.start.workflow in references]


def _without_limits(start: Start) -> Start:
    """A tick must not bring back limits that have been changed since the schedule was stored."""
    queue = start.options.queue
    return replace(start, options=replace(start.options, queue=QueueLimits(queue.name))) if queue else start


def set_paused(store: Store, id: str, paused: bool) -> None:
    """Ticks that pass while it is paused never run."""

    def work(tx: Transaction) -> None:
        row = _existing(schedules := tx.table(ScheduleRow), id)
        if row.paused != paused:
            _check_whole(row)
            row.paused, row.due_at = paused, None if paused else _next_tick(row, tx.now)
            schedules.put(row)

    store.transact(work)


def delete(store: Store, id: str) -> None:
    """Deletes the schedule. The runs that it has started go on."""

    def work(tx: Transaction) -> None:
        _existing(schedules := tx.table(ScheduleRow), id)
        schedules.delete(id)
        _drop_values(tx, id)

    store.transact(work)


def get(store: Store, id: str) -> ScheduleRow:
    """Raises `NotFound` if there is no such schedule."""
    for row in store.rows(ScheduleRow, "id = ?", id):
        return row
    raise _unknown(id)


def id_for(store: Store, name: str) -> str:
    """A schedule's id, or else the name of a function that has the only default id to end with it."""
    if store.query("SELECT 1 FROM schedules WHERE id = ?", (name,)):
        return name
    rows = (get(store, id) for id in ids(store) if id.endswith(f".{name}"))
    found = [row.id for row in rows if not row.has_chosen_id and row.start.workflow.endswith(f":{name}")]
    if len(found) > 1:
        raise NotFound(f"there is no schedule {name!r}. Name one of {', '.join(found)}")
    if not found:
        raise _unknown(name)
    return found[0]


def ids(store: Store) -> list[str]:
    """The ids of all schedules, sorted."""
    return [id for (id,) in store.query("SELECT id FROM schedules ORDER BY id")]


def fire_due(tx: Transaction) -> None:
    """Starts a run for each schedule that is due. Of several missed ticks, only the latest runs."""
    schedules = tx.table(ScheduleRow)
    for row in schedules.where("due_at <= ? ORDER BY due_at", tx.now):
        if row.due_at is None or row.due_at > tx.now:
            schedules.rewrite(row)
            continue
        schedules.put(row)
        try:
            tick, row.due_at = _latest_and_next(row, row.due_at, tx.now)
        except ZoneInfoNotFoundError:  # raising would fail every sweep, and so stop all timers
            logger.error("the schedule %r is paused: this machine has no time zone %r", row.id, row.zone)
            row.paused, row.due_at = True, None
            continue
        run_id, overlaps = _tick_id(row, tick), row.overlap == "skip" and _is_under_way(tx, row)
        if not overlaps and commands.perform(tx, _start(tx, row, run_id, tick)) is OK:
            row.last_run = run_id
            _remember(row, Span(row.cron, row.zone, tick, row.due_at or tick + 1))
        else:
            row.skipped += 1


def trigger(store: Store, id: str, key: str | None = None) -> str:
    """Starts a run now, also if the schedule is paused, and returns its id. The next tick stays as it is."""

    def work(tx: Transaction) -> str:
        row = _check_whole(_existing(schedules := tx.table(ScheduleRow), id))
        if key is None:
            run_id = _unused_trigger_id(tx, row)
        elif tx.runs.get(run_id := f"{row.id}@{hash_of(key)[:20]}"):
            return run_id
        lifecycle.start(tx, _start(tx, row, run_id, tx.now))
        if not _is_under_way(tx, row):
            row.last_run = run_id
            schedules.put(row)
        return run_id

    return store.transact(work)


def backfill(store: Store, id: str, start: float, end: float) -> list[str]:
    """Starts a run for each past tick from `start` to `end` that never had one.

    Returns the ids of all those ticks' runs that exist. It takes several commits, and a repeat finishes one
    that was cut short.
    """
    row, end = _check_whole(get(store, id)), min(end, store.clock())
    due = takewhile(lambda tick: tick <= end, _ticks(row.cron, row.zone, start - 1)) if start <= end else ()
    ticks = list(islice((tick for tick in due if tick >= start), BACKFILL_TICKS + 1))
    if len(ticks) > BACKFILL_TICKS:
        raise LimitExceeded(
            f"a backfill can have {BACKFILL_TICKS:,} ticks, and this has more. Split its range"
        )

    def work(tx: Transaction, ticks: list[float]) -> list[str]:
        present = _check_whole(_existing(schedules := tx.table(ScheduleRow), id))
        tx.runs.load(run_ids := [_tick_id(row, tick) for tick in ticks])
        for run_id, tick in zip(run_ids, ticks, strict=True):
            if not tx.runs.get(run_id) and not _was_started(present, tick):
                lifecycle.start(tx, _start(tx, present, run_id, tick))
        _remember(present, Span(row.cron, row.zone, ticks[0], _next_tick(row, ticks[-1]) or ticks[-1] + 1))
        schedules.put(present)
        return [run_id for run_id in run_ids if tx.runs.get(run_id)]

    batches = (ticks[at : at + _TICKS_A_COMMIT] for at in range(0, len(ticks), _TICKS_A_COMMIT))
    return [run_id for batch in batches for run_id in store.transact_politely(partial(work, ticks=batch))]


def _remember(row: ScheduleRow, new: Span) -> None:
    """Joins the span with those that it touches, so that a schedule which skips no tick has only one."""
    others = []
    for old in row.started:
        if (old.cron, old.zone) == (new.cron, new.zone) and old.first <= new.until and new.first <= old.until:
            new = new._replace(first=min(old.first, new.first), until=max(old.until, new.until))
        else:
            others.append(old)
    row.started = (*others, new)[-_SPANS_KEPT:]


def _was_started(row: ScheduleRow, tick: float) -> bool:
    """A span may be of an earlier expression, which had other ticks."""
    return any(
        next((each for each in _ticks(span.cron, span.zone, tick - 1) if each >= tick), None) == tick
        for span in row.started
        if span.first <= tick < span.until
    )


def beside_its_source(options: Options, fork_id: str) -> Options:
    """For the fork of an unfinished run. That may be stalled for good, so the fork must not wait its turn."""
    is_scheduled = options.queue and options.queue.name == _ONE_AT_A_TIME.name
    return replace(options, key_hash=hash_of(fork_id)) if is_scheduled else options


def _start(tx: Transaction, row: ScheduleRow, run_id: str, at: float) -> Start:
    options = replace(row.start.options, tick=datetime.fromtimestamp(at, ZoneInfo(row.zone)).isoformat())
    if options.queue:  # A schedule of format 1 still has limits, for a queue that is gone.
        options = replace(options, queue=queues.ensure(tx, options.queue).limits)
        row.start = _without_limits(row.start)
    elif row.overlap == "skip":
        options = replace(options, queue=_ONE_AT_A_TIME, key_hash=hash_of(f"{row.created_at}/{row.id}"))
    return replace(row.start, run_id=run_id, options=options)


def _tick_id(row: ScheduleRow, tick: float) -> str:
    return row.id + datetime.fromtimestamp(tick, UTC).strftime(_TICK_FORMAT)


def _unused_trigger_id(tx: Transaction, row: ScheduleRow) -> str:
    """It is as long as a tick's id, and never the same as one."""
    at = datetime.fromtimestamp(tx.now, UTC)
    while tx.runs.get(run_id := f"{row.id}@{at:%Y%m%dT%H%M%S}.{at.microsecond // 1000:03}Z"):
        at += timedelta(milliseconds=1)
    return run_id


def _is_under_way(tx: Transaction, row: ScheduleRow) -> bool:
    last = tx.runs.get(row.last_run) if row.last_run else None
    return last is not None and last.outcome is None


def _ticks(cron: str, zone: str, after: float, reverse: bool = False) -> Iterator[float]:
    from cronsim import CronSim

    cron = _SHORTHANDS.get(cron, cron)
    return (
        tick.timestamp() for tick in CronSim(cron, datetime.fromtimestamp(after, ZoneInfo(zone)), reverse)
    )


def _next_tick(row: ScheduleRow, now: float) -> float | None:
    return next((tick for tick in _ticks(row.cron, row.zone, now) if tick > now), None)


def _latest_and_next(row: ScheduleRow, due: float, now: float) -> tuple[float, float | None]:
    """Counts forward from a tick, since a time in a repeated hour doesn't say whether its tick has run."""
    latest = since = due
    if now - due > _CLOCK_CHANGE_SECONDS:
        since = max(due, next(_ticks(row.cron, row.zone, now, reverse=True)) - _CLOCK_CHANGE_SECONDS)
    for tick in _ticks(row.cron, row.zone, since):
        if tick > now:
            return latest, tick
        latest = max(latest, tick)
    return latest, None


def _existing(schedules: Rows[ScheduleRow], id: str) -> ScheduleRow:
    if (row := schedules.get(id)) is None:
        raise _unknown(id)
    return row


def _check_whole(row: ScheduleRow) -> ScheduleRow:
    if isinstance(row, StandIn):
        raise StoreError(f"the row of the schedule {row.id!r} is damaged. Start the schedule again")
    return row


def _unknown(id: str) -> NotFound:
    return NotFound(f"there is no schedule {id!r}")


def _drop_values(tx: Transaction, id: str) -> None:
    tx.db.delete("schedule_blobs", ("id",), [(id,)])
