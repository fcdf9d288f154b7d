"""Programs that submit to a cluster of two nodes. The second acts as another machine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import cluster_programs as programs
import pytest
from harness import Program, mark, marks, script, until
from paths import SUPPORT

import forerun as fr
from forerun.storage.admin.lease import live_lease
from forerun.storage.admin.queries import get_run


class Cluster:
    def __init__(self, process):
        self._process = process
        self.environment = self.call("start", dashboard=True)
        self.call("add", resources={"far": 1}, another_machine=True)

    def call(self, method, *args, **kwargs):
        print(json.dumps([method, args, kwargs]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def program(self, folder, *args, **environment):
        return Program(folder, *args, **{**self.environment, **environment})

    def run(self, folder, *args, **environment):
        with self.program(folder, *args, **environment) as program:
            assert program.wait() == 0, program.out + program.err
            return program.out


@pytest.fixture(scope="module")
def cluster():
    command = [sys.executable, str(SUPPORT / "clusters.py")]
    environment = {**os.environ, "PYTHONPATH": str(SUPPORT)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        yield Cluster(process)


def app(folder, source):
    folder.mkdir(exist_ok=True)
    script(folder, programs.FLOWS, "flows.py")
    return script(folder, programs.HEAD + source)


def finish(store, run_id, word):
    """Through the store alone, so only an engine that is already there can do the work."""
    fr.shutdown()
    fr.init(store, start_engine=False)
    try:
        (run := fr.get_run(run_id)).send("inbox", word)
        return run.result(timeout=90)
    finally:
        fr.shutdown()


def forerun(cluster, folder, command, store, **environment):
    address = ["--address", cluster.environment["RAY_ADDRESS"]]
    arguments = ["-m", "forerun", command, "--store", store, "--json", *address]
    return json.loads(cluster.run(folder, *arguments, RAY_ADDRESS="", **environment))


def test_two_stores_engines_outlive_their_submitters(cluster, tmp_path, postgres_url):
    stores = {"one": f"sqlite:///{tmp_path}/one.db", "two": postgres_url}
    engine = forerun(cluster, tmp_path, "up", stores["one"])
    assert (engine["private"], engine["dashboard"]) == (False, cluster.call("dashboard"))
    for name, store in stores.items():
        cluster.run(
            tmp_path / name, app(tmp_path / name, programs.SUBMIT_AND_LEAVE), name, FORERUN_STORE=store
        )
    assert finish(stores["one"], "same", "!") == "ONE!"
    assert forerun(cluster, tmp_path, "down", stores["one"]) == {"stopped": True}
    assert finish(stores["two"], "same", "?") == "TWO?"
    assert forerun(cluster, tmp_path, "down", stores["two"]) == {"stopped": True}


def test_remote_steps_reuse_their_worker_after_the_engine_s_starter_has_exited(cluster, tmp_path):
    store = f"sqlite:///{tmp_path}/reuse.db"
    forerun(cluster, tmp_path, "up", store, KEY="of up")
    source = app(tmp_path, programs.REUSED_WORKERS)
    assert "done" in cluster.run(tmp_path, source, FORERUN_STORE=store, KEY="of the program")


def test_tasks_and_actors_on_another_machine_use_the_submitter_s_store(cluster, tmp_path):
    assert "done" in cluster.run(tmp_path, app(tmp_path, programs.FROM_TASKS))


def test_a_holder_on_another_machine_reads_a_sqlite_store_through_its_log_actor(cluster, tmp_path):
    assert "done" in cluster.run(tmp_path, app(tmp_path, programs.FAR_HOLDER))


def test_a_serve_deployment_starts_runs(cluster, tmp_path):
    assert "done" in cluster.run(tmp_path, app(tmp_path, programs.FROM_SERVE), f"sqlite:///{tmp_path}/a.db")


def test_a_job_s_engine_outlives_it(cluster, tmp_path):
    store, folder = f"sqlite:///{tmp_path}/job.db", tmp_path / "job"
    job = ["--working-dir", folder, "--", sys.executable, app(folder, programs.JOB), store]
    ray = Path(sys.executable).with_name("ray")
    output = cluster.run(tmp_path, ray, "job", "submit", *job, RAY_ADDRESS=cluster.call("dashboard"))
    assert "no default store" in output
    assert finish(store, "job", "done") == "JOB DONE"
    forerun(cluster, tmp_path, "down", store)


def test_each_job_s_steps_have_that_job_s_runtime_env_and_no_other(cluster, tmp_path, connect):
    store, ray = f"sqlite:///{tmp_path}/jobs.db", Path(sys.executable).with_name("ray")

    def submit(name, run_id):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        script(folder, name, "data.txt")
        variables = json.dumps({"env_vars": {"KEY": f"key of {name}", f"ONLY_{name}": "1"}})
        options = ["--working-dir", folder, "--runtime-env-json", variables]
        job = [sys.executable, script(folder, programs.JOB_WITH_SECRETS), store, run_id]
        cluster.run(
            tmp_path, ray, "job", "submit", *options, "--", *job, RAY_ADDRESS=cluster.call("dashboard")
        )

    def seen_by(name):
        return [(f"key of {name}", [f"ONLY_{name}"], name)] * 3

    submit("A", "a")
    submit("B", "b")
    assert not any(b"key of" in file.read_bytes() for file in tmp_path.glob("jobs.db*"))
    assert finish(store, "b", "") == seen_by("B")
    assert finish(store, "a", "") == seen_by("A")

    forerun(cluster, tmp_path, "down", store)
    forerun(cluster, tmp_path, "up", store)
    with pytest.raises(fr.RunStalled, match="the runtime_env of the Ray job that started it"):
        finish(store, "b-later", "")
    submit("B", "again")
    assert finish(store, "again", "") == seen_by("B")
    until(lambda: get_run(connect(store), "b-later").status == "completed")
    forerun(cluster, tmp_path, "down", store)


def test_a_cluster_s_store_gets_no_private_ray_unasked(cluster, tmp_path, postgres_url, connect):
    forerun(cluster, tmp_path, "up", postgres_url, KEY="production")
    forerun(cluster, tmp_path, "down", postgres_url)
    with Program(tmp_path, "-m", "forerun", "up", "--store", postgres_url) as up:
        assert up.wait() != 0 and "--address" in up.err
    with Program(tmp_path, script(tmp_path, programs.OUTSIDER), postgres_url, KEY="laptop") as outsider:
        outsider.until(lambda: "No engine is running" in outsider.err)
        assert live_lease(connect(postgres_url)) is None
        forerun(cluster, tmp_path, "up", postgres_url, KEY="production")
        assert (outsider.wait(), outsider.out) == (0, "production\n")
    forerun(cluster, tmp_path, "down", postgres_url)


def test_a_worker_node_commits_through_a_log_actor_that_ends_with_its_last_run_actor(
    cluster, tmp_path, postgres_url
):
    assert "done" in cluster.run(tmp_path, app(tmp_path, programs.ON_A_NODE_S_LOG), postgres_url)


def test_runs_leave_a_node_that_has_lost_the_store_as_their_bodies_end(cluster, tmp_path, postgres_url):
    assert "done" in cluster.run(tmp_path, app(tmp_path, programs.CUT_OFF), postgres_url)


def test_a_draining_node_hands_its_runs_over(cluster, tmp_path):
    node = cluster.call("add", resources={"spot": 1})
    with cluster.program(tmp_path, app(tmp_path, programs.DRAINED), node) as program:
        program.until(lambda: "paying" in program.out)
        cluster.call("drain", node)
        assert program.wait() == 0, program.out + program.err
    cluster.call("kill", node)
    assert len(marks(tmp_path / "payments")) == len(set(marks(tmp_path / "payments")))


def test_a_busy_pool_asks_for_a_node_fills_it_and_leaves_it_idle(cluster, tmp_path):
    with cluster.program(tmp_path, app(tmp_path, programs.GROW_AND_SHRINK)) as program:
        program.until(lambda: "wants a node" in program.out)
        mark(tmp_path / "added", cluster.call("add"))
        assert program.wait() == 0, program.out + program.err


def test_runs_that_are_under_way_spread_to_a_node_that_joins(cluster, tmp_path, postgres_url):
    with cluster.program(tmp_path, app(tmp_path, programs.SPREADING), postgres_url) as program:
        program.until(lambda: "under way" in program.out)
        mark(tmp_path / "added", node := cluster.call("add"))
        assert program.wait() == 0, program.out + program.err
    cluster.call("kill", node)
    assert len(marks(tmp_path / "paces")) == len(set(marks(tmp_path / "paces")))


def test_only_a_sqlite_engine_is_tied_to_the_submitter_s_node(cluster, tmp_path, postgres_url):
    node = cluster.call("add", resources={"doomed": 1})
    with cluster.program(
        tmp_path, app(tmp_path, programs.LOSE_THE_STORE_S_NODE), postgres_url, node
    ) as program:
        program.until(lambda: "ready" in program.out)
        cluster.call("kill", node)
        mark(tmp_path / "killed", node)
        assert program.wait() == 0, program.out + program.err
