"""Memory and CPU of this process and of its private Ray."""

import asyncio
import contextlib

import psutil


def _family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def memory_mb() -> float:
    """Private memory, so that shared libraries aren't counted once for each process."""
    total = 0
    for process in _family():
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().uss
    return total / 1e6


async def cpu_percent(seconds: float = 5) -> tuple[float, float]:
    """Shares of one core: that of this program and the actors, then that of Ray's own services."""
    family = _family()
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.cpu_percent()  # starts its clock
    await asyncio.sleep(seconds)
    engine = services = 0.0
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline())
            if process is family[0] or (title.startswith("ray::") and not title.startswith("ray::IDLE")):
                engine += process.cpu_percent()
            else:
                services += process.cpu_percent()
    return engine, services
