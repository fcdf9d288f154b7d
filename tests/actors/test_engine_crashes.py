"""Real actors that are killed, frozen or kept from the store in mid-run."""

import sqlite3
from collections import Counter
from contextlib import closing

import engine_flows as flows
import harness
import msgspec
import pytest
import watched_flows
from harness import PATIENCE, kill, marks, paused, until
from msgspec.structs import replace

import forerun as fr
from forerun.storage.admin.lease import live_lease
from forerun.storage.db.checksums import seal
from forerun.storage.log.store import sqlite_path

DEPTH = 2
KINDS = ("speculative", "plain", "barrier", "once")


@pytest.fixture(scope="module")
def engine_settings():
    return {"lease": 1.5, "stuck_after": 1, "pool_size": 1}


def folders(tmp_path, names):
    for name in names:
        (tmp_path / name).mkdir()
    return [tmp_path / name for name in names]


def executions(folder):
    """How often each link of a chain ran. Each keeps its idempotency key."""
    links = marks(folder / "links")
    counts = Counter(int(index) for index, _, _ in links)
    assert len({(index, key) for index, key, _ in links}) == len({key for _, key, _ in links}) == len(counts)
    return counts


def repeated(folder):
    return sorted(index for index, count in executions(folder).items() if count > 1)


def completed(run):
    return sum(step.status == "completed" for step in run.steps())


def victims(engine, who, run):
    pids = {
        "run": harness.holder_pid(run),
        "log": harness.log_pid(engine),
        "supervisor": harness.supervisor_pid(engine),
    }
    return pids.values() if who == "all" else [pids[who]]


@pytest.mark.parametrize("who", ["run", "log", "supervisor", "all"])
def test_a_killed_actor_repeats_no_more_than_the_depth(engine, tmp_path, who):
    places = folders(tmp_path, KINDS)
    runs = [flows.chain.start(place, 500_000, 10, place.name) for place in places]
    until(lambda: all(len(marks(place / "links")) == 11 for place in places))
    pids = victims(engine, who, runs[0])
    for place in places:
        (place / "go").touch()
    until(lambda: len(marks(places[0] / "links")) > 20)
    committed = [completed(run) for run in runs]
    kill(*pids)
    reached = len(marks(places[0] / "links"))
    until(lambda: len(marks(places[0] / "links")) > reached + 10)
    for place in places:
        (place / "stop").touch()

    speculative, plain, barrier, once = (run.result(PATIENCE) for run in runs)
    holder_died = who in ("run", "all")
    assert speculative == plain == barrier == []
    assert len(once) <= holder_died
    for place, run, allowed, before in zip(places, runs, (DEPTH + 1, 1, 1, 0), committed, strict=True):
        assert set(range(len(run.steps()))) - set(executions(place)) <= set(run.result())
        assert len(repeated(place)) <= allowed * holder_died
        assert all(index >= before for index in repeated(place))


def test_each_failure_has_one_handler_although_the_actors_die_among_them(engine):
    def counts():
        return fr.count_runs(workflow=watched_flows.fails_later)

    runs = watched_flows.fails_later.start_many([(index / 100,) for index in range(200)])
    until(lambda: counts()["failed"])
    kill(
        harness.log_pid(engine), *(each["pid"] for each in harness.run_actors(engine).values() if each["pid"])
    )
    until(lambda: counts()["failed"] == len(runs))
    handled = [each.result(PATIENCE) for each in fr.list_runs(workflow=watched_flows.alert, limit=None)]
    assert sorted(handled) == sorted(run.id for run in runs)


def test_a_step_with_one_attempt_fails_and_a_barrier_runs_again(engine, tmp_path):
    barrier, once = places = folders(tmp_path, KINDS[2:])
    runs = [flows.chain.start(place, 4, 2, place.name) for place in places]
    until(lambda: all(len(marks(place / "links")) == 3 for place in places))
    kill(harness.holder_pid(runs[0]))
    (barrier / "go").touch()
    assert [run.result(PATIENCE) for run in runs] == [[], [2]]
    assert (repeated(barrier), repeated(once)) == ([2], [])


def test_replay_gives_back_the_same_order_values_and_errors(engine, tmp_path):
    branches, values, *counters = folders(tmp_path, ["branches", "values", "c0", "c1", "c2", "c3"])
    odd = [2**80, float("nan"), {(1, 2), (3,)}, {1: "a"}, "nul\0 and \ud800"]
    gathering, remembering = flows.reversed_branches.start(branches), flows.remembers.start(values, odd)
    remembering.send("text", "\0\udfff")
    for done, name in enumerate("cba", 1):
        (branches / name).touch()
        until(lambda done=done: completed(gathering) == 2 * done)
    counting = [flows.counter.start(place) for place in counters]
    for index, (place, run) in enumerate(zip(counters, counting, strict=True)):
        until(lambda place=place: marks(place / "marks"))
        if index % 2:
            run.send("add", 10)
        (place / "release").touch()
        if not index % 2:
            run.send("add", 10)
    until(lambda: all(marks(place / "held") for place in (values, *counters)))
    until(lambda: len(marks(branches / "marks")) == 4)

    kill(harness.holder_pid(gathering))
    for place in (branches, values, *counters):
        (place / "go").touch()
    assert gathering.result(PATIENCE) == [("a", "A"), ("b", "B"), ("c", "C")]
    assert repr(remembering.result(PATIENCE)) == repr([*odd, (402, "402: no\0funds\ud800"), "\0\udfff"])
    for place, run in zip(counters, counting, strict=True):
        assert {str(run.result(PATIENCE))} == {total for total, _ in marks(place / "held")} <= {"12", "22"}


