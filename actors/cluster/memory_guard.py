"""Kills a node's largest step process just before the node runs out of memory.

Ray's memory monitor would kill every restartable actor first, whatever its size: the log actors, the
supervisor, the routers and the candidates. So this acts a margin below Ray's threshold, and below any limit
that the kernel enforces. Other programs may keep a machine within that margin for good, so there it acts only
if the steps are what fills it.

It is a process of its own, because a step can allocate without letting go of the GIL, and a script that
imports only the standard library, because each node that runs steps has one.

Its folder has an empty file for each process that it may kill, and a note for each that it has killed.
"""

import fcntl
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

WATCHED, NOTES, KERNEL_KILLS = "watched", "notes", "kernel-kills"
LEAST_VICTIM = 256 << 20  # A smaller process is not what filled the node.
_LEAST_MARGIN, _MOST_MARGIN, _MARGIN_SHARE = 256 << 20, 1 << 30, 0.02
_FASTEST_GROWTH = 16 << 30  # Bytes a second. The guard looks again before this could use up the room.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_WORTH_A_LOOK = 32 << 20
_DYING_SECONDS = 2.0
_NOTE_SECONDS = 600.0
# Each version of cgroups has its own folder, files for the limit and the use, and prefix in its statistics.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def read(path: str) -> str:
    """Empty if the file has gone, as a process's may at any moment."""
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _table(path: str) -> dict[str, int]:
    return {words[0].rstrip(":"): int(words[1]) for words in map(str.split, read(path).splitlines())}


def kernel_kills() -> int:
    return _table("/proc/vmstat").get("oom_kill", 0)


def _status(pid: int) -> list[str]:
    """The fields of the process's `stat` after its name, which may have spaces."""
    return read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def identity(pid: int) -> str:
    """Its id and the time of its start, since ids are reused. Empty once it has given its memory back."""
    status = _status(pid)
    return f"{pid}-{status[19]}" if status and (status[0] != "Z" or status[17] != "1") else ""


