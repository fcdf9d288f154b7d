"""The store: transactions, requests and large values, on whichever database the URL names."""

import hashlib
import io
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any, TypeVar, cast

from forerun.errors import InvalidInput, StoreError, StoreUnavailable
from forerun.storage.codec import revisions
from forerun.storage.codec.blobs import blob_keys, code_key, is_digest, is_reference
from forerun.storage.codec.revisions import Revision
from forerun.storage.db import doorbell, migrations
from forerun.storage.db.checksums import check_not_encrypted
from forerun.storage.db.database import Contended, Database, KeysChanged
from forerun.storage.db.encrypted import Encrypted
from forerun.storage.db.in_lists import in_lists
from forerun.storage.db.keyring import KeyRecord, unlock
from forerun.storage.db.keys import VARIABLE, Keys
from forerun.storage.db.sqlite import MEMORY, Sqlite
from forerun.storage.db.transaction import Transaction, blob_name, read_row, salvaged
from forerun.storage.log import commands, queues
from forerun.storage.model.requests import Outcome, Request, Send, Start, refusal
from forerun.storage.model.rows import Row

T = TypeVar("T")
R = TypeVar("R", bound=Row)
DEFAULT_URL = "sqlite:///.forerun/forerun.db"
_SQLITE = "sqlite:///"
# The URL isn't repeated, since it may hold a password.
_URL_FORMS = "a store's URL is a string: sqlite:///relative.db, sqlite:////absolute.db or postgresql://…"
_PART_BYTES = 4 << 20
_READ_PART = "SELECT data FROM blob_parts WHERE blob_id = ? AND part = ?"
_READ_RECIPES = (
    "SELECT number, data FROM revisions WHERE run_id = ? AND series = ? AND number < ?"
    " ORDER BY number DESC LIMIT ?"
)
_CODE_VERSIONS_KEPT = 32
_NOTICEABLE_SECONDS = 0.01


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
    """The file that a SQLite URL names, or None for any other URL."""
    return url.removeprefix(_SQLITE) if url.startswith(_SQLITE) else None


def open_store(url: str, create: bool = True, keys: Keys | None = None) -> "Store":
    """Opens the store at a resolved URL, and brings its format up to date."""
    return Store(open_database(url, create), keys=keys)


def open_database(url: str, create: bool) -> Database:
    """Connects to the database, without checking that it holds a store."""
    if path := sqlite_path(url):
        return Sqlite(path, create)
    from forerun.storage.db.postgres import Postgres

    return Postgres(url, create)


def _random_nonce() -> bytes:
    return secrets.token_bytes(16)


