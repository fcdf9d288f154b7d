"""Where a route's router and candidates live, for this process."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from forerun.actors.cluster import worker
from forerun.actors.cluster.address import has_joined_ray
from forerun.client.setup import Client, current
from forerun.routes.plan import Plan
from forerun.workflows.failover.caller import Send
from forerun.workflows.failover.link import Link

_LOOKS = 3


class Place(ABC):
    mocks: Mapping[Any, Callable[..., Any]] = {}

    def now(self) -> float:
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    @abstractmethod
    def links(self, plan: Plan) -> dict[str, Link]:
        """New links for one event loop, by health key."""

    @abstractmethod
    def sender(self, plan: Plan) -> Send: ...

    @abstractmethod
    def reset(self, route: str, key: str) -> None: ...

    @abstractmethod
    def router(self, route: str) -> Any: ...


_lock = threading.Lock()
_without_ray: WeakKeyDictionary[Client, Place] = WeakKeyDictionary()


def situation() -> tuple[Client | None, str]:
    """Changes whenever `find_place` may. It is quick."""
    if worker.current():
        return None, ""
    client = current()
    return client, client.transport.address.engine


def is_local(client: Client | None) -> bool:
    return client is not None and client.access.address.url.startswith("memory:")


def find_place() -> Place:
    """Blocks, and starts an engine if the store has none."""
    if me := worker.current():
        from forerun.routes.backends.on_ray import OnRay

        return OnRay(me.address, me.access, me.environment.id)
    client = current()
    if not is_local(client) and _join(client):
        from forerun.routes.backends.on_ray import OnRay

        return OnRay(client.transport.address, client.access, client.transport.announce())
    from forerun.routes.backends.in_process import Beside, Local

    with _lock:
        if client not in _without_ray:
            engine: Any = client.transport
            _without_ray[client] = Local(engine) if is_local(client) else Beside(client.access)
        return _without_ray[client]


def _join(client: Client) -> bool:
    for look in range(_LOOKS):
        time.sleep(1 if look else 0)  # an engine on this Ray may be starting, or its log restarting
        client.transport.ensure_engine()
        if client.transport.address.engine or not has_joined_ray():
            break
    return bool(client.transport.address.engine)
