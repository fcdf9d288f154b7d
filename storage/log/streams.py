"""Stores chunks, and counts each stream's.

A run's row is rewritten at each of its commits, so it counts only its first few streams. The rest have
rows of their own.
"""

from collections import defaultdict
from collections.abc import Iterable

from forerun.storage.db.checksums import seal
from forerun.storage.db.transaction import Transaction
from forerun.storage.model.events import pack
from forerun.storage.model.messages import Chunk
from forerun.storage.model.requests import AwaitChunks
from forerun.storage.model.rows import RunRow, StreamRow

IN_THE_ROW = 16


def is_full(run: RunRow) -> bool:
    return len(run.streams) >= IN_THE_ROW


def load(tx: Transaction, run: RunRow, names: Iterable[str]) -> None:
    if is_full(run):
        tx.streams.load(_key(run, name) for name in names if name not in run.streams)


def add(tx: Transaction, run: RunRow, chunks: list[Chunk]) -> None:
    streams = defaultdict(list)
    for chunk in chunks:
        streams[chunk.stream].append(chunk)
    load(tx, run, streams)
    was_full = is_full(run)  # if not, none of its streams has a row yet
    for name, some in streams.items():
        if name in run.streams or not is_full(run):
            stop = run.streams[name] = run.streams.get(name, 0) + len(some)
        else:
            key = _key(run, name)
            row = (was_full and tx.streams.get(key)) or StreamRow(key, run.id, name)
            stop = row.length = row.length + len(some)
            tx.streams.put(row)
        tx.chunks.append((run.id, name, stop, seal(pack(some))))


def has_reached(tx: Transaction, run: RunRow, wait: AwaitChunks) -> bool:
    """For a stream with a row of its own. It reads nothing, since one that isn't loaded hasn't grown."""
    row = tx.streams.loaded.get(_key(run, wait.stream)) if is_full(run) else None
    return row is not None and row.length > wait.start


def _key(run: RunRow, name: str) -> str:
    return f"{len(name)}/{name}/{run.id}"
