"""How the supervisor tells that one node has lost the store, with stand-ins for Ray's parts."""

import asyncio
from itertools import count
from unittest.mock import AsyncMock, Mock

import pytest
from ray.exceptions import ActorUnavailableError

from forerun.actors.cluster.nodes import Node
from forerun.actors.cluster.settings import Settings
from forerun.actors.supervisor import node_logs
from forerun.actors.supervisor.heartbeats import WatchedActor
from forerun.actors.supervisor.supervisor import Supervisor
from forerun.storage.model.messages import Evict

NODES = [Node("head", "a", {}), Node("far", "b", {})]


class Scene:
    """A lease of 10 s, a worker node's log, and a supervisor that looks at the store once a second."""

    def __init__(self, monkeypatch):
        monkeypatch.setattr(node_logs, "restart_when_frozen", watch := AsyncMock())
        monkeypatch.setattr(node_logs.spawn, "spawn", Mock())
        monkeypatch.setattr(node_logs.nodes, "on", Mock(return_value={}))
        self.logs = node_logs.NodeLogs(Mock(), Settings(), "head")
        self.logs.keep_only(["far"])
        self.answer = lambda trouble="": watch.call_args.args[2]({"trouble": trouble})
        self.now = self.logs._looked_at

    def look(self, after=1.0):
        self.now += after
        self.logs.find_cut_off(NODES, self.now)
        return self.logs.cut_off

    def seconds_until_cut_off(self, meanwhile=lambda: None):
        return next(second for second in count(1) if meanwhile() or self.look() or second == 100)


@pytest.mark.parametrize("trouble", ["the connection was refused", None])
def test_a_node_is_left_once_its_log_has_complained_or_been_silent_for_the_lease(monkeypatch, trouble):
    async def play():
        scene = Scene(monkeypatch)
        assert scene.seconds_until_cut_off(scene.answer) == 100
        scene.answer()
        assert scene.seconds_until_cut_off(lambda: trouble and scene.answer(trouble)) == 13

        (log,) = scene.logs.by_name.values()
        log.needed_at -= 60
        assert scene.logs.keep_only([]) == []  # It stays, to tell when the node is back.
        scene.answer()
        assert not scene.look()

    asyncio.run(play())


def test_neither_a_slow_start_nor_an_outage_of_the_store_counts_against_a_node(monkeypatch):
    async def play():
        scene = Scene(monkeypatch)
        assert scene.seconds_until_cut_off() == 33
        scene.answer()
        scene.answer("the server is down")
        assert not scene.look(after=3600)

    asyncio.run(play())


def test_only_the_runs_that_the_actor_has_given_up_are_taken_and_none_is_suspected():
    handle, order = Mock(), AsyncMock()
    handle.give_up.remote = AsyncMock(return_value=frozenset({"busy"}))
    actor = WatchedActor("holder", handle, "pool", Settings(), order)
    asyncio.run(actor.evacuate())
    order.assert_awaited_once_with(Evict("holder", strikes=0, spared=frozenset({"busy"})))
    assert actor.draining and not actor.is_evacuating


def test_runs_that_were_given_up_unheard_are_taken_although_the_node_is_back():
    handle, order = Mock(), AsyncMock()
    handle.give_up.remote = AsyncMock(side_effect=[ActorUnavailableError("", None), frozenset({"busy"})])
    actor = WatchedActor("holder", handle, "pool", Settings(), order)
    actor.node, actor.load, actor.heartbeat = "far", 2, Mock(has_given_up=True)
    supervisor = Mock(_run_actors={"holder": actor}, _start=asyncio.run)
    for supervisor._node_logs.cut_off in (["far"], [], []):
        Supervisor._leave_cut_off_nodes(supervisor)
    order.assert_awaited_once_with(Evict("holder", spared=frozenset({"busy"})))
