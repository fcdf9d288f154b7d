"""A changed byte in the store is never read as a value, and harms only the run that it belongs to."""

import os
import random

import pytest
from store_kit import VALUE, append, asks, claims, done, hook, logged, post, send, start, step

from forerun.errors import StoreError
from forerun.storage.admin import browse, environments, lease, pruning, queries, routes
from forerun.storage.codec import blobs
from forerun.storage.db import checksums
from forerun.storage.log import schedules
from forerun.storage.log.log import Log
from forerun.storage.log.overflow import IN_THE_ROW
from forerun.storage.log.store import get_blob, put_blob
from forerun.storage.model import events as ev
from forerun.storage.model.messages import Chunk, Claim, Fenced, Hello, Park
from forerun.storage.model.requests import (
    OK,
    Answer,
    AwaitResult,
    AwaitVerdict,
    Cancel,
    Kill,
    Outcome,
    QueueLimits,
)

WAITING = Park("waiting", "")
ONE_AT_A_TIME = QueueLimits("q", 1)
WAIT = ev.Suspended(1.0, "1", "s", b"{}", b"{}", "print")


@pytest.fixture
def log(store):
    return Log(store)


def damage(store, table, where="1 = 1", column="state", at=-1):
    """Changes one bit in each of these rows. Returns what they hold then."""

    def work(tx):
        after = []
        for (data,) in tx.db.query(f"SELECT {column} FROM {table} WHERE {where}"):
            changed = bytearray(data)
            changed[at] ^= 1
            after.append((bytes(changed),))
            tx.db.execute(
                f"UPDATE {table} SET {column} = ? WHERE {where} AND {column} = ?", (*after[-1], data)
            )
        assert after
        return after

    return store.transact(work)


def statuses(store):
    return {run.id: run.status for run in browse.find_runs(store)}


def test_every_changed_byte_and_every_cut_is_noticed():
    entry = checksums.seal(ev.pack([step(), done()]))
    assert checksums.read_sealed(ev.unpack_events, entry) == [step(), done()]
    for at in range(len(entry)):
        changed = (entry[:at] + bytes([byte]) + entry[at + 1 :] for byte in range(256) if byte != entry[at])
        assert not any(checksums.read_sealed(ev.unpack_events, each) for each in (*changed, entry[:at]))


def test_a_run_with_a_damaged_row_stalls_and_can_be_killed_and_pruned(store, log):
    bad, good = claims(log, start("bad"), start("good"))
    post(log, "holder", append(bad, hook("t"), WAIT, leave=Park("waiting", "", 1.0, force=True)))
    post(log, "client", *asks([AwaitResult("bad")]))
    damaged = damage(store, "runs", "id = 'bad'")

    (reply,) = post(log, "client", sweep=True)
    assert reply.outcome.status == "stalled" and "damaged" in reply.outcome.reason
    assert [run.id for run in browse.find_runs(store, "stalled")] == ["bad"] and log.next_due() is None
    post(log, "holder", append(good, done()))
    assert lease.acquire(store, lease.Lease("next", lease.Owner("elsewhere", 1, 0.0), False), 5.0)
    assert store.perform([send("bad"), Cancel("bad"), start("bad")]) == [OK] * 3
    assert post(log, "holder", sweep=True) == [] and pruning.prune(store, 0).runs == 1
    assert statuses(store) == {"bad": "stalled"}

    assert store.perform([Kill("bad")]) == [OK]
    assert queries.get_run(store, "bad").outcome == Outcome("cancelled", reason="killed")
    assert store.query("SELECT state FROM runs") == damaged
    assert store.query("SELECT id FROM tokens") == browse.inbox(store, 10, 0) == []
    assert pruning.prune(store, 0).runs == 1 and statuses(store) == {}


def test_an_ended_run_keeps_its_result(store, log):
    post(log, "holder", append(*claims(log, start("a")), done()))
    damage(store, "runs")
    assert queries.get_run(store, "a").outcome == Outcome("completed", VALUE)


@pytest.mark.parametrize("bad", ["admitted", "queued"])
def test_a_damaged_run_does_not_block_its_queue(store, log, bad):
    claims(log, *(start(id, queue=ONE_AT_A_TIME) for id in ("admitted", "queued", "next", "last")))
    damage(store, "runs", f"id = '{bad}'")
    store.perform([Kill("admitted")])
    store.perform([Kill("queued")])
    assert (statuses(store)["next"], statuses(store)["last"]) == ("running", "queued")


@pytest.mark.parametrize("table", ["runs", "watchers"])
def test_workflows_that_await_a_run_hear_of_its_end_all_the_same(store, log, table):
    ids = [f"w{index}" for index in range(IN_THE_ROW + 2)]
    _, *held = claims(log, start("target"), *map(start, ids))
    post(log, "holder", *(append(each, ev.Requested(1.0, "0", AwaitResult("target"))) for each in held))
    damage(store, table, "id = 'target'" if table == "runs" else "run_id = 'target'")
    store.perform([Kill("target")])
    assert {tuple(each.outcome.reason for each in logged(store, id, ev.Replied)) for id in ids} == {
        ("killed",)
    }
    assert store.query("SELECT id FROM watchers") == []


