"""Ending a run's sleeps and retry delays early."""

from forerun import checks
from forerun.client.operations import Operation, ask, call_store
from forerun.client.sending import fresh_key
from forerun.client.setup import Client, Mode
from forerun.errors import InvalidInput, NotFound
from forerun.storage.admin import queries
from forerun.storage.log.store import Store
from forerun.storage.model import events as ev
from forerun.storage.model.requests import STALL, Wake


def wake(mode: Mode, run_id: str, only: str | None, key: str | None = None) -> Operation[None]:
    """Requests that have the same `key` act once."""
    if only is not None:
        only = checks.check_name(only, "only, the id of a sleep or a step,")
        if only.startswith("@"):
            raise InvalidInput(f"{only!r} is not the id of a sleep or a step")
    key = fresh_key(mode) if key is None else checks.check_name(key, "an idempotency key")
    request = Wake(run_id, key, only or "")
    if only not in (None, STALL) and isinstance(mode, Client):  # A workflow can't read another run's log.
        yield from call_store(mode, _check_target, request)
    yield from ask(mode, request)


def _check_target(store: Store, request: Wake) -> None:
    """A wait that is over passes, since it may have ended by itself a moment ago."""
    run_id, id = request.run_id, request.only
    run = queries.get_run(store, run_id)
    if (base := id.partition("@")[2]).isdecimal() and int(base) < run.base:
        return
    log = queries.events_between(store, run_id, run.base, run.length) if request.is_for_log(run.base) else []
    for event in reversed(log):
        if isinstance(event, ev.TimerSet | ev.StepEvent) and event.position == request.position:
            if isinstance(event, ev.TimerSet) and event.kind == "timeout":
                raise InvalidInput(f"{id!r} is a timeout of the run {run_id!r}, and a wake-up ends none")
            return
    raise NotFound(f"the run {run_id!r} has no sleep or step with the id {id!r}")
