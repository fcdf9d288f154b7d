"""Turns a user's subclasses of `str` and `float`, such as enums and NumPy's, into what the log gives back.

The log's encoder refuses most of them, and a replay would compare the rest with their plain copies.
"""

from typing import TypeVar

import msgspec

S = TypeVar("S", bound=msgspec.Struct)

plain_text = str.__str__  # `str()` would give an enum member's name


def _base_value(value: object) -> object:
    for kind, convert in ((str, plain_text), (float, float), (int, int)):
        if isinstance(value, kind):
            return convert(value)
    raise NotImplementedError(f"{type(value).__name__} is neither text nor a number")


_encode = msgspec.msgpack.Encoder(enc_hook=_base_value).encode


def plain_copy(struct: S) -> S:
    return msgspec.msgpack.decode(_encode(struct), type=type(struct))
