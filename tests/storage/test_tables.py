"""Tables, attrs classes and registered types as values."""

import random
from array import array
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import cached_property

import attrs
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal, assert_index_equal, assert_series_equal
from polars.testing import assert_frame_equal as assert_polars_equal

import forerun as fr
from forerun.errors import UnreadableValue
from forerun.storage.codec import registry, values
from forerun.storage.codec.json_view import to_json
from forerun.storage.codec.values import decode, encode

TIMES = pd.to_datetime(["2026-10-25 00:30:00.000000001", "2026-10-25 01:30:00.0", None], format="ISO8601")
PANDAS_COLUMNS = [
    pd.Series([1, 2, 3], dtype="uint8"),
    pd.Series([1.5, np.nan, -np.inf], dtype="float32"),
    pd.Series([True, False, True]),
    pd.Series([1j, 2, 3]),
    pd.Series(["a", None, "\0é"]),
    pd.Series(["a", None, "c"], dtype="string[python]"),
    pd.Series(["a", None, "c"], dtype=object),
    pd.Series(["a", np.nan, None], dtype=object),
    pd.Series(["\ud800", "a", None], dtype=object),
    pd.Series([[1, 2], {"a": (1,)}, Decimal("1.10")]),
    pd.Series([datetime(2026, 1, 1), pd.NaT, pd.NA], dtype=object),
    pd.Series([1, None, 2**62 + 1], dtype="Int64"),
    pd.Series([True, None, False], dtype="boolean"),
    pd.Series([[1], None, []], dtype=pd.ArrowDtype(pa.list_(pa.int8()))),
    pd.Series(pd.Categorical(["b", None, "b"], ["z", "b"], ordered=True)),
    pd.Series(pd.cut([1, 5, 9], 2)),
    pd.Series(TIMES),
    pd.Series(TIMES.tz_localize("UTC").tz_convert("Europe/Paris")),
    pd.Series(TIMES.tz_localize("+05:30").as_unit("s")),
    pd.Series(TIMES - TIMES[0]),
    pd.Series(TIMES.to_period("M")),
    pd.Series(pd.interval_range(0, 3)),
]
INDEXES = [
    pd.RangeIndex(9, 0, -3, name="n"),
    pd.date_range("2026-01-05", periods=3, freq="W-MON", tz="Asia/Tokyo", name=("a", 1)),
    pd.MultiIndex.from_arrays([[1, 1, None], ["x", "y", "x"]], names=["a", None]),
    pd.Index([(1, 2), (3, 4), (5, 6)], tupleize_cols=False),
    *(pd.Index(each, dtype=each.dtype) for each in PANDAS_COLUMNS),
]


def again(value):
    copy = decode(data := encode(value))
    assert type(copy) is type(value)
    assert encode(copy) == data
    return copy


@pytest.mark.parametrize("rows", [slice(None), slice(1, 2), slice(0)])
def test_a_pandas_frame_keeps_types_labels_and_attrs(rows):
    frame = pd.concat(PANDAS_COLUMNS, axis=1).iloc[rows]
    frame.columns = [7, "same", "same", (1, 2), *range(len(PANDAS_COLUMNS) - 4)]
    frame.attrs["source"] = {"day": date(2026, 1, 1)}
    copy = again(frame)
    assert_frame_equal(copy, frame, check_index_type=True, check_column_type=True, check_exact=True)
    assert copy.attrs == frame.attrs


@pytest.mark.parametrize("series", PANDAS_COLUMNS, ids=lambda each: str(each.dtype))
def test_a_pandas_series_comes_back_writable(series):
    copy = again(series.rename("name"))
    assert_series_equal(copy, series.rename("name"), check_exact=True)
    assert [type(each) for each in copy] == [type(each) for each in series]
    copy.array[:1] = copy.array[1:2]


@pytest.mark.parametrize("index", INDEXES, ids=lambda each: str(each.dtype))
def test_a_pandas_index_is_kept(index):
    assert_index_equal(again(index), index, exact=True)
    for frame in (pd.DataFrame({"a": [1, 2, 3]}, index), pd.DataFrame(index=index)):
        assert_frame_equal(again(frame), frame, check_index_type=True, check_freq=True)


@pytest.mark.parametrize("series", PANDAS_COLUMNS, ids=lambda each: str(each.dtype))
def test_a_pandas_array_such_as_unique_gives(series):
    if not isinstance(series.array, pd.arrays.NumpyExtensionArray) or isinstance(
        series.dtype, pd.StringDtype
    ):
        assert again(series.array).equals(series.array)
    else:
        assert again(series.to_numpy()).dtype == series.dtype


