"""Deletes ended runs and the large values that only they used, in bounded commits beside a live engine."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from time import sleep
from typing import Any

from forerun.errors import ForerunError, NotFound, RunConflict
from forerun.storage.admin import queries
from forerun.storage.admin.lease import live_lease
from forerun.storage.db.database import Database
from forerun.storage.db.in_lists import in_lists
from forerun.storage.db.transaction import Transaction
from forerun.storage.log import calls
from forerun.storage.log.store import Store
from forerun.storage.model import run_states
from forerun.storage.model.events import CallAnswered
from forerun.storage.model.rows import BEING_DELETED, RunRow

RUNS_A_COMMIT = 200
ROWS_A_COMMIT = 5_000
BYTES_A_COMMIT = 8 << 20
# A value that was stored again after its last run had ended may be on its way to another run.
SETTLE_SECONDS = 5.0
_LOOKS = 250
# The columns that tell one run's rows apart, and an expression for a row's size.
_RUN_TABLES = {
    "log": (("seq",), "length(data)"),
    "chunks": (("stream", "stop"), "length(data)"),
    "revisions": (("series", "number"), "length(data)"),
    "suspensions": (("id",), "length(state)"),
    "latest": (("id",), "length(state)"),
    "hook_types": (("id",), "0"),
    "streams": (("id",), "0"),
    "executions": (("id",), "0"),
    "tokens": (("id",), "0"),
    "watchers": (("id",), "0"),
    "write_keys": (("id",), "0"),
    "attributes": (("name",), "0"),
    "blob_uses": (("blob_id",), "0"),
}


def delete(store: Store, run_id: str) -> int:
    """Erases a run and its descendants, and returns how many runs that is."""
    (outcome,) = delete_each(store, [run_id])
    # A run that isn't found may have been deleted by a call that was cut short before this.
    if not isinstance(outcome, RunConflict):
        store.scrub()
    if isinstance(outcome, ForerunError):
        raise outcome
    return outcome


def delete_each(store: Store, run_ids: Sequence[str], dry_run: bool = False) -> list[int | ForerunError]:
    """For each run, the size of its family or why it is refused. The caller scrubs the store afterwards."""
    families: list[list[RunRow] | ForerunError] = []
    for id in run_ids:
        try:
            families.append(_family(store, id))
        except (NotFound, RunConflict) as error:
            families.append(error)
    eraser = Eraser(store)
    if not dry_run:
        # Children go first, so that a deletion which is cut short can be repeated from the top.
        eraser.delete_runs(run for each in families if isinstance(each, list) for run in reversed(each))
        eraser.delete_released_values(wait=True)

    def outcome(family: list[RunRow]) -> int | ForerunError:
        for id in eraser.spared.intersection(run.id for run in family):
            return RunConflict(f"the run {id!r} was started or retried during the deletion, and is kept")
        return len(family)

    return [outcome(each) if isinstance(each, list) else each for each in families]


def _family(store: Store, run_id: str) -> list[RunRow]:
    """Parents first. A child that is older than its parent belongs to an earlier run of that id."""
    if not (family := store.rows(RunRow, "id = ?", run_id)):
        raise NotFound(f"there is no run {run_id!r}")
    children = "parent = ? AND number + 0 > (SELECT number FROM runs WHERE id = ?)"
    for run in family:
        if run.ended_at is None:
            who = "it" if run.id == run_id else f"its descendant {run.id!r}"
            raise RunConflict(
                f"the run {run_id!r} can't be deleted while {who} is {run.status}. Cancel or kill that first"
            )
        family += store.rows(RunRow, children, run.id, run.id)
    return family


class Eraser:
    """Deletes ended runs in commits of bounded size, and then the large values that only they used."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._released: set[str] = set()
        self.spared: set[str] = set()

    def delete_runs(self, runs: Iterable[RunRow]) -> int:
        deleted = 0
        for batch, is_huge in self._batches(run for run in runs if run.ended_at is not None):
            self._wait_for_the_engine(batch)
            for run in batch:
                if run.is_superseded and run.parent and run.has_calls:
                    erase_replies(self._store, run, range(run.base, run.length), run.parent)
            if is_huge:
                self._delete_in_parts(batch[0])
            deleted += self._store.transact_politely(partial(self._delete_whole, runs=batch))
        return deleted

    def delete_released_values(self, wait: bool) -> int:
        """Of the values that the deleted runs used, those that nothing uses now."""
        store, deleted = self._store, 0
        for name in sorted(self._released):
            for touched_at in touched_if_unused(store, name):
                if (left := min(touched_at + SETTLE_SECONDS - store.clock(), SETTLE_SECONDS)) > 0:
                    if not wait:
                        continue
                    sleep(left)
                deleted += delete_blob(store, name, touched_at)
        self._released.clear()
        return deleted

    def _wait_for_the_engine(self, runs: list[RunRow]) -> None:
        """Gives the log actor time to see that these runs have ended, so that it answers those who wait
        for them.
        """
        ids = [run.id for run in runs if run.due_at is not None]
        sql = "SELECT 1 FROM runs WHERE id IN ({}) AND due_at + 0 > 0 LIMIT 1"
        for _ in range(_LOOKS if ids and live_lease(self._store) else 0):
            if not any(self._store.query(sql.format(marks), some) for marks, some in in_lists(ids)):
                return
            sleep(SETTLE_SECONDS / _LOOKS)

    def _batches(self, runs: Iterable[RunRow]) -> Iterator[tuple[list[RunRow], bool]]:
        batch: list[RunRow] = []
        total = 0.0
        for run in runs:
            share = self._share_of_a_commit(run)
            if batch and (len(batch) == RUNS_A_COMMIT or total + share > 1):
                yield batch, total > 1
                batch, total = [], 0.0
            batch.append(run)
            total += share
        if batch:
            yield batch, total > 1

    def _share_of_a_commit(self, run: RunRow) -> float:
        if run.is_superseded:  # Its row's totals include those of all the runs that had its id before it.
            sql = "SELECT count(*), coalesce(sum(length(data)), 0) FROM {} WHERE run_id = ?"
            totals = [self._store.query(sql.format(table), (run.id,))[0] for table in ("log", "revisions")]
            rows, size = map(sum, zip(*totals, strict=True))
            return max(rows / ROWS_A_COMMIT, size / BYTES_A_COMMIT)
        rows, size = run.length + sum(queries.with_all_streams(self._store, run).streams.values()), run.size
        rows += run.revisions
        for table, has_rows in (("chunks", run.streams), ("revisions", run.revisions)):
            if has_rows and rows <= ROWS_A_COMMIT:
                sql = f"SELECT coalesce(sum(length(data)), 0) FROM {table} WHERE run_id = ?"
                size += self._store.query(sql, (run.id,))[0][0]
        return max(rows / ROWS_A_COMMIT, size / BYTES_A_COMMIT)

    def _doomed(self, tx: Transaction, seen: RunRow) -> RunRow | None:
        """The run as it is now, unless it has been retried, or deleted and started again."""
        run = tx.runs.get(seen.id)
        if run and run.ended_at not in (seen.ended_at, BEING_DELETED):
            self.spared.add(run.id)
            return None
        return run

    def _delete_whole(self, tx: Transaction, runs: list[RunRow]) -> int:
        tx.runs.load(run.id for run in runs)
        doomed = {run.id: run for run in runs if self._doomed(tx, run)}
        if not doomed:
            return 0
        for marks, ids in in_lists(doomed):
            sql = f"SELECT run_id, blob_id FROM blob_uses WHERE run_id IN ({marks})"
            for id, name in tx.db.query(sql, ids):
                self._release(tx, doomed[id], name)
        for id in doomed:
            tx.runs.delete(id)
        for table in _RUN_TABLES:
            tx.db.delete(table, ("run_id",), [(id,) for id in doomed])
        return len(doomed)

    def _delete_in_parts(self, seen: RunRow) -> None:
        """Deletes a run that is too large for one commit. It is hidden at once, and any later prune can
        finish.
        """

        def work(tx: Transaction, table: str) -> bool:
            if (run := self._doomed(tx, seen)) is None:
                return False
            if run.ended_at != BEING_DELETED:
                run_states.begin_deletion(run)
                tx.runs.put(run)
            columns, size = _RUN_TABLES[table]
            sql = f"SELECT {size}, {','.join(columns)} FROM {table} WHERE run_id = ? LIMIT ?"
            keys = within_bytes(tx.db.query(sql, (run.id, ROWS_A_COMMIT)))
            for (name,) in keys if table == "blob_uses" else ():
                self._release(tx, seen, name)
            tx.db.delete(table, ("run_id", *columns), [(run.id, *key) for key in keys])
            return bool(keys)

        for table in _RUN_TABLES:
            while self._store.transact_politely(partial(work, table=table)):
                pass

    def _release(self, tx: Transaction, run: RunRow, name: str) -> None:
        """Ends the value's grace, so that a later prune takes it if this deletion is cut short."""
        tx.db.execute(
            "UPDATE blobs SET touched_at = 0 WHERE id = ? AND touched_at <= ?", (name, run.ended_at)
        )
        self._released.add(name)


