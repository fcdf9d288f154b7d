"""Arrow's tables, batches and arrays."""

from typing import Any

import pyarrow as pa

from forerun.storage.codec.tables import ipc
from forerun.storage.codec.tags import Parts

_KINDS = (pa.Table, pa.RecordBatch, pa.ChunkedArray, pa.Array)


def kind_of(cls: type) -> str | None:
    return next((base.__name__ for base in _KINDS if issubclass(cls, base)), None)


def dump(kind: str, value: Any) -> Parts:
    if kind == "RecordBatch":
        value = pa.Table.from_batches([value])
    elif kind != "Table":
        value = pa.table([value], [""])
    return [ipc.write(value)]


def load(kind: str, data: bytes) -> Any:
    if kind == "RecordBatch":
        return pa.ipc.open_stream(data).read_next_batch()
    table = ipc.read(data)
    if kind == "Table":
        return table
    return table.column(0) if kind == "ChunkedArray" else ipc.joined(table.column(0))


def as_plain(value: Any) -> Any:
    return value.to_pylist()
