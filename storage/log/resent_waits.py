"""Keeps a wait for a result with its run, if the id was first used again while the waiter was cut off.

A wait is told which run it is bound to only once start-or-send has reached the id, since that costs a round
trip. A waiter that was never told says how long ago it first asked, which needs no clock in common.
"""

from collections.abc import Callable

from forerun.errors import NotFound
from forerun.storage.log import same_start, succession
from forerun.storage.model.events import pack
from forerun.storage.model.requests import AwaitEnd, AwaitResult, Outcome, Request, Start
from forerun.storage.model.rows import RunRow


def redirection(request: Request, asked_at: float, find: Callable[[str], RunRow | None]) -> Outcome | None:
    """Tells the waiter to ask for the id's first run, if that was open then and no longer has the id."""
    if not (type(request) is AwaitResult or (type(request) is Start and request.wait)):
        return None
    if (run := find(request.run_id)) is None or not run.generation:
        return None
    try:
        first = succession.run_of(run, 0, find)
    except NotFound:
        return None
    is_another_start = type(request) is Start and first.digest != same_start.digest(request)
    if is_another_start or (first.ended_at or 0.0) <= asked_at:
        return None
    return Outcome("pending", pack(AwaitEnd(run.id, 0, is_told=True)))
