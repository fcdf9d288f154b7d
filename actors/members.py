"""The supervisor's watch over one run actor, from its birth until its runs are someone else's."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import psutil
import ray
from ray.exceptions import ActorUnavailableError, RayError

from forerun.actors import nodes
from forerun.actors.home import Settings
from forerun.actors.run_actor import Pulse
from forerun.storage.protocol import Drain, Evict
from forerun.storage.rows import Pool

logger = logging.getLogger("forerun")

_BUSY_LEASES = 6  # how long one run may keep a shared actor from answering, in leases
_IDLE_WHEN_NOT_SHARED = 2.0
_ROLL_CALL_SECONDS = 0.25


def _is_computing(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        before = process.cpu_times()
        time.sleep(0.5)
        after = process.cpu_times()
    except psutil.Error:
        return False
    return after.user + after.system - before.user - before.system > 0.02


class Member:
    def __init__(
        self,
        name: str,
        actor: Any,
        pool: str,
        settings: Settings,
        order: Callable[[Drain | Evict], Awaitable[None]],
    ) -> None:
        self.name = name
        self.actor = actor
        self.pool = pool  # empty for an adopted actor that hasn't answered yet
        self.pulse: Pulse | None = None
        self.node = ""  # the one that it was sent to, until it says where it is
        self.draining = False
        self.load = 0  # as of the supervisor's last look at the store
        self.start_failure = ""
        self._settings = settings
        self._order = order
        self._verdict = ""
        self._cpu_counted: float | None = None

    @property
    def is_idle(self) -> bool:
        shared = Pool.named(self.pool).kind == "shared"
        limit = self._settings.idle_after if shared else _IDLE_WHEN_NOT_SHARED
        return self.pulse is not None and self.pulse.idle_for > limit

    def take_cpu_seconds(self) -> float:
        """What it has used since the last call, leaving out its start."""
        if self.pulse is None:
            return 0.0
        before, self._cpu_counted = self._cpu_counted, self.pulse.cpu_seconds
        return 0.0 if before is None else self.pulse.cpu_seconds - before

    async def drain(self) -> None:
        await self._order(Drain(self.name))
        self.draining = True

    async def drain_if_dead(self) -> None:
        try:
            await asyncio.wait_for(self.actor.pulse.remote(True), _ROLL_CALL_SECONDS)
        except RayError:
            await self.drain()
        except TimeoutError:
            pass

    async def watch(self) -> Evict:
        """Returns once the actor is gone, with the order that releases its runs."""
        eviction = Evict(self.name, strikes=1)
        try:
            while pulse := await self._next_pulse():
                self.pulse, self.pool, self.node = pulse, pulse.pool, pulse.node
                if (blockage := pulse.blockage) and blockage.verdict != self._verdict:
                    logger.warning("run %s: %s", blockage.run_id, blockage.reason)
                    self._verdict = blockage.verdict
                    verdict = Evict(self.name, 0, blockage.run_id, blockage.verdict, blockage.reason)
                    if blockage.verdict != "keep":
                        eviction = verdict
                        break
                    await self._order(verdict)
                    self.draining = True
        except RayError as error:
            if self.pulse is None and not self.draining:
                self.start_failure = str(error)
                await asyncio.sleep(1)
        ray.kill(self.actor)
        return eviction

    async def _next_pulse(self) -> Pulse | None:
        """None once its lease has run out."""
        expired = 0
        answer = asyncio.ensure_future(self._ask())
        try:
            while not (await asyncio.wait([answer], timeout=self._settings.lease))[0]:
                if self.pulse is None and not self.load:
                    continue  # it may be waiting for a node, and it has nothing to lose
                expired += 1
                # One that took a run before its first answer can't be probed, and may be busy with it.
                overdue = expired > _BUSY_LEASES and (self.load > 1 or self.pulse is None)
                if overdue or (self.pulse and not await self._is_busy(self.pulse)):
                    return answer.result() if answer.done() else None
            return answer.result()
        finally:
            answer.cancel()

    async def _ask(self) -> Pulse:
        while True:
            try:
                pulse: Pulse = await self.actor.pulse.remote(self.pulse is None)
            except ActorUnavailableError:  # not known to be dead
                await asyncio.sleep(0.05)
            else:
                return pulse

    async def _is_busy(self, pulse: Pulse) -> bool:
        """Native code that keeps the GIL silences a healthy actor. A frozen one uses no CPU."""
        if pulse.node == ray.get_runtime_context().get_node_id():
            # A task might first need a new worker, and this node's CPUs are the ones that are busy.
            return await asyncio.to_thread(_is_computing, pulse.pid)
        probe = ray.remote(_is_computing).options(
            num_cpus=0, max_retries=0, **nodes.on(pulse.node, soft=False)
        )
        try:
            return bool(await asyncio.wait_for(probe.remote(pulse.pid), max(self._settings.lease, 5)))
        except (RayError, TimeoutError):
            return False
