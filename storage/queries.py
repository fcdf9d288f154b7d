"""Reading the store. Nothing here takes a lock or needs an engine."""

import msgspec

from forerun.storage import streams
from forerun.storage.errors import NotFound, StoreError
from forerun.storage.events import AnyEvent, unpack_events
from forerun.storage.protocol import Chunk, unpack_chunks
from forerun.storage.rows import RunRow, StreamRow, SuspensionRow
from forerun.storage.store import Store
from forerun.storage.transaction import unpack_row

_CHUNK_ROWS_A_READ = 8


def get_run(store: Store, run_id: str) -> RunRow:
    return with_all_streams(store, _run_row(store, run_id))


def with_all_streams(store: Store, run: RunRow) -> RunRow:
    if streams.is_full(run):
        states = store.query("SELECT state FROM streams WHERE run_id = ?", (run.id,))
        rows = (unpack_row(StreamRow, state) for (state,) in states)
        run.streams.update(sorted((row.name, row.length) for row in rows))
    return run


def _run_row(store: Store, run_id: str) -> RunRow:
    for (state,) in store.query("SELECT state FROM runs WHERE id = ?", (run_id,)):
        return unpack_row(RunRow, state)
    raise NotFound(f"there is no run {run_id!r}")


def history(store: Store, run_id: str) -> list[AnyEvent]:
    """The events of the run's current log."""
    run = _run_row(store, run_id)
    return events_between(store, run_id, run.base, run.length)


def events_between(store: Store, run_id: str, start: int, stop: int) -> list[AnyEvent]:
    sql = "SELECT data FROM log WHERE run_id = ? AND seq >= ? AND seq < ? ORDER BY seq"
    entries = store.query(sql, (run_id, start, stop))
    try:
        return [event for (data,) in entries for event in unpack_events(data)]
    except msgspec.DecodeError as error:
        raise StoreError(f"the store is corrupt: the log of {run_id!r} can't be read ({error})") from None


def attributes(store: Store, run_id: str) -> dict[str, str]:
    _run_row(store, run_id)
    return dict(store.query("SELECT name, value FROM attributes WHERE run_id = ? ORDER BY name", (run_id,)))


def open_suspensions(store: Store, run_id: str, limit: int = 1 << 30) -> list[SuspensionRow]:
    sql = "SELECT state FROM suspensions WHERE run_id = ? AND status = ? ORDER BY number LIMIT ?"
    return [unpack_row(SuspensionRow, state) for (state,) in store.query(sql, (run_id, "open", limit))]


def suspension_schema(store: Store, run_id: str, suspension_id: str) -> bytes:
    """Empty if the run has no such suspension."""
    sql, key = "SELECT state FROM suspensions WHERE id = ?", SuspensionRow.key(run_id, suspension_id)
    return next((unpack_row(SuspensionRow, state).wait.schema for (state,) in store.query(sql, (key,))), b"")


def chunks(store: Store, run_id: str, stream: str, start: int) -> list[Chunk]:
    """Some of the stream's chunks, the first of which has the index `start`."""
    sql = "SELECT stop, data FROM chunks WHERE run_id = ? AND stream = ? AND stop > ? ORDER BY stop LIMIT ?"
    rows = store.query(sql, (run_id, stream, start, _CHUNK_ROWS_A_READ))
    found = [chunk for _, data in rows for chunk in unpack_chunks(data)]
    return found[start - rows[-1][0] :] if rows else []


def loads(store: Store) -> dict[str, int]:
    """How many runs each holder has, and how many wait for each pool."""
    sql = "SELECT holder, count(*) FROM runs WHERE ended_at IS NULL AND status = 'running' GROUP BY holder"
    return {holder: count for holder, count in store.query(sql) if holder is not None}


def next_due(store: Store, slots: tuple[int, int]) -> float | None:
    """The earliest time at which something in this shard needs attention."""
    (times,) = store.query(
        "SELECT (SELECT due_at FROM runs WHERE due_at IS NOT NULL AND slot >= ? AND slot < ?"
        " ORDER BY due_at LIMIT 1), (SELECT min(due_at) FROM queues WHERE due_at IS NOT NULL),"
        " (SELECT min(due_at) FROM schedules WHERE due_at IS NOT NULL)",
        slots,
    )
    return min((time for time in times if time is not None), default=None)
