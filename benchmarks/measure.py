"""The process in which `compare.py` measures one system. It works in the current folder."""

import asyncio
import importlib
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))

from hosts import Host
from workloads import WORKLOADS


async def measure(
    adapter: str, options: dict[str, Any], hosts: dict[str, Any], workloads: list[str], seconds: float
) -> None:
    options |= {role: Host(*host) for role, host in hosts.items()}
    module = importlib.import_module(f"systems.on_{adapter}")
    found: dict[str, Any] = {"version": module.versions(), "samples": {}}
    async with module.connect(**options) as system:
        for name in workloads:
            if hasattr(system, WORKLOADS[name].needs):
                found["samples"][name] = await WORKLOADS[name].sample(system, seconds)
            Path("found.json").write_text(json.dumps(found))  # a later failure keeps these


if __name__ == "__main__":
    # The rule of Ray's workers, so that the bare sleeps run on the same kind of loop as the steps.
    loop = importlib.import_module("uvloop") if importlib.util.find_spec("uvloop") else asyncio
    loop.run(measure(**json.loads(Path("job.json").read_text())))
