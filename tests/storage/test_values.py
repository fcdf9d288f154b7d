import copy
import dataclasses
import enum
import gc
import ipaddress
import json
import os
import re
import subprocess
import sys
import threading
import tracemalloc
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Generic, Literal, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import jsonschema
import msgpack
import numpy as np
import pydantic
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from forerun.checks import VALUE_BYTES
from forerun.errors import LimitExceeded, UnreadableValue, UnstorableValue
from forerun.storage.codec.json_view import to_json
from forerun.storage.codec.long_floats import LongFloat
from forerun.storage.codec.registry import register
from forerun.storage.codec.tags import Shape, Tag
from forerun.storage.codec.values import Record, decode, encode, encode_flat_call

T = TypeVar("T")


class Colour(enum.StrEnum):
    RED = "red"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Marker(enum.Enum):
    OPAQUE = object()


class Point(NamedTuple):
    x: int
    y: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    name: str


@dataclasses.dataclass
class Doubled:
    n: int

    def __post_init__(self):
        self.n *= 2
        self.note = "derived"

    @cached_property
    def lock(self):
        return threading.Lock()


class Box(pydantic.BaseModel, Generic[T]):
    item: T


class Numbers(pydantic.RootModel[list[int]]):
    pass


class Order(pydantic.BaseModel, extra="allow"):
    total: int = pydantic.Field(alias="Total")
    at: datetime = datetime(2026, 1, 1, tzinfo=UTC)
    site: pydantic.HttpUrl | None = None
    token: pydantic.SecretStr | None = None
    boxes: list[Box[Colour]] = []
    _seen: int = 0
    _notes: list = pydantic.PrivateAttr(default_factory=list)
    _owner: str

    @pydantic.field_validator("total")
    @classmethod
    def add_tax(cls, total):
        return total + 1


def copied(value):
    return decode(encode(value))


def nest(depth, wrap, value=0):
    for _ in range(depth):
        value = wrap(value)
    return value


def python(*arguments, cwd=None, **env):
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, cwd=cwd, env=os.environ | env, text=True).strip()


SAMPLES = [
    *(None, True, 2**80, -(2**63) - 1, 2**64, float("nan"), -0.0, 1j, "a\0\ud800", "\ud83d\ude00", b"\xc1"),
    *((), (1, [2, (3,)]), {(1, 2)}, frozenset({None}), {1: "a", None: 2.0}, {(1,): {Key("k"): 1}}),
    *(bytearray(b"a"), [bytearray(b"a")] * 40, [2**80] * 40, [{2**80: 1}] * 40, [[0]] * 2000 + [[(1,)]]),
    *(Decimal("1.10"), Fraction(1, 3), UUID(int=5), Path("/a/\udcff"), PureWindowsPath("C:/a"), range(2**70)),
    *(date(2026, 1, 2), time(1, 2, fold=1), time(1, tzinfo=ZoneInfo("Asia/Tokyo")), timedelta.min),
    datetime(2026, 11, 1, 1, 30, fold=1, tzinfo=ZoneInfo("America/New_York")),
    datetime(2026, 1, 1, tzinfo=timezone(timedelta(hours=-3), "BRT")),
    *(OrderedDict(b=1, a=2), Counter("aab"), deque([1], 3), defaultdict(list, a=[1]), defaultdict(None)),
    *(ipaddress.ip_network("10.0.0.0/8"), re.compile("a", re.I), ValueError("a", 1)),
    *(Colour.RED, Access.READ | Access.WRITE, Access(0), Marker.OPAQUE, Point(1), Key("a"), Doubled(1)),
    *(Box(item=(1,)), Box[int](item=1), Box[list[Box[int]] | None](item=None), Box[Literal["a"]](item="a")),
    *(Numbers([1]), pydantic.RootModel[int](1), Box.model_construct(), pydantic.ByteSize(5)),
    *(pydantic.AnyUrl("s3://a/b"), pydantic.PostgresDsn("postgres://a,b/c"), pydantic.SecretBytes(b"a")),
    *(pydantic.NameEmail("A B", "a@b.example"), pydantic.NameEmail("a@b", "a@b.example")),
    *(np.float64(1.5), np.bool_(True), np.str_("a\0"), np.bytes_(b"a\0"), np.datetime64("2026-01-01")),
    *(np.array(3), np.zeros((0, 2)), np.arange(6, dtype=">i2").reshape(2, 3).T, np.arange(9)[::2]),
    *(np.array(["a", "bc"]), np.array([[{1}, None]]), np.zeros(2, [("a", "i4"), ("b", "f8", (2,))])),
]


