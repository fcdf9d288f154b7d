"""A home log and a node's log over one store, with the mail between them passed by hand."""

import pytest
from msgspec.structs import replace
from store_kit import VALUE, append, asks, done, hook, post, send, start, step

from forerun.storage.admin import queries
from forerun.storage.log import commands
from forerun.storage.log.home_log import HomeLog
from forerun.storage.log.node_log import NodeLog
from forerun.storage.model import events as ev
from forerun.storage.model.messages import (
    CARRIED_BYTES,
    Ask,
    Chunk,
    Claim,
    Evict,
    Fenced,
    Hello,
    Look,
    Offer,
    Park,
)
from forerun.storage.model.requests import AwaitChunks, Kill
from forerun.storage.model.run_states import backlog_of, offers_to


class Pair:
    def __init__(self, store, capacity):
        self.home, self.node = HomeLog(store), NodeLog(store, "node", ["home"])
        self.outbox = self.node.outboxes["home"]
        post(self.node, "holder", Hello("v1", capacity, {}))
        self.down(post(self.home, "node", *self.outbox.hello()))

    def ask(self, *mail):
        return self.home.commit([("client", each) for each in mail]).mail

    def down(self, mail):
        return self.node.commit([("home", each) for each in mail]).mail["holder"]

    def up(self):
        return self.home.commit([("node", each) for each in self.outbox.take()]).mail

    def claim(self, request):
        (claim,) = self.down(self.ask(Ask(0, request))["node"])
        self.up()
        return claim


@pytest.fixture
def pair(store):
    return Pair(store, capacity=2)


def test_only_a_run_s_start_and_result_leave_its_node(pair):
    claim = pair.claim(start("a", wait=True))
    for number in range(1, 4):
        post(pair.node, "holder", append(claim, step(str(number)), number=number, known=number))
        assert number == 1 or not pair.outbox.has_mail()
        assert Look not in map(type, pair.outbox.take())
    post(pair.node, "holder", append(claim, done(), number=4, known=4))
    mail = pair.up()
    assert [reply.outcome.status for reply in mail["client"]] == ["completed"] and not mail["node"]


def test_a_run_is_reported_only_while_someone_follows_it(pair, store):
    claim = pair.claim(start("a"))
    assert not pair.ask(Ask(1, AwaitChunks("a", "default", 0)))["client"]
    post(pair.node, "holder", append(claim, chunks=[Chunk("default", b"", "0", "e")]))
    assert [reply.ticket for reply in pair.up()["client"]] == [1]
    assert not queries.get_run(store, "a").followed


def test_a_report_that_crosses_an_offer_does_not_make_room(pair, store):
    (first,) = pair.ask(Ask(0, start("a")))["node"]
    offers = pair.ask(*asks([start("b"), start("c")]))["node"]
    assert [type(each) for each in offers] == [Offer]
    pair.down([first])
    assert not pair.up()["node"]
    assert queries.get_run(store, "c").holder == backlog_of("v1")


@pytest.mark.parametrize("size", [1, CARRIED_BYTES], ids=["grant", "offer"])
def test_a_node_with_no_room_gives_a_run_back(pair, size):
    (offer,) = pair.ask(Ask(0, start("a", bytes(size))))["node"]
    assert bool(offer.grant) == (size == 1)
    post(pair.home, "near", Hello("v1", 1, {}))
    pair.node.placement.drain("holder")
    assert not pair.down([offer])
    assert [type(each) for each in pair.up()["near"]] == [Claim]


def test_a_node_that_is_slow_to_answer_gets_only_offers_which_can_be_taken_back(pair, store):
    (granted,) = pair.ask(Ask(0, start("a")))["node"]
    later = store.clock() + 0.2
    store.clock = lambda: later
    (offered,) = pair.ask(Ask(1, start("b")))["node"]
    post(pair.home, "near", Hello("v1", 2, {}))
    assert pair.home.placement.set_responsive("node", False)
    (claim,) = pair.home.commit([("node", Evict(offers_to("node")))]).mail["near"]
    assert claim.run_id == "b"
    assert pair.down([granted, offered]) == [granted.grant.claim]


def test_a_grant_is_passed_on_only_once(pair):
    offers = pair.ask(Ask(0, start("a")))["node"]
    (claim,) = pair.down(offers)
    post(pair.node, "holder", append(claim, done()))
    assert not pair.down(offers)


def test_a_grant_that_crosses_its_holder_s_new_session_is_not_passed_on(pair):
    late = pair.ask(Ask(0, start("a")))["node"]
    pair.node.disconnect("holder")
    assert not post(pair.node, "holder", Hello("v1", 2, {}))
    assert not pair.down(late)
    (claim,) = pair.down(pair.up()["node"])
    assert claim.epoch > late[0].grant.claim.epoch


def test_a_run_goes_on_if_its_grant_is_lost(pair):
    (lost,) = pair.ask(Ask(0, start("a")))["node"]
    pair.home.disconnect("node")
    assert not pair.down(post(pair.home, "node", *pair.outbox.hello()))
    (claim,) = pair.down(pair.up()["node"])
    assert claim.epoch > lost.grant.claim.epoch
    assert not pair.down([lost])


def test_a_late_report_of_a_refusal_does_not_answer_a_later_call_with_that_key(pair):
    call = replace(send("a", key="k"), wait=True)
    park = Park("waiting", "")
    post(pair.node, "holder", append(pair.claim(start("a")), hook("t", "generated"), leave=park))
    claim = pair.claim(call)
    refusal = ev.Rejected(1.0, "0", "no", call=commands.key_of(call))
    post(pair.node, "holder", append(claim, refusal, leave=park))
    late = pair.outbox.take()
    assert [
        reply.outcome.status for reply in pair.home.commit([("node", each) for each in late]).mail["client"]
    ] == ["refused"]
    claim = pair.claim(call)
    assert not pair.home.commit([("node", each) for each in late]).mail["client"]
    post(pair.node, "holder", append(claim, ev.CallAnswered(1.0, commands.key_of(call), VALUE)))
    assert [reply.outcome.value for reply in pair.up()["client"]] == [VALUE]


def test_a_holder_hears_of_a_kill_even_if_the_hint_is_lost(pair):
    claim = pair.claim(start("a"))
    assert [(type(each), each.run_id) for each in pair.ask(Ask(1, Kill("a")))["node"]] == [(Look, "a")]
    pair.home.disconnect("node")
    assert pair.down(post(pair.home, "node", *pair.outbox.hello())) == [Fenced("a", claim.epoch)]


def test_a_late_report_does_not_answer_for_a_later_run_with_that_id(pair, store):
    post(pair.node, "holder", append(pair.claim(start("a")), done()))
    late = pair.outbox.take()
    store.transact(lambda tx: tx.runs.delete("a") or tx.db.delete("log", ("run_id",), [("a",)]))
    assert not pair.ask(Ask(1, start("a", wait=True)))["client"]
    assert not pair.home.commit([("node", each) for each in late]).mail["client"]


def test_a_home_finds_an_ending_that_is_never_reported(pair, store):
    post(pair.node, "holder", append(pair.claim(start("a", wait=True)), done()))
    due = pair.home.next_due()
    store.clock = lambda: due
    assert [reply.outcome.status for reply in post(pair.home, "client", sweep=True)] == ["completed"]
