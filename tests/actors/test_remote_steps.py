"""Steps that ask for resources, as real Ray tasks."""

import importlib
import time

import harness
import numpy as np
import pytest
import remote_flows as flows
from harness import PATIENCE, is_running, marks, until

import forerun as fr
from forerun.views import reports


@pytest.fixture(scope="module")
def engine_settings():
    return {"pool_size": 1}


def result(name, *args):
    return flows.calls.start(name, *args).result(PATIENCE)


def failure(name, *args):
    with pytest.raises(fr.RunFailed) as caught:
        result(name, *args)
    return caught.value


def step_pid(folder, index=0):
    return int(until(lambda: marks(folder / "pids")[index:])[0][0])


def test_they_run_from_the_snapshot_in_reused_processes(engine):
    run = flows.repeats.start(20)
    pids, files, infos = zip(*run.result(PATIENCE), strict=True)
    actors = {each["pid"] for each in harness.run_actors(engine).values()}
    assert len(set(pids)) <= 4 and not actors & set(pids)
    assert all(file.startswith("/<snapshot ") for file in files)
    assert [(info.run_id, info.step_id) for info in infos] == [(run.id, step.id) for step in run.steps()]


def test_large_values(engine):
    assert result("doubled", b"ab" * 2_000_000) == b"ab" * 4_000_000


def test_large_parts_are_stored_once_and_outlast_the_objects_that_carried_them(engine):
    def stored():
        return engine.access.open().query("SELECT coalesce(sum(length(data)), 0) FROM blob_parts")[0][0]

    values, before = {"text": "x" * (8 << 20), "array": np.zeros(1 << 17)}, stored()
    run = flows.shares.start(values)
    until(lambda: run.status() == "waiting")
    harness.kill(*(each["pid"] for each in harness.run_actors(engine).values()))
    run.send("go", None)
    last = run.result(PATIENCE)
    assert (last["label"], last["array"].sum(), last["encoded"]) == ("last", 2, values["text"].encode())
    assert stored() - before < (8 + 3.5) * (1 << 20)  # the text, three arrays, and perhaps the code


def test_an_exception_is_retried_and_keeps_its_state(engine, tmp_path):
    failed = failure("refuses", tmp_path / "marks")
    assert (type(failed.cause), failed.cause.code) == (flows.Refusal, 7)
    assert type(failed.cause.__cause__) is KeyError
    assert "raise Refusal(7)" in failed.traceback
    assert marks(tmp_path / "marks") == [("1",), ("2",)]


def test_streams_attributes_and_client_calls(engine):
    run = flows.calls.start("talks", 3000)
    assert run.result(PATIENCE) == "running"
    assert [getattr(chunk, "value", chunk)[0] for chunk in run.stream()] == list(range(3001))
    assert [each.id for each in fr.list_runs(attributes={"said": "3000"})] == [run.id]


def test_a_route_makes_its_candidate_from_inside_one(engine, tmp_path):
    run = flows.shouts_beside_an_idle_worker.start(tmp_path / "marks")
    assert run.result(PATIENCE) == "HELLO"
    assert [(each["route"], each["outcome"]) for each in run.steps()[-1].trace] == [("shouters", "served")]


def test_an_abort_goes_both_ways(engine):
    assert list(flows.signals.start().result(PATIENCE)) == ["ready, so stop"] * 2


def test_a_cancelled_async_body_unwinds_before_the_workflow_hears(engine, tmp_path):
    run = flows.cleans_up.start("holds", tmp_path)
    step_pid(tmp_path)
    run.cancel()
    until(lambda: run.status() == "cancelled")
    assert marks(tmp_path / "marks") == [("body",), ("workflow",)]


