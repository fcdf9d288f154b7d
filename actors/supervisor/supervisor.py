"""The supervisor: keeps the engine's lease, its log actors and its pools. It can be restarted."""

import asyncio
import logging
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import ray
from msgspec.structs import replace
from ray.exceptions import RayError

from forerun.actors.cluster import memory, nodes, ray_settings, spawn
from forerun.actors.cluster.address import SUPERVISOR, Address
from forerun.actors.cluster.environment import Environment, Starter
from forerun.actors.cluster.settings import Settings
from forerun.actors.cluster.store_access import StoreAccess
from forerun.actors.log.log_actor import start_log_actors
from forerun.actors.run.run_actor import start_run_actor
from forerun.actors.supervisor.environment_registry import EnvironmentRegistry
from forerun.actors.supervisor.heartbeats import WatchedActor
from forerun.actors.supervisor.liveness import restart_when_frozen
from forerun.actors.supervisor.node_logs import NodeLogs
from forerun.actors.supervisor.nodeless import Nodeless
from forerun.actors.supervisor.pools import Pools
from forerun.errors import EngineError, StoreError
from forerun.storage.admin import environments, queries
from forerun.storage.admin import lease as leases
from forerun.storage.admin.lease import Lease, Owner
from forerun.storage.admin.retention import Retention
from forerun.storage.codec.exceptions import printable
from forerun.storage.log.store import sqlite_path
from forerun.storage.model.messages import Drain, Evict
from forerun.storage.model.rows import Pool
from forerun.storage.model.run_states import backlog_of, offers_to

logger = logging.getLogger("forerun")

_TICK_SECONDS = 1.0
_START_TRIES = 3


