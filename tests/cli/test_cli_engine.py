"""The commands that run workflows, on real Ray."""

import json
import os
import pty
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import cli_flows as flows
import pytest
import ray
from click.testing import CliRunner
from paths import ROOT

import forerun as fr
from forerun.cli import main

FLOWS = flows.__file__
SAGA = ROOT / "examples" / "order_saga.py"


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    fr.shutdown()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def forerun(*words, code=0):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@contextmanager
def launched(*words, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    with subprocess.Popen([sys.executable, "-m", "forerun", *words], text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def command_in(lines, name):
    start = f"forerun {name} "
    return next(shlex.split(line[line.index(start) :])[1:] for line in lines if start in line)


def job_of_supervisor(namespace):
    supervisor = ray.get_actor("supervisor", namespace)
    return supervisor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_job_id())


def test_an_engine_on_a_cluster_outlives_its_commands(shared_ray, monkeypatch):
    # Without an address, a Ray under this process is its own, and its engine ends with each command.
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    engine = json.loads(forerun("up", "--json").stdout)
    try:
        assert not engine["private"] and engine["job"] == ray.get(job_of_supervisor(engine["namespace"]))
        assert engine["job"] != ray.get_runtime_context().get_job_id()
        assert "private Ray" in forerun("up", "--dashboard-port", "8265", code=2).stderr
        again = forerun("up", "--pool-size", "1")
        assert ("already" in again.stdout, "keeps its settings" in again.stderr) == (True, True)
        assert forerun("run", f"{FLOWS}:twice", "21").stdout == "42\n"
        assert json.loads(forerun("run", f"{FLOWS}:family", "1", "--json").stdout)["result"] == [2, 4]
        assert forerun("run", f"{FLOWS}:echo", "a\x1b[2Jb").stdout == "a\\x1b[2Jb\n"
        run_id = forerun("run", f"{FLOWS}:listens", "--detach").stdout.strip()
        forerun("send", run_id, "it's due", "5")
        assert json.loads(forerun("show", run_id, "-f", "--json").stdout.splitlines()[-1])["result"] == 5
        failed = forerun("run", f"{FLOWS}:refuses", code=1)
        assert (failed.stdout, "ValueError: no" in failed.stderr) == ("", True)
    finally:
        assert json.loads(forerun("down", "--json").stdout) == {"stopped": True}
    assert "No engine" in forerun("down").stdout


def test_the_saga_survives_ctrl_c_and_is_approved_from_the_command_line():
    order = '{"id": "A-17", "item": "piano", "cents": 420000}'
    with launched("run", f"{SAGA}:place_order", order) as first:
        answer = command_in(first.stderr, "answer")
        assert "belongs to the program" in forerun("down", code=5).stderr
        first.send_signal(signal.SIGINT)
        farewell = first.stderr.read()
        assert (first.wait(), first.stdout.read()) == (130, "")
    assert "Traceback" not in farewell
    forerun(*answer)

    terminal, its_end = pty.openpty()
    with launched(*command_in(farewell.splitlines(), "run"), stderr=its_end) as second:
        assert (second.stdout.read(), second.wait()) == ("shipped\n", 0)
    shown = os.read(terminal, 1 << 16)
    os.close(terminal)
    os.close(its_end)
    assert b"\x1b[K" in shown
    assert (b"shipped 'piano'" in shown, b"charged" in shown) == (True, False)


def test_up_keeps_a_private_engine_until_down():
    run_id = forerun("run", f"{FLOWS}:twice", "4", "--detach").stdout.strip()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        with launched("up", "--dashboard-port", port) as refused:
            assert (f"can't have the port {port}" in refused.stderr.read(), refused.wait()) == (True, 5)
    with launched("up", "--dashboard-port", port) as up:
        assert f"in process {up.pid}" in up.stdout.readline()
        assert up.stdout.readline() == f"Dashboard: http://127.0.0.1:{port}\n"
        assert "token in" in up.stdout.readline()
        assert re.search(rf":{port}/#/jobs/\w{{8}}$", up.stdout.readline())
        forerun("show", run_id, "--follow")
        forerun("down")
        assert up.wait() == 0
    run = json.loads(forerun("show", run_id, "--json").stdout)
    assert (run["result"], run["engine"]) == (8, None)
