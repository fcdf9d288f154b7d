"""Polars' frames and series."""

from typing import Any

import polars as pl
import pyarrow as pa

from forerun.errors import UnstorableValue
from forerun.storage.codec.tables import ipc
from forerun.storage.codec.tags import Parts


def kind_of(cls: type) -> str | None:
    return cls.__name__ if cls in (pl.DataFrame, pl.Series) else None


def dump(kind: str, value: Any) -> Parts:
    frame = value.to_frame() if kind == "Series" else value
    if not _keeps_types(frame):
        column = next(each for each in frame if not _keeps_types(each.to_frame()))
        raise UnstorableValue(f"Can't store the polars column {column.name!r}: Arrow has no {column.dtype}.")
    return [ipc.write(frame.rechunk().to_arrow()), frame.height]


def load(kind: str, data: bytes, height: int) -> Any:
    table = ipc.read(data)
    frame = _frame(table) if table.num_columns else pl.DataFrame(height=height)
    return frame.to_series() if kind == "Series" else frame


def as_plain(value: Any) -> Any:
    return value.to_list() if isinstance(value, pl.Series) else value.to_dicts()


def _keeps_types(frame: Any) -> bool:
    """A column of objects, for one, would leave as their addresses."""
    try:
        return bool(_frame(frame.clear().to_arrow()).schema == frame.schema)
    except pa.ArrowInvalid:
        return False


def _frame(table: Any) -> Any:
    frame = pl.DataFrame(table)
    frame.columns = table.column_names  # Polars would make up a name for a column that has none.
    return frame
