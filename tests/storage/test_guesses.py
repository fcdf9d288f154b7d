"""On PostgreSQL a log guesses rows in place of reading them. That changes only its speed."""

from contextlib import closing, contextmanager

import pytest
from msgspec.structs import replace
from postgres_failover import pgbouncer
from postgres_proxy import Proxy
from store_kit import VALUE, append, asks, claims, hook, logged, post, send, start, step

from forerun.actors.cluster import store_access
from forerun.actors.cluster.address import Address
from forerun.errors import StoreError
from forerun.storage.db import guesses
from forerun.storage.db.keys import chosen_keys
from forerun.storage.log import commands
from forerun.storage.log.home_log import HomeLog
from forerun.storage.log.log import Log
from forerun.storage.log.node_log import NodeLog
from forerun.storage.log.store import open_store
from forerun.storage.model import events as ev
from forerun.storage.model.messages import (
    Ask,
    Confirm,
    Evict,
    Fenced,
    Hello,
    Park,
    Sighting,
)
from forerun.storage.model.requests import OK, AwaitResult, Kill


@pytest.fixture(params=["direct", "pooled", "encrypted"])
def far(request, postgres_url, tmp_path):
    """A proxy that counts round trips, and two stores that are opened through it."""
    keys = chosen_keys("ab" * 32) if request.param == "encrypted" else None

    @contextmanager
    def through(url):
        with (
            closing(Proxy(url)) as proxy,
            closing(open_store(proxy.url, keys=keys)) as one,
            closing(open_store(proxy.url, keys=keys)) as other,
        ):
            one.perform([start("warm"), Kill("warm")])  # A store's maker has yet to look up its columns.
            yield proxy, one, other

    if request.param == "pooled":
        with pgbouncer(postgres_url, tmp_path, connections=2) as url, through(url) as opened:
            yield opened
    else:
        with through(postgres_url) as opened:
            yield opened


def test_each_hop_of_a_run_on_a_node_costs_at_most_one_round_trip(far):
    proxy, *stores = far
    home, node = HomeLog(stores[0]), NodeLog(stores[1], "node", ["home"])
    outbox = node.outboxes["home"]
    post(node, "holder", Hello("v1", 10, {}))
    post(node, "home", *post(home, "node", *outbox.hello()))

    def hop(log, peer, *mail, round_trips=1):
        before = proxy.round_trips
        sent = log.commit([(peer, each) for each in mail]).mail
        assert proxy.round_trips == before + round_trips
        return sent

    def grant(ticket, request):
        (claim,) = hop(node, "home", *hop(home, "client", Ask(ticket, request))["node"], round_trips=0)[
            "holder"
        ]
        return claim

    def report():
        replies = hop(home, "node", *outbox.take(), round_trips=0)["client"]
        return [(each.ticket, each.outcome.value) for each in replies]

    park, page = Park("waiting", ""), bytes(50_000)
    claim = grant(0, start("a", page, wait=True))
    assert len(claim.entries) == 1
    hop(node, "holder", append(claim, step()))
    hop(home, "client", Ask(1, AwaitResult("a")))
    hop(node, "holder", append(claim, hook("t", "generated"), number=2, known=2, leave=park))
    assert report() == []
    claim = grant(2, send(token="t", key="k"))
    assert claim.entries == [ev.pack(logged(stores[0], "a", ev.Message))]
    hop(node, "holder", append(claim, ev.HookClosed(1.0, "0", "inbox", "t"), ev.Completed(1.0, page)))
    assert report() == [(0, page), (1, page)]
    assert home.next_due()
    home.commit([], sweep=True)
    assert home.next_due() is None

    hop(node, "holder", append(grant(3, start("b")), hook("u", "generated"), leave=park))
    assert report() == []
    for ticket in 4, 5:
        claim = grant(ticket, call := replace(send("b", key=str(ticket)), wait=True))
        hop(node, "holder", append(claim, ev.CallAnswered(1.0, commands.key_of(call), VALUE), leave=park))
        assert report() == [(ticket, VALUE)]


def test_a_log_never_misses_what_another_program_has_written(far):
    _, ours, theirs = far
    log = Log(ours)
    told, killed, taken, calm = claims(log, *map(start, ["told", "killed", "taken", "calm"]))
    theirs.perform([send("told", key="k"), Kill("killed"), start("theirs", b"\x02")])
    other = Log(theirs)

    (confirm,) = post(log, "holder", append(told, step()))
    assert confirm.entries == [ev.pack(logged(theirs, "told", ev.Message)), None]
    for claim, harm in (killed, lambda: None), (taken, lambda: post(other, "boss", Evict("holder"))):
        log._guesses._doubt = log._guesses._pause = 0
        (confirm,) = post(log, "holder", append(calm, step(), number=1))
        harm()
        assert type(confirm) is Confirm and log._guesses.of(claim.run_id)
        assert post(log, "holder", append(claim, step())) == [Fenced(claim.run_id, claim.epoch)]
        assert logged(theirs, claim.run_id, ev.StepCompleted) == []
    for request, status in (send("told", key="k"), "ok"), (start("theirs"), "refused"):
        log._guesses._doubt = log._guesses._pause = 0
        assert post(log, "client", *asks([request]))[0].outcome.status == status
    assert len(logged(theirs, "told", ev.Message)) == len(logged(theirs, "theirs")) == 1


def test_a_log_that_keeps_guessing_wrong_stops_for_a_while(postgres_url, connect):
    with closing(Proxy(postgres_url)) as proxy:
        log = Log(connect(proxy.url))
        claims(log, start("a"))
        post(log, "client", Ask(0, Kill("a")))
        before = proxy.round_trips
        for _ in range(100):
            assert post(log, "client", Ask(0, start("a")))[0].outcome == OK
        assert proxy.round_trips - before < 120


def test_sightings_are_bounded(monkeypatch):
    monkeypatch.setattr(guesses, "_BYTES", 100_000)
    known = guesses.Guesses()
    for n in range(1000):
        known.keep(f"r{n}", Sighting(1, bytes(1000), {}, {("tokens", f"t{n}"): b"x"}))
        known.keep("busy", Sighting(n, b"x", {n: bytes(n * 100)}, {("write_keys", f"k{n}"): b"x"}))
    known.keep("large", Sighting(1, bytes(20_000), {}, {}))
    assert 50 < len(known._runs) < 100 and len(known._others) < 110
    assert known.of("r999") and known.of("busy") and not known.of("large")


def test_a_connection_that_is_only_called_through_is_closed_while_idle(postgres_url, connect, monkeypatch):
    connect(postgres_url)
    with closing(store_access.StoreAccess(Address(postgres_url))) as access:

        def ask(store):
            access.close_if_idle()
            assert store.query("SELECT 1") == [(1,)]
            return store

        first = access.call(ask)
        access.close_if_idle()
        monkeypatch.setattr(store_access, "_IDLE_SECONDS", 0.0)
        assert access.call(ask) is first
        access.close_if_idle()
        with pytest.raises(StoreError, match="closed"):
            first.query("SELECT 1")
        assert access.call(ask) is not first
