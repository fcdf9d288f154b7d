"""Tells that a large value is as it was, several times sooner than encoding it again would.

An inventory holds every object that the encoding depends on. If each place still has the very same object,
and each container its length, then nothing has changed. Equality would not do, since `1 == 1.0 == True`.
"""

from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from itertools import chain, compress, repeat
from operator import attrgetter, is_
from types import NoneType
from typing import Any
from uuid import UUID

from forerun.storage.codec import registry, user_types

_IMMUTABLE = frozenset(
    {NoneType, bool, int, float, complex, str, bytes, range, Decimal, UUID, date, datetime, time, timedelta}
)
_LEVELS = 300  # No storable value is so deep, even though an object and its `__dict__` are two levels here.

Reader = Callable[[list[Any]], Iterator[Any]]  # gives the contents of some objects of one class
_flat = chain.from_iterable


class Inventory:
    """Of a value that has only plain data, models, dataclasses, named tuples and enums in it."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._groups: list[tuple[Reader, list[Any], list[Any]]] = []  # with the objects and their contents
        self._containers: list[Any] = []
        self._lengths: list[int] = []

    @classmethod
    def of(cls, value: Any) -> "Inventory | None":
        """None if something in the value could change unseen, as an array can."""
        inventory, level, seen = cls(value), [value], set[int]()
        for _ in range(_LEVELS):
            kinds, inside = list(map(type, level)), list[Any]()
            for kind in set(kinds) - _IMMUTABLE:
                if issubclass(kind, type):  # It is an object's `__class__`.
                    continue
                found = list(compress(level, map(is_, kinds, repeat(kind))))
                objects = [
                    each for key, each in zip(map(id, found), found, strict=True) if _is_new(key, seen)
                ]
                if (contents := inventory._add(kind, objects)) is None:
                    return None
                inside += contents
            if not (level := inside):
                return inventory
        return None

    def is_unchanged(self) -> bool:
        try:
            return list(map(len, self._containers)) == self._lengths and all(
                all(map(is_, read(objects), contents)) for read, objects, contents in self._groups
            )
        except Exception:  # An attribute has been deleted, say. Encoding the value will explain any fault.
            return False

    def _add(self, kind: type, objects: list[Any]) -> list[Any] | None:
        if issubclass(kind, tuple | frozenset) and _is_fixed(kind):
            return list(_flat(map(tuple.__iter__ if issubclass(kind, tuple) else iter, objects)))
        if (read := _reader_for(kind)) is None:
            return None
        try:
            contents = list(read(objects))
        except Exception:
            return None
        self._groups.append((read, objects, contents))
        if kind in (list, set, dict):
            self._containers += objects
            self._lengths += map(len, objects)
        return contents


def _is_new(key: int, seen: set[int]) -> bool:
    if key in seen:
        return False
    seen.add(key)
    return True


def _is_fixed(kind: type) -> bool:
    return kind in (tuple, frozenset) or (hasattr(kind, "_fields") and not registry.dump_for(kind))


def _reader_for(kind: type) -> Reader | None:
    if kind is list or kind is set:
        return _flat
    if kind is dict:
        return _keys_and_values
    if registry.dump_for(kind) or not (names := user_types.state_names(kind)):
        return None
    return partial(_attributes, attrgetter("__class__", *names))


def _keys_and_values(dicts: list[dict[Any, Any]]) -> Iterator[Any]:
    return chain(_flat(dicts), _flat(map(dict.values, dicts)))


def _attributes(get: Callable[[Any], Iterable[Any]], objects: list[Any]) -> Iterator[Any]:
    return _flat(map(get, objects))