@pytest.mark.parametrize("table", ["queues", "lanes", "tokens", "suspensions", "write_keys", "streams"])
def test_other_rows_are_rebuilt(store, log, table):
    (claim,) = claims(log, *(start(id, queue=ONE_AT_A_TIME) for id in "abc"))
    chunks = [Chunk(f"s/{index}", VALUE, "0", "x") for index in range(IN_THE_ROW + 1)]
    post(log, "holder", append(claim, hook("t", "generated"), WAIT, chunks=chunks))
    store.perform([send("a", key="k")])
    damage(store, table, at=random.Random(table).randrange(30))

    assert [row.wait for _, row, _ in browse.inbox(store, 10, 0)] == [WAIT]
    outcomes = store.perform([send("a", key="k"), send(token="t"), Answer("a", "s", b"1")])
    assert [each.status for each in outcomes] == ["ok", "ok", "pending"]
    assert [each.token for each in logged(store, "a", ev.Message)] == ["", "t"]
    post(log, "holder", append(claim, done(), number=2, chunks=chunks))
    assert queries.get_run(store, "a").streams == {chunk.stream: 2 for chunk in chunks}
    assert statuses(store) == {"a": "completed", "b": "running", "c": "queued"}


@pytest.mark.parametrize("table", ["runs", "queues", "lanes", "tickets"])
def test_damage_neither_leaks_a_steps_slot_nor_gives_it_out_twice(store, log, table):
    held = claims(log, *map(start, "abc"))
    post(log, "holder", *(append(each, ev.StepQueued(1.0, "1", ONE_AT_A_TIME, "key")) for each in held))
    damage(store, table, *["id = 'a'"] if table == "runs" else [])
    for ended, left in (("a", [("b", "admitted"), ("c", "queued")]), ("c", [("b", "admitted")]), ("b", [])):
        store.perform([Kill(ended)])
        assert store.query("SELECT run_id, status FROM tickets ORDER BY run_id") == left
    assert store.query("SELECT id FROM lanes") == []


def test_a_lost_hook_type_leaves_no_row_to_collide_with(store, log):
    def hooks(prefix):
        names = [f"h{index}" for index in range(IN_THE_ROW + 1)]
        return [
            ev.HookOpened(1.0, name, name, prefix + name, b'{"type":"integer"}', "generated")
            for name in names
        ]

    first, other = claims(log, start("a"), start("other"))
    post(log, "holder", append(first, *hooks("t")))
    assert len(damage(store, "hook_types")) == 1
    leaving = append(first, number=2, known=first.length + 1, leave=ev.Continued(1.0, VALUE, None, []))
    (second,) = [each for each in post(log, "holder", leaving) if isinstance(each, Claim)]
    assert store.query("SELECT id FROM hook_types") == []
    post(log, "holder", append(second, *hooks("u")), append(other, done()))
    assert statuses(store) == {"a": "running", "other": "completed"}


def test_a_damaged_entry_stalls_its_run_and_never_reaches_a_holder(store, log):
    for claim in claims(log, start("bad"), start("good")):
        post(log, "holder", append(claim, step(), leave=WAITING))
    damaged = damage(store, "log", "run_id = 'bad' AND seq = 1", "data", at=-2)
    store.perform([send("bad"), send("good")])
    log = Log(store)
    mail = log.commit(
        [("heir", Hello("v1", 9, {})), ("client", *asks([AwaitResult("bad")]))], sweep=True
    ).mail
    assert {each.run_id: type(each) for each in mail["heir"]} == {"bad": Fenced, "good": Claim}
    assert "entry 1 of its log is damaged" in mail["client"][0].outcome.reason
    with pytest.raises(StoreError, match="entry 1 of the log of 'bad' is damaged"):
        queries.history(store, "bad")
    assert store.perform([Kill("bad")]) == [OK]
    assert store.query("SELECT data FROM log WHERE run_id = 'bad' AND seq = 1") == damaged
    assert pruning.prune(store, 0).runs == 1


def test_a_stream_is_read_up_to_its_damage_and_on_from_after_it(store, log):
    (claim,) = claims(log, start("a"))
    chunks = [Chunk("out", bytes([index]), "0", "x") for index in range(3)]
    for index, chunk in enumerate(chunks):
        post(log, "holder", append(claim, number=index + 1, chunks=[chunk]))
    damage(store, "chunks", "stop = 2", "data")
    assert (queries.chunks(store, "a", "out", 0), queries.chunks(store, "a", "out", 2)) == (
        chunks[:1],
        chunks[2:],
    )
    with pytest.raises(StoreError, match="damaged at chunk 1"):
        queries.chunks(store, "a", "out", 1)


