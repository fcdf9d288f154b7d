"""Makes an engine's actors from a Ray driver that has none of its starter's runtime_env.

Ray passes a job's runtime_env on to every actor that descends from it, and none can shed it. An engine
that a job made directly would show that job's variables and files to every other job's steps.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from forerun.actors.cluster import joining
from forerun.actors.cluster.address import JOB_VARIABLE
from forerun.errors import EngineError

_OWN_TO_A_JOB = ("env_vars", "worker_process_setup_hook")
_FOLDERS = {"working_dir": "working_dir_files", "py_modules": "py_modules_files"}
_drivers: list[subprocess.Popen[bytes]] = []


def call(runtime_env: dict[str, Any], fn: Callable[..., None], *args: object) -> None:
    """Calls `fn` in such a driver. It lasts as this program does, as Ray ends a finished job's workers."""
    import ray
    from ray import cloudpickle

    # Packages stay, and so does a folder that Forerun itself is in.
    shed = {*_OWN_TO_A_JOB, *(name for name, place in _FOLDERS.items() if place not in __file__)}
    kept = {name: value for name, value in runtime_env.items() if name not in shed}
    variables = {
        name: value for name, value in os.environ.items() if name not in (JOB_VARIABLE, "RAY_JOB_ID")
    }
    driver = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env=variables,
    )
    assert driver.stdin and driver.stdout
    _drivers[:] = [*(each for each in _drivers if each.poll() is None), driver]
    # Only Ray's pickler carries a store's keys.
    order = ray.get_runtime_context().gcs_address, kept, fn, args
    cloudpickle.dump(order, driver.stdin)  # type: ignore[no-untyped-call]
    driver.stdin.flush()
    if (reply := driver.stdout.readline().decode()) != "\n":
        raise EngineError(reply.strip() or f"the driver that starts the engine exited with {driver.wait()}")


def _main() -> None:
    address, runtime_env, fn, args = pickle.load(sys.stdin.buffer)
    try:
        with redirect_stdout(sys.stderr):
            joining.join(address, runtime_env=runtime_env, log_to_driver=False)
            fn(*args)
    except Exception as error:
        print(" ".join(str(error).split()) or repr(error), flush=True)
    else:
        print(flush=True)
        sys.stdin.buffer.read()


if __name__ == "__main__":
    _main()
