"""The supervisor's watch over one run actor, from its birth until its runs are someone else's."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import psutil
import ray
from ray.exceptions import ActorUnavailableError, RayError

from forerun.actors.cluster import nodes
from forerun.actors.cluster.settings import Settings
from forerun.actors.run.run_actor import Heartbeat
from forerun.actors.run.watchdog import Blockage
from forerun.storage.model.messages import Drain, Evict
from forerun.storage.model.rows import Pool

logger = logging.getLogger("forerun")

_LIMITS_BEFORE_A_HEARTBEAT = 6
_IDLE_WHEN_NOT_SHARED = 2.0
_PROBE_SECONDS = 0.25


def _is_computing(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        before = process.cpu_times()
        time.sleep(0.5)
        after = process.cpu_times()
    except psutil.Error:
        return False
    return after.user + after.system - before.user - before.system > 0.02


def _end_process(pid: int) -> bool:
    """Returns once it can't act any more. Ray's own kill returns sooner, and may ask the process first."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if "".join(process.cmdline()).startswith("ray::"):  # Its id may belong to another process by now.
            process.kill()
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.005)
    return True


class WatchedActor:
    """The supervisor's record of one run actor."""

    def __init__(
        self,
        name: str,
        handle: Any,
        pool: str,
        settings: Settings,
        order: Callable[[Drain | Evict], Awaitable[None]],
        relay: Callable[["WatchedActor"], Awaitable[Heartbeat | None]] | None = None,
    ) -> None:
        """`relay` gets the actor's next heartbeat by way of its node, if it can."""
        self.name = name
        self.handle = handle
        self.pool = pool  # empty for an adopted actor that hasn't answered yet
        self.heartbeat: Heartbeat | None = None
        self.node = ""  # Until its first heartbeat, this is the node that it was sent to.
        self.draining = self.winding_down = False
        self.is_evacuating = self._has_evacuated = False
        self.may_get_runs = True  # Its node's log has not confirmed the last order to drain it.
        self.load = 0  # How many runs it held at the supervisor's last look at the store.
        self.serving_since: float | None = None
        self.reserves: dict[str, float] = {}  # the resources that it asked Ray for
        self.is_in_the_way = False  # Other runs wait for its place among the engine's actors.
        self.start_failure = ""
        self.death: RayError | None = None  # It stays None for an actor that its watch ends.
        self._settings = settings
        self._order = order
        self._relay = relay
        self._blamed: str | None = None
        self._cpu_counted: float | None = None

    @property
    def is_idle(self) -> bool:
        shared = Pool.named(self.pool).kind == "shared"
        limit = self._settings.idle_after if shared else _IDLE_WHEN_NOT_SHARED
        return self.heartbeat is not None and self.heartbeat.idle_for > limit

    @property
    def has_connected(self) -> bool:
        return self.heartbeat is not None and self.heartbeat.has_connected

    @property
    def is_blocked(self) -> bool:
        return self.heartbeat is not None and self.heartbeat.paused

    @property
    def awaits_resources(self) -> bool:
        return bool(self.reserves) and self.heartbeat is None

    @property
    def has_stranded_runs(self) -> bool:
        """Whether it has given up runs, and its answer was lost or went to an earlier supervisor."""
        return self.heartbeat is not None and self.heartbeat.has_given_up and not self._has_evacuated

    def take_cpu_seconds(self) -> float:
        """What it has used since the last call, leaving out its start."""
        if self.heartbeat is None:
            return 0.0
        before, self._cpu_counted = self._cpu_counted, self.heartbeat.cpu_seconds
        return 0.0 if before is None else self.heartbeat.cpu_seconds - before

    async def drain(self) -> None:
        await self._order(Drain(self.name))
        self.draining = True

    async def retire(self) -> None:
        await self.drain()
        if self.load:
            self.handle.retire.remote()

    async def wind_down(self) -> None:
        """Returns once it has finished its running steps and given up its runs, or has died."""
        self.winding_down = True
        with suppress(RayError):
            await self.handle.wind_down.remote()

    async def evacuate(self) -> None:
        """Takes away its runs that have no body in flight, since it can't commit their release itself."""
        self.is_evacuating = True
        try:
            with suppress(RayError):  # Its watch sees to an actor that has died.
                await self._order(Evict(self.name, spared=await self.handle.give_up.remote()))
                self.draining = self._has_evacuated = True
        finally:
            self.is_evacuating = False

    async def drain_if_dead(self) -> None:
        try:
            await asyncio.wait_for(self.handle.heartbeat.remote(True), _PROBE_SECONDS)
        except RayError:
            await self.drain()
        except TimeoutError:
            pass

    async def watch(self) -> Evict:
        """Returns once the actor is gone, with the order that releases its runs."""
        eviction = Evict(self.name, strikes=1)
        try:
            while heartbeat := await self._next_heartbeat():
                self.heartbeat, self.pool, self.node = heartbeat, heartbeat.pool, heartbeat.node
                self.serving_since = self.serving_since or time.monotonic()
                if heartbeat.blockage and (ending := await self._judge(heartbeat.blockage)):
                    eviction = ending
                    break
                if heartbeat.retired and not self.draining:
                    await self.drain()
            if self.heartbeat:
                await self._on_its_node(_end_process, self.heartbeat)
        except RayError as error:
            self.death = error
            if self.heartbeat is None and not self.draining:
                self.start_failure = str(error)
                await asyncio.sleep(1)
        ray.kill(self.handle)
        return eviction

    async def _judge(self, blockage: Blockage) -> Evict | None:
        """Returns the order that releases its runs, if the actor must end."""
        run_id, remedy, reason = blockage.run_id, blockage.remedy, blockage.reason
        holds_others_up = bool(blockage.spared - {run_id}) or self._holds_up_a_pool
        if remedy == "stall" or (remedy == "isolate" and holds_others_up):
            logger.warning("run %s: %s. It doesn't stop, so its actor is ended", run_id, reason)
            return Evict(self.name, 0 if run_id else 1, run_id, remedy, reason)
        if Pool.named(self.pool).kind != "shared" and not self.draining:
            await self.drain()  # It could take another run, which the order below would not spare.
        elif run_id != self._blamed:
            logger.warning("run %s: %s", run_id, reason)
            self._blamed = run_id
            await self._order(Evict(self.name, 0, run_id, "explain", reason, blockage.spared - {run_id}))
            self.draining = True
        return None

    @property
    def _holds_up_a_pool(self) -> bool:
        return self.is_in_the_way and Pool.named(self.pool).kind == "shared"

    async def _next_heartbeat(self) -> Heartbeat | None:
        """None once the actor has been silent for too long."""
        silent_for = 0.0
        answer = asyncio.ensure_future(self._ask())
        try:
            while not (await asyncio.wait([answer], timeout=self._settings.silence_limit))[0]:
                if self.heartbeat is None and not self.load:
                    continue  # It may be waiting for a node, and it has nothing to lose.
                silent_for += self._settings.silence_limit
                if self.heartbeat is None:  # It took a run before its first answer, so it can't be probed.
                    lost = silent_for > _LIMITS_BEFORE_A_HEARTBEAT * self._settings.silence_limit
                elif silent_for > self._settings.hung_after and (self.load > 1 or self._holds_up_a_pool):
                    lost = True
                else:  # Native code that keeps the GIL silences a healthy actor. A frozen one uses no CPU.
                    lost = not await self._on_its_node(_is_computing, self.heartbeat)
                if lost:
                    return answer.result() if answer.done() else None
            return answer.result()
        finally:
            answer.cancel()

    async def _ask(self) -> Heartbeat:
        # Only the actor's own silence counts against it, so whatever the relay misses is asked for directly.
        if self.heartbeat and self._relay and (relayed := await self._relay(self)):
            return relayed
        while True:
            try:
                heartbeat: Heartbeat = await self.handle.heartbeat.remote(self.heartbeat is None)
            except ActorUnavailableError:  # The actor is unreachable, but not known to be dead.
                await asyncio.sleep(0.05)
            else:
                return heartbeat

    async def _on_its_node(self, fn: Callable[[int], bool], heartbeat: Heartbeat) -> bool:
        """Calls `fn` with the actor's process id. False if its node can't be reached."""
        if heartbeat.node == ray.get_runtime_context().get_node_id():
            # A task might first need a new worker, and this node's CPUs are the ones that are busy.
            return await asyncio.to_thread(fn, heartbeat.pid)
        task = ray.remote(fn).options(num_cpus=0, max_retries=0, **nodes.on(heartbeat.node, soft=False))
        try:
            return bool(
                await asyncio.wait_for(task.remote(heartbeat.pid), max(self._settings.silence_limit, 5))
            )
        except (RayError, TimeoutError):
            return False
