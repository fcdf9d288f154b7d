"""The workflows that await a run's result.

A run's row is rewritten at each of its commits, so it keeps only the first few. The rest have rows of
their own.
"""

import hashlib

from forerun.storage.db.salvage import StandIn, awaiting
from forerun.storage.db.transaction import Transaction
from forerun.storage.model.events import pack
from forerun.storage.model.rows import RunRow, Watcher, WatcherRow

IN_THE_ROW = 16


def add(tx: Transaction, run: RunRow, watcher: Watcher) -> None:
    if len(run.watchers) < IN_THE_ROW:
        run.watchers.append(watcher)
    else:
        tx.watchers.put(WatcherRow(_key(run, watcher), run.id, watcher))
    tx.runs.put(run)


def has(tx: Transaction, run: RunRow, watcher: Watcher) -> bool:
    if isinstance(run, StandIn):
        return watcher in _from_logs(tx, run)
    return watcher in run.watchers or (_is_full(run) and tx.watchers.get(_key(run, watcher)) is not None)


def of(tx: Transaction, run: RunRow) -> list[Watcher]:
    return _all(tx, run, _filed(tx, run))


def take(tx: Transaction, run: RunRow) -> list[Watcher]:
    """Removes them all, oldest first, and reads their runs."""
    filed = _filed(tx, run)
    taken, run.watchers = _all(tx, run, filed), []
    if filed:
        for row in filed:
            tx.watchers.delete(row.id)
        tx.runs.load(watcher.run_id for watcher in taken)
    return taken


def _all(tx: Transaction, run: RunRow, filed: list[WatcherRow]) -> list[Watcher]:
    known = run.watchers + [row.watcher for row in filed if not isinstance(row, StandIn)]
    if isinstance(run, StandIn) or len(known) < len(run.watchers) + len(filed):
        return list(dict.fromkeys(known + _from_logs(tx, run)))
    return known


def _from_logs(tx: Transaction, run: RunRow) -> list[Watcher]:
    """Finds them again when a row that held some is damaged."""
    return [
        Watcher.at(waiter, position)
        for id, seq, position in awaiting(tx.db, run.id)
        if (waiter := tx.runs.get(id)) and seq >= waiter.base
    ]


def _is_full(run: RunRow) -> bool:
    return len(run.watchers) >= IN_THE_ROW


def _filed(tx: Transaction, run: RunRow) -> list[WatcherRow]:
    may_have_some = _is_full(run) or isinstance(run, StandIn)
    return tx.watchers.where("run_id = ? ORDER BY number", run.id) if may_have_some else []


def _key(run: RunRow, watcher: Watcher) -> str:
    return hashlib.blake2b(pack((run.id, watcher)), digest_size=16).hexdigest()
