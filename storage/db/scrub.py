"""Wipes what deleted rows have left in a SQLite file and its WAL, while others go on using it.

With `secure_delete`, SQLite zeroes the rows and pages that it frees. Two kinds of copy escape that:

- The WAL has old versions of pages, also after a checkpoint. So the WAL is started over and cut short.
- When SQLite rebuilds a B-tree page, it leaves old copies of rows in the unallocated region between the
  cell pointers and the cells (https://sqlite.org/fileformat2.html#b_tree_pages). No SQL reaches those bytes
  but VACUUM, which keeps writers out while it copies the whole store. So they are zeroed in the file. SQLite
  never reads them, so neither a reader nor a crash can be harmed by that.

This runs as a program of its own, because closing a file drops all the POSIX locks that the process has on
it, SQLite's too. It imports nothing of Forerun's, so that it starts quickly. As `sqlite.py` explains, it
checkpoints only while it holds the write lock.
"""

import os
import sqlite3
import struct
import sys
import time
from collections.abc import Iterable, Iterator

_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}  # by a B-tree page's first byte
# Other pages begin with a page number, whose first byte is below 2 up to 2**25. This leaves room to grow.
_MOST_PAGES = 30 << 20
_NEEDS_VACUUM = "FROM forerun_meta WHERE id = 'needs_vacuum'"
_WAL_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24
_PAGES_A_READ = 256
_CHECKPOINT_TRIES = 20
_PAUSE_SECONDS = 0.002
_LOCK_POLL_SECONDS = 0.0002


class Scrubber:
    """Wipes the unused bytes in the pages of one SQLite file."""

    def __init__(self, path: str, patience: float) -> None:
        self._path, self._patience = path, patience
        self._file = os.open(path, os.O_RDWR)
        self._writer, self._reader = self._connect(), self._connect()
        self._page_bytes = self._setting("page_size")
        self._writer.execute("PRAGMA busy_timeout=0")
        self._when_unlocked("PRAGMA journal_mode=WAL")  # A store that was restored from a dump has none.
        self._writer.execute("SELECT 1 FROM forerun_meta").fetchall()

    def scrub(self, first: int, count: int) -> int:
        """Looks at `count` pages from `first`. Returns the page to go on from, or 0 after the last."""
        # In these files, a page's first byte doesn't tell its kind.
        is_ambiguous = self._setting("auto_vacuum") or self._setting("page_count") >= _MOST_PAGES
        if is_ambiguous or self._reader.execute(f"SELECT 1 {_NEEDS_VACUUM}").fetchall():
            self._when_unlocked("VACUUM")
            self._when_unlocked(f"DELETE {_NEEDS_VACUUM}")
        if not is_ambiguous:
            self._zero_unallocated(first, first + count)
        self._empty_wal()
        return 0 if is_ambiguous or first + count > self._setting("page_count") else first + count

    def _setting(self, name: str) -> int:
        return int(self._reader.execute(f"PRAGMA {name}").fetchone()[0])

    def _zero_unallocated(self, first: int, stop: int) -> None:
        """The file is searched with no lock. A read keeps the pages that change meanwhile in the WAL."""
        for _ in self._tries():
            self._reader.execute("BEGIN")
            self._reader.execute("SELECT 1 FROM forerun_meta").fetchall()
            suspects = {page for page, _, _ in self._leftovers(range(first, stop, _PAGES_A_READ), stop)}
            self._when_unlocked("BEGIN IMMEDIATE")
            self._reader.execute("ROLLBACK")
            suspects.update(page for page, _ in self._frames())
            if self._checkpoint():
                for page in suspects:
                    for _, offset, length in self._leftovers([page], page + 1):
                        os.pwrite(self._file, bytes(length), offset)
                os.fsync(self._file)
                self._commit_a_change()  # Other connections then drop the copies of pages that they cache.
                return
            self._writer.execute("ROLLBACK")

    def _leftovers(self, starts: Iterable[int], stop: int) -> Iterator[tuple[int, int, int]]:
        """The page, offset and length of each unallocated region that isn't all zeros."""
        size = self._page_bytes
        for start in starts:
            data = os.pread(self._file, min(_PAGES_A_READ, stop - start) * size, (start - 1) * size)
            if not data:
                return
            for at in range(0, len(data) - size + 1, size):
                if header_bytes := _HEADER_BYTES.get(data[at]):
                    cells, content = struct.unpack_from("!HH", data, at + 3)
                    low, high = header_bytes + 2 * cells, content or 65536
                    if low < high <= size and data[at + low : at + high] != bytes(high - low):
                        yield start + at // size, (start - 1) * size + at + low, high - low

    def _empty_wal(self) -> None:
        """The first write after a whole checkpoint starts the WAL over, and ours also cuts it short.

        Another writer may get in between. Each start has a new salt, which tells old frames from new.
        """
        old_salts: set[bytes] = set()
        for _ in self._tries():
            self._when_unlocked("BEGIN IMMEDIATE")
            salts = {salt for _, salt in self._frames()}
            old_salts = old_salts or salts
            is_checkpointed = bool(salts & old_salts) and self._checkpoint()
            self._writer.execute("ROLLBACK")
            if not salts & old_salts:
                return
            if is_checkpointed:
                self._when_unlocked("BEGIN IMMEDIATE")
                self._commit_a_change()

    def _frames(self) -> list[tuple[int, bytes]]:
        """The page and the salt of every frame in the WAL's file, even one that is cut off."""
        with open(f"{self._path}-wal", "rb", buffering=0) as wal:
            offsets = range(
                _WAL_HEADER_BYTES, os.fstat(wal.fileno()).st_size, _FRAME_HEADER_BYTES + self._page_bytes
            )
            headers = [os.pread(wal.fileno(), _FRAME_HEADER_BYTES, offset) for offset in offsets]
        return [(int.from_bytes(each[:4]) or 1, each[8:16]) for each in headers]

    def _checkpoint(self) -> bool:
        """Whether all of the WAL is in the file. A reader that began before the last commit prevents that."""
        for _ in range(_CHECKPOINT_TRIES):
            busy, frames, copied = self._reader.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
            if not busy and frames == copied:
                return True
            time.sleep(_PAUSE_SECONDS)
        return False

    def _commit_a_change(self) -> None:
        self._writer.execute("REPLACE INTO forerun_meta VALUES ('scrubbed', ?)", (str(time.time_ns()),))
        self._writer.execute("COMMIT")

    def _tries(self) -> Iterator[None]:
        deadline, pause = time.monotonic() + self._patience, _PAUSE_SECONDS
        yield
        while time.monotonic() < deadline:
            yield
            time.sleep(pause := min(pause * 1.5, 0.2))
        raise TimeoutError("another program keeps a read open on it")

    def _when_unlocked(self, sql: str) -> None:
        """SQLite's own waiting sleeps so long that a busy engine would always be first."""
        deadline = time.monotonic() + self._patience
        while True:
            try:
                self._writer.execute(sql)
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
            time.sleep(_LOCK_POLL_SECONDS)

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._path, timeout=self._patience, isolation_level=None)
        for setting in ("synchronous=FULL", "fullfsync=ON", "secure_delete=ON", "wal_autocheckpoint=0"):
            db.execute(f"PRAGMA {setting}")
        db.execute("PRAGMA journal_size_limit=0")
        return db

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
        os.close(self._file)


def _main(path: str, first: str, count: str, patience: str) -> None:
    try:
        scrubber = Scrubber(path, float(patience))
        print(scrubber.scrub(int(first), int(count)))
        scrubber.close()
    except (sqlite3.Error, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
