"""How the standard library's types, and pydantic's field types, come apart and go back together."""

import ipaddress
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import partial
from itertools import chain
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Annotated, Any
from uuid import UUID
from zoneinfo import ZoneInfo

from msgpack import ExtType

from forerun.errors import UnstorableValue
from forerun.storage.codec.long_floats import LongFloat
from forerun.storage.codec.tags import Buffer, Dump, Load, Parts, Tag

_MICROSECOND = timedelta(microseconds=1)
_FACTORIES = {cls.__name__: cls for cls in (list, set, dict, int, float, str, bool, tuple, Counter, deque)}
_TEXT_TYPES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(date, Decimal, Fraction, UUID, PosixPath, PurePosixPath, PureWindowsPath),
        *(ipaddress.IPv4Address, ipaddress.IPv4Network, ipaddress.IPv4Interface),
        *(ipaddress.IPv6Address, ipaddress.IPv6Network, ipaddress.IPv6Interface),
    )
}


def flat_pairs(mapping: dict[Any, Any]) -> Parts:
    """The keys and values in one list, by turns."""
    return list(chain.from_iterable(mapping.items()))


def _mapping(parts: Parts) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _dump_defaultdict(value: defaultdict[Any, Any]) -> tuple[ExtType, Parts]:
    factory = value.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise UnstorableValue(f"Can't store a defaultdict whose factory is {factory!r}. Make it a dict.")
    return Tag.DEFAULT_DICT.head, [factory and factory.__name__, *flat_pairs(value)]


