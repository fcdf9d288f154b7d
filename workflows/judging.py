"""Reads a message or an answer as what its wait asked for. Senders and the run's code both judge by this."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from forerun.storage import schemas
from forerun.storage.decimals import quote_encoded
from forerun.storage.errors import UnreadableValue
from forerun.storage.values import decode, to_json


class Unfit(Exception):
    """Its message lists each path at which the value is wrong."""


def read_answer(validator: Any, schema: bytes, data: bytes, screened: bool = False) -> Any:
    """Without a pydantic validator the JSON Schema is the judge, unless the sender has asked it already."""
    if validator is not None:
        return _validate(partial(validator.validate_json, data), lambda: json.loads(data))
    value = json.loads(data)
    if not screened and (found := schemas.faults(schema, value)):
        raise Unfit(found)
    return value


def read_message(validator: Any, schema: bytes, data: bytes, importing: bool) -> Any:
    """Without a pydantic validator, any value that can be read will do."""

    def read() -> Any:
        quoted = quote_encoded(schema, data)
        try:
            value = decode(quoted, importing=importing)
        except UnreadableValue:  # a class of the sender's own
            value = decode(quoted)
        if validator is None:
            return value
        try:
            return validator.validate_python(value, by_name=True)
        except ValueError:  # strict types accept from JSON what they refuse from Python
            return validator.validate_json(json.dumps(to_json(quoted, by_alias=True)), by_name=True)

    return _validate(read, partial(to_json, data, by_alias=True))


def answer_refusal(unfit: Unfit) -> str:
    return f"the answer doesn't fit the schema: {unfit}"


def message_refusal(hook: str, unfit: Unfit) -> str:
    return f"the payload doesn't fit the type of the hook {hook!r}: {unfit}"


def _validate(read: Callable[[], Any], as_json: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception as error:  # a validator may raise anything
        raise Unfit(schemas.list_faults(_faults(error, as_json))) from None


def _faults(error: Exception, as_json: Callable[[], Any]) -> Iterator[tuple[list[str | int], str]]:
    from pydantic_core import ValidationError

    if not isinstance(error, ValidationError):
        yield [], f"{type(error).__name__}: {error}"
        return
    value = as_json()
    for each in error.errors(include_url=False, include_input=False, include_context=False):
        yield _path_in(value, each["loc"], each["type"] == "missing"), each["msg"]


def _path_in(value: Any, location: tuple[str | int, ...], is_missing: bool) -> list[str | int]:
    """Pydantic's location also names the branches of unions, which are no part of the value."""
    path = []
    for key in location[:-1] if is_missing else location:
        keys = range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
        if isinstance(key, int) == isinstance(value, list) and key in keys:
            path.append(key)
            value = value[key]
    return [*path, *location[-1:]] if is_missing else path
