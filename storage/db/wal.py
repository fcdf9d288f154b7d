"""Lets large values gather in SQLite's WAL, and be copied into the store's file once their writers pause.

A value is durable when the WAL is synced, and the copy takes as long again. So its writer reserves the WAL,
which keeps other commits from checkpointing it, and the last reservation to end has the copy made.

A reservation is a shared `flock` on the WAL's file, so it ends with its process. SQLite has no lock of its
own on that file, which is why this one, unlike the store's other two, can be opened and closed here.
"""

import fcntl
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from io import FileIO

PAUSE_SECONDS = 1.0  # The copy would slow the commits of the run that a value has just been stored for.
OVERDUE_SECONDS = 5.0  # Values that keep coming put it off for no longer than this.
_BETWEEN_SYNCS = 0.001
_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24  # as in SQLite's file format


class Reservations:
    """Those of one connection. Each is kept by a thread, while a value is written and for a pause after."""

    def __init__(self, wal: str, copy: Callable[[], None]) -> None:
        self._wal, self._copy = wal, copy
        self._threads: dict[threading.Thread, threading.Event] = {}
        self._closing = threading.Event()
        self._waiting_since = 0.0

    def reserve(self) -> threading.Event:
        """Returns an event to set once the value is written."""
        written = threading.Event()
        with ExitStack() as on_failure:
            file = on_failure.enter_context(open(self._wal, "rb", buffering=0))
            fcntl.flock(file, fcntl.LOCK_SH)
            thread = threading.Thread(target=self._keep, args=(file, written), name="wal", daemon=True)
            thread.start()
            on_failure.pop_all()
        if not (alive := {each: event for each, event in self._threads.items() if each.is_alive()}):
            self._waiting_since = time.monotonic()
        self._threads = alive | {thread: written}
        return written

    def copy(self) -> None:
        self._waiting_since = time.monotonic()
        self._copy()

    def close(self) -> None:
        """Cuts the pauses short, and waits for the copy."""
        self._closing.set()
        for thread, written in self._threads.items():
            if written.is_set():
                thread.join()

    def _keep(self, file: FileIO, written: threading.Event) -> None:
        with file, suppress(OSError):
            try:
                # This keeps the disk busy beside the writer, whose last commit then has little left to sync.
                while not written.wait(_BETWEEN_SYNCS):
                    os.fsync(file)
                self._closing.wait(PAUSE_SECONDS)
                if time.monotonic() < self._waiting_since + OVERDUE_SECONDS:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # It raises unless this is the last.
                    fcntl.flock(file, fcntl.LOCK_SH)
                self.copy()
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not do, if the process has forked.


class Gauge:
    """Tells how full the WAL is, at every commit.

    It never uses `stat`. After one, Linux gives the next write a finer time, and so makes its sync slower.
    """

    def __init__(self, wal: str) -> None:
        self._file = os.open(wal, os.O_RDONLY)
        self.close = weakref.finalize(self, os.close, self._file)
        self.close.atexit = False  # A program's last commits come from its own exit handlers.

    def size(self) -> int:
        """Of the file, which keeps its length when the WAL starts over."""
        return os.lseek(self._file, 0, os.SEEK_END)

    def has_passed(self, offset: int) -> bool:
        """Whether the frame there has been written since the WAL last started over, and so has its salt."""
        header = os.pread(self._file, _HEADER_BYTES, 0)
        frame = _FRAME_HEADER_BYTES + int.from_bytes(header[8:12])
        salt = os.pread(self._file, 8, _HEADER_BYTES + offset // frame * frame + 8)
        return bool(salt) and salt == header[16:24]

    def is_reserved(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return False
