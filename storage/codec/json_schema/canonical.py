"""Canonical JSON: one spelling for each value."""

import dataclasses
import json
from collections.abc import Iterable

from forerun.errors import InvalidInput, LimitExceeded
from forerun.storage.codec.json_schema.wording import json_path

_DEPTH = 100
# A model may hold more than its JSON form shows, such as excluded fields.
_MODEL_ALLOWANCE = 4


def canonical_json(value: object, what: str, limit: int, models: bool = False) -> bytes:
    """Keys are sorted and there are no spaces. Whatever JSON would alter on the way is refused.

    With `models`, a pydantic model or a dataclass stands for its JSON form.
    """
    if models and _is_model(value):
        from pydantic_core import to_jsonable_python

        _Survey(what, limit, room=limit * _MODEL_ALLOWANCE, only_json=False).visit(value)
        try:
            value = to_jsonable_python(value, by_alias=True)
        except ValueError as error:
            raise InvalidInput(f"{what} must be JSON: {error}") from None
    _Survey(what, limit, room=limit, only_json=True).visit(value)
    try:
        data = json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
    except ValueError:
        raise InvalidInput(f"{what} has an integer with more digits than Python prints") from None
    if len(data) > limit:
        raise LimitExceeded(f"{what} is {len(data)} bytes of JSON, and the limit is {limit}")
    return data


def _is_model(value: object) -> bool:
    return hasattr(value, "__pydantic_serializer__") or dataclasses.is_dataclass(value)


@dataclasses.dataclass
class _Survey:
    """Walks a value before anything copies it, and stops as soon as it is sure to be too large."""

    what: str
    limit: int
    room: int
    only_json: bool
    path: list[str | int] = dataclasses.field(default_factory=list)

    def visit(self, value: object) -> None:
        if len(self.path) > _DEPTH:
            raise LimitExceeded(f"{self.what} is nested more than {_DEPTH} deep")
        self._spend(value)
        for key, part in self._parts(value):
            self.path.append(key)
            self.visit(part)
            self.path.pop()

    def _spend(self, value: object) -> None:
        if isinstance(value, str | bytes):
            self.room -= len(value)
        elif isinstance(value, int):
            self.room -= value.bit_length() // 4
        self.room -= 1
        if self.room < 0:
            raise LimitExceeded(f"{self.what} is past the limit of {self.limit} bytes of JSON")

    def _parts(self, value: object) -> Iterable[tuple[str | int, object]]:
        if isinstance(value, dict):
            for key in value:
                if not isinstance(key, str):
                    self._refuse(f"has the key {key!r}")
                self._spend(key)
            return value.items()
        if isinstance(value, list | tuple):
            return enumerate(value)
        if isinstance(value, float) and value - value != 0:
            self._refuse(f"is {value}")
        elif value is not None and not isinstance(value, str | int | float):
            self._refuse(f"is a {type(value).__name__}")
            if isinstance(value, set | frozenset):
                return enumerate(value)
            if _is_model(value) and not isinstance(value, type):
                names = getattr(value, "__dataclass_fields__", None) or vars(value)
                return ((name, getattr(value, name, None)) for name in names)
        return ()

    def _refuse(self, why: str) -> None:
        if self.only_json:
            raise InvalidInput(f"{self.what} must be JSON, but {json_path(self.path)} {why}")
