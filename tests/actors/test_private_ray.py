"""The private Ray, started by real programs that have an empty home and none of Ray's settings."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from textwrap import dedent

import psutil
import pytest
from harness import until
from paths import SUPPORT

from forerun.actors.cluster.private import on_first_use, ray_node

PRELUDE = """
import json, os, signal, sys, threading, time, urllib.request
from forerun.actors.cluster.private import private_ray

def worker():
    import ray

    @ray.remote(num_cpus=0)
    class Worker:
        def environment(self): return os.environ["HOME"], os.environ["PYTHONHASHSEED"]
        def say(self): print("same\\nsame"); print("warning", file=sys.stderr); print("last", end="")
        def detach(self): os.system("sleep 600 &")

    return Worker.remote()
"""


@contextmanager
def program(tmp_path, body, *, wrapper=(), **env):
    (tmp_path / "home").mkdir(exist_ok=True)
    (tmp_path / "program.py").write_text(PRELUDE + dedent(body))
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with subprocess.Popen(
        [*wrapper, sys.executable, "program.py"],
        env={**inherited, "HOME": str(tmp_path / "home"), "PRIVATE_RAY_TEST": str(tmp_path), **env},
        cwd=tmp_path,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def rays_processes(process):
    """Once the program has said that it is ready."""
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    children = psutil.Process(process.pid).children(recursive=True)
    assert "raylet" in [child.name() for child in children]
    return children


def still_running(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if running(process)]


def test_is_quiet_and_leaves_the_program_as_it_was(tmp_path):
    body = """
        def state(): return dict(os.environ), *map(signal.getsignal, [signal.SIGINT, signal.SIGTERM])
        before = state()
        assert private_ray.start(dashboard=False, num_cpus=3) is None
        import ray
        assert state() == before and ray.cluster_resources()["CPU"] == 3
        actor, victim = worker(), worker()
        assert ray.get(actor.environment.remote()) == (os.environ["HOME"], "0")
        try: ray.get(victim.__ray_call__.remote(lambda _: os.kill(os.getpid(), signal.SIGKILL)))
        except ray.exceptions.RayActorError: pass
        try:
            print("ready", flush=True)
            time.sleep(120)
        except KeyboardInterrupt:
            time.sleep(0.5)
            ray.get(actor.say.remote())
    """
    with program(tmp_path, body) as process:
        children = rays_processes(process)
        os.killpg(process.pid, signal.SIGINT)  # What a terminal does on Ctrl-C.
        assert process.communicate(timeout=60) == ("same\nsame\nlast", "warning\n")
    assert process.returncode == 0
    assert not still_running(children)
    assert [path.name for path in (tmp_path / "home").rglob("*")] == [".ray", "auth_token"]


def test_outlives_its_thread_and_dies_with_the_program(tmp_path):
    body = """
        import psutil, ray
        thread = threading.Thread(target=private_ray.start, kwargs={"dashboard": False})
        thread.start()
        thread.join()
        ray.get(worker().detach.remote())
        sleeper = next(p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", "600"]
                       and p.environ().get("PRIVATE_RAY_TEST") == os.environ["PRIVATE_RAY_TEST"])
        if os.fork() == 0:  # Holds the program's pipes open, as a multiprocessing pool would.
            sys.stdin.read()
            os._exit(0)
        print("ready", sleeper.pid, sep="\\n", flush=True)
        time.sleep(120)
    """
    with program(tmp_path, body, PYTHONWARNINGS="ignore:This process") as process:
        children = [child for child in rays_processes(process) if os.getsid(child.pid) != process.pid]
        children.append(psutil.Process(int(process.stdout.readline())))
        process.kill()
        deadline = time.monotonic() + 30
        while still_running(children) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not still_running(children)
        assert process.communicate(timeout=60) == ("", "")


def tool(name):
    path = shutil.which(name)
    if not path and not os.environ.get("FORERUN_TEST_ALL"):
        pytest.skip(f"needs {name}")
    assert path, f"{name} is missing"
    return path


@contextmanager
def on_loopback_only(tmp_path):
    """Yields a command to run a program under, and then checks each address that its processes used."""
    trace = tmp_path / "trace"
    yield [tool("strace"), "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind", "-o", trace]
    calls = re.findall(r'(connect|bind)\(.*?port=htons\((\d+)\).*?"(.*?)"', trace.read_text())
    assert {"connect", "bind"} == {call[0] for call in calls}
    assert not {call for call in calls if call[2] not in ("127.0.0.1", "::1", "::ffff:127.0.0.1")}


def test_stays_on_this_machine_under_uv_with_ray_already_imported(tmp_path):
    body = """
        import psutil, ray

        def scripts():
            for child in psutil.Process().children(recursive=True):
                try: words, libraries = child.cmdline(), str(child.memory_maps())
                except psutil.Error: continue
                yield [os.path.basename(word) for word in words if word.endswith(".py")], libraries

        def running(name): return any(names == [name] for names, _ in scripts())
        def waiting():
            idle = [names for names, libraries in scripts() if "_raylet" not in libraries]
            return sorted(names[1] for names in idle if names[:1] == ["on_first_use.py"])

        url = private_ray.start()
        assert ray.get(worker().environment.remote())[1] == "0"
        assert not ray.get_runtime_context().runtime_env
        try: ray.get(worker().__ray_call__.remote(lambda _: os.kill(os.getpid(), signal.SIGKILL)))
        except ray.exceptions.RayActorError: time.sleep(3)  # Ray's agent would report that by now.
        assert waiting() == ["dashboard.py", "main.py"] and not running("monitor.py")
        page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()
        assert b"Ray Dashboard" in page and running("monitor.py")
        read = ray.remote(num_cpus=0, runtime_env={"env_vars": {"A": "b"}})(lambda: os.environ["A"])
        assert ray.get(read.remote()) == "b" and not waiting()
        time.sleep(1)
    """
    uv = [tool("uv"), "run", "--no-project", "--offline", "--no-cache", "--python", sys.executable]
    with on_loopback_only(tmp_path) as strace, program(tmp_path, body, wrapper=[*strace, *uv]) as process:
        assert process.communicate(timeout=170) == ("", "")
        assert process.returncode == 0


LATE_SERVER = """
import requests
from ray._common.usage import usage_lib

