"""A plain JSON Schema is judged by the standard's rules, with bounded work."""

import json
import random
import re

import pytest
from jsonschema import validators

from forerun.errors import InvalidInput
from forerun.storage.codec.json_schema import check_schema, describe, evaluation, faults

DRAFTS = {
    4: "http://json-schema.org/draft-04/schema#",
    7: "http://json-schema.org/draft-07/schema#",
    2019: "https://json-schema.org/draft/2019-09/schema",
    2020: "https://json-schema.org/draft/2020-12/schema",
}


def judge(schema, value):
    check_schema(data := json.dumps(schema).encode())
    return describe(faults(data, value))


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        (r"^\d{3}$", ["123"], ["١٢٣", "123\n"]),
        (r"^\w+$", ["a_1"], ["é"]),
        (r"\A(?P<few>a{,2})\Z", ["", "aa"], ["aaa", "a\n", "a{,2}"]),
        (r"^[^\W\d]+$", ["a_"], ["1", "é"]),
        (r"^\p{L}+$", ["é", "Ж"], ["1"]),
        (r"^\p{Script=Greek}\P{L}$", ["λ1"], ["a1"]),
        (r"^\s$", ["\ufeff", "\u2003", "\v"], ["\x85", "\x1c"]),
        (r"^.$", ["😀", "\ud800"], ["\r", "\u2028"]),
        (r"\bé", ["aé"], [" é"]),
        (r"^\ud83d\ude00\u{1F600}\x41\cJ\0$", ["😀😀A\n\0"], [""]),
        (r"^[[&&~a-c\]-]+$", ["[&~b]-"], ["d"]),
        (r"^[\w-.]+$", ["a-."], ["/"]),
        (r"^[^]$|[]", ["\n"], ["", "ab"]),
        (r"^[\u0000-\ud7ff\ud800-\uffff]$", ["\uffff"], ["😀"]),
        (r"^(?<tag>\<a\>){1,2}?{x}\/$", ["<a>{x}/"], ["a{x}/"]),
        (r"^(\w+\s?)+$", ["two words"], ["many more words " * 500 + "!"]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_patterns_mean_what_they_do_in_ecma_262_wherever_they_stand(pattern, matching, others):
    listed = {"patternProperties": {pattern: True}}
    for text in matching + others:
        verdicts = [
            judge({"pattern": pattern}, text),
            judge({"propertyNames": {"pattern": pattern}}, {text: 1}),
            judge({**listed, "additionalProperties": False}, {text: 1}),
            judge({"allOf": [listed], "unevaluatedProperties": False}, {text: 1}),
        ]
        assert [not each for each in verdicts] == [text in matching] * 4, text


@pytest.mark.parametrize(
    ("pattern", "why"),
    [
        ("(?=a)", "linear time"),
        ("(?<!a)b", "linear time"),
        (r"(a)\1", "linear time"),
        ("(?i)a", "no flags"),
        (r"a\G", "means nothing"),
        ("a**", "nothing to repeat"),
        ("[a", "never closed"),
        ("[z-a]", "out of order"),
        ("(", "unclosed"),
        (r"\p{Nonsense}", "not found"),
        ("((a{1000}){1000}){1000}", "size limit"),
    ],
)
def test_a_pattern_that_cannot_be_run_is_refused_with_the_schema(pattern, why):
    for schema in (
        {"items": {"pattern": pattern}},
        {"$ref": "#/x", "x": {"patternProperties": {pattern: {}}}},
    ):
        with pytest.raises(InvalidInput, match=f"{re.escape(repr(pattern))}.*{why}"):
            judge(schema, None)


def test_multiples_are_exact():
    assert [cents for cents in range(5000) if judge({"multipleOf": 0.01}, cents / 100)] == []
    assert judge({"multipleOf": 0.1}, 10**400) == judge({"multipleOf": 1e-8}, 1e308) == ""
    assert judge({"multipleOf": 0.01}, 19.991) == "$: 19.991 is not a multiple of 0.01"


def test_work_grows_with_the_answer(monkeypatch):
    monkeypatch.setattr(evaluation, "STEPS", 30_000)
    branches = [{"properties": {"args": {"items": {"$ref": "#"}}, "op": {"const": op}}} for op in range(4)]
    for leaf, fits in [({"op": 0}, True), ({"op": "other"}, False)]:
        for _ in range(49):
            leaf = {"op": 3, "args": [leaf]}
        verdict = judge({"oneOf": branches, "unevaluatedProperties": False}, leaf)
        assert "steps" not in verdict and (not verdict) == fits
    chain = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    assert "any of" in judge({"$ref": "#/$defs/0", "$defs": {**chain, "60": False}}, 1)
    items = [{"id": n} for n in range(20_000)]
    assert judge({"uniqueItems": True}, items) == ""
    assert "non-unique" in judge({"uniqueItems": True}, [*items, {"id": 7.0}])
    assert "limit of 30,000 steps" in judge({"items": {"allOf": [{}] * 10}}, items)


def test_references_follow_ids_and_dynamic_anchors():
    tree = {"$id": "tree", "$dynamicAnchor": "node", "items": {"$dynamicRef": "#node"}}
    short = {"$id": "urn:x/short", "$dynamicAnchor": "node", "$ref": "urn:x/tree", "maxItems": 1}
    short["$defs"] = {"tree": {**tree, "$id": "urn:x/tree"}}
    assert judge(short, [[[]]]) == ""
    assert judge(short, [[[], []]]).startswith("$[0]: ")


def random_value(rng, depth=2):
    kind = rng.randrange(4 if depth else 2)
    if kind == 2:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 3:
        return {key: random_value(rng, depth - 1) for key in rng.sample(["a", "b", "ab"], rng.randrange(4))}
    return rng.choice([None, True, False, 2, 2.0, 3, 2.5, "", "a", "ba"])


def random_schema(rng, draft, depth=3):
    def inner():
        return random_schema(rng, draft, depth - 1)

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    counts = ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"]
    makers = {
        "type": lambda: rng.sample(["null", "boolean", "integer", "number", "string", "array", "object"], 3),
        "const": lambda: random_value(rng, 1),
        "enum": lambda: [random_value(rng, 1), "other"],
        "pattern": lambda: rng.choice(["^a", "a$"]),
        "required": lambda: ["a"],
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {"a": ["b"]},
        "minimum": lambda: 2,
        "maximum": lambda: 2.5,
        **dict.fromkeys([*counts, "multipleOf", "minContains", "maxContains"], lambda: rng.randint(1, 2)),
        **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"] * (draft > 4), lambda: 2.5),
    }
    nested = {
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several),
        **dict.fromkeys(["not", "if", "then", "else", "contains", "propertyNames"], inner),
        **dict.fromkeys(["additionalProperties", "additionalItems"], inner),
        **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"] * (draft == 2020), inner),
        **dict.fromkeys(["properties", "dependencies", "dependentSchemas"], lambda: {"a": inner()}),
        "patternProperties": lambda: {"b$": inner()},
        "items": lambda: rng.choice([inner, inner if draft == 2020 else several, lambda: {"$ref": "#"}])(),
    }
    chosen = rng.sample(list(makers.items()), rng.randrange(3))
    chosen += rng.sample(list(nested.items()), rng.randrange(4) if depth else 0)
    return {keyword: make() for keyword, make in chosen}


@pytest.mark.parametrize("draft", DRAFTS)
def test_verdicts_agree_with_the_jsonschema_library(draft):
    rng, fitting = random.Random(draft), 0
    for _ in range(400):
        schema = {"$schema": DRAFTS[draft], **random_schema(rng, draft)}
        library, data = validators.validator_for(schema)(schema), json.dumps(schema).encode()
        for value in (random_value(rng) for _ in range(15)):
            fitting += (fits := not faults(data, value))
            assert fits == library.is_valid(value), (schema, value)
    assert 1000 < fitting < 5000
