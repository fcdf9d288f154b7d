"""Reads a workflow's arguments from words, by its annotations."""

import inspect
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from typing import Any

from forerun.client.workflow import Workflow
from forerun.errors import InvalidArguments, InvalidInput
from forerun.inputs import finite, names_a_source, parse_json, read_json
from forerun.storage.codec.long_floats import prints_differently
from forerun.workflows.define.annotations import adapter, explain
from forerun.workflows.define.definition import parameters_of

_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def read_arguments(workflow: Workflow[Any, Any], words: Sequence[str]) -> inspect.BoundArguments:
    """Each word is the next argument, or `NAME=VALUE` for the parameter of that name."""
    parameters = parameters_of(workflow.fn)
    signature = parameters.signature
    takes_any_name = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    args, kwargs = [], {}
    for word in words:
        name, equals, text = word.partition("=")
        if not (equals and name.isidentifier() and (takes_any_name or name in signature.parameters)):
            args.append(word)
        elif name in kwargs:
            raise InvalidArguments(f"{workflow.name}: the argument {name!r} is given twice")
        else:
            kwargs[name] = text
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidArguments(f"{workflow.name}{signature}: {error}") from None
    for name, given in bound.arguments.items():
        try:
            bound.arguments[name] = _read_parameter(given, parameters.types[name])
        except ValueError as error:
            reason = error if isinstance(error, InvalidInput) else explain(error)
            raise InvalidArguments(f"{workflow.name}: wrong argument {name!r}: {reason}") from None
    return bound


def _read_parameter(given: str | tuple[str, ...] | dict[str, str], kind: Any) -> Any:
    if isinstance(given, tuple):
        return tuple(_read_value(word, kind.__args__[0]) for word in given)
    if isinstance(given, dict):
        return {name: _read_value(word, kind.__args__[1]) for name, word in given.items()}
    return _read_value(given, kind)


def _read_value(word: str, kind: Any) -> Any:
    if kind is str:
        return word
    checker = adapter(kind)
    found = _json_or_text(word, checker, typed=kind not in (Any, object))
    if _NUMBER.fullmatch(word):
        if isinstance(found, date | time):  # Pydantic would read the number 20240201 as a day in 1970.
            raise InvalidInput(f"write a date or time as in 2024-02-01T12:30, not as the number {word}")
        if isinstance(found, Decimal):
            # Read as text, the number keeps its trailing zeros.
            return checker.validate_json(json.dumps(word))
    return found


def _json_or_text(word: str, checker: Any, typed: bool) -> Any:
    """JSON if the type takes that, and otherwise text, as for a path, a date or an enum."""
    number = _exact if _has_decimal(checker.core_schema) else finite
    if names_a_source(word):
        if typed:
            with suppress(ValueError):
                return checker.validate_python(word)
        return checker.validate_json(json.dumps(read_json(word, number)))
    try:
        return checker.validate_json(json.dumps(parse_json(word, "the value", number)))
    except ValueError:
        if word.lstrip().startswith(("{", "[")):
            if typed:
                with suppress(ValueError):
                    return checker.validate_python(word)
            raise  # The word was meant as JSON, so this is the error to show.
    return checker.validate_python(word)


def _has_decimal(schema: object) -> bool:
    if isinstance(schema, dict):
        return schema.get("type") == "decimal" or any(map(_has_decimal, schema.values()))
    return isinstance(schema, list | tuple) and any(map(_has_decimal, schema))


def _exact(text: str) -> float:
    """A JSON number reaches a `Decimal` by way of a float."""
    if prints_differently(number := finite(text), text):
        raise ValueError(f"{text[:40]} would lose digits as a number. Put it in double quotes")
    return number
