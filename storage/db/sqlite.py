"""SQLite as the store's database.

Before 3.51.3, SQLite can lose commits if one connection starts the WAL over while another is beginning a
checkpoint (https://sqlite.org/wal.html#walresetbug). Only a writer starts it over. So automatic checkpoints
are off, and ours run while we hold the write lock. The checkpoint at close is safe as it is, since SQLite
makes it only under an exclusive lock that proves that no other connection is open.

Most of a checkpoint's work need not keep writers out, so a thread does that beside an open read. A read that
uses the WAL keeps it from starting over. One that doesn't use it keeps the checkpoint from copying anything.
"""

import os
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import chain
from operator import length_hint
from pathlib import Path
from typing import Any

from forerun.checks import VALUE_BYTES
from forerun.errors import NotFound, StoreError, StoreUnavailable
from forerun.storage.db import wal
from forerun.storage.db.database import KeysChanged, Listener, Unencrypted, WrongGuess
from forerun.storage.db.in_lists import in_lists, marks_for

MEMORY = ":memory:"
BUSY_SECONDS = 5.0
WAL_BYTES = 8 << 20  # Half of it is about the 1,000 pages at which SQLite would checkpoint.
# Commits wait for the disk while a checkpoint syncs the file, so new data is copied in small portions.
PORTION_BYTES = 1 << 20
BULK_WAL_BYTES = VALUE_BYTES  # Beyond this, the writer of a large value checkpoints first.
_PASSES_BESIDE_WRITERS = 8
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.005
_PASSING = {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR}
_DAMAGED = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB}
_UNWRITABLE = {sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM}
SCRUB_SECONDS = 10.0  # how long it waits for others' reads and writes
_SCRUB = str(Path(__file__).with_name("scrub.py"))

# A fork waits for a copy to end, since SQLite in the child would take its locks to be held for ever.
_copying = threading.RLock()
os.register_at_fork(
    before=_copying.acquire, after_in_parent=_copying.release, after_in_child=_copying.release
)


