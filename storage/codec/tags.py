"""The vocabulary of the stored format, which docs/values.md specifies.

A value that msgpack has no type for is an array: an extension value (its head), then its parts.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import lru_cache, partial
from typing import Any

import msgpack
import msgspec
from msgpack import ExtType

Parts = list[Any]
Dump = Callable[[Any], tuple[ExtType, Any]]  # an object -> its head, and its parts in a list or tuple
Load = Callable[[Parts], Any]


class Tag(IntEnum):
    """Logs hold these numbers. Add new ones; never change or reuse one."""

    TUPLE = 1
    SET = 2
    FROZENSET = 3
    DICT = 4
    ORDERED_DICT = 5
    COUNTER = 6
    DEFAULT_DICT = 7
    DEQUE = 8
    OBJECT_ARRAY = 9
    SECRET = 10
    TABLE = 11

    MODEL = 16
    DATACLASS = 17
    NAMED_TUPLE = 18
    ENUM = 19
    REGISTERED = 20
    CUSTOM = 21

    # From here on the parts hold no values of the user's, so they don't count as nesting.
    BIG_INT = 32
    BYTEARRAY = 33
    COMPLEX = 34
    RANGE = 35
    TEXT = 36
    DATETIME = 37
    TIME = 38
    TIMEDELTA = 39
    PATTERN = 40
    PYDANTIC_TYPE = 41
    ARRAY = 42
    NUMPY_SCALAR = 43
    EXCEPTION = 44
    LONG_FLOAT = 45
    BLOB = 46  # It stands alone, and only in an outline.

    @property
    def head(self) -> ExtType:
        return _BARE_HEADS[self]


_BARE_HEADS = {tag: ExtType(tag.value, b"") for tag in Tag}


class Shape(msgspec.Struct, frozen=True, omit_defaults=True):
    """The head of an object of a user's class. Its parts are the `fields`, `extra` and `private`, in turn."""

    module: str
    name: str
    fields: tuple[str, ...]
    extra: tuple[str, ...] = ()
    private: tuple[str, ...] = ()
    unset: tuple[str, ...] = ()
    aliases: tuple[tuple[str, str], ...] = ()
    root: bool = False
    arguments: tuple[Any, ...] = ()

    def head(self, tag: Tag) -> ExtType:
        return ExtType(tag.value, pack(msgspec.to_builtins(self)))


@lru_cache(maxsize=4096)
def read_shape(data: bytes) -> Shape:
    """Decodes the data of a head that `Shape.head` made."""
    return msgspec.convert(unpack(data), Shape)


# One for each call, so threads share none. The default buffer would take 256 KiB every time.
_OPTIONS: dict[str, Any] = {"unicode_errors": "surrogatepass", "buf_size": 1024}
new_packer = partial(msgpack.Packer, **_OPTIONS)


def pack(tree: Any) -> bytes:
    """Packs a tree that has only msgpack's own types."""
    return new_packer().pack(tree)


def unpack(data: bytes, **hooks: Any) -> Any:
    """The stored tree as it is, with no tag interpreted."""
    return msgpack.unpackb(data, strict_map_key=False, unicode_errors="surrogatepass", **hooks)


class Record:
    """Stands for an object whose class isn't loaded. Read a field as `record.name` or `record["name"]`.

    `dict(record)` has every field, and `record.__type__` is the name of the class.
    """

    __slots__ = ("__head__", "__parts__")

    def __init__(self, head: ExtType, parts: Parts) -> None:
        self.__head__ = head
        self.__parts__ = parts

    @property
    def __type__(self) -> str:
        shape = read_shape(self.__head__.data)
        return f"{shape.module}.{shape.name}" if shape.module else shape.name

    # Like a pydantic model it has no public methods, which would hide fields such as `items` and `keys`.
    def __iter__(self) -> Iterator[tuple[str, Any]]:
        shape = read_shape(self.__head__.data)
        return zip(shape.fields + shape.extra, self.__parts__, strict=False)

    def __contains__(self, name: str) -> bool:
        return any(name == field for field, _ in self)

    def __getitem__(self, name: str | int) -> Any:
        if isinstance(name, int) and self.__head__.code == Tag.NAMED_TUPLE:
            return self.__parts__[name]
        return dict(iter(self))[str(name)]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in self:
            raise AttributeError(f"{self.__type__} has no field {name!r}")
        return self[name]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Record):
            return NotImplemented
        return self.__type__ == other.__type__ and dict(iter(self)) == dict(iter(other))

    def __hash__(self) -> int:
        # The real object may have been in a set although some of its fields can't be hashed.
        return hash((self.__type__, frozenset((name, _hash_or_zero(part)) for name, part in self)))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={part!r}" for name, part in self)
        return f"Record<{self.__type__}>({fields})"


def _hash_or_zero(value: Any) -> int:
    try:
        return hash(value)
    except TypeError:
        return 0


class Buffer:
    """A part that is stored as bytes, and copied only once: straight into the finished encoding."""

    __slots__ = ("view",)

    def __init__(self, source: Any) -> None:
        self.view = memoryview(source)