@pytest.mark.parametrize("value", SAMPLES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_as_it_went_in(value):
    data = encode(value)
    back = decode(data)
    assert (type(back), repr(back)) == (type(value), repr(value))
    assert encode(back) == data
    assert data[0] != 0xC1
    view = json.dumps(to_json(data), allow_nan=False, ensure_ascii=False).encode()
    assert b"unreadable" not in view and b"unknown tag" not in view


hashables = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats(allow_nan=False)
    | st.text(st.characters(exclude_categories=()))
    | st.binary()
    | st.decimals(allow_nan=False)
    | st.timedeltas()
    | st.datetimes(timezones=st.sampled_from([None, UTC])),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=3) | st.builds(Key, inner),
    max_leaves=4,
)
anything = st.recursive(
    hashables | st.sets(hashables, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | inner.map(lambda item: [item] * 33)
        | st.dictionaries(hashables, inner, max_size=3)
        | st.builds(Box, item=inner)
    ),
    max_leaves=4,
).filter(lambda value: len(repr(value)) < 50_000)


@seed(1)
@settings(max_examples=200, deadline=None, database=None)
@given(anything)
def test_any_mixture_survives(value):
    data = encode(value)
    assert decode(data) == value
    assert encode(decode(data)) == data
    assert "unreadable" not in json.dumps(to_json(data), allow_nan=False)


any_scalar = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.binary()


@seed(2)
@settings(max_examples=100, deadline=None, database=None)
@given(st.lists(any_scalar, max_size=3), st.dictionaries(st.text(), any_scalar, max_size=2))
def test_scalars_have_the_same_encoding_alone_in_a_call_and_in_a_list(args, kwargs):
    assert encode_flat_call(tuple(args), kwargs) in (encode([args, kwargs]), None)
    assert [encode(each) for each in args] == [encode([each])[1:] for each in args]
    assert encode_flat_call((1, "a"), {"b": None}) == encode([[1, "a"], {"b": None}])
    assert encode_flat_call(((1,),), {}) is None


def test_a_model_keeps_its_whole_state_and_is_not_validated_again():
    order = Order(
        Total=1,
        at="2026-01-01T00:00+02:00",
        site="https://a.example",
        token="t",
        boxes=[{"item": "red"}],
        x=1,
    )
    order._seen = 3
    back = copied(order)
    assert back == order
    assert (back.total, back.x, back._seen, back.token.get_secret_value()) == (2, 1, 3, "t")
    assert type(back.boxes[0]) is Box[Colour]
    assert copied(Order(Total=1)).model_fields_set == {"total"}
    assert to_json(encode(order)) == order.model_dump(mode="json")
    jsonschema.validate(to_json(encode(order), by_alias=True), Order.model_json_schema())


def test_a_dataclass_keeps_what_post_init_made_but_not_its_caches():
    value = Doubled(1)
    assert value.lock
    assert vars(copied(value)) == {"n": 2, "note": "derived"}


def test_large_buffers_are_copied_once_and_come_back_writable():
    value = {"a": np.arange(2**20), "b": [b"x" * 2**23, 2**80], "c": "end", "d": [b"y" * 2**16] * 200}
    tracemalloc.start()
    data = encode(value)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(data) * 1.1
    back = decode(data)
    assert np.array_equal(back["a"], value["a"]) and back["a"].flags.writeable
    assert (back["b"], back["c"], back["d"]) == (value["b"], "end", value["d"])
    edge = [{b"x" * size: size} for size in (2**16 - 1, 2**16)]
    assert copied(edge) == edge and copied(edge * 20) == edge * 20


@pytest.mark.parametrize(
    "dtype",
    [
        np.dtype([("a", "u1"), ("b", "i8")], align=True),
        np.dtype([("outer", np.dtype([("a", "u1"), ("b", "i4")], align=True), (2,)), ("c", "g")]),
        *map(np.dtype, ["g", ">g", "G"]),
    ],
)
def test_an_arrays_padding_is_not_stored(dtype):
    array = np.ones(3, dtype)
    data = encode(array)
    assert np.array_equal(decode(data), array)
    raw = array.view(np.uint8)
    for index in range(len(raw)):
        raw[index] ^= 1
        with np.errstate(all="ignore"):
            assert (encode(array) == data) == np.array_equal(array, np.ones(3, dtype))
        raw[index] ^= 1


