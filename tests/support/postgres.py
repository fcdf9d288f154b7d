"""A throwaway PostgreSQL server, by default on loopback, made from the installed binaries, with fsync on.

with Postgres() as server:
    url = server.new_database()
    server.crash()
    server.restart()
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, Self

import psutil
from hosts import LOOPBACK, Host

START_SECONDS = 60


def binaries() -> Path | None:
    """The folder that holds the server's programs, or None if PostgreSQL isn't installed."""
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    # Debian and Ubuntu keep them off the PATH, in a folder for each version.
    found = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    return max((path.parent for path in found), key=lambda path: float(path.parent.name), default=None)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _new_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="forerun-postgres-"))
    if os.geteuid() == 0:
        shutil.chown(folder, "nobody")
    return folder


class Postgres:
    """Keyword arguments are server settings, such as `max_connections=20`."""

    def __init__(self, host: Host = LOOPBACK, **settings: object) -> None:
        folder = binaries()
        if folder is None:
            raise FileNotFoundError("PostgreSQL isn't installed: there is no initdb on the PATH")
        self._binaries, self.host = folder, host
        self._settings = {"max_connections": 200, **settings}
        self._password = secrets.token_hex(12)
        self._database_numbers = itertools.count(1)
        self._server: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def url(self) -> str:
        """The URL of the server's first database."""
        return self._url("postgres")

    def new_database(self) -> str:
        """Creates an empty database and returns its URL."""
        name = f"db{next(self._database_numbers)}"
        self._run("createdb", *self._address(), name)
        return self._url(name)

    def start(self) -> Self:
        self._folder, self.port = _new_folder(), free_port()
        try:
            (self._folder / "password").write_text(self._password)
            if os.geteuid() == 0:
                shutil.chown(self._folder / "password", "nobody")
            login = ["--username=forerun", "--pwfile=password", "--auth=scram-sha-256"]
            self._run("initdb", "--pgdata=data", "--encoding=UTF8", "--locale=C", "--no-sync", *login)
            rules = [f"host {what} all all scram-sha-256\n" for what in ("all", "replication")]
            (self._folder / "data/pg_hba.conf").write_text("".join(rules))
            self.restart()
        except BaseException:
            self.stop()
            raise
        return self

    def standby(self, host: Host = LOOPBACK) -> Postgres:
        """Starts a streaming replica of this server. The caller stops it."""
        replica = Postgres(host, **self._settings)
        replica._password = self._password
        replica._folder, replica.port = _new_folder(), free_port()
        try:
            flags = ["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
            replica._run("pg_basebackup", *self._address(), *flags)
            replica.restart()
        except BaseException:
            replica.stop()
            raise
        return replica

    def crash(self) -> None:
        """Ends every process of the server with SIGKILL, and keeps its data."""
        if self._server is None:
            return
        server, self._server = self._server, None
        if server.poll() is not None:
            return
        server.send_signal(signal.SIGSTOP)  # so that it forks no more while its children are listed
        children = psutil.Process(server.pid).children()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        for child in children:
            # A new server refuses to start while one of these still holds the shared memory.
            with contextlib.suppress(psutil.NoSuchProcess):
                while child.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.005)
        server.kill()
        server.wait()

    def restart(self) -> None:
        """Crashes the server if it is up, then starts it on the same data and port."""
        self.crash()
        settings = {"port": self.port, "listen_addresses": self.host.address, "unix_socket_directories": ""}
        flags = [f"--{name}={value}" for name, value in (settings | self._settings).items()]
        with (self._folder / "log").open("ab") as log, self.host.entered():
            command = [str(self._binaries / "postgres"), "-D", "data", *flags]
            self._server = subprocess.Popen(command, stdout=log, stderr=log, **self._process_options())
        deadline = time.monotonic() + START_SECONDS
        while self._run("pg_isready", *self._address(), check=False) != 0:
            if self._server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"PostgreSQL didn't start:\n{(self._folder / 'log').read_text()}")
            time.sleep(0.05)

    def stop(self) -> None:
        """Ends the server and deletes its data."""
        if self._server is not None:
            self._server.send_signal(signal.SIGQUIT)  # unlike SIGKILL, this frees its shared memory
            self._server.wait()
            self._server = None
        shutil.rmtree(self._folder, ignore_errors=True)

    def _url(self, database: str) -> str:
        return f"postgresql://forerun:{self._password}@{self.host.address}:{self.port}/{database}"

    def _address(self) -> list[str]:
        return [f"--host={self.host.address}", f"--port={self.port}", "--username=forerun"]

    def _process_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"cwd": self._folder, "env": {"PGPASSWORD": self._password, "LC_ALL": "C"}}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        return options

    def _run(self, program: str, *arguments: str, check: bool = True) -> int:
        command = [str(self._binaries / program), *arguments]
        with self.host.entered():
            done = subprocess.run(command, capture_output=True, text=True, **self._process_options())
        if check and done.returncode:
            raise RuntimeError(f"{program} failed: {done.stderr}")
        return done.returncode