def test_a_step_that_exits_fails_alone(engine, tmp_path):
    neighbours = [flows.held.start(tmp_path, index) for index in range(2)]
    until(lambda: len(marks(tmp_path / "held")) == 2)
    with pytest.raises(fr.RunFailed, match="exits died"):
        flows.crasher.start(tmp_path / "exits").result(PATIENCE)
    assert len(marks(tmp_path / "exits")) == 4  # two lost holds, then its two attempts
    (tmp_path / "go").touch()
    assert [run.result(PATIENCE) for run in neighbours] == [0, 1]
    assert [step.attempts for run in neighbours for step in run.steps()] == [1, 1]


def test_endless_workflow_code_stalls_and_loses_its_actor(engine, tmp_path):
    culprit = flows.spinner.start(tmp_path / "spinning")
    with pytest.raises(fr.RunStalled, match=r"engine_flows.py:\d+ in spinner"):
        culprit.result(PATIENCE)
    culprit.kill()
    until(lambda: not harness.is_running(int(marks(tmp_path / "spinning")[0][1])))
    assert flows.identity.run(1) == 1


def test_a_busy_actor_keeps_its_lease(engine, tmp_path):
    assert flows.busy.start(tmp_path / "busy", 4).result(PATIENCE) == 1


def test_a_paused_holder_is_replaced_and_then_commits_nothing(engine, tmp_path):
    run = flows.chain.start(tmp_path, 30, 10)
    until(lambda: completed(run) == 10)
    with paused(pid := harness.holder_pid(run)):
        (tmp_path / "go").touch()
        assert run.result(PATIENCE) == []
        history = run.history()
    until(lambda: not harness.is_running(pid))
    assert run.history() == history
    assert sum(int(index) > 10 and int(by) == pid for index, _, by in marks(tmp_path / "links")) <= DEPTH


def test_a_paused_log_actor_is_replaced(engine, tmp_path):
    run = flows.chain.start(tmp_path, 30, 10)
    until(lambda: completed(run) == 10)
    with paused(pid := harness.log_pid(engine)):
        (tmp_path / "go").touch()
        assert run.result(PATIENCE) == []
    assert harness.log_pid(engine) != pid
    assert repeated(tmp_path) == []


def test_a_paused_supervisor_is_replaced(engine, tmp_path):
    run = flows.held.start(tmp_path)
    holder = harness.holder_pid(run)
    with paused(harness.supervisor_pid(engine)):
        kill(holder)
        (tmp_path / "go").touch()
        assert run.result(PATIENCE) == "held"


def test_a_locked_store_costs_no_attempt_and_no_engine(engine, tmp_path):
    run = flows.chain.start(tmp_path, 30, 10, "once")
    until(lambda: len(marks(tmp_path / "links")) == 11)
    lease, log = engine.access.call(live_lease), fr.log_actor(run.id)
    with closing(sqlite3.connect(sqlite_path(engine.access.address.url), PATIENCE)) as other:
        other.execute("BEGIN IMMEDIATE")
        (tmp_path / "go").touch()
        until(lambda: "locked" in harness.describe(log)["trouble"])
        # As if the lock had been kept until the engine's lease ran out.
        expired = seal(msgspec.msgpack.encode(replace(lease, expires_at=1))).hex()
        other.execute("UPDATE forerun_meta SET value = ? WHERE id = 'engine'", (expired,))
        engine.transport.unlink()
        other.commit()
    assert run.result(PATIENCE) == []
    assert repeated(tmp_path) == []
    assert until(lambda: engine.access.call(live_lease)).engine == lease.engine


def test_a_message_before_its_hook_survives_a_new_engine(engine, tmp_path):
    run = flows.late_hook.start(tmp_path)
    run.send("inbox", "early")
    until(lambda: marks(tmp_path / "held"))
    pids = [*victims(engine, "all", run)]
    engine.stop(grace=0.2)  # The step is held at its gate, so any grace runs out.
    until(lambda: not any(map(harness.is_running, pids)))
    (tmp_path / "go").touch()
    run.send("inbox", "end")
    assert run.result(PATIENCE) == ["early"]


def test_a_steps_slot_outlives_no_killed_actor_and_is_never_shared(engine, tmp_path):
    first = flows.takes_turns.start(tmp_path, "a")
    until(lambda: marks(tmp_path / "entered"))
    others = [flows.takes_turns.start(tmp_path, name) for name in "bc"]
    until(lambda: all(run.status() == "waiting" for run in others))
    kill(harness.holder_pid(first), harness.log_pid(engine))
    assert until(lambda: marks(tmp_path / "entered")[1:]) == [("b1",)]
    (tmp_path / "go").touch()
    assert [run.result(PATIENCE) for run in (first, *others)] == [[f"{n}1", f"{n}2"] for n in "abc"]
    assert marks(tmp_path / "overlaps") == engine.access.open().query("SELECT id FROM tickets") == []
