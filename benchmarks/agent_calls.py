"""Measures what Forerun and DBOS add to a model call of the same Pydantic AI agent, with fsync on.

A sample is a workflow of 20 model calls, from its start to its result, less the same calls without
durability just before, divided by 20. In `answer` each call is an agent run of its own. In `tool` they are
one run, with a durable tool call between each two. The systems take turns, and each figure is the median of
all rounds. The target is at most half of what DBOS adds, in both workloads.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests/support"))

import peers  # noqa: E402
import postgres  # noqa: E402
from processes import run_to_end  # noqa: E402
from timing import figure  # noqa: E402

TARGET = 0.5
SYSTEMS = {  # the interpreter, the module, and whether the store is PostgreSQL
    "Forerun": (sys.executable, "agents.with_forerun", False),
    "Forerun, PostgreSQL": (sys.executable, "agents.with_forerun", True),
    "DBOS": (peers.PYTHON, "agents.with_dbos", True),
}


def sample(system: str, seconds: float) -> dict[str, list[list[float]]]:
    python, module, on_postgres = SYSTEMS[system]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="forerun-bench-")))
        store = (
            stack.enter_context(postgres.Postgres()).new_database() if on_postgres else "sqlite:///bench.db"
        )
        variables = os.environ | {"PYTHONPATH": str(HERE)}
        if failure := run_to_end([python, "-m", module, store, seconds], 180, cwd=folder, env=variables):
            raise SystemExit(f"{system} failed: {failure}. Has this been run once with --install?")
        return json.loads((folder / "samples.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--install", action="store_true", help="install DBOS and Pydantic AI, then exit")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="of sampling, for each system in each round")
    options = parser.parse_args()
    if options.install:
        peers.install("dbos")
        same_release = f"pydantic-ai-slim[dbos]=={version('pydantic-ai-slim')}"
        subprocess.run([peers.PYTHON, "-m", "pip", "install", "-q", same_release], check=True)
        return
    pairs: dict[tuple[str, str], list[list[float]]] = {}
    for system in [*SYSTEMS] * options.rounds:
        for workload, samples in sample(system, options.seconds).items():
            pairs.setdefault((workload, system), []).extend(samples)
    added = {key: median(durable - plain for plain, durable in samples) for key, samples in pairs.items()}
    print(f"{'ms a model call':<30}{'samples':>8}{'plain':>8}{'added':>8}{'of DBOS':>9}")
    for (workload, system), samples in sorted(pairs.items()):
        share = added[workload, system] / added[workload, "DBOS"]
        verdict = "" if system != "Forerun" else "  met" if share <= TARGET else "  missed"
        times = f"{figure(median(plain for plain, _ in samples)):>8}{figure(added[workload, system]):>8}"
        print(f"{workload:<8}{system:<22}{len(samples):>8}{times}{share:>9.2f}{verdict}")


if __name__ == "__main__":
    main()