def test_the_dicts_of_objects_are_looked_into():
    rows = [vars(Doubled((1,))) for _ in range(40)]
    assert copied(rows) == rows


def test_a_large_value_sets_off_no_string_of_collections():
    boxes = [Box(item=[number]) for number in range(20_000)]
    usual, before = gc.get_threshold(), gc.get_stats()
    back = copied(boxes)
    assert (
        sum(new["collections"] - old["collections"] for old, new in zip(before, gc.get_stats(), strict=True))
        < 5
    )
    assert back == boxes
    with pytest.raises(UnstorableValue):
        encode([*boxes, object()])
    with pytest.raises(UnreadableValue):
        decode(encode(boxes)[:-1])
    assert gc.get_threshold() == usual


def test_the_collectors_settings_stay_the_programs_own():
    code = """
import gc, os
from forerun.storage.codec.registry import register
from forerun.storage.codec.values import decode, encode

class Call:
    pass

def during_decode(act):
    register(Call, "call", lambda call: None, lambda _: act())
    decode(encode([bytes(2**20), Call()]))

def fork():
    if not os.fork():
        print(gc.get_threshold()[0], flush=True)
        os._exit(0)
    os.wait()

gc.set_threshold(123)
during_decode(fork)
during_decode(lambda: decode(encode(bytes(2**20))))
print(gc.get_threshold()[0])
during_decode(lambda: (gc.set_threshold(456), gc.disable()))
print(gc.get_threshold()[0], gc.isenabled())
"""
    assert python("-c", code).split() == ["123", "123", "456", "False"]


def test_unstorable_values_are_named():
    @dataclasses.dataclass
    class Local:
        pass

    class Text(str):
        pass

    loop = list(range(50))
    loop += [loop, loop]
    for value, name in [
        (threading.Lock(), "_thread.lock"),
        (Local(), "Local"),
        (Text(), "Text"),
        (loop, "list that contains itself"),
        (memoryview(b""), "memoryview"),
        (msgpack.ExtType(1, b""), "ExtType"),
        (np.ma.array([1]), "MaskedArray"),
        (defaultdict(lambda: 1), "defaultdict"),
    ]:
        for holder in (value, [{"a": value}] * 50):
            with pytest.raises(UnstorableValue, match=name):
                encode(holder)


@pytest.mark.parametrize(
    "wrap", [lambda v: [v], lambda v: [v, *range(40)], lambda v: {"a": v}, lambda v: Box(item=v), Point]
)
def test_nesting_stops_at_100(wrap):
    deepest = nest(100, wrap, Decimal(1))
    assert copied(deepest) == deepest
    assert not isinstance(to_json(encode(deepest)), str)
    with pytest.raises(LimitExceeded, match="100 deep"):
        encode(nest(101, wrap))


def test_size_stops_at_256_mib():
    assert len(encode(bytes(VALUE_BYTES - 5))) == VALUE_BYTES
    with pytest.raises(LimitExceeded, match="268,435,457 bytes"):
        encode(bytes(VALUE_BYTES - 4))
    with pytest.raises(LimitExceeded, match="at least"):
        encode([{"page": "x" * 2**20}] * 100_000)
    with pytest.raises(LimitExceeded, match="at least"):
        encode(np.broadcast_to(0, (2**50,)))


def test_keys_and_huge_integers_count_once_and_before_they_are_all_packed(monkeypatch):
    monkeypatch.setattr("forerun.storage.codec.values.VALUE_BYTES", 1 << 20)
    key, number = "k" * 10_000, 1 << 80_000
    for item in ({key: 1}, [{"a": {key: 1}}], {key: 1, 2: 3}, number, {number: 1}):
        assert copied([item] * 100) == [item] * 100
        with pytest.raises(LimitExceeded, match="at least"):
            encode([item] * 1000)
    numbers = {number + index for index in range(100)}
    assert copied(numbers) == numbers


def test_sets_encode_alike_under_any_hash_seed_and_heavy_libraries_stay_unloaded():
    code = (
        "import sys; from forerun.storage.codec.values import *; import forerun.storage.codec.exceptions;"
        "from forerun.storage.codec.json_view import to_json;"
        "data = encode({frozenset('abc'), *'defg', ('h', 1)}); decode(data); to_json(data);"
        "assert not {'pydantic', 'numpy'} & set(sys.modules); print(data.hex())"
    )
    assert python("-c", code, PYTHONHASHSEED="1") == python("-c", code, PYTHONHASHSEED="2")


