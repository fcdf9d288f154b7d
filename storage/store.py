"""The store: transactions, large values and the engine's lease, on whichever database the URL names."""

import io
import os
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from forerun.storage import commands, doorbell, queues, schema
from forerun.storage.database import Contended, Database
from forerun.storage.errors import InvalidInput, StoreError
from forerun.storage.requests import Outcome, Request
from forerun.storage.rows import Row
from forerun.storage.sqlite import MEMORY, Sqlite
from forerun.storage.transaction import Transaction, read_row, salvaged

T = TypeVar("T")
R = TypeVar("R", bound=Row)
DEFAULT_URL = "sqlite:///.forerun/forerun.db"
_SQLITE = "sqlite:///"
# The URL isn't repeated, since it may hold a password.
_URL_FORMS = "a store's URL is a string: sqlite:///relative.db, sqlite:////absolute.db or postgresql://…"
_PART_BYTES = 4 << 20


def resolve_url(url: str | None) -> str:
    """The URL with its default filled in and its path made absolute, so that it means the same anywhere."""
    url = url or os.environ.get("FORERUN_STORE") or DEFAULT_URL
    if not isinstance(url, str) or "\0" in url:
        raise InvalidInput(_URL_FORMS)
    if url.startswith(("postgresql://", "postgres://")):
        return url
    if url.startswith(_SQLITE) and url not in (_SQLITE, _SQLITE + MEMORY):
        return _SQLITE + os.path.abspath(os.path.expanduser(url.removeprefix(_SQLITE)))
    raise InvalidInput(_URL_FORMS)


def sqlite_path(url: str) -> str | None:
    return url.removeprefix(_SQLITE) if url.startswith(_SQLITE) else None


def open_store(url: str, create: bool = True) -> "Store":
    if path := sqlite_path(url):
        return Store(Sqlite(path, create))
    from forerun.storage.postgres import Postgres

    return Store(Postgres(url, create))


def _random_nonce() -> bytes:
    return secrets.token_bytes(16)


class Store:
    """Safe to share between threads, which take turns."""

    def __init__(
        self,
        db: Database,
        clock: Callable[[], float] = time.time,
        nonce: Callable[[], bytes] = _random_nonce,
    ) -> None:
        self.db = db
        self.clock = clock
        self.rings = db.label != MEMORY  # whether a commit that makes a run runnable tells the engine
        self._nonce = nonce
        self._lock = threading.RLock()
        try:
            schema.migrate(db)
            self.id: str = self.query("SELECT value FROM forerun_meta WHERE id = 'id'")[0][0]
        except BaseException:
            db.close()
            raise

    def transact(self, work: Callable[[Transaction], T]) -> T:
        """Commits all of `work` or none. After `StoreUnavailable`, which of the two is unknown.

        `work` is run a second time if it loses a race with another transaction.
        """
        with self._lock:
            try:
                return self._attempt(work)
            except Contended:  # the second try runs alone
                return self._attempt(work)

    def _attempt(self, work: Callable[[Transaction], T]) -> T:
        try:
            self.db.begin()
            tx = Transaction(self.db, self.clock(), self._nonce)
            result = work(tx)
            queues.admit(tx)
            tx.flush()
            self.db.commit()
        except BaseException:
            self.db.rollback()
            raise
        if self.rings and any(run.due_at is not None for run in tx.noticed.values()):
            doorbell.ring(self.id)
        return result

    def query(self, sql: str, params: Sequence[object] = ()) -> list[Any]:
        with self._lock:
            return self.db.query(sql, params)

    def rows(self, kind: type[R], condition: str, *params: object) -> list[R]:
        """Reads rows without locking them. ORDER BY and LIMIT may follow the condition."""
        found = self.query(f"SELECT id, state FROM {kind.TABLE} WHERE {condition}", params)
        return [row for id, state in found if (row := self.row(kind, id, state))]

    def row(self, kind: type[R], id: str, state: bytes) -> R | None:
        """Decodes a row's state, or salvages the row if that is damaged."""
        if row := read_row(kind, id, state):
            return row
        with self._lock:
            return salvaged(self.db, kind, id)

    def perform(self, requests: Sequence[Request]) -> list[Outcome]:
        """Writes without an engine. One that runs, now or later, finds the runs that this makes runnable."""

        def work(tx: Transaction) -> list[Outcome]:
            commands.preload(tx, requests)
            return [commands.perform(tx, request) for request in requests]

        return self.transact(work)

    def close(self) -> None:
        with self._lock:
            self.db.close()


def put_blob(store: Store, key: str, data: bytes) -> None:
    """Stores a part a commit, so that a large value never keeps the log waiting for long."""
    starts = range(0, len(data), _PART_BYTES)

    def add_next_part(tx: Transaction) -> bool:
        tx.db.update("blobs", ("touched_at",), [(tx.now, key)])  # first, as it waits out a prune
        tx.db.insert("blobs", ("id", "parts", "touched_at"), [(key, len(starts), tx.now)], ignore=True)
        part = len(tx.db.query("SELECT part FROM blob_parts WHERE blob_id = ?", (key,)))
        if part < len(starts):
            row = key, part, memoryview(data)[starts[part] : starts[part] + _PART_BYTES]
            tx.db.insert("blob_parts", ("blob_id", "part", "data"), [row], ignore=True)
        return part + 1 < len(starts)

    while store.transact(add_next_part):
        pass


def get_blob(store: Store, key: str) -> bytes:
    """Reads a part at a time, so that the value is in memory once and other threads get their turn."""
    lost = StoreError(f"the store has lost the large value or code snapshot {key}")
    if not (counted := store.query("SELECT parts FROM blobs WHERE id = ?", (key,))):
        raise lost
    whole = io.BytesIO()
    for part in range(counted[0][0]):
        rows = store.query("SELECT data FROM blob_parts WHERE blob_id = ? AND part = ?", (key, part))
        if not rows:
            raise lost
        whole.write(rows[0][0])
    return whole.getvalue()
