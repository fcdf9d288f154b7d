"""What the log promises, on both databases."""

import os
from collections import Counter, OrderedDict, defaultdict
from functools import partial

import pytest
from store_kit import VALUE, append, asks, claims, done, hook, logged, post, send, start, step

from forerun.errors import NotFound, StoreError
from forerun.storage.admin import browse, lease, queries
from forerun.storage.codec.values import encode
from forerun.storage.db.database import Contended
from forerun.storage.log import same_start
from forerun.storage.log.log import Log
from forerun.storage.log.store import get_blob, put_blob
from forerun.storage.model import events as ev
from forerun.storage.model.messages import (
    Append,
    Ask,
    Chunk,
    Claim,
    Confirm,
    Evict,
    Fenced,
    Hello,
    Park,
    Reply,
)
from forerun.storage.model.requests import OK, AwaitResult, Kill, QueueLimits, SetAttributes


@pytest.fixture
def log(store):
    return Log(store)


def test_a_stale_holder_is_refused_even_by_a_stale_log(store, log, connect, store_url):
    (old,) = claims(log, start("a"))
    newer = Log(connect(store_url))
    (new,) = newer.commit([("heir", Hello("v1", 1, {})), ("boss", Evict("holder"))]).mail["heir"]
    assert new.epoch > old.epoch
    assert post(log, "holder", append(old, step("stale"))) == [Fenced("a", old.epoch)]
    post(newer, "heir", append(new, step("fresh")))
    assert logged(store, "a", ev.StepCompleted) == [step("fresh")]


def test_a_resent_append_is_stored_once_and_a_gap_is_refused(store, log):
    (claim,) = claims(log, start("a"))
    first = append(claim, step(), chunks=[Chunk("out", VALUE, "0", "x")])
    assert post(log, "holder", first) == post(Log(store), "holder", first)
    fenced, afresh = post(log, "holder", append(claim, step("2"), number=3))
    assert fenced == Fenced("a", claim.epoch) and afresh.epoch > claim.epoch
    assert logged(store, "a", ev.StepCompleted) == [step()]
    assert len(queries.chunks(store, "a", "out", 0)) == 1


def test_parking_is_refused_until_the_holder_has_seen_everything(store, log):
    (claim,) = claims(log, start("a"))
    store.perform([send("a")])
    (refused,) = post(log, "holder", append(claim, step(), leave=Park("waiting", "inbox")))
    message, own = refused.entries
    assert not refused.released and own is None
    assert isinstance(ev.unpack_events(message)[0], ev.Message)
    park = append(claim, number=2, known=refused.length, leave=Park("waiting", "inbox"))
    assert post(log, "holder", park)[0].released
    assert queries.get_run(store, "a").status == "waiting"


def test_a_sweep_finds_what_was_written_straight_to_the_store(store, log, connect, store_url):
    post(log, "holder", Hello("v1", 1, {}))
    assert log.next_due() is None
    connect(store_url).perform([start("a"), start("b")])
    assert log.next_due() <= store.clock()
    (first,) = post(log, "holder", sweep=True)
    assert queries.loads(store) == ({"holder": 1}, {"v1": 1})
    _, second = post(Log(store), "holder", Hello("v1", 1, {first.run_id: first.epoch}), append(first, done()))
    assert {first.run_id, second.run_id} == {"a", "b"}


def test_a_run_that_cannot_be_read_fails_alone(store, log):
    bad, good = claims(log, start("bad"), start("good"))
    store.transact(lambda tx: tx.db.update("runs", ("state",), [(b"\xc1", "bad")]))
    mail = post(log, "holder", append(bad, step()), append(good, step()), Ask(1, Kill("bad")))
    assert Fenced("bad", bad.epoch) in mail
    assert [each.run_id for each in mail if isinstance(each, Confirm)] == ["good"]
    assert [each.outcome.status for each in mail if isinstance(each, Reply)] == ["ok"]
    assert logged(store, "good", ev.StepCompleted) == [step()]


