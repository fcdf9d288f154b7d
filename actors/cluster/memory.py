"""Makes the process that fills a node's memory the one that dies, and tells afterwards why it died."""

import asyncio
import logging
import math
import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError

from forerun.actors.cluster import memory_guard, nodes, ray_settings
from forerun.actors.cluster.memory_guard import KERNEL_KILLS, NOTES, WATCHED

logger = logging.getLogger("forerun")

_OUT_OF_MEMORY = "out of memory"
_RAY_S_WORDS = "running low on memory"
_LATELY_SECONDS = 5.0
_WITNESS_SECONDS, _TASK_SECONDS = 1.0, 5.0


@cache
def expose() -> None:
    """For a process that runs steps. The node's guard may kill it, and is started if there is none."""
    if sys.platform != "linux":
        return
    try:
        (folder := _folder()).mkdir(mode=0o700, exist_ok=True)
        for part in (WATCHED, NOTES):
            (folder / part).mkdir(exist_ok=True)
        (folder / NOTES / str(os.getpid())).unlink(missing_ok=True)  # An earlier process had this id.
        _entry().touch()
        lock = os.open(folder, os.O_RDONLY)
        try:
            if memory_guard.take_post(lock):
                _start_guard(folder, lock)
        finally:
            os.close(lock)
    except (OSError, subprocess.CalledProcessError) as error:
        logger.warning("this node's memory has no guard: %s", error)


def _start_guard(folder: Path, lock: int) -> None:
    share, least_free = ray_settings.memory_threshold() or (math.inf, math.inf)
    arguments = folder, lock, share, least_free, _raylet_s_score()
    subprocess.run(
        [sys.executable, "-I", "-S", memory_guard.__file__, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        pass_fds=[lock],
        process_group=0,
        check=True,
    )


def shield() -> None:
    """For an actor that runs no steps. Ray marks all its workers alike as the kernel's first victims."""
    if sys.platform == "linux":
        with suppress(OSError):
            _entry().unlink(missing_ok=True)  # Ray may have made this actor of a remote step's idle worker.
        memory_guard.set_score(_raylet_s_score())


async def cause_of_death(error: RayError, node: str, pid: int, witness: Any = None) -> str:
    """Words for the user if that process died for lack of memory, and otherwise none.

    With an empty `node`, only Ray's error is read. A `witness` is that node's log actor, which answers sooner
    than a task, since a task may need a new process.
    """
    if isinstance(error, OutOfMemoryError) or _RAY_S_WORDS in str(error):
        return f"{_OUT_OF_MEMORY}: Ray's memory monitor killed it"
    if not node:
        return ""
    if node == ray.get_runtime_context().get_node_id():
        return noted_cause(pid)
    if witness:
        ask, patience = witness.noted_cause, _WITNESS_SECONDS
    else:
        options = {"num_cpus": 0, "max_retries": 0, **nodes.on(node, soft=False)}
        ask, patience = ray.remote(noted_cause).options(**options), _TASK_SECONDS
    try:
        return str(await asyncio.wait_for(asyncio.wrap_future(ask.remote(pid).future()), patience))
    except (RayError, TimeoutError):
        return ""


def noted_cause(pid: int) -> str:
    """For a process of this node."""
    folder = _folder()
    if note := memory_guard.read(f"{folder}/{NOTES}/{pid}"):
        return f"{_OUT_OF_MEMORY}: {note}"
    # Only a privileged process can learn whom the kernel has killed.
    with suppress(OSError, ValueError):
        counted = folder / KERNEL_KILLS
        is_uncounted = int(counted.read_text()) < memory_guard.kernel_kills()
        if is_uncounted or counted.stat().st_mtime > time.time() - _LATELY_SECONDS:
            return f"probably {_OUT_OF_MEMORY}: the kernel's OOM killer struck on its node at that time"
    return ""


def _folder() -> Path:
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name(), f"forerun-memory-{context.get_node_id()}")


def _entry() -> Path:
    return _folder() / WATCHED / memory_guard.identity(os.getpid())


def _raylet_s_score() -> int:
    return int(memory_guard.read(f"/proc/{ray_settings.raylet_pid()}/oom_score_adj") or 0)
