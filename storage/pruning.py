"""Deletes ended runs, and what only they used. It works in small commits, beside a live engine."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from forerun.storage import queries, queues
from forerun.storage.blobs import code_key
from forerun.storage.checksums import read_sealed
from forerun.storage.errors import StoreError
from forerun.storage.events import Backlog, Page, unpack_events
from forerun.storage.rows import RunRow
from forerun.storage.store import Store, get_blob
from forerun.storage.transaction import Transaction

# A value is stored before the write that refers to it. One that is newer than this may be about to be used.
GRACE_SECONDS = 3600.0
_RUNS_A_COMMIT = 200
_ROWS_A_COMMIT = 20_000  # of logs and streams, unless one run has more
_RUN_TABLES = ("log", "chunks", "streams", "attributes", "tokens", "write_keys", "suspensions", "blob_uses")


@dataclass
class Pruned:
    runs: int = 0
    values: int = 0  # large values
    code_versions: int = 0
    continued_entries: int = 0  # of the earlier logs of runs that have continued as new


def prune(store: Store, older_than: float, dry_run: bool = False) -> Pruned:
    now, pruned = store.clock(), Pruned()
    cutoff = now - older_than
    for ids in _batches(store, _runs(store, "ended_at <= ?", cutoff)):
        pruned.runs += len(ids) if dry_run else store.transact(partial(_delete_runs, ids=ids, cutoff=cutoff))
    for run in _runs(store, "ended_at IS NULL"):
        pruned.continued_entries += _trim(store, run, cutoff, dry_run) if run.base else 0
    if not dry_run:
        _forget_queues(store)
    for key in _unused_blobs(store, cutoff, now - GRACE_SECONDS):
        if dry_run or store.transact(partial(_delete_blob, key=key, untouched_since=now - GRACE_SECONDS)):
            is_code = key.startswith(code_key(""))
            pruned.code_versions += is_code
            pruned.values += not is_code
    return pruned


def _runs(store: Store, condition: str, *params: object) -> Iterator[RunRow]:
    sql = f"SELECT number, id, state FROM runs WHERE number > ? AND {condition} ORDER BY number LIMIT ?"
    after = 0
    while rows := store.query(sql, (after, *params, _RUNS_A_COMMIT)):
        after = rows[-1][0]
        yield from (run for _, id, state in rows if (run := store.row(RunRow, id, state)))


def _batches(store: Store, runs: Iterator[RunRow]) -> Iterator[list[str]]:
    ids: list[str] = []
    rows = 0
    for run in runs:
        own = run.length + sum(queries.with_all_streams(store, run).streams.values())
        if ids and (len(ids) == _RUNS_A_COMMIT or rows + own > _ROWS_A_COMMIT):
            yield ids
            ids, rows = [], 0
        ids.append(run.id)
        rows += own
    if ids:
        yield ids


def _delete_runs(tx: Transaction, ids: list[str], cutoff: float) -> int:
    tx.runs.load(ids)
    ended = [
        (id,)
        for id in ids
        if (run := tx.runs.get(id)) and run.ended_at is not None and run.ended_at <= cutoff
    ]
    for (id,) in ended:
        tx.runs.delete(id)
    for table in _RUN_TABLES if ended else ():
        tx.db.delete(table, ("run_id",), ended)
    return len(ended)


def _forget_queues(store: Store) -> None:
    """A program may name a queue for each of its customers."""

    def work(tx: Transaction, ids: list[str]) -> None:
        tx.queues.load(ids)
        for id in ids:
            if (queue := tx.queues.get(id)) and queues.is_unused(queue, tx.now):
                tx.queues.delete(id)

    ids = [id for (id,) in store.query("SELECT id FROM queues")]
    for start in range(0, len(ids), _RUNS_A_COMMIT):
        store.transact(partial(work, ids=ids[start : start + _RUNS_A_COMMIT]))


def _trim(store: Store, run: RunRow, cutoff: float, dry_run: bool) -> int:
    """Deletes old entries from before the run's current log, which nothing replays."""

    def is_recent(seq: int) -> bool:
        rows = store.query("SELECT data FROM log WHERE run_id = ? AND seq = ?", (run.id, seq))
        if not rows:
            return False
        events = read_sealed(unpack_events, rows[0][0])
        return not events or events[0].at > cutoff  # A damaged entry's age is unknown, so it is kept.

    ((first,),) = store.query("SELECT min(seq) FROM log WHERE run_id = ?", (run.id,))
    old = range(first or 0, run.base)
    old = old[: bisect_left(old, True, key=is_recent)]
    if old and not dry_run:
        _release_pages(store, run, old)
    for start in () if dry_run else old[::_RUNS_A_COMMIT]:
        rows = [(run.id, seq) for seq in range(start, min(start + _RUNS_A_COMMIT, old.stop))]
        store.transact(lambda tx: tx.db.delete("log", ("run_id", "seq"), rows))  # noqa: B023
    return len(old)


