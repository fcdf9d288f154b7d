"""A primary with a real standby that can fall behind and take over, and a real PgBouncer."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import psutil
import psycopg
import pytest
from postgres import Postgres, free_port


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def ask(server, sql, *params):
    with psycopg.connect(server.url, autocommit=True) as connection:
        return connection.execute(sql, params).fetchone()[0]


class Pair:
    """`url` names both servers, and the standby first."""

    def __init__(self, primary, standby):
        self.primary, self.standby = primary, standby
        self.url = primary.url.replace("@", f"@127.0.0.1:{standby.port},")

    def lag(self):
        """The standby gets all that is committed so far, and nothing after."""
        written = ask(self.primary, "SELECT pg_current_wal_flush_lsn()")
        until(lambda: ask(self.standby, "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", written))
        until(lambda: ask(self.primary, "SELECT count(*) FROM pg_stat_replication"))
        psutil.Process(ask(self.primary, "SELECT pid FROM pg_stat_replication")).suspend()

    def fail_over(self):
        self.primary.crash()
        assert ask(self.standby, "SELECT pg_promote()")


@contextmanager
def replicated():
    with Postgres() as primary:
        standby = primary.standby()
        try:
            yield Pair(primary, standby)
        finally:
            primary.crash()  # A suspended process would not answer a request to stop.
            standby.stop()


@contextmanager
def pgbouncer(url, folder, connections):
    """Yields the URL of a pooler in transaction mode, which has this many connections to the server."""
    if not (program := shutil.which("pgbouncer", path=os.environ["PATH"] + ":/usr/sbin")):
        (pytest.fail if os.environ.get("FORERUN_TEST_ALL") == "1" else pytest.skip)(
            "PgBouncer isn't installed"
        )
    server, port = urlsplit(url), free_port()
    (folder / "users").write_text(f'"{server.username}" "{server.password}"\n')
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = scram-sha-256\nauth_file = {folder}/users\nserver_login_retry = 1\n"
        f"pool_mode = transaction\ndefault_pool_size = {connections}\n"
    )
    user = ["--user=nobody"] if os.geteuid() == 0 else []
    with subprocess.Popen([program, "--quiet", *user, str(folder / "pgbouncer.ini")]) as pooler:

        def listens():
            assert pooler.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            until(listens)
            yield url.replace(f":{server.port}/", f":{port}/")
        finally:
            pooler.kill()
