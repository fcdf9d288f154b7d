"""What one of an engine's own processes knows of that engine.

A run actor, a candidate and the worker of a remote step each serve one engine and one environment for life.
The user's code in them finds its store and its routes through this.
"""

import asyncio
from dataclasses import dataclass

from forerun.actors.cluster.address import Address
from forerun.actors.cluster.environment import Environment
from forerun.actors.cluster.store_access import StoreAccess


@dataclass(frozen=True)
class Worker:
    """The engine that this process serves, and the environment that it runs steps in."""

    address: Address
    environment: Environment
    access: StoreAccess


_current: list[Worker] = []


def become(address: Address, environment: Environment) -> Worker:
    """Makes this process a worker of that engine, unless it is one already."""
    if not _current:
        environment.enter()
        # Ray installs uvloop's policy. A step that makes a loop should get the one that it would anywhere.
        asyncio.set_event_loop_policy(None)
        _current.append(Worker(address, environment, StoreAccess(address)))
    return _current[0]


def current() -> Worker | None:
    """None in the user's own programs."""
    return _current[0] if _current else None
