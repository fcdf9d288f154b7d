"""The workflows that await a run's result.

A run's row is rewritten at each of its commits, so it keeps only the first few. The rest have rows of
their own.
"""

import hashlib

from forerun.storage.events import pack
from forerun.storage.rows import RunRow, Watcher, WatcherRow
from forerun.storage.transaction import Transaction

IN_THE_ROW = 16


def add(tx: Transaction, run: RunRow, watcher: Watcher) -> None:
    if len(run.watchers) < IN_THE_ROW:
        run.watchers.append(watcher)
    else:
        tx.watchers.put(WatcherRow(_key(run, watcher), run.id, watcher))
    tx.runs.put(run)


def has(tx: Transaction, run: RunRow, watcher: Watcher) -> bool:
    return watcher in run.watchers or (_is_full(run) and tx.watchers.get(_key(run, watcher)) is not None)


def of(tx: Transaction, run: RunRow) -> list[Watcher]:
    return run.watchers + [row.watcher for row in _filed(tx, run)]


def take(tx: Transaction, run: RunRow) -> list[Watcher]:
    """Removes them all, oldest first, and reads their runs."""
    taken = run.watchers
    if filed := _filed(tx, run):
        for row in filed:
            taken.append(row.watcher)
            tx.watchers.delete(row.id)
        tx.runs.load(watcher.run_id for watcher in taken)
    run.watchers = []
    return taken


def _is_full(run: RunRow) -> bool:
    return len(run.watchers) >= IN_THE_ROW


def _filed(tx: Transaction, run: RunRow) -> list[WatcherRow]:
    return tx.watchers.where("run_id = ? ORDER BY number", run.id) if _is_full(run) else []


def _key(run: RunRow, watcher: Watcher) -> str:
    return hashlib.blake2b(pack((run.id, watcher)), digest_size=16).hexdigest()
