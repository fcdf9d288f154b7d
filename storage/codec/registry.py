"""The classes that are stored through functions of their own: users', and the engine's."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from types import NoneType
from typing import Any, TypeVar

from msgpack import ExtType

from forerun.errors import InvalidInput, UnreadableValue
from forerun.storage.codec import standard_types
from forerun.storage.codec.classes import find, full_name, module_name
from forerun.storage.codec.tags import Dump, Load, Record, Shape, Tag, read_shape

T = TypeVar("T")
_BUILT_IN = frozenset({object, NoneType, bool, int, float, str, bytes, list, tuple, dict, set, frozenset})

_dumps: dict[type, Dump] = {}
_loads: dict[tuple[str, str], Callable[[Any], Any]] = {}  # by module and name
_cache_clearers: list[Callable[[], None]] = []


def register(cls: type, name: str, dump: Callable[[Any], Any], load: Callable[[Any], Any]) -> None:
    """Lets an engine type and its subclasses travel in values, as whatever `dump` makes of them."""
    _register(cls, Tag.REGISTERED, Shape("", name, ("value",)), dump, load)


def register_type(cls: type[T], dump: Callable[[T], Any], load: Callable[[Any], T]) -> None:
    """Stores a class and its subclasses as the storable value that `dump` returns, and `load` takes back.

    Call it at the top level of a module that the workflow imports. Equal objects must dump alike.
    """
    if not (isinstance(cls, type) and callable(dump) and callable(load)):
        raise InvalidInput(f"register_type takes a class and two functions: got {cls!r}, {dump!r}, {load!r}")
    if cls in _BUILT_IN or cls in standard_types.DUMPS:
        raise InvalidInput(f"{full_name(cls)} can't be registered, since Forerun stores such values itself")
    _register(cls, Tag.CUSTOM, Shape(module_name(cls.__module__), cls.__qualname__, ("value",)), dump, load)


def _register(
    cls: type, tag: Tag, shape: Shape, dump: Callable[[Any], Any], load: Callable[[Any], Any]
) -> None:
    head = shape.head(tag)
    _dumps[cls] = lambda value: (head, [dump(value)])
    _loads[shape.module, shape.name] = load
    for clear in _cache_clearers:
        clear()


def cached_by_class(fn: Callable[[type], T]) -> Callable[[type], T]:
    """Remembers what `fn` says of each class, until another class is registered."""
    cached = lru_cache(maxsize=4096)(fn)
    _cache_clearers.append(cached.cache_clear)
    return cached


def dump_for(cls: type) -> Dump | None:
    """How to store an instance of the class, if it or one of its bases is registered."""
    return next((_dumps[base] for base in cls.__mro__ if base in _dumps), None)


def load_for(head: ExtType, required: bool) -> Load:
    """What builds the objects that have this head. Unless `required`, an unknown class gives a Record."""
    shape = read_shape(head.data)
    name = shape.module, shape.name
    if required and name not in _loads:
        with suppress(UnreadableValue):
            find(*name, importing=True)  # Its own module may register it.
    if load := _loads.get(name):
        return lambda parts: load(parts[0])
    if required:
        raise UnreadableValue(
            f"{'.'.join(name)} was stored through register_type, which this code hasn't called for it. "
            "Call it in a module that the workflow imports."
        )
    return partial(Record, head)
