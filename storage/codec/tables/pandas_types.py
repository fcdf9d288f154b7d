"""Pandas' frames, series, indexes and scalars.

Arrow's own conversion turns lists into arrays, fills dicts with None and makes labels text. So each column is
converted here, and one that Arrow can't hold exactly goes through the codec as a NumPy array.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import NoneType
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.extensions import ExtensionArray
from pandas.api.types import pandas_dtype
from pandas.tseries.frequencies import to_offset

from forerun.errors import UnstorableValue
from forerun.storage.codec.tables import ipc
from forerun.storage.codec.tags import Parts

_KINDS = {
    **{cls: cls.__name__ for cls in (pd.DataFrame, pd.Series, pd.RangeIndex, pd.MultiIndex)},
    **{cls: cls.__name__ for cls in (pd.Timestamp, pd.Timedelta, pd.Period, pd.Interval)},
    type(pd.NaT): "NaT",
    type(pd.NA): "NA",
}


def kind_of(cls: type) -> str | None:
    if issubclass(cls, ExtensionArray) and cls is not pd.arrays.NumpyExtensionArray:
        return "Array"
    return _KINDS.get(cls) or ("Index" if issubclass(cls, pd.Index) else None)


def dump(kind: str, value: Any) -> Parts:
    match kind:
        case "DataFrame":
            columns = _dump_columns(column for _, column in value.items())
            return [*columns, value.columns, value.index, value.attrs]
        case "Series":
            return [*_dump_columns([value]), value.name, value.index, value.attrs]
        case "Index":
            return [*_dump_columns([value]), value.name, _frequency(value)]
        case "Array":
            return _dump_columns([pd.Series(value)])
        case "RangeIndex":
            return [range(value.start, value.stop, value.step), value.name]
        case "MultiIndex":
            return [list(value.levels), list(value.codes), list(value.names)]
        case "Timestamp":
            return [value.to_datetime64(), pa.timestamp("s", value.tz).tz]
        case "Timedelta":
            return [value.to_timedelta64()]
        case "Period":
            return [value.ordinal, value.freqstr]
        case "Interval":
            return [value.left, value.right, value.closed]
    return []


def load(kind: str, *parts: Any) -> Any:
    match kind, parts:
        case "DataFrame", (data, layouts, labels, index, attrs):
            # As a series, a column of objects isn't searched for text or times.
            columns = [_series(each, None) for each in _load_columns(data, layouts)]
            value = pd.DataFrame(dict(enumerate(columns)), pd.RangeIndex(len(index)), copy=False)
            value.index, value.columns, value.attrs = index, labels, attrs
            return value
        case "Series", (data, layouts, name, index, attrs):
            value = _series(_load_columns(data, layouts)[0], index)
            value.name, value.attrs = name, attrs
            return value
        case "Index", (data, layouts, name, frequency):
            (values,) = _load_columns(data, layouts)
            index = pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
            return type(index)(index, freq=frequency) if frequency else index
        case "Array", (data, layouts):
            return pd.array(_load_columns(data, layouts)[0], copy=False)
        case "RangeIndex", (numbers, name):
            return pd.RangeIndex.from_range(numbers, name)
        case "MultiIndex", (levels, codes, names):
            return pd.MultiIndex(levels, codes, names=names)
        case "Timestamp", (moment, zone):
            return pd.Timestamp(moment, tz="UTC").tz_convert(zone) if zone else pd.Timestamp(moment)
        case "Timedelta", (length,):
            return pd.Timedelta(length)
        case "Period", (ordinal, frequency):
            return pd.Period(ordinal=ordinal, freq=frequency)
        case "Interval", (left, right, closed):
            return pd.Interval(left, right, closed)
    return {"NaT": pd.NaT, "NA": pd.NA}[kind]


def as_plain(value: Any) -> Any:
    """An index other than the row numbers becomes the first columns of each row."""
    if isinstance(value, pd.DataFrame | pd.Series) and not isinstance(value.index, pd.RangeIndex):
        value = value.reset_index(allow_duplicates=True)
    if isinstance(value, pd.DataFrame):
        return [dict(zip(value.columns, row, strict=True)) for row in value.itertuples(False, None)]
    if isinstance(value, pd.Series | pd.Index | ExtensionArray):
        return value.tolist()
    if value is pd.NaT or value is pd.NA:
        return None
    return value.isoformat() if isinstance(value, pd.Timestamp | pd.Timedelta) else str(value)


def _series(values: Any, index: Any) -> Any:
    return pd.Series(values, index, values.dtype, copy=False)


def _frequency(index: Any) -> Any:
    """The name of its frequency. One that no name gives, such as business days with holidays, isn't kept."""
    with suppress(ValueError):
        if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) and to_offset(index.freqstr) == index.freq:
            return index.freqstr
    return None


