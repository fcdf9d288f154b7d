"""A step that fills its node's memory. No test fills any: the limits are lowered instead."""

import asyncio
import math
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from itertools import count
from unittest.mock import Mock

import psutil
import pytest
from harness import Program, is_running, kill, script, until
from ray.exceptions import OutOfMemoryError, WorkerCrashedError
from store_kit import claims, start

from forerun.actors.cluster import memory, memory_guard
from forerun.actors.cluster.memory_guard import NOTES, WATCHED, Guard
from forerun.storage.admin.queries import get_run
from forerun.storage.log.log import Log
from forerun.storage.model.messages import Evict, Hello
from forerun.storage.model.rows import Shard

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is watched only on Linux")

MIB, GIB = 1 << 20, 1 << 30

PROGRAM = """
import asyncio, os, time
from pathlib import Path

import forerun as fr
from forerun.actors.routing.router_actor import router_actor
from harness import *

def fill():
    held = b"x" * (300 << 20)
    time.sleep(PATIENCE)

@fr.step(retry=fr.Retry(2, delay=0))
def inline() -> None:
    fill()

@fr.step(num_cpus=1, retry=fr.Retry(1))
def remote() -> None:
    fr.checkpoint("begun")  # Its answer shows that the run actor has heard which process this is.
    fill()

class Model:
    def __init__(self):
        self.weights = b"x" * (400 << 20)

    def pid(self):
        return os.getpid()

model = fr.route("model", {"only": fr.candidate(Model)})

@fr.step
async def waits(path: str) -> str:
    await gate(path)
    return "through"

@fr.workflow
async def fills(where: str) -> None:
    await {"inline": inline, "remote": remote}[where]()

@fr.workflow
async def neighbour(path: str) -> str:
    return await waits(path)

def score(pid):
    return int(Path(f"/proc/{pid}/oom_score_adj").read_text())

if __name__ == "__main__":
    client = fr.init(pool_size=1, dashboard=False)
    beside = neighbour.start(os.path.abspath("gate"))
    spared = [asyncio.run(model.pid()), log_pid(client), supervisor_pid(client)]
    spared.append(describe(router_actor(client.transport.address, "model"))["pid"])
    assert set(map(score, spared)) == {score(os.getpid())} and score(holder_pid(beside)) == 1000
    for where in ("remote", "inline"):
        try:
            fills.start(where).result(PATIENCE)
        except fr.RunFailed as failed:
            print(type(failed.cause).__name__, failed.cause)
    mark("gate")
    assert beside.result(PATIENCE) == "through" and all(map(is_running, spared))
"""


def test_only_the_step_s_process_dies_and_its_run_says_why(tmp_path):
    # The node always counts as full. Ray's own monitor, which would then kill everything, hardly ever looks.
    full = {"RAY_memory_usage_threshold": "0.001", "RAY_memory_monitor_refresh_ms": "3600000"}
    with Program(tmp_path, script(tmp_path, PROGRAM), **full) as program:
        assert program.wait() == 0, program.out + program.err
    assert [line.partition(": it held 0.")[0] for line in program.out.splitlines()] == [
        f"StepCrashed the process that ran the step {where} died: out of memory"
        for where in ("remote", "inline")
    ]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for part in (WATCHED, NOTES):
        (tmp_path / part).mkdir()
    monkeypatch.setattr(memory, "_folder", lambda: tmp_path)
    return tmp_path


@pytest.mark.subprocess_without_ray
def test_the_largest_family_of_those_watched_is_killed_and_a_small_one_never(folder, monkeypatch):
    def holding(mib, forks):
        forking = f"import os\nfor _ in range({forks}): os.fork()"
        source = f"{forking}\nheld = b'x' * {mib * MIB}\nos.write(1, b'.')\ninput()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        process = stack.enter_context(subprocess.Popen([sys.executable, "-ISc", source], **pipes))
        process.stdout.read(2**forks)
        return process.pid

    monkeypatch.setattr(memory_guard, "LEAST_VICTIM", 50 * MIB)
    guard = Guard(str(folder), 0.95, math.inf)
    with ExitStack() as stack:
        single, parent, unwatched = holding(30, 0), holding(15, 2), holding(100, 0)
        family = [parent, *(each.pid for each in psutil.Process(parent).children(recursive=True))]
        for name in (*map(memory_guard.identity, (single, parent)), f"{unwatched}-1"):  # Its id is reused.
            (folder / WATCHED / name).touch()
        assert guard.kill_largest(guard.watched(), 15 * GIB, 16 * GIB)
        until(lambda: not any(map(is_running, family)))
        assert guard.watched() == [single] and not guard.kill_largest([single], 15 * GIB, 16 * GIB)
        assert is_running(single) and is_running(unwatched)
        expected = "out of memory: it held 0.1 GiB, with 15.0 GiB of its node's 16.0 GiB in use"
        assert (memory.noted_cause(parent), memory.noted_cause(single)) == (expected, "")
        kill(single)
        guard.run()  # It has nobody left to watch, so it returns.


