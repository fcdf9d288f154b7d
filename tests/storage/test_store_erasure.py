"""Deleting and pruning leave no byte of a run behind, and take bounded commits."""

import random
import re
import sqlite3
import threading
from contextlib import closing
from itertools import count, pairwise
from pathlib import Path

import pytest
from store_kit import append, asks, bytes_on_disk, claims, done, post, send, start, step

from forerun.errors import NotFound, RunConflict, StoreUnavailable
from forerun.storage.admin import erasure, lease, pruning, queries, retention
from forerun.storage.codec import blobs
from forerun.storage.codec.values import encode
from forerun.storage.db import sqlite
from forerun.storage.log.log import Log
from forerun.storage.log.store import get_blob, put_blob
from forerun.storage.model import events as ev
from forerun.storage.model.messages import Chunk, Claim
from forerun.storage.model.requests import Kill, SetAttributes

pytestmark = pytest.mark.subprocess_without_ray


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/forerun.db"


def mark(number):
    return f"<{number:06}>"


def marks_on_disk(url):
    return {int(each) for each in re.findall(rb"<(\d{6})>", bytes_on_disk(url))}


def ids(store):
    return {id for (id,) in store.query("SELECT id FROM runs")}


def large(store, text):
    return blobs.shrink(encode(text * 600_000), lambda key, data: put_blob(store, key, data))


def ended(store, *run_ids, **more):
    store.perform([*(start(id, **more) for id in run_ids), *map(Kill, run_ids)])


def fill(store, rng, numbers):
    """Rows grow and move as the runs go on, which makes SQLite rebuild pages."""
    log = Log(store)
    for first in numbers[::20]:
        some = range(first, first + 20)
        held = claims(log, *(start(f"r{each}", encode(mark(each) * rng.randint(1, 40))) for each in some))
        for number, claim in rng.sample(list(zip(some, held, strict=True)), 20):
            value = encode(mark(number) * rng.choice((3, 20, 60, 150, 900)))
            wait = ev.Suspended(1.0, "1", "s", value, b"", "f")
            attributes = ev.AttributesSet(
                1.0, "2", {"who": f"{rng.random()}{mark(number) * rng.randint(1, 9)}"}
            )
            chunks = [Chunk("default", value, "0", "x")]
            post(log, "holder", append(claim, wait, attributes, ev.Completed(1.0, value), chunks=chunks))


@pytest.mark.parametrize("seed", [1, 2])
def test_no_byte_of_a_deleted_run_stays_while_another_connection_writes(url, connect, seed):
    store, other, rng, stop = connect(url), connect(url), random.Random(seed), threading.Event()
    store.query("PRAGMA synchronous=OFF")
    fill(store, rng, range(1000))
    store.perform([start("busy")])

    def keep_writing():
        for index in count():
            other.perform([SetAttributes("busy", {"who": str(rng.random())}), send("busy", key=str(index))])
            if stop.wait(0.001):
                return

    (writer := threading.Thread(target=keep_writing)).start()
    left = rng.sample(range(1000), 1000)
    try:
        while left := left[: len(left) - 250]:
            erasure.delete_each(
                store, [f"r{each}" for each in rng.sample(range(1000), 1000) if each not in left]
            )
            store.scrub()
            assert marks_on_disk(url) == set(left)
    finally:
        stop.set()
        writer.join()
    assert store.query("PRAGMA integrity_check") == [("ok",)]
    for (id,) in store.query("SELECT id FROM runs"):
        assert queries.history(store, id)


def test_what_format_1_freed_without_wiping_goes_too(url, connect):
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)) as old:
        old.executescript("PRAGMA journal_mode=WAL; PRAGMA secure_delete=OFF")
        old.executescript((Path(__file__).parent / "golden/format-1.sql").read_text())
        old.execute("INSERT INTO routes VALUES ('gone', ?)", (mark(1).encode() * 50_000,))
        old.execute("DELETE FROM routes WHERE id = 'gone'")
    store = connect(url)
    before = ids(store)
    ended(store, "new")
    assert marks_on_disk(url) == {1}
    erasure.delete(store, "new")
    assert marks_on_disk(url) == set() and ids(store) == before


def test_a_reader_that_keeps_the_old_pages_is_reported_and_a_repeat_finishes(url, connect, monkeypatch):
    monkeypatch.setattr(sqlite, "SCRUB_SECONDS", 0.2)
    store = connect(url)
    ended(store, "a", args=encode(mark(1)))
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM runs").fetchall()
        with pytest.raises(StoreUnavailable, match="keeps a read open"):
            erasure.delete(store, "a")
    with pytest.raises(NotFound):
        erasure.delete(store, "a")
    assert marks_on_disk(url) == set()


def test_a_large_value_goes_with_its_last_user(store, store_url):
    value = large(store, mark(7))
    ended(store, "a", "b", args=value)
    erasure.delete(store, "a")
    assert get_blob(store, blobs.blob_key(value))
    erasure.delete(store, "b")
    assert store.query("SELECT count(*) FROM blob_parts") == [(0,)] and marks_on_disk(store_url) == set()