def test_storing_a_large_value_again_mends_it_and_revives_its_runs(store, log):
    data = random.Random(0).randbytes(5 << 20)
    reference = blobs.shrink(data, lambda key, data: put_blob(store, key, data))
    key = blobs.blob_key(reference)
    (claim,) = claims(log, start("a", reference))
    damage(store, "blob_parts", "part = 0", "data")
    with pytest.raises(StoreError, match=f"{key} is damaged"):
        get_blob(store, key)
    post(log, "holder", append(claim, leave=Park("stalled", "damaged", force=True)))
    put_blob(store, key, data)
    assert get_blob(store, key) == data and statuses(store) == {"a": "running"}


def test_a_damaged_schedule_pauses_until_it_is_stored_again(store, log):
    rows = [schedules.ScheduleRow(id, "* * * * *", "UTC", "allow", start("")) for id in ("bad", "good")]
    for row in rows:
        schedules.put(store, row)
    damaged = damage(store, "schedules", "id = 'bad'")
    later = store.clock() + 60
    store.clock = lambda: later
    post(log, "client", sweep=True)
    assert [id.partition("@")[0] for id in statuses(store)] == ["good"] and log.next_due() > later
    assert schedules.get(store, "bad").paused
    with pytest.raises(StoreError, match="damaged"):
        schedules.set_paused(store, "bad", False)
    assert store.query("SELECT state FROM schedules WHERE id = 'bad'") == damaged
    schedules.put(store, rows[0])
    assert schedules.get(store, "bad").due_at > later


def test_a_damaged_route_starts_afresh(store):
    routes.save_route(store, "r", {"states": {"key": {"failures": 2}}, "probes": {}})
    damage(store, "routes", at=-10)
    assert routes.all_routes(store) == {"r": {}} and routes.load_route(store, "r")["states"] == {}


def test_a_damaged_lease_is_free_and_renewing_mends_it(store):
    ours = lease.Lease("ours", lease.Owner("elsewhere", 1, 0.0), False)
    lease.acquire(store, ours, 60.0)
    ((text,),) = store.query("SELECT value FROM forerun_meta WHERE id = 'engine'")
    for changed in (text[:-1], text[:20] + "00" + text[22:], "{" + text[1:]):
        store.transact(lambda tx: tx.db.update("forerun_meta", ("value",), [(changed, "engine")]))  # noqa: B023
        assert lease.live_lease(store) is None
        assert lease.renew(store, ours) and lease.live_lease(store).engine == "ours"


def test_a_lease_of_format_1_still_counts(store):
    text = (
        '{"engine":"old","owner":{"machine":"elsewhere","pid":1,"born":0},"private":false,"expires_at":1e11}'
    )
    store.transact(lambda tx: tx.db.update("forerun_meta", ("value",), [(text, "engine")]))
    assert lease.live_lease(store).engine == "old"


def test_sqlite_bytes_that_turned_into_text_are_damage_too(connect, tmp_path):
    store = connect(f"sqlite:///{tmp_path}/forerun.db")
    store.perform([start("bad"), start("good")])
    store.query("UPDATE runs SET state = CAST(state AS TEXT) WHERE id = 'bad'")
    assert statuses(store) == {"bad": "stalled", "good": "running"}


def test_a_changed_due_time_is_set_right(store, log):
    post(log, "holder", append(*claims(log, start("a")), leave=Park("waiting", "", 1e11)))
    store.query("UPDATE runs SET due_at = 1")
    assert post(log, "holder", sweep=True) == [] and log.next_due() == 1e11


@pytest.mark.parametrize("table", ["suspensions", "write_keys", "runs"])
def test_a_refused_answer_stays_refused(store, log, table):
    (claim,) = claims(log, start("a"))
    post(log, "holder", append(claim, WAIT))
    store.perform([Answer("a", "s", b"1"), Answer("a", "s", b"2")])
    post(log, "holder", append(claim, ev.Judged(1.0, "1", "too small", "s"), number=2))
    damage(store, table)
    (reply,) = post(log, "client", *asks([AwaitVerdict("a", 1)]))
    assert "too small" in reply.outcome.failure.message
    assert [each.status for each in store.perform([Answer("a", "s", b"2"), Answer("a", "s", b"3")])] == [
        "pending"
    ] * 2
    assert [each.receipt for each in logged(store, "a", ev.Answered)] == [1, 2, 3]


def test_a_damaged_environment_is_replaced_when_it_is_next_announced(store):
    program = lease.Owner.of(os.getpid())
    environments.announce(store, "id", program, "first", b"old", False)
    damage(store, "environments")
    environments.forget_earlier(store, "second")
    environments.announce(store, "id", program, "second", b"new", False)
    assert environments.sealed_for(store, "second", "id") == b"new"