asked = []
requests.get = lambda url, **_: asked.append(url)  # Nothing is sent, whatever the outcome.
print(usage_lib.get_cluster_config_to_report("cleared away").cloud_provider, asked)
"""


@pytest.mark.parametrize(("is_visited", "said"), [(False, b""), (True, b"unknown []\n")])
def test_a_waiting_server_ends_with_its_parent_and_a_late_one_asks_no_cloud(tmp_path, is_visited, said):
    def visit():
        with socket.socket() as visitor:
            return visitor.connect_ex(address) == 0

    (server := tmp_path / "server.py").write_text(LATE_SERVER)
    address = ray_node.LOOPBACK, ray_node.reserve_port()
    command = [sys.executable, "-P", on_first_use.__file__, *map(str, address), "[]", server]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            if is_visited:
                until(visit)
                process.wait(60)
            assert (process.communicate(timeout=60)[0], process.returncode) == (said, 0)
        finally:
            process.kill()


def test_a_failed_start_says_why_and_a_later_one_works(tmp_path):
    body = """
        import psutil
        from forerun.errors import EngineError
        try: private_ray.start(num_cpus=-1)
        except EngineError as error: print(error)
        assert not psutil.Process().children()
        for _ in range(2):
            private_ray.start(dashboard=False)
            import ray
            ray.get(worker().environment.remote())
            private_ray.stop()
            assert not psutil.Process().children() and not ray.is_initialized()
    """
    with program(tmp_path, body) as process:
        out, err = process.communicate(timeout=170)
    assert (process.returncode, err) == (0, "")
    assert out.startswith("The private Ray could not start: ")


def test_contained_keeps_a_test_cluster_on_loopback(tmp_path):
    body = """
        import ray
        from harness import until
        from ray.cluster_utils import Cluster
        from containment import contained
        home = os.environ["HOME"]
        with contained():
            assert os.path.exists(os.path.expanduser("~/ray_bootstrap_config.yaml"))
            head = {"include_dashboard": False, "dashboard_port": None}
            cluster = Cluster(initialize_head=True, connect=True, head_node_args=head)
            log = cluster.head_node.get_logs_dir_path() + "/dashboard.log"
            until(lambda: "Usage reporting is disabled" in open(log).read())
            time.sleep(1)  # it would now say so to Ray's makers
            ray.shutdown()
            cluster.shutdown()
        assert os.environ["HOME"] == home and "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ
    """
    with (
        on_loopback_only(tmp_path) as strace,
        program(tmp_path, body, wrapper=strace, PYTHONPATH=str(SUPPORT)) as process,
    ):
        _, err = process.communicate(timeout=170)
        assert process.returncode == 0, err


@pytest.mark.parametrize(("env", "wanted"), [({}, "False"), ({"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "1"}, "True")])
def test_uv_s_hook_goes_off_after_the_import_unless_the_user_wants_it(tmp_path, env, wanted):
    body = """
        import ray
        from forerun.actors.cluster import ray_settings
        ray_settings.keep_environment()
        print(ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV, end="")
    """
    with program(tmp_path, body, **env) as process:
        assert process.communicate(timeout=60) == (wanted, "")
