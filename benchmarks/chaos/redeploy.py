"""A second program on the same store. Its workflows have the same names, and are a later release."""

import asyncio
import importlib
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context, parent_process
from pathlib import Path

import forerun as fr

LATER_RELEASE = 2
_FLOWS = Path(__file__).with_name("chaos_flows.py")


class SecondProgram:
    """It never joins Ray, so it writes through the store. It takes one call at a time, in order."""

    def __init__(self, folder: Path, url: str) -> None:
        # Workers can import from `folder` itself, and must find this code only in the store.
        (source := folder / "redeployed").mkdir()
        edited = _FLOWS.read_text().replace("\nRELEASE = 1", f"\nRELEASE = {LATER_RELEASE}")
        (source / _FLOWS.name).write_text(edited)
        self._process = ProcessPoolExecutor(1, get_context("spawn"), _open, (str(source), url))
        self._process.submit(_check_release).result()  # It opens the store now, before any fault.

    async def start(self, workflow: str, id: str, *args: object) -> None:
        await asyncio.wrap_future(self._process.submit(_start, workflow, id, *args))

    async def upgrade(self, workflow: str, id: str) -> None:
        await asyncio.wrap_future(self._process.submit(_upgrade, workflow, id))

    def close(self) -> None:
        self._process.shutdown(cancel_futures=True)


def _open(source: str, url: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sys.path.insert(0, source)
    fr.init(url, start_engine=False)


def _end_with_parent() -> None:
    """A pool's worker would outlive a parent that was killed."""
    parent_process().join()
    os._exit(1)


def _check_release() -> None:
    if importlib.import_module(_FLOWS.stem).RELEASE != LATER_RELEASE:
        raise RuntimeError("the second program has loaded the first release. Run the chaos folder itself")


def _workflow(name: str) -> "fr.Workflow[..., list[str]]":
    return getattr(importlib.import_module(_FLOWS.stem), name)


def _start(workflow: str, id: str, *args: object) -> None:
    _workflow(workflow).options(id=id).start(*args)


def _upgrade(workflow: str, id: str) -> None:
    fr.get_run(id).upgrade(_workflow(workflow))
