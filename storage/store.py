"""The store: transactions, large values and the engine's lease, on whichever database the URL names."""

import hashlib
import io
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from forerun.storage import commands, doorbell, queues, schema
from forerun.storage.blobs import blob_key, code_key
from forerun.storage.database import Contended, Database
from forerun.storage.errors import InvalidInput, StoreError, StoreUnavailable
from forerun.storage.requests import Outcome, Request, Send, Start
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
_READ_PART = "SELECT data FROM blob_parts WHERE blob_id = ? AND part = ?"
_CODE_VERSIONS_KEPT = 32
_SHA256 = re.compile("[0-9a-f]{64}")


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
        # The code that this program stored last, and the database's incarnation at the time.
        self.stored_code: dict[str, tuple[bytes, object]] = {}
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
            return [perform_request(tx, request) for request in requests]

        outcomes = self.transact(work)
        if any(incarnation != self.db.incarnation for _, incarnation in self.stored_code.values()):
            restore_code(self)
        return outcomes

    def close(self) -> None:
        with self._lock:
            self.db.close()


def perform_request(tx: Transaction, request: Request) -> Outcome:
    """Carries out a program's request, unless a failover has lost the large value that it stored for it."""
    data = request.args if type(request) is Start else request.value if type(request) is Send else b""
    if (key := blob_key(data)) and not has_blobs(tx.db, [key]):
        return commands.refusal(
            StoreUnavailable("the store lost this call's large value in a failover. Call again")
        )
    return commands.perform(tx, request)


def has_blobs(db: Database, keys: Sequence[str]) -> bool:
    sql = "SELECT 1 FROM blobs WHERE id = ? AND parts <= (SELECT count(*) FROM blob_parts WHERE blob_id = ?)"
    return all(db.query(sql, (key, key)) for key in set(keys))


def put_blob(store: Store, key: str, data: bytes) -> None:
    """Stores a part a commit, so that a large value never keeps the log waiting for long.

    A part that is stored already is compared, and replaced if it is damaged.
    """
    starts = range(0, len(data) or 1, _PART_BYTES)
    changed = False

    def put_part(tx: Transaction, part: int) -> None:
        nonlocal changed
        piece = memoryview(data)[starts[part] : starts[part] + _PART_BYTES]
        counted = [(len(starts), tx.now, key)]
        tx.db.update("blobs", ("parts", "touched_at"), counted)  # first, as it waits out a prune
        tx.db.insert("blobs", ("parts", "touched_at", "id"), counted, ignore=True)
        stored = tx.db.query(_READ_PART, (key, part))
        if not stored or stored[0][0] != piece.tobytes():
            changed = True
            tx.db.delete("blob_parts", ("blob_id", "part"), [(key, part)])
            tx.db.insert("blob_parts", ("blob_id", "part", "data"), [(key, part, piece)], ignore=True)
        if changed and part + 1 == len(starts):
            _retry_stalled(tx, key)

    for part in range(len(starts)):
        store.transact(partial(put_part, part=part))
    if key.startswith(code_key("")):
        kept = [each for each in store.stored_code.items() if each[0] != key][1 - _CODE_VERSIONS_KEPT :]
        store.stored_code = dict([*kept, (key, (data, store.db.incarnation))])


def restore_code(store: Store) -> None:
    """A program stores its code once for many starts. This puts back what was lost or damaged since."""
    for key, (data, _) in store.stored_code.items():
        put_blob(store, key, data)


def _retry_stalled(tx: Transaction, key: str) -> None:
    """Runs that stalled for want of this blob can go on now."""
    if key.startswith(code_key("")):
        needs_it, name = "version = ?", key.removeprefix(code_key(""))
    else:
        needs_it, name = "id IN (SELECT run_id FROM blob_uses WHERE blob_id = ?)", key
    for run in tx.runs.where(f"ended_at IS NULL AND status = 'stalled' AND {needs_it}", name):
        tx.rouse(run)


def get_blob(store: Store, key: str) -> bytes:
    """Reads a part at a time, so that the value is in memory once and other threads get their turn.

    A value is checked against its key. Code is checked when it is unpacked, by its compression's checksum.
    """
    lost = StoreError(f"the store has lost the large value or code snapshot {key}")
    damaged = StoreError(f"the store is corrupt: the large value or code snapshot {key} is damaged")
    if not (counted := store.query("SELECT parts FROM blobs WHERE id = ?", (key,))):
        raise lost
    whole = io.BytesIO()
    for part in range(counted[0][0]):
        if not (rows := store.query(_READ_PART, (key, part))):
            raise lost
        if not isinstance(rows[0][0], bytes):
            raise damaged
        whole.write(rows[0][0])
    data = whole.getvalue()
    if _SHA256.fullmatch(key) and hashlib.sha256(data).hexdigest() != key:
        raise damaged
    return data
