"""Routes without Ray: candidates are plain objects that share one event loop of this process."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Generator
from concurrent.futures import Future
from contextvars import Context
from typing import Any
from weakref import WeakKeyDictionary

from forerun.actors.cluster.store_access import StoreAccess
from forerun.actors.telemetry.callers import current_span
from forerun.errors import EngineError
from forerun.routes.backends.base import Backend
from forerun.routes.candidates import Candidate
from forerun.routes.plan import RoutePlan
from forerun.storage.admin.routes import load_route
from forerun.workflows.failover.board import Board
from forerun.workflows.failover.caller import Send
from forerun.workflows.failover.link import Link, Refusal, ServiceLink
from forerun.workflows.failover.router import Decision, Report
from forerun.workflows.failover.service import Service, texts_in

logger = logging.getLogger("forerun")

_ELSEWHERE = "the store's engine is on a Ray that this program has not joined"


class InProcess(Backend):
    """Runs candidates on `loop`. `why` tells the user why there are no actors."""

    def __init__(self, access: StoreAccess, loop: asyncio.AbstractEventLoop, why: str) -> None:
        self._access, self._loop, self._why = access, loop, why
        self._boards: dict[str, Board] = {}
        # Weak, since a step may define its route anew at each call. So no service may refer to its plan.
        self._services: WeakKeyDictionary[RoutePlan, dict[str, Service]] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def links(self, plan: RoutePlan) -> dict[str, Link]:
        return {key: self._link(plan, key, each) for key, each in plan.replicas()}

    def sender(self, plan: RoutePlan) -> Send:
        async def send(report: Report) -> Decision:
            with self._lock:
                decision = self._board(plan.name).report(plan.policies(), report)
                self._save(plan.name)
            return decision._replace(ttl=0.0)  # Asking is free here, so a reset shows at once.

        return send

    def router(self, route: str) -> Any:
        raise EngineError(f"the router's actor can't be reached: {self._why}")

    def _board(self, route: str) -> Board:
        if route not in self._boards:
            self._boards[route] = Board(self._access.call(load_route, route), self.now)
        return self._boards[route]

    def _save(self, route: str) -> None:
        """Only an engine writes a route's health."""

    def _can_host(self, candidate: Candidate[Any]) -> bool:
        return candidate.actor_name is None

    def _link(self, plan: RoutePlan, key: str, each: Candidate[Any]) -> Link:
        if not self._can_host(each):
            return Refusal(f"{key} needs Ray, and {self._why}", None)
        cls: Any = each.cls
        classifier, secrets = plan.classify, texts_in([each.args, each.kwargs])
        service = Service(key, lambda: (cls(*each.args, **each.kwargs), classifier), self.now, secrets)
        with self._lock:
            service = self._services.setdefault(plan, {}).setdefault(key, service)
        return _LoopLink(key, plan.timeout, service, self._loop)


class BesideEngine(InProcess):
    """Beside another program's engine. Health starts from what that engine saved, and stays here."""

    def __init__(self, access: StoreAccess) -> None:
        logger.warning("%s, so candidates run in this process, except those that need Ray", _ELSEWHERE)
        super().__init__(access, asyncio.new_event_loop(), _ELSEWHERE)
        threading.Thread(target=self._loop.run_forever, name="forerun-candidates", daemon=True).start()

    def reset(self, route: str, key: str) -> None:
        raise EngineError(f"the route's health can't be reset: {_ELSEWHERE}")

    def _can_host(self, candidate: Candidate[Any]) -> bool:
        # A second copy of a model would take a GPU that Ray has given to the first.
        return (
            super()._can_host(candidate) and not any(candidate.needs.values()) and not candidate.runtime_env
        )


class _LoopLink(ServiceLink):
    def __init__(
        self, label: str, timeout: float | None, service: Service, loop: asyncio.AbstractEventLoop
    ) -> None:
        super().__init__(label, timeout)
        self._service, self._loop = service, loop

    def send(self, name: str, message: bytes) -> Awaitable[bytes]:
        if self._loop.is_closed():
            raise EngineError("the testing.local() block has ended")
        return _Sent(
            _candidates_context().run(
                asyncio.run_coroutine_threadsafe, self._service.serve(message), self._loop
            )
        )


def _candidates_context() -> Context:
    """As in an actor, a candidate sees nothing of the step that calls it but its span."""
    blank = Context()
    if span := current_span():
        from opentelemetry import context, trace

        blank.run(context.attach, trace.set_span_in_context(span, context.Context()))
    return blank


class _Sent:
    """Like a Ray call, it goes on when its waiter is cancelled."""

    def __init__(self, future: Future[bytes]) -> None:
        self._future = future

    def __await__(self) -> Generator[Any, None, bytes]:
        return asyncio.shield(asyncio.wrap_future(self._future)).__await__()
