"""A local Ray that belongs to one program: quiet, on loopback only, and gone when the program is."""

import atexit
import json
import logging
import os
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from forerun.actors.cluster import ray_settings
from forerun.actors.cluster.private import ray_host
from forerun.actors.cluster.private.worker_output import WorkerOutput
from forerun.actors.telemetry.flush import flush_spans
from forerun.errors import EngineError

_lock = threading.RLock()
_running: ExitStack | None = None
_output: WorkerOutput | None = None
_host_process: subprocess.Popen[bytes] | None = None


def start(
    *,
    dashboard: bool | int = True,
    num_cpus: int | None = None,
    check_wanted: Callable[[], None] = lambda: None,
) -> str | None:
    """Starts the private Ray and joins it. Returns the dashboard's URL, whose first visitor starts it.

    `dashboard` is whether to have one, or its port.
    `check_wanted` is called while Ray's processes come up, and gives the start up by raising.
    """
    global _running, _output, _host_process
    with _lock, ExitStack() as stack:
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            raise EngineError("This program has already joined a Ray cluster, so it can't start its own.")
        stop()
        host = stack.enter_context(_host(dashboard, num_cpus))
        stack.enter_context(ray_settings.local_driver())  # Imports Ray while the host is starting.
        stack.enter_context(ray_settings.no_forwarded_logs())
        started = _reply(host, check_wanted)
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
                    flush_spans()


def has_died() -> bool:
    """Whether the private Ray has lost a process that it can't do without, as to the OOM killer."""
    return bool(_running and _host_process and _host_process.poll() is not None)


def host_pid() -> int:
    """The id of the last of the private Ray's processes to end."""
    assert _host_process
    return _host_process.pid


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
def _host(dashboard: bool | int, num_cpus: int | None) -> Iterator[subprocess.Popen[bytes]]:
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


def _reply(host: subprocess.Popen[bytes], check_wanted: Callable[[], None]) -> dict[str, Any]:
    assert host.stdout
    with selectors.DefaultSelector() as selector:
        selector.register(host.stdout, selectors.EVENT_READ)
        while not selector.select(0.05):
            check_wanted()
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
        with ray_settings.no_crash_handler(), ray_settings.restored("PYTHONBREAKPOINT"):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        with suppress(ValueError, TypeError):  # Off the main thread, Ray couldn't replace it either.
            signal.signal(signal.SIGTERM, on_terminate)
        yield
    finally:
        if os.getpid() == owner:
            ray.shutdown()
