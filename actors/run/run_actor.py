"""The run actor. Its runs live on a loop of their own, so it can still answer while one of them blocks."""

import asyncio
import os
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from forerun.actors.cluster import memory, nodes, ray_settings, spawn, worker
from forerun.actors.cluster.address import Address, node_log_name
from forerun.actors.cluster.environment import Environment, merged
from forerun.actors.cluster.settings import Settings
from forerun.actors.run.hold_loop import HoldLoop
from forerun.actors.run.remote_runner import RemoteTask
from forerun.actors.run.step_mail import News, Write
from forerun.actors.run.watchdog import Blockage, Watchdog
from forerun.actors.telemetry import switch
from forerun.actors.telemetry.monitor import Monitor
from forerun.actors.tuning import calm_collector
from forerun.storage.log.store import sqlite_path
from forerun.storage.model.rows import Pool
from forerun.workflows.holder.giving_up import give_up_runs
from forerun.workflows.vm import monkeypatches

T = TypeVar("T")


@dataclass(frozen=True)
class Heartbeat:
    """What a run actor tells the supervisor about once a second."""

    pool: str
    pid: int
    node: str
    idle_for: float
    blockage: Blockage | None
    paused: bool  # A step blocks its loop, so it takes no runs for now.
    retired: bool
    has_connected: bool  # to a log
    cpu_seconds: float
    has_given_up: bool  # It has dropped runs that the store may still show as its own.


