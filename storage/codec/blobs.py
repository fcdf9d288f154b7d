"""Some values live beside the log, which holds a reference in their place.

A reference is a mark and then a blob's key, a packed `Revision`, or a packed `_Outlined`.
"""

import re
from collections.abc import Callable, Container

import msgspec

from forerun.storage.codec import outlines
from forerun.storage.codec.outlines import Blob, Kind, Part
from forerun.storage.codec.revisions import DIGEST_BYTES, Revision, digest_of

INLINE_BYTES = 256 << 10  # A larger value is never in the log itself.
SMALL_BYTES = 256  # A value up to this size always is.
_MARK = b"\xc1"  # the one byte that starts no msgpack value
# msgpack begins an array with its length, which tells the packed forms apart.
_OUTLINED, _REVISION = _MARK + b"\x93", (_MARK + b"\x94", _MARK + b"\x95")
is_digest = re.compile("[0-9a-f]{64}").fullmatch  # as the key of a shared value is

Fetch = Callable[[str | Revision], bytes]
Keep = Callable[[str, bytes], object]


class _Outlined(msgspec.Struct, array_like=True):
    outline: bytes  # or a reference to it
    offsets: list[int]  # of its stand-ins
    keys: list[str]  # of its blobs, each once


_read_outlined = msgspec.msgpack.Decoder(_Outlined).decode
_read_revision = msgspec.msgpack.Decoder(Revision).decode


def is_reference(data: bytes) -> bool:
    return data[:1] == _MARK


def blob_key(data: bytes) -> str | None:
    """The key of the blob that holds all of the value that `data` refers to, if there is one."""
    return data[1:].decode() if data[:1] == _MARK and data[1:2].isalnum() else None


def blob_keys(data: bytes) -> list[str]:
    """The keys of all the blobs that `data` refers to."""
    if is_outlined(data):
        outlined = _read_outlined(data[1:])
        return [*outlined.keys, *blob_keys(outlined.outline)]
    return [key] if (key := blob_key(data)) else []


def is_outlined(data: bytes) -> bool:
    """Whether `data` refers to an outline."""
    return data[:2] == _OUTLINED


def revision_in(data: bytes) -> Revision | None:
    """The revision that `data` refers to, if it does. It holds the value, or the value's outline."""
    data = _without_parts(data)
    return _read_revision(data[1:]) if data[:2] in _REVISION else None


def fingerprint(data: bytes) -> bytes:
    """What a value and every reference to it have in common."""
    if revision := revision_in(data := _without_parts(data)):
        return revision.digest
    return bytes.fromhex(key)[:DIGEST_BYTES] if (key := blob_key(data)) else digest_of(data)


def _without_parts(data: bytes) -> bytes:
    return _read_outlined(data[1:]).outline if is_outlined(data) else data


def code_key(version: str) -> str:
    """The key under which a version's code snapshot is stored."""
    return f"code-{version}"


def is_large(data: bytes) -> bool:
    """Whether `shrink` would store any of it."""
    return len(data) > INLINE_BYTES or type(data) is outlines.Outline


def shrink(data: bytes, keep: Keep, kept: Container[str] = (), revision: Revision | None = None) -> bytes:
    """Returns small data as it is. Of large data it returns a reference, and hands new blobs to `keep`.

    `revision` is one that holds these bytes already.
    """
    if not (revision or is_large(data)):
        return data
    blobs = outlines.blobs_of(data)
    if revision:
        rest = _MARK + msgspec.msgpack.encode(revision)
    elif len(data) > INLINE_BYTES:
        blob = Blob.of(data)
        blobs[blob.key], rest = blob, _MARK + blob.key.encode()
    else:
        rest = bytes(data)
    for key, blob in blobs.items():
        if key not in kept:
            keep(key, blob.data())
    return naming_parts(data, rest)


def as_blob(data: bytes, keep: Keep) -> bytes:
    """A reference to one blob with all of a value, however small. The value must not be an outline."""
    keep(key := Blob.of(data).key, data)
    return _MARK + key.encode()


def naming_parts(data: bytes, rest: bytes) -> bytes:
    """What `expand` takes, with `rest` for all of `data` but its parts."""
    if not (parts := outlines.parts_of(data)):
        return rest
    return _MARK + msgspec.msgpack.encode(_Outlined(rest, list(parts), list(outlines.blobs_of(data))))


def expand(data: bytes, fetch: Fetch) -> bytes:
    """The value that `data` is or refers to. A part that is in use in this process is not fetched."""
    if data[:1] != _MARK:
        return data
    if not is_outlined(data):
        return fetch(blob_key(data) or _read_revision(data[1:]))
    outlined = _read_outlined(data[1:])
    outline, parts = expand(outlined.outline, fetch), {}
    for offset in outlined.offsets:
        kind, key = outlines.named_at(outline, offset)
        is_text = kind is Kind.TEXT
        parts[offset] = Part(kind, Blob.in_use(key, is_text) or Blob.stored(key, is_text, fetch(key)))
    return outlines.with_parts(outline, parts)
