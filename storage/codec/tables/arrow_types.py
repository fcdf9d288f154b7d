"""Arrow's tables, batches and arrays."""

import weakref
from typing import Any

import pyarrow as pa

from forerun.storage.codec.tables import ipc
from forerun.storage.codec.tags import Parts

_KINDS = (pa.Table, pa.RecordBatch, pa.ChunkedArray, pa.Array)
# The bytes that each loaded table lies in, by its id. Neither can change, so they are its encoding for good.
_loaded: dict[int, bytes] = {}


def kind_of(cls: type) -> str | None:
    return next((base.__name__ for base in _KINDS if issubclass(cls, base)), None)


def dump(kind: str, value: Any) -> Parts:
    if data := _loaded.get(id(value)):
        return [data]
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
        _loaded[id(table)] = data
        weakref.finalize(table, _loaded.pop, id(table))
        return table
    return table.column(0) if kind == "ChunkedArray" else ipc.joined(table.column(0))


def as_plain(value: Any) -> Any:
    return value.to_pylist()
