"""Some values live beside the log, which holds a reference in their place: to a blob or to a revision."""

import hashlib
import re
from collections.abc import Callable

import msgspec

from forerun.storage.codec.revisions import DIGEST_BYTES, Revision, digest_of

INLINE_BYTES = 256 << 10  # A larger value is never in the log itself.
SMALL_BYTES = 256  # A value up to this size always is.
_MARK = b"\xc1"  # the one byte that starts no msgpack value
_REVISION = _MARK + b"\x94"  # The mark is followed by a packed `Revision`, or else by a blob's key.
_read_revision = msgspec.msgpack.Decoder(Revision).decode
Fetch = Callable[[str | Revision], bytes]
is_digest = re.compile("[0-9a-f]{64}").fullmatch  # as a value's key is, and code's is not


def blob_key(data: bytes) -> str | None:
    """The key of the blob that `data` refers to, if it does."""
    return data[1:].decode() if data[:1] == _MARK and data[:2] != _REVISION else None


def revision_in(data: bytes) -> Revision | None:
    """The revision that `data` refers to, if it does."""
    return _read_revision(data[1:]) if data[:2] == _REVISION else None


def reference_to(revision: Revision) -> bytes:
    return _MARK + msgspec.msgpack.encode(revision)


def fingerprint(data: bytes) -> bytes:
    """What a value and every reference to it have in common."""
    if revision := revision_in(data):
        return revision.digest
    return bytes.fromhex(key)[:DIGEST_BYTES] if (key := blob_key(data)) else digest_of(data)


def code_key(version: str) -> str:
    """The key under which a version's code snapshot is stored."""
    return f"code-{version}"


def shrink(data: bytes, keep: Callable[[str, bytes], object]) -> bytes:
    """Returns small data as it is. Hands large data to `keep` and returns a reference."""
    if len(data) <= INLINE_BYTES:
        return data
    key = hashlib.sha256(data).hexdigest()
    keep(key, data)
    return _MARK + key.encode()


def expand(data: bytes, fetch: Fetch) -> bytes:
    """The value that `data` is or refers to."""
    return fetch(blob_key(data) or _read_revision(data[1:])) if data[:1] == _MARK else data
