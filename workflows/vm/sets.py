"""Sets that iterate in the same order in every process.

A set's order follows its members' hashes, and some hashes come from an address: those of None before Python
3.12, of NaN, of objects that are equal only to themselves, and of whatever holds one of these. In a workflow,
a set with such a member is replaced by a subclass that iterates in the order of its members' stored bytes.
Any other set is left as it is.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from numbers import Number
from typing import Any

from forerun.errors import ForerunError
from forerun.storage.codec import standard_types
from forerun.storage.codec.values import Record, decode, encode
from forerun.workflows.vm.core import current_vm

_HASHED_BY_VALUE = frozenset({str, bytes, int, bool})


def stable(value: Any) -> Any:
    """The value itself, unless a workflow is running and it is a set whose order depends on addresses."""
    cls = type(value)
    if cls is not set and cls is not frozenset:
        return value
    # A log of format 1 has the order that Python gave, which is repeatable on some builds.
    if (vm := current_vm()) and vm.log_format > 1 and _any_hashed_by_address(value):
        return _STABLE_TYPES[cls](value)
    return value


def stable_within(validated: Any, schema: bytes) -> Any:
    """Pydantic builds plain sets anew. If its JSON Schema has any, this returns a copy with stable ones."""
    if b'"uniqueItems"' in schema and (vm := current_vm()) and vm.log_format > 1:
        with suppress(ForerunError):  # A validator may make what can't be stored.
            return decode(encode(validated), importing=True)
    return validated


def _any_hashed_by_address(members: Iterable[Any]) -> bool:
    if _HASHED_BY_VALUE.issuperset(map(type, members)):
        return False
    pending, seen = list(members), set()
    while pending:
        member = pending.pop()
        cls: Any = type(member)
        if cls in _HASHED_BY_VALUE or id(member) in seen:
            continue
        seen.add(id(member))
        if cls.__hash__ is object.__hash__ or (isinstance(member, Number) and member != member):
            return True
        pending += _hashed_parts(member)
    return False


def _hashed_parts(member: Any) -> Iterable[Any]:
    if isinstance(member, tuple | frozenset):
        return member
    if dataclasses.is_dataclass(member):
        return [getattr(member, field.name, 0) for field in dataclasses.fields(member)]
    if hasattr(type(member), "__pydantic_fields__"):
        return list(vars(member).values())
    if isinstance(member, Record):
        return member.__parts__
    return [None] if isinstance(member, range) and not member[1:] else ()  # None stands for its step


def _sort_key(member: Any) -> bytes:
    try:
        return encode(member)
    except ForerunError:
        return b""  # Nothing but its address tells it from others.


def _keeping_stable(name: str) -> Callable[..., Any]:
    """A set operation whose result is stable too, even if the members that called for that are gone."""

    def operation(self: "_Stable", *others: Any) -> Any:
        result = getattr(super(_Stable, self), name)(*others)
        return _STABLE_TYPES[type(result)](result) if type(result) in _STABLE_TYPES else result

    return operation


class _Stable:
    # Each member's sort key by its id, with the member itself, so that no other object gets that id.
    _keys: dict[int, tuple[bytes, Any]] | None = None

    def __iter__(self) -> Iterator[Any]:
        members: list[Any] = list(super().__iter__())  # type: ignore[misc]
        known = self._keys or {}
        keys = self._keys = {id(each): known.get(id(each)) or (_sort_key(each), each) for each in members}
        return iter(sorted(members, key=lambda each: keys[id(each)][0]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)

    def __repr__(self) -> str:
        members = ", ".join(map(repr, self))
        if isinstance(self, set):
            return f"{{{members}}}" if members else "set()"
        return f"frozenset({{{members}}})" if members else "frozenset()"

    copy = _keeping_stable("copy")
    union, intersection = _keeping_stable("union"), _keeping_stable("intersection")
    difference, symmetric_difference = _keeping_stable("difference"), _keeping_stable("symmetric_difference")
    __or__, __ror__ = _keeping_stable("__or__"), _keeping_stable("__ror__")
    __and__, __rand__ = _keeping_stable("__and__"), _keeping_stable("__rand__")
    __xor__, __rxor__ = _keeping_stable("__xor__"), _keeping_stable("__rxor__")
    __sub__ = _keeping_stable("__sub__")


class PoppedInOrder(set[Any]):
    """A base for sets that choose their own order of iteration, which the built-in `pop` would ignore."""

    _to_pop: Iterator[Any] = iter(())  # kept, so that emptying the set sorts it once

    def pop(self) -> Any:
        while self:
            for first in self._to_pop:
                if first in self:
                    self.remove(first)
                    return first
            self._to_pop = iter(self)
        return super().pop()


class StableSet(_Stable, PoppedInOrder):
    """A `set` that iterates in the order of its members' stored bytes."""


class StableFrozenSet(_Stable, frozenset[Any]):
    """A `frozenset` that iterates in the order of its members' stored bytes."""


_STABLE_TYPES: dict[type, type] = {set: StableSet, frozenset: StableFrozenSet}
standard_types.register_sets(stable, StableSet, StableFrozenSet)
