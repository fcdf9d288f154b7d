"""The private settings of Ray's that Forerun changes or reads. Check each of them when Ray is upgraded."""

import importlib
import math
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_CONSTANTS = "ray._private.ray_constants"
# A worker whose result goes unacknowledged for 20 s closes the connection. If a partition swallows that too,
# the task's owner finds out only at its next ping, even once Ray has given the node up. Ray pings every five
# minutes, and its servers object to more than one ping a minute.
EARLIER_PINGS = {"RAY_grpc_client_keepalive_time_ms": "65000"}


def keep_environment() -> None:
    """Call before joining any cluster. Under `uv run`, Ray would rebuild the environment for each worker."""
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    if constants := sys.modules.get(_CONSTANTS):
        wanted = constants.env_bool("RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
        vars(constants)["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = wanted


def forbid_auto_start() -> None:
    """Ray disconnects a worker as it ends. A late call from one of our threads would then start a Ray."""
    vars(importlib.import_module("ray._private.auto_init_hook"))["enable_auto_connect"] = False


def draining_nodes() -> set[str]:
    """Ray Serve and Ray Data ask in the same way, since there is no public call."""
    return set(importlib.import_module("ray._private.state").state.get_draining_nodes())


def with_this_job_s_import_path() -> Any:
    """A `JobConfig` whose workers also import from the folders of this job's driver."""
    job = importlib.import_module("ray._private.worker").global_worker.core_worker.get_job_config()
    return importlib.import_module("ray.job_config").JobConfig(_py_driver_sys_path=[*job.py_driver_sys_path])


def raylet_pid() -> int:
    """Only a worker can ask."""
    return int(os.environ["RAY_RAYLET_PID"])


def memory_threshold() -> tuple[float, float] | None:
    """The share of this node's memory past which Ray kills workers, unless so many bytes are still free.

    None if the user has turned that off. Only a worker can ask, since it has its raylet's variables.
    """
    of_the_cluster = importlib.import_module("ray._private.state").state.get_system_config()

    def setting(name: str, default: float) -> float:
        return float(of_the_cluster.get(name, os.environ.get(f"RAY_{name}", default)))

    if not setting("memory_monitor_refresh_ms", 1):
        return None
    least_free = setting("min_memory_free_bytes", -1)
    return setting("memory_usage_threshold", 0.95), math.inf if least_free < 0 else least_free


def local_driver() -> AbstractContextManager[None]:
    """For a Ray on loopback. Ray reads these from the environment once, and may be imported already."""
    return _overridden(_CONSTANTS, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False)


def no_forwarded_logs() -> AbstractContextManager[None]:
    return _overridden("ray._private.worker", _worker_logs_enabled=False)


def no_crash_handler() -> AbstractContextManager[None]:
    """Ray's would print a native stack trace on SIGTERM."""
    return _overridden(_CONSTANTS, RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True)


@contextmanager
def restored(*variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _overridden(module: str, **values: object) -> Iterator[None]:
    with restored("RAY_CLIENT_MODE"):  # Importing Ray sets it.
        settings = vars(importlib.import_module(module))
    before = {name: settings[name] for name in values}
    settings.update(values)
    try:
        yield
    finally:
        settings.update(before)
