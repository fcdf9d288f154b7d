"""The router actor: a route's health for the whole engine. No call's payload passes through it."""

import asyncio
import logging
import os
import time
from typing import Any

from ray.exceptions import ActorDiedError, RayActorError

from forerun.actors.cluster import memory, spawn
from forerun.actors.cluster.address import Address
from forerun.actors.cluster.store_access import StoreAccess
from forerun.actors.telemetry.metrics import publish_circuits
from forerun.errors import EngineError, StoreError
from forerun.storage.admin.routes import load_route, save_route
from forerun.workflows.failover.board import Board
from forerun.workflows.failover.health import HealthPolicy, HealthState
from forerun.workflows.failover.router import Decision, Report

logger = logging.getLogger("forerun")

_SAVE_SECONDS = 1.0  # how long a reply waits for a slow store
_ANSWER_SECONDS = 3.0
_START_SECONDS = 30.0


class RouterActor:
    """Tracks the health of one route's candidates, and saves it in the store."""

    def __init__(self, address: Address, route: str) -> None:
        memory.shield()
        self._route = route
        self._access = StoreAccess(address)
        self._board = Board(self._access.call(load_route, route), time.time)
        self._saved = self._board.router.revision
        self._saving: asyncio.Task[None] | None = None
        circuits = publish_circuits(address.engine, route, self._board.router.health)
        self._publishing = asyncio.get_running_loop().create_task(circuits)

    def __repr__(self) -> str:
        return f"Forerun router of {self._route}"

    async def report(self, policies: dict[str, HealthPolicy], report: Report) -> Decision:
        before = self._board.router.revision
        decision = self._board.report(policies, report)
        if self._board.router.revision != before:
            await self._keep()
        return decision

    async def health(self) -> dict[str, HealthState]:
        return self._board.router.health()

    async def reset(self, key: str) -> None:
        self._board.reset(key)
        await self._keep()

    async def describe(self) -> dict[str, Any]:
        return {"route": self._route, "pid": os.getpid(), "health": self._board.router.health()}

    async def _keep(self) -> None:
        if self._saving is None or self._saving.done():
            self._saving = asyncio.create_task(self._save())
        await asyncio.wait([self._saving], timeout=_SAVE_SECONDS)

    async def _save(self) -> None:
        router = self._board.router
        while self._saved != (revision := router.revision):
            try:
                await asyncio.to_thread(self._access.call, save_route, self._route, router.export())
                self._saved = revision
            except StoreError as error:
                logger.warning("the health of the route %s is not saved yet: %s", self._route, error)
                await asyncio.sleep(_SAVE_SECONDS)


def router_actor(address: Address, route: str) -> Any:
    return spawn.spawn(address, f"router-{route}", RouterActor, address, route, **spawn.on_head())


def ask_router(address: Address, route: str, method: str, *args: object) -> Any:
    """Blocks, and waits for a router that is starting or restarting."""
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            # Not `ray.get`, which warns in a run actor even on a thread of its own.
            return getattr(router_actor(address, route), method).remote(*args).future().result(_START_SECONDS)
        except (RayActorError, TimeoutError) as error:
            if time.monotonic() > deadline:
                raise EngineError(f"the router of {route!r} doesn't answer: {error}") from None
            time.sleep(0.1)


class RouterLink:
    """Only the first report waits for the router to start, since there is no decision yet to go on with."""

    def __init__(self, address: Address, route: str) -> None:
        self._address, self._route = address, route
        self._actor: Any = None
        self._first = True

    async def report(self, policies: dict[str, HealthPolicy], report: Report) -> Decision:
        decision: Decision = await (self._start if self._first else self._ask)(policies, report)
        return decision

    async def _start(self, *args: object) -> Any:
        try:
            return await asyncio.to_thread(ask_router, self._address, self._route, "report", *args)
        finally:
            self._first = False

    async def _ask(self, *args: object) -> Any:
        self._actor = self._actor or await asyncio.to_thread(router_actor, self._address, self._route)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await self._actor.report.remote(*args)
        except ActorDiedError:
            self._actor = None
            raise