class RunActor:
    """Holds runs of one code version and one environment."""

    def __init__(
        self, address: Address, settings: Settings, environment: Environment, name: str, pool: str, head: str
    ) -> None:
        import ray

        memory.expose()
        me = worker.become(address, environment)
        if sqlite_path(address.url) is None:  # Its first runs, often a lost actor's, would wait for this.
            import forerun.storage.db.postgres  # noqa: F401
        self._access = me.access
        self._node = ray.get_runtime_context().get_node_id()
        monkeypatches.apply_for_good()
        calm_collector()
        self._monitor = Monitor(address, name, switch.start(settings.otel))
        self._driver = HoldLoop(me, name, pool, self._monitor, node_log_name(self._node, head))
        self._interval = settings.heartbeat_interval
        self._has_given_up = False
        self._check: asyncio.Task[Blockage | None] | None = None
        self._watchdog = Watchdog(self._driver, settings, self._interval)

    def __repr__(self) -> str:
        pool = Pool.named(self._driver.pool)
        whose = f"run {pool.key}" if pool.kind == "run" else f"{pool.kind} runs"
        return f"Forerun {whose}, code {pool.version[:8]}"

    async def heartbeat(self, at_once: bool = False) -> Heartbeat:
        """The supervisor or the node's log keeps one such call open. An answer shows that it lives."""
        driver, blockage = self._driver, None
        if not at_once:
            # The watchdog tells the time by its checks, so calls that overlap share one.
            if self._check is None or self._check.done():
                self._check = asyncio.create_task(self._next_check())
            blockage = await asyncio.shield(self._check)
        idle_for = 0.0 if driver.held() or not driver.has_connected else time.monotonic() - driver.busy_at
        state = blockage, driver.paused, driver.retired, driver.has_connected, time.process_time()
        return Heartbeat(driver.pool, os.getpid(), self._node, idle_for, *state, self._has_given_up)

    async def _next_check(self) -> Blockage | None:
        await asyncio.sleep(self._interval)
        blockage = self._watchdog.check()
        self._monitor.tick(self._driver.holders)
        self._access.close_if_idle()  # It is needed only for code and large values.
        if self._driver.runner.is_clogged:
            self._driver.retire()
        return blockage

    async def retire(self) -> None:
        """Gives up each run as soon as it has no body in flight."""
        self._driver.retire()

    async def keep_only(self, count: int) -> None:
        self._driver.keep_only(count)

    async def wind_down(self) -> None:
        """Starts no more steps. Returns once the running ones are committed, and every run is given up."""
        self._driver.stop()
        while self._driver.held():
            await asyncio.sleep(0.005)

    async def give_up(self) -> frozenset[str]:
        """For when its node has lost the store. Starts no more steps, and returns the runs that must stay."""
        self._has_given_up = True
        self._driver.stop()
        holders = self._driver.holders
        return await self._on_loop(lambda: frozenset(id for each in holders for id in give_up_runs(each)))

    async def describe(self, run_id: str) -> dict[str, Any] | None:
        """The run's live state, or None if this actor doesn't hold it."""
        return await self._on_loop(lambda: self._describe(run_id))

    async def runs(self) -> list[str]:
        return self._driver.held()

    async def marker(self, number: int) -> None:
        """Shows a hold in the dashboard, as a task. Cancelling it does nothing to the run."""
        await self._monitor.markers.serve(number)

    async def end_spans(self) -> None:
        """The engine is about to end."""
        if tracing := self._monitor.tracing:
            deadline = time.monotonic() + 1
            # A caller can hear of a result before the hold hears that it is stored.
            while time.monotonic() < deadline and any(
                hold.vm.ending for holder in self._driver.holders for hold in list(holder.holds.values())
            ):
                await asyncio.sleep(0.01)
            with suppress(TimeoutError):  # A run may be blocking that loop.
                await asyncio.wait_for(self._on_loop(tracing.interrupt), 1)
            await asyncio.to_thread(tracing.flush, switch.FLUSH_SECONDS)

    # Called by the tasks of remote steps.

    async def step_news(self, number: int, known: News, node: str, pid: int) -> News | None:
        return await self._with_task(number, lambda task: task.news(known, node, pid))

    async def step_signal(self, number: int, position: str) -> bytes | None:
        return await self._with_task(number, lambda task: task.signal(position))

    async def step_committed(self, number: int) -> bool | None:
        return await self._with_task(number, lambda task: task.committed())

    async def step_writes(self, number: int, batch: int, writes: list[Write]) -> bool | None:
        return await self._with_task(number, lambda task: task.writes(batch, writes))

    async def _with_task(self, number: int, fn: Callable[[RemoteTask], Awaitable[T]]) -> T | None:
        async def call() -> T | None:
            task = self._driver.runner.remote.get(number)
            return await fn(task) if task else None

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(), self._driver.loop))

    def _describe(self, run_id: str) -> dict[str, Any] | None:
        if (hold := self._driver.hold_of(run_id)) is None:
            return None
        return {
            "run_id": run_id,
            "workflow": hold.claim.workflow,
            "pid": os.getpid(),
            "token": hold.epoch,
            "alone": hold.alone,
            "steps": {position: each.call.step.name for position, each in hold.attempts.live.items()},
            "unconfirmed": hold.pipeline.written - hold.pipeline.confirmed,
            "ahead": hold.pipeline.ahead,
            "boundaries": hold.boundaries,
            "inert_boundaries": hold.inert_boundaries,
        }

    async def _on_loop(self, fn: Callable[[], T]) -> T:
        async def call() -> T:
            return fn()

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(), self._driver.loop))


def start_run_actor(
    address: Address,
    settings: Settings,
    environment: Environment,
    pool: str,
    label: str,
    needs: dict[str, float],
    private: bool,
    node: str,
    head: str,
) -> tuple[str, Any]:
    name = f"{spawn.RUN_ACTOR}{label or Pool.named(pool).version[:8]}-{secrets.token_hex(4)}"
    runtime_env = environment.runtime_env
    if not private:  # A set of strings must iterate the same way wherever a log is replayed.
        runtime_env = merged(runtime_env, {"env_vars": {"PYTHONHASHSEED": "0"}})
        runtime_env = merged({"env_vars": ray_settings.EARLIER_PINGS}, runtime_env)
    options = {**spawn.resource_options(needs), "runtime_env": runtime_env or None}
    if not needs:
        options |= nodes.on(node, soft=True)
    return name, spawn.spawn(
        address, name, RunActor, address, settings, environment, name, pool, head, **options
    )
