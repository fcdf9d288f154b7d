"""Puts JSON numbers in quotes where a `Decimal` awaits them. Pydantic would round them or drop their zeros.

In a JSON Schema, a `Decimal` is any of a number and a string, and so is `float | str`. A number that a float
would round is quoted for both. One such as 19.90 is quoted only for a `Decimal`, which takes the `marked`
schema to tell: the same one, with `MARK` in the string of each `Decimal`. It is empty if there is none.
"""

import json
from typing import Any

from forerun.storage.codec import json_schema, long_floats
from forerun.storage.codec.long_floats import LongFloat, is_long, is_padded
from forerun.storage.codec.values import decode, encode

MARK = "x-decimal"


def quote(schema: bytes, marked: bytes, value: Any) -> Any:
    """Returns the value itself if nothing in it needs quotes."""
    awaited: set[int] = set()
    if long := {id(each) for each in long_floats.within(value) if is_long(each, each.digits)}:
        for part, branches in json_schema.choices(schema, value):
            if id(part) in long and _of_type(branches, "number") and _of_type(branches, "string"):
                awaited.add(id(part))
    # Another model of a union may have a float in the same place, which would refuse the text.
    for part, branches in json_schema.choices(marked, value, only_fitting=True) if marked else ():
        if type(part) is LongFloat and {MARK in each for each in _of_type(branches, "string")} == {True}:
            awaited.add(id(part))

    def rewrite(part: Any) -> Any:
        if type(part) is dict:
            return {name: rewrite(each) for name, each in part.items()}
        if type(part) is list:
            return list(map(rewrite, part))
        return part.digits if id(part) in awaited else part

    return rewrite(value) if awaited else value


def quote_encoded(schema: bytes, marked: bytes, data: bytes) -> bytes:
    """As `quote`, for a value in its stored form."""
    if not (schema and long_floats.may_be_in(data)):
        return data
    value = decode(data, keep_digits=True)
    return data if (quoted := quote(schema, marked, value)) is value else encode(quoted)


def keep_places(marked: bytes, text: str) -> str:
    """Quotes a 20.0 for its `Decimal`. Pydantic keeps that place of a float's, but drops it from JSON."""
    if not marked:
        return text
    value = json.loads(text, parse_float=lambda each: LongFloat(each) if is_padded(each) else float(each))
    return json.dumps(quote(marked, marked, value))


def _of_type(branches: list[Any], kind: str) -> list[dict[str, Any]]:
    return [branch for branch in branches if isinstance(branch, dict) and branch.get("type") == kind]
