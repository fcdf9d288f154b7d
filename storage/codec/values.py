"""Turns values into bytes and back. docs/values.md lists the types and specifies the format."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import is_, length_hint
from types import NoneType
from typing import Any, NoReturn

import msgspec
from msgpack import ExtType, Packer, unpackb

from forerun.checks import VALUE_BYTES, value_too_large
from forerun.errors import ForerunError, LimitExceeded, UnreadableValue, UnstorableValue
from forerun.storage.codec import (
    collector,
    exception_state,
    outlines,
    registry,
    standard_types,
    tables,
    user_types,
)
from forerun.storage.codec.classes import full_name
from forerun.storage.codec.long_floats import LongFloat
from forerun.storage.codec.outlines import PART_BYTES, TEXT_CHARACTERS, Blob, Kind, Outline, Part
from forerun.storage.codec.tags import (
    Buffer,
    Dump,
    Load,
    Parts,
    Record,
    Tag,
    new_packer,
    pack,
)

__all__ = ["Record", "check_size", "decode", "encode", "encode_flat_call"]


class _Instance:
    def __init__(self) -> None:
        self.attribute = None


MAX_DEPTH = 100
_LARGE = 2**16  # From this size on, sparing a copy is worth a slower path, and msgpack's header is bin 32.
_BULKY = 2**14  # A smaller value has too few containers to keep the collector busy.
_BATCH_BYTES = PART_BYTES  # A batch this heavy is walked, so that no part of an outline is missed.
_FEW = 32  # Up to this many items, a Python loop beats setting up a bulk check.
_BATCH = 1024
_HUGE = 2**22  # From this size on, bytes are counted exactly and a shared part is rewritten only once.
_WORTH_KEEPING = 2**12  # A rewritten part of this size is remembered for good, and a smaller one for a while.
_RECENT_PARTS = 2**16
_CHEAP_TO_COPY = 2**20  # items
_UNSIZED = frozenset({NoneType, bool, int, float})
_SCALARS = _UNSIZED | {str, bytes}
# Early releases of Python 3.13 show the collector nothing of what is in an object's `__dict__`.
_PLAIN = _SCALARS | ({list, dict} if gc.get_referents(vars(_Instance())) else {list})
_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
_TUPLE, _DICT = Tag.TUPLE.head, Tag.DICT.head
_FIRST_LEAF = Tag.BIG_INT.value


def encode(value: Any, outline: bool = False) -> bytes:
    """The stored form of a value. Raises UnstorableValue or LimitExceeded.

    With `outline`, a value that has large buffers or texts gives an `Outline`.
    """
    if _is_small_and_plain(value):
        return _pack_plain(value)
    writer = _Writer()
    writer.size, writer.unseen, writer.watched, writer.buffers = 0, 0, _BULKY, False
    writer.outline = outline
    try:
        data = writer.encode(value)
    except _TooDeep as deep:
        raise deep.explain() from None
    except ForerunError:
        raise
    except Exception as error:
        raise UnstorableValue(f"Can't store this {full_name(type(value))}: {error!r}") from error
    finally:
        if writer.watched != _BULKY:
            collector.release(writer)
    if (size := outlines.whole_size(data) if writer.buffers else len(data)) > VALUE_BYTES:
        raise value_too_large(size)
    return data


def _is_small_and_plain(value: Any) -> bool:
    """Whether msgpack stores it as it is, far below any limit. Most values are."""
    parts, size = [value], 0
    for part in parts:
        cls = type(part)
        if cls is str or cls is bytes:
            size += len(part)
        elif cls is int:
            if not -(2**63) <= part < 2**64:
                return False
        elif cls is dict or cls is list:
            if len(parts) + len(part) > MAX_DEPTH:  # Fewer parts than that can't be nested too deeply.
                return False
            parts += part
            if cls is dict:
                parts += part.values()
        elif cls not in _UNSIZED:
            return False
    return size < _BULKY


def _pack_plain(value: Any) -> bytes:
    """As `pack`, in a third of the time."""
    try:
        return _quick_pack(value)
    except UnicodeEncodeError:  # It has a lone surrogate.
        return pack(value)


def encode_flat_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes | None:
    """What `encode` gives for `[list(args), kwargs]`, if those are a few small scalars. Most calls are."""
    parts = [*args, *kwargs, *kwargs.values()] if kwargs else [*args]
    is_flat = len(parts) <= _FEW and _SCALARS.issuperset(map(type, parts))
    if is_flat and (_is_small_and_plain(parts) or all(map(_is_small_and_plain, parts))):
        return _pack_plain((args, kwargs))
    return None


def check_size(value: Any) -> None:
    """Raises LimitExceeded for an oversized value, ahead of work that would copy each of its shared parts."""
    if type(value) not in _CONTAINERS:
        return
    level, count = [value], 0
    for _ in range(MAX_DEPTH):
        count += sum(map(len, level))
        if count > _CHEAP_TO_COPY:
            with suppress(UnstorableValue):  # That work may yet turn it into something storable.
                encode(value)
            return
        if not (level := [part for part in gc.get_referents(*level) if type(part) in _CONTAINERS]):
            return


def decode(data: bytes, importing: bool = False, keep_digits: bool = False) -> Any:
    """The value that `encode` was given.

    Without `importing`, a class that isn't loaded gives a Record. Without `keep_digits`, a LongFloat
    gives a plain float.
    """
    if len(data) <= _BULKY:
        try:
            return _quick_unpack(data)
        except (_NotPlain, ValueError, TypeError, RecursionError):
            pass  # The full reader knows heads and lone surrogates, and can say what else is wrong.
    return _decode_fully(data, importing, keep_digits)


class _NotPlain(Exception):
    pass


def _refuse_head(code: int, detail: memoryview) -> NoReturn:
    raise _NotPlain


_quick_pack = msgspec.msgpack.Encoder().encode
_quick_unpack = msgspec.msgpack.Decoder(ext_hook=_refuse_head).decode


def _decode_fully(data: bytes, importing: bool, keep_digits: bool) -> Any:
    standard = _HEADS_THAT_KEEP_DIGITS if keep_digits else _STANDARD_HEADS
    loads: dict[tuple[int, bytes], _Head] = {}

    parts = {part.stand_in()[3:]: part for part in data.parts.values()} if type(data) is Outline else None

    def read_head(code: int, detail: bytes) -> Any:
        if not detail and code in standard:
            return standard[code]
        if parts and code == Tag.BLOB:
            return _part(parts[detail], importing, keep_digits)
        # Classes are looked up once a call, and no longer: a module may be loaded or replaced in between.
        if (head := loads.get((code, detail))) is None:
            head = loads[code, detail] = _Head(_load_for(code, detail, importing))
        return head

    unpack = partial(collector.call_without, unpackb) if len(data) > _BULKY else unpackb
    try:
        return unpack(
            data, ext_hook=read_head, list_hook=_build, strict_map_key=False, unicode_errors="surrogatepass"
        )
    except UnreadableValue:
        raise
    except Exception as error:
        raise UnreadableValue(f"Can't read a stored value: {error!r}") from error


def _part(part: Part, importing: bool, keep_digits: bool) -> Any:
    blob = part.blob
    if part.kind is not Kind.ENCODED:
        return blob.content
    value = blob.decoded or decode(blob.data(), importing, keep_digits)
    if type(value) is str:
        blob.decoded = value
    return value


CODEC = exception_state.Codec(encode, decode)


class _Writer:
    """Rewrites a value as a tree of msgpack's own types, refusing it as soon as it passes a limit."""

    __slots__ = ("buffers", "large", "outline", "recent", "size", "unseen", "watched")
    size: int  # never more than the encoding's final length
    unseen: int  # likewise, of the keys and huge integers that a bulk check may have left out of `size`
    watched: int  # the size at which `grown` is next due, which is zero once the value is huge
    buffers: bool
    outline: bool
    # Once the value is huge: parts by id and depth. Each entry has the part, its tree and its size.
    large: dict[tuple[int, int], tuple[Any, Any, int]]
    recent: dict[tuple[int, int], tuple[Any, Any, int]]

    def encode(self, value: Any) -> bytes:
        (tree,) = self.items((value,), 0)
        return self.packing(self.outline)(tree)

    def items(self, values: Any, depth: int) -> Parts:
        """Rewrites the contents of a container that is `depth` containers deep, itself included."""
        tree: Parts = []
        size = 0
        for value in values:
            cls = type(value)
            if cls is str:
                size += (length := len(value))
                if length >= TEXT_CHARACTERS and self.outline:
                    value, self.buffers = _Text(value), True
            elif cls is int:
                if not -(2**63) <= value < 2**64:
                    value = self.nested(value, cls, depth)
            elif cls is bytes:
                size += len(value)
                if len(value) >= _LARGE:
                    value, self.buffers = Buffer(value), True
            elif cls not in _UNSIZED:
                value = self.nested(value, cls, depth) if self.watched else self.shared(value, cls, depth)
            tree.append(value)
        self.size = size = self.size + size + len(tree)
        if size > self.watched:
            self.grown(tree)
        return tree

    def grown(self, tree: Parts) -> None:
        """`tree` has the items that were just counted, at a byte for each number and character."""
        self.check(0)
        if self.watched == _BULKY:
            self.watched = _HUGE
            collector.hold_off(self)
        if self.size <= _HUGE:
            return
        if self.watched:
            self.watched, self.large, self.recent = 0, {}, {}
        for part in tree:
            if type(part) is float:
                self.size += 8
            elif type(part) is int and not -32 <= part < 128:
                self.size += (part.bit_length() + 7) // 8
            elif type(part) is str and not part.isascii():
                self.size += len(part.encode(errors="surrogatepass")) - len(part)
                self.check(0)
        self.check(0)

    def check(self, more: int) -> None:
        if self.size + more > VALUE_BYTES:
            raise value_too_large(self.size + more, "at least ")

    def shared(self, value: Any, cls: type, depth: int) -> Any:
        """As `nested`. A small value can refer to one part so often that its copies would fill the memory."""
        key = id(value), depth
        if known := self.recent.get(key) or self.large.get(key):
            self.size += known[2]
            return known[1]
        before = self.size
        tree = self.nested(value, cls, depth)
        if len(self.recent) >= _RECENT_PARTS:
            self.recent.clear()
        size = self.size - before
        (self.large if size >= _WORTH_KEEPING else self.recent)[key] = value, tree, size
        return tree

    def nested(self, value: Any, cls: type, depth: int) -> Any:
        head: ExtType | None = None
        depth += 1
        if cls is tuple:
            head, parts = _TUPLE, value
        elif cls is list:
            parts = value
        elif cls is dict:
            parts = value.values()
        elif cls is Buffer:
            self.size += value.view.nbytes
            self.buffers = True
            return value
        elif cls is set or cls is frozenset:
            head, parts = (Tag.SET if cls is set else Tag.FROZENSET).head, value
        else:
            head, parts = _dump_for(cls)(value)
            if head.code >= _FIRST_LEAF:
                depth = 0
        try:
            if depth > MAX_DEPTH:
                raise _TooDeep
            rewrite = self.items if len(parts) <= _FEW else self.many
            if cls is dict:
                return self.mapping(value, rewrite(value, depth), rewrite(parts, depth))
            tree = rewrite(parts, depth)
        except _TooDeep as deep:
            deep.path.append(value)
            raise
        if head is None:
            return tree
        if cls is set or cls is frozenset:
            unseen = self.unseen
            tree.sort(key=self.packing())
            self.unseen = unseen  # the final packing counts them
        self.size += len(head.data)
        return [head, *tree]

    def mapping(self, value: dict[Any, Any], keys: Parts, values: Parts) -> Any:
        if self.buffers:  # A bulk check may not see a key, so none is ever a part.
            keys = [key.text if type(key) is _Text else key for key in keys]
        if _SCALARS.issuperset(map(type, keys)):
            unchanged = all(map(is_, values, value.values()))
            return value if unchanged else dict(zip(keys, values, strict=True))
        return [_DICT, *(part for pair in zip(keys, values, strict=True) for part in pair)]

    def many(self, values: Any, depth: int) -> Parts:
        self.check(len(values))
        values = values if type(values) is list else list(values)
        tree: Parts = []
        for start in range(0, len(values), _BATCH):
            batch = values[start : start + _BATCH]
            tree += batch if self.is_plain(batch, depth) else self.items(batch, depth)
            if self.size > self.watched:
                self.grown([])
        return tree

    def is_plain(self, level: Sequence[Any], depth: int) -> bool:
        """Whether these items need no rewriting, judged a level at a time with no loop in Python."""
        batch, size = level, len(level)
        dicts: list[dict[Any, Any]] = []
        for _ in range(min(8, MAX_DEPTH - depth)):
            kinds = set(map(type, level))
            if not kinds <= _PLAIN:
                return False
            if not kinds <= _UNSIZED:
                size += sum(map(length_hint, level))
            if size >= _BATCH_BYTES or self.size + size > VALUE_BYTES:
                return False
            if kinds <= _SCALARS:
                self.size += size
                if dicts:
                    self.count_keys(dicts)
                if not self.watched:
                    self.size += self.packed_size(batch) - size
                return True
            if dict in kinds:
                dicts += filter(dict.__instancecheck__, level)
            inside = gc.get_referents(*level)  # the contents of every list and dict, but not all `str` keys
            if not self.watched and len(inside) > _FEW * len(level) and _repeats(level):
                return False  # Walking them finds each one only once.
            level = inside
        return False

    def packed_size(self, parts: Sequence[Any]) -> int:
        """Of these plain parts, without the header of an array around them."""
        unseen = self.unseen
        size = len(new_packer(default=self.big_int).pack(parts)) - (1 if len(parts) < 16 else 3)
        self.unseen = unseen
        return size

    def count_keys(self, dicts: list[dict[Any, Any]]) -> None:
        longest = max(map(length_hint, set().union(*dicts)), default=0)
        if longest * self.size > VALUE_BYTES:  # else they can't matter yet, and adding them up is slow
            self.count_unseen(sum(map(length_hint, chain.from_iterable(dicts))))

    def count_unseen(self, size: int) -> None:
        self.unseen += size
        if self.unseen > VALUE_BYTES:
            raise value_too_large(self.unseen, "at least ")

    def packing(self, outline: bool = False) -> Callable[[Any], bytes]:
        """What packs the trees that have been made so far."""
        if self.buffers:
            return partial(_pack_around_buffers, self.big_int, outline)
        return new_packer(default=self.big_int).pack

    def big_int(self, value: int) -> Parts:
        """A bulk check lets integers of any size through, and the packer hands back those that don't fit."""
        self.count_unseen(value.bit_length() // 8)
        head, parts = standard_types.DUMPS[int](value)
        return [head, *parts]


def _repeats(parts: Sequence[Any]) -> bool:
    return len(set(map(id, parts))) * 2 <= len(parts)


class _Text:
    """A string that is long enough to be a part of an outline."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


def _pack_around_buffers(big_int: Callable[[int], Parts], outline: bool, tree: Any) -> bytes:
    """Packs a nil in the place of each large buffer, then joins the pieces with the buffers between them."""
    gaps: list[tuple[int, memoryview | str]] = []

    def leave_gap(part: Any) -> Any:
        if type(part) is int:
            return big_int(part)
        if type(part) is _Text and not outline:
            return part.text
        if type(part) is Buffer and part.view.nbytes < _LARGE:
            return part.view
        gaps.append((len(packer.getbuffer()), part.text if type(part) is _Text else part.view))
        return None

    packer: Packer = new_packer(default=leave_gap, autoreset=False)
    packer.pack(tree)
    packed, start = memoryview(packer.bytes()), 0
    packer.reset()
    pieces: list[bytes | memoryview | Part] = []
    for offset, large in gaps:
        if isinstance(large, str) or (outline and large.nbytes >= PART_BYTES):
            pieces += packed[start:offset], _as_part(large)
        else:
            pieces += packed[start:offset], b"\xc6" + large.nbytes.to_bytes(4), large.cast("B")
        start = offset + 1
    gaps.clear()  # The packer is in a cycle with leave_gap, which would keep the buffers alive.
    return outlines.joined([*pieces, packed[start:]])


def _as_part(large: memoryview | str) -> Part:
    if isinstance(large, str):
        return Part(Kind.TEXT, Blob.of(large))
    if type(large.obj) is bytes and len(large.obj) == large.nbytes:
        return Part(Kind.BYTES, Blob.of(large.obj))
    return Part(Kind.BYTES, Blob.of(large.cast("B")), is_copied=True)


@registry.cached_by_class
def _dump_for(cls: type) -> Dump:
    if registered := registry.dump_for(cls):
        return registered
    if cls is Record:
        return lambda record: (record.__head__, record.__parts__)
    if issubclass(cls, BaseException):
        return lambda error: (Tag.EXCEPTION.head, exception_state.dump(CODEC, error))
    dump = standard_types.DUMPS.get(cls) or standard_types.pydantic_dump(cls) or tables.dump_for(cls)
    if cls.__module__ == "numpy":
        from forerun.storage.codec import numpy_types

        dump = numpy_types.dump_for(cls)
    if not dump and cls is not ExtType:
        dump = user_types.dump_for(cls, encode)
    if not dump:
        raise UnstorableValue(
            f"Can't store a value of type {full_name(cls)}. Use plain data, a dataclass or a pydantic model, "
            "or say how to store it with forerun.register_type."
        )
    return dump


class _TooDeep(Exception):
    def __init__(self) -> None:
        self.path: list[Any] = []

    def explain(self) -> ForerunError:
        seen = set()
        for value in reversed(self.path):
            if id(value) in seen:
                return UnstorableValue(f"Can't store a {full_name(type(value))} that contains itself.")
            seen.add(id(value))
        return LimitExceeded(f"The value is nested more than {MAX_DEPTH} deep, which is the limit.")


class _Head:
    """Marks a decoded array as the parts of something else."""

    __slots__ = ("load",)

    def __init__(self, load: Load) -> None:
        self.load = load


_STANDARD_HEADS = {int(code): _Head(load) for code, load in standard_types.LOADS.items()}
_HEADS_THAT_KEEP_DIGITS = _STANDARD_HEADS | {int(Tag.LONG_FLOAT): _Head(lambda parts: LongFloat(parts[0]))}


def _build(array: Parts) -> Any:
    if array and type(array[0]) is _Head:
        return array.pop(0).load(array)
    return array


def _load_for(code: int, detail: bytes, importing: bool) -> Load:
    if Tag.MODEL <= code <= Tag.ENUM:
        return user_types.load_for(code, detail, importing)
    if code in (Tag.REGISTERED, Tag.CUSTOM):
        return registry.load_for(ExtType(code, detail), importing and code == Tag.CUSTOM)
    if code == Tag.TABLE:
        return tables.load
    if code == Tag.EXCEPTION:
        return partial(exception_state.load, CODEC, importing=importing)
    if code in (Tag.ARRAY, Tag.OBJECT_ARRAY, Tag.NUMPY_SCALAR):
        from forerun.storage.codec import numpy_types

        return partial(numpy_types.load, code)
    raise UnreadableValue(f"A stored value has the tag {code}, which is from a newer release of Forerun.")
