"""What a sender can check of a value for a pydantic type, without the run's code.

A type's JSON Schema is not enough for that, since pydantic accepts values that it forbids, and the reverse. A
screen is the type's core schema, which is what pydantic itself runs, with plain stand-ins for its classes. A
part that needs the user's code accepts anything. So what fails the screen is sure to fail the type. If no
part was left out, the screen is exact: what passes it is sure to be accepted.
"""

import hashlib
import json
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any

from forerun.storage.codec.decimals import MARK
from forerun.storage.codec.values import decode, encode
from forerun.storage.model.events import Screen
from forerun.workflows.define import annotations

Schema = dict[str, Any]

_BYTES = 256 << 10  # A larger screen would bloat every log, so the run's code validates instead.
_PLAIN = (type(None), bool, int, float, str, bytes, Decimal, date, datetime, time, timedelta)
_LEAVES = {"none", "bool", "int", "float", "str", "bytes", "decimal", "uuid", "literal", "url"}
_LEAVES |= {"date", "time", "datetime", "timedelta"}
_FIELDS = {"model-field", "dataclass-field", "typed-dict-field"}
_CONTAINERS = {"list", "tuple", "dict", "nullable", "union", "tagged-union", "definitions", "definition-ref"}
_CONTAINERS |= {
    "model",
    "model-fields",
    "dataclass",
    "dataclass-args",
    "typed-dict",
    "default",
    "enum",
    "any",
}
_INNER = {"schema", "items_schema", "keys_schema", "values_schema", "extras_schema", "extras_keys_schema"}
_INNER |= {"definitions", "choices", "fields"}
_NOT_FOR_VALIDATION = ("metadata", "serialization", "computed_fields", "generic_origin", "slots")


def of_schema(schema: bytes) -> Screen:
    """A plain JSON Schema needs no code, and is its own screen."""
    return Screen(_digest(schema), b"", exact=True)


@lru_cache(maxsize=1024)
def of_type(checker: Any) -> Screen:
    """The screen for a pydantic adapter's type."""
    stripper = _Stripper()
    core = encode(stripper.strip(checker.core_schema))
    if len(core) > _BYTES:
        core = encode(stripper.anything({}))
    schema = repr(annotations.json_schema(checker)).encode()  # A sender checks the shape against that.
    marked = _with_decimals_marked(checker) if b"anyOf" in schema else b""
    return Screen(_digest(core + schema + bytes([stripper.exact])), core, stripper.exact, marked)


def _with_decimals_marked(checker: Any) -> bytes:
    from pydantic.json_schema import GenerateJsonSchema

    class Marker(GenerateJsonSchema):
        def decimal_schema(self, schema: Any) -> Schema:
            return {"anyOf": [{"type": "number"}, {"type": "string", MARK: True}]}

    text = json.dumps(checker.json_schema(schema_generator=Marker))
    return text.encode() if MARK in text else b""


@lru_cache(maxsize=256)
def validator_of(screen: Screen) -> Any:
    """None if this process can't build it, as with an older release of pydantic than the run's."""
    from pydantic_core import SchemaError, SchemaValidator

    try:
        return SchemaValidator(_with_stand_ins(decode(screen.core)))
    except SchemaError:
        return None


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


