"""Reading the store. Nothing here takes a lock or needs an engine."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from forerun.errors import NotFound, StoreError
from forerun.storage.codec import blobs
from forerun.storage.db.checksums import read_sealed
from forerun.storage.log import revisions, streams
from forerun.storage.log.store import Store, get_blob, get_value
from forerun.storage.model import run_states
from forerun.storage.model.events import AnyEvent, Message, unpack_events
from forerun.storage.model.messages import Chunk, unpack_chunks
from forerun.storage.model.rows import (
    BEING_DELETED,
    STATE,
    ExecutionRow,
    LatestRow,
    RunRow,
    StreamRow,
    SuspensionRow,
)
from forerun.storage.model.unread import Unread

T = TypeVar("T")
_CHUNK_ROWS_A_READ = 8


def get_run(store: Store, run_id: str) -> RunRow:
    """The run's row, with the lengths of all its streams. Raises `NotFound`."""
    return with_all_streams(store, _run_row(store, run_id))


def with_all_streams(store: Store, run: RunRow) -> RunRow:
    """Adds the streams that overflowed from the row. The result must not be saved."""
    if streams.OVERFLOW.may_have_rows(run):
        rows = store.rows(StreamRow, "run_id = ?", run.id)
        run.streams.update(sorted((row.name, row.length) for row in rows))
    return run


def _run_row(store: Store, run_id: str) -> RunRow:
    for run in store.rows(RunRow, "id = ?", run_id):
        if run.ended_at != BEING_DELETED:
            return run
    raise NotFound(f"there is no run {run_id!r}")


def generations(store: Store, run_ids: list[str]) -> list[int]:
    """Each id's generation. That of an id with no run is 0, as its first run's will be."""
    found = {run.id: run.generation for run in store.rows_by_id(RunRow, run_ids)}
    return [found.get(id, 0) for id in run_ids]


def read_run(store: Store, run_id: str, read: Callable[[RunRow], T]) -> T:
    """Reads from the run's row and log. It starts over if the id goes on meanwhile, as the log then moves."""
    run = get_run(store, run_id)
    while True:
        before = run.generation
        try:
            found = read(run)
        except Exception:
            if (run := get_run(store, run_id)).generation == before:
                raise
        else:
            if (run := get_run(store, run_id)).generation == before:
                return found


def history(store: Store, run_id: str) -> list[AnyEvent]:
    """The events of the run's current log."""

    def read(run: RunRow) -> list[AnyEvent]:
        return with_small_values(store, run_id, events_between(store, run_id, run.base, run.length))

    return read_run(store, run_id, read)


def with_small_values(store: Store, run_id: str, events: list[AnyEvent]) -> list[AnyEvent]:
    """The events with each value that a log could have held in the place of its reference."""

    def whole(event: AnyEvent) -> AnyEvent:
        data = getattr(event, field := revisions.field_of(event), b"")
        value = small_value(store, run_id, data)
        return event if value is data else replace(event, **{field: value})

    return [whole(event) for event in events]


def small_value(store: Store, run_id: str, data: bytes) -> bytes:
    """The content of a revision that is not a large value. Other data is returned as it is."""
    revision = blobs.revision_in(data)
    is_small = revision and revision.size <= blobs.INLINE_BYTES and not blobs.blob_keys(data)
    return blobs.expand(data, partial(get_value, store, run_id)) if is_small else data


def events_between(store: Store, run_id: str, start: int, stop: int) -> list[AnyEvent]:
    """The events of the entries from `start` up to `stop`. Raises `StoreError` if one is damaged."""
    events = []
    for seq, entry in entries_between(store, run_id, start, stop).items():
        if entry is None:
            raise StoreError(f"the store is corrupt: entry {seq} of the log of {run_id!r} is damaged")
        events += entry
    return events


def entries_between(store: Store, run_id: str, start: int, stop: int) -> dict[int, list[AnyEvent] | None]:
    """In order, by number. A damaged one is None."""
    sql = "SELECT seq, data FROM log WHERE run_id = ? AND seq >= ? AND seq < ? ORDER BY seq"
    return {seq: read_sealed(unpack_events, data) for seq, data in store.query(sql, (run_id, start, stop))}