class Sqlite(Unencrypted):
    """A `Database` on one connection to a SQLite file in WAL mode."""

    find_bytes = "instr"
    incarnation = None
    is_remote = False

    def __init__(self, path: str, create: bool = True) -> None:
        self.label = path
        self.types = {"serial": "INTEGER PRIMARY KEY", "key": "TEXT", "bytes": "BLOB", "real": "REAL"}
        if os.path.isdir(path):
            raise StoreError(f"the store's path {path} is a folder. Name a file in it")
        if path != MEMORY and not os.path.exists(path):
            if not create:
                raise NotFound(f"there is no store at {path}")
            _create_private(Path(path))
        try:
            self._db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
        except sqlite3.Error as error:
            raise self._explain(error) from None
        try:
            self.execute("PRAGMA synchronous=FULL")
            self.execute("PRAGMA fullfsync=ON")  # on macOS a plain fsync leaves the data in the drive's cache
            self.execute("PRAGMA secure_delete=ON")
            self.execute("PRAGMA wal_autocheckpoint=0")
            # The file is cut back to this size when it starts over, so a larger one is due a checkpoint.
            self.execute(f"PRAGMA journal_size_limit={WAL_BYTES}")
            self._file: str = self.query("PRAGMA database_list")[0][2]  # with symbolic links resolved
        except StoreError:
            self._db.close()
            raise
        self._wal = f"{self._file}-wal"
        self._reservations = wal.Reservations(self._wal, partial(_copy_wal, self._file))
        self._gauge: wal.Gauge | None = None
        self._copier: threading.Thread | None = None
        self._written_bytes = 0  # since that thread last began

    def prepare(self) -> None:
        self.execute("PRAGMA journal_mode=WAL")

    def begin(self) -> None:
        gauge = self._gauge or self._open_gauge()
        if gauge and (size := gauge.size()) > WAL_BYTES:
            if gauge.is_reserved():
                if size > 2 * BULK_WAL_BYTES:  # A program that is paused keeps its reservation.
                    self._reservations.copy()
            elif self._copier and self._copier.is_alive():
                self._copier.join()
            else:
                self._checkpoint()
        self.query("BEGIN IMMEDIATE")

    def tidy(self) -> None:
        """Has a thread checkpoint a WAL that is half full or has a portion, so that no commit has to."""
        gauge, is_copying = self._gauge, self._copier and self._copier.is_alive()
        if not gauge or is_copying:
            return
        if self._written_bytes < PORTION_BYTES and not gauge.has_passed(WAL_BYTES // 2):
            return
        # A long read can keep the WAL full, and every commit would then wait out the thread's vain passes.
        if gauge.size() <= WAL_BYTES and not gauge.is_reserved():
            copier = threading.Thread(target=_copy_wal, args=(self._file,), name="wal", daemon=True)
            with suppress(RuntimeError):  # With no thread to be had, it is left to a commit.
                copier.start()
                self._copier, self._written_bytes = copier, 0

    @contextmanager
    def in_bulk(self) -> Iterator["Sqlite"]:
        """Goes around the commits of a large value, and gives a connection for all but the last.

        That one's commits don't wait for the disk. The last syncs the WAL, and so all of them.
        """
        if not (gauge := self._gauge or self._open_gauge()):
            yield self
            return
        if gauge.size() > BULK_WAL_BYTES:
            self._reservations.copy()
        try:
            written = self._reservations.reserve()
        except OSError as error:
            raise StoreUnavailable(f"the store at {self.label} can't be used for now: {error}") from None
        try:
            with closing(Sqlite(self._file, create=False)) as unsynced:
                unsynced.execute("PRAGMA synchronous=NORMAL")
                yield unsynced
        finally:
            written.set()

    def expect_keys(self, record: str) -> None:
        if self.query("SELECT 1 FROM forerun_meta WHERE id = 'keys' AND value <> ?", (record,)):
            raise KeysChanged(f"the keys of the store at {self.label} have changed")

    def go_alone(self) -> None:
        """SQLite has one writer at a time, so every transaction runs alone already."""

    def commit(self) -> None:
        self.query("COMMIT")

    def rollback(self) -> None:
        try:
            self._db.rollback()
        except sqlite3.Error as error:
            raise self._explain(error) from None

    def query(self, sql: str, params: Sequence[object] = ()) -> list[Any]:
        """Waits for locks itself. SQLite would sleep for many commits, or for a journal mode not at all."""
        busy_since = None
        while True:
            try:
                return self._db.execute(sql, params).fetchall()
            except UnicodeEncodeError:
                # No stored text has a lone surrogate, and NULL matches nothing either.
                return self.query(sql, [None if _has_surrogate(param) else param for param in params])
            except sqlite3.Error as error:
                if str(error).startswith("Could not decode to UTF-8"):
                    # Damaged text must fail its own checksum, and not the query for its neighbours too.
                    self._db.text_factory = lambda text: text.decode(errors="replace")
                    continue
                busy_since = busy_since or time.monotonic()
                waited = time.monotonic() - busy_since
                if _code(error) != sqlite3.SQLITE_BUSY or waited > BUSY_SECONDS:
                    raise self._explain(error) from None
            time.sleep(min(_SHORTEST_PAUSE + waited / 8, _LONGEST_PAUSE))

    def execute(self, sql: str, params: Sequence[object] = ()) -> None:
        self.query(sql, params)

    def lock(self, table: str, ids: Sequence[str]) -> list[tuple[str, bytes]]:
        found = []
        for marks, some in in_lists(ids):
            found += self.query(f"SELECT id, state FROM {table} WHERE id IN ({marks})", some)
        return found

    def lock_where(self, table: str, condition: str, params: Sequence[object]) -> list[tuple[str, bytes]]:
        return self.query(f"SELECT id, state FROM {table} WHERE {condition}", params)

    def expect(self, table: str, states: Mapping[str, bytes | None]) -> None:
        if dict.fromkeys(states) | dict(self.lock(table, list(states))) != states:
            raise WrongGuess(f"a row of the store at {self.label} has changed")

    def lock_store(self) -> None:
        """A SQLite transaction has locked the whole file already."""

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Any], ignore: bool = False) -> None:
        verb = "INSERT OR IGNORE" if ignore else "INSERT"
        self._many(f"{verb} INTO {table} ({','.join(columns)}) VALUES ({marks_for(columns)})", rows)

    def update(self, table: str, columns: Sequence[str], rows: Sequence[Any]) -> None:
        self._many(f"UPDATE {table} SET {'=?,'.join(columns)}=? WHERE id=?", rows)

    def clear(self, table: str, column: str, rows: Sequence[Any]) -> None:
        self._many(f"UPDATE {table} SET {column}=NULL WHERE {column} IS ? AND id=?", rows)

    def delete(self, table: str, columns: Sequence[str], rows: Sequence[Any]) -> None:
        self._many(f"DELETE FROM {table} WHERE {'=? AND '.join(columns)}=?", rows)

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[tuple[str, int, int, bytes]]:
        sql = "SELECT run_id, seq, token, data FROM log WHERE run_id=? AND seq>=? AND seq<?"
        return [entry for bounds in ranges for entry in self.query(sql, bounds)]

    def notify(self, channel: str, payload: str) -> None:
        """SQLite has no notifications, so nobody listens."""

    def listen(self, listener: Listener) -> None: ...

    def read_notifications(self) -> None: ...

    def table_names(self) -> set[str]:
        return {name for (name,) in self.query("SELECT name FROM sqlite_master WHERE type='table'")}

    def scrub(self, start: int = 0, limit: int | None = None) -> int:
        if not self._file:
            return 0
        words = self._file, start or 1, limit or 1 << 32, SCRUB_SECONDS
        done = subprocess.run(
            [sys.executable, "-I", "-S", _SCRUB, *map(str, words)], capture_output=True, text=True
        )
        if not done.stdout:  # The exit status is lost in a program that ignores SIGCHLD.
            raise StoreUnavailable(
                f"the store at {self.label} may still hold old copies of what was deleted or rewritten: "
                f"{done.stderr.strip() or 'the wiping was interrupted'}. Repeat this call to wipe them"
            )
        return int(done.stdout)

    def close(self) -> None:
        self._reservations.close()
        if self._copier:
            self._copier.join()
        if self._gauge:
            self._gauge.close()
        self._file, self._gauge = "", None
        self._db.close()

    def _open_gauge(self) -> wal.Gauge | None:
        """None until there is a WAL. SQLite then keeps that file for as long as this connection is open."""
        if self._file:
            with suppress(OSError):
                self._gauge = wal.Gauge(self._wal)
        return self._gauge

    def _checkpoint(self, other: "Sqlite | None" = None) -> None:
        """A connection can't checkpoint inside its own transaction, so a second one does it.

        The FULL mode would not do: when it can't get the write lock, it goes on without.
        """
        self.execute("BEGIN IMMEDIATE")
        try:
            # As with SQLite's own checkpoints, a failure loses nothing, and the next write tries again.
            with suppress(StoreError, NotFound), ExitStack() as opened:
                other = other or opened.enter_context(closing(Sqlite(self._file, create=False)))
                other.execute("PRAGMA wal_checkpoint(PASSIVE)")
        finally:
            self.rollback()

    def _many(self, sql: str, rows: Sequence[Any]) -> None:
        self._written_bytes += sum(map(length_hint, chain.from_iterable(rows)))
        try:
            self._db.executemany(sql, rows)
        except (sqlite3.Error, UnicodeEncodeError, OverflowError) as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> StoreError:
        code = _code(error)
        if code in _PASSING:
            return StoreUnavailable(f"the store at {self.label} can't be used for now: {error}")
        if code in _DAMAGED:
            return StoreError(f"the store at {self.label} is corrupt or is no SQLite file: {error}")
        if code in _UNWRITABLE:
            return StoreError(f"the store at {self.label} can't be written: {error}")
        return StoreError(f"the store at {self.label} failed: {error}")


