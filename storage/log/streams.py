"""Stores the chunks of durable streams, counts them, and records which came from a failed execution."""

from collections import defaultdict
from collections.abc import Iterable

from forerun.storage.db.checksums import seal
from forerun.storage.db.transaction import Transaction
from forerun.storage.log.overflow import Overflow, is_full
from forerun.storage.model.events import pack
from forerun.storage.model.messages import Chunk, ExecutionState
from forerun.storage.model.requests import AwaitChunks
from forerun.storage.model.rows import ExecutionRow, RunRow, StreamRow

OVERFLOW = Overflow(StreamRow, lambda run: is_full(run.streams))


def load(tx: Transaction, run: RunRow, names: Iterable[str]) -> None:
    """Reads the lengths of those streams that the run's row doesn't have."""
    OVERFLOW.load(tx, run, (StreamRow.key(run.id, name) for name in names if name not in run.streams))


def add(tx: Transaction, run: RunRow, chunks: list[Chunk]) -> None:
    """Appends each chunk to its stream."""
    streams = defaultdict(list)
    for chunk in chunks:
        streams[chunk.stream].append(chunk)
    if was_full := is_full(run.streams):  # If not, none of its streams has a row yet.
        load(tx, run, streams)
    for name, some in streams.items():
        if name in run.streams or not is_full(run.streams):
            stop = run.streams[name] = run.streams.get(name, 0) + len(some)
        else:
            key = StreamRow.key(run.id, name)
            row = (was_full and OVERFLOW.get(tx, run, key)) or StreamRow(key, run.id, name)
            stop = row.length = row.length + len(some)
            OVERFLOW.put(tx, row)
        tx.chunks.append((run.id, name, stop, seal(pack(some))))


def mark(tx: Transaction, run: RunRow, executions: dict[str, ExecutionState]) -> None:
    """Keeps a row for each execution until it completes, so a stream that never failed leaves none."""
    table = tx.table(ExecutionRow)
    rows = [(ExecutionRow.new(run.id, name), state) for name, state in executions.items()]
    table.load(row.id for row, state in rows if state == "abandoned")
    for row, state in rows:
        row.abandoned = state == "abandoned"
        if state == "completed":
            table.delete(row.id)
        else:
            table.put(row)


def has_reached(tx: Transaction, run: RunRow, wait: AwaitChunks) -> bool:
    """Whether an overflowed stream has the awaited chunk. One that `tx` hasn't loaded can't have grown."""
    if not is_full(run.streams):
        return False
    row = tx.table(StreamRow).loaded.get(StreamRow.key(run.id, wait.stream))
    return row is not None and row.length > wait.start
