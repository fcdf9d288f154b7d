"""Canonical JSON, and checking it against JSON Schemas."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

from forerun.storage.errors import InvalidInput, LimitExceeded
from forerun.storage.failures import printable

_DEPTH = 100
_FAULTS_SHOWN = 50


def canonical_json(value: object, what: str, limit: int, models: bool = False) -> bytes:
    """Keys are sorted and there are no spaces. Whatever JSON would alter on the way is refused.

    With `models`, a pydantic model or a dataclass stands for its JSON form.
    """
    if models and (hasattr(value, "__pydantic_serializer__") or dataclasses.is_dataclass(value)):
        from pydantic_core import to_jsonable_python

        try:
            value = to_jsonable_python(value, by_alias=True)
        except ValueError as error:
            raise InvalidInput(f"{what} must be JSON: {error}") from None
    _check_json(value, what, "$", 0)
    try:
        data = json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
    except ValueError:
        raise InvalidInput(f"{what} has an integer with more digits than Python prints") from None
    if len(data) > limit:
        raise LimitExceeded(f"{what} is {len(data)} bytes of JSON, and the limit is {limit}")
    return data


def _check_json(value: object, what: str, path: str, depth: int) -> None:
    if depth > _DEPTH:
        raise LimitExceeded(f"{what} is nested more than {_DEPTH} deep")
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise InvalidInput(f"{what} must be JSON, but {path} has the key {key!r}")
            _check_json(item, what, f"{path}.{key}", depth + 1)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _check_json(item, what, f"{path}[{index}]", depth + 1)
    elif isinstance(value, float) and value - value != 0:
        raise InvalidInput(f"{what} must be JSON, but {path} is {value}")
    elif value is not None and not isinstance(value, str | int | float):
        raise InvalidInput(f"{what} must be JSON, but {path} is a {type(value).__name__}")


@lru_cache(maxsize=128)
def check_schema(schema: bytes) -> None:
    """Refuses a schema that is invalid or that refers to anything outside itself."""
    validator = _validator(schema)
    _check_keywords(validator, validator.schema, "the schema")
    try:
        _check_references(validator)
    except InvalidInput:
        raise
    except ValueError as error:
        raise InvalidInput(f"the schema has a malformed $id or $ref: {error}") from None
    samples: list[object] = [None, 0, "", [], {}]
    try:
        for sample in samples:
            validator.is_valid(sample)
    except RecursionError:
        raise InvalidInput("the schema refers to itself without end") from None


def _check_keywords(validator: Any, schema: object, what: str) -> None:
    from jsonschema import SchemaError

    try:
        validator.check_schema(schema)
    except SchemaError as error:
        raise InvalidInput(f"{what} is not valid at {error.json_path}: {error.message}") from None


def _check_references(validator: Any) -> None:
    """A reference can point anywhere, so also to a part that hasn't been checked as a schema."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    draft = DRAFT202012.detect(validator.schema)
    root, seen = draft.create_resource(validator.schema), set[int]()
    pending = list(_references(root, Registry().resolver_with_root(root), seen))
    while pending:
        keyword, target, resolver = pending.pop()
        what = f"the schema's {keyword} {target!r}"
        try:
            found = resolver.lookup(target)
        except (Unresolvable, TypeError):
            raise InvalidInput(f"{what} points to nothing inside it") from None
        if id(found.contents) not in seen:
            _check_keywords(validator, found.contents, f"the target of {what}")
            pending += _references(draft.create_resource(found.contents), found.resolver, seen)


def _references(resource: Any, resolver: Any, seen: set[int]) -> Iterator[tuple[str, str, Any]]:
    seen.add(id(resource.contents))
    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(resource.contents, dict) and keyword in resource.contents:
            yield keyword, resource.contents[keyword], resolver
    for inner in resource.subresources():
        yield from _references(inner, resolver.in_subresource(inner), seen)


@lru_cache(maxsize=128)
def _validator(schema: bytes) -> Any:
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    parsed = json.loads(schema)
    kind: Any = Draft202012Validator
    if "$schema" in parsed:
        unknown: Any = None
        known = isinstance(parsed["$schema"], str) and validators.validator_for(parsed, default=unknown)
        if not known:
            raise InvalidInput(f"the schema's $schema {parsed['$schema']!r} is no known draft")
        kind = known
    return kind(parsed, registry=Registry())  # an empty registry fetches nothing


def choices(schema: bytes, value: object) -> list[tuple[object, list[Any]]]:
    """Each part of `value` that meets an `anyOf`, with its branches."""
    from jsonschema import validators
    from referencing import Registry

    plain, found = _validator(schema), []

    def note(validator: Any, branches: list[Any], part: object, around: object) -> Any:
        found.append((part, branches))
        return plain.VALIDATORS["anyOf"](validator, branches, part, around)

    noting = validators.extend(type(plain), {"anyOf": note})  # type: ignore[no-untyped-call]
    with suppress(RecursionError, OverflowError):  # `faults` reports them
        list(noting(plain.schema, registry=Registry()).iter_errors(value))
    return found


def faults(schema: bytes, value: object) -> str:
    """Lists each path at which `value` fails the schema. Empty if it fits."""
    try:
        return printable("; ".join(islice(_faults(schema, value), _FAULTS_SHOWN)))
    except RecursionError:
        return "$: checking it goes too deep, as when a part of the schema refers to itself"
    except OverflowError:
        return "$: it has a number that is too large to check"


def _faults(schema: bytes, value: object) -> Iterator[str]:
    for error in _validator(schema).iter_errors(value):
        message = (
            error.message if len(error.message) <= 300 else f"{error.message[:99]}…{error.message[-200:]}"
        )
        yield f"{error.json_path}: {message}"
