"""Links from a caller to candidates on Ray: Forerun's own actors, made on demand, and the user's."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing, suppress
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayActorError, RayTaskError

from forerun.actors.cluster import nodes, spawn, worker
from forerun.actors.cluster.address import SUPERVISOR, Address
from forerun.actors.cluster.environment import Environment, merged
from forerun.actors.cluster.store_access import StoreAccess
from forerun.actors.routing.candidate_actor import LEAST_IDLE, Blueprint, CandidateActor
from forerun.actors.telemetry import markers, notices, switch
from forerun.actors.telemetry.callers import trace_headers
from forerun.errors import EngineError
from forerun.storage.codec.blobs import code_key
from forerun.storage.codec.exceptions import capture
from forerun.storage.log.store import put_blob
from forerun.storage.model.notices import Notice
from forerun.workflows.failover import wire
from forerun.workflows.failover.errors import ProviderError
from forerun.workflows.failover.link import Link, ServiceLink
from forerun.workflows.vm.output import current_origin

_TRY_AGAIN_SECONDS = 5.0
_failures_shown = markers.ration_of_failures()


class ActorLink(ServiceLink):
    """Calls wait `start_timeout` for a first start. For a restart they wait only if nobody is next."""

    def __init__(
        self,
        address: Address,
        access: StoreAccess,
        blueprint: Blueprint,
        code: bytes,
        *,
        timeout: float | None,
        start_timeout: float,
        is_last: bool,
    ) -> None:
        super().__init__(blueprint.key, timeout)
        self._address, self._access, self._blueprint, self._code = address, access, blueprint, code
        self._name = blueprint.name(address)
        self._start_timeout, self._is_last = start_timeout, is_last
        self._otel = switch.variables()
        self._actor: Any = None
        self._methods: dict[str, Any] = {}
        self._up = False
        self._starts = 0
        self._starting: asyncio.Task[None] | None = None
        self._wait_until: float | None = None
        self._start_at = self._heard_at = -math.inf
        self._why = "is starting"

    async def call(self, method: str, args: bytes) -> Any:
        try:
            return await super().call(method, args)
        except Exception as error:
            self._show_failure(method, error)
            raise

    async def stream(self, method: str, args: bytes) -> AsyncGenerator[Any, None]:
        try:
            async with aclosing(super().stream(method, args)) as frames:
                async for frame in frames:
                    yield frame
        except Exception as error:
            self._show_failure(method, error)
            raise

    def _show_failure(self, method: str, error: Exception) -> None:
        """Only tries that fail are tasks in the dashboard, since the rest would crowd runs out of it."""
        # A call to an actor that has never started might wait for good. Ray shows that actor's state.
        if self._starts and _failures_shown.take():
            plan, (run_id, step_id, _) = self._blueprint, current_origin()
            name, detail = f"{plan.route}.{method}", f"candidate {plan.key}"
            notice = Notice(run_id, f"{name} failed on {plan.key}", failure=capture(error), step_id=step_id)
            markers.submit(
                self._actor.failed_try,
                markers.step_task_name(name, run_id, step_id, detail) if run_id else f"{name} ({detail})",
                notices.as_task_error(notice, encrypted=bool(self._address.keys)),
            )

    def send(self, name: str, message: bytes) -> Awaitable[bytes]:
        if (method := self._methods.get(name)) is None:
            method = self._methods[name] = self._actor.serve.options(name=f"{self._blueprint.route}.{name}")
        trace = (self._otel, span) if self._otel and (span := trace_headers()) else ()
        reply: Awaitable[bytes] = method.remote(message, *trace)
        return reply

    async def begin(self, name: str, message: bytes) -> bytes:
        if not self._up:
            await self._start()
        actor, rested = self._actor, time.monotonic() - self._heard_at > LEAST_IDLE / 2
        try:
            return await self.exchange(name, message)
        except RayActorError:
            if not rested or not await asyncio.to_thread(self._is_gone, actor):
                raise
        # It had ended for being idle, which is no failure, and it never began this call.
        if not self._up:
            self._wait_until = None
            await self._start()
        return await self.exchange(name, message)

    async def exchange(self, name: str, message: bytes) -> bytes:
        starts = self._starts
        try:
            reply = await self.in_time(self.send(name, message))
        except RayActorError:
            if self._up and starts == self._starts:
                self._up, self._why = False, "is restarting"
                self._wait_until = None if self._is_last else -math.inf
            raise
        self._heard_at = time.monotonic()
        return reply

    async def _start(self) -> None:
        now = time.monotonic()
        if self._wait_until is None:
            self._wait_until = now + self._start_timeout
        if (self._starting is None or self._starting.done()) and now >= self._start_at:
            self._starting = asyncio.create_task(self._bring_up())
        if self._starting and now < self._wait_until:
            await asyncio.wait([self._starting], timeout=self._wait_until - now)
        if not self._up:
            raise ProviderError(f"{self.label} {self._why}", kind="unavailable")

    async def _bring_up(self) -> None:
        deadline = time.monotonic() + self._start_timeout
        while True:
            try:
                self._actor, self._methods = await asyncio.to_thread(self._spawn), {}
                if needs := self._blueprint.needs:
                    if not nodes.any_fits(await asyncio.to_thread(nodes.alive), needs):
                        return self._give_up(f"can't be scheduled: no node has {needs}")
                    self._why = f"is starting, or waits for {needs} to be free"
                await self._actor.prepare.remote(self._otel)
            except Exception as error:
                never_started = isinstance(error, ActorDiedError) and error.actor_init_failed
                if never_started or not isinstance(error, RayActorError) or time.monotonic() > deadline:
                    return self._give_up(f"can't be started: {type(error).__name__}: {error}")
                await asyncio.sleep(0.1)
            else:
                self._up, self._starts = True, self._starts + 1
                return None

    def _give_up(self, why: str) -> None:
        self._why, self._wait_until = why, -math.inf
        self._start_at = time.monotonic() + _TRY_AGAIN_SECONDS

    def _spawn(self) -> Any:
        """Also asks for an actor that no node can take yet, which is what makes a cluster grow."""
        address, plan = self._address, self._blueprint
        with suppress(ValueError):
            return address.actor(self._name)
        self._access.call(put_blob, code_key(plan.version), self._code)
        for name in spawn.actor_names(address) if plan.needs else ():
            if plan.replaces(address, name):
                with suppress(ValueError):
                    address.actor(name).make_way.remote()
        environment = me.environment if (me := worker.current()) else _environment(address, plan.environment)
        runtime_env = merged(environment.runtime_env, plan.runtime_env or {})
        options = spawn.resource_options(plan.needs) | {"runtime_env": runtime_env or None}
        options |= {"max_restarts": -1, "scheduling_strategy": "SPREAD"}
        return spawn.spawn(
            address, self._name, CandidateActor, address, environment, self._name, plan, **options
        )

    def _is_gone(self, actor: Any) -> bool:
        try:
            return bool(self._address.actor(self._name) != actor)
        except ValueError:
            return True


def _environment(address: Address, id: str) -> Environment:
    found: Environment | None = address.actor(SUPERVISOR).environment.remote(id).future().result()
    if found is None:
        raise EngineError("the engine doesn't have this program's environment yet")
    return found


class NamedLink(Link):
    """An actor of the user's own. Ray carries its values and errors, and restarts it or doesn't."""

    def __init__(self, name: str, namespace: str | None, timeout: float | None) -> None:
        super().__init__(name, timeout)
        self._namespace = namespace
        self._actor: Any = None

    async def call(self, method: str, args: bytes) -> Any:
        reference = await self._submit(method, args)
        if isinstance(reference, ray.ObjectRefGenerator):
            ray.cancel(reference)
            raise ProviderError(
                f"{self.label}.{method} streams: give candidate.named the actor's class", kind="misconfigured"
            )
        return await self._outcome(reference, reference)

    async def stream(self, method: str, args: bytes) -> AsyncGenerator[Any, None]:
        frames = await self._submit(method, args)
        try:
            while (reference := await self._outcome(anext(frames, None), frames)) is not None:
                yield await self._outcome(reference, frames)
        finally:
            ray.cancel(frames)

    async def _submit(self, method: str, data: bytes) -> Any:
        self._actor = self._actor or await asyncio.to_thread(self._find)
        if (remote := getattr(self._actor, method, None)) is None:
            raise ProviderError(f"{self.label} has no method {method}", kind="unsupported")
        args, kwargs = wire.load(data)
        return remote.remote(*args, **kwargs)

    async def _outcome(self, answer: Awaitable[Any], task: Any) -> Any:
        try:
            return await self.in_time(answer)
        except RayTaskError as wrapped:
            error = wrapped.cause
        except RayActorError:
            self._actor = None  # Another actor may take over its name.
            raise
        except (TimeoutError, asyncio.CancelledError):
            ray.cancel(task)
            raise
        raise error from error.__cause__  # An error that the caller is handling must not classify it.

    def _find(self) -> Any:
        """A run actor's own namespace is that of whichever program started the engine, so it says nothing."""
        spaces = [each["namespace"] for each in spawn.named_actors() if each["name"] == self.label]
        spaces = [space for space in spaces if self._namespace in (None, space)]
        if len(spaces) > 1:
            problem = f"several Ray actors are named {self.label!r}: give candidate.named a namespace"
            raise ProviderError(problem, kind="misconfigured")
        with suppress(ValueError, IndexError):
            return ray.get_actor(self.label, spaces[0])
        raise ProviderError(f"there is no Ray actor named {self.label!r}", kind="misconfigured")
