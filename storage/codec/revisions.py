"""A value that resembles earlier ones of its run, such as a chat's history, is stored as a delta from them.

A run numbers its revisions. A series begins with a whole value, whose number names it, and each later
revision copies only from earlier ones of that series. So a series can be read, copied or deleted by itself.
"""

import hashlib
import threading
from collections.abc import Callable, Iterator

import msgspec
from msgspec import Struct

from forerun.errors import StoreError
from forerun.storage.codec import deltas

DIGEST_BYTES = 16
LARGEST_BYTES = 16 << 20  # A larger value is not compared with others.
# This begins the key of a blob that was stored for one series. No other value can refer to it.
OWN_BLOB = "series-"
_CACHED_BYTES = 64 << 20
_CACHED_VALUES = 4096


class Revision(Struct, array_like=True, frozen=True, omit_defaults=True):
    """What a log holds in the place of such a value.

    A packed `delta` that is shorter than a row would be is in here. `number` is then its newest source's.
    """

    series: int
    number: int
    size: int
    digest: bytes
    delta: bytes = b""


class Recipe(Struct, array_like=True, frozen=True):
    """A revision as it is stored. Its content is the blob with the key `blob`, or else what `delta` gives."""

    digest: bytes
    delta: deltas.Delta
    blob: str = ""


_read_recipe = msgspec.msgpack.Decoder(Recipe).decode
_read_delta = msgspec.msgpack.Decoder(deltas.Delta).decode


def digest_of(data: bytes) -> bytes:
    """The start of the digest that would be its key as a blob."""
    return hashlib.sha256(data).digest()[:DIGEST_BYTES]


def rests_on(revision: Revision) -> set[int]:
    """The numbers of the rows that reading it begins with."""
    return deltas.sources_of(_read_delta(revision.delta)) if revision.delta else {revision.number}


def own_blob(row: bytes) -> str | None:
    """The key of the blob that was stored for this first row of a series, if it has one and is readable."""
    try:
        key = _read_recipe(row).blob
    except (msgspec.DecodeError, UnicodeDecodeError, TypeError):
        return None
    return key if key.startswith(OWN_BLOB) else None


class _Cache:
    """The content of the revisions that this process has lately read or written, by digest."""

    def __init__(self) -> None:
        self._contents: dict[bytes, bytes] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, digest: bytes) -> bytes | None:
        return self._contents.get(digest)

    def put(self, digest: bytes, data: bytes) -> None:
        if len(data) > LARGEST_BYTES:
            return
        with self._lock:
            self._bytes += len(data) - len(self._contents.pop(digest, b""))
            self._contents[digest] = data
            while self._bytes > _CACHED_BYTES or len(self._contents) > _CACHED_VALUES:
                self._bytes -= len(self._contents.pop(next(iter(self._contents))))

    def clear(self) -> None:
        with self._lock:
            self._contents, self._bytes = {}, 0


cache = _Cache()


def rebuild(revision: Revision, rows: Iterator[tuple[int, bytes]], fetch: Callable[[str], bytes]) -> bytes:
    """The revision's content. `rows` has the numbered recipes of its series, from the newest down."""
    name = f"revision {revision.number} of a run's value"
    damaged = StoreError(f"the store is corrupt: {name} is damaged")
    top = revision.number + bool(revision.delta)
    last_user, needed = {top: -1}, {top}
    ropes: dict[int, deltas.Rope] = {}
    chain: list[tuple[int, deltas.Delta, set[int]]] = []
    try:
        while needed:
            is_inline = top in needed and revision.delta
            number, row = (top, b"") if is_inline else next(rows, (-1, b""))
            if number < max(needed):
                raise StoreError(f"the store has lost {name}")
            if number not in needed:
                continue
            needed.remove(number)
            recipe = Recipe(revision.digest, _read_delta(revision.delta)) if is_inline else _read_recipe(row)
            if whole := cache.get(recipe.digest) or (recipe.blob and fetch(recipe.blob)):
                ropes[number] = [memoryview(whole)]
                continue
            sources = deltas.sources_of(recipe.delta)
            chain.append((number, recipe.delta, sources))
            needed |= sources
            for source in sources:
                last_user.setdefault(source, number)
        for number, delta, sources in reversed(chain):
            ropes[number] = deltas.apply(delta, ropes)
            for source in sources:
                if last_user[source] == number:
                    del ropes[source]
    except (msgspec.DecodeError, UnicodeDecodeError, TypeError, KeyError):
        raise damaged from None
    data = b"".join(ropes[top])
    if digest_of(data) != revision.digest:
        raise damaged
    cache.put(revision.digest, data)
    return data