class _Stripper:
    def __init__(self) -> None:
        self.exact = True
        self._references: dict[str, str] = {}  # pydantic's own hold memory addresses

    def anything(self, schema: Schema) -> Schema:
        self.exact = False
        return self._referable(schema, {"type": "any"})

    def strip(self, schema: Schema) -> Schema:
        kind = schema["type"]
        if kind == "function-after":
            self.exact = False
            return self._referable(schema, {"type": "chain", "steps": [self.strip(schema["schema"])]})
        if kind in ("set", "frozenset"):
            return self._as_list(schema)
        if kind not in _LEAVES | _FIELDS | _CONTAINERS or _needs_code_first(schema):
            return self.anything(schema)
        own = self._own_terms(schema)
        if not _is_plain(own):
            return self.anything(schema)
        inner = {
            name: self._strip_each(schema[name]) for name in schema if name in _INNER and name not in own
        }
        return self._referable(schema, own | inner)

    def _own_terms(self, schema: Schema) -> Schema:
        own = {
            name: term
            for name, term in schema.items()
            if name not in _INNER and not name.startswith(_NOT_FOR_VALIDATION)
        }
        if own.pop("post_init", None) or own.pop("validate_default", None) or "now_op" in own:
            self.exact = False
            own = {name: own[name] for name in own if name not in ("validate_default", "now_op")}
        if "config" in own:
            own["config"] = dict(own["config"])
            self.exact &= not own["config"].pop("validate_default", None)
        if "cls" in own:
            own["cls"] = own["cls"].__name__
        if "schema_ref" in own:
            own["schema_ref"] = self._reference(own["schema_ref"])
        match own["type"]:
            case "default":
                self.exact &= not own.get("default_factory_takes_data")
                own = {name: own[name] for name in own if not name.startswith("default")} | {"default": None}
            case "enum":
                own["members"] = [member.value for member in own["members"]]
            case "dataclass":
                own["fields"] = schema["fields"]  # only their names
            case "tagged-union":
                own["tags"] = list(schema["choices"])  # so that they too must be plain
        return own

    def _strip_each(self, inner: Any) -> Any:
        if isinstance(inner, list | tuple):  # a union's choice may be a pair of a schema and a label
            return type(inner)(each if isinstance(each, str) else self._strip_each(each) for each in inner)
        if isinstance(inner.get("type"), str):
            return self.strip(inner)
        return {name: self._strip_each(each) for name, each in inner.items()}

    def _as_list(self, schema: Schema) -> Schema:
        """Stand-ins don't hash as the real members do, so a set's size is left to the run's code."""
        items = self.strip(schema.get("items_schema", {"type": "any"}))
        self.exact &= items["type"] in _LEAVES and not schema.keys() & {"min_length", "max_length"}
        strictness = {"strict": schema["strict"]} if "strict" in schema else {}
        return self._referable(schema, {"type": "list", "items_schema": items, **strictness})

    def _referable(self, schema: Schema, stripped: Schema) -> Schema:
        return stripped | {"ref": self._reference(schema["ref"])} if "ref" in schema else stripped

    def _reference(self, name: str) -> str:
        return self._references.setdefault(name, str(len(self._references)))


def _needs_code_first(schema: Schema) -> bool:
    """Python's own regex engine counts as code: it can backtrack, which must not stop a sender."""
    engines = schema.get("regex_engine"), schema.get("config", {}).get("regex_engine")
    if schema.get("custom_init") or "python-re" in engines:
        return True
    # A class's own "before" validator lies between the class and its fields.
    has_fields = schema["type"] in ("model", "dataclass") and not schema.get("root_model")
    return has_fields and schema["schema"]["type"] not in ("model-fields", "dataclass-args")


def _is_plain(term: object) -> bool:
    if type(term) is dict:
        return all(map(_is_plain, term.values()))
    if type(term) in (list, tuple):
        return all(map(_is_plain, term))  # type: ignore[call-overload]
    return type(term) in _PLAIN


def _with_stand_ins(part: Any) -> Any:
    if isinstance(part, list | tuple):
        return type(part)(map(_with_stand_ins, part))
    if not isinstance(part, dict):
        return part
    schema = {name: _with_stand_ins(each) for name, each in part.items()}
    if schema.get("type") == "enum":
        base = {"str": str, "int": int, "float": float}.get(schema.get("sub_type", ""))
        members = {f"member_{index}": value for index, value in enumerate(schema["members"])}
        schema["cls"] = Enum(schema["cls"], members, type=base)
        schema["members"] = list(schema["cls"])
    elif isinstance(schema.get("cls"), str):
        schema["cls"] = type(schema["cls"], (), {})
    return schema
