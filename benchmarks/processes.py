"""Child processes that never outlive the benchmark that started them."""

import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import psutil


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
def server(command: Sequence[object], port: int, **options: Any) -> Iterator[None]:
    """A child, entered once it accepts connections on that loopback port."""
    with child(command, **options) as process:
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            if process.poll() is not None:
                raise RuntimeError(f"{command[0]} exited with status {process.returncode}")
            time.sleep(0.05)
        yield


def run_to_end(command: Sequence[object], seconds: float, **options: Any) -> str | None:
    """Runs a program, and says what went wrong if anything did."""
    with child(command, **options) as process:
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"not finished after {seconds:.0f} s"
    return f"exit status {status}" if status else None
