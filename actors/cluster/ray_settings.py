"""The private settings of Ray's that Forerun changes or reads. Check each of them when Ray is upgraded."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

_CONSTANTS = "ray._private.ray_constants"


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
