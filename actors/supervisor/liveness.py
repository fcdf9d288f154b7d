"""Ray restarts an actor that dies. One that is frozen has to be ended first."""

import asyncio
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError

from forerun.storage.db.sqlite import BUSY_SECONDS

ASKS_A_LIMIT = 4
_MISSES_WHILE_STARTING = 6


async def restart_when_frozen(
    actor: Any, silence_limit: float, heard: Callable[[dict[str, Any]], object] = bool
) -> None:
    """The supervisor watches the log actors, and the first of those watches it. `heard` gets each answer."""
    # A log actor doesn't answer while it waits for the database.
    patience = 2 * max(silence_limit, BUSY_SECONDS)
    misses_left = _MISSES_WHILE_STARTING
    while True:
        try:
            heard(await asyncio.wait_for(actor.describe.remote(), patience))
            misses_left = 1
        except TimeoutError:
            misses_left -= 1
            if not misses_left:
                ray.kill(actor, no_restart=False)
                misses_left = _MISSES_WHILE_STARTING
        except RayError:
            misses_left = _MISSES_WHILE_STARTING
        await asyncio.sleep(silence_limit / ASKS_A_LIMIT)
