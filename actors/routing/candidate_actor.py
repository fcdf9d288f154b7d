"""The candidate actor: one replica of a user's class, imported from a code snapshot. It ends when idle."""

import asyncio
import hashlib
import os
import pickle
import re
import time
from dataclasses import dataclass, field
from typing import Any

from forerun.actors.cluster import memory, spawn, worker
from forerun.actors.cluster.address import Address
from forerun.actors.cluster.environment import Environment
from forerun.actors.run import code
from forerun.actors.telemetry import switch
from forerun.actors.telemetry.markers import Failed
from forerun.storage.codec.values import decode
from forerun.workflows.code import snapshot
from forerun.workflows.failover import wire
from forerun.workflows.failover.classify import Classifier
from forerun.workflows.failover.service import Service, texts_in
from forerun.workflows.holder.body_loop import BodyLoop
from forerun.workflows.vm import monkeypatches
from forerun.workflows.vm.output import Origin, served_origin

LEAST_IDLE = 2.0


@dataclass(frozen=True)
class Blueprint:
    """It goes to Ray and never to the store, since the arguments may hold keys."""

    route: str
    key: str
    version: str
    reference: str
    arguments: bytes = field(repr=False)
    classifier: bytes = field(repr=False)
    classifier_name: str = field(repr=False)  # Its pickle differs from process to process.
    needs: dict[str, float]
    runtime_env: dict[str, Any] | None = field(repr=False)
    idle_after: float
    environment: str  # the id of its caller's

    def name(self, address: Address) -> str:
        return f"{spawn.CANDIDATE}{self.route}-{self.key}-{self._digest(address)}"

    def replaces(self, address: Address, name: str) -> bool:
        """Whether that actor is a replica of this candidate in another version, whatever its count was."""
        candidate, mark, _ = self.key.partition("#")
        found = re.fullmatch(
            re.escape(f"{spawn.CANDIDATE}{self.route}-{candidate}") + r"(?:(#)\d+)?-(\w+)", name
        )
        return found is not None and found.groups("") != (mark, self._digest(address))

    def _digest(self, address: Address) -> str:
        source = self.version, self.reference, self.classifier_name, self.environment
        parts = (
            address.engine,
            self.route,
            source,
            self.arguments,
            self.needs,
            self.runtime_env,
            self.idle_after,
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


class CandidateActor:
    """Keeps one instance of the user's class, and serves calls to it."""

    def __init__(self, address: Address, environment: Environment, name: str, blueprint: Blueprint) -> None:
        memory.shield()
        self._worker = worker.become(address, environment)
        monkeypatches.apply_for_good()
        self._address = address
        self._name = name
        self._blueprint = blueprint
        self._idle_after = max(blueprint.idle_after, LEAST_IDLE)
        # The user's constructor runs at the first call, so one that kills the process can't loop.
        self._service = Service(blueprint.key, self._build, time.time, texts_in(decode(blueprint.arguments)))
        self._ending = False
        # The user's code gets a loop of its own, since `sys.exit()` in a task would stop Ray's.
        self._loop = BodyLoop()
        self._watch = asyncio.run_coroutine_threadsafe(self._end_when_idle(), self._loop)

    def __repr__(self) -> str:
        return f"Forerun candidate {self._blueprint.key} of {self._blueprint.route}"

    async def serve(
        self, message: bytes, otel: dict[str, str] | None = None, span: dict[str, str] | None = None
    ) -> bytes:
        """A traced call brings the `OTEL_*` variables too, since Ray may have restarted this actor."""
        if self._ending:  # The caller sees this actor die, and makes a new one.
            await asyncio.Event().wait()
        if otel and (tracing := switch.start(otel)):
            tracing.attach(span)
        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(self._service.serve(message), self._loop)
        )

    async def prepare(self, otel: dict[str, str]) -> None:
        switch.start(otel)  # Done now, its slow imports count against no call's timeout.
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._construct(), self._loop))

    async def failed_try(self, error: str) -> None:
        """Stands for a try in the dashboard. Its caller reports it, as only that one knows of a timeout."""
        raise Failed(error)

    async def end_spans(self) -> None:
        """This actor or its engine is about to end."""
        if tracing := switch.start({}):
            await asyncio.to_thread(tracing.flush, switch.FLUSH_SECONDS)

    async def make_way(self) -> None:
        """Another version waits for resources, so this one ends at its next pause."""
        self._idle_after = LEAST_IDLE

    async def describe(self) -> dict[str, Any]:
        plan = self._blueprint
        return {"route": plan.route, "key": plan.key, "version": plan.version, "pid": os.getpid()}

    async def _construct(self) -> None:
        """On the service's loop, to which the user's clients may bind themselves."""
        served_origin.set(Origin(candidate=self._blueprint.key))
        self._service.prepare()

    def _build(self) -> tuple[object, Classifier | None]:
        plan = self._blueprint
        code.install(self._worker, plan.version)
        cls = snapshot.resolve(plan.reference)
        args, kwargs = wire.load(plan.arguments)
        return cls(*args, **kwargs), pickle.loads(plan.classifier)

    async def _end_when_idle(self) -> None:
        while self._service.idle_for() < self._idle_after:
            await asyncio.sleep(LEAST_IDLE / 4)
            if self._service.idle_for() >= self._idle_after:
                await self.end_spans()  # A call that comes meanwhile is served, and keeps the actor.
        self._ending = True
        spawn.kill(self._address, self._name)
