"""Carries a remote step's large values. Each blob is put in Ray's object store once, for all its tasks.

Those objects die with the run actor, as its tasks do. The next holder puts them again, from the log.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import ray

from forerun.storage.codec import blobs, outlines

_objects: WeakKeyDictionary[outlines.Blob, Any] = WeakKeyDictionary()


class Parcel(NamedTuple):
    """An outline on its way to another process."""

    reference: bytes
    blobs: dict[str, Any]  # by key: an `ObjectRef` on the way to a task, and the data on the way back

    def fetch(self, key: Any) -> bytes:
        data: bytes = content if isinstance(content := self.blobs[key], bytes) else ray.get(content)
        return data


def for_task(arguments: bytes) -> bytes | Parcel:
    if not (needed := outlines.blobs_of(arguments)):
        return arguments
    for blob in needed.values():
        if blob not in _objects:
            _objects[blob] = ray.put(blob.data())
    return _parcel(arguments, {key: _objects[blob] for key, blob in needed.items()})


def from_task(result: bytes, given: bytes) -> bytes | Parcel:
    """The run actor still has the blobs of the arguments that were `given`, so those don't travel back."""
    if not (needed := {part.blob for part in outlines.parts_of(result).values()}):
        return result
    needed -= {part.blob for part in outlines.parts_of(given).values()}
    return _parcel(result, {blob.key: blob.data() for blob in needed})


def _parcel(outline: bytes, contents: dict[str, Any]) -> Parcel:
    return Parcel(blobs.naming_parts(outline, bytes(outline)), contents)


def opened(sent: bytes | Parcel) -> bytes:
    return sent if isinstance(sent, bytes) else blobs.expand(sent.reference, sent.fetch)
