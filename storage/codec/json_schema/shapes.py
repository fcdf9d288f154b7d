"""Checks that a value has the JSON types and keys that a pydantic type's schema asks for.

Constraints are left to pydantic, which has its own rules for them. They count here only where they choose
between the branches of a union, since pydantic would convert what one branch refuses to fit another.
"""

import json
from functools import lru_cache

from forerun.storage.codec.json_schema.assertions import BOUNDS
from forerun.storage.codec.json_schema.evaluation import Document, Evaluation, Unfinished
from forerun.storage.codec.json_schema.patterns import pydantic_pattern
from forerun.storage.codec.tags import unpack

_CONSTRAINTS = frozenset({*BOUNDS, "pattern"} - {"multipleOf"})
_KEYWORDS = _CONSTRAINTS | {"type", "const", "enum", "required", "$ref", "allOf", "anyOf", "oneOf", "items"}
_KEYWORDS |= {"prefixItems", "properties", "patternProperties", "additionalProperties", "dependentSchemas"}


def shape_faults(schema: bytes, value: object) -> list[tuple[tuple[str | int, ...], str]]:
    """Each path that is wrong, and why. A value that is too costly to check is left to pydantic."""
    try:
        found = Evaluation(_shape(schema), pydantic_pattern).faults(value)
    except Unfinished:
        return []
    return [(fault.path, fault.message()) for fault in found]


def has_nan_or_infinity(data: bytes) -> bool:
    """Of a stored value. Its JSON form shows these as null, which says nothing of their type."""
    try:
        json.dumps(unpack(data, object_pairs_hook=list), allow_nan=False, default=repr)
    except ValueError:
        return True
    return False


@lru_cache(maxsize=128)
def _shape(schema: bytes) -> Document:
    from referencing.jsonschema import DRAFT202012

    root = json.loads(schema)
    pending, rivals = [root], set[int]()
    while pending:
        if not isinstance(part := pending.pop(), dict):
            continue
        if id(part) not in rivals:
            for keyword in _CONSTRAINTS:
                part.pop(keyword, None)
        if len(branches := [each for each in part.get("anyOf", ()) if each != {"type": "null"}]) > 1:
            rivals.update(map(id, branches))
        pending += DRAFT202012.subresources_of(part)
    return Document(schema, root, DRAFT202012, _KEYWORDS, branches_may_overlap=True)
