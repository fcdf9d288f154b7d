"""A local Ray that belongs to one program: quiet, on loopback only, and gone when the program is."""

import atexit
import importlib
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from forerun.actors import ray_host
from forerun.actors.telemetry.switch import flush_run_actors
from forerun.actors.worker_output import WorkerOutput
from forerun.storage.errors import EngineError

_lock = threading.RLock()
_running: ExitStack | None = None
_output: WorkerOutput | None = None
_host_process: subprocess.Popen[bytes] | None = None


def prepare() -> None:
    """Call before joining any cluster. Under `uv run`, Ray would rebuild the environment for each worker."""
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    if constants := sys.modules.get("ray._private.ray_constants"):
        wanted = constants.env_bool("RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
        vars(constants)["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = wanted


def forbid_auto_start() -> None:
    """Ray disconnects a worker as it ends. A late call from one of our threads would then start a Ray."""
    vars(importlib.import_module("ray._private.auto_init_hook"))["enable_auto_connect"] = False


@contextmanager
def contained() -> Iterator[None]:
    """Keeps a Ray that is started inside, such as a `ray.cluster_utils.Cluster`, on this machine.

    `HOME` is a scratch folder meanwhile, also for that Ray's workers.
    """
    with (
        tempfile.TemporaryDirectory(prefix="forerun-ray-") as scratch,
        _local_driver(),
        _restored(*(settings := ray_host.containment(Path(scratch)))),
    ):
        os.environ.update(settings)
        yield


def start(*, dashboard: bool = True, num_cpus: int | None = None) -> str | None:
    """Starts the private Ray and joins it. Returns the dashboard's URL, which answers a few seconds later."""
    global _running, _output, _host_process
    with _lock, ExitStack() as stack:
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            raise EngineError("This program has already joined a Ray cluster, so it can't start its own.")
        stop()
        host = stack.enter_context(_host(dashboard, num_cpus))
        stack.enter_context(_local_driver())  # Imports Ray while the host is starting.
        stack.enter_context(_overridden("ray._private.worker", _worker_logs_enabled=False))
        started = _reply(host)
        _output = WorkerOutput(started["logs"])
        stack.callback(_output.close)
        stack.enter_context(_joined(started["address"]))
        _running, _host_process = stack.pop_all(), host
        atexit.register(stop)
        url: str | None = started["dashboard"]
        return url


def stop() -> None:
    """Leaves the private Ray and ends all its processes. Does nothing if there is none."""
    global _running, _output
    with _lock:
        running, _running, _output = _running, None, None
        if running:
            atexit.unregister(stop)
            with running:
                if not _host_process or _host_process.poll() is None:
                    flush_run_actors()


def has_died() -> bool:
    """Whether the private Ray has lost a process that it can't do without, as to the OOM killer."""
    return bool(_running and _host_process and _host_process.poll() is not None)


def flush_output() -> None:
    """Shows now the lines that steps have printed so far. They otherwise appear within 0.1 s."""
    if output := _output:
        output.flush_early()


def _disown() -> None:
    """A forked child must not stop its parent's Ray when it exits."""
    global _lock, _running, _output
    _inherited.append(_running)  # Collecting it would run its clean-up.
    _lock, _running, _output = threading.RLock(), None, None


_inherited: list[ExitStack | None] = []
os.register_at_fork(after_in_child=_disown)


@contextmanager
def _host(dashboard: bool, num_cpus: int | None) -> Iterator[subprocess.Popen[bytes]]:
    scratch, owner = tempfile.mkdtemp(prefix="forerun-ray-"), os.getpid()
    settings = {"program": owner, "scratch": scratch, "dashboard": dashboard, "num_cpus": num_cpus}
    with subprocess.Popen(
        [sys.executable, "-P", ray_host.__file__, json.dumps(settings)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as host:
        try:
            yield host
        finally:
            if os.getpid() == owner:
                ray_host.end_session(host.pid)
                shutil.rmtree(scratch, ignore_errors=True)


def _reply(host: subprocess.Popen[bytes]) -> dict[str, Any]:
    assert host.stdout
    text = host.stdout.read()
    reply: dict[str, Any] = json.loads(text) if text else {"error": f"it exited with status {host.wait()}"}
    if "error" in reply:
        raise EngineError(f"The private Ray could not start: {reply['error']}")
    return reply


@contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    on_terminate, owner = signal.getsignal(signal.SIGTERM), os.getpid()
    try:
        # Ray's own handler would print a native stack trace on SIGTERM.
        with (
            _overridden("ray._private.ray_constants", RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True),
            _restored("PYTHONBREAKPOINT"),
        ):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        with suppress(ValueError, TypeError):  # Off the main thread, Ray couldn't replace it either.
            signal.signal(signal.SIGTERM, on_terminate)
        yield
    finally:
        if os.getpid() == owner:
            ray.shutdown()


@contextmanager
def _local_driver() -> Iterator[None]:
    """Ray reads these two settings from the environment once, and the user may have imported it already."""
    with _overridden(
        "ray._private.ray_constants", ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False
    ):
        yield


@contextmanager
def _overridden(module: str, **values: object) -> Iterator[None]:
    with _restored("RAY_CLIENT_MODE"):  # Importing Ray sets it.
        settings = vars(importlib.import_module(module))
    before = {name: settings[name] for name in values}
    settings.update(values)
    try:
        yield
    finally:
        settings.update(before)


@contextmanager
def _restored(*variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
