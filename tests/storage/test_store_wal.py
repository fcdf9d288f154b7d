"""No checkpoint of SQLite's WAL overlaps a write, which older releases of SQLite can't bear."""

import sqlite3
from contextlib import closing

import pytest
from store_kit import at_once, start

from forerun.storage.admin import browse
from forerun.storage.db import sqlite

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
    stores = {name: connect(f"sqlite:///{path}") for name in "abc"}
    at_once(*(lambda name=name: write(stores[name], name) for name in stores))
    assert len(refusals) > 5 and set(refusals) == {"database is locked"}
    assert max(sizes) < 90 * len(PAYLOAD) / 2
    assert len(browse.find_runs(stores["a"])) == 90
    assert stores["b"].query("PRAGMA integrity_check") == [("ok",)]


def test_closing_makes_no_checkpoint_while_another_connection_is_open(path, connect):
    staying, leaving = connect(f"sqlite:///{path}"), connect(f"sqlite:///{path}")
    leaving.perform([start("a", PAYLOAD)])
    before = path.read_bytes()
    leaving.close()
    assert path.read_bytes() == before
    staying.close()
    assert path.read_bytes() != before


def test_a_long_read_delays_a_checkpoint_and_no_write(path, connect):
    store = connect(f"sqlite:///{path}")
    with closing(sqlite3.connect(path, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM runs").fetchall()
        for index in range(20):
            store.perform([start(f"a{index}", PAYLOAD)])
        assert wal_bytes(path) > 20 * len(PAYLOAD)
    store.perform([start("b")])
    assert wal_bytes(path) <= sqlite.WAL_BYTES
