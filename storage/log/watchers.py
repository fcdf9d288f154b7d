"""Keeps track of a run's watchers, which are the places in other workflows that await its result."""

import hashlib

from forerun.storage.db.salvage import StandIn, awaiting
from forerun.storage.db.transaction import Transaction
from forerun.storage.log.overflow import Overflow, is_full
from forerun.storage.model.events import pack
from forerun.storage.model.rows import RunRow, Watcher, WatcherRow

OVERFLOW = Overflow(WatcherRow, lambda run: is_full(run.watchers) or isinstance(run, StandIn))


def add(tx: Transaction, run: RunRow, watcher: Watcher) -> None:
    """Adds a watcher to an unfinished run."""
    if is_full(run.watchers):
        OVERFLOW.put(tx, WatcherRow(_key(run, watcher), run.id, watcher))
    else:
        run.watchers.append(watcher)
    tx.runs.put(run)


def has(tx: Transaction, run: RunRow, watcher: Watcher) -> bool:
    """Whether this watcher awaits the run."""
    if isinstance(run, StandIn):
        return watcher in _from_logs(tx, run)
    return watcher in run.watchers or OVERFLOW.get(tx, run, _key(run, watcher)) is not None


def of(tx: Transaction, run: RunRow) -> list[Watcher]:
    """All of the run's watchers, oldest first."""
    return _all(tx, run, OVERFLOW.all(tx, run))


def take(tx: Transaction, run: RunRow) -> list[Watcher]:
    """Removes the run's watchers and returns them, oldest first. It also reads the runs that they are in."""
    if not run.watchers and not isinstance(run, StandIn):
        return []
    rows = OVERFLOW.delete_all(tx, run)
    taken, run.watchers = _all(tx, run, rows), []
    if rows:
        tx.runs.load(watcher.run_id for watcher in taken)
    return taken


def _all(tx: Transaction, run: RunRow, overflowed: list[WatcherRow]) -> list[Watcher]:
    known = run.watchers + [row.watcher for row in overflowed if not isinstance(row, StandIn)]
    if isinstance(run, StandIn) or len(known) < len(run.watchers) + len(overflowed):
        return list(dict.fromkeys(known + _from_logs(tx, run)))
    return known


def _from_logs(tx: Transaction, run: RunRow) -> list[Watcher]:
    """Finds them again when a row that held some is damaged."""
    return [
        Watcher.at(waiter, position)
        for id, seq, position in awaiting(tx.db, run.id)
        if (waiter := tx.runs.get(id)) and seq >= waiter.base
    ]


def _key(run: RunRow, watcher: Watcher) -> str:
    return hashlib.blake2b(pack((run.id, watcher)), digest_size=16).hexdigest()
