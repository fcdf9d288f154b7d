"""Measures Forerun against its own speed targets. R is a bare Ray actor call's round trip."""

import argparse
import asyncio
import importlib
import os
import sys
import tempfile
from pathlib import Path

from processes import run_to_end

# Each name is a function in that module of `speed/`.
TOPICS = {
    "steps": ["chain", "throughput", "encrypted", "gather", "def_steps", "remote_steps", "replay"],
    "waits": ["message", "unawaited_hook", "suspended", "timer_cost", "timer_burst"],
    "routes": ["routed_step", "dead_candidate", "stream_rate", "lone_chunk", "routed_runs"],
    "composition": ["queued_runs", "child_runs", "admission"],
    "keys": ["keyed_admission", "keyed_admission_postgres"],
    "clients": ["client_calls", "client_threads", "client_processes", "command_line", "cold_start"],
    "web": ["http_read", "webhook"],
    "values": [
        "byte_values",
        "model_values",
        "large_values",
        "shared_values",
        "chat_storage",
        "chat_storage_postgres",
    ],
    "features": ["repairs", "keeping", "conversations", "streams", "pipelines", "queues", "finding"],
    "load": ["in_flight", "ended_runs", "idle", "soak"],
}
TOPIC_OF = {name: topic for topic, names in TOPICS.items() for name in names}
MISSED = 3  # a child's exit status when it measured everything and missed a target


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"{topic}: {' '.join(names)}" for topic, names in TOPICS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="benchmarks or topics (default: all)")
    parser.add_argument("--large", action="store_true", help="also run at ten times the usual size")
    parser.add_argument("--soak", type=float, metavar="MINUTES", help="run the soak for this long")
    parser.add_argument("--here", action="store_true", help="run one benchmark in this process, to profile")
    arguments = parser.parse_args()
    chosen = arguments.names or (["soak"] if arguments.soak else TOPICS)
    names = [name for word in chosen for name in TOPICS.get(word, [word])]
    if unknown := [name for name in names if name not in TOPIC_OF]:
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    if "soak" in arguments.names and not arguments.soak:
        parser.error("the soak needs --soak MINUTES")
    arguments.names = [name for name in names if name != "soak"] + ["soak"] * bool(arguments.soak)
    if arguments.here and len(arguments.names) != 1:
        parser.error("--here takes one benchmark")
    return arguments


def run_here(name: str, large: bool, soak_minutes: float) -> int:
    from speed.bench import Bench

    import forerun as fr

    benchmark = getattr(importlib.import_module(f"speed.{TOPIC_OF[name]}"), name)
    os.environ.pop("RAY_ADDRESS", None)  # memory and CPU are read from this process's descendants
    with tempfile.TemporaryDirectory(prefix="forerun-bench-") as folder:
        bench = Bench(Path(folder), large, soak_minutes)
        fr.init(bench.store)
        try:
            asyncio.run(benchmark(bench))
        finally:
            fr.shutdown()
    return MISSED if bench.missed else 0


def main() -> int:
    arguments = parse_arguments()
    soak_minutes = arguments.soak or 0
    if arguments.here:
        return run_here(arguments.names[0], arguments.large, soak_minutes)

    outcomes: dict[str, list[str]] = {"missed": [], "failed": []}
    for name in arguments.names:
        print(name, flush=True)
        flags = ["--large"] * arguments.large + ["--soak", str(soak_minutes)] * (name == "soak")
        patience = (1800 if arguments.large else 240) + 60 * soak_minutes
        # A process each, so that one benchmark's crash, hang or leftovers can't touch the next.
        failure = run_to_end([sys.executable, __file__, "--here", name, *flags], patience, stdout=None)
        if failure == f"exit status {MISSED}":
            outcomes["missed"].append(name)
        elif failure:
            print(f"  FAILED: {failure}", flush=True)
            outcomes["failed"].append(name)
    for outcome, names in outcomes.items():
        print(f"{outcome}: {' '.join(names) or 'none'}")
    return bool(outcomes["failed"])


if __name__ == "__main__":
    sys.exit(main())
