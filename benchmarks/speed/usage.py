"""Memory and CPU of this process and of its private Ray."""

import asyncio
import contextlib
import re
from collections import Counter
from pathlib import Path

import psutil


def _family(program: psutil.Process | None = None) -> list[psutil.Process]:
    program = program or psutil.Process()
    return [program, *program.children(recursive=True)]


def memory_mb(program: psutil.Process | None = None, kind: str = "uss") -> float:
    """Private memory by default, so that shared libraries aren't counted once for each process."""
    total = 0
    for process in _family(program):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += getattr(process.memory_full_info(), kind)
    return total / 1e6


class Peaks:
    """How far each process's resident memory rises from now on, as Linux records it."""

    def __init__(self) -> None:
        self._before = {}
        for process in _family():
            with contextlib.suppress(OSError):
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")
                self._before[process] = self._peak(process)

    def growth(self) -> Counter[str]:
        """In bytes, the most of any process in each role."""
        grown: Counter[str] = Counter()
        for process, before in self._before.items():
            with contextlib.suppress(OSError):
                role = _role(process)
                grown[role] = max(grown[role], self._peak(process) - before)
        return grown

    @staticmethod
    def _peak(process: psutil.Process) -> int:
        found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
        return int(found[1]) * 1024 if found else 0


def cpu_seconds() -> Counter[str]:
    """Used so far: by "program", each class of actor, "PostgreSQL", and "Ray" for its own services."""
    used: Counter[str] = Counter()
    for process in _family():
        with contextlib.suppress(psutil.NoSuchProcess):
            used[_role(process)] += sum(process.cpu_times()[:2])
    return used


async def cpu_percent(seconds: float = 20) -> Counter[str]:
    """As shares of one core."""
    before = cpu_seconds()
    await asyncio.sleep(seconds)
    return Counter({role: 100 * used / seconds for role, used in (cpu_seconds() - before).items()})


def of_the_engine(shares: Counter[str]) -> float:
    return sum(shares[role] for role in ("program", "LogActor", "Supervisor", "RunActor"))


async def pool_has_ended() -> None:
    while "RunActor" in map(_role, _family()):
        await asyncio.sleep(1)
    await asyncio.sleep(5)  # Ray is still clearing up


def _role(process: psutil.Process) -> str:
    if process == psutil.Process():
        return "program"
    with contextlib.suppress(psutil.NoSuchProcess):
        if actor := re.match(r"ray::(\w+Actor|Supervisor)\b", " ".join(process.cmdline())):
            return actor[1]
        if process.name() == "postgres":
            return "PostgreSQL"
    return "Ray"