def test_pandas_scalars():
    late = pd.Timestamp("2026-10-25 01:30:00.000000001Z").tz_convert("Europe/Paris")
    scalars = [late, pd.Timestamp("1500-01-01"), pd.Timedelta(1), pd.Period("2026Q1"), pd.Interval(1, 2.5)]
    assert [repr(again(each)) for each in scalars] == [repr(each) for each in scalars]
    assert again(pd.NaT) is pd.NaT and again(pd.NA) is pd.NA


ARROW_ITEMS = {
    pa.int16(): lambda draw: draw.randrange(1, 999),
    pa.bool_(): lambda draw: draw.random() < 0.7,
    pa.string(): lambda draw: "x" * draw.randrange(20),
    pa.string_view(): lambda draw: "y" * draw.randrange(20),
    pa.binary(3): lambda draw: draw.randbytes(3),
    pa.decimal128(9, 2): lambda draw: Decimal(draw.randrange(999)),
    pa.timestamp("ms", "UTC"): lambda draw: datetime(2026, 1, draw.randrange(1, 9), tzinfo=UTC),
    pa.list_(pa.int8()): lambda draw: [draw.choice([1, None]) for _ in range(draw.randrange(4))],
    pa.large_list(pa.list_(pa.string())): lambda draw: [["a", None], None][: draw.randrange(3)],
    pa.list_(pa.float32(), 3): lambda draw: [draw.random() for _ in range(3)],
    pa.struct({"a": pa.int8(), "b": pa.string()}): lambda draw: {"a": draw.choice([1, None]), "b": "b"},
    pa.map_(pa.string(), pa.int8()): lambda draw: [("k", 1), ("l", None)][: draw.randrange(3)],
}


def disguised(kind, items, draw):
    """The same items, in random chunks with strangers around them and under their nulls."""
    chunks, make = [], ARROW_ITEMS[kind]
    while items:
        count, before = draw.randint(1, len(items)), draw.randrange(10)
        some = [make(draw) for _ in range(before)] + items[:count] + [make(draw) for _ in range(9)]
        full = pa.array([make(draw) if each is None else each for each in some], kind)
        valid = pa.array([each is not None for each in some]).buffers()[1]
        if pa.types.is_nested(kind):
            children = full.flatten() if pa.types.is_struct(kind) else [full.values]
            buffers = full.buffers()[1 : kind.num_buffers]
        else:
            children, buffers = None, full.buffers()[1:]
        masked = pa.Array.from_buffers(kind, len(full), [valid, *buffers], children=children)
        chunks.append(masked[before : before + count])
        items = items[count:]
    return pa.chunked_array(chunks, kind)


@pytest.mark.parametrize("kind", ARROW_ITEMS, ids=str)
def test_equal_arrow_content_has_equal_bytes(kind):
    for seed in range(60):
        draw = random.Random(seed)
        nulls, count = draw.choice([0, 0.3, 1]), draw.randrange(20)
        items = [None if draw.random() < nulls else ARROW_ITEMS[kind](draw) for _ in range(count)]
        plain, other = pa.table({"a": pa.array(items, kind)}), pa.table({"a": disguised(kind, items, draw)})
        assert other.equals(plain)
        assert encode(other) == encode(plain), seed
        again(other).validate(full=True)
        assert again(other).equals(plain)


def test_arrow_kinds_and_metadata():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 2)))
    words = pa.chunked_array([pa.array([each]).dictionary_encode() for each in "ab"])
    runs = pa.RunEndEncodedArray.from_arrays([2], [7])
    table = pa.table({"t": tensors, "w": words, "n": pa.nulls(2), "r": runs}, metadata={"by": "me"})
    assert again(table).to_pylist() == table.to_pylist()
    assert again(table).schema.equals(table.schema, check_metadata=True)
    assert again(table.select([])).num_rows == 2
    for value in (pa.record_batch({"a": [1]}), pa.array(["a", None]), pa.chunked_array([], "int8"), tensors):
        assert again(value).equals(value)


