"""Odd schemas and values are refused with a reason, and never as a fault of the store."""

import json
from dataclasses import dataclass

import pytest

from forerun.errors import InvalidInput, LimitExceeded
from forerun.storage.codec.json_schema import canonical_json, check_schema, describe, faults


@dataclass
class Box:
    content: object


@pytest.mark.parametrize("value", [10**5000, Box(object()), Box], ids=["digits", "field", "class"])
def test_what_has_no_json_form_is_refused(value):
    with pytest.raises(InvalidInput, match="an answer"):
        canonical_json(value, "an answer", 1 << 20, models=True)


@pytest.mark.parametrize("wrap", [list, Box])
@pytest.mark.parametrize("part", ["x" * 1000, {"k" * 1000: 0}, [0] * 1000, 1 << 4000], ids=type)
def test_an_oversized_value_is_refused_before_it_is_copied(wrap, part):
    terabytes = [[[part] * 2000] * 2000] * 2000
    with pytest.raises(LimitExceeded, match="limit of 65536"):
        canonical_json(wrap(terabytes), "an answer", 1 << 16, models=True)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"items": {"$ref": "#/required"}, "required": ["a"]}, "the target of .* is not valid"),
        ({"$ref": "#/x", "x": {"items": {"$ref": "#/missing"}}}, "points to nothing"),
        ({"$ref": "#/minimum/x", "minimum": 1}, "points to nothing"),
        ({"$ref": "#/required/x", "required": ["a"]}, "malformed"),
    ],
)
def test_a_reference_must_lead_to_a_schema(schema, message):
    with pytest.raises(InvalidInput, match=message):
        check_schema(json.dumps(schema).encode())


def test_a_recursive_schema_may_be_kept_under_any_key():
    schema = json.dumps({"$ref": "#/x", "x": {"type": "array", "items": {"$ref": "#/x"}}}).encode()
    check_schema(schema)
    assert (faults(schema, [[]]), faults(schema, [[1]])) == ((), (("$[0][0]", "1 is not of type 'array'"),))


@pytest.mark.parametrize(
    ("schema", "value", "message"),
    [
        ({"items": {"$ref": "#/items"}}, [1], "refers to itself"),
        ({"additionalProperties": {"type": "integer"}}, {"\ud800": ""}, "\\ud800"),
    ],
    ids=["loop", "surrogate"],
)
def test_a_value_that_trips_the_checker_is_a_fault_of_the_value(schema, value, message):
    assert message in describe(faults(json.dumps(schema).encode(), value))