@pytest.mark.parametrize(
    "bad",
    [
        start("nul\0"),
        start("half\ud800"),
        start("x", attributes={"a": "nul\0"}),
        start("x", queue=QueueLimits("nul\0")),
        start("x", priority=1 << 40),
        SetAttributes("first", {"a": "half\ud800"}),
        send("first\0"),
        send(token="nul\0"),
    ],
    ids=lambda request: type(request).__name__,
)
def test_a_request_that_cannot_be_stored_fails_alone(store, log, bad):
    replies = post(log, "client", *asks([start("first"), bad, start("last")]))
    assert {reply.ticket: reply.outcome.status for reply in replies} == {0: "ok", 1: "refused", 2: "ok"}
    assert [run.id for run in browse.find_runs(store)] == ["last", "first"]
    assert not logged(store, "first", ev.Message)


def test_an_append_that_cannot_be_stored_stalls_only_its_run(store, log):
    bad, good = claims(log, start("bad"), start("good"))
    post(log, "holder", append(bad, ev.AttributesSet(1.0, "0", {"a": "nul\0"})), append(good, done()))
    assert [run.status for run in browse.find_runs(store)] == ["completed", "stalled"]


@pytest.mark.parametrize("name", ["a\0", "a\0b", "a\ud800"], ids=ascii)
def test_a_name_that_no_run_can_have_finds_nothing(store, name):
    store.perform([start("a", attributes={"a": "a"})])
    with pytest.raises(NotFound):
        queries.get_run(store, name)
    assert browse.find_runs(store, attributes={"a": name}) == []


def test_text_stays_text(store):
    names = [
        "?",
        "%s %(x)s %",
        "$1",
        "'; DROP TABLE runs; --",
        '{"a",b}',
        "NULL",
        "\\x00",
        "é😀\n",
        "{given}",
    ]
    assert set(store.perform([start(name, attributes={name: name}) for name in names])) == {OK}
    for name in names:
        assert [run.id for run in browse.find_runs(store, attributes={name: name})] == [name]
        assert queries.attributes(store, name) == {name: name}
    assert store.query("SELECT '?', '100%' FROM runs WHERE id = ?", ("?",)) == [("?", "100%")]


def test_runs_are_listed_newest_first_in_pages(store):
    store.perform([start(f"r{index}", attributes={"odd": str(index % 2)}) for index in range(1200)])
    store.perform([Kill(f"r{index}") for index in range(600)])
    page = browse.find_runs(store, "cancelled", "flow", {"odd": "1"}, limit=2, before="r599")
    assert [run.id for run in page] == ["r597", "r595"]
    assert len(browse.find_runs(store, "running", limit=1 << 40)) == 600


def test_a_token_has_one_holder_and_is_free_when_that_run_ends(store, log):
    a, b = claims(log, start("a"), start("b"))
    post(log, "holder", append(a, hook("t")), append(b, hook("t")))
    assert [logged(store, id, ev.Replied)[0].outcome.status for id in "ab"] == ["ok", "refused"]
    assert store.perform([send(token="t", key="k")] * 2) == [OK, OK]
    post(log, "holder", append(a, done(), number=2))
    assert store.perform([send(token="t", key="k")]) == [OK]
    assert store.perform([send(token="t")])[0].status == "refused"
    assert len(logged(store, "a", ev.Message)) == 1


def test_a_queue_admits_by_priority_and_then_in_order(store):
    queue = QueueLimits("q", 1)
    store.perform(
        [start(id, queue=queue, priority=rank) for id, rank in zip("abcd", (0, 5, 0, 5), strict=True)]
    )
    order = []
    while running := browse.find_runs(store, "running"):
        order += [run.id for run in running]
        store.perform([Kill(running[0].id)])
    assert order == list("bdac")


def test_a_commit_that_collides_is_made_again_as_if_for_the_first_time(store, log, monkeypatch):
    post(log, "holder", Hello("v1", 1, {}))
    (first,) = claims(log, start("first", wait=True), start("second"))
    failures, commit = [Contended("busy")], store.db.commit

    def collide():
        if failures:
            raise failures.pop()
        commit()

    monkeypatch.setattr(store.db, "commit", collide)
    mail = log.commit([("holder", append(first, done())), ("other", Ask(7, AwaitResult("second")))]).mail
    assert not failures
    assert [(reply.ticket, reply.outcome.status) for reply in mail["client"]] == [(0, "completed")]
    assert [(type(each), each.run_id) for each in mail["holder"]] == [(Confirm, "first"), (Claim, "second")]
    assert log.placement.seats["holder"].runs == {"second"}
    assert len(log.commit([("holder", append(mail["holder"][1], done()))]).mail["other"]) == 1


