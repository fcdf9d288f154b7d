"""What an operator does after a failure or to ship a fix, in the testing kit and on real actors."""

import json

import pytest
import repair_flows as flows
import repair_flows_v2 as v2
from harness import PATIENCE, holder_pid, kill, marks, until

import forerun as fr
from forerun.storage.model import events as ev
from forerun.views import export, reports


@pytest.fixture(params=["local", "engine"], autouse=True)
def client(request):
    return request.getfixturevalue(request.param)


def failed(folder, start, *broken):
    for name in broken:
        (folder / f"broken-{name}").touch()
    run = start()
    with pytest.raises(fr.RunFailed):
        run.result(PATIENCE)
    for name in broken:
        (folder / f"broken-{name}").unlink()
    return run


def effects(folder):
    return [name for name, _ in marks(folder / "effects")]


def keys(folder, name):
    return [key for each, key in marks(folder / "tries") if each == name]


def test_a_retry_keeps_the_id_the_keys_and_the_failure(client, tmp_path):
    run = failed(tmp_path, lambda: flows.chain.start(tmp_path, "abc"), "b")
    assert run in fr.list_runs("failed")
    run.retry()
    run.retry()
    assert run.result(PATIENCE) == effects(tmp_path) == ["a", "b", "c"]
    run.retry()
    first, second = keys(tmp_path, "b")
    assert (first, run.status(), run in fr.list_runs("failed")) == (second, "completed", False)
    kinds = [type(each) for each in run.history() if not isinstance(each, ev.StepStarted | ev.SetAside)]
    assert kinds[2:] == [ev.StepFailed, ev.Failed, ev.Retried, *[ev.StepCompleted] * 2, ev.Completed]
    assert [(step.status, bool(step.error)) for step in run.steps()][1] == ("completed", True)
    fr.testing.replay(flows.chain, json.dumps(client.access.call(export.export, run.id)))


def test_a_compensation_is_named_and_never_hidden(tmp_path):
    run = failed(tmp_path, lambda: flows.saga.start(tmp_path), "ship")
    before = run.history()
    for repair in (run.retry, run.fork, flows.saga.fork_failed):
        with pytest.raises(fr.RepairRefused, match=r"refund \(step 3\)"):
            repair()
    assert (run.history(), effects(tmp_path)) == (before, ["charge", "refund"])
    run.retry(force=True)
    assert run.result(PATIENCE) == "shipped"
    assert effects(tmp_path) == ["charge", "refund", "ship", "shipped"]
    assert keys(tmp_path, "refund") != keys(tmp_path, "shipped"), "both are at position 3"
    assert [step.name for step in run.steps()] == ["act", "act", "refund", "act"]


@pytest.mark.parametrize("verb", ["retry", "fork"])
def test_items_that_a_semaphore_let_through_are_kept(client, tmp_path, verb):
    source = failed(tmp_path, lambda: flows.batch.start(tmp_path, 100), "3")
    run = getattr(source, verb)() or source
    assert run.result(PATIENCE) == [str(item) for item in range(100)]
    assert len(marks(tmp_path / "tries")) == 101
    assert len(set(keys(tmp_path, "3"))) == (1 if verb == "retry" else 2)
    shown = client.access.call(reports.detail, source.id)
    assert [each["id"] for each in shown["forks"]] == ([] if verb == "retry" else [run.id])
    fr.testing.replay(flows.batch, run.history())


@pytest.mark.parametrize("verb", ["retry", "fork"])
@pytest.mark.parametrize("named", [False, True])
def test_failed_children_go_on_from_their_failure(tmp_path, verb, named):
    source = failed(
        tmp_path, lambda: flows.tree.start(tmp_path, 3, tmp_path.name if named else None), "after0"
    )
    runs = len(fr.list_runs(workflow=flows.tree))
    run = getattr(source, verb)() or source
    assert run.result(PATIENCE) == ["after0", "after1", "after2", "after3"]
    assert len(effects(tmp_path)) == len(set(effects(tmp_path))) == 8
    assert len(fr.list_runs(workflow=flows.tree)) - runs == (0 if verb == "retry" else 4)