class Store:
    """An open store. Every write goes through `transact`. Threads may share it, and take turns."""

    def __init__(
        self,
        db: Database,
        clock: Callable[[], float] = time.time,
        nonce: Callable[[], bytes] = _random_nonce,
        keys: Keys | None = None,
        rekeying: bool = False,
    ) -> None:
        """With `rekeying`, `keys` may open a store that has plain values."""
        self.db = self._raw = db
        self._keys, self._rekeying = keys, rekeying
        self.clock = clock
        # Whether a commit that makes a run runnable rings the engine's doorbell.
        self.rings = db.label != MEMORY
        # The code that this program stored last, and the database's incarnation at the time.
        self.stored_code: dict[str, tuple[bytes, object]] = {}
        self._nonce = nonce
        self._lock = threading.RLock()
        try:
            migrations.migrate(db, keys)
            self._adopt_keys()
            self.id: str = self.query("SELECT value FROM forerun_meta WHERE id = 'id'")[0][0]
        except BaseException:
            db.close()
            raise

    @property
    def key_ids(self) -> list[bytes]:
        return self.db.keyring.ids if isinstance(self.db, Encrypted) else []

    def check_keys(self, keys: Keys | None) -> None:
        """Raises unless a program with these keys could open the store."""
        if record := self._usable_record(self._key_record, keys):
            unlock(record, keys, self.db.label)

    def check_keys_now(self) -> None:
        """Raises if the store has moved to a key that this program lacks."""
        with self._lock:
            self._adopt_keys()

    def _adopt_keys(self) -> None:
        text = migrations.key_record(self._raw)
        if record := self._usable_record(text, self._keys):
            self.db = cast(Database, Encrypted(self._raw, self._keys, record))
        self._key_record = text

    def _usable_record(self, text: str, keys: Keys | None) -> KeyRecord | None:
        record, store = KeyRecord.parse(text), f"the store at {self._raw.label}"
        if not self._rekeying and record and record.partly_plain:
            raise StoreError(f"{store} is only partly encrypted. Let `forerun encrypt` finish, or repeat it")
        if not self._rekeying and keys and not record:
            raise StoreError(
                f"a key was given, but {store} is not encrypted. To encrypt it, set {VARIABLE} "
                "and run `forerun encrypt`"
            )
        return record

    def transact(self, work: Callable[[Transaction], T], alone: bool = False) -> T:
        """Commits all of `work` or none. After `StoreUnavailable`, which of the two is unknown.

        `work` is run a second time if it loses a race with another transaction. With `alone`, no other is
        open meanwhile.
        """
        with self._lock:
            try:
                return self._attempt(work, alone)
            except KeysChanged:
                self._adopt_keys()
                return self._attempt(work, alone=True)
            except Contended:
                return self._attempt(work, alone=True)

    def transact_politely(self, work: Callable[[Transaction], T], alone: bool = False) -> T:
        """Commits and then pauses, in a long job. SQLite has no queue for its lock, so others need a gap."""
        began = time.monotonic()
        result = self.transact(work, alone)
        if (spent := time.monotonic() - began) > _NOTICEABLE_SECONDS:
            time.sleep(min(spent / 2, _NOTICEABLE_SECONDS))
        return result

    def scrub(self, start: int = 0, limit: int | None = None) -> int:
        """As `Database.scrub`. It doesn't use the connection, so other threads go on."""
        return self.db.scrub(start, limit)

    @contextmanager
    def in_bulk(self) -> Iterator["Store"]:
        """Gives a store for a large value's commits, which may last only once this one has committed too."""
        if not isinstance(self._raw, Sqlite):
            yield self
            return
        with self._raw.in_bulk() as raw:
            twin = copy(self)
            twin.db = twin._raw = raw
            twin.check_keys_now()
            yield twin

    def _attempt(self, work: Callable[[Transaction], T], alone: bool) -> T:
        try:
            if alone:
                self.db.go_alone()
            self.db.begin()
            self.db.expect_keys(self._key_record)
            tx = Transaction(self.db, self.clock(), self._nonce, partial(get_blob, self))
            result = work(tx)
            queues.admit(tx)
            tx.flush()
            self.db.commit()
        except BaseException:
            self.db.rollback()
            raise
        if self.rings and any(run.due_at is not None for run in tx.due_runs.values()):
            doorbell.ring(self.id)
        return result

    def query(self, sql: str, params: Sequence[object] = ()) -> list[Any]:
        with self._lock:
            return self.db.query(sql, params)

    def rows(self, kind: type[R], condition: str, *params: object) -> list[R]:
        """Reads rows without locking them. ORDER BY and LIMIT may follow the condition."""
        found = self.query(f"SELECT id, state FROM {kind.TABLE} WHERE {condition}", params)
        return [row for id, state in found if (row := self.row(kind, id, state))]

    def rows_by_id(self, kind: type[R], ids: Iterable[str]) -> Iterator[R]:
        """Those that exist, in any order."""
        for marks, some in in_lists(ids):
            yield from self.rows(kind, f"id IN ({marks})", *some)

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
    if is_reference(data) and not has_blobs(tx.db, blob_keys(data)):
        return refusal(StoreUnavailable("a failover or a deletion took this call's large value. Call again"))
    return commands.perform(tx, request)


