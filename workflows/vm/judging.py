"""Reads a message or an answer as what its wait asked for. Senders and the run's code both judge by this.

Pydantic would make 4 of "4", and in its strict mode it would refuse 4.0. So a value whose sender awaits a
verdict must also have the shape of its type's JSON Schema. An accepted value is read by pydantic alone.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec

from forerun.errors import Faults, UnreadableValue
from forerun.storage.codec import json_schema
from forerun.storage.codec.blobs import INLINE_BYTES
from forerun.storage.codec.decimals import keep_places, quote_encoded
from forerun.storage.codec.json_view import to_json
from forerun.storage.codec.values import decode

Fault = tuple[tuple[str | int, ...], str]  # a path, and what is wrong there
# The schemas that every value of one class fits. Most messages are of these, and need no closer look.
_CLASS_OF = {b'{"type": "string"}': str, b'{"type": "integer"}': int, b'{"type": "boolean"}': bool}


class Unfit(Exception):
    """A value fails validation. The message lists each path at which it is wrong."""

    def __init__(self, faults: Faults) -> None:
        super().__init__(json_schema.describe(faults))
        self.faults = faults


class Misshapen(Unfit):
    """A value fails its type's JSON Schema, so the run's own classes and validators needn't be asked."""


def read_answer(validator: Any, schema: bytes, data: bytes, screened: bool = False) -> Any:
    """Without a pydantic validator the JSON Schema is the judge. A `screened` answer has passed it."""
    if validator is not None:
        misshapen = [] if screened else json_schema.shape_faults(schema, json.loads(data))
        return _validate(partial(validator.validate_json, data), lambda: json.loads(data), misshapen)
    value = json.loads(data)
    if not screened and (found := json_schema.faults(schema, value)):
        raise Unfit(found)
    return value


def read_message(
    validator: Any, schema: bytes, data: bytes, importing: bool, screened: bool = True, marked: bytes = b""
) -> Any:
    """Without a pydantic validator, any value that can be read will do. `marked` is the type's screen's."""

    def read() -> Any:
        quoted = quote_encoded(schema, marked, data)
        try:
            value = decode(quoted, importing=importing)
        except UnreadableValue:  # a class of the sender's own
            value = decode(quoted)
        if validator is None:
            return value
        try:
            return validator.validate_python(value, by_name=True)
        except ValueError:  # strict types accept from JSON what they refuse from Python
            text = keep_places(marked, json.dumps(to_json(quoted, by_alias=True)))
            return validator.validate_json(text, by_name=True)

    misshapen = [] if screened else _shape_faults_of_message(schema, marked, data)
    return _validate(read, partial(to_json, data, by_alias=True), misshapen)


def answer_refusal(unfit: Unfit) -> str:
    """What the sender of an invalid answer is told."""
    return f"the answer doesn't fit the schema: {unfit}"


def message_refusal(hook: str, unfit: Unfit) -> str:
    """What the sender of an invalid message is told."""
    return f"the payload doesn't fit the type of the hook {hook!r}: {unfit}"


def _shape_faults_of_message(schema: bytes, marked: bytes, data: bytes) -> list[Fault]:
    """Pydantic alone judges a large payload, whose JSON form is costly, and one that has no such form."""
    if not schema or len(data) > INLINE_BYTES or (schema in _CLASS_OF and _is_of(_CLASS_OF[schema], data)):
        return []
    found = json_schema.shape_faults(schema, to_json(quote_encoded(schema, marked, data), by_alias=True))
    return [] if found and json_schema.has_nan_or_infinity(data) else found


def _is_of(kind: type, data: bytes) -> bool:
    """The decoder refuses another kind at its first byte, and builds none of the user's classes."""
    try:
        msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
    return True


def _validate(read: Callable[[], Any], as_json: Callable[[], Any], misshapen: list[Fault]) -> Any:
    refused: list[Fault] = []
    try:
        value = read()
        if not misshapen:
            return value
    except Exception as error:  # a validator may raise anything
        refused = list(_faults(error, as_json))
    # Where both find fault, pydantic is the more exact: it looks inside a union, and names a missing key.
    covered = {path[:length] for path, _ in refused for length in range(len(path) + 1)}
    faults = [fault for fault in misshapen if fault[0] not in covered] + refused
    raise (Misshapen if misshapen else Unfit)(json_schema.list_faults(faults))


def _faults(error: Exception, as_json: Callable[[], Any]) -> Iterator[Fault]:
    from pydantic_core import ValidationError

    if not isinstance(error, ValidationError):
        yield (), f"{type(error).__name__}: {error}"
        return
    value = as_json()
    for each in error.errors(include_url=False, include_input=False, include_context=False):
        yield _path_in(value, each["loc"], each["type"] == "missing"), each["msg"]


def _path_in(value: Any, location: tuple[str | int, ...], is_missing: bool) -> tuple[str | int, ...]:
    """Pydantic's location also names the branches of unions, which are no part of the value."""
    path = []
    for key in location[:-1] if is_missing else location:
        keys = range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
        if isinstance(key, int) == isinstance(value, list) and key in keys:
            path.append(key)
            value = value[key]
    return (*path, *location[-1:]) if is_missing else tuple(path)
