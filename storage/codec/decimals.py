"""Puts long JSON numbers in quotes where a `Decimal` awaits them. Pydantic would round them as numbers."""

from typing import Any

from forerun.storage.codec import json_schema, long_floats
from forerun.storage.codec.long_floats import LongFloat
from forerun.storage.codec.values import decode, encode


def quote(schema: bytes, value: Any) -> Any:
    """In a JSON Schema, a `Decimal` is any of a number and a string."""
    awaited = {
        id(part)
        for part, branches in json_schema.choices(schema, value)
        if type(part) is LongFloat and _offers(branches, "number") and _offers(branches, "string")
    }

    def rewrite(part: Any) -> Any:
        if type(part) is dict:
            return {name: rewrite(each) for name, each in part.items()}
        if type(part) is list:
            return list(map(rewrite, part))
        return part.digits if id(part) in awaited else part

    return rewrite(value)


def quote_encoded(schema: bytes, data: bytes) -> bytes:
    """As `quote`, for a value in its stored form."""
    if schema and long_floats.may_be_in(data) and long_floats.is_in(value := decode(data, keep_digits=True)):
        return encode(quote(schema, value))
    return data


def _offers(branches: list[Any], kind: str) -> bool:
    return any(isinstance(branch, dict) and branch.get("type") == kind for branch in branches)
