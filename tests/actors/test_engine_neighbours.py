"""On a real shared actor, one run can delay the others, and changes none of their outcomes."""

import harness
import neighbour_flows as flows
import pytest
from harness import PATIENCE, kill, marks, paused, until

import forerun as fr
from forerun.storage.admin.queries import get_run


@pytest.fixture(scope="module")
def engine_settings():
    return {"stuck_after": 0.5, "pool_size": 1}


def paying(folder, *ways):
    runs = [flows.checkout.start(folder, how) for how in ways]
    until(lambda: len(marks(folder / "payments")) == len(ways))
    (pid,) = {int(pid) for _, pid in marks(folder / "payments")}
    return runs, pid


def assert_paid_once(folder, runs):
    assert [run.result(PATIENCE) for run in runs] == ["paid"] * len(runs)
    assert sorted(id for id, _ in marks(folder / "payments")) == sorted(run.id for run in runs)


def test_a_blocking_step_only_delays_the_bodies_beside_it(engine, tmp_path):
    runs, pid = paying(tmp_path, "thread", "once", "plain")
    culprit = flows.culprit.start(tmp_path, "block")
    until(lambda: marks(tmp_path / "blocking") == [(str(pid),)])
    assert flows.where.run() != pid
    until(lambda: "the async step blocks blocks" in engine.access.call(get_run, culprit.id).detail)
    (tmp_path / "go").touch()
    assert runs[0].result(PATIENCE) == "paid"  # A thread's result is committed during the block.
    (tmp_path / "unblock").touch()
    assert_paid_once(tmp_path, runs)
    culprit.result(PATIENCE)
    assert len(marks(tmp_path / "blocking")) == 1
    until(lambda: not harness.is_running(pid))


def test_a_block_in_a_subtask_times_out_and_is_ended_if_it_never_stops(engine, tmp_path):
    (neighbour,), pid = paying(tmp_path, "once")
    with pytest.raises(fr.RunFailed, match="StepTimeout"):
        flows.culprit.start(tmp_path, "subtask").result(PATIENCE)
    with pytest.raises(fr.RunFailed, match="StepCrashed"):
        neighbour.result(PATIENCE)
    assert not harness.is_running(pid)  # So the crashed body can't act any more.


def test_an_exit_in_a_subtask_fails_only_its_step(engine, tmp_path):
    runs, pid = paying(tmp_path, "once")
    with pytest.raises(fr.RunFailed, match=r"exits_in_a_subtask raised SystemExit\(2\)"):
        flows.culprit.start(tmp_path, "exit").result(PATIENCE)
    (tmp_path / "go").touch()
    assert_paid_once(tmp_path, runs)
    assert flows.where.run() == pid


def test_endless_workflow_code_is_stopped_without_crashing_its_neighbours(engine, tmp_path):
    runs, _ = paying(tmp_path, "once", "thread")
    culprit = flows.spinner.start()
    with pytest.raises(fr.RunStalled, match=r"neighbour_flows.py:\d+ in spinner"):
        culprit.result(PATIENCE)
    culprit.kill()
    (tmp_path / "go").touch()
    assert_paid_once(tmp_path, runs)


def test_an_actor_full_of_hung_threads_is_replaced(engine):
    pid, errors = flows.leaker.run(1100)
    assert errors == {"StepTimeout"}
    until(lambda: not harness.is_running(pid))
    assert flows.where.run() != pid


@pytest.mark.parametrize("early", [False, True], ids=["ordinary", "speculative"])
def test_a_crash_takes_back_no_result_that_an_effect_rests_on(engine, tmp_path, early):
    text = flows.author.run(tmp_path, early)
    first, second = marks(tmp_path / "published")
    assert first == second and first[1] == text


def test_a_speculative_step_that_blocks_holds_back_no_commit(engine, tmp_path):
    run = flows.effect_then_block.start(tmp_path)
    until(lambda: marks(tmp_path / "blocking"))
    until(lambda: [step.status for step in run.steps()] == ["completed", "running"])
    (tmp_path / "unblock").touch()
    run.result(PATIENCE)


@pytest.mark.parametrize("remote", [False, True], ids=["inline", "remote"])
def test_a_speculative_step_sends_nothing_that_a_crash_takes_back(engine, tmp_path, remote):
    receiver = flows.receiver.start()
    run = flows.sender.start(tmp_path, receiver, remote)
    until(run.steps)
    ((holder,),) = marks(tmp_path / "drafting")
    with paused(log := harness.log_pid(engine)):
        (tmp_path / "go").touch()
        until(lambda: marks(tmp_path / "sending"))
        kill(int(holder), log)
    text = run.result(PATIENCE)
    receiver.send("inbox", "end")
    assert receiver.result(PATIENCE) == [text]
    assert marks(tmp_path / "sending")[0] != (text,)
