"""Runs Forerun and its peers on the same workloads, one after another, with fsync on everywhere."""

import argparse
import contextlib
import json
import os
import platform
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests/support"))

import peers  # noqa: E402
import postgres  # noqa: E402
import report  # noqa: E402
from processes import run_to_end  # noqa: E402
from workloads import WORKLOADS  # noqa: E402

ROUNDS = 5
SECONDS_A_SYSTEM = 180  # only a system that hangs comes near this
NEEDS_ISOLATION = (
    "its server asks GitHub for the latest release even with telemetry off, so it runs only where "
    "loopback is the only interface, such as in a new network namespace"
)


@dataclass(frozen=True)
class Setup:
    title: str
    adapter: str
    options: dict[str, Any] = field(default_factory=dict)
    on_postgres: bool = False

    @property
    def is_peer(self) -> bool:
        return self.adapter != "forerun"


SYSTEMS = {
    "forerun": Setup("Forerun", "forerun"),
    # An explicit depth treats every step of a run as speculative.
    "speculative": Setup("Forerun, speculative", "forerun", {"run_ahead": 2}),
    "depth10": Setup("Forerun, depth 10", "forerun", {"run_ahead": 10}),
    "postgres": Setup("Forerun, PostgreSQL", "forerun", on_postgres=True),
    "raycalls": Setup("Forerun, Ray calls only", "forerun", {"sockets": False}),
    "restate": Setup("Restate", "restate"),
    "dbos": Setup("DBOS", "dbos", on_postgres=True),
    "temporal": Setup("Temporal (dev server)", "temporal"),
}


def run_system(setup: Setup, workloads: list[str], seconds: float) -> dict[str, Any]:
    found: dict[str, Any] = {"title": setup.title, "is_peer": setup.is_peer, "samples": {}}
    if setup.is_peer and not peers.is_installed(setup.adapter):
        return found | {"skipped": "not installed; run once with --install"}
    if setup.adapter == "restate" and not peers.only_loopback():
        return found | {"skipped": NEEDS_ISOLATION}
    if setup.on_postgres and postgres.binaries() is None:
        return found | {"skipped": "PostgreSQL isn't installed"}
    print(f"Measuring {setup.title}", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="forerun-bench-")))
        options = dict(setup.options)
        if setup.on_postgres:
            options["database"] = stack.enter_context(postgres.Postgres()).new_database()
        job = {"adapter": setup.adapter, "options": options, "workloads": workloads, "seconds": seconds}
        (folder / "job.json").write_text(json.dumps(job))
        command = [peers.PYTHON if setup.is_peer else sys.executable, HERE / "measure.py"]
        if failure := run_to_end(command, SECONDS_A_SYSTEM, cwd=folder):
            found["failed"] = failure
        with contextlib.suppress(FileNotFoundError):
            found |= json.loads((folder / "found.json").read_text())
    return found


def run_in_rounds(systems: list[str], workloads: list[str], rounds: int, seconds: float) -> dict[str, Any]:
    """The systems take turns, so that a change in the machine's speed falls on all of them."""
    found: dict[str, Any] = {}
    for name in systems * rounds:
        latest = run_system(SYSTEMS[name], workloads, seconds)
        pooled = found.get(name, {"samples": {}})
        for workload, samples in latest.pop("samples").items():
            pooled["samples"].setdefault(workload, []).extend(samples)
        found[name] = pooled | latest
    return found


def parse_arguments() -> argparse.Namespace:
    names = [*SYSTEMS, *WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[], choices=names, metavar="NAME", help=" ".join(names))
    parser.add_argument("--quick", action="store_true", help="take fewer samples of the same workloads")
    parser.add_argument("--install", action="store_true", help="install the chosen peers, then exit")
    parser.add_argument("--out", type=Path, default=HERE / "results", help="where the JSON and SVG go")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    systems = [name for name in SYSTEMS if name in arguments.only] or list(SYSTEMS)
    workloads = [name for name in WORKLOADS if name in arguments.only] or list(WORKLOADS)
    if arguments.install:
        for name in systems:
            if SYSTEMS[name].is_peer:
                peers.install(name)
        return 0

    began = time.monotonic()
    found = run_in_rounds(systems, workloads, *((1, 0.3) if arguments.quick else (ROUNDS, 1.5)))
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    summary = report.summarise(found)
    print(report.as_text(found, summary))
    arguments.out.mkdir(parents=True, exist_ok=True)
    record = {"machine": machine, "summary": summary, "systems": found}
    (arguments.out / "compare.json").write_text(json.dumps(record, indent=1))
    (arguments.out / "compare.svg").write_text(report.as_svg(summary, machine), encoding="utf-8")
    print(f"{machine}; {time.monotonic() - began:.0f} s. The JSON and the chart are in {arguments.out}.")
    return any("failed" in system for system in found.values())


if __name__ == "__main__":
    sys.exit(main())