def attributes(store: Store, run_id: str) -> dict[str, str]:
    """The run's attributes, sorted by name."""
    _run_row(store, run_id)
    return dict(store.query("SELECT name, value FROM attributes WHERE run_id = ? ORDER BY name", (run_id,)))


def state(store: Store, run_id: str) -> bytes | None:
    """The run's latest state, or None if it has set none."""
    tried = None
    while True:
        rows = store.rows(LatestRow, "id = ?", LatestRow.key(run_id, STATE))
        _run_row(store, run_id)
        try:
            return blobs.expand(rows[0].value, partial(get_value, store, run_id)) if rows else None
        except StoreError:  # A newer state may have taken away what this one refers to.
            if tried == (tried := rows[0].value):
                raise


def unread_messages(store: Store, run_id: str) -> list[Message]:
    """Oldest first."""

    def read(run: RunRow) -> list[Message]:
        unread = Unread(events_between(store, run_id, run.base, run.length), run.is_superseded)
        return list(unread.messages(partial(get_blob, store)))

    return read_run(store, run_id, read)


def open_suspensions(store: Store, run_id: str, limit: int = 1 << 30) -> list[SuspensionRow]:
    """The run's unanswered suspensions, oldest first."""
    return store.rows(
        SuspensionRow, "run_id = ? AND status = ? ORDER BY number LIMIT ?", run_id, "open", limit
    )


def chunks(store: Store, run_id: str, stream: str, start: int) -> list[Chunk]:
    """Some of the stream's chunks, the first of which has the index `start`."""
    sql = "SELECT stop, data FROM chunks WHERE run_id = ? AND stream = ? AND stop > ? ORDER BY stop LIMIT ?"
    found: list[Chunk] = []
    for stop, data in store.query(sql, (run_id, stream, start, _CHUNK_ROWS_A_READ)):
        some, index = read_sealed(unpack_chunks, data), start + len(found)
        if some is None or stop - len(some) > index:
            if found:  # The reader gets what is sound first, and meets the damage at its next read.
                break
            raise StoreError(
                f"the store is corrupt: the stream {stream!r} of {run_id!r} is damaged at chunk {index}"
            )
        found += some[index - stop :]
    return found


class StreamBatch(NamedTuple):
    """Some chunks, and which executions were running or abandoned when the log had that length."""

    chunks: list[Chunk]
    running: set[str]
    abandoned: set[str]
    log_length: int


def stream_batch(store: Store, run_id: str, stream: str, start: int, also: set[str] | None) -> StreamBatch:
    """Tells of the chunks' own executions and of those in `also`. If that is None, of all the run's."""
    found = chunks(store, run_id, stream, start)
    # The run is read between the two. So it is no older than a chunk, and an execution that it shows to have
    # lost its hold can't complete after its row is read.
    run = _run_row(store, run_id)
    if also is None:
        rows = store.rows(ExecutionRow, "run_id = ?", run_id)
    else:
        ids = [ExecutionRow.new(run_id, name).id for name in also.union(each.execution for each in found)]
        rows = list(store.rows_by_id(ExecutionRow, ids))
    running = {row.execution for row in rows if row.is_running(run)}
    return StreamBatch(found, running, {row.execution for row in rows} - running, run.length)


class Loads(NamedTuple):
    """How many runs each holder has, and how many are backlogged for each pool."""

    held: dict[str, int]
    backlogged: dict[str, int]


def loads(store: Store) -> Loads:
    """Counts the runs that have a holder or wait for one."""
    sql = "SELECT holder, count(*) FROM runs WHERE ended_at IS NULL AND status = 'running' GROUP BY holder"
    found = Loads({}, {})
    for holder, count in store.query(sql):
        if holder is None:
            continue
        if (pool := run_states.pool_of_backlog(holder)) is None:
            found.held[holder] = count
        else:
            found.backlogged[pool] = count
    return found