@pytest.mark.parametrize(
    ("total", "share", "least_free", "limit"),
    [
        (2 * GIB, 0.95, math.inf, 1.9 * GIB - 256 * MIB),
        (20 * GIB, 0.95, math.inf, 18.6 * GIB),
        (500 * GIB, 0.95, math.inf, 474 * GIB),
        (500 * GIB, 0.95, 2 * GIB, 497 * GIB),
        (20 * GIB, math.inf, math.inf, math.inf),
    ],
)
def test_the_guard_acts_a_margin_before_ray(total, share, least_free, limit):
    assert Guard("", share, least_free).room(0, total) == pytest.approx(limit)


@pytest.mark.parametrize(
    ("others", "step", "killed_at"),
    [
        pytest.param([7150] * 30, [500] * 30, None, id="a machine that stays within the margin"),
        pytest.param(range(6000, 7250, 50), [500] * 25, None, id="another program fills the margin"),
        pytest.param([7000, 7100, 7100], [500, 500, 550], None, id="a step grows a little there"),
        pytest.param([6000, 6000, 7100], [100, 500, 500], None, id="a step grew while there was room"),
        pytest.param([1000] * 60, range(5000, 8000, 50), 7550, id="a step fills the node"),
        pytest.param([7300] * 10, range(260, 760, 50), 7710, id="a step fills what was left"),
        pytest.param(range(6000, 8000, 50), [500] * 40, 7800, id="Ray is about to kill"),
    ],
)
def test_within_the_margin_only_steps_that_fill_it_are_killed(monkeypatch, others, step, killed_at):
    """The figures are in MiB. Of 8,192, Ray's threshold is at 7,782, and the margin begins at 7,526."""
    guard, moments, kills = Guard("", 0.95, math.inf), list(zip(others, step, strict=True)), []
    patch = partial(monkeypatch.setattr, memory_guard)
    patch("budgets", lambda: [(sum(moments[0]) * MIB, 8 * GIB)] if moments else [(0, 0)])
    patch("_families", lambda _: [(moments[0][1] * MIB, [1])])
    patch("time", Mock(monotonic=count(step=2).__next__, sleep=lambda _: moments.pop(0)))
    guard._count_kernel_kills, guard.watched = Mock(), lambda: [1] if moments else []
    guard.kill_largest = lambda watched, used, total: kills.append(used // MIB)
    guard.run()
    assert min(kills, default=None) == killed_at


def test_every_cgroup_above_the_process_counts_and_its_cache_does_not(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 1000 kB\nMemAvailable: 900 kB\nHugePages_Total: 0\n",
        "proc/self/cgroup": "4:memory:/of/the/host\n1:cpu:/\n0::/slice/service\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000\n",
        "sys/fs/cgroup/memory/memory.stat": "active_file 1\ntotal_active_file 100\ntotal_inactive_file 900\n",
        "sys/fs/cgroup/memory/of/memory.limit_in_bytes": "9223372036854771712\n",
        "sys/fs/cgroup/slice/memory.max": "8000\n",
        "sys/fs/cgroup/slice/memory.current": "7000\n",
        "sys/fs/cgroup/slice/memory.stat": "anon 6500\nactive_file 200\ninactive_file 300\n",
        "sys/fs/cgroup/slice/service/memory.max": "max\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory_guard.budgets(str(tmp_path))) == [(102_400, 1_024_000), (4000, 9000), (6500, 8000)]


def test_a_kill_by_the_kernel_is_named_only_while_it_is_recent(folder, monkeypatch):
    guard, kills = Guard(str(folder), 0.95, math.inf), [7]
    monkeypatch.setattr(memory_guard, "kernel_kills", lambda: kills[0])
    guard.run()
    assert memory.noted_cause(1) == ""
    kills[0] += 1
    assert memory.noted_cause(1).startswith("probably out of memory: the kernel")
    guard.run()
    assert memory.noted_cause(1).startswith("probably out of memory: the kernel")
    os.utime(folder / memory_guard.KERNEL_KILLS, (60, 60))
    assert memory.noted_cause(1) == ""


def test_a_kill_by_ray_is_named():
    errors = OutOfMemoryError("pages of detail"), WorkerCrashedError()
    causes = [asyncio.run(memory.cause_of_death(error, "", 0)) for error in errors]
    assert causes == ["out of memory: Ray's memory monitor killed it", ""]


def test_a_claim_has_the_cause_of_the_last_death_and_of_no_earlier_one(connect, tmp_path):
    log = Log(store := connect(f"sqlite:///{tmp_path}/store.db"))
    claims(log, start("a"), holder="0")
    for number, cause in enumerate(["memory", "", "memory", "more memory", ""]):
        log.commit([("boss", Evict(str(number), strikes=1, reason=cause))])
        heir, pool = str(number + 1), get_run(store, "a").pool(Shard(0, 1))
        (claim,) = log.commit([(heir, Hello(pool, 1, {}))], True).mail[heir]
        assert claim.loss == cause
    assert claim.crashed
