"""Encrypts a plain store, or moves an encrypted one to a new key. Either can be stopped and begun again.

The store's record of its keys changes first, and from then on every writer uses the new key or is refused.
Then each value that doesn't have that key is rewritten, and last the record forgets the older keys.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from forerun.errors import EngineError, StoreError
from forerun.storage.admin.erasure import within_bytes
from forerun.storage.admin.lease import live_lease
from forerun.storage.codec.blobs import is_digest
from forerun.storage.db import migrations
from forerun.storage.db.checksums import ENCRYPTED
from forerun.storage.db.encrypted import Encrypted
from forerun.storage.db.in_lists import marks_for
from forerun.storage.db.keyring import KeyRecord, first_record, key_id, unlock, with_newest_key
from forerun.storage.db.keys import Keys
from forerun.storage.db.transaction import Transaction
from forerun.storage.log.store import Store, open_database

_ROWS_A_COMMIT = 500
# Every other table that has a binary column has `state`, and an `id`.
_DATA_TABLES = {
    "log": ("run_id", "seq"),
    "chunks": ("run_id", "stream", "stop"),
    "revisions": ("run_id", "series", "number"),
    "blob_parts": ("blob_id", "part"),
}
_WITHOUT_SECRETS = {"forerun_meta", "attributes", "blobs", "blob_uses", "schedule_blobs"}


@dataclass
class Rekeyed:
    """How many stored values `encrypt` has dealt with."""

    rewritten: int = 0
    damaged: int = 0  # values that no key can read, which are left as they are


def encrypt(url: str, keys: Keys, report: Callable[[Rekeyed], None] = lambda done: None) -> Rekeyed:
    """Encrypts all of the store with the newest key, and calls `report` after each commit."""
    raw = open_database(url, create=False)
    with closing(Store(raw, keys=keys, rekeying=True)) as store:
        record = _announce(store, keys)
        done, db = Rekeyed(), Encrypted(raw, keys, record)
        if record.older or record.partly_plain:
            for table in sorted(raw.table_names() - _WITHOUT_SECRETS):
                _Table(store, db, record, table).rewrite(done, report)
            if record.partly_plain:
                _rename_blobs(store, db)
            _change_record(store, record, replace(record, older=[], partly_plain=False))
        store.scrub()
        return done


def _announce(store: Store, keys: Keys) -> KeyRecord:
    """Makes the newest key the one that writers use."""
    if before := KeyRecord.parse(migrations.key_record(store.db)):
        keyring, naming_key = unlock(before, keys, store.db.label)
        if before.current == keyring.ids[0]:
            return before
        record = with_newest_key(before, keyring, naming_key)
    else:
        record = replace(first_record(keys), partly_plain=True)
    if (lease := live_lease(store)) and record.current not in lease.keys:
        advice = "Start it again with the new key and the old" if before else "Stop it with `forerun down`"
        raise EngineError(f"the store's engine is running without this key. {advice}, and then repeat this")
    _change_record(store, before, record)
    return record


def _change_record(store: Store, before: KeyRecord | None, after: KeyRecord) -> None:
    def work(tx: Transaction) -> None:
        if KeyRecord.parse(migrations.key_record(tx.db)) not in (before, after):
            raise StoreError("another program is changing the store's keys. Repeat this once it has ended")
        tx.db.update("forerun_meta", ("value",), [(after.text, "keys")])

    store.transact(work, alone=True)


class _Table:
    def __init__(self, store: Store, db: Encrypted, record: KeyRecord, name: str) -> None:
        self._store, self._db, self._record, self._name = store, db, record, name
        self._key = _DATA_TABLES.get(name, ("id",))
        self._column = "data" if name in _DATA_TABLES else "state"

    def rewrite(self, done: Rekeyed, report: Callable[[Rekeyed], None]) -> None:
        after: Sequence[Any] = ()
        while batch := self._next_batch(after):
            after = batch[-1][0]
            if stale := [key for key, is_stale in batch if is_stale]:
                damaged = self._store.transact_politely(partial(self._rewrite, keys=stale))
                done.rewritten, done.damaged = done.rewritten + len(stale) - damaged, done.damaged + damaged
                report(done)

    def _next_batch(self, after: Sequence[Any]) -> list[Sequence[Any]]:
        """The keys of the rows that follow, and whether each has yet to be rewritten."""
        key, label = ",".join(self._key), ENCRYPTED + self._record.current
        where = f"WHERE ({key}) > ({marks_for(after)})" if after else ""
        sql = (
            f"SELECT {key}, length({self._column}), substr({self._column}, 1, {len(label)}) <> ?"
            f" FROM {self._name} {where} ORDER BY {key} LIMIT ?"
        )
        limit = 2 if self._name == "blob_parts" else _ROWS_A_COMMIT  # SQLite reads a whole value for substr.
        rows = self._store.query(sql, (label, *after, limit))
        return within_bytes([(size, values, is_stale or not size) for *values, size, is_stale in rows])

    def _rewrite(self, tx: Transaction, keys: list[Sequence[Any]]) -> int:
        """Returns how many are damaged. A row that another writer changes meanwhile is left to that one."""
        raw, keyring, damaged = self._db.raw, self._db.keyring, 0
        matches = " AND ".join(f"{column} = ?" for column in self._key)
        for key in keys:
            for (stored,) in raw.query(f"SELECT {self._column} FROM {self._name} WHERE {matches}", key):
                data = stored if isinstance(stored, bytes) else None
                if data is not None and (key_id(data) in keyring.ids or not self._record.partly_plain):
                    data = keyring.decrypt(data)
                if data is None:
                    damaged += 1
                    continue
                sql = f"UPDATE {self._name} SET {self._column} = ? WHERE {matches} AND {self._column} = ?"
                raw.execute(sql, (keyring.encrypt(data), *key, stored))
        return damaged


def _rename_blobs(store: Store, db: Encrypted) -> None:
    def work(tx: Transaction, digest: str) -> None:
        for table in ("blob_parts", "blob_uses", "schedule_blobs", "blobs"):
            column = "id" if table == "blobs" else "blob_id"
            tx.db.execute(f"UPDATE {table} SET {column} = ? WHERE {column} = ?", (db.hide(digest), digest))

    names = store.query(
        "SELECT id FROM blobs UNION SELECT blob_id FROM blob_uses UNION SELECT blob_id FROM schedule_blobs"
    )
    for digest in filter(is_digest, (name for (name,) in names)):
        store.transact(partial(work, digest=digest))
