"""An outline is an encoded value whose large parts are blobs, each named by its digest.

A part that passes from one value to the next is then copied, hashed, stored and sent to Ray only once.
"""

import hashlib
from collections.abc import Container, Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from msgpack import Unpacker

from forerun.storage.codec.tags import Tag

PART_BYTES = 512 << 10
# A shorter text stays in its value, where a delta can share it with the same text before it grew.
TEXT_CHARACTERS = 8 << 20
_SLICE = 1 << 18
_STAND_IN = bytes((0xC7, 33, Tag.BLOB))  # A kind and a digest follow.
_STAND_IN_BYTES = len(_STAND_IN) + 33


class Kind(IntEnum):
    """What a blob is to its outline. These numbers are stored."""

    BYTES = 0
    TEXT = 1
    ENCODED = 2  # a whole argument of a call


class Blob:
    """Content that can't change, with its key. While it is in use, equal content gets the same object."""

    __slots__ = ("__weakref__", "content", "decoded", "key", "size")

    def __init__(self, content: bytes | str, key: str, size: int) -> None:
        self.content, self.key, self.size = content, key, size
        self.decoded: str | None = None  # what it encodes, if that is text and so can be shared
        _by_key[key, type(content) is str] = _by_samples[_samples(content)] = self

    @classmethod
    def of(cls, source: bytes | str | memoryview) -> "Blob":
        """Comparing is far quicker than copying and hashing, and it notices an array that has changed."""
        if (known := _by_samples.get(_samples(source))) and known._has(source):
            return known
        content = source if isinstance(source, str) else bytes(source)
        digest, size = hashlib.sha256(), 0
        for piece in _utf8(content) if isinstance(content, str) else (content,):
            digest.update(piece)
            size += len(piece)
        key = digest.hexdigest()
        return cls.in_use(key, isinstance(content, str)) or cls(content, key, size)

    @classmethod
    def in_use(cls, key: str, is_text: bool) -> "Blob | None":
        return _by_key.get((key, is_text))

    @classmethod
    def stored(cls, key: str, is_text: bool, data: bytes) -> "Blob":
        """The reverse of `data`."""
        return cls(data.decode(errors="surrogatepass") if is_text else data, key, len(data))

    def data(self) -> bytes:
        content = self.content
        return content.encode(errors="surrogatepass") if isinstance(content, str) else content

    def _has(self, source: Any) -> bool:
        # Its samples, and so its length, are the same. Unlike `==`, this is quick for a memoryview too.
        return self.content is source or self.content.startswith(source)


_by_key: WeakValueDictionary[tuple[str, bool], Blob] = WeakValueDictionary()
_by_samples: WeakValueDictionary[tuple[int, bytes | str], Blob] = WeakValueDictionary()


