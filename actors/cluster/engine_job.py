"""Gives an engine a Ray job of its own, which lasts as the engine does.

Every actor and task belongs to the job that it descends from, and none can leave it. In its starter's job, an
engine would show that job's variables and files to every other job's steps. And once the starter had exited,
Ray would end each idle worker at once, so that every remote step needed a new process.

A job lasts as long as its driver. This one's is the child of an actor, and so ends with the engine's actors.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError

from forerun.actors.cluster import joining, memory, ray_settings, spawn
from forerun.actors.cluster.address import JOB_VARIABLE, Address
from forerun.errors import EngineError

_KEEPER = "job"
_START_SECONDS = 180.0
_OWN_TO_A_JOB = ("env_vars", "worker_process_setup_hook")
_FOLDERS = {"working_dir": "working_dir_files", "py_modules": "py_modules_files"}


def begin(address: Address, runtime_env: dict[str, Any], fn: Callable[..., None], *args: object) -> None:
    """Calls `fn(node, address, *args)` in the new job's driver. `runtime_env` is that of the caller's job.

    `node` is where the driver runs. Ray can't tell it that when several nodes share a machine.
    """
    place = spawn.near_store(address) | {"max_restarts": 0}  # A job that has ended can't be taken up again.
    keeper = spawn.spawn(address, _KEEPER, JobKeeper, **place)
    try:
        failure = ray.get(keeper.begin.remote(runtime_env, fn, address, *args), timeout=_START_SECONDS)
    except RayError as error:
        failure = f"the engine's Ray job could not start: {error}"
    if failure:
        raise EngineError(failure)


class JobKeeper:
    """The parent of the job's driver. It belongs to the starter's job itself."""

    def __repr__(self) -> str:
        return "Forerun keeper of the engine's job"

    def begin(self, runtime_env: dict[str, Any], fn: Callable[..., None], *args: object) -> str:
        """Returns why it failed, if it did."""
        memory.shield()  # The driver inherits this.
        context = ray.get_runtime_context()
        # Packages stay, and so does a folder that Forerun itself is in.
        shed = {*_OWN_TO_A_JOB, *(name for name, place in _FOLDERS.items() if place not in __file__)}
        options = {
            "runtime_env": {name: value for name, value in runtime_env.items() if name not in shed},
            "namespace": context.namespace,  # Steps find the user's named actors through it.
            "job_config": None if runtime_env else ray_settings.with_this_job_s_import_path(),
        }
        variables = {
            name: value for name, value in os.environ.items() if name not in (JOB_VARIABLE, "RAY_JOB_ID")
        }
        self._driver = driver = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=os.path.dirname(os.__file__),  # Ray adds it to the workers' import path, which has this one.
            env=variables | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        assert driver.stdin and driver.stdout
        # Only Ray's pickler carries a store's keys.
        order = context.gcs_address, options, fn, (context.get_node_id(), *args)
        cloudpickle.dump(order, driver.stdin)  # type: ignore[no-untyped-call]
        driver.stdin.flush()
        reply = driver.stdout.readline().decode()
        return reply.strip() if reply else f"the driver of the engine's job exited with {driver.wait()}"


def _main() -> None:
    address, options, fn, args = pickle.load(sys.stdin.buffer)
    try:
        with redirect_stdout(sys.stderr):
            joining.join(address, log_to_driver=False, **options)
            fn(*args)
    except Exception as error:
        print(" ".join(str(error).split()) or repr(error), flush=True)
    else:
        print(flush=True)
        sys.stdin.buffer.read()


if __name__ == "__main__":
    _main()
