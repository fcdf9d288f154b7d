"""Deletes what has grown old: ended runs, the earlier logs of continued ones, and what nothing uses."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from forerun.errors import StoreError
from forerun.storage.admin import queries
from forerun.storage.admin.erasure import (
    ROWS_A_COMMIT,
    RUNS_A_COMMIT,
    Eraser,
    delete_blob,
    erase_replies,
    touched_if_unused,
    within_bytes,
)
from forerun.storage.codec.blobs import code_key
from forerun.storage.db.checksums import read_sealed
from forerun.storage.db.transaction import Transaction, blob_name
from forerun.storage.log import queues, revisions
from forerun.storage.log.store import Store, get_blob
from forerun.storage.model.events import Backlog, Page, unpack_events
from forerun.storage.model.rows import RunRow

# A value is stored before the write that refers to it. One that is newer than this may be about to be used.
GRACE_SECONDS = 3600.0


@dataclass
class Pruned:
    """How much a prune has deleted, or would delete."""

    runs: int = 0
    values: int = 0  # large values
    code_versions: int = 0
    continued_entries: int = 0  # of the earlier logs of runs that have continued as new


def prune(store: Store, older_than: float, dry_run: bool = False) -> Pruned:
    """Deletes the runs that ended more than `older_than` seconds ago, and whatever nothing needs any more."""
    cutoff, eraser, pruned = store.clock() - older_than, Eraser(store), Pruned()
    due = (run for run in _runs(store, "ended_at <= ?", cutoff) if is_due(run, cutoff))
    pruned.runs = sum(1 for _ in due) if dry_run else eraser.delete_runs(due)
    pruned.values = eraser.delete_released_values(wait=True)
    for run in _runs(store, "ended_at IS NULL"):
        pruned.continued_entries += trim(store, run, cutoff, dry_run)
    kept = store.query("SELECT DISTINCT version FROM runs WHERE ended_at IS NULL OR ended_at > ?", (cutoff,))
    names, versions = _ids(store, "blobs"), [version for (version,) in kept]
    if dry_run:
        collected = _would_collect(store, names, versions, cutoff)
    else:
        collected = collect_blobs(store, names, versions)
        forget_queues(store, _ids(store, "queues"))
        store.scrub()
    pruned.code_versions = sum(name.startswith(code_key("")) for name in collected)
    pruned.values += len(collected) - pruned.code_versions
    return pruned


def is_due(run: RunRow, cutoff: float) -> bool:
    """Checks the age in the run's row, since the column that a query found it by has no checksum."""
    return run.ended_at is not None and run.ended_at <= cutoff


def _ids(store: Store, table: str) -> list[str]:
    return [id for (id,) in store.query(f"SELECT id FROM {table}")]


def _runs(store: Store, condition: str, *params: object) -> Iterator[RunRow]:
    sql = f"SELECT number, id, state FROM runs WHERE number > ? AND {condition} ORDER BY number LIMIT ?"
    after = 0
    while rows := store.query(sql, (after, *params, RUNS_A_COMMIT)):
        after = rows[-1][0]
        yield from (run for _, id, state in rows if (run := store.row(RunRow, id, state)))


def forget_queues(store: Store, ids: list[str]) -> None:
    """Deletes those of these queues that are unused. A program may make one for each of its customers."""

    def work(tx: Transaction, ids: list[str]) -> None:
        tx.queues.load(ids)
        for id in ids:
            if (queue := tx.queues.get(id)) and queues.is_unused(queue):
                tx.queues.delete(id)

    for start in range(0, len(ids), RUNS_A_COMMIT):
        store.transact(partial(work, ids=ids[start : start + RUNS_A_COMMIT]))


def trim(store: Store, run: RunRow, cutoff: float, dry_run: bool = False) -> int:
    """Deletes old entries from before the run's current log, which nothing replays."""

    def is_recent(seq: int) -> bool:
        # An earlier run of the id has taken its entries along, so the next one stands in for a missing one.
        sql = "SELECT data FROM log WHERE run_id = ? AND seq >= ? ORDER BY seq LIMIT 1"
        rows = store.query(sql, (run.id, seq))
        if not rows:
            return False
        events = read_sealed(unpack_events, rows[0][0])
        return not events or events[0].at > cutoff  # A damaged entry's age is unknown, so it is kept.

    if not run.base:
        return 0
    ((first,),) = store.query("SELECT min(seq) FROM log WHERE run_id = ?", (run.id,))
    old = range(first or 0, run.base)
    old = old[: bisect_left(old, True, key=is_recent)]
    if old and not dry_run:
        _release_pages(store, run, old)
        _delete_revisions(store, run, old)
        if run.has_calls:
            erase_replies(store, run, old, run.id)
    for start in () if dry_run else old[::RUNS_A_COMMIT]:
        rows = [(run.id, seq) for seq in range(start, min(start + RUNS_A_COMMIT, old.stop))]
        store.transact_politely(lambda tx: tx.db.delete("log", ("run_id", "seq"), rows))  # noqa: B023
    return len(old)


