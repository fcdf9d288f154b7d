"""Prunes a store by itself, in passes whose cost doesn't grow with the runs that are kept."""

from collections.abc import Iterator
from itertools import islice

from forerun.storage.admin import pruning
from forerun.storage.admin.erasure import RUNS_A_COMMIT, Eraser
from forerun.storage.log.store import Store
from forerun.storage.model.rows import RunRow

_RUNS_A_PASS = 10_000
_ROWS_LOOKED_AT = 1_000  # of each table, for what no index points to
_PAGES_A_PASS = 16_384
# Every run pays for an index, so only a store that needs this one has it.
_INDEX = "CREATE INDEX IF NOT EXISTS runs_retained ON runs (version, ended_at)"


class Retention:
    """An index gives the runs that are due. The rest of the store is looked through a slice at a time."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.pause = min(max(seconds / 10, 1.0), 10.0)  # between passes
        self._is_indexed = False
        self._after_run, self._after_queue, self._after_blob = 0, "", ""
        self._page = 0
        self._rounds_of_scrubbing = 1  # The last engine may have left some undone.

    def run_pass(self, store: Store) -> bool:
        """Returns whether more runs are due at once."""
        if not self._is_indexed:
            store.transact(lambda tx: tx.db.execute(_INDEX), alone=True)
            self._is_indexed = True
        cutoff = store.clock() - self._seconds
        eraser = Eraser(store)
        runs = eraser.delete_runs(islice(_due(store, cutoff), _RUNS_A_PASS))
        values = eraser.delete_released_values(wait=False)
        self._forget_queues(store)
        if runs + values + self._trim_logs(store, cutoff) + self._collect_blobs(store):
            self._rounds_of_scrubbing = 2 if self._page else 1
        if self._rounds_of_scrubbing:
            self._page = store.scrub(self._page, _PAGES_A_PASS)
            self._rounds_of_scrubbing -= not self._page
        return runs == _RUNS_A_PASS

    def _trim_logs(self, store: Store, cutoff: float) -> int:
        sql = "SELECT number FROM runs WHERE number > ? ORDER BY number LIMIT ?"
        after, numbers = self._after_run, store.query(sql, (self._after_run, _ROWS_LOOKED_AT))
        self._after_run = numbers[-1][0] if len(numbers) == _ROWS_LOOKED_AT else 0
        # As it is written, the last test can't lead the database to the index of all open runs.
        open_ones = "number > ? AND number <= ? AND coalesce(ended_at, -1) < 0"
        runs = store.rows(RunRow, open_ones, after, numbers[-1][0]) if numbers else []
        return sum(pruning.trim(store, run, cutoff) for run in runs)

    def _forget_queues(self, store: Store) -> None:
        ids, self._after_queue = _slice(store, "queues", self._after_queue)
        pruning.forget_queues(store, ids)

    def _collect_blobs(self, store: Store) -> int:
        names, self._after_blob = _slice(store, "blobs", self._after_blob)
        return len(pruning.collect_blobs(store, names, _versions(store)))


def _due(store: Store, cutoff: float) -> Iterator[RunRow]:
    for version in _versions(store):
        seen: set[str] = set()  # Some of the last page are still there, since a batch is deleted once full.
        due = "version = ? AND ended_at <= ? ORDER BY ended_at LIMIT ?"
        while True:
            page = store.rows(RunRow, due, version, cutoff, 3 * RUNS_A_COMMIT)
            if not (new := [run for run in page if run.id not in seen]):
                break
            seen = {run.id for run in page}
            yield from (run for run in new if pruning.is_due(run, cutoff))


def _versions(store: Store) -> list[str]:
    """Those that any run has, at one look into the index for each."""
    found, sql = [""], "SELECT version FROM runs WHERE version > ? ORDER BY version LIMIT 1"
    while rows := store.query(sql, (found[-1],)):
        found.append(rows[0][0])
    return found[1:]


def _slice(store: Store, table: str, after: str) -> tuple[list[str], str]:
    """The next ids, and the one to go on after, which is empty at the table's end."""
    sql = f"SELECT id FROM {table} WHERE id > ? ORDER BY id LIMIT ?"
    ids = [id for (id,) in store.query(sql, (after, _ROWS_LOOKED_AT))]
    return ids, ids[-1] if len(ids) == _ROWS_LOOKED_AT else ""
