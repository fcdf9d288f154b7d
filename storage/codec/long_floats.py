"""JSON numbers that have more digits than a float keeps, or that end in zeros, as 19.90 does."""

from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from typing import Any

from forerun.storage.codec.tags import Tag, pack

_STORED_HEAD = pack([Tag.LONG_FLOAT.head, None])[:-1]
_ALWAYS_KEPT = 15  # digits


class LongFloat(float):
    """It carries its digits from where JSON is read to where its type is known. Users never get one."""

    __slots__ = ("digits",)

    def __init__(self, digits: str) -> None:
        self.digits = digits


def is_long(number: float, text: str) -> bool:
    """Whether `text` says more than the float that it was read as. C writes 0.1 as 0.10000000000000001."""
    return prints_differently(number, text) and Decimal(text) != Decimal(f"{number:.17g}")


def is_padded(text: str) -> bool:
    """Whether a `Decimal` of this text has more places than its value needs."""
    return text.endswith("0") and "e" not in text.lower()


def prints_differently(number: float, text: str) -> bool:
    """Whether a `Decimal` made from `number` would differ from the `text` that it was read from."""
    if (len(text) <= _ALWAYS_KEPT and abs(number) > 1e-300) or text == repr(number):
        return False
    try:
        return Decimal(text) != Decimal(repr(number))
    except InvalidOperation:
        raise ValueError(f"the exponent of {text[:40]} is too large") from None


def within(value: Any) -> Iterator[LongFloat]:
    """The value if it is a `LongFloat`, or those in its lists and dicts."""
    if type(value) is LongFloat:
        yield value
    elif type(value) in (dict, list):
        for part in value.values() if type(value) is dict else value:
            yield from within(part)


def may_be_in(data: bytes) -> bool:
    """Never false of an encoded value that has one."""
    return _STORED_HEAD in data
