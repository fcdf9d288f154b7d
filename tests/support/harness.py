"""For tests on real processes: waiting on conditions, side effects in files, signals, and whole programs.

Steps import this too, so it stays quick to import.
"""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import dedent

import psutil

PATIENCE = 90.0


def until(condition, timeout=PATIENCE):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {condition}"
        time.sleep(0.02)
    return value


# Side effects, which outlive the process that had them.


def mark(path, *words):
    with open(path, "a") as file:
        file.write(" ".join(map(str, words)) + "\n")


def marks(path):
    """Each mark's words, oldest first."""
    lines = Path(path).read_text().split("\n")[:-1] if os.path.exists(path) else []
    return [tuple(line.split()) for line in lines]


async def gate(path):
    """Holds a step until the test has made this file."""
    while not os.path.exists(path):
        await asyncio.sleep(0.01)


# An engine's processes.


def describe(actor, *args):
    """Asks again while the actor is restarting."""
    import ray

    def attempt():
        with suppress(ray.exceptions.ActorUnavailableError):
            return [ray.get(actor.describe.remote(*args), timeout=PATIENCE)]

    return until(attempt)[0]


def engine_actor(client, name):
    def linked_address():
        client.start()
        return (address := client.transport.address).engine and address

    return until(linked_address).actor(name)


def log_pid(client):
    return describe(engine_actor(client, "log-0"))["pid"]


def supervisor_pid(client):
    return describe(engine_actor(client, "supervisor"))["pid"]


def run_actors(client):
    """The supervisor's view: each run actor's pool, pid and whether it is draining, by name."""
    return describe(engine_actor(client, "supervisor"))["run_actors"]


def holder_pid(run):
    return until(lambda: (actor := run.actor()) and describe(actor, run.id))["pid"]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(*pids):
    """SIGKILL, returning once they are gone."""
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    until(lambda: not any(map(is_running, pids)))


@contextmanager
def paused(pid):
    process = psutil.Process(pid)
    process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


class Program:
    """Python in a process of its own, in `folder`, so with that folder's default store.

    It has none of Ray's settings and an empty home, and can import the tests' helpers.
    """

    def __init__(self, folder, *args, **env):
        (home := folder / "home").mkdir(exist_ok=True)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        ours = {"HOME": str(home), "PYTHONPATH": str(Path(__file__).parent), "PYTHONUNBUFFERED": "1"}
        name = os.urandom(4).hex()
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, args)],
                env={**inherited, **ours, **env},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        self._seen = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def until(self, condition):
        """As `until`, but fails at once, with its output, if the program ends first."""
        polls = itertools.count()

        def check():
            ended = self.process.poll() is not None
            if next(polls) % 8 == 0:  # it reads every process on the machine
                self.descendants()
            value = condition()
            assert value or not ended, self.out + self.err
            return value

        return until(check)

    def descendants(self):
        """The processes that it was seen to start, and that still run."""
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return [each.pid for each in self._seen if each.is_running() and is_running(each.pid)]

    def wait(self):
        """Its exit status, once it has ended and left no process behind."""
        self.until(lambda: self.process.poll() is not None)
        until(lambda: not self.descendants())
        return self.process.returncode

    def output(self):
        """What it printed, if it succeeds with nothing on stderr."""
        assert (self.wait(), self.err) == (0, ""), self.out + self.err
        return self.out

    def interrupt(self):
        """As Ctrl-C in a terminal does."""
        os.killpg(self.process.pid, signal.SIGINT)

    def kill(self):
        """SIGKILL for it and all that it started."""
        others = self.descendants()
        self.process.kill()
        self.process.wait()
        kill(*others)


def script(folder, source, name="app.py"):
    (folder / name).write_text(dedent(source))
    return name
