"""Chooses how a hold stores the values that stay in its run: as they are, as blobs or as revisions."""

from collections import Counter, deque
from contextlib import suppress
from typing import Protocol, TypeVar

from msgspec.structs import replace

from forerun.errors import StoreError
from forerun.storage.codec import blobs, deltas, outlines, revisions
from forerun.storage.codec.revisions import Recipe, Revision
from forerun.storage.model import events as ev
from forerun.storage.model.messages import Claim, Revised
from forerun.storage.model.rows import Source
from forerun.workflows.vm.core import Core

E = TypeVar("E", bound=ev.Event)
_UNSEEN_BYTES = 4 << 10  # From this size on, a step's first result after `continue_as_new` begins a series.
_SMALL_RESULT_BYTES = 1 << 10  # Up to this size, a revision's time and row cost more than it saves.
_LONG_RESULT_BYTES = 16 << 10
_INLINE_BYTES = 96  # A delta up to this size takes less room in a reference than in a row of its own.
_SOURCES = 8
_SKETCHES = 4  # of each step's results, since one step may serve several conversations in turn
# A series ends once reading it would cost this many times as much as reading the value itself.
_READ_FACTOR, _ROW_BYTES, _SHORTEST_SERIES = 4, 64, 16 << 10
_ARGUMENTS, _STATE, _RESULT = "<arguments>", "<state>", "<result>"  # No step has such a name.


class Blobs(Protocol):
    """What a holder needs of the store, apart from its mail."""

    def keep(self, key: str, data: bytes) -> None: ...

    def fetch(self, key: str) -> bytes: ...

    def fetch_revision(self, run_id: str, revision: Revision) -> bytes: ...


class RunBlobs:
    """One run's `BlobStore`."""

    def __init__(self, store: Blobs, run_id: str) -> None:
        self._store, self._run_id = store, run_id

    def keep(self, key: str, data: bytes) -> None:
        self._store.keep(key, data)

    def fetch(self, key: str | Revision) -> bytes:
        if isinstance(key, str):
            return self._store.fetch(key)
        return self._store.fetch_revision(self._run_id, key)


