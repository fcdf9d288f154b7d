"""How long a new program takes to its first result, and how much memory it then holds, beside DBOS.

Memory is read once the program has been idle for a while, so it includes whatever starts late. It is the
private memory (USS) of the program and all its descendants. The proportional figure (PSS) adds their share
of pages that several processes map, such as libraries. DBOS's PostgreSQL server is not counted.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, build_opener

import psutil

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests/support"))

import peers  # noqa: E402
import postgres  # noqa: E402
from processes import child  # noqa: E402
from speed.usage import memory_mb  # noqa: E402
from timing import check  # noqa: E402

FORERUN = """
import sys, forerun as fr
from systems.on_forerun import chain
client = fr.init(sys.argv[1])
print(chain.run(0, 1), flush=True)
print(client.dashboard_url, flush=True)
sys.stdin.read()
"""
DBOS = """
import sys
from systems.on_dbos import DBOS, chain, configure
configure(sys.argv[1])
DBOS.launch()
print(chain(0, 1, slow=False), flush=True)
sys.stdin.read()
DBOS.destroy()
"""
COLUMNS = ("first result, s", "CPU, s", "private, MB", "proportional, MB")


def holdings(program: psutil.Process) -> list[float]:
    family = [each for each in (program, *program.children(recursive=True)) if each.status() != "zombie"]
    cpu = sum(sum(each.cpu_times()[:4]) for each in family)
    return [cpu, memory_mb(program), memory_mb(program, "pss")]


def start(name: str, python: object, source: str, store: str, idle: float) -> dict[str, list[float]]:
    began = time.perf_counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with child([python, "-c", source, store], cwd=HERE, **pipes) as process:
        assert process.stdout
        check(json.loads(process.stdout.readline()), 1)
        seconds, program = time.perf_counter() - began, psutil.Process(process.pid)
        time.sleep(idle)
        rows = {name: [seconds, *holdings(program)]}
        if source == FORERUN:
            build_opener(ProxyHandler({})).open(process.stdout.readline().decode().strip()).close()
            time.sleep(idle / 4)
            rows["  once its dashboard is opened"] = [seconds, *holdings(program)]
        process.communicate()
        check(process.returncode, 0)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="each figure is the median of this many starts")
    parser.add_argument("--idle", type=float, default=15, help="seconds from the first result to the reading")
    arguments = parser.parse_args()
    if not peers.is_installed("dbos"):
        sys.exit("DBOS isn't installed. Run `compare.py --install --only dbos` once.")
    rounds = []
    with postgres.Postgres() as server, tempfile.TemporaryDirectory(prefix="forerun-bench-") as folder:
        for turn in range(arguments.rounds):  # Each start has a new store.
            ours = start("Forerun", sys.executable, FORERUN, f"sqlite:///{folder}/{turn}.db", arguments.idle)
            rounds.append(ours | start("DBOS", peers.PYTHON, DBOS, server.new_database(), arguments.idle))
    print(" " * 32 + "".join(f"{title:>18}" for title in COLUMNS))
    for name in rounds[0]:
        columns = zip(*(each[name] for each in rounds), strict=True)
        print(f"{name:32}" + "".join(f"{median(column):18,.1f}" for column in columns))


if __name__ == "__main__":
    main()
