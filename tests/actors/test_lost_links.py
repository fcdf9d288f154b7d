"""What clients and actors do while they are cut off, mostly with stand-ins for Ray's parts."""

import asyncio
import os
import time
from unittest.mock import Mock

import pytest
import ray
from harness import until

import forerun as fr
from forerun.actors.cluster import lost_kills, ray_settings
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
    monkeypatch.setattr(log_actor, "LostKillWatch", Mock())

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


@pytest.mark.parametrize(
    ("record", "ends"),
    [(os.getpid(), False), (ConnectionError, False), (None, True), (os.getpid() + 1, True)],
    ids=["alive", "head out of reach", "dead", "restarted"],
)
def test_an_actor_that_nobody_calls_ends_if_ray_has_given_it_up(monkeypatch, record, ends):
    for name in ("ray", "threading"):
        monkeypatch.setattr(lost_kills, name, Mock())
    monkeypatch.setattr(lost_kills, "os", system := Mock(getpid=os.getpid))
    monkeypatch.setattr(ray_settings, "live_pid_of", ask := Mock(side_effect=[record]))
    watch = lost_kills.LostKillWatch()
    for _ in range(3):
        watch.note_call()
        watch.check()
    assert not ask.called
    watch.check()
    assert (ask.call_count, system._exit.called) == (1, ends)


def test_the_head_s_record_has_an_actor_s_process_until_it_is_killed(shared_ray):
    @ray.remote(num_cpus=0)
    class Actor:
        def identity(self):
            id = ray.get_runtime_context().get_actor_id()
            return id, os.getpid(), ray_settings.live_pid_of(id)

    id, pid, recorded = ray.get((actor := Actor.remote()).identity.remote())
    assert recorded == pid
    ray.kill(actor)
    until(lambda: ray_settings.live_pid_of(id) is None)