def _release_pages(store: Store, run: RunRow, old: range) -> None:
    """Gives up the backlog pages that only these entries reach, or an endless run would keep every one."""
    seen: set[str] = set()

    def new_pages(seqs: range) -> Iterator[str]:
        events = queries.events_between(store, run.id, seqs.start, seqs.stop)
        for key in (key for each in events if isinstance(each, Backlog) for key in (each.front, each.back)):
            while key and key not in seen:
                seen.add(key)
                yield key
                key = _link_of(store, key)

    # What a damaged entry or page refers to is unknown, so the rest is kept.
    with suppress(StoreError):
        # Later logs reach only pages that the current one does, and new ones.
        for start in range(run.base, run.length, RUNS_A_COMMIT):
            list(new_pages(range(start, min(start + RUNS_A_COMMIT, run.length))))
        for start in old[::RUNS_A_COMMIT]:
            if uses := [
                (run.id, blob_name(store.db, key))
                for key in new_pages(range(start, min(start + RUNS_A_COMMIT, old.stop)))
            ]:
                store.transact(lambda tx: tx.db.delete("blob_uses", ("run_id", "blob_id"), uses))


def _delete_revisions(store: Store, run: RunRow, old: range) -> None:
    """Deletes the series that ended within these entries, but for those that a retry has carried on."""
    sql = "SELECT series FROM revisions WHERE run_id = ? AND retired_at <= ?"
    ended = {series for (series,) in store.query(sql, (run.id, old.stop))} if run.revisions else set()

    def work(tx: Transaction, series: int) -> bool:
        """The row that marks a series as ended goes last, so that a later prune can finish."""
        if (now := tx.runs.get(run.id)) is None or now.created_at != run.created_at:
            return False  # A new run of that id may have a series with this number.
        sql = "SELECT length(data), number FROM revisions WHERE run_id = ? AND series = ?"
        rows = within_bytes(
            tx.db.query(f"{sql} ORDER BY number DESC LIMIT ?", (run.id, series, ROWS_A_COMMIT))
        )
        if is_last := not rows or rows[-1][0] == series:
            revisions.delete_own_blob(tx, run.id, series)
        tx.db.delete("revisions", ("run_id", "series", "number"), [(run.id, series, *row) for row in rows])
        return not is_last

    # What a damaged entry refers to is unknown, so all is kept.
    with suppress(StoreError):
        for start in range(run.base, run.length, RUNS_A_COMMIT) if ended else ():
            events = queries.events_between(store, run.id, start, min(start + RUNS_A_COMMIT, run.length))
            ended -= {each.series for each in revisions.used_by(events)}
        for series in ended:
            while store.transact_politely(partial(work, series=series)):
                pass


def _link_of(store: Store, key: str) -> str:
    """Empty too for a page that an earlier prune has deleted."""
    is_kept = store.query("SELECT 1 FROM blobs WHERE id = ?", (blob_name(store.db, key),))
    return Page.read(partial(get_blob, store), key).link if is_kept else ""


def collect_blobs(store: Store, names: Sequence[str], versions: Sequence[str]) -> list[str]:
    """Deletes those of these that are past their grace and that no run, schedule or version in use needs."""
    stale = store.clock() - GRACE_SECONDS
    return [
        name
        for name in _without_needed_code(store, names, versions)
        for touched_at in touched_if_unused(store, name)
        if touched_at < stale and delete_blob(store, name, touched_at)
    ]


def _would_collect(store: Store, names: Sequence[str], versions: Sequence[str], cutoff: float) -> list[str]:
    """Counts the runs that are past the cutoff as gone. The values that they used have no grace."""
    sql = (
        "SELECT 1 FROM blobs WHERE id = ? AND NOT EXISTS ("
        " SELECT 1 FROM blob_uses LEFT JOIN runs ON runs.id = blob_uses.run_id"
        " WHERE blob_id = blobs.id AND (ended_at IS NULL OR ended_at > ?))"
        " AND NOT EXISTS (SELECT 1 FROM schedule_blobs WHERE blob_id = blobs.id)"
        " AND (touched_at < ? OR EXISTS (SELECT 1 FROM blob_uses WHERE blob_id = blobs.id))"
    )
    stale = store.clock() - GRACE_SECONDS
    return [
        name
        for name in _without_needed_code(store, names, versions)
        if store.query(sql, (name, cutoff, stale))
    ]


def _without_needed_code(store: Store, names: Sequence[str], versions: Sequence[str]) -> list[str]:
    scheduled = [version for (version,) in store.query("SELECT DISTINCT version FROM schedules")]
    needed = {code_key(version) for version in (*versions, *scheduled)}
    return [name for name in names if name not in needed]