def _dump_columns(columns: Iterable[Any]) -> Parts:
    """One IPC stream, and for each column a layout that says how to rebuild it."""
    dumped = [_dump_column(column) for column in columns]
    arrays = [array for array, _ in dumped if array is not None]
    return [ipc.write(pa.table(arrays, [""] * len(arrays))), [layout for _, layout in dumped]]


def _dump_column(column: Any) -> tuple[Any, Parts]:
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        values = column.to_numpy()
        if dtype.kind in "biufmM" and dtype.isnative and dtype.itemsize <= 8:
            return pa.array(values), ["numpy", dtype.str]
        if dtype.kind == "O" and set(map(type, values)) <= {str, NoneType}:
            with suppress(UnicodeEncodeError):  # Arrow's text has no lone surrogates.
                return pa.array(values, pa.large_string()), ["numpy", dtype.str]
        return None, ["values", values]
    if isinstance(dtype, pd.CategoricalDtype):
        return pa.array(column.array.codes), ["category", dtype.categories, bool(dtype.ordered)]
    if isinstance(dtype, pd.StringDtype):
        return pa.array(column.array, pa.large_string()), ["string", dtype.storage, dtype.na_value]
    if isinstance(dtype, pd.ArrowDtype):
        return column.array.__arrow_array__(), ["arrow"]
    if isinstance(dtype, pd.DatetimeTZDtype):
        return pa.array(column.array), ["zoned"]
    if isinstance(dtype, pd.IntervalDtype):
        return None, ["interval", column.array.left, column.array.right, dtype.closed]
    if isinstance(dtype, pd.PeriodDtype):
        return pa.array(column.array.asi8), ["period", str(dtype)]
    if type(dtype).__module__.partition(".")[0] == "pandas" and hasattr(dtype, "__from_arrow__"):
        return pa.array(column.array), ["masked", str(dtype)]
    raise UnstorableValue(f"Can't store the pandas column {column.name!r}, whose dtype is {dtype}.")


def _load_columns(data: bytes, layouts: list[Parts]) -> list[Any]:
    arrays = map(ipc.joined, ipc.read(data).columns)
    return [_load_column(arrays, layout) for layout in layouts]


def _load_column(arrays: Iterator[Any], layout: Parts) -> Any:
    match layout:
        case "values", values:
            return values
        case "numpy", dtype:
            return _writable(next(arrays)).astype(dtype, copy=False)
        case "category", categories, ordered:
            return pd.Categorical.from_codes(_writable(next(arrays)), categories, ordered)
        case "string", storage, missing:
            return pd.StringDtype(storage, missing).__from_arrow__(next(arrays))
        case ("arrow",):
            return pd.arrays.ArrowExtensionArray(next(arrays))
        case ("zoned",):
            array = next(arrays)
            return pd.array(_writable(array), copy=False).tz_localize("UTC").tz_convert(array.type.tz)
        case "interval", left, right, closed:
            return pd.arrays.IntervalArray.from_arrays(left, right, closed)
        case "period", dtype:
            return pd.arrays.PeriodArray(_writable(next(arrays)), pandas_dtype(dtype))
        case "masked", dtype:
            return pandas_dtype(dtype).__from_arrow__(next(arrays)).copy()
    raise ValueError(f"a pandas column has the layout {layout[0]!r}, which is from a newer release")


def _writable(array: Any) -> Any:
    return array.to_numpy(zero_copy_only=False, writable=True)