def erase_replies(store: Store, run: RunRow, entries: range, owner: str) -> None:
    """Erases the copies of these entries' replies, which the run `owner` keeps for repeated keys."""
    for start in entries[::RUNS_A_COMMIT]:
        page = queries.entries_between(store, run.id, start, min(start + RUNS_A_COMMIT, entries.stop))
        if ids := [
            each.position for some in page.values() for each in some or () if type(each) is CallAnswered
        ]:
            store.transact_politely(partial(calls.erase_replies, run_id=owner, ids=ids))


def within_bytes(rows: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
    """The first rows that fill a commit. Each begins with its size, which is left out."""
    taken, total = list[Sequence[Any]](), 0
    for size, *rest in rows:
        taken.append(rest)
        if (total := total + size) >= BYTES_A_COMMIT:
            break
    return taken


def touched_if_unused(source: Store | Database, name: str) -> list[float]:
    """When the value was last stored. Empty if it is gone, or if a run or a schedule uses it."""
    sql = (
        "SELECT touched_at FROM blobs WHERE id = ? AND NOT EXISTS (SELECT 1 FROM blob_uses WHERE blob_id = ?)"
        " AND NOT EXISTS (SELECT 1 FROM schedule_blobs WHERE blob_id = ?)"
    )
    return [at for (at,) in source.query(sql, (name, name, name))]


def delete_blob(store: Store, name: str, touched_at: float) -> bool:
    """Deletes a part a commit. It stops if the value is used, or is stored again after that time."""

    def work(tx: Transaction) -> bool | None:
        if not any(at <= touched_at for at in touched_if_unused(tx.db, name)):
            return False
        parts = tx.db.query("SELECT part FROM blob_parts WHERE blob_id = ? LIMIT 2", (name,))
        tx.db.delete("blob_parts", ("blob_id", "part"), [(name, part) for (part,) in parts[:1]])
        if len(parts) > 1:
            return None
        tx.db.delete("blobs", ("id",), [(name,)])
        return True

    # It runs alone, or a writer that has just found the value in place could go on to refer to it.
    while (done := store.transact_politely(work, alone=True)) is None:
        pass
    return done
