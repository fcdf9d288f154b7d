"""What Ray's state API, logs and metrics endpoint show of an engine."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.request import Request, urlopen

import harness
import pytest
import watched_flows as flows
from harness import PATIENCE, Program, until
from paths import ROOT
from prometheus_client.parser import text_string_to_metric_families

import forerun as fr
from forerun.actors.telemetry.metrics import CATALOGUE
from forerun.actors.telemetry.monitor import SHOWN_HOLDS

DOCS = ROOT / "docs"


@pytest.fixture(scope="module")
def engine_settings():
    return {"pool_size": 1}


@pytest.fixture(scope="module")
def worked(engine, tmp_path_factory):
    """Moves every metric. Ray reports them only every 10 s, which the other tests fill."""
    flows.busy.options(id="busy 5%").run()
    run = flows.slow.start(tmp_path_factory.mktemp("gate") / "never")
    harness.holder_pid(run)
    run.kill()


@pytest.fixture(scope="module")
def listed(shared_ray, engine):
    from ray.util import state

    def ask(kind, **filters):
        with suppress(OSError, state.exception.RayStateApiException):  # the dashboard starts late
            wanted = [(name, "=", value) for name, value in filters.items()]
            return getattr(state, f"list_{kind}")(
                shared_ray, wanted, raise_on_missing_output=False, detail=True
            )
        return []

    return ask


def test_actors_have_telling_names(engine, worked, listed):
    def reprs():
        found = {
            each.name: each.repr_name
            for each in listed("actors", ray_namespace=engine.transport.address.engine)
        }
        return all(found.values()) and found

    found = until(reprs)
    assert found["log-0"] == "Forerun log 1 of 1"
    assert found["supervisor"] == "Forerun supervisor"
    assert found["router-llm"] == "Forerun router of llm"
    assert "Forerun candidate up of llm" in found.values()
    assert any(name.startswith("runs-") and "shared runs" in text for name, text in found.items())


def test_a_long_hold_is_a_task_under_its_workflow_and_id(engine, listed, tmp_path):
    run = flows.slow.options(id="order-17").start(tmp_path / "go")
    until(lambda: listed("tasks", name="slow order-17", state="RUNNING"))
    (tmp_path / "go").touch()
    run.result(PATIENCE)
    assert len(until(lambda: listed("tasks", name="slow order-17", state="FINISHED"))) == 1


def log_of(listed, class_name):
    import ray
    from ray.util.state import get_log

    address = ray.get_runtime_context().gcs_address
    actors = listed("actors", class_name=class_name, state="ALIVE")
    return "".join(part for each in actors for part in get_log(address, actor_id=each.actor_id, suffix="err"))


def test_a_step_s_log_line_names_its_run_and_step(shared_ray, worked, listed):
    text = log_of(listed, "RunActor")
    step = fr.get_run("busy 5%").steps()[-1].id
    assert text.count(f"[run 'busy 5%' step {step}] 100% in in threaded\n") == 1


def test_the_agent_leaves_ray_s_usual_port_to_others(shared_ray):
    import ray

    assert ray.nodes()[0]["DashboardAgentListenPort"] not in (-1, 0, 52365)


def test_another_driver_calls_the_router(engine, worked, tmp_path):
    import ray

    code = f"""
        import forerun as fr, logging, ray, watched_flows as flows
        from containment import contained

        with contained():
            ray.init({ray.get_runtime_context().gcs_address!r}, logging_level=logging.ERROR)
            fr.init({engine.access.address.url!r})
            print(ray.get(fr.router(flows.llm).actor().health.remote())["down"].streak)
    """
    with Program(tmp_path, harness.script(tmp_path, code), HOME=str(tmp_path.home())) as program:
        assert program.output() == "1\n"


def scrape(engine):
    """Finds the node as Prometheus does."""
    import ray

    session = Path(ray._private.worker._global_node.get_session_dir_path())
    (found,) = json.loads((session / "prom_metrics_service_discovery.json").read_text())
    token = os.environ.get("RAY_AUTH_TOKEN") or (Path.home() / ".ray" / "auth_token").read_text().strip()
    address = f"http://{found['targets'][0]}/metrics"
    with urlopen(Request(address, headers={"Authorization": f"Bearer {token}"})) as reply:
        ours = "\n".join(line for line in reply.read().decode().splitlines() if "ray_forerun_" in line)
        samples = [each for family in text_string_to_metric_families(ours) for each in family.samples]
        return [each for each in samples if each.labels["engine"] == engine.transport.address.engine]


def test_metrics_are_served_under_the_names_that_grafana_and_the_manual_use(engine, worked):
    def total(name, **labels):
        named = [each for each in samples if each.name == f"ray_forerun_{name}"]
        return sum(each.value for each in named if labels.items() <= each.labels.items())

    def complete():
        samples[:] = scrape(engine)
        has_all = all(
            any(each.name.startswith(f"ray_forerun_{name}") for each in samples) for name in CATALOGUE
        )
        return has_all and total("runs", status="cancelled") and total("circuit", state="open")

    samples = []
    until(complete)
    assert total("runs", status="cancelled") == total("fenced_writes_total") == 1
    assert total("runs", status="completed") in (1, 2)
    assert total("steps_total", step="threaded") == total("step_seconds_count", step="threaded") == 1
    assert total("steps_total", step=r"gr\xf6\xdfe") == 1
    assert total("drains_total") == 1
    assert total("inert_boundaries_total") >= 2
    assert total("circuit", key="down", state="open") == total("circuit", key="up", state="closed") == 1

    labels = {each.name: set(each.labels) for each in samples}
    panels = json.loads((DOCS / "grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    for query in queries:
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        for name, filters in re.findall(r"(ray_\w+)\{(.*?)\}", query):
            assert {*grouped, *re.findall(r"(\w+)[=!]", filters)} <= labels[name], query
    for name in CATALOGUE:
        assert f"ray_forerun_{name}" in " ".join(queries)
        assert f"`{name}" in (DOCS / "operations.md").read_text()


# These come last, since they would move the metrics above.


@pytest.fixture(scope="module")
def failed(engine):
    for run in (flows.doomed.options(id="order-9").start(), flows.fails_at_once.options(id="quick").start()):
        with pytest.raises(fr.RunFailed):
            run.result(PATIENCE)
    return [step.id for step in fr.get_run("order-9").steps()]


def test_what_failed_is_a_failed_task_with_its_error(failed, listed):
    errors = {
        f"shaky.complete order-9 (step {failed[0]}, candidate first)": "ProviderError: overloaded",
        f"charge order-9 (step {failed[-1]}, try 1)": "ValueError: declined by https://bank.test/pay?***",
        f"charge order-9 (step {failed[-1]}, try 2)": "in charge",
        "doomed order-9": "[run 'order-9'] doomed failed: ValueError: declined",
        "fails_at_once quick": "KeyError: 'at once'",
    }
    for name, error in errors.items():
        (task,) = until(lambda name=name: listed("tasks", name=name, state="FAILED"))
        assert error in task.error_message and "hunter2" not in task.error_message
        assert not listed("tasks", name=name, state="FINISHED")
    assert not listed("tasks", func_or_class_name="CandidateActor.serve")
    assert fr.get_run("order-9").steps()[-1].error.kind == "ValueError"


def test_a_failure_and_a_retry_are_each_one_line_in_an_actor_s_log(failed, listed):
    assert log_of(listed, "LogActor").count("[run 'order-9'] doomed failed: ValueError: declined") == 1
    assert log_of(listed, "RunActor").count(f"[run 'order-9' step {failed[-1]}] try 1 of charge failed") == 1


def test_a_candidate_s_lines_name_its_caller(failed, listed):
    assert f"[run 'order-9' step {failed[0]} candidate first] about to fail\n" in log_of(
        listed, "CandidateActor"
    )


def test_an_actor_says_how_many_runs_it_does_not_show(engine, failed, listed, tmp_path):
    def running():
        # Other tests kill their actors on this Ray, which can leave those actors' tasks shown as running.
        ours = {each.actor_id for each in listed("actors", ray_namespace=engine.transport.address.engine)}
        return [each.name for each in listed("tasks", state="RUNNING") if each.actor_id in ours]

    runs = flows.slow.start_many([(tmp_path / "go",)] * (SHOWN_HOLDS + 3))
    until(lambda: any(name.startswith("Forerun: 3 more runs not shown") for name in running()))
    until(lambda: sum(name.startswith("slow ") for name in running()) == SHOWN_HOLDS)
    (tmp_path / "go").touch()
    for run in runs:
        run.result(PATIENCE)
    until(lambda: running() == ["Forerun runs: 2 failed, 0 stalled, 0 waiting"])


def test_a_run_that_can_t_be_imported_stalls_and_its_handler_from_another_module_runs(
    engine, listed, tmp_path
):
    (tmp_path / "shop.py").write_text(
        "import sys, forerun as fr\n"
        "assert sys.argv[0].endswith('app.py'), 'only here'\n"
        "@fr.workflow\n"
        "async def order(): pass\n"
    )
    (tmp_path / "alerts.py").write_text(
        "import forerun as fr\n"
        "@fr.workflow\n"
        "async def alert(run_id): return await (await fr.get_run.aio(run_id)).info.aio()\n"
    )
    code = f"""
        import forerun as fr, alerts, shop

        if __name__ == "__main__":
            fr.init({engine.access.address.url!r}, start_engine=False)
            shop.order.options(id="unloadable", on_failure=alerts.alert).start()
    """
    with Program(tmp_path, harness.script(tmp_path, code)) as program:
        program.output()
    (handler,) = until(lambda: fr.list_runs(parent="unloadable"))
    info = handler.result(PATIENCE)
    assert info.status == "stalled" and "only here" in info.detail
    (task,) = until(lambda: listed("tasks", name="order unloadable", state="FAILED"))
    assert "order is stalled: AssertionError: only here" in task.error_message
