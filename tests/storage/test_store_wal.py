"""SQLite's WAL never starts over during a checkpoint, which older releases of SQLite can't bear."""

import hashlib
import random
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from store_kit import at_once, start

from forerun.storage.admin import browse
from forerun.storage.db import sqlite, wal
from forerun.storage.log import store as stores
from forerun.storage.log.store import get_blob, put_blob

PAYLOAD = b"\x00" * 50_000


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "WAL_BYTES", 1 << 18)
    (tmp_path / "link.db").symlink_to(tmp_path / "real.db")
    return tmp_path / "link.db"


def wal_bytes(path):
    return path.with_name("real.db-wal").stat().st_size


def test_every_checkpoint_keeps_writers_out_and_the_wal_stays_small(path, connect, monkeypatch):
    execute, refusals, sizes = sqlite.Sqlite.execute, [], []

    def watched(db, sql, params=()):
        if "wal_checkpoint" in sql:
            with closing(sqlite3.connect(path, timeout=0)) as other, pytest.raises(sqlite3.Error) as caught:
                other.execute("BEGIN IMMEDIATE")
            refusals.append(str(caught.value))
        execute(db, sql, params)

    def write(store, name):
        assert store.query("PRAGMA wal_autocheckpoint") == [(0,)]
        for index in range(30):
            store.perform([start(f"{name}{index}", PAYLOAD)])
            sizes.append(wal_bytes(path))

    monkeypatch.setattr(sqlite.Sqlite, "execute", watched)
    opened = {name: connect(f"sqlite:///{path}") for name in "abc"}
    at_once(*(lambda name=name: write(opened[name], name) for name in opened))
    assert len(refusals) > 5 and set(refusals) == {"database is locked"}
    assert max(sizes) < 90 * len(PAYLOAD) / 2
    assert len(browse.find_runs(opened["a"])) == 90
    assert opened["b"].query("PRAGMA integrity_check") == [("ok",)]


def test_closing_makes_no_checkpoint_while_another_connection_is_open(path, connect):
    staying, leaving = connect(f"sqlite:///{path}"), connect(f"sqlite:///{path}")
    leaving.perform([start("a", PAYLOAD)])
    before = path.read_bytes()
    leaving.close()
    assert path.read_bytes() == before
    staying.close()
    assert path.read_bytes() != before


