"""Checksums on log entries, chunks and rows, so that a changed byte is never read as a value.

Sealed data is a marker, a CRC-32 and then the msgpack. Format 1 stored bare msgpack, which never begins
with the marker and is read unchecked.
"""

import zlib
from collections.abc import Callable
from typing import TypeVar

import msgspec

from forerun.errors import StoreError

T = TypeVar("T")
_MARK = b"\xc1"
_HEADER_BYTES = 5
ENCRYPTED = _MARK + b"AEAD"  # begins every value of an encrypted store


def check_not_encrypted(stored: object) -> None:
    """A program that opened a plain store must not take its later encryption for damage."""
    if isinstance(stored, bytes) and stored.startswith(ENCRYPTED):
        raise StoreError("the store was encrypted after this program opened it. Start it again with the key")


def seal(data: bytes) -> bytes:
    """Puts a checksum before the data."""
    return _MARK + zlib.crc32(data).to_bytes(4) + data


def unseal(stored: object) -> bytes:
    """The data that was sealed, or empty bytes if it is damaged."""
    if not isinstance(stored, bytes):  # SQLite lets any column hold any type.
        return b""
    if stored[:1] != _MARK:
        return stored
    data = stored[_HEADER_BYTES:]
    if zlib.crc32(data).to_bytes(4) == stored[1:_HEADER_BYTES]:
        return data
    check_not_encrypted(stored)
    return b""


def read_sealed(decode: Callable[[bytes], T], stored: object) -> T | None:
    """Decodes sealed data. Returns None if it is damaged."""
    try:
        return decode(unseal(stored))
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
