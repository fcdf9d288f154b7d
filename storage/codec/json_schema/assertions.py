"""The JSON Schema keywords that look at one value and at no subschema."""

import reprlib
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

KINDS: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_brief = reprlib.Repr()
_brief.maxstring, _brief.maxlevel, _brief.maxlist = 200, 2, 20


class Fault(NamedTuple):
    """It is put into words only if it is shown, as most faults only rule out a branch."""

    wording: str
    terms: tuple[Any, ...]
    path: tuple[str | int, ...] = ()

    def message(self) -> str:
        return self.wording.format(*map(_brief.repr, self.terms))


def kind_of(value: object) -> str:
    """The name that JSON Schema has for the value's type."""
    return KINDS.get(type(value)) or next(kind for cls, kind in KINDS.items() if isinstance(value, cls))


def as_written(number: float) -> Fraction:
    """JSON's numbers are decimal, so 19.99 is a multiple of 0.01 although the nearest floats aren't."""
    return Fraction(repr(number) if isinstance(number, float) else number)


class Bound(NamedTuple):
    """A keyword that compares a value with a term, such as `minimum`."""

    kind: str  # of the values that it applies to
    holds: Callable[[Any, Any], bool]  # of the value and the keyword's term
    wording: str


BOUNDS = {
    "minimum": Bound("number", lambda value, term: value >= term, "{} is less than the minimum of {}"),
    "maximum": Bound("number", lambda value, term: value <= term, "{} is greater than the maximum of {}"),
    "exclusiveMinimum": Bound("number", lambda value, term: value > term, "{} is not greater than {}"),
    "exclusiveMaximum": Bound("number", lambda value, term: value < term, "{} is not less than {}"),
    "multipleOf": Bound(
        "number", lambda value, term: as_written(value) % as_written(term) == 0, "{} is not a multiple of {}"
    ),
    "minLength": Bound("string", lambda value, term: len(value) >= term, "{} is too short: the least is {}"),
    "maxLength": Bound("string", lambda value, term: len(value) <= term, "{} is too long: the most is {}"),
    "minItems": Bound("array", lambda value, term: len(value) >= term, "{} has fewer than {} items"),
    "maxItems": Bound("array", lambda value, term: len(value) <= term, "{} has more than {} items"),
    "minProperties": Bound("object", lambda value, term: len(value) >= term, "{} has fewer than {} keys"),
    "maxProperties": Bound("object", lambda value, term: len(value) <= term, "{} has more than {} keys"),
}


class Identities:
    """Numbers values so that equal ones get the same number. 1 equals 1.0, and neither equals true."""

    def __init__(self) -> None:
        self._by_spelling: dict[str, int] = {}
        self._by_address: dict[int, int] = {}  # the schema and the value outlive this

    def of(self, value: object) -> int:
        if (known := self._by_address.get(id(value))) is None:
            known = self._by_spelling.setdefault(self._spell(value), len(self._by_spelling))
            self._by_address[id(value)] = known
        return known

    def _spell(self, value: object) -> str:
        if isinstance(value, dict):
            return f"object {sorted((key, self.of(each)) for key, each in value.items())}"
        if isinstance(value, list):
            return f"array {list(map(self.of, value))}"
        if isinstance(value, float) and value.is_integer():
            return repr(int(as_written(value)))
        return repr(value)
