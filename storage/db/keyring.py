"""Which keys a store's data is encrypted with, and the cipher itself.

An encrypted value is a marker, its key's id, a salt, a nonce, and then AES-256-GCM's output. Random nonces
are safe for only 2**32 values a key, which a busy store writes within days. So each writer derives keys of
its own from random salts, and moves to a new one long before that.
"""

import hmac
import os
from functools import lru_cache
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from forerun.errors import StoreError
from forerun.storage.db.checksums import ENCRYPTED
from forerun.storage.db.keys import VARIABLE, Keys

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_ID_BYTES, _SALT_BYTES, _NONCE_BYTES = 6, 8, 12
_LABEL_END = len(ENCRYPTED) + _ID_BYTES
_HEADER_END = _LABEL_END + _SALT_BYTES
_NONCE_END = _HEADER_END + _NONCE_BYTES
_VALUES_A_SALT = 1 << 24
_CIPHERS_KEPT = 256


class KeyRecord(msgspec.Struct, frozen=True):
    """What an encrypted store says about its keys. None of it helps without one."""

    salt: bytes
    current: bytes  # the id of the key that writers use
    naming_key: bytes  # for the names of large values. It is encrypted with the current key
    older: list[bytes] = []  # the ids of keys that some data may still have
    partly_plain: bool = False

    @classmethod
    def parse(cls, text: str) -> "KeyRecord | None":
        """None for a plain store."""
        try:
            return msgspec.json.decode(text, type=cls) if text else None
        except (msgspec.DecodeError, TypeError):
            raise StoreError("the store is corrupt: the record of its keys is damaged") from None

    @property
    def text(self) -> str:
        return msgspec.json.encode(self).decode()


class Keyring:
    """A program's keys, as they apply to one store."""

    def __init__(self, keys: Keys, salt: bytes) -> None:
        from cryptography.exceptions import InvalidTag

        masters = [hmac.digest(salt, secret, "sha256") for secret in keys.secrets]
        self._masters = {hmac.digest(each, b"id", "sha256")[:_ID_BYTES]: each for each in masters}
        self.ids = list(self._masters)  # the newest first
        self._invalid = InvalidTag
        self._cipher = lru_cache(_CIPHERS_KEPT)(self._derive)
        self._header, self._values_left = b"", 0

    def write_with(self, id: bytes) -> None:
        self._header, self._values_left = ENCRYPTED + id + os.urandom(_SALT_BYTES), _VALUES_A_SALT

    def encrypt(self, data: bytes | memoryview) -> bytes:
        if not self._values_left:
            self.write_with(key_id(self._header))
        self._values_left -= 1
        header, nonce = self._header, os.urandom(_NONCE_BYTES)
        return header + nonce + self._cipher(header).encrypt(nonce, data, None)

    def decrypt(self, stored: bytes) -> bytes | None:
        """None unless one of these keys encrypted it, and it is whole."""
        try:
            cipher = self._cipher(stored[:_HEADER_END])
            return cipher.decrypt(stored[_HEADER_END:_NONCE_END], memoryview(stored)[_NONCE_END:], None)
        except (self._invalid, KeyError, ValueError):
            return None

    def _derive(self, header: bytes) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        return AESGCM(hmac.digest(self._masters[key_id(header)], header, "sha256"))


def key_id(stored: bytes) -> bytes:
    """Empty for what isn't encrypted."""
    return stored[len(ENCRYPTED) : _LABEL_END] if stored.startswith(ENCRYPTED) else b""


def first_record(keys: Keys) -> KeyRecord:
    """The record for a store that is being encrypted for the first time."""
    blank = KeyRecord(os.urandom(16), b"", b"")
    return with_newest_key(blank, Keyring(keys, blank.salt), os.urandom(32))


def with_newest_key(record: KeyRecord, keyring: Keyring, naming_key: bytes) -> KeyRecord:
    """The record that makes writers use the keyring's newest key."""
    newest = keyring.ids[0]
    keyring.write_with(newest)
    older = [each for each in (record.current, *record.older) if each and each != newest]
    return replace(record, current=newest, naming_key=keyring.encrypt(naming_key), older=older)


def unlock(record: KeyRecord, keys: Keys | None, label: str) -> tuple[Keyring, bytes]:
    """The keyring and the naming key. Raises unless `keys` can read all of the store."""
    store, how = f"the store at {label}", f"as {VARIABLE} or `init(key=...)`"
    if keys is None:
        raise StoreError(f"{store} is encrypted, and no key was given. Give its key {how}")
    keyring = Keyring(keys, record.salt)
    if not {record.current, *record.older} <= set(keyring.ids):
        if record.older:
            raise StoreError(
                f"{store} is being moved to a new key. Until `forerun encrypt` has finished, "
                f"give both the new key and the old {how}"
            )
        raise StoreError(f"the key is wrong: {store} is encrypted with another. Give that one {how}")
    if (naming_key := keyring.decrypt(record.naming_key)) is None:
        raise StoreError(f"{store} is corrupt: the record of its keys is damaged")
    keyring.write_with(record.current)
    return keyring, naming_key