def _dump_zone(moment: datetime | time) -> Any:
    if (zone := moment.tzinfo) is None:
        return None
    cls = type(zone)
    if isinstance(zone, ZoneInfo) and zone.key:
        return zone.key
    # Pydantic gives every offset that it parses a class of its own.
    if cls is timezone or (cls.__name__ == "TzInfo" and cls.__module__.startswith("pydantic_core")):
        offset = zone.utcoffset(None) or timedelta()
        named = cls is timezone and zone.tzname(None) != timezone(offset).tzname(None)
        return [offset // _MICROSECOND, zone.tzname(None)] if named else [offset // _MICROSECOND]
    # boto3 gives these to every time in a response, and so to some in its errors.
    if cls.__module__.startswith("dateutil.") and cls.__name__ in ("tzutc", "tzoffset", "tzlocal"):
        return [(moment.utcoffset() or timedelta()) // _MICROSECOND]
    raise UnstorableValue(
        f"Can't store a time zone of type {cls.__module__}.{cls.__qualname__}. "
        "Use datetime.timezone or zoneinfo.ZoneInfo(key)."
    )


def _dump_moment(head: ExtType, value: datetime | time) -> tuple[ExtType, Parts]:
    return head, [value.isoformat(), value.fold, _dump_zone(value)]


def _load_moment(cls: type[datetime] | type[time], parts: Parts) -> datetime | time:
    text, fold, zone = parts
    if zone is not None:
        zone = ZoneInfo(zone) if isinstance(zone, str) else timezone(zone[0] * _MICROSECOND, *zone[1:])
    return cls.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _load_text(parts: Parts) -> Any:
    name, text = parts
    return date.fromisoformat(text) if name == "date" else _TEXT_TYPES[name](text)


def _as_it_is(members: Any) -> Any:
    return members


_adapt_set: Callable[[Any], Any] = _as_it_is


def register_sets(adapt: Callable[[Any], Any], set_type: type, frozenset_type: type) -> None:
    """Lets `adapt` replace each decoded set by one of these subclasses, which iterate in stored order."""
    global _adapt_set
    _adapt_set = adapt
    DUMPS[set_type] = lambda value: (Tag.SET.head, list(value))
    DUMPS[frozenset_type] = lambda value: (Tag.FROZENSET.head, list(value))


def pydantic_dump(cls: type) -> Dump | None:
    """How to store one of pydantic's own URL, e-mail and secret types."""
    name = cls.__name__
    if cls.__module__ == "pydantic.networks":
        return lambda value: (Tag.PYDANTIC_TYPE.head, [name, str(value)])
    if cls.__module__ == "pydantic_core._pydantic_core" and name in ("Url", "MultiHostUrl"):
        return lambda value: (Tag.PYDANTIC_TYPE.head, [f"core.{name}", str(value)])
    if cls.__module__ == "pydantic.types" and name in ("Secret", "SecretStr", "SecretBytes"):
        return lambda value: (Tag.SECRET.head, [name, value.get_secret_value()])
    if cls.__module__ == "pydantic.types" and name == "ByteSize":
        return lambda value: (Tag.PYDANTIC_TYPE.head, [name, int(value)])
    return None


def _load_pydantic_type(parts: Parts) -> Any:
    import pydantic
    import pydantic_core
    from pydantic import networks

    name, text = parts
    if name == "NameEmail":
        display, _, address = text.removesuffix(">").rpartition(" <")
        return pydantic.NameEmail(display[1:-1] if "@" in display else display, address)
    others = {
        "core.Url": pydantic_core.Url,
        "core.MultiHostUrl": pydantic_core.MultiHostUrl,
        "ByteSize": pydantic.ByteSize,
    }
    if name in others:
        return others[name](text)
    if name not in networks.__all__ or not name.endswith(("Url", "Dsn")):
        raise ValueError(f"pydantic has no URL type {name!r}")
    url = getattr(networks, name)(text)
    if str(url) == text:
        return url
    # The field kept an empty path, to which the constructor adds a slash.
    exact: Any = Annotated[type(url), pydantic.UrlConstraints(preserve_empty_path=True)]
    return pydantic.TypeAdapter(exact).validate_python(text)


def _load_secret(parts: Parts) -> Any:
    from pydantic import Secret, SecretBytes, SecretStr

    return {"Secret": Secret, "SecretStr": SecretStr, "SecretBytes": SecretBytes}[parts[0]](parts[1])


DUMPS: dict[type, Dump] = {
    OrderedDict: lambda value: (Tag.ORDERED_DICT.head, flat_pairs(value)),
    Counter: lambda value: (Tag.COUNTER.head, flat_pairs(value)),
    defaultdict: _dump_defaultdict,
    deque: lambda value: (Tag.DEQUE.head, [value.maxlen, *value]),
    int: lambda value: (Tag.BIG_INT.head, [value.to_bytes(value.bit_length() // 8 + 1, signed=True)]),
    bytearray: lambda value: (Tag.BYTEARRAY.head, [Buffer(value)]),
    complex: lambda value: (Tag.COMPLEX.head, [value.real, value.imag]),
    LongFloat: lambda value: (Tag.LONG_FLOAT.head, [value.digits]),
    range: lambda value: (Tag.RANGE.head, [value.start, value.stop, value.step]),
    datetime: partial(_dump_moment, Tag.DATETIME.head),
    time: partial(_dump_moment, Tag.TIME.head),
    timedelta: lambda value: (Tag.TIMEDELTA.head, [value.days, value.seconds, value.microseconds]),
    re.Pattern: lambda value: (Tag.PATTERN.head, [value.pattern, value.flags]),
    **dict.fromkeys(_TEXT_TYPES.values(), lambda value: (Tag.TEXT.head, [type(value).__name__, str(value)])),
}

LOADS: dict[int, Load] = {
    Tag.TUPLE: tuple,
    Tag.SET: lambda parts: _adapt_set(set(parts)),
    Tag.FROZENSET: lambda parts: _adapt_set(frozenset(parts)),
    Tag.DICT: _mapping,
    Tag.ORDERED_DICT: lambda parts: OrderedDict(_mapping(parts)),
    Tag.COUNTER: lambda parts: Counter(_mapping(parts)),
    Tag.DEFAULT_DICT: lambda parts: defaultdict(parts[0] and _FACTORIES[parts[0]], _mapping(parts[1:])),
    Tag.DEQUE: lambda parts: deque(parts[1:], parts[0]),
    Tag.SECRET: _load_secret,
    Tag.BIG_INT: lambda parts: int.from_bytes(parts[0], signed=True),
    Tag.BYTEARRAY: lambda parts: bytearray(parts[0]),
    Tag.COMPLEX: lambda parts: complex(*parts),
    Tag.LONG_FLOAT: lambda parts: float(parts[0]),
    Tag.RANGE: lambda parts: range(*parts),
    Tag.TEXT: _load_text,
    Tag.DATETIME: partial(_load_moment, datetime),
    Tag.TIME: partial(_load_moment, time),
    Tag.TIMEDELTA: lambda parts: timedelta(*parts),
    Tag.PATTERN: lambda parts: re.compile(*parts),
    Tag.PYDANTIC_TYPE: _load_pydantic_type,
}
