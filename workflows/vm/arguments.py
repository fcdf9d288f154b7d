"""A step call's arguments, frozen at the call. Calls that are given the same large value share it."""

from itertools import pairwise
from typing import Any
from weakref import WeakValueDictionary

from msgpack import Unpacker

from forerun.storage.codec.values import decode

LARGE_BYTES = 16 << 10
_TEXT_OR_BYTES = frozenset(b"\xc5\xc6\xda\xdb")  # how msgpack begins a long str or bytes

_in_use: WeakValueDictionary[bytes, "_Large"] = WeakValueDictionary()


class _Large:
    """One large argument. Text and bytes can't be changed, so all bodies get the same object."""

    __slots__ = ("__weakref__", "_value", "data", "is_immutable")

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.is_immutable = data[0] in _TEXT_OR_BYTES
        self._value: Any = None

    def load(self) -> Any:
        value = self._value or decode(self.data, importing=True)
        if self.is_immutable:
            self._value = value
        return value


class Arguments:
    """One call's arguments, made from the encoding of `[args, kwargs]`."""

    __slots__ = ("_large", "_rest", "copied_bytes")

    def __init__(self, data: bytes) -> None:
        self._rest = [data]  # the encoding, cut where the large arguments were taken out
        self._large: dict[int | str, _Large] = {}  # by index or keyword
        self.copied_bytes = len(data)  # How much of it each body gets its own copy of.
        if len(data) >= LARGE_BYTES:
            self._share(data)

    def encoded(self) -> bytes:
        pieces = [self._rest[0]]
        for large, rest in zip(self._large.values(), self._rest[1:], strict=True):
            pieces += large.data, rest
        return b"".join(pieces)

    def load(self) -> tuple[list[Any], dict[str, Any]]:
        """A copy, so that a body can't change the workflow's state."""
        args, kwargs = decode(b"\xc0".join(self._rest), importing=True)  # A None fills each gap.
        for place, large in self._large.items():
            (kwargs if isinstance(place, str) else args)[place] = large.load()
        return args, kwargs

    def _share(self, data: bytes) -> None:
        reader = Unpacker(max_buffer_size=len(data), unicode_errors="surrogatepass")
        reader.feed(data)
        cuts = [0]

        def take(place: int | str) -> None:
            start = reader.tell()
            reader.skip()
            if reader.tell() - start >= LARGE_BYTES:
                cuts.extend((start, reader.tell()))
                piece = data[start : reader.tell()]
                large = self._large[place] = _in_use.setdefault(piece, _Large(piece))
                self.copied_bytes -= len(piece) if large.is_immutable else 0

        reader.read_array_header()
        for index in range(reader.read_array_header()):
            take(index)
        for _ in range(reader.read_map_header()):
            take(reader.unpack())
        self._rest = [data[start:stop] for start, stop in list(pairwise([*cuts, len(data)]))[::2]]