def _samples(content: bytes | str | memoryview) -> tuple[int, bytes | str]:
    some = content[:: len(content) // 256 | 1]
    return len(content), some if isinstance(some, str) else bytes(some)


def _utf8(text: str) -> Iterator[bytes]:
    return (text[at : at + _SLICE].encode(errors="surrogatepass") for at in range(0, len(text), _SLICE))


class Part(NamedTuple):
    """A blob, and how an outline uses it."""

    kind: Kind
    blob: Blob
    is_copied: bool = False  # Decoding makes a copy of it, such as an array that can be written to.

    def stand_in(self) -> bytes:
        return _STAND_IN + self.kind.to_bytes() + bytes.fromhex(self.blob.key)


class Outline(bytes):
    """The bytes are the encoding with a stand-in for each part. They mean nothing without `parts`."""

    parts: dict[int, Part]  # by the offset of the stand-in, in order


def parts_of(data: bytes) -> dict[int, Part]:
    return data.parts if type(data) is Outline else {}


def blobs_of(data: bytes) -> dict[str, Blob]:
    return {part.blob.key: part.blob for part in parts_of(data).values()}


def with_parts(data: bytes, parts: dict[int, Part]) -> bytes:
    if not parts:
        return data
    outline = Outline(data)
    outline.parts = parts
    return outline


def joined(pieces: Sequence[bytes | memoryview | Part]) -> bytes:
    """The encoding that these pieces make up, which is an outline if any is a part."""
    written, parts, size = list[bytes | memoryview](), {}, 0
    for piece in pieces:
        if isinstance(piece, Part):
            parts[size], piece = piece, piece.stand_in()
        written.append(piece)
        size += len(piece)
    return with_parts(b"".join(written), parts)


def pieces_of(data: bytes, start: int, stop: int) -> Iterator[memoryview | Part]:
    """The reverse of `joined`, for a stretch that begins and ends between values."""
    view = memoryview(data)
    for offset, part in parts_of(data).items():
        if start <= offset < stop:
            yield from (view[start:offset], part)
            start = offset + _STAND_IN_BYTES
    yield view[start:stop]


def named_at(data: bytes, offset: int) -> tuple[Kind, str]:
    """The kind and key in the stand-in at that offset."""
    start = offset + len(_STAND_IN)
    return Kind(data[start]), data[start + 1 : offset + _STAND_IN_BYTES].hex()


def whole_size(data: bytes) -> int:
    """Of the encoding with its parts in place."""
    return len(data) + sum(
        len(_header(part)) + part.blob.size - _STAND_IN_BYTES for part in parts_of(data).values()
    )


def whole(data: bytes, apart: Container[str] = ()) -> bytes:
    """The encoding with its parts in place, but for those whose keys are in `apart`."""
    if type(data) is not Outline:
        return data
    pieces: list[bytes | memoryview | Part] = []
    for piece in pieces_of(data, 0, len(data)):
        if isinstance(piece, Part) and piece.blob.key not in apart:
            pieces += _header(piece), piece.blob.data()
        else:
            pieces.append(piece)
    return joined(pieces)


def _header(part: Part) -> bytes:
    if part.kind is Kind.ENCODED:
        return b""
    return (b"\xdb" if part.kind is Kind.TEXT else b"\xc6") + part.blob.size.to_bytes(4)


def argument_spans(data: bytes) -> Iterator[tuple[int | str, int, int]]:
    """The index or keyword of each argument in the encoding of `[args, kwargs]`, and where it lies."""
    reader = Unpacker(max_buffer_size=len(data), unicode_errors="surrogatepass")
    reader.feed(data)

    def span(place: int | str) -> tuple[int | str, int, int]:
        start = reader.tell()
        reader.skip()
        return place, start, reader.tell()

    reader.read_array_header()
    yield from map(span, range(reader.read_array_header()))
    for _ in range(reader.read_map_header()):
        yield span(reader.unpack())


def with_arguments_apart(data: bytes) -> bytes:
    """Makes a part of each large argument that has none within it, such as a long list."""
    if len(data) < PART_BYTES:
        return data
    large = []
    for _, start, stop in argument_spans(data):
        if stop - start >= PART_BYTES and not any(start <= offset < stop for offset in parts_of(data)):
            large.append((start, stop, argument_part(Blob.of(memoryview(data)[start:stop]))))
    return replaced(data, large)


def argument_part(encoded: Blob) -> Part:
    return Part(Kind.ENCODED, encoded, not is_text(encoded))


def replaced(data: bytes, spans: Iterable[tuple[int, int, Part]]) -> bytes:
    """The encoding with a part in place of each of these values, which are given in order."""
    pieces, done = list[memoryview | Part](), 0
    for start, stop, part in spans:
        pieces += *pieces_of(data, done, start), part
        done = stop
    return joined([*pieces, *pieces_of(data, done, len(data))]) if pieces else data


def is_text(encoded: Blob) -> bool:
    """Whether a blob that holds an encoded value holds a long string."""
    return encoded.content[:1] == b"\xdb"