def _copy_wal(path: str) -> None:
    """Checkpoints a long WAL while others go on writing. After a failure, the next writer does it."""
    with (
        _copying,
        suppress(StoreError, NotFound),
        closing(Sqlite(path, create=False)) as db,
        closing(Sqlite(path, create=False)) as other,
    ):
        # SQLite syncs the file only in a pass that no commit overtakes. Failing that, the last one does.
        for _ in range(_PASSES_BESIDE_WRITERS):
            db.execute("BEGIN")
            before = db.query("PRAGMA data_version")  # This opens the read.
            ((busy, frames, copied),) = other.query("PRAGMA wal_checkpoint(PASSIVE)")
            db.rollback()
            if busy or frames != copied:
                time.sleep(_LONGEST_PAUSE)
            elif db.query("PRAGMA data_version") == before:
                break
        db._checkpoint(other)
        # This write starts the WAL over, and so spares a caller the time that cutting it back takes.
        db.execute("BEGIN IMMEDIATE")
        db.execute(f"PRAGMA user_version={db.query('PRAGMA user_version')[0][0]}")
        db.commit()


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _has_surrogate(value: object) -> bool:
    return isinstance(value, str) and any("\ud800" <= char <= "\udfff" for char in value)


def _create_private(path: Path) -> None:
    # Logs hold users' data. SQLite gives its side files the mode of this one.
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError as error:
        raise StoreError(f"the store at {path} can't be created: {error.strerror}") from None