SCRIPT = """
import pydantic
from forerun.storage.codec.values import decode, encode

class Cart(pydantic.BaseModel):
    items: list[str]

if __name__ == "__main__":
    data = encode(Cart(items=["tea"]))
    assert type(decode(data)) is type(decode(data, importing=True)) is Cart
    print(data.hex())
"""


@pytest.mark.parametrize("launch", [["tea_shop.py"], ["-m", "tea_shop"]])
def test_a_class_from_the_entry_script_is_a_record_until_imported(tmp_path, monkeypatch, launch):
    (tmp_path / "tea_shop.py").write_text(SCRIPT)
    data = bytes.fromhex(python(*launch, cwd=tmp_path))
    with pytest.raises(UnreadableValue, match=r"tea_shop\.Cart"):
        decode(data, importing=True)
    monkeypatch.syspath_prepend(tmp_path)
    record = decode(data)
    assert "tea_shop" not in sys.modules
    assert record.items == record["items"] == ["tea"]
    assert dict(record) == to_json(data) == {"items": ["tea"]}
    assert repr(record) == "Record<tea_shop.Cart>(items=['tea'])"
    assert {record} == {copy.deepcopy(record)}
    assert encode(record) == data
    assert decode(data, importing=True) == sys.modules.pop("tea_shop").Cart(items=["tea"])


def stored(tag, name, **fields):
    return msgpack.packb([Shape(__name__, name, tuple(fields)).head(tag), *fields.values()])


def test_a_class_may_gain_fields_that_have_defaults():
    assert decode(stored(Tag.NAMED_TUPLE, "Point", x=1, gone=2)) == Point(1, 0)
    order = decode(stored(Tag.MODEL, "Order", total=1, gone=2))
    assert (order.boxes, order._seen, order._notes) == ([], 0, [])
    del order._seen
    assert copied(order).__pydantic_private__ == {"_notes": []}


@pytest.mark.parametrize(
    "data",
    [
        stored(Tag.MODEL, "Order"),
        stored(Tag.DATACLASS, "Key"),
        stored(Tag.DATACLASS, "Path"),
        stored(Tag.MODEL, "python"),
    ],
)
def test_a_class_that_no_longer_fits_is_never_built(data):
    assert type(decode(data)) is Record
    with pytest.raises(UnreadableValue):
        decode(data, importing=True)


def test_registered_types_travel():
    class Handle:
        def __init__(self, key):
            self.key = key

    register(Handle, "test handle", lambda handle: handle.key, Handle)
    data = encode(Handle(("run", 1)))
    assert decode(data).key == ("run", 1)
    assert decode(data.replace(b"test", b"lost")).value == ("run", 1)


@pytest.mark.parametrize("data", [b"", b"\xc1", b"\x92\x01", b"\x91\xc7\x00\x7f"])
def test_damaged_data_is_reported(data):
    with pytest.raises(UnreadableValue):
        decode(data)
    assert to_json(data).startswith("<")


def test_the_stored_format_never_changes():
    def head(code, detail=None):
        return msgpack.ExtType(code, msgpack.packb(detail) if detail else b"")

    for value, tree in [
        ((1, {"b", "a"}), [head(1), 1, [head(2), "a", "b"]]),
        ({(): 2**64}, [head(4), [head(1)], [head(32), b"\1" + bytes(8)]]),
        (Decimal("1.0"), [head(36), "Decimal", "1.0"]),
        (LongFloat("0.10000000000000001"), [head(45), "0.10000000000000001"]),
        (datetime(2026, 1, 2, tzinfo=UTC), [head(37), "2026-01-02T00:00:00+00:00", 0, [0]]),
        (Box(item=1), [head(16, {"module": __name__, "name": "Box", "fields": ["item"]}), 1]),
    ]:
        assert encode(value) == msgpack.packb(tree)
        assert decode(msgpack.packb(tree)) == value


plain = st.recursive(
    any_scalar, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(any_scalar, inner, max_size=3)
)


@seed(3)
@settings(max_examples=200, deadline=None, database=None)
@given(plain | st.sampled_from(["\ud800", {"\udfff": 1}, -(2**63), 2**64 - 1, 2**64, "x" * 256, [0] * 16]))
def test_a_small_plain_value_is_stored_and_read_as_it_is_inside_any_other(value):
    within = encode((value,))
    assert within == encode((None,))[:-1] + encode(value)
    assert repr(decode(encode(value))) == repr(decode(within)[0])