def _own_bytes(pid: int) -> int:
    """It leaves out files and Ray's object store, which a kill would not free."""
    pages = read(f"/proc/{pid}/statm").split()
    return (int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE") if pages else 0


def _families(watched: list[int]) -> list[tuple[int, list[int]]]:
    """The bytes and members of each. What a process has started counts as its own, and dies with it."""
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if pid != os.getpid() and (status := _status(pid)):
            children.setdefault(int(status[1]), []).append(pid)
    families = [[pid] for pid in watched]
    for family in families:
        for member in family:
            family += children.pop(member, ())
    return [(sum(map(_own_bytes, family)), family) for family in families]


def _margin(total: int) -> float:
    return min(max(total * _MARGIN_SHARE, _LEAST_MARGIN), _MOST_MARGIN)


def budgets(root: str = "") -> Iterator[tuple[int, int]]:
    """The bytes in use and in all, of the machine and of each cgroup that limits this process."""
    machine = _table(f"{root}/proc/meminfo")
    whole = machine["MemTotal"] * 1024
    yield whole - machine["MemAvailable"] * 1024, whole
    for line in read(f"{root}/proc/self/cgroup").splitlines():
        _, controller, path = line.split(":", 2)
        if controller in _CGROUPS:
            mount, limit_file, use_file, prefix = _CGROUPS[controller]
            parts = path.rstrip("/").split("/")
            for depth in range(len(parts)):
                folder = f"{root}/sys/fs/cgroup{mount}{'/'.join(parts[: depth + 1])}"
                limit = read(f"{folder}/{limit_file}").strip()
                if limit.isdigit() and int(limit) < whole:
                    counts = _table(f"{folder}/memory.stat")
                    cache = sum(counts.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                    yield int(read(f"{folder}/{use_file}") or 0) - cache, int(limit)


class Guard:
    """Watches one node. `share` and `least_free` are the two settings that make Ray's threshold."""

    def __init__(self, folder: str, share: float, least_free: float) -> None:
        self._folder, self._share, self._least_free = folder, share, least_free
        self._kernel_kills = -1
        self._least_held = math.inf  # by all steps together, since the node came near the margin

    def room(self, used: int, total: int) -> float:
        """How many more bytes may be used before a step can be killed."""
        return max(total * self._share, total - self._least_free) - _margin(total) - used

    def run(self) -> None:
        """Returns once it has no process to watch."""
        looked_at, room_then = -math.inf, math.inf
        while True:
            self._count_kernel_kills()
            used, total = min(budgets(), key=lambda budget: self.room(*budget))
            room, margin, now = self.room(used, total), _margin(total), time.monotonic()
            # A node may stay full for other reasons, and reading all its processes is slow.
            if now - looked_at > 2 * _LONGEST_PAUSE or room < min(margin, room_then - _WORTH_A_LOOK):
                if not (watched := self.watched()):
                    return
                looked_at, room_then = now, room
                if self.must_kill(watched, used, total) and self.kill_largest(watched, used, total):
                    room_then = math.inf
            time.sleep(min(max((room - margin) / _FASTEST_GROWTH, _SHORTEST_PAUSE), _LONGEST_PAUSE))

    def must_kill(self, watched: list[int], used: int, total: int) -> bool:
        """Whether the steps would pass Ray's threshold by growing again as they have near the margin."""
        room, margin = self.room(used, total), _margin(total)
        if room >= margin:
            self._least_held = math.inf
            return False
        held = sum(size for size, _ in _families(watched))
        self._least_held = min(self._least_held, held)
        return room < 0 and held - self._least_held >= room + margin

    def watched(self) -> list[int]:
        """It forgets those that have ended."""
        pids = []
        for entry in os.scandir(f"{self._folder}/{WATCHED}"):
            if identity(pid := int(entry.name.partition("-")[0])) == entry.name:
                pids.append(pid)
            else:
                with suppress(FileNotFoundError):  # A guard that is leaving may have been first.
                    os.unlink(entry)
        return pids

    def kill_largest(self, watched: list[int], used: int, total: int) -> bool:
        size, family = max(_families(watched))
        if size < LEAST_VICTIM:
            return False
        with suppress(OSError):  # The disk may be full too.
            self._note(
                family[0], f"it held {_gib(size)}, with {_gib(used)} of its node's {_gib(total)} in use"
            )
        for pid in family:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        # Until their memory is free, the node looks as full as before, and another would be killed for it.
        deadline = time.monotonic() + _DYING_SECONDS
        while any(map(identity, family)) and time.monotonic() < deadline:
            time.sleep(_SHORTEST_PAUSE)
        return True

    def _note(self, pid: int, text: str) -> None:
        for entry in os.scandir(f"{self._folder}/{NOTES}"):
            if entry.stat().st_mtime < time.time() - _NOTE_SECONDS:
                os.unlink(entry)
        with open(f"{self._folder}/{NOTES}/{pid}", "w") as file:
            file.write(text)

    def _count_kernel_kills(self) -> None:
        """The file's time is that of the kernel's last kill."""
        before, self._kernel_kills = self._kernel_kills, kernel_kills()
        if before != self._kernel_kills:
            with suppress(OSError):
                with open(path := f"{self._folder}/{KERNEL_KILLS}", "w") as file:
                    file.write(str(self._kernel_kills))
                if before < 0:
                    os.utime(path, (0, 0))


def _gib(size: int) -> str:
    return f"{size / (1 << 30):.1f} GiB"


def take_post(lock: int) -> bool:
    """Whoever holds the lock on the folder is its guard."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def set_score(adjustment: int) -> None:
    """Sets how readily the kernel kills this process for memory. Undoing a rise needs no privilege."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write(str(adjustment))


def main(folder: str, lock: int, share: float, least_free: float, score: int) -> None:
    if os.fork():  # Ray kills a worker's children when that worker ends.
        return
    set_score(score)
    guard = Guard(folder, share, least_free)
    while True:
        guard.run()
        fcntl.flock(lock, fcntl.LOCK_UN)
        # A process that came just now has found the lock taken, and has started no guard.
        if not guard.watched() or not take_post(lock):
            return


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4]), int(sys.argv[5]))
