"""A step call's arguments, frozen at the call. Calls that are given the same large value share it."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any
from weakref import WeakValueDictionary

from forerun.storage.codec import outlines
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

    def load(self, with_parts: Callable[[bytes], bytes]) -> Any:
        value = self._value or decode(with_parts(self.data), importing=True)
        if self.is_immutable:
            self._value = value
        return value


class Arguments:
    """One call's arguments, made from the encoding of `[args, kwargs]`."""

    __slots__ = ("_large", "_parts", "_rest", "copied_bytes", "receiver")

    def __init__(self, data: bytes, receiver: object = None) -> None:
        self.receiver = receiver  # A method's `self`, if it can't be stored. The encoding has None for it.
        self._rest = [data]  # the encoding, cut where the large arguments were taken out
        self._large: dict[int | str, _Large] = {}  # by index or keyword
        self.copied_bytes = len(data)  # How much of it each body gets its own copy of.
        self._parts = None
        if type(data) is outlines.Outline:
            self._parts = data.parts
            self.copied_bytes += sum(part.blob.size for part in data.parts.values() if part.is_copied)
        if len(data) >= LARGE_BYTES:
            self._share(data)

    def encoded(self) -> bytes:
        pieces = [self._rest[0]]
        for large, rest in zip(self._large.values(), self._rest[1:], strict=True):
            pieces += large.data, rest
        return self._with_parts(b"".join(pieces))

    def load(self) -> tuple[list[Any], dict[str, Any]]:
        """A copy, so that a body can't change the workflow's state."""
        rest = b"\xc0".join(self._rest)  # A None fills each gap.
        args, kwargs = decode(self._with_parts(rest) if self._parts else rest, importing=True)
        for place, large in self._large.items():
            (kwargs if isinstance(place, str) else args)[place] = large.load(self._with_parts)
        if self.receiver is not None:
            args[0] = self.receiver
        return args, kwargs

    def _with_parts(self, data: bytes) -> bytes:
        """Decoding finds a part by its key, so this also serves for a stretch of the arguments."""
        return outlines.with_parts(data, self._parts or {})

    def _share(self, data: bytes) -> None:
        cuts = [0]
        for place, start, stop in outlines.argument_spans(data):
            if stop - start >= LARGE_BYTES:
                cuts.extend((start, stop))
                piece = data[start:stop]
                large = self._large[place] = _in_use.setdefault(piece, _Large(piece))
                self.copied_bytes -= len(piece) if large.is_immutable else 0
        self._rest = [data[start:stop] for start, stop in list(pairwise([*cuts, len(data)]))[::2]]
