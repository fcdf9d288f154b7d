"""A stored value as strict JSON data, made without any of the user's classes."""

import json
import math
from base64 import urlsafe_b64encode
from datetime import timedelta
from typing import Any

import msgspec
from msgpack import ExtType

from forerun.errors import UnreadableValue
from forerun.storage.codec import outlines, tables
from forerun.storage.codec.tags import Parts, Tag, pack, read_shape, unpack
from forerun.storage.codec.values import decode, encode

_MAX_DECIMAL_BITS = 14_000  # Python refuses to print an integer of more than 4,300 digits.


def to_json(data: bytes, by_alias: bool = False) -> Any:
    """Plain data for display or for a schema. `by_alias` names a model's fields as its JSON Schema does."""
    try:
        return _view(unpack(outlines.whole(data), object_pairs_hook=tuple), by_alias)
    except Exception:
        return f"<unreadable value of {len(data):,} bytes>"


def _view(node: Any, by_alias: bool) -> Any:
    if type(node) is list:
        if node and type(node[0]) is ExtType:
            return _tagged(node, by_alias)
        return [_view(item, by_alias) for item in node]
    if type(node) is tuple:  # a map's pairs: its keys may be arrays
        return _object(node, by_alias)
    return _scalar(node)


def _scalar(value: Any) -> Any:
    match value:
        case str():
            return value if value.isascii() else value.encode(errors="backslashreplace").decode()
        case int():
            return value if value.bit_length() <= _MAX_DECIMAL_BITS else hex(value)
        case None:
            return None
        case float():
            return value if math.isfinite(value) else None
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return urlsafe_b64encode(value).decode()
        case complex():
            return str(value).strip("()")
        case timedelta():
            return msgspec.to_builtins(value)
    return str(value)


def _object(pairs: Any, by_alias: bool) -> dict[str, Any]:
    return {_key(_view(key, by_alias)): _view(value, by_alias) for key, value in pairs}


def _key(key: Any) -> str:
    if isinstance(key, list):
        return ",".join(map(_key, key))
    return key if isinstance(key, str) else json.dumps(key)


def _tagged(node: Parts, by_alias: bool) -> Any:
    head, *parts = node
    match head.code:
        case Tag.TUPLE | Tag.SET | Tag.FROZENSET | Tag.NAMED_TUPLE:
            return _view(parts, by_alias)
        case Tag.DEQUE:
            return _view(parts[1:], by_alias)
        case Tag.DICT | Tag.ORDERED_DICT | Tag.COUNTER | Tag.DEFAULT_DICT:
            parts = parts[len(parts) % 2 :]  # A defaultdict starts with its factory.
            return _object(zip(parts[::2], parts[1::2], strict=True), by_alias)
        case Tag.MODEL | Tag.DATACLASS:
            shape = read_shape(head.data)
            if shape.root and parts:
                return _view(parts[0], by_alias)
            aliases = dict(shape.aliases) if by_alias else {}
            names = [aliases.get(name, name) for name in shape.fields + shape.extra]
            return _object(zip(names, parts, strict=False), by_alias)
        case Tag.ENUM | Tag.TEXT | Tag.PYDANTIC_TYPE:
            return _view(parts[1], by_alias)
        case Tag.REGISTERED | Tag.CUSTOM | Tag.BYTEARRAY | Tag.PATTERN:
            return _view(parts[0], by_alias)
        case Tag.SECRET:
            return "**********"
        case Tag.BIG_INT:
            return _scalar(int.from_bytes(parts[0], signed=True))
        case Tag.COMPLEX:
            return _scalar(complex(*parts))
        case Tag.LONG_FLOAT:
            return float(parts[0])
        case Tag.TIMEDELTA:
            return _scalar(timedelta(*parts))
        case Tag.RANGE:
            return _object(zip(("start", "stop", "step"), parts, strict=True), by_alias)
        case Tag.DATETIME | Tag.TIME:
            return parts[0][:-6] + "Z" if parts[0].endswith("+00:00") else parts[0]
        case Tag.EXCEPTION:
            return {"error": parts[0], "message": parts[1]}
        case Tag.OBJECT_ARRAY:
            start = parts[0] + 1
            return _fold(_view(parts[start:], by_alias), parts[1:start])
        case Tag.ARRAY | Tag.NUMPY_SCALAR:
            return _array(node)
        case Tag.TABLE:
            return _table(node, by_alias)
    return f"<value with unknown tag {head.code}>"


def _fold(items: Parts, shape: list[int]) -> Any:
    if not shape:
        return items[0]
    step = math.prod(shape[1:])
    return [_fold(items[row * step : (row + 1) * step], shape[1:]) for row in range(shape[0])]


def _array(node: Parts) -> Any:
    try:
        array = decode(pack(node))
    except UnreadableValue:  # NumPy isn't installed here.
        return f"<array of shape {tuple(node[2])}>"
    return _elements(array.astype(str) if array.dtype.kind == "M" else array)


def _table(node: Parts, by_alias: bool) -> Any:
    try:
        value = decode(pack(_with_maps(node)))
    except UnreadableValue:  # Its library isn't installed here.
        return f"<{node[1]} {node[2]}>"
    return to_json(encode(tables.as_plain(node[1], value)), by_alias)


def _with_maps(node: Any) -> Any:
    if type(node) is tuple:
        return {key: _with_maps(value) for key, value in node}
    return list(map(_with_maps, node)) if type(node) is list else node


def _elements(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_elements(item) for item in value] if isinstance(value, list | tuple) else _scalar(value)
