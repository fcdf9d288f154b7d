"""The supervisor's dealings with worker nodes' log actors, which last only while a node has run actors."""

import asyncio
import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayError

from forerun.actors.cluster import nodes, spawn
from forerun.actors.cluster.address import NODE_LOG, Address, node_log_name
from forerun.actors.cluster.settings import Settings
from forerun.actors.log.node_log_actor import NodeLogActor
from forerun.actors.run.run_actor import Heartbeat
from forerun.actors.supervisor.heartbeats import WatchedActor
from forerun.actors.supervisor.liveness import ASKS_A_LIMIT, restart_when_frozen
from forerun.storage.model.messages import Drain
from forerun.workflows.vm.loop import resolve

logger = logging.getLogger("forerun")

_UNUSED_SECONDS = 3.0  # It also gives adopted run actors the time to say where they are.
_DRAIN_SECONDS = 1.0
_GATHER_SECONDS = 0.01
_STARTING_SECONDS = 20.0
_LONGEST_LOOK_SECONDS = 2.5  # After a longer gap, the store may have been out of everyone's reach.
_GONE = ActorDiedError, ActorUnschedulableError  # Ray won't restart it.


class _WatchedLog:
    """One node's log actor, with the one call that brings the heartbeats of all its run actors."""

    def __init__(self, handle: Any, settings: Settings) -> None:
        self.handle = handle
        self.needed_at = time.monotonic()
        self.is_dead = False
        # How long the supervisor has had the store since this log last said that it has it too.
        self.without_store = -_STARTING_SECONDS
        self._interval = settings.heartbeat_interval
        self._waiting: dict[WatchedActor, asyncio.Future[Heartbeat | None]] = {}
        self._has_waiters = asyncio.Event()
        work = self._relay(), restart_when_frozen(handle, settings.silence_limit, self._heard)
        self._tasks = [asyncio.create_task(each) for each in work]

    async def heartbeat_of(self, actor: WatchedActor) -> Heartbeat | None:
        """It gives up soon enough to leave time for a direct call, before the actor counts as silent."""
        answer = self._waiting[actor] = asyncio.get_running_loop().create_future()
        self._has_waiters.set()
        await asyncio.wait([answer], timeout=2 * self._interval)
        self._waiting.pop(actor, None)
        return answer.result() if answer.done() else None

    def forget(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _heard(self, description: dict[str, Any]) -> None:
        """A log that waits for a store whose packets are lost doesn't answer at all."""
        self.without_store = max(self.without_store, 0.0) if description["trouble"] else 0.0

    async def _relay(self) -> None:
        while await self._has_waiters.wait():
            await asyncio.sleep(_GATHER_SECONDS)  # The watches of one report all come back within this time.
            asked, self._waiting = self._waiting, {}
            self._has_waiters.clear()
            heard: dict[str, Heartbeat] = {}
            try:
                if actors := {actor.name: actor.handle for actor in asked}:
                    heard = await self.handle.heartbeats.remote(actors, 1.5 * self._interval)
            except RayError as error:
                self.is_dead = isinstance(error, _GONE)
            for actor, answer in asked.items():
                resolve(answer, heard.get(actor.name))


class NodeLogs:
    """Starts and ends them, and passes orders and heartbeats through them."""

    def __init__(self, address: Address, settings: Settings, head: str) -> None:
        """With an empty `head`, no node has a log of its own."""
        self._address, self._settings, self.head = address, settings, head
        self.by_name: dict[str, _WatchedLog] = {}
        self.cut_off: set[str] = set()  # the nodes that have been without the store for too long
        self._looked_at = time.monotonic()

    def adopt(self, names: Iterable[str]) -> None:
        for name in names:
            if name.startswith(NODE_LOG):
                with suppress(ValueError):
                    self.by_name[name] = _WatchedLog(self._address.actor(name), self._settings)

    def _need(self, node: str) -> _WatchedLog | None:
        """The node's log, which is started unless it exists. None if the node has no use for one."""
        if not (name := node_log_name(node, self.head)):
            return None
        log = self.by_name.get(name)
        if log is None or log.is_dead:
            if log:
                log.forget()
            options = {**nodes.on(node, soft=False), "max_restarts": -1}
            handle = spawn.spawn(self._address, name, NodeLogActor, self._address, name, **options)
            log = self.by_name[name] = _WatchedLog(handle, self._settings)
        log.needed_at = time.monotonic()
        return log

    def find_cut_off(self, alive: Iterable[nodes.Node], now: float) -> None:
        """Call it after each use of the store, so that an outage of the store counts against no node."""
        passed, self._looked_at = min(now - self._looked_at, _LONGEST_LOOK_SECONDS), now
        limit = self._settings.silence_limit * (1 + 1 / ASKS_A_LIMIT)
        before, self.cut_off = self.cut_off, set()
        for node in alive:
            if log := self.by_name.get(node_log_name(node.id, self.head)):
                log.without_store += passed
                if log.without_store > limit:
                    self.cut_off.add(node.id)
                    if node.id not in before:
                        logger.warning(
                            "the node %s (%s) is cut off, so its runs move", node.id[:12], node.host
                        )

    def keep_only(self, needed: Iterable[str]) -> list[str]:
        """Ends other nodes' logs, so that the autoscaler can remove those. Returns the logs' names."""
        for node in {*needed, *self.cut_off}:  # Only its log can tell when a node has the store again.
            self._need(node)
        now = time.monotonic()
        unused = [name for name, log in self.by_name.items() if now - log.needed_at > _UNUSED_SECONDS]
        for name in unused:
            (log := self.by_name.pop(name)).forget()
            ray.kill(log.handle)
        return unused

    def forget(self) -> None:
        for log in self.by_name.values():
            log.forget()
        self.head = ""

    async def heartbeat_of(self, actor: WatchedActor) -> Heartbeat | None:
        """It also starts the log at once, for an actor whose node was Ray's choice."""
        log = self.by_name.get(node_log_name(actor.node, self.head)) or self._need(actor.node)
        return await log.heartbeat_of(actor) if log else None

    def handle_on(self, node: str) -> Any:
        """None if that node has no log."""
        return (log := self.by_name.get(node_log_name(node, self.head))) and log.handle

    async def drain(self, actor: WatchedActor) -> bool:
        """Returns whether its node's log will give it no more runs. It doesn't wait long for a lost node."""
        log = self.by_name.get(node_log_name(actor.node, self.head))
        if log is None or actor.node in self.cut_off:
            return True
        try:
            return bool(await asyncio.wait_for(log.handle.order.remote(Drain(actor.name)), _DRAIN_SECONDS))
        except (RayError, TimeoutError) as error:
            return isinstance(error, _GONE)
