"""Copies what a private Ray's workers print to this program's own output.

Ray's forwarding adds prefixes and its own notices, merges repeated lines and drops the last ones at exit.
"""

import itertools
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

import psutil

from forerun.storage.model.notices import ENGINE_ENDED

_POLL_SECONDS = 0.1
_EARLY_FLUSHES = 4  # The most looks at the files between two polls.
_POLLS_A_CENSUS = 50
_SETTLED_SECONDS = 0.05  # A folder can change twice within one tick of its file system's clock.
_CHUNK_BYTES = 2**20
_WORKER_FILE = re.compile(r"worker-\w+-\w+-\d+\.(?:out|err)")
_RAYS_OWN_LINE = re.compile(
    rb"^(?::(?:job_id|actor_name|task_name|task_attempt_start|task_attempt_end|info_message):"
    rb'|\{"__magic_token__": "__ray_tqdm_magic_token__"'
    rb"|\[[-\d]+ [:,\d]+ [DIWE] \d+ \d+\] ).*\n",
    re.MULTILINE,
)
# A program that resumes its runs has no trouble to report, so these lines stay in the actor's own log.
_RESUMED_LINE = re.compile(rb"^\[run .*, %b, and goes on at .*\n" % ENGINE_ENDED.encode(), re.MULTILINE)


class WorkerOutput:
    """Follows the workers' log files from a thread of its own."""

    def __init__(self, logs: str) -> None:
        self._logs = logs
        self._offsets: dict[str, int] = {}  # by the path of each live worker's files
        self._listed: set[str] = set()
        self._listed_as_of: float | None = None
        self._early_left = _EARLY_FLUSHES
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._follow, name="forerun-worker-output", daemon=True).start()

    def _follow(self) -> None:
        for polls in itertools.count(1):
            if self._closed.wait(_POLL_SECONDS):
                return
            self._early_left = _EARLY_FLUSHES
            self._flush(_is_dead if polls % _POLLS_A_CENSUS == 0 else None)

    def flush_early(self) -> None:
        """Only the first few of a burst, since a look at the files is much of a quick run's cost."""
        if self._early_left > 0:
            self._early_left -= 1
            self._flush()

    def close(self) -> None:
        self._closed.set()
        self._flush(lambda path: True)

    def _flush(self, is_finished: Callable[[str], bool] | None = None) -> None:
        with self._lock, suppress(OSError):  # A removed log folder must not end the program.
            self._find_new_files()
            for path in list(self._offsets):
                last_time = is_finished is not None and is_finished(path)
                try:
                    self._copy(path, last_time)
                except FileNotFoundError:  # Ray moves a dead worker's files away
                    last_time = _is_dead(path)
                if last_time:
                    del self._offsets[path]

    def _find_new_files(self) -> None:
        if (changed_at := os.stat(self._logs).st_mtime) == self._listed_as_of:
            return
        self._listed_as_of = changed_at if time.time() - changed_at > _SETTLED_SECONDS else None
        names = set(os.listdir(self._logs))
        for name in filter(_WORKER_FILE.fullmatch, names - self._listed):
            self._offsets.setdefault(os.path.join(self._logs, name), 0)
        self._listed = names

    def _copy(self, path: str, to_the_end: bool) -> None:
        offset, size = self._offsets[path], os.stat(path).st_size
        if size == offset:
            return
        stream = sys.stdout if path.endswith(".out") else sys.stderr
        with open(path, "rb") as file:
            file.seek(offset if offset < size else 0)  # A smaller file has been rotated.
            while file.tell() < size and (chunk := file.read(_CHUNK_BYTES) + file.readline(_CHUNK_BYTES)):
                whole = to_the_end or len(chunk) > _CHUNK_BYTES
                end = len(chunk) if whole else max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
                self._offsets[path] = file.tell() - len(chunk) + end
                lines = _RESUMED_LINE.sub(b"", _RAYS_OWN_LINE.sub(b"", chunk[:end]))
                _show(lines.decode(errors="replace"), stream)
                if end < len(chunk):
                    return


def _show(text: str, stream: TextIO) -> None:
    """Neither a character that the stream lacks nor a closed stream may cost other lines."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with suppress(OSError, ValueError):
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", file=stream, flush=True)


def _is_dead(path: str) -> bool:
    return not psutil.pid_exists(int(path.rpartition("-")[2].partition(".")[0]))