def _release_pages(store: Store, run: RunRow, old: range) -> None:
    """Gives up the backlog pages that only these entries reach, or an endless run would keep every one."""
    seen: set[str] = set()

    def new_pages(seqs: range) -> Iterator[str]:
        sql = "SELECT data FROM log WHERE run_id = ? AND seq >= ? AND seq < ?"
        for (data,) in store.query(sql, (run.id, seqs.start, seqs.stop)):
            events = read_sealed(unpack_events, data)
            if events is None:
                raise StoreError(f"the log of the run {run.id!r} is damaged")
            for key in (
                key for each in events if isinstance(each, Backlog) for key in (each.front, each.back)
            ):
                while key and key not in seen:
                    seen.add(key)
                    yield key
                    key = _link_of(store, key)

    # What a damaged entry or page refers to is unknown, so the rest is kept.
    with suppress(StoreError):
        # Later logs reach only pages that the current one does, and new ones.
        list(new_pages(range(run.base, run.base + 1)))
        for start in old[::_RUNS_A_COMMIT]:
            if uses := [
                (run.id, key) for key in new_pages(range(start, min(start + _RUNS_A_COMMIT, old.stop)))
            ]:
                store.transact(lambda tx: tx.db.delete("blob_uses", ("run_id", "blob_id"), uses))


def _link_of(store: Store, key: str) -> str:
    """Empty too for a page that an earlier prune has deleted."""
    is_kept = store.query("SELECT 1 FROM blobs WHERE id = ?", (key,))
    return Page.read(partial(get_blob, store), key).link if is_kept else ""


def _unused_blobs(store: Store, cutoff: float, untouched_since: float) -> list[str]:
    """Counts the runs that are past the cutoff as gone, so that a dry run gets the same answer."""
    versions = store.query(
        "SELECT version FROM runs WHERE ended_at IS NULL OR ended_at > ? UNION SELECT version FROM schedules",
        (cutoff,),
    )
    code = {code_key(version) for (version,) in versions}
    unused = store.query(
        "SELECT id FROM blobs WHERE touched_at < ? AND NOT EXISTS ("
        " SELECT 1 FROM blob_uses LEFT JOIN runs ON runs.id = blob_uses.run_id"
        " WHERE blob_id = blobs.id AND (ended_at IS NULL OR ended_at > ?))",
        (untouched_since, cutoff),
    )
    return [key for (key,) in unused if key not in code]


def _delete_blob(tx: Transaction, key: str, untouched_since: float) -> bool:
    tx.db.execute(
        "DELETE FROM blobs WHERE id = ? AND touched_at < ?"
        " AND NOT EXISTS (SELECT 1 FROM blob_uses WHERE blob_id = ?)",
        (key, untouched_since, key),
    )
    if tx.db.query("SELECT 1 FROM blobs WHERE id = ?", (key,)):
        return False
    tx.db.delete("blob_parts", ("blob_id",), [(key,)])
    return True
