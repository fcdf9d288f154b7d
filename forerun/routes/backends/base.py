"""What a route needs of whatever hosts its router and candidates."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from forerun.routes.plan import RoutePlan
from forerun.workflows.failover.caller import Send
from forerun.workflows.failover.link import Link


class Backend(ABC):
    """Hosts routes' routers and candidates, and gives them their clock."""

    mocks: Mapping[Any, Callable[..., Any]] = {}

    def now(self) -> float:
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    @abstractmethod
    def links(self, plan: RoutePlan) -> dict[str, Link]:
        """New links for one event loop, by health key."""

    @abstractmethod
    def sender(self, plan: RoutePlan) -> Send:
        """A function that reports outcomes to the route's router, and returns its decision."""

    @abstractmethod
    def reset(self, route: str, key: str) -> None:
        """Forgets one key's failures and cooldown."""

    @abstractmethod
    def router(self, route: str) -> Any:
        """The router's Ray actor."""