def has_blobs(db: Database, keys: Sequence[str]) -> bool:
    """Whether every part of each of these large values is stored."""
    sql = "SELECT 1 FROM blobs WHERE id = ? AND parts <= (SELECT count(*) FROM blob_parts WHERE blob_id = ?)"
    return all(db.query(sql, (name, name)) for name in {blob_name(db, key) for key in keys})


def put_blob(store: Store, key: str, data: bytes) -> None:
    """Stores a part a commit, so that a large value never keeps the log waiting for long.

    A part that is stored already is compared, and replaced if it is damaged.
    """
    starts = range(0, len(data) or 1, _PART_BYTES)
    name, changed = blob_name(store.db, key), False

    def put_part(tx: Transaction, part: int) -> None:
        nonlocal changed
        piece = memoryview(data)[starts[part] : starts[part] + _PART_BYTES]
        counted = [(len(starts), tx.now, name)]
        tx.db.update("blobs", ("parts", "touched_at"), counted)  # first, as it waits out a prune
        tx.db.insert("blobs", ("parts", "touched_at", "id"), counted, ignore=True)
        stored = tx.db.query(_READ_PART, (name, part))
        if not stored or stored[0][0] != piece.tobytes():
            changed = True
            tx.db.delete("blob_parts", ("blob_id", "part"), [(name, part)])
            tx.db.insert("blob_parts", ("blob_id", "part", "data"), [(name, part, piece)], ignore=True)
        if changed and part + 1 == len(starts):
            _retry_stalled(tx, name)

    if last := len(starts) - 1:
        with store.in_bulk() as unsynced:
            for part in range(last):
                unsynced.transact(partial(put_part, part=part))
            store.transact(partial(put_part, part=last))
    else:
        store.transact(partial(put_part, part=0))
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
        tx.wake(run)


def get_blob(store: Store, key: str) -> bytes:
    """Reads a part at a time, so that the value is in memory once and other threads get their turn.

    A value is checked against its key. Code is checked when it is unpacked, by its compression's checksum.
    """
    lost = StoreError(f"the store has lost the large value or code snapshot {key}")
    damaged = StoreError(f"the store is corrupt: the large value or code snapshot {key} is damaged")
    name = blob_name(store.db, key)
    if not (counted := store.query("SELECT parts FROM blobs WHERE id = ?", (name,))):
        store.check_keys_now()
        raise lost
    whole, digest, hashing = io.BytesIO(), hashlib.sha256(), None
    for part in range(parts := counted[0][0]):
        if not (rows := store.query(_READ_PART, (name, part))):
            raise lost
        if not isinstance(rows[0][0], bytes):
            raise damaged
        if hashing:
            hashing.join()
        if part + 1 < parts:  # Hashing a part takes about as long as reading the next.
            (hashing := threading.Thread(target=digest.update, args=rows[0])).start()
        else:
            digest.update(rows[0][0])
        whole.write(rows[0][0])
    data = whole.getvalue()
    if not is_digest(key):
        check_not_encrypted(data)
    elif digest.hexdigest() != key:
        store.check_keys_now()
        raise damaged
    return data


def get_value(store: Store, run_id: str, key: str | Revision) -> bytes:
    """A blob, or one of the run's revisions."""
    if isinstance(key, str):
        return get_blob(store, key)

    def recipes() -> Iterator[tuple[int, bytes]]:
        """In growing pages, since the first few tend to lead to a revision that is in the cache."""
        below, limit = key.number + 1, 8
        while rows := store.query(_READ_RECIPES, (run_id, key.series, below, limit)):
            for below, data in rows:
                check_not_encrypted(data)
                yield below, data
            limit = min(limit * 8, 2048)

    return revisions.cache.get(key.digest) or revisions.rebuild(key, recipes(), partial(get_blob, store))
