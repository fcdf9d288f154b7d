"""A repeated request acts once, and the reads that say what became of one."""

from concurrent.futures import ThreadPoolExecutor

import page_flows as flows
import pytest
import web_kit as kit
from harness import until

import forerun as fr


@pytest.fixture
def local(local_on_each_database):
    return local_on_each_database


@pytest.fixture
def api(url, local):
    with kit.http(url) as client:
        yield client


def start(local, workflow, *args):
    run = workflow.options(id="r").start(*args)
    local.skip()
    return run


def repeat(api, local, path, key):
    """Four at once, and a fifth when the run has gone on from those."""

    def post(_=None):
        return api.post(f"/api/runs/r/{path}", headers={"Idempotency-Key": key})

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(post, range(4)))
    local.skip()
    replies.append(post())
    local.skip()
    assert [reply.text for reply in replies if not reply.is_success] == []
    return [reply.json() for reply in replies]


def test_a_retry_with_a_repeated_key_acts_once(api, local):
    start(local, flows.fails)
    for count, key in enumerate("ab", 1):
        repeat(api, local, "retry", key)
        assert api.get("/api/runs/r").json()["retries"] == count


def test_a_fork_with_a_repeated_key_is_made_once_also_if_its_source_moves_on(api, local):
    run = start(local, flows.speaks)
    (made,) = {fork["id"] for fork in repeat(api, local, "fork?from_step=1", "a")}
    run.kill()
    assert {fork["id"] for fork in repeat(api, local, "fork?from_step=1", "a")} == {made}
    assert len(fr.list_runs()) == 2
    assert repeat(api, local, "fork?from_step=1", "b")[0]["id"] != made


def test_a_wake_with_a_repeated_key_ends_one_delay(api, local):
    run = start(local, flows.speaks)
    (wait,) = (each for each in api.get("/api/runs/r").json()["waits"] if each["kind"] == "retry")
    repeat(api, local, f"wake?only={wait['id']}", "a")
    assert (run.steps()[-1].status, run.steps()[-1].attempts) == ("retrying", 2)
    assert [api.post(f"/api/runs/r/wake?only={id}").status_code for id in ("99", "")] == [404, 422]


def test_a_suspension_says_what_it_refused_and_what_won(api, local):
    path = f"/api/runs/r/suspensions/{start(local, flows.orders).next_suspension().id}"
    assert api.get(path).json() == {"status": "open", "answer": None, "refusal": None}
    faults = api.post(path, json={"boxes": 3}).json()["faults"]
    refusal = api.get(path).json()["refusal"]
    assert (refusal["answer"], refusal["faults"]) == ({"boxes": 3}, faults)
    assert [api.post(path, json={"boxes": boxes}).status_code for boxes in (4, 6)] == [202, 409]
    assert api.get(path).json() == {"status": "answered", "answer": {"boxes": 4}, "refusal": None}
    assert api.get(f"{path}0").status_code == 404


def test_a_large_value_is_read_through_its_own_run_only(api, local):
    start(local, flows.is_wordy)
    flows.asks.options(id="other").start()
    key = api.get("/api/runs/r").json()["timeline"][0]["value"]["large_value"]
    assert api.get(f"/api/runs/r/values/{key}").json().endswith("word end")
    assert api.get(f"/api/runs/other/values/{key}").status_code == 404


def test_a_killed_run_has_no_running_try(api, local):
    run = flows.hangs.options(id="r").start()
    until(run.steps)
    run.kill()
    (attempt,) = api.get("/api/runs/r").json()["timeline"][0]["tries"]
    assert (attempt["status"], attempt["ended_at"]) == ("cancelled", run.info().ended_at)