def test_a_handled_failure_stays_and_a_retry_may_fail_again(tmp_path):
    run = failed(tmp_path, lambda: flows.tolerant.start(tmp_path), "optional", "a")
    failed(tmp_path, lambda: run.retry() or run, "a")
    failed(tmp_path, lambda: run.retry() or run, "b")
    run.retry()
    assert run.result(PATIENCE) == effects(tmp_path) == ["a", "b"]
    tries = {name: keys(tmp_path, name) for name in ("optional", "a", "b")}
    assert [(len(each), len(set(each))) for each in tries.values()] == [(1, 1), (3, 1), (2, 1)]


def test_an_at_most_once_step_of_a_killed_run_needs_force(tmp_path):
    (tmp_path / "slow-pay").touch()
    run = flows.pays.start(tmp_path)
    until(lambda: keys(tmp_path, "pay"))
    run.kill()
    with pytest.raises(fr.RepairRefused, match=r"pay \(step 1\), which must run at most once"):
        run.retry()
    (tmp_path / "slow-pay").unlink()
    run.retry(force=True)
    assert run.result(PATIENCE) == "pay"


@pytest.mark.parametrize("client", ["engine"], indirect=True)
def test_an_at_most_once_step_that_crashed_needs_force(client, tmp_path):
    (tmp_path / "slow-pay").touch()
    run = flows.pays.options(dedicated=True).start(tmp_path)
    until(lambda: keys(tmp_path, "pay"))
    kill(holder_pid(run))
    with pytest.raises(fr.RunFailed, match="StepCrashed"):
        run.result(PATIENCE)
    with pytest.raises(fr.RepairRefused, match="at most once"):
        run.retry()
    (tmp_path / "go").touch()
    run.retry(force=True)
    assert (run.result(PATIENCE), len(set(keys(tmp_path, "pay")))) == ("pay", 1)


def test_an_upgrade_lets_a_body_in_flight_finish(tmp_path):
    (tmp_path / "slow-pay").touch()
    run = flows.pays.start(tmp_path)
    until(lambda: keys(tmp_path, "pay"))
    run.upgrade(flows.pays_and_thanks)
    (tmp_path / "go").touch()
    assert run.result(PATIENCE) == effects(tmp_path) == ["pay", "thanks"]


def test_a_new_prompt_argument_and_step_reach_open_conversations(tmp_path):
    runs = flows.chat.start_many([(tmp_path,)] * 50)
    for run in runs:
        run.send("say", "a")
        run.send("say", "b")
    for run in runs:
        until(lambda: len(run.steps()) == 2 and run.status() == "waiting")  # noqa: B023
        with pytest.raises(fr.Divergence, match="`prompt`, `tone` differ"):
            run.upgrade(flows.corrected_chat)
        run.upgrade(flows.corrected_chat, check_arguments=False)
        run.send("say", "c")
    until(lambda: len(effects(tmp_path)) == 50 and runs[0].status() == "waiting")
    runs[0].upgrade(flows.corrected_chat)
    for run in runs:
        run.send("say", "bye")
        assert run.result(PATIENCE) == ["Be breif/plain: a", "Be breif/plain: b", "Be brief/warm: c"]
    assert effects(tmp_path) == ["moderate-c"] * 50
    fr.testing.replay(flows.corrected_chat, runs[1].history())


def test_an_upgrade_moves_children_too_or_nothing(tmp_path):
    run = flows.manager.start(tmp_path)
    until(lambda: effects(tmp_path))
    child = fr.get_run(tmp_path.name)
    until(lambda: child.status() == run.status() == "waiting")
    with pytest.raises(fr.Divergence, match=rf"{child.id}.*`args\[2\]` differs"):
        run.upgrade(v2.manager)
    assert not any(isinstance(each, ev.Upgraded) for each in (*run.history(), *child.history()))
    run.upgrade(v2.manager, check_arguments=False)
    child.send("go", 1)
    assert (run.result(PATIENCE), effects(tmp_path)) == (["greet", 1, "v2", "v2"], ["greet"])
