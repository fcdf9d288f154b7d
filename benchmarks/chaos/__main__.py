"""Breaks a three-node cluster and its PostgreSQL while runs are under way, then checks the guarantees."""

# ruff: noqa: E402
import argparse
import contextlib
import importlib.util
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent)
# The tests' servers and process helpers are used here too.
sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/support"))

import chaos_flows as flows
import faults
import partitions
import psycopg
import ray
from callers import Callers
from clusters import local_nodes
from hosts import LOOPBACK, Network
from judge import Effects, Judge
from postgres import Postgres
from redeploy import SecondProgram

import forerun as fr

say = partial(print, file=sys.stdout, flush=True)
SECOND_PROGRAMS_SHARE = 0.2
BY_NAME = {fault.__name__: fault for fault in [*faults.FULL, *partitions.ALL, faults.replace_cluster]}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    parser.add_argument(
        "--seed", type=int, default=random.randrange(10**6), help="for the mix and the faults"
    )
    parser.add_argument("--short", action="store_true", help="180 runs, and each quick fault once")
    parser.add_argument("--network", action="store_true", help="on a test network, which needs root")
    parser.add_argument(
        "--only", nargs="+", choices=BY_NAME, metavar="FAULT", help=f"with 20 runs each: {' '.join(BY_NAME)}"
    )
    arguments = parser.parse_args()
    named = [BY_NAME[name] for name in arguments.only or ()]
    if not arguments.network and set(named) & set(partitions.ALL):
        parser.error("a partition needs --network")
    if named.count(faults.fail_over_postgres) > 1:
        parser.error("there is only one standby to fail over to")
    return arguments


def choose_faults(arguments: argparse.Namespace, dice: random.Random) -> tuple[list, int]:
    """Returns them in order, with the number of runs."""
    if arguments.only:
        return [BY_NAME[name] for name in arguments.only], 20 * len(arguments.only)
    plan = list(faults.SHORT if arguments.short else faults.FULL + partitions.ALL * arguments.network)
    dice.shuffle(plan)
    return [*plan, faults.replace_cluster], 180 if arguments.short else 2000


@contextlib.contextmanager
def database(network: Network | None, with_standby: bool) -> Iterator[list[Postgres]]:
    new_host = network.add_host if network else lambda: LOOPBACK
    with Postgres(new_host()) as primary, contextlib.ExitStack() as stack:
        servers = [primary]
        if with_standby:
            servers.append(standby := primary.standby(new_host()))
            stack.callback(standby.stop)
            with psycopg.connect(primary.url, autocommit=True) as connection:
                connection.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
                connection.execute("SELECT pg_reload_conf()")
        yield servers


def workers_see_the_source() -> bool:
    look = ray.remote(num_cpus=0)(lambda: importlib.util.find_spec("chaos_flows") is not None)
    return bool(ray.get(look.remote()))


def start(scene: faults.Scene, workflow: "fr.Workflow[..., list[str]]", id: str) -> None:
    args = [str(scene.folder), id] if workflow in flows.REPAIRED else [str(scene.folder)]
    by_second_program = workflow is not flows.upgraded and scene.dice.random() < SECOND_PROGRAMS_SHARE
    scene.callers.start(id, workflow, *args, by_second_program=by_second_program)


def play(scene: faults.Scene, plan: list, runs: int) -> None:
    began = time.monotonic()
    mix = [flows.MIX[index % len(flows.MIX)] for index in range(runs)]
    scene.dice.shuffle(mix)
    for wave, fault in enumerate(plan):
        for index in range(wave, runs, len(plan)):
            start(scene, mix[index], f"{mix[index].name}-{index}")
        time.sleep(scene.dice.uniform(0, 0.5))
        open_runs = sum(not receipt.is_settled for receipt in scene.callers.receipts)
        name = fault.__name__.replace("_", " ")
        say(f"{time.monotonic() - began:4.0f} s {open_runs:5} runs open  {name}: ", end="")
        say(fault(scene))


def wait_while_runs_end(scene: faults.Scene) -> None:
    left, deadline = -1, 0.0
    while left and time.monotonic() < (deadline or float("inf")):
        time.sleep(0.2)
        if (now_left := sum(not receipt.is_settled for receipt in scene.callers.receipts)) != left:
            left, deadline = now_left, time.monotonic() + 90


def report(scene: faults.Scene) -> int:
    judge = Judge(scene.effects, scene.callers.receipts, scene.stale)
    found = [*scene.faults, *judge.faults()]
    say("; ".join(f"{count:,} {what}" for what, count in judge.counts.items()))
    for what, target in dict.fromkeys((what, target) for what, _, target in scene.recoveries):
        worst = max(seconds for name, seconds, _ in scene.recoveries if name == what)
        say(f"{what}: {worst:.2f} s at worst, target {target} s: {'met' if worst <= target else 'MISSED'}")
    say(*found[:50], f"{len(found)} faults" if found else "every guarantee held", sep="\n")
    return bool(found)


def main() -> int:
    arguments = parse_arguments()
    say(f"seed {arguments.seed}")
    dice = random.Random(arguments.seed)
    plan, runs = choose_faults(arguments, dice)
    with (
        Network() if arguments.network else contextlib.nullcontext() as network,
        tempfile.TemporaryDirectory(prefix="forerun-chaos-") as name,
        contextlib.chdir(name),  # Ray lets workers import from the current folder
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere),  # Ray reports each death at length
        database(network, faults.fail_over_postgres in plan) as servers,
        local_nodes() as nodes,
        contextlib.ExitStack() as stack,
    ):
        second = SecondProgram(folder := Path(name), faults.url_of(servers))
        stack.callback(second.close)
        callers = Callers(random.Random(arguments.seed), second)
        scene = faults.Scene(folder, dice, nodes, network, servers, callers, Effects(folder), crowd=250)
        stack.callback(scene.leave_cluster)
        stack.callback(callers.pause)
        scene.start_cluster()
        if workers_see_the_source():
            sys.exit("workers can import the workflows' file, so stored code would go untested")
        play(scene, plan, runs)
        wait_while_runs_end(scene)
        return report(scene)


if __name__ == "__main__":
    sys.exit(main())
