"""Stores that can't be used say why, and are left as they were."""

import os
import sqlite3
import stat
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import old_stores
import pytest
from store_kit import start

from forerun.errors import InvalidInput, NotFound, StoreError, StoreUnavailable
from forerun.storage.admin import browse, queries
from forerun.storage.db import migrations, sqlite
from forerun.storage.log.store import open_store, resolve_url, sqlite_path
from forerun.storage.model.requests import OK


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data" / "forerun.db"


def lasting(match, call, *args):
    with pytest.raises(StoreError, match=match) as caught:
        call(*args)
    assert not isinstance(caught.value, StoreUnavailable)


def test_reading_makes_no_store(store_url):
    for _ in range(2):
        with pytest.raises(NotFound, match="there is no store"):
            open_store(store_url, create=False)


def test_a_newer_format_is_refused(store, store_url):
    newer = str(migrations.FORMAT + 1)
    store.transact(lambda tx: tx.db.update("forerun_meta", ("value",), [(newer, "format")]))
    lasting("from a newer Forerun", open_store, store_url)
    assert store.query("SELECT value FROM forerun_meta WHERE id = 'format'") == [(newer,)]


def test_an_older_format_is_migrated(store, store_url, connect, monkeypatch):
    store.perform([start("a")])
    monkeypatch.setattr(
        migrations, "MIGRATIONS", [*migrations.MIGRATIONS, "CREATE TABLE extra (data {bytes})"]
    )
    monkeypatch.setattr(migrations, "FORMAT", migrations.FORMAT + 1)
    migrated = connect(store_url)
    assert migrated.id == store.id and "extra" in migrated.db.table_names()
    assert queries.get_run(migrated, "a").status == "running"


def test_a_program_waits_for_another_s_long_migration(store_url, connect, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 0.01)
    if not sqlite_path(store_url):
        monkeypatch.setattr("forerun.storage.db.postgres.LOCK_SECONDS", 0.01)
    with old_stores.of_format(2, store_url):
        pass
    ids, has_waited = [], threading.Event()
    second = threading.Thread(target=lambda: ids.append(connect(store_url).id))
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: has_waited.set())
    monkeypatch.setattr(migrations, "time", clock)
    monkeypatch.setattr(migrations, "fill_origins", lambda *_: (second.start(), has_waited.wait(30)))
    first = connect(store_url)
    second.join()
    assert has_waited.is_set() and ids == [first.id]


def test_a_foreign_database_is_refused(store_url):
    if file := sqlite_path(store_url):
        other = sqlite3.connect(file, isolation_level=None)
    else:
        other = pytest.importorskip("psycopg").connect(store_url, autocommit=True)
        other.execute("CREATE SCHEMA forerun; SET search_path = forerun")
    with closing(other):
        other.execute("CREATE TABLE runs (distance REAL)")
        lasting("not a Forerun store", open_store, store_url)
        assert [column[0] for column in other.execute("SELECT * FROM runs").description] == ["distance"]
        if file:
            assert other.execute("PRAGMA journal_mode").fetchone() == ("delete",)


def test_a_held_lock_is_a_passing_fault_and_never_stops_readers(store_url, connect, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 0.1)
    if not sqlite_path(store_url):
        monkeypatch.setattr("forerun.storage.db.postgres.LOCK_SECONDS", 0.1)
    holder, store = connect(store_url), connect(store_url)
    store.perform([start("a")])

    def hold(tx):
        tx.run("a")
        with pytest.raises(StoreUnavailable, match="for now"):
            store.perform([start("a"), start("b")])
        assert [run.id for run in browse.find_runs(connect(store_url))] == ["a"]

    holder.transact(hold)
    assert store.perform([start("a"), start("b")]) == [OK, OK]


def test_a_closed_store_says_so(store):
    store.close()
    lasting("closed", browse.find_runs, store)
    lasting("closed", store.perform, [start("a")])


def test_sqlite_files_are_private_and_durable(path, connect):
    store = connect(f"sqlite:///{path}")
    store.perform([start("a")])
    modes = {each.name: stat.S_IMODE(each.stat().st_mode) for each in (path.parent, *path.parent.iterdir())}
    assert modes == {"data": 0o700, "forerun.db": 0o600, "forerun.db-wal": 0o600, "forerun.db-shm": 0o600}
    assert store.query("PRAGMA journal_mode") + store.query("PRAGMA synchronous") == [("wal",), (2,)]


@pytest.mark.parametrize("damage", ["no database", "cut short", "overwritten"])
def test_a_corrupt_file_is_refused_and_left_alone(path, damage):
    with closing(open_store(f"sqlite:///{path}")) as store:
        store.perform([start(f"r{index}") for index in range(200)])
    whole = path.read_bytes()
    damaged = {
        "no database": b"some notes\n" * 100,
        "cut short": whole[: len(whole) // 2],
        "overwritten": whole[:4096] + b"\xff" * (len(whole) - 4096),
    }[damage]
    path.write_bytes(damaged)
    lasting("is corrupt", open_store, f"sqlite:///{path}")
    assert path.read_bytes() == damaged


def test_a_path_that_cannot_be_a_store_is_named(tmp_path):
    (tmp_path / "file").touch()
    lasting("can't be created", open_store, f"sqlite:///{tmp_path}/file/forerun.db")
    lasting("is a folder", open_store, f"sqlite:///{tmp_path}")


UNPRIVILEGED = """
import os, tempfile
from forerun.errors import StoreError
from forerun.storage.log.store import open_store, put_blob
if os.geteuid() == 0:  # root may write anything
    os.setuid(65534)
with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    open_store(f"sqlite:///{folder}/old.db").close()
    os.chmod(f"{folder}/old.db", 0o400)
    for mode, name in ((0o700, "old"), (0o500, "new")):
        os.chmod(folder, mode)
        try:
            put_blob(open_store(f"sqlite:///{folder}/{name}.db"), "key", b"value")
        except StoreError as error:
            print(type(error).__name__, error)
"""


def test_an_unwritable_store_is_a_lasting_fault():
    done = subprocess.run([sys.executable, "-c", UNPRIVILEGED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    old, new = done.stdout.splitlines()
    assert old.startswith("StoreError") and "old.db can't be written" in old
    assert new.startswith("StoreError") and "new.db can't be created: Permission denied" in new


def test_a_full_disk_is_a_passing_fault_and_loses_nothing(store, store_url):
    store.perform([start("a")])
    if sqlite_path(store_url):
        fill, free = "PRAGMA max_page_count=1", "PRAGMA max_page_count=1000000"
    else:
        store.query(
            "CREATE FUNCTION full_disk() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END'"
        )
        fill = "CREATE TRIGGER full_disk AFTER INSERT ON log EXECUTE FUNCTION full_disk()"
        free = "DROP TRIGGER full_disk ON log"
    big = start("b", b"\x00" + os.urandom(200_000))
    store.query(fill)
    with pytest.raises(StoreUnavailable, match="full"):
        store.perform([big])
    assert [run.id for run in browse.find_runs(store)] == ["a"]
    store.query(free)
    assert store.perform([big]) == [OK]


@pytest.mark.parametrize("url", [Path("forerun.db"), "forerun.db", "sqlite:///a\0b", "sqlite:///"])
def test_what_is_no_url_is_refused(url):
    with pytest.raises(InvalidInput, match="a store's URL"):
        resolve_url(url)
