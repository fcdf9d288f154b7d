"""A database that encrypts every binary column on its way in, and decrypts it on its way out.

The code above it is the same for a plain store. What it can't decrypt it returns as None, which readers take
for damage, but only once it is sure that this program has every key that the store uses.
"""

import hmac
from collections.abc import Sequence
from typing import Any

from forerun.storage.db import migrations
from forerun.storage.db.database import Database
from forerun.storage.db.keyring import KeyRecord, unlock
from forerun.storage.db.keys import Keys

SECRET_COLUMNS = ("state", "data")  # A table has at most one of them, and no other binary column.


class Encrypted:
    """Wraps a `Database`, and has the same interface."""

    find_bytes = None

    def __init__(self, raw: Database, keys: Keys | None, record: KeyRecord) -> None:
        self.raw, self.label, self.types = raw, raw.label, raw.types
        self._keys = keys
        self.keyring, self.naming_key = unlock(record, keys, raw.label)
        self.begin, self.commit, self.rollback = raw.begin, raw.commit, raw.rollback

    def __getattr__(self, name: str) -> Any:
        """The rest of `Database` carries no binary column."""
        return getattr(self.raw, name)

    def hide(self, digest: str) -> str:
        """A name for it that nobody can work out from a guess at the content."""
        return "k" + hmac.digest(self.naming_key, digest.encode(), "sha256").hex()

    def conceal(self, data: bytes) -> bytes:
        return self.keyring.encrypt(data)

    def query(self, sql: str, params: Sequence[object] = ()) -> list[Any]:
        return self._decrypted(self.raw.query(sql, params))

    def lock(self, table: str, ids: Sequence[str]) -> list[Any]:
        return [(id, self.reveal(state)) for id, state in self.raw.lock(table, ids)]

    def lock_where(self, table: str, condition: str, params: Sequence[object]) -> list[Any]:
        return [(id, self.reveal(state)) for id, state in self.raw.lock_where(table, condition, params)]

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[Any]:
        entries = self.raw.read_ranges(ranges)
        return [(id, seq, epoch, self.reveal(data)) for id, seq, epoch, data in entries]

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Any], ignore: bool = False) -> None:
        self.raw.insert(table, columns, self._encrypted(columns, rows), ignore)

    def update(self, table: str, columns: Sequence[str], rows: Sequence[Any]) -> None:
        self.raw.update(table, columns, self._encrypted(columns, rows))

    def _encrypted(self, columns: Sequence[str], rows: Sequence[Any]) -> Sequence[Any]:
        for name in SECRET_COLUMNS:
            if name in columns:
                at, encrypt = columns.index(name), self.keyring.encrypt
                rows = [list(row) for row in rows]
                for row in rows:
                    row[at] = encrypt(row[at])
        return rows

    def _decrypted(self, rows: list[Any]) -> list[Any]:
        return [tuple([self.reveal(each) if type(each) is bytes else each for each in row]) for row in rows]

    def reveal(self, stored: object) -> bytes | None:
        data = self.keyring.decrypt(stored) if type(stored) is bytes else None
        if data is None and (record := KeyRecord.parse(migrations.key_record(self.raw))):
            unlock(record, self._keys, self.label)  # The store may have moved to a key that we lack.
        return data