def test_polars_frames_and_series():
    frame = pl.DataFrame(
        {
            "kind": pl.Series(["x", "z", None], dtype=pl.Categorical),
            "size": pl.Series(["l", None, "l"], dtype=pl.Enum(["s", "l"])),
            "text": ["a" * 40, None, ""],
            "at": pl.Series([datetime(2026, 1, 1)] * 3).dt.replace_time_zone("Asia/Tokyo"),
            "vector": pl.Series([[1, 2], None, [3, 4]], dtype=pl.Array(pl.Float32, 2)),
            "nested": [{"a": [1]}, None, {"a": None}],
            "price": [Decimal("1.10"), None, Decimal(2)],
        }
    )
    for each in (frame, frame.clear(), frame.drop(frame.columns)):
        assert_polars_equal(again(each), each)
    assert encode(pl.concat([frame[:1], frame[1:]], rechunk=False)) == encode(frame)
    assert encode(frame.reverse().reverse()) == encode(frame)
    assert [again(each).name for each in (pl.Series([1]), frame["size"])] == ["", "size"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: pl.DataFrame([pl.Series("odd", [object()], dtype=pl.Object)]), "'odd'.*Object"),
        (lambda: pl.DataFrame([pl.Series("odd", [1], dtype=pl.Int128)]), "'odd'.*Int128"),
        (pl.LazyFrame, "LazyFrame"),
        (lambda: pd.DataFrame({"odd": pd.arrays.SparseArray([1])}), "'odd'.*Sparse"),
        (lambda: pd.DataFrame({"odd": [object()]}), "type object.*register_type"),
    ],
)
def test_what_cannot_come_back_is_refused(make, cause):
    with pytest.raises(fr.UnstorableValue, match=cause):
        encode(make())


def test_an_oversized_table_is_refused_before_it_is_joined():
    with pytest.raises(fr.LimitExceeded):
        encode(pa.table({"a": pa.chunked_array([np.zeros(2**20)] * 10_000)}))


def test_tables_are_shown_as_rows():
    frame = pd.DataFrame({"a": [{"b": 1}, None], "at": TIMES[1:]}, pd.Index(["x", "y"], name="id"))
    assert to_json(encode({"frame": frame}))["frame"] == [
        {"id": "x", "a": {"b": 1}, "at": "2026-10-25T01:30:00"},
        {"id": "y", "a": None, "at": None},
    ]
    assert to_json(encode([pa.table({"a": [1]}), pl.Series([2])])) == [[{"a": 1}], [2]]


@attrs.frozen(cache_hash=True)
class Point:
    _name: str = attrs.field(converter=lambda name: name + "!")
    x: int = 0

    @cached_property
    def far(self):
        raise AssertionError("storing a point must not compute this")


@attrs.define(slots=False)
class Line:
    start: Point


def test_an_attrs_class_is_rebuilt_without_its_converters(monkeypatch):
    line = Line(Point("a"))
    before = encode(line)
    assert hash(again(line).start) == hash(line.start)
    assert (encode(line), again(line)) == (before, line)

    @attrs.define
    class Longer:
        start: Point
        end: Point = attrs.Factory(lambda self: self.start, takes_self=True)

    monkeypatch.setitem(globals(), "Line", Longer)
    assert decode(before).end == line.start


def test_a_registered_type(monkeypatch):
    monkeypatch.setattr(registry, "_dumps", {})
    monkeypatch.setattr(registry, "_loads", {})
    fr.register_type(array, lambda each: (each.typecode, each.tobytes()), lambda stored: array(*stored))
    data = encode(array("b", [65]))
    assert (decode(data), to_json(data)) == (array("b", [65]), ["b", "A"])
    registry._loads.clear()
    values._dump_for.cache_clear()
    assert decode(data).value == ("b", b"A") and encode(decode(data)) == data
    with pytest.raises(UnreadableValue, match=r"array\.array was stored through register_type"):
        decode(data, importing=True)
    with pytest.raises(fr.InvalidInput, match="dict can't be registered"):
        fr.register_type(dict, list, dict)


@fr.step
def total(frame: pd.DataFrame) -> pl.DataFrame:
    return pl.DataFrame({"total": [int(frame["n"].sum())]})


@fr.workflow
async def sums(table: pa.Table) -> pl.DataFrame:
    result = await total(table.to_pandas()[1:])
    await fr.hook("go")
    return result


def test_tables_pass_through_a_run_and_its_replay(local):
    run = sums.start(pa.table({"n": range(100_000)}))
    run.send("go", None)
    assert run.result().item() == sum(range(100_000))
    fr.testing.replay(sums, run.history())