@pytest.mark.parametrize("is_used", [False, True])
def test_a_value_that_was_stored_again_gets_a_moment_to_reach_its_run(store, monkeypatch, is_used):
    ended(store, "a", args=large(store, "x"))
    again = large(store, "x")
    monkeypatch.setattr(erasure, "sleep", lambda _: is_used and store.perform([start("b", again)]))
    erasure.delete(store, "a")
    assert store.query("SELECT count(*) FROM blobs") == [(is_used,)]


def test_a_caller_who_waits_hears_of_the_end_before_the_run_goes(store, monkeypatch):
    log, heard = Log(store), []
    lease.acquire(store, lease.Lease("engine", lease.Owner("elsewhere", 1, 0.0), private=False), 600)
    post(log, "client", *asks([start("a", wait=True)]))
    store.perform([Kill("a")])
    monkeypatch.setattr(erasure, "sleep", lambda _: heard.extend(post(log, "client", sweep=True)))
    erasure.delete(store, "a")
    assert [reply.outcome.status for reply in heard] == ["cancelled"]


def family(store):
    log = Log(store)
    (parent,) = claims(log, start("parent"))
    mail = post(log, "holder", append(parent, ev.Requested(1.0, "0", start("child"))))
    (child,) = [each for each in mail if isinstance(each, Claim)]
    post(log, "holder", append(child, ev.Requested(1.0, "0", start("grandchild")), done()))
    store.perform([Kill("parent")])


def test_a_family_goes_whole_or_not_at_all(store):
    family(store)
    with pytest.raises(RunConflict, match="its descendant 'grandchild' is running"):
        erasure.delete(store, "parent")
    assert len(ids(store)) == 3
    ended(store, "grandchild", "stranger")
    assert erasure.delete(store, "parent") == 3 and ids(store) == {"stranger"}


def test_a_run_does_not_take_the_children_of_an_earlier_namesake(store):
    family(store)
    erasure.Eraser(store).delete_runs([queries.get_run(store, "parent")])
    ended(store, "parent")
    assert erasure.delete(store, "parent") == 1 and ids(store) == {"child", "grandchild"}


def test_a_huge_run_goes_in_small_commits_and_is_never_seen_in_part(store, monkeypatch):
    monkeypatch.setattr(erasure, "ROWS_A_COMMIT", 10)
    log = Log(store)
    (claim,) = claims(log, start("huge"))
    post(log, "holder", *(append(claim, step(str(n)), number=n, known=n) for n in range(1, 100)))
    store.perform([Kill("huge")])
    commit, sizes = store.db.commit, [101]

    def watched():
        commit()
        sizes.append(store.query("SELECT count(*) FROM log")[0][0])
        if len(sizes) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(store.db, "commit", watched)
    with pytest.raises(KeyboardInterrupt):
        erasure.delete(store, "huge")
    with pytest.raises(NotFound):
        queries.history(store, "huge")
    assert "being deleted" in store.perform([start("huge")])[0].failure.message
    assert pruning.prune(store, 86_400).runs == 1
    assert sizes[-1] == 0 and max(a - b for a, b in pairwise(sizes)) == 10


def test_retention_takes_what_is_due_and_in_time_what_nothing_uses(store, store_url, monkeypatch):
    monkeypatch.setattr(retention, "_ROWS_LOOKED_AT", 2)
    monkeypatch.setattr(retention, "_RUNS_A_PASS", 700)
    monkeypatch.setattr(retention, "_PAGES_A_PASS", 100)
    now = store.clock()
    ended(store, *map(str, range(900)), args=encode(mark(1)))
    ended(store, "large", args=large(store, mark(2)))
    store.perform([start("open")])
    for key in ("code-v1", "code-v0", *(str(digit) * 64 for digit in range(4))):
        put_blob(store, key, b"x")
    store.clock = lambda: now + 7200
    ended(store, "recent", args=encode(mark(3)))
    keeper = retention.Retention(3600)
    assert [keeper.run_pass(store) for _ in range(4)] == [True, False, False, False]
    assert ids(store) == {"open", "recent"} and store.query("SELECT id FROM blobs") == [("code-v1",)]
    assert marks_on_disk(store_url) <= {3}


def test_a_pass_of_retention_costs_no_more_among_more_kept_runs(url, connect, monkeypatch):
    monkeypatch.setattr(retention, "_ROWS_LOOKED_AT", 20)
    store, numbers = connect(url), count()

    def instructions(more):
        ended(store, *(f"ended{next(numbers)}" for _ in range(more)))
        store.perform([start(f"open{next(numbers)}") for _ in range(more)])
        retention.Retention(3600).run_pass(store)
        counted = count()
        store.db._db.set_progress_handler(lambda: next(counted) and 0, 10)
        retention.Retention(3600).run_pass(store)
        return next(counted)

    assert instructions(50) * 1.2 > instructions(2000)