class Supervisor:
    """Starts, watches and ends an engine's run actors. No step or message passes through it."""

    def __init__(self, address: Address, settings: Settings, lease: Lease, starter: Starter) -> None:
        memory.shield()
        self._address = address
        self._settings = settings
        lease = replace(lease, job=ray.get_runtime_context().get_job_id())
        # On a cluster the engine outlives the program that started it, but not this node.
        self._lease = lease if lease.private else replace(lease, owner=Owner.of(ray_settings.raylet_pid()))
        self._access = StoreAccess(address)
        self._environments = EnvironmentRegistry(address, self._access, starter, settings.runtime_env)
        self._in_use: dict[str, Environment] = {}  # by pool
        self._winding_down = False
        self._logs = start_log_actors(address, settings)
        self._run_actors: dict[str, WatchedActor] = {}
        self._nodes = nodes.alive()
        # Only one process writes to a SQLite file, so there every node uses the home log.
        self._node_logs = NodeLogs(address, settings, "" if sqlite_path(address.url) else self._nodes[0].id)
        self._growth = nodes.Growth(settings.busy_share, settings.add_nodes_after or 0)
        self._pools = Pools(settings.pool_size)
        self._nodeless = Nodeless()
        self._crowded: set[str] = set()
        self._failed_starts: Counter[str] = Counter()  # Consecutive failures, by pool.
        self._wake = asyncio.Event()
        self._probing = asyncio.Lock()
        self._probed_at = 0.0
        self._tasks: set[asyncio.Task[None]] = set()
        self._node_logs.adopt(names := spawn.actor_names(address))
        for name in names:
            if name.startswith(spawn.RUN_ACTOR):
                with suppress(ValueError):
                    self._adopt(name, address.actor(name), "")
        self._start(self._repeat(self._renew_lease, leases.LEASE_SECONDS / 5))
        self._start(self._repeat(self._keep_pools, 0))
        self._start(self._forget_earlier_environments())
        if settings.retain is not None:
            self._start(self._prune(Retention(settings.retain)))
        if not lease.private:
            self._start(self._repeat(self._watch_nodes, _TICK_SECONDS))
        for log in self._logs:
            self._start(restart_when_frozen(log, settings.silence_limit))

    def __repr__(self) -> str:
        return "Forerun supervisor"

    async def grow(self, pools: list[str]) -> None:
        """A log actor found no idle holder in these pools."""
        self._crowded.update(pools)
        self._wake.set()

    async def describe(self) -> dict[str, Any]:
        actors = {
            name: {
                "pool": each.pool,
                "pid": each.heartbeat and each.heartbeat.pid,
                "node": each.node,
                "draining": each.draining,
            }
            for name, each in self._run_actors.items()
        }
        return {
            "pid": os.getpid(),
            "run_actors": actors,
            "node_logs": list(self._node_logs.by_name),
            "cut_off": sorted(self._node_logs.cut_off),
            "nodes_wanted": self._growth.wanted,
        }

    async def environment(self, id: str) -> Environment | None:
        """For a program that makes a candidate's actor."""
        return await asyncio.to_thread(self._environments.find, id)

    async def wind_down(self, grace: float) -> None:
        """Has every run actor finish its running steps and give up its runs. No actor starts after this."""
        self._winding_down = True
        with suppress(TimeoutError):
            async with asyncio.timeout(grace if grace < math.inf else None):
                actors = list(self._run_actors.values())
                await asyncio.gather(*(actor.drain() for actor in actors))
                loads = await self._store(queries.loads)
                await asyncio.gather(*(actor.wind_down() for actor in actors if loads.held.get(actor.name)))

    async def stop(self) -> None:
        """Ends the engine. Its runs go on when another starts."""
        for task in self._tasks - {asyncio.current_task()}:
            task.cancel()
        self._node_logs.forget()
        for name in spawn.actor_names(self._address):
            if name != SUPERVISOR:
                spawn.kill(self._address, name)
        with suppress(StoreError):
            await self._store(leases.release, self._address.engine)
        spawn.kill(self._address, SUPERVISOR)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.get_running_loop().create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _store(self, fn: Callable[..., Any], *args: object) -> Any:
        return await asyncio.to_thread(self._access.call, fn, *args)

    async def _repeat(self, work: Callable[[], Coroutine[Any, Any, None]], pause: float) -> None:
        while True:
            try:
                await work()
                await asyncio.sleep(pause)
            except Exception as error:
                if not isinstance(error, StoreError):  # The log actor reports the store's errors.
                    logger.exception("the supervisor failed, and will try again")
                await asyncio.sleep(_TICK_SECONDS / 2)

    async def _forget_earlier_environments(self) -> None:
        with suppress(StoreError):  # The next engine tries again.
            await self._store(environments.forget_earlier, self._address.engine)

    async def _prune(self, retention: Retention) -> None:
        access, trouble = StoreAccess(self._address), ""  # Its own connection never keeps the lease waiting.
        while True:
            try:
                if await asyncio.to_thread(access.call, retention.run_pass):
                    continue
                trouble = ""
            except Exception as error:
                if trouble != (trouble := str(error)):
                    is_a_bug = not isinstance(error, StoreError)
                    logger.warning("pruning failed, and will be tried again: %s", error, exc_info=is_a_bug)
            await asyncio.sleep(retention.pause)

    async def _renew_lease(self) -> None:
        if not await self._store(leases.renew, self._lease):
            logger.warning("another engine has taken over the store, so this one stops")
            await self.stop()

    async def _watch_nodes(self) -> None:
        self._nodes = await asyncio.to_thread(nodes.alive)
        draining = {node.id for node in self._nodes if node.draining}
        for actor in list(self._run_actors.values()):
            if actor.node in draining and not actor.winding_down:
                await actor.drain()
                self._start(actor.wind_down())
        await asyncio.to_thread(self._environments.keep_packages)
        # A pool of a fixed size would have no use for another node.
        if self._settings.add_nodes_after and not self._settings.pool_size:
            used = sum(actor.take_cpu_seconds() for actor in self._run_actors.values())
            self._growth.observe(time.monotonic(), used, self._nodes)

    async def _order(self, mail: Drain | Evict) -> None:
        """The holder's node hears first, or it might give a released run back to the same holder."""
        if actor := self._run_actors.get(mail.holder):
            actor.may_get_runs = not await self._node_logs.drain(actor)

        async def deliver(log: Any) -> None:
            while True:
                with suppress(RayError):
                    if await log.order.remote(mail):
                        return
                await asyncio.sleep(0.1)

        await asyncio.gather(*map(deliver, self._logs))

    def _adopt(self, name: str, handle: Any, pool: str) -> None:
        async def watch() -> None:
            try:
                eviction = await actor.watch()
                if eviction.strikes and (actor.load or not actor.draining):
                    cause, _ = await asyncio.gather(self._cause_of_death(actor), self._drain_the_dead())
                    eviction = replace(eviction, reason=cause or eviction.reason)
                await self._order(eviction)
                if actor.start_failure and pool:
                    self._failed_starts[pool] += 1
                    if self._failed_starts[pool] >= _START_TRIES:
                        await self._stall(pool, _not_started(actor.start_failure))
            finally:
                del self._run_actors[name]
                self._wake.set()

        actor = WatchedActor(name, handle, pool, self._settings, self._order, self._node_logs.heartbeat_of)
        self._run_actors[name] = actor
        self._start(watch())

    async def _cause_of_death(self, actor: WatchedActor) -> str:
        if actor.death is None or actor.heartbeat is None:
            return ""
        witness = self._node_logs.handle_on(actor.node)
        if cause := await memory.cause_of_death(actor.death, actor.node, actor.heartbeat.pid, witness):
            logger.warning("the run actor %s died: %s", actor.name, cause)
        return cause

    async def _keep_node_logs(self) -> None:
        placed = {actor.node for actor in self._run_actors.values() if not actor.awaits_resources}
        for name in self._node_logs.keep_only(placed):
            await self._order(Evict(offers_to(name)))

    async def _free_slots(self) -> None:
        """Evicting a backlogged run drops its steps' tickets, and it then joins the same backlog again."""
        waiting = [actor for actor in self._run_actors.values() if actor.awaits_resources]
        pools = [actor.pool for actor in waiting if not nodes.any_fits(self._nodes, actor.reserves)]
        for pool in self._nodeless.must_yield(pools, time.monotonic()):
            await self._order(Evict(backlog_of(pool)))

    def _leave_cut_off_nodes(self) -> None:
        self._node_logs.find_cut_off(self._nodes, time.monotonic())
        for actor in self._run_actors.values():
            # Ray might put the successor of an empty actor that reserves resources on the same node.
            must_go = actor.load or not (actor.draining or actor.reserves)
            is_cut_off = actor.node in self._node_logs.cut_off
            if ((is_cut_off and must_go) or actor.has_stranded_runs) and not actor.is_evacuating:
                self._start(actor.evacuate())

    def _usable_nodes(self) -> list[nodes.Node]:
        return [node for node in self._nodes if node.id not in self._node_logs.cut_off]

    async def _drain_the_dead(self) -> None:
        """Actors often die together. A run that went from one to the next would be blamed for both."""
        asked_at = time.monotonic()
        async with self._probing:
            if self._probed_at < asked_at:
                self._probed_at = time.monotonic()
                serving = [each for each in self._run_actors.values() if each.heartbeat and not each.draining]
                await asyncio.gather(*(each.drain_if_dead() for each in serving))

    async def _keep_pools(self) -> None:
        self._wake.clear()
        crowded, self._crowded = self._crowded, set()
        # Only an actor that was drained before the look at the store is sure to have no run on its way.
        drained = [actor for actor in self._run_actors.values() if actor.draining]
        # A log actor that has restarted has forgotten the order.
        await asyncio.gather(*(actor.drain() for actor in drained))
        drained = [actor for actor in drained if not actor.may_get_runs]
        loads: queries.Loads = await self._store(queries.loads)
        demand: Counter[str] = Counter()
        for actor in self._run_actors.values():
            actor.load = loads.held.get(actor.name, 0)
            if actor.heartbeat:
                self._failed_starts.pop(actor.pool, None)
            demand[actor.pool] += 0 if actor.draining or actor.is_blocked else actor.load
        demand.update(loads.backlogged)
        self._leave_cut_off_nodes()
        for holder in loads.held.keys() - set(map(offers_to, self._node_logs.by_name)):
            if holder not in self._run_actors:
                await self._order(Evict(holder))
        for actor in drained:
            if not actor.load:
                ray.kill(actor.handle)
        del demand[""]  # An adopted actor's pool is unknown until it answers.
        cpus = {node.id: node.cpus for node in self._usable_nodes() if not node.draining}
        found = await self._find_environments([pool for pool, runs in demand.items() if runs] + [*crowded])
        demand = Counter({pool: runs for pool, runs in demand.items() if pool in found})
        crowded &= found.keys()
        actors = list(self._run_actors.values())
        plan = self._pools.plan(actors, demand, crowded, cpus, time.monotonic())
        for actor in actors:
            actor.is_in_the_way = Pool.named(actor.pool).kind in plan.short_kinds
        for actor in plan.retire:
            await actor.retire()
        for actor, share in plan.relieve.items():
            actor.handle.keep_only.remote(share)
        for pool in plan.start:
            await self._add(pool, found[pool], plan.take_target(pool))
        await self._keep_node_logs()
        await self._free_slots()
        with suppress(TimeoutError):
            pause = _TICK_SECONDS / 10 if plan.short_kinds else _TICK_SECONDS
            await asyncio.wait_for(self._wake.wait(), pause)

    async def _find_environments(self, pools: list[str]) -> dict[str, Environment]:
        """Leaves out the pools whose environment can't be had."""
        found = {}
        for pool in pools:
            try:
                environment = self._in_use.get(pool) or await asyncio.to_thread(
                    self._environments.for_pool, pool
                )
            except EngineError as error:
                await self._stall(pool, str(error))
            else:
                if environment:
                    found[pool] = environment
        self._in_use = found
        return found

    async def _add(self, name: str, environment: Environment, node: str) -> None:
        pool, label, needs = Pool.named(name), "", dict[str, float]()
        if pool.kind == "run":
            run = await self._store(queries.get_run, pool.key)
            label, needs = f"{run.name}-{run.id}", run.options.resources or {}
        peers = [each for each in self._run_actors.values() if each.pool == name or pool.kind != "shared"]
        node = node or nodes.emptiest(
            self._usable_nodes(), (each.node for each in peers if not each.draining)
        )
        if self._winding_down:
            return
        try:
            where = self._lease.private, node, self._node_logs.head
            started = start_run_actor(self._address, self._settings, environment, name, label, needs, *where)
        except (ValueError, TypeError) as error:  # Ray refuses its resources or its runtime_env
            await self._stall(name, _not_started(str(error)))
            return
        self._adopt(*started, name)
        actor = self._run_actors[started[0]]
        actor.node, actor.reserves = node, needs
        have = ray.cluster_resources()
        if lacking := [f"{amount:g} {what}" for what, amount in needs.items() if have.get(what, 0) < amount]:
            reason = printable(f"it waits for a node with {', '.join(lacking)}")
            logger.warning("run %s: %s", pool.key, reason)
            await self._order(Evict(backlog_of(name), 0, pool.key, "explain", reason))

    async def _stall(self, pool: str, reason: str) -> None:
        """Stalls the runs that wait for an actor in this pool."""
        self._failed_starts.pop(pool, None)
        await self._order(Evict(backlog_of(pool), remedy="stall", reason=reason))


def _not_started(error: str) -> str:
    return printable(f"its run actor could not start: {error.strip()[-4000:]}")