@pytest.mark.parametrize("unheard", [False, True])
def test_a_cancelled_def_is_waited_for(engine, tmp_path, unheard):
    run = flows.cleans_up.start("blocks", tmp_path, unheard)
    step_pid(tmp_path)
    run.cancel()
    time.sleep(1)
    (tmp_path / "go").touch()
    until(lambda: run.status() == "cancelled")
    assert marks(tmp_path / "marks") == [("body",), ("workflow",)]


def test_a_request_that_fits_no_node_shows_and_can_be_withdrawn(engine, tmp_path):
    run = flows.cleans_up.start("fits_nowhere", tmp_path)

    def unmet():
        waits = engine.access.call(reports.detail, run.id)["waits"]
        return [wait["resources"] for wait in waits if wait["kind"] == "resources"]

    assert until(unmet) == [{"unobtainium": 1}]
    run.cancel()
    until(lambda: run.status() == "cancelled")
    assert marks(tmp_path / "marks") == [("workflow",)]
    fr.testing.replay(flows.cleans_up, run.history())


def test_a_timeout_does_not_count_the_wait_for_resources(engine, tmp_path):
    flows.calls.start("holds", tmp_path)
    step_pid(tmp_path)
    run = flows.calls.start("prompt")
    time.sleep(2.5)
    assert run.status() == "running"
    (tmp_path / "go").touch()
    assert run.result(PATIENCE) == "in time"


def test_a_timeout_ends_the_body(engine, tmp_path):
    assert type(failure("oversleeps", tmp_path / "marks").cause) is fr.StepTimeout
    assert marks(tmp_path / "marks") == [("unwound",)]
    assert type(failure("keeps_the_gil", tmp_path / "pids").cause) is fr.StepTimeout
    until(lambda: not is_running(step_pid(tmp_path)))


def test_a_dead_worker_is_a_failed_attempt(engine, tmp_path):
    once = flows.calls.start("dies", tmp_path / "once")
    assert result("dies_first", tmp_path / "keys") == "lived"
    first, second = marks(tmp_path / "keys")
    assert first == second
    with pytest.raises(fr.RunFailed) as caught:
        once.result(PATIENCE)
    assert type(caught.value.cause) is fr.StepCrashed
    assert marks(tmp_path / "once") == [("ran",)]


def test_runtime_envs(engine):
    assert result("flavour") == "mint"
    refused, missing = failure("malformed_env").cause, failure("missing_env").cause
    assert type(refused) is fr.DefinitionError and "env_vars" in str(refused)
    assert type(missing) is fr.EngineError and "code.zip" in str(missing)


def test_a_step_that_lost_its_name(engine):
    assert "top level of a module" in str(failure("hidden").cause)


def test_code_versions_do_not_share_a_process(engine, tmp_path, monkeypatch):
    source = """
        import forerun as fr

        @fr.step(num_cpus=1, retry=fr.Retry(attempts=1))
        def word():
            return "stored"

        @fr.workflow
        async def flow():
            return await word()
    """
    harness.script(tmp_path, source, "other_version.py")
    monkeypatch.syspath_prepend(tmp_path)
    flow = importlib.import_module("other_version").flow
    (tmp_path / "other_version.py").unlink()
    for _ in range(2):
        assert result("doubled", 2) == 4
        assert flow.start().result(PATIENCE) == "stored"


def test_the_task_ends_with_its_hold_or_its_holder(engine, tmp_path):
    run = flows.calls.start("blocks", tmp_path)
    first = step_pid(tmp_path)
    harness.kill(harness.holder_pid(run))
    until(lambda: not is_running(first), 30)
    second = step_pid(tmp_path, 1)
    run.kill()
    until(lambda: not is_running(second), 30)
    assert marks(tmp_path / "marks") == []


def test_local_functions_and_bound_methods_are_refused():
    for fn in (lambda: None, flows.ONCE.pause):
        with pytest.raises(fr.DefinitionError, match="top level of a module"):
            fr.step(num_cpus=1)(fn)


def test_the_testing_kit_runs_them_inline(local):
    assert result("doubled", 2) == 4
