"""PostgreSQL relays a lone run's hints between logs, ahead of the Ray calls that also carry them."""

import asyncio
import math
from contextlib import closing

import pytest
from postgres_failover import pgbouncer
from store_kit import VALUE, append, asks, done, post, start

from forerun.actors.log.relay_listener import RelayListener
from forerun.errors import StoreError
from forerun.storage.admin import queries
from forerun.storage.db import postgres, postgres_wire
from forerun.storage.db.database import WrongGuess
from forerun.storage.log import relay
from forerun.storage.log.home_log import HomeLog
from forerun.storage.log.node_log import NodeLog
from forerun.storage.log.store import open_store
from forerun.storage.model.messages import Ask, Hello, Look


class Ear:
    def __init__(self, store):
        self.store, self.letters = store, asyncio.Queue()
        self.listener = RelayListener(store.db, self.letters.put_nowait)
        self.key = self.listener.key

    async def next(self):
        return await asyncio.wait_for(self.letters.get(), 60)


@pytest.fixture
def play(postgres_url):
    """Runs a scene with two stores that each listen."""

    async def stage(scene):
        with closing(open_store(postgres_url)) as one, closing(open_store(postgres_url)) as other:
            await scene(Ear(one), Ear(other))

    return lambda scene: asyncio.run(stage(scene))


def tell(sender, receiver, run_id):
    sender.store.transact(lambda tx: relay.send(tx.db, receiver.key, Look(run_id)))


def logs(at_home, at_node):
    home = HomeLog(at_home.store, relay_key=at_home.key)
    node = NodeLog(at_node.store, "n", ["home"], at_node.key)
    post(node, "holder", Hello("v1", 10, {}))
    post(node, "home", *post(home, "n", *node.outboxes["home"].hello()))
    return home, node


def test_a_lone_run_needs_no_call_between_its_logs_and_the_copies_change_nothing(play):
    async def scene(at_home, at_node):
        home, node = logs(at_home, at_node)
        for ticket, run_id in enumerate("ab"):
            commit = home.commit([("client", Ask(ticket, start(run_id, wait=True)))])
            assert not commit.short_pools  # It knows that the last run has left its holder.
            (claim,) = node.hear([await at_node.next()])[0].mail["holder"]
            post(node, "holder", append(claim, done()))
            (reply,) = home.hear([await at_home.next()])[0].mail["client"]
            assert (reply.ticket, reply.outcome.value) == (ticket, VALUE)
            assert not node.commit([("home", each) for each in commit.mail["n"]]).mail["holder"]
        assert not home.commit([("n", each) for each in node.outboxes["home"].take()]).mail["client"]

    play(scene)


def test_a_batch_a_large_value_and_a_failed_commit_are_not_relayed(play):
    async def scene(at_home, at_node):
        home, _ = logs(at_home, at_node)
        post(home, "client", *asks([start("a"), start("b")]))
        post(home, "client", Ask(2, start("c", bytes(8000))))

        def guess_wrong(tx):
            tx.db.expect("runs", {"a": None})
            relay.send(tx.db, at_node.key, Look("a"))

        with pytest.raises(WrongGuess):
            at_home.store.transact(guess_wrong)
        tell(at_home, at_node, "last")
        assert await at_node.next() == (relay.PEER, Look("last"))

    play(scene)


def test_a_listener_hears_after_a_read_and_on_its_next_connection_but_only_under_its_key(play):
    async def scene(one, other):
        other.store.transact(lambda tx: tx.runs.get("none"))  # Its ending is not waited for.
        for payload in "", "é", "AAAA":
            one.store.query("SELECT pg_notify(?, ?)::text", (other.listener.channel, payload))
        tell(one, other, "a")
        assert (await other.next())[1] == Look("a")

        one.store.query("SELECT pg_terminate_backend(?)", other.store.query("SELECT pg_backend_pid()")[0])
        while other.listener.key:
            await asyncio.sleep(0.005)
        other.store.query("SELECT 1")
        tell(one, other, "b")
        other.store.query("SELECT 1")  # It may arrive with an answer.
        assert (await other.next())[1] == Look("b")

    play(scene)


def test_a_commit_stands_although_its_notification_fails(play, monkeypatch):
    async def scene(at_home, at_node):
        home, _ = logs(at_home, at_node)
        monkeypatch.setattr(postgres, "_NOTIFY", "SELECT no_such_function(?::text, ?::text)")
        assert post(home, "client", Ask(0, start("a")))[0].outcome.status == "ok"
        assert queries.get_run(at_home.store, "a").holder == "holder"

    play(scene)


def test_a_log_whose_notification_fails_sends_no_more_for_a_while(play, monkeypatch):
    async def scene(one, other):
        # Like the wait for the server's notification lock, this fails only when its transaction commits.
        one.store.query("CREATE TEMP TABLE pair (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
        with pytest.raises(StoreError, match="duplicate key"):  # Only a notification may fail silently.
            one.store.query("INSERT INTO pair VALUES (1), (1)")
        monkeypatch.setattr(postgres_wire, "_OPTIONAL_PAUSE_SECONDS", math.inf)
        with monkeypatch.context() as patch:
            patch.setattr(postgres, "_NOTIFY", "INSERT INTO pair VALUES (sign(length(?))), (sign(length(?)))")
            tell(one, other, "failed")
        tell(one, other, "skipped")
        tell(other, other, "last")
        assert (await other.next())[1] == Look("last")

    play(scene)


def test_nothing_is_relayed_through_a_pooler(postgres_url, tmp_path):
    async def scene(url):
        with closing(open_store(url)) as store:
            assert not Ear(store).key

    with pgbouncer(postgres_url, tmp_path, connections=1) as url:
        asyncio.run(scene(url))
