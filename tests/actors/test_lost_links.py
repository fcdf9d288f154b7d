"""What clients and actors do while they are cut off, with stand-ins for Ray's parts."""

import asyncio
import time
from unittest.mock import Mock

import pytest

import forerun as fr
from forerun.actors.cluster.address import Address
from forerun.actors.log import log_actor, node_log_actor
from forerun.client import runs
from forerun.errors import EngineError, StoreUnavailable
from forerun.storage.admin import lease


def test_a_node_that_has_lost_the_store_stays_silent_so_that_its_offers_are_taken_back(
    tmp_path, connect, monkeypatch
):
    store = connect(url := f"sqlite:///{tmp_path}/forerun.db")
    monkeypatch.setattr(Address, "open", lambda self, create: store)
    monkeypatch.setattr(node_log_actor, "Channel", channel := Mock())
    monkeypatch.setattr(log_actor, "LogMetrics", Mock())
    monkeypatch.setattr(log_actor, "calm_collector", Mock())
    monkeypatch.setattr(log_actor, "memory", Mock())

    async def scene():
        actor = node_log_actor.NodeLogActor(Address(url), "node")
        actor._tick()
        assert channel.call_count == 1
        with monkeypatch.context() as outage:
            outage.setattr(store.db, "query", Mock(side_effect=StoreUnavailable("no route")))
            actor._start_over(StoreUnavailable("no route"))
            actor._tick()
            assert channel.call_count == 1 and channel.return_value.close.called
        actor._tick()
        assert channel.call_count == 2

    asyncio.run(scene())


def test_the_engine_s_actors_are_found_while_the_client_has_no_link(tmp_path, connect, monkeypatch):
    store = connect(url := f"sqlite:///{tmp_path}/forerun.db")
    assert lease.acquire(store, lease.Lease("engine", lease.Owner("elsewhere", 1, time.time()), True), 600)
    client = Mock()
    client.transport.address = Address(url)
    client.access.call = lambda fn: fn(store)
    monkeypatch.setattr(runs, "current", lambda address: client)

    monkeypatch.setattr(Address, "actor", lambda self, name: (self.engine, name))
    assert fr.log_actor("a") == ("engine", "log-0")
    monkeypatch.setattr(Address, "actor", Mock(side_effect=ValueError))
    with pytest.raises(EngineError, match="not on a Ray that this program has joined"):
        fr.log_actor("a")
