"""Describes bytes as stretches of earlier ones and what is new between them, and puts them together again.

The search is greedy, and all its work on single bytes is `bytes.find` and `startswith`.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby

Copy = tuple[int, int, int]  # a source's number, a start in it, and a length
Delta = list[bytes | Copy]
Rope = list[memoryview]  # content in pieces, which a delta can share without copying them
Sketch = list[tuple[int, bytes]]  # a few samples of some content, each with its place

_ANCHOR_BYTES = 32
_SAMPLE_BYTES = 64
_NEARBY_BYTES = 32 << 10
_SCANS = 16  # A search reads at most this many times as much as it describes, and then looks only nearby.
_MOST_COPIES = 256
_ROPE_PIECES = 32


def sketch(data: bytes) -> Sketch:
    """What `resembles` needs of some content."""
    room = len(data) - _SAMPLE_BYTES
    return [(at, data[at : at + _SAMPLE_BYTES]) for at in range(room // 8, room, room // 4 + 1)]


def resembles(data: bytes, size: int, samples: Sketch) -> bool:
    """Whether `data` seems to have about half or more of the content of that size that was sketched."""
    reach, found = abs(len(data) - size) + max(size // 8, _NEARBY_BYTES), 0
    for at, sample in samples:
        if data.find(sample, max(at - reach, 0), at + reach) >= 0 and (found := found + 1) == 2:
            return True
    return False


def describe(data: bytes, sources: Mapping[int, bytes]) -> Delta:
    """A delta that gives `data`. Of sources that have the same stretch, it prefers the first."""
    view, search = memoryview(data), _Search(sources, _SCANS * len(data))
    found: list[tuple[int, Copy]] = []  # each copy with its place in `data`
    at = covered = tries = 0
    while at + _ANCHOR_BYTES <= len(data) and tries < _MOST_COPIES:
        tries += 1
        if (place := search.find(data[at : at + _ANCHOR_BYTES], len(data) - covered)) is None:
            at += max(_ANCHOR_BYTES // 2, (at - covered) // 2)
            continue
        number, start = place
        before = _common(sources[number], start, view, at, backwards=True)
        after = _common(sources[number], start, view, at, backwards=False)
        # A repeated header can lead to the wrong place. The right one then reaches back over that copy.
        while found and found[-1][0] >= at - before:
            found.pop()
        if found:
            before = min(before, at - found[-1][0] - found[-1][1][2])
        found.append((at - before, (number, start - before, before + after)))
        at = covered = at + after
        search.ends[number] = start + after
    delta: Delta = []
    at = 0
    for begins, copy in found:
        delta += [data[at:begins], copy] if begins > at else [copy]
        at = begins + copy[2]
    return [*delta, data[at:]] if at < len(data) else delta


class _Search:
    def __init__(self, sources: Mapping[int, bytes], budget: int) -> None:
        self._sources, self._budget = sources, budget
        self.ends = dict.fromkeys(sources, 0)  # where the last copy from each ended

    def find(self, anchor: bytes, at_stake: int) -> tuple[int, int] | None:
        """A source and a place in it. `at_stake` is how much a find could save at most."""
        for number, source in self._sources.items():
            end = self.ends[number]
            start = source.find(anchor, end, end + _NEARBY_BYTES)
            if start < 0 and len(source) > end + _NEARBY_BYTES:
                start = source.find(anchor, -_NEARBY_BYTES)
            if start >= 0:
                return number, start
        for number, source in self._sources.items():
            if len(source) <= min(self._budget, at_stake * _SCANS):
                self._budget -= len(source)
                if (start := source.find(anchor)) >= 0:
                    return number, start
        return None


def _common(source: bytes, start: int, view: memoryview, at: int, backwards: bool) -> int:
    """How many bytes the two have in common from these places on, or before them."""
    most = min(start, at) if backwards else min(len(source) - start, len(view) - at)
    same, step, growing = 0, _ANCHOR_BYTES, True
    while step := min(step, most - same):
        offset = -same - step if backwards else same
        if source.startswith(view[at + offset : at + offset + step], start + offset):
            same += step
        else:
            growing, most = False, same + step - 1
        step = step * 8 if growing else (most - same + 1) // 2
    return same


def sources_of(delta: Delta) -> set[int]:
    return {part[0] for part in delta if isinstance(part, tuple)}


def apply(delta: Sequence[bytes | Copy], sources: Mapping[int, Rope]) -> Rope:
    """The content that the delta describes."""
    rope: Rope = []
    for part in delta:
        if isinstance(part, bytes):
            rope.append(memoryview(part))
            continue
        number, skip, length = part
        for piece in sources[number]:
            if skip >= len(piece):
                skip -= len(piece)
                continue
            rope.append(piece[skip : skip + length])
            skip, length = 0, length - len(rope[-1])
            if not length:
                break
    return rope if len(rope) <= _ROPE_PIECES else _tidied(rope)


def _tidied(rope: Rope) -> Rope:
    """Joins the runs of short pieces. The long ones stay, so a long chain seldom copies them."""
    short = sum(map(len, rope)) * 4 // _ROPE_PIECES
    tidy: Rope = []
    for is_short, pieces in groupby(rope, key=lambda piece: len(piece) <= short):
        run = list(pieces)
        tidy += [memoryview(b"".join(run))] if is_short else run
    return tidy
