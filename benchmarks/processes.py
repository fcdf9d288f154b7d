"""Child processes that never outlive the benchmark that started them."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import psutil

if TYPE_CHECKING:
    from hosts import Host


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def child(command: Sequence[object], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Starts a program, and kills it and its descendants on leaving. Its output goes to stderr."""
    with subprocess.Popen([str(word) for word in command], **{"stdout": sys.stderr, **options}) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                root = psutil.Process(process.pid)
                for member in [root, *root.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()


@contextlib.contextmanager
def server(command: Sequence[object], host: "Host", port: int, **options: Any) -> Iterator[None]:
    """A child on that host, entered once it accepts connections on that port."""
    with contextlib.ExitStack() as stack:
        with host.entered():
            process = stack.enter_context(child(command, **options))
        while True:
            with socket.socket() as probe:
                if probe.connect_ex((host.address, port)) == 0:
                    break
            if process.poll() is not None:
                raise RuntimeError(f"{command[0]} exited with status {process.returncode}")
            time.sleep(0.05)
        yield


def python_server(
    module_and_arguments: Sequence[object], host: "Host", port: int
) -> contextlib.AbstractContextManager[None]:
    """A module as a server, which can import all that this program can."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return server([sys.executable, "-m", *module_and_arguments], host, port, env=environment)


def run_to_end(command: Sequence[object], seconds: float, **options: Any) -> str | None:
    """Runs a program, and says what went wrong if anything did."""
    with child(command, **options) as process:
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"not finished after {seconds:.0f} s"
    return f"exit status {status}" if status else None
