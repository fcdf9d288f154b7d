"""Runs Forerun and its peers on the same workloads, one after another, with fsync on everywhere.

With --cluster, each system's client, store and worker are on three hosts of a test network.
"""

import argparse
import contextlib
import json
import os
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests/support"))

import peers  # noqa: E402
import postgres  # noqa: E402
import report  # noqa: E402
from hosts import LOOPBACK, Host, Network, round_trips  # noqa: E402
from processes import run_to_end  # noqa: E402
from workloads import WORKLOADS  # noqa: E402

MOST_ROUNDS = 5
SECONDS_A_WORKLOAD = 1.0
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
    places: tuple[str, ...] = ()  # the hosts that its adapter starts something on
    workloads: tuple[str, ...] = tuple(WORKLOADS)
    head: str = ""  # the host of Ray's head, on a cluster

    @property
    def product(self) -> str:
        return self.adapter.partition("_")[0]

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


ON_A_CLUSTER = {
    "forerun": replace(SYSTEMS["forerun"], on_postgres=True, head="client"),
    "speculative": replace(
        SYSTEMS["speculative"], on_postgres=True, head="client", workloads=("chain", "overhead")
    ),
    "apart": Setup("Forerun, head apart", "forerun", on_postgres=True, head="fourth"),
    "restate": replace(SYSTEMS["restate"], places=("store", "worker")),
    "dbos": replace(SYSTEMS["dbos"], adapter="dbos_service", places=("worker",)),
    "temporal": replace(SYSTEMS["temporal"], places=("store", "worker")),
}


@contextlib.contextmanager
def ray_cluster(hosts: dict[str, Host], head: str) -> Iterator[dict[str, str]]:
    """Only the worker's node has CPUs, so every run is held there. Yields the options for joining."""
    from clusters import local_nodes
    from ray_hosts import starting_on

    with local_nodes() as nodes:
        with starting_on(hosts[head]):
            address = nodes.start(cpus=0)["RAY_ADDRESS"]
        for name, cpus in {"client": 0, "worker": os.cpu_count()}.items():
            if name != head:
                with starting_on(hosts[name]):
                    nodes.add(cpus=cpus)
        yield {"address": address, "node": hosts["client"].address}


def run_system(setup: Setup, hosts: dict[str, Host], workloads: list[str], seconds: float) -> dict[str, Any]:
    """`hosts` is empty on one node."""
    found: dict[str, Any] = {"title": setup.title, "is_peer": setup.is_peer, "samples": {}}
    if not (workloads := [name for name in workloads if name in setup.workloads]):
        return found | {"skipped": "it has none of these workloads"}
    if setup.is_peer and not peers.is_installed(setup.product):
        return found | {"skipped": "not installed; run once with --install"}
    if setup.adapter == "restate" and not hosts and not peers.only_loopback():
        return found | {"skipped": NEEDS_ISOLATION}
    if setup.on_postgres and postgres.binaries() is None:
        return found | {"skipped": "PostgreSQL isn't installed"}
    print(f"Measuring {setup.title}", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="forerun-bench-")))
        options = dict(setup.options)
        if setup.on_postgres:
            server = stack.enter_context(postgres.Postgres(hosts.get("store", LOOPBACK)))
            options["database"] = server.new_database()
        if setup.head:
            options |= stack.enter_context(ray_cluster(hosts, setup.head))
        job = {"adapter": setup.adapter, "options": options, "workloads": workloads, "seconds": seconds}
        job["hosts"] = {name: hosts[name] for name in setup.places}
        (folder / "job.json").write_text(json.dumps(job))
        command = [peers.PYTHON if setup.is_peer else sys.executable, HERE / "measure.py"]
        if failure := run_to_end(command, SECONDS_A_SYSTEM, cwd=folder):
            found["failed"] = failure
        with contextlib.suppress(FileNotFoundError):
            found |= json.loads((folder / "found.json").read_text())
    return found


def turns(systems: list[str], minutes: float) -> Iterator[str]:
    """One round, and more while a round of the average length still fits."""
    began = time.monotonic()
    for rounds in range(1, MOST_ROUNDS + 1):
        yield from systems
        if (time.monotonic() - began) / rounds * (rounds + 1) > minutes * 60:
            return


def run_in_rounds(
    systems: dict[str, Setup], hosts: dict[str, Host], workloads: list[str], minutes: float, seconds: float
) -> dict[str, Any]:
    """The systems take turns, so that a change in the machine's speed falls on all of them."""
    found: dict[str, Any] = {}
    for name in turns([*systems], minutes):
        latest = run_system(systems[name], hosts, workloads, seconds)
        pooled = found.get(name, {"samples": {}})
        for workload, samples in latest.pop("samples").items():
            pooled["samples"].setdefault(workload, []).extend(samples)
        found[name] = pooled | latest | {"rounds": pooled.get("rounds", 0) + 1}
    return found


def parse_arguments() -> argparse.Namespace:
    names = [*SYSTEMS | ON_A_CLUSTER, *WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[], choices=names, metavar="NAME", help=" ".join(names))
    parser.add_argument("--cluster", action="store_true", help="on a test network, which needs root")
    parser.add_argument(
        "--minutes", type=float, default=10, help="it takes the whole rounds that fit, up to 5"
    )
    parser.add_argument("--quick", action="store_true", help="take fewer samples of the same workloads")
    parser.add_argument("--install", action="store_true", help="install the chosen peers, then exit")
    parser.add_argument("--out", type=Path, default=HERE / "results", help="where the JSON and SVG go")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    layout, known = ("cluster", ON_A_CLUSTER) if arguments.cluster else ("node", SYSTEMS)
    if absent := set(arguments.only) - {*known, *WORKLOADS}:
        sys.exit(
            f"{', '.join(sorted(absent))} can't be run {'with' if arguments.cluster else 'without'} --cluster"
        )
    systems = {name: setup for name, setup in known.items() if name in arguments.only} or known
    workloads = [name for name in WORKLOADS if name in arguments.only] or list(WORKLOADS)
    if arguments.install:
        for setup in systems.values():
            if setup.is_peer:
                peers.install(setup.product)
        return 0

    began = time.monotonic()
    effort = (0, 0.3) if arguments.quick else (arguments.minutes, SECONDS_A_WORKLOAD)
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    with contextlib.ExitStack() as stack:
        hosts = {}
        if arguments.cluster:
            network = stack.enter_context(Network())
            hosts = {"client": network.here} | {
                name: network.add_host() for name in ("store", "worker", "fourth")
            }
            machine += f", {statistics.median(round_trips(hosts['worker'])):.2f} ms between hosts and back"
        found = run_in_rounds(systems, hosts, workloads, *effort)
    summary = report.summarise(found, layout)
    print(report.as_text(found, summary))
    arguments.out.mkdir(parents=True, exist_ok=True)
    record = {"machine": machine, "summary": summary, "systems": found}
    stem = "cluster" if arguments.cluster else "compare"
    (arguments.out / f"{stem}.json").write_text(json.dumps(record, indent=1))
    (arguments.out / f"{stem}.svg").write_text(report.as_svg(summary, machine), encoding="utf-8")
    took = f"{found[next(iter(found))]['rounds']} rounds in {time.monotonic() - began:.0f} s"
    print(f"{machine}; {took}. The JSON and the chart are in {arguments.out}.")
    return any("failed" in system for system in found.values())


if __name__ == "__main__":
    sys.exit(main())
