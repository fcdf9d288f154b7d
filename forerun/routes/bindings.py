"""What a route needs to make calls from one event loop."""

import asyncio
from typing import NamedTuple

from forerun.client.pickling.routes import code_of
from forerun.errors import DefinitionError, InvalidInput
from forerun.routes.backends import choice
from forerun.routes.backends.base import Backend
from forerun.routes.plan import RoutePlan
from forerun.workflows.code import snapshot
from forerun.workflows.failover.caller import Caller
from forerun.workflows.failover.classify import attach
from forerun.workflows.failover.link import Link
from forerun.workflows.failover.verdicts import Classification


class Binding(NamedTuple):
    """A route's caller and links, which are valid while `choice.target()` gives `target`."""

    target: object
    backend: Backend
    caller: Caller
    links: dict[str, Link]


class Bindings:
    """Makes and keeps one `Binding` for each event loop that calls the route."""

    def __init__(self, plan: RoutePlan) -> None:
        self._plan = plan
        self._made: dict[asyncio.AbstractEventLoop, Binding] = {}
        self._making: dict[asyncio.AbstractEventLoop, asyncio.Lock] = {}

    def current(self) -> Binding | None:
        binding = self._made.get(asyncio.get_running_loop())
        return binding if binding and binding.target == choice.target() else None

    async def make(self) -> Binding:
        loop = asyncio.get_running_loop()
        for closed in [each for each in list(self._making) if each.is_closed()]:
            self._made.pop(closed, None)
            self._making.pop(closed, None)
        async with self._making.setdefault(loop, asyncio.Lock()):
            try:
                binding = self._made[loop] = self.current() or await self._bind()
            except (DefinitionError, InvalidInput) as error:  # Trying again won't help.
                attach(error, Classification.of("unclassified"))
                raise
        return binding

    async def _bind(self) -> Binding:
        plan = self._plan
        if choice.uses_ray():
            for each in plan.candidates.values():
                if each.actor_name is None:
                    snapshot.check_guard(code_of(each, plan.classify))
        backend = await asyncio.to_thread(choice.find_backend)
        caller = Caller(
            plan.counts(),
            backend.sender(plan),
            now=backend.now,
            sleep=backend.sleep,
            retry=plan.retry,
            observe=plan.observe,
            classifier=plan.classify,
        )
        return Binding(choice.target(), backend, caller, backend.links(plan))
