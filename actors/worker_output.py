"""Copies what a private Ray's workers print to this program's own output.

Ray's forwarding adds prefixes and its own notices, merges repeated lines and drops the last ones at exit.
"""

import os
import re
import sys
import threading
from contextlib import suppress

import psutil

_POLL_SECONDS = 0.1
_EARLY_FLUSHES = 4  # between two polls
_CHUNK_BYTES = 2**20
_WORKER_FILE = re.compile(r"worker-\w+-\w+-(?P<pid>\d+)\.(?:out|err)")
_RAYS_OWN_LINE = re.compile(
    rb"^(?::(?:job_id|actor_name|task_name|task_attempt_start|task_attempt_end|info_message):"
    rb"|\[[-\d]+ [:,\d]+ [DIWE] \d+ \d+\] ).*\n",
    re.MULTILINE,
)


class WorkerOutput:
    def __init__(self, logs: str) -> None:
        self._logs = logs
        self._offsets: dict[str, int] = {}
        self._finished: set[str] = set()
        self._early_left = _EARLY_FLUSHES
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._follow, name="forerun-worker-output", daemon=True).start()

    def _follow(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self._early_left = _EARLY_FLUSHES
            self.flush()

    def flush_early(self) -> None:
        """Only the first few of a burst, since a look at the files costs more than a run does."""
        if self._early_left > 0:
            self._early_left -= 1
            self.flush()

    def close(self) -> None:
        self._closed.set()
        self.flush()

    def flush(self) -> None:
        # A closed stream or a removed log folder must not end the program.
        with self._lock, suppress(OSError, ValueError):
            for name in set(os.listdir(self._logs)) - self._finished:
                match = _WORKER_FILE.fullmatch(name)
                last_time = not match or self._closed.is_set() or not psutil.pid_exists(int(match["pid"]))
                if match:
                    self._copy(name, last_time)
                if last_time:
                    self._finished.add(name)
                    self._offsets.pop(name, None)

    def _copy(self, name: str, to_the_end: bool) -> None:
        path, offset = os.path.join(self._logs, name), self._offsets.get(name, 0)
        size = os.path.getsize(path)
        if size == offset:
            return
        stream = sys.stdout if name.endswith(".out") else sys.stderr
        with open(path, "rb") as file:
            file.seek(offset if offset < size else 0)  # A smaller file has been rotated.
            while file.tell() < size and (chunk := file.read(_CHUNK_BYTES) + file.readline(_CHUNK_BYTES)):
                whole = to_the_end or len(chunk) > _CHUNK_BYTES
                end = len(chunk) if whole else max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
                self._offsets[name] = file.tell() - len(chunk) + end
                text = _RAYS_OWN_LINE.sub(b"", chunk[:end]).decode(errors="replace")
                print(text, end="", file=stream, flush=True)
                if end < len(chunk):
                    return
