"""Canonical JSON, and checking it against JSON Schemas. The log actor never calls any of this."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from forerun.errors import Faults, InvalidInput
from forerun.storage.codec.json_schema.canonical import canonical_json
from forerun.storage.codec.json_schema.evaluation import Document, Evaluation, Unfinished
from forerun.storage.codec.json_schema.patterns import MATCHES_ANYTHING, Pattern, compile_pattern
from forerun.storage.codec.json_schema.shapes import has_nan_or_infinity, shape_faults
from forerun.storage.codec.json_schema.wording import describe, list_faults

__all__ = [
    "canonical_json",
    "check_schema",
    "choices",
    "describe",
    "faults",
    "has_nan_or_infinity",
    "list_faults",
    "shape_faults",
]

_PATTERNS = 200  # fewer than `compile_pattern` remembers


@lru_cache(maxsize=128)
def check_schema(schema: bytes, backtracking: bool = False) -> None:
    """Refuses a schema that is invalid, refers to anything outside itself, or can't be evaluated.

    `backtracking` is for logs of format 1, which could have any pattern that Python's `re` takes.
    """
    document = _document(schema)
    pattern_of = _any_pattern if backtracking else compile_pattern
    try:
        _check_keywords(document, document.root, "the schema")
        parts = list(_subschemas(document))
    except InvalidInput:
        raise
    except ValueError as error:
        raise InvalidInput(f"the schema has a malformed $id or $ref: {error}") from None
    except RecursionError:
        raise InvalidInput("the schema is nested too deep") from None
    sources = {part["pattern"] for part in parts if "pattern" in part}
    sources.update(*(part.get("patternProperties", ()) for part in parts))
    if len(sources) > _PATTERNS and not backtracking:
        raise InvalidInput(f"the schema has {len(sources)} different patterns, and the limit is {_PATTERNS}")
    for source in sorted(sources):
        pattern_of(source)
    samples: list[object] = [None, 0, "", [], {}]
    try:
        for sample in samples:
            Evaluation(document, pattern_of).faults(sample)
    except Unfinished as error:
        raise InvalidInput(f"the schema can't check even {sample!r}: {error}") from None


def faults(schema: bytes, value: object) -> Faults:
    """Lists each path at which `value` fails a schema that has passed `check_schema`. Empty if it fits."""
    try:
        found = Evaluation(_document(schema), _any_pattern).faults(value)
    except Unfinished as error:
        return list_faults([((), str(error))])
    return list_faults((fault.path, fault.message()) for fault in found)


def choices(schema: bytes, value: object, only_fitting: bool = False) -> list[tuple[object, list[Any]]]:
    """Each part of `value` that meets an `anyOf`, with its branches. A type's patterns are left to it."""
    evaluation = Evaluation(
        _document(schema), lambda source: MATCHES_ANYTHING, thorough=True, only_fitting=only_fitting
    )
    with suppress(Unfinished):
        evaluation.faults(value)
    return evaluation.choices


@lru_cache(maxsize=256)
def _any_pattern(source: str) -> Pattern:
    try:
        return compile_pattern(source)
    except InvalidInput as refusal:
        try:
            search = re.compile(source).search
        except re.error:
            raise refusal from None
    return Pattern(lambda text: search(text) is not None, len(source))


@lru_cache(maxsize=128)
def _document(schema: bytes) -> Document:
    from referencing.jsonschema import specification_with

    root = json.loads(schema)
    library = _library_class(root)
    draft = specification_with(library.ID_OF(library.META_SCHEMA))
    return Document(schema, root, draft, frozenset(library.VALIDATORS))


def _library_class(root: Any) -> Any:
    """The `jsonschema` validator of the schema's draft, which knows the draft's keywords and meta-schema."""
    from jsonschema import Draft3Validator, Draft202012Validator, validators

    if "$schema" not in root:
        return Draft202012Validator
    unknown: Any = None
    known = isinstance(root["$schema"], str) and validators.validator_for(root, default=unknown)
    if not known or known is Draft3Validator:
        raise InvalidInput(f"the schema's $schema {root['$schema']!r} is no known draft, from 4 to 2020-12")
    return known


def _check_keywords(document: Document, schema: object, what: str) -> None:
    from jsonschema import SchemaError

    try:
        # Its format checker would hold patterns to Python's dialect.
        _library_class(document.root).check_schema(schema, format_checker=None)
    except SchemaError as error:
        raise InvalidInput(f"{what} is not valid at {error.json_path}: {error.message}") from None


def _subschemas(document: Document) -> Iterator[dict[str, Any]]:
    """A reference can point anywhere, so also to a part that hasn't been checked as a schema."""
    from referencing.exceptions import Unresolvable

    draft, seen = document.draft, set[int]()
    pending = [(document.root, document.resolver)]
    references: list[tuple[str, str, Any]] = []
    while pending or references:
        if not pending:
            keyword, target, resolver = references.pop()
            what = f"the schema's {keyword} {target!r}"
            try:
                found = resolver.lookup(target)
            except (Unresolvable, TypeError, AttributeError):
                raise InvalidInput(f"{what} points to nothing inside it") from None
            if id(found.contents) not in seen:
                _check_keywords(document, found.contents, f"the target of {what}")
                pending.append((found.contents, found.resolver))
            continue
        part, resolver = pending.pop()
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            references += [(each, part[each], resolver) for each in ("$ref", "$dynamicRef") if each in part]
            for inner in filter(dict.__instancecheck__, draft.subresources_of(part)):
                pending.append((inner, resolver.in_subresource(draft.create_resource(inner))))
