"""A real engine with two log actors, on a PostgreSQL server of its own."""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from postgres import Postgres
from postgres_failover import until

import forerun as fr


@pytest.fixture(scope="module")
def server(postgres_installed):
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def engine_settings(server):
    return {"store": server.url, "log_actors": 2}


pytestmark = pytest.mark.usefixtures("engine")


@fr.step
async def note(path: str, line: str, pause: float = 0.0) -> str:
    with open(path, "a") as file:
        file.write(line + "\n")
    await asyncio.sleep(pause)
    return line


@fr.workflow
async def tree(depth: int) -> int:
    return 1 + sum(await asyncio.gather(*(tree(depth - 1) for _ in range(3 if depth else 0))))


@fr.workflow
async def claimant(token: str) -> object:
    try:
        async with fr.hook("inbox", token=token) as inbox:
            return await inbox
    except fr.HookConflict:
        return "taken"


@fr.workflow
async def visit(path: str) -> None:
    await note(path, "in", 0.02)
    await note(path, "out")


@fr.workflow
async def chain(path: str, name: str) -> list[str]:
    lines = [await note(path, f"{name} {index}", 0.02) for index in range(20)]
    assert await tree(1) == 4
    return lines


def test_children_on_both_log_actors_report_to_their_parents():
    runs = tree.start_many([(3,)] * 10)
    assert [run.result(timeout=90) for run in runs] == [40] * 10
    logs = [
        ray.get(fr.log_actor(run.id).describe.remote()) for run in fr.list_runs(workflow="tree", limit=30)
    ]
    assert {log["shard"] for log in logs} == {0, 1}


def test_a_token_has_one_holder_across_log_actors():
    runs = claimant.start_many([("shared",)] * 12)
    until(lambda: sum(run.status() == "completed" for run in runs) == 11)
    fr.send("shared", "yours")
    assert Counter(run.result(timeout=60) for run in runs) == {"taken": 11, "yours": 1}


def test_a_queue_holds_its_limit_across_log_actors(tmp_path):
    path = tmp_path / "visits"
    for run in visit.options(queue=fr.Queue("door", concurrency=2)).start_many([(str(path),)] * 24):
        run.result(timeout=90)
    inside = most = 0
    for line in (lines := path.read_text().split()):
        inside += 1 if line == "in" else -1
        most = max(most, inside)
    assert (len(lines), most) == (48, 2)


def test_runs_and_callers_ride_out_a_crash_of_the_server(server, tmp_path):
    path = tmp_path / "effects"
    path.touch()
    runs = chain.start_many([(str(path), f"run{index}") for index in range(12)])
    until(lambda: len(path.read_text().splitlines()) > 60)
    server.crash()
    assert len(path.read_text().splitlines()) < 240
    with ThreadPoolExecutor() as pool:
        meanwhile = pool.submit(tree.run, 1)
        time.sleep(1)
        server.restart()
        assert meanwhile.result(90) == 4
    expected = [[f"run{index} {step}" for step in range(20)] for index in range(12)]
    assert [run.result(timeout=90) for run in runs] == expected
    # No holder died, so no step had a reason to run twice.
    assert sorted(path.read_text().splitlines()) == sorted(line for lines in expected for line in lines)
