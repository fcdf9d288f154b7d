"""Decides when a dedicated run that fits no node gives up its steps' places in queues. It does no I/O.

It does so at once the first time. But it then asks again at the back of each queue, and a node that came for
it may have been removed by its next turn, and so on for ever. So later it keeps them while a node can start.
"""

import math
from collections.abc import Iterable

NODE_START_SECONDS = 600.0
_REMEMBERED = 10_000


class Nodeless:
    """Follows the pools whose actors wait for resources that no node has."""

    def __init__(self) -> None:
        self._due_at: dict[str, float] = {}
        self._have_yielded: dict[str, None] = {}  # oldest first

    def must_yield(self, pools: Iterable[str], now: float) -> list[str]:
        """`pools` are all that fit no node now. Each is returned at most once in one wait."""
        self._due_at = {
            pool: self._due_at.get(pool, now + NODE_START_SECONDS * (pool in self._have_yielded))
            for pool in pools
        }
        due = [pool for pool, at in self._due_at.items() if at <= now]
        for pool in due:
            self._due_at[pool], self._have_yielded[pool] = math.inf, None
            if len(self._have_yielded) > _REMEMBERED:
                del self._have_yielded[next(iter(self._have_yielded))]
        return due