class Reviser:
    """Gives events their stored form as they leave for the log. Until then they hold their values whole."""

    def __init__(self, claim: Claim, vm: Core) -> None:
        self._vm = vm
        self._epoch, self._is_continued = claim.epoch, claim.base > 0
        self._count, self._sources = claim.revisions, claim.sources  # The newest source is first.
        self._sent_sources = self._sources
        self._logged_series: set[int] = set()
        self._rows: list[tuple[int, int, bytes]] = []

    def stored(self, event: E) -> E:
        if isinstance(event, ev.StepCompleted):
            if len(event.value) <= _SMALL_RESULT_BYTES and type(event.value) is bytes:
                return event
            return replace(event, value=self._logged(event.value, self._repeated(event.name, event.value)))
        if isinstance(event, ev.Continued):
            return replace(event, args=self._arguments(event.args))
        if self._sources and isinstance(event, ev.Completed) and not blobs.is_reference(event.value):
            return replace(event, value=self._logged(event.value, self._revise(_RESULT, event.value, False)))
        return event

    def for_row(self, effect: ev.Effect) -> ev.Effect:
        """Keeps a long history out of its ended run's row, where each later write would store it again.

        A blob takes a commit of its own, which a run that has no growing value is spared.
        """
        if not (self._sources and isinstance(effect, ev.Completed)) or blobs.is_reference(effect.value):
            return effect
        is_long = len(effect.value) > _LONG_RESULT_BYTES
        return replace(effect, value=blobs.as_blob(effect.value, self._vm.keep)) if is_long else effect

    def state(self, data: bytes) -> bytes:
        """The stored form of a state. Until the next one, what it rests on stays a source and so is kept.

        A shared blob would stay as long as the run does, so a state adds none. A large one is a revision.
        """
        data = outlines.whole(data, apart=self._vm.stored_keys)
        is_large = len(data) > blobs.INLINE_BYTES
        revision = self._revise(_STATE, data, True) if is_large else self._repeated(_STATE, data)
        used = revisions.rests_on(revision) if revision else ()
        current = {
            each.revision: replace(each, name=_STATE)
            for each in self._sources
            if each.revision.number in used
        }
        self._sources = [*(each for each in self._sources if each.name != _STATE), *current.values()]
        return self._vm.shrink(data, revision)

    def take(self) -> Revised | None:
        """The revisions that the events since the last call refer to."""
        if not (self._rows or self._logged_series) and self._sources == self._sent_sources:
            return None
        rows, self._rows, self._sent_sources = self._rows, [], self._sources
        logged, self._logged_series = sorted(self._logged_series), set()
        return Revised(rows, self._sources, logged)

    def note(self, name: str, data: bytes) -> None:
        """Remembers a step's result, so that a later one that resembles it is noticed."""
        if _is_revisable(data):
            sketches = self._vm.sketches.setdefault(name, deque(maxlen=_SKETCHES))
            sketches.appendleft((len(data), deltas.sketch(data)))

    def _repeated(self, name: str, data: bytes) -> Revision | None:
        """Most results resemble nothing, and stay in the log where a replay needs no other read."""
        revision = None
        if _is_revisable(data):
            if sketches := self._vm.sketches.get(name):
                may_begin = any(deltas.resembles(data, *each) for each in sketches)
            else:
                may_begin = self._is_continued and len(data) >= _UNSEEN_BYTES
            if may_begin or any(not sketches or each.name == name for each in self._sources):
                revision = self._revise(name, data, may_begin)
            self.note(name, data)
        return revision

    def _arguments(self, data: bytes) -> bytes:
        """The sources that this log hasn't used end with it, so that they can be pruned."""
        revision = self._revise(_ARGUMENTS, data, True) if _is_revisable(data) else None
        used = revisions.rests_on(revision) if revision else ()
        self._sources = [
            each
            for each in self._sources
            if each.name == _STATE or each.name in self._vm.sketches or each.revision.number in used
        ]
        return self._logged(data, revision)

    def _logged(self, data: bytes, revision: Revision | None) -> bytes:
        if revision:
            self._logged_series.add(revision.series)
        return self._vm.shrink(data, revision)

    def _revise(self, name: str, data: bytes, may_begin: bool) -> Revision | None:
        digest = revisions.digest_of(data)
        if same := next((each for each in self._sources if each.revision.digest == digest), None):
            return same.revision
        contents = self._contents(name, len(data)) if _is_revisable(data) else {}
        for each, content in contents.items():
            if deltas.resembles(data, len(content), deltas.sketch(content)):
                series = each.revision.series
                kin = {k.revision.number: v for k, v in contents.items() if k.revision.series == series}
                delta = deltas.describe(data, {each.revision.number: content} | kin)
                new_bytes = sum(len(part) for part in delta if isinstance(part, bytes))
                if new_bytes < _INLINE_BYTES and len(packed := ev.pack(delta)) <= _INLINE_BYTES:
                    revisions.cache.put(digest, bytes(data))
                    return Revision(series, max(deltas.sources_of(delta)), len(data), digest, packed)
                if new_bytes <= min(len(data) * 3 // 4, blobs.INLINE_BYTES):
                    return self._add(name, data, series, Recipe(digest, delta))
                break
        if not may_begin:
            return None
        data = bytes(data)  # An outline's parts are stored with the reference to it.
        key = self._blob_for(name, data)
        return self._add(name, data, self._count, Recipe(digest, [], key) if key else Recipe(digest, [data]))

    def _blob_for(self, name: str, data: bytes) -> str | None:
        """Stores the first value of a series if it is large, and returns its key."""
        vm = self._vm
        if name != _STATE or len(data) <= blobs.INLINE_BYTES or outlines.Blob.of(data).key in vm.stored_keys:
            return blobs.blob_key(vm.shrink(data))
        # With the epoch, a hold that was fenced can't have stored something else under this key.
        key = revisions.OWN_BLOB + vm.derive("series", f"{self._epoch}/{self._count}")
        vm.keep(key, data)
        return key

    def _contents(self, name: str, size: int) -> dict[Source, bytes]:
        """The sources that are worth trying, with those of the same name first."""
        contents = {}
        for each in sorted(self._sources, key=lambda each: each.name != name):
            revision = each.revision
            if revision.size <= revisions.LARGEST_BYTES and self._has_room(each, size):
                # A source that can't be read only makes this value take more room.
                with suppress(StoreError):
                    cached = revisions.cache.get(revision.digest)
                    contents[each] = cached or self._vm.blob_store.fetch(revision)
        return contents

    def _has_room(self, source: Source, size: int) -> bool:
        """Whether a value of that size may join the source's series."""
        return self._cost_of(source.revision.series) < max(size * _READ_FACTOR, _SHORTEST_SERIES)

    def _cost_of(self, series: int) -> int:
        return max((each.cost for each in self._sources if each.revision.series == series), default=0)

    def _add(self, name: str, data: bytes, series: int, recipe: Recipe) -> Revision:
        revision, row = Revision(series, self._count, len(data), recipe.digest), ev.pack(recipe)
        self._count += 1
        self._rows.append((series, revision.number, row))
        revisions.cache.put(revision.digest, bytes(data))
        copied = Counter[int]()
        for number, _, length in (part for part in recipe.delta if isinstance(part, tuple)):
            copied[number] += length
        kept = [
            each
            for each in self._sources
            if each.name != name
            or (
                copied[each.revision.number] * 2 < each.revision.size
                and self._has_room(each, each.revision.size)
            )
        ]
        if len(kept) >= _SOURCES:  # The one that goes is small, or has long been left as it is.
            others = [each for each in kept if each.name != _STATE] or kept
            kept.remove(
                min(others, key=lambda each: each.revision.size / (self._count - each.revision.number))
            )
        cost = self._cost_of(series) + _ROW_BYTES + (len(data) if recipe.blob else len(row))
        self._sources = [Source(name, revision, cost), *kept]
        return revision


def _is_revisable(data: bytes) -> bool:
    return blobs.SMALL_BYTES < len(data) <= revisions.LARGEST_BYTES