def test_a_failed_transaction_leaves_nothing(store):
    def work(tx):
        tx.db.insert("routes", ("id", "state"), [("r", b"")])
        assert tx.db.query("SELECT id FROM routes") == [("r",)]
        raise KeyError

    with pytest.raises(KeyError):
        store.transact(work)
    assert store.query("SELECT id FROM routes") == []


def test_a_long_log_is_read_in_pages(store, log):
    (claim,) = claims(log, start("a"))
    store.perform([send("a")] * 3000)
    entries, number = [], 0
    while len(entries) < 3000:
        number += 1
        entries += post(log, "holder", Append("a", claim.epoch, number, 1 + len(entries)))[0].entries
    assert number > 1
    assert [event for entry in entries for event in ev.unpack_events(entry)] == logged(store, "a")[1:]


@pytest.mark.parametrize("size", [0, 1, 9 << 20])
def test_a_large_value_comes_back_whole(store, size):
    data = os.urandom(size)
    put_blob(store, "key", data)
    put_blob(store, "key", data)
    assert get_blob(store, "key") == data


def test_half_a_large_value_is_never_read_and_can_be_finished(store):
    data = os.urandom(5 << 20)
    put_blob(store, "key", data)
    store.transact(lambda tx: tx.db.delete("blob_parts", ("blob_id", "part"), [("key", 1)]))
    with pytest.raises(StoreError, match="has lost"):
        get_blob(store, "key")
    put_blob(store, "key", data)
    assert get_blob(store, "key") == data


def test_the_lease_passes_on_only_when_it_ends_and_fences_every_hold(store, log):
    old, new = (lease.Lease(name, lease.Owner.of(os.getpid()), False) for name in ("old", "new"))
    assert lease.acquire(store, old, 60)
    assert lease.acquire(store, old, 60), "a resend must get the same answer"
    (claim,) = claims(log, start("a"))
    assert not lease.acquire(store, new, 60)
    later = store.clock() + 61
    store.clock = lambda: later
    assert lease.acquire(store, new, 60)
    assert not lease.renew(store, old)
    lease.release(store, "old")
    assert lease.live_lease(store).engine == "new"
    assert post(log, "holder", append(claim, step())) == [Fenced("a", claim.epoch)]


def test_a_start_is_repeated_whatever_the_order_of_its_dicts(store):
    def arguments(pairs, kind):
        return encode([{"outer": kind(dict(pairs)), "tuple keys": {(key,): value for key, value in pairs}}])

    def repeats(request):
        """As the sender judges it, from the arguments that come with the store's refusal."""
        (outcome,) = store.perform([request])
        if same_start.is_reordering(outcome.value, request.args):
            (outcome,) = store.perform([start(request.run_id, outcome.value)])
        return outcome is OK

    pairs = [("a", 1), ("b", 2)]
    for id, kind in enumerate([dict, Counter, partial(defaultdict, list), OrderedDict]):
        variants = pairs, pairs[::-1], [("b", 2), ("a", True)], [("b", 1), ("a", 2)]
        made = [start(str(id), arguments(each, kind)) for each in variants]
        assert list(map(repeats, made)) == [True, kind is not OrderedDict, False, False]
    assert repeats(start("0", arguments(pairs[::-1], dict)))
    pairs = [(2**70 + index, index) for index in range(40)]
    made = [start("huge keys", encode(dict(each))) for each in (pairs, pairs[::-1], pairs[1:])]
    assert list(map(repeats, made)) == [True, True, False]


def test_a_pool_without_a_holder_costs_later_commits_nothing(log):
    claims(log, *(start(f"r{index}", dedicated=True) for index in range(3)))
    assert not log._backlogs
    (claim,) = post(log, "own", Hello("v1/run/r1", 1, {}))
    assert claim.run_id == "r1"
    log.disconnect("own")
    log.commit([])
    assert not log._backlogs
