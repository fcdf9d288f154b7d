"""Large values live beside the log, by content. The log holds a reference in their place."""

import hashlib
import re
from collections.abc import Callable

INLINE_BYTES = 256 << 10
_MARK = b"\xc1"  # the one byte that starts no msgpack value
is_digest = re.compile("[0-9a-f]{64}").fullmatch  # as a value's key is, and code's is not


def blob_key(data: bytes) -> str | None:
    """The key that `data` refers to, or None if it is a value itself."""
    return data[1:].decode() if data[:1] == _MARK else None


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


def expand(data: bytes, fetch: Callable[[str], bytes]) -> bytes:
    """The reverse of `shrink`."""
    return fetch(key) if (key := blob_key(data)) else data