@pytest.fixture
def long_read(path, connect):
    """A store, and another connection that is in the middle of reading it."""
    store = connect(f"sqlite:///{path}")
    with closing(sqlite3.connect(path, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM runs").fetchall()
        yield store, reader


def test_a_long_read_delays_a_checkpoint_and_no_write(path, long_read):
    store, reader = long_read
    for index in range(20):
        store.perform([start(f"a{index}", PAYLOAD)])
    assert wal_bytes(path) > 20 * len(PAYLOAD)
    reader.close()
    store.perform([start("b")])
    assert wal_bytes(path) <= sqlite.WAL_BYTES


def test_small_commits_leave_their_checkpoint_to_a_thread(path, connect, monkeypatch):
    store, query, threads = connect(f"sqlite:///{path}"), sqlite.Sqlite.query, set()

    def watched(db, sql, params=()):
        if "wal_checkpoint" in sql:
            threads.add(threading.current_thread().name)
        return query(db, sql, params)

    store.perform([start("first")])  # This checkpoints the new tables.
    monkeypatch.setattr(sqlite.Sqlite, "query", watched)
    salts = set()
    for index in range(40):
        store.perform([start(f"a{index}")])
        store.db.tidy()
        if store.db._copier:
            store.db._copier.join()
        salts.add(salt(path))
    assert threads == {"wal"} and 3 < len(salts) < 20
    assert wal_bytes(path) <= sqlite.WAL_BYTES and len(browse.find_runs(store, limit=50)) == 41


@pytest.mark.parametrize(("size", "copies"), [(100, 0), (sqlite.PORTION_BYTES // 8, 2)])
def test_that_thread_copies_new_data_in_portions(tmp_path, connect, size, copies):
    store, copiers = connect(f"sqlite:///{tmp_path}/a.db"), set()
    for index in range(20):
        store.perform([start(f"a{index}", random.Random(index).randbytes(size))])
        store.db.tidy()
        if copier := store.db._copier:
            copier.join()
            copiers.add(copier)
    assert len(copiers) == copies
    assert (tmp_path / "a.db-wal").stat().st_size < sqlite.WAL_BYTES // 2


def test_a_writer_that_outruns_that_thread_waits_for_it(path, connect):
    store = connect(f"sqlite:///{path}")
    for index in range(60):
        store.perform([start(f"a{index}", PAYLOAD)])
        store.db.tidy()
        assert wal_bytes(path) < sqlite.WAL_BYTES + 8 * len(PAYLOAD)
    assert store.query("PRAGMA integrity_check") == [("ok",)]


def test_no_commit_waits_for_a_thread_that_a_long_read_holds_up(path, long_read):
    store, _ = long_read
    for index in range(10):
        store.perform([start(f"a{index}", PAYLOAD)])
    store.db.tidy()
    assert wal_bytes(path) > sqlite.WAL_BYTES and store.db._copier is None


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(stores, "_PART_BYTES", 1 << 17)
    monkeypatch.setattr(wal, "PAUSE_SECONDS", 600)
    monkeypatch.setattr(wal, "OVERDUE_SECONDS", 600)


def put(store, seed):
    data = random.Random(seed).randbytes(1 << 20)
    put_blob(store, key := hashlib.sha256(data).hexdigest(), data)
    return key, data


def salt(path):
    return path.with_name("real.db-wal").read_bytes()[16:24]


def test_a_large_value_waits_in_the_wal_until_its_writer_is_done(path, connect, small_parts):
    writer, other = connect(f"sqlite:///{path}"), connect(f"sqlite:///{path}")
    key, data = put(writer, 1)
    other.perform([start("a")])
    assert path.stat().st_size < len(data) < wal_bytes(path)
    assert get_blob(other, key) == data
    assert writer.query("PRAGMA synchronous") == [(2,)]
    with closing(sqlite3.connect(path)) as live, closing(sqlite3.connect(path.with_name("copy.db"))) as copy:
        live.backup(copy)
    assert get_blob(connect(f"sqlite:///{path.with_name('copy.db')}"), key) == data
    writer.close()
    assert wal_bytes(path) <= sqlite.WAL_BYTES < len(data) < path.stat().st_size
    assert get_blob(other, key) == data


def test_the_last_commit_of_a_large_value_is_synced(path, connect, small_parts, monkeypatch):
    store, commit, levels = connect(f"sqlite:///{path}"), sqlite.Sqlite.commit, []

    def watched(db):
        levels.extend(db.query("PRAGMA synchronous")[0])
        commit(db)

    monkeypatch.setattr(sqlite.Sqlite, "commit", watched)
    put(store, 1)
    assert levels == [1] * 7 + [2]


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_checkpoint_beside_writers_never_copies_from_a_wal_that_starts_over(
    path, connect, small_parts, monkeypatch, is_copied
):
    writer, other = connect(f"sqlite:///{path}"), connect(f"sqlite:///{path}")
    query, passes = sqlite.Sqlite.query, []
    key, data = put(writer, 1)
    if is_copied:
        other.query("PRAGMA wal_checkpoint(PASSIVE)")

    def watched(db, sql, params=()):
        if "wal_checkpoint" not in sql or passes:
            return query(db, sql, params)
        before = salt(path)
        query(db, sql)  # After a whole checkpoint, the next write would start the WAL over.
        other.perform([start("a")])
        found = query(db, sql)
        passes.append((salt(path) != before, found[0][2] > 0))
        return found

    monkeypatch.setattr(sqlite.Sqlite, "query", watched)
    writer.close()
    assert passes == [(is_copied, not is_copied)]
    assert get_blob(other, key) == data and len(browse.find_runs(other)) == 1


def test_large_values_that_keep_coming_leave_the_wal_bounded(path, connect, small_parts, monkeypatch):
    monkeypatch.setattr(sqlite, "BULK_WAL_BYTES", 2 << 20)
    store = connect(f"sqlite:///{path}")
    for seed in range(6):
        put(store, seed)
        assert wal_bytes(path) < 3.5 * (1 << 20)


def test_a_writer_that_is_paused_with_its_reservation_leaves_the_wal_bounded(
    path, connect, small_parts, monkeypatch
):
    monkeypatch.setattr(sqlite, "BULK_WAL_BYTES", 1 << 20)
    paused, other = connect(f"sqlite:///{path}"), connect(f"sqlite:///{path}")
    put(paused, 1)
    for index in range(30):
        other.perform([start(f"a{index}", PAYLOAD)])
        assert wal_bytes(path) < 2.5 * (1 << 20)


def test_large_values_and_small_commits_race_with_the_copies(path, connect, small_parts, monkeypatch):
    monkeypatch.setattr(wal, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(wal, "OVERDUE_SECONDS", 0)
    one, two, small = (connect(f"sqlite:///{path}") for _ in range(3))
    values = []
    at_once(
        lambda: values.extend(put(one, seed) for seed in range(4)),
        lambda: values.extend(put(two, seed) for seed in range(2, 6)),
        lambda: [small.perform([start(f"a{index}", PAYLOAD)]) for index in range(30)],
    )
    for store in (one, two, small):
        store.close()
    store = connect(f"sqlite:///{path}")
    assert len(values) == 8 and all(get_blob(store, key) == data for key, data in values)
    assert len(browse.find_runs(store)) == 30
    assert store.query("PRAGMA integrity_check") == [("ok",)]


KILLED = """
import hashlib, os, signal, sys
from forerun.storage.log.store import open_store, put_blob

data = b"abc" * 2_000_000
put_blob(open_store(sys.argv[1]), hashlib.sha256(data).hexdigest(), data)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.subprocess_without_ray
def test_a_killed_writer_leaves_its_value_and_no_reservation(path, connect):
    store, data = connect(f"sqlite:///{path}"), b"abc" * 2_000_000
    assert subprocess.run([sys.executable, "-c", KILLED, f"sqlite:///{path}"]).returncode == -signal.SIGKILL
    store.perform([start("a")])
    assert wal_bytes(path) <= sqlite.WAL_BYTES
    assert get_blob(store, hashlib.sha256(data).hexdigest()) == data


FORKS_DURING_A_COPY = """
import hashlib, os, sys, threading
from forerun.storage.db import sqlite, wal
from forerun.storage.log.store import open_store, put_blob

wal.PAUSE_SECONDS = 0
is_writing, is_forking, commit = threading.Event(), threading.Event(), sqlite.Sqlite.commit

def commit_late(db):
    if threading.current_thread().name == "wal":
        is_writing.set()
        is_forking.wait()
    commit(db)

sqlite.Sqlite.commit = commit_late
os.register_at_fork(before=is_forking.set)
sys.setswitchinterval(60)
store, data = open_store(sys.argv[1]), b"abc" * 2_000_000
put_blob(store, hashlib.sha256(data).hexdigest(), data)
is_writing.wait()
if not os.fork():
    open_store(sys.argv[1]).perform([])
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.subprocess_without_ray
def test_a_child_that_is_forked_during_a_copy_can_write(path):
    assert subprocess.run([sys.executable, "-c", FORKS_DURING_A_COPY, f"sqlite:///{path}"]).returncode == 0
