"""Forking and upgrading, each checked first by replaying the log on the new code."""

from functools import partial
from typing import TYPE_CHECKING, Any

from forerun.client.client import Client
from forerun.client.operations import Operation, new_run_id, outside_workflow
from forerun.storage import by_workflow, forking, limits, queries, repair
from forerun.storage.errors import Divergence, InvalidInput, RunConflict
from forerun.storage.events import AnyEvent
from forerun.storage.store import get_blob
from forerun.workflows.definition import Definition
from forerun.workflows.replay import check_replay

if TYPE_CHECKING:
    from forerun.client.workflow import Workflow

_UPGRADE_TRIES = 5
_PAGE = 500


def fork(
    client: Client | None,
    source: str,
    from_step: str | None,
    workflow: "Workflow[Any, Any] | None",
    id: str | None,
) -> Operation[str]:
    client = outside_workflow(client)
    run_id = new_run_id() if id is None else limits.check_name(id, "a run's id")
    if from_step is not None:
        limits.check_name(from_step, "a step's id")
    code = None if workflow is None else (yield from _stored_code(client, workflow))
    kept = yield partial(_plan_fork, client, source, from_step, workflow)
    yield partial(client.access.call, repair.fork, source, run_id, kept, code)
    yield client.start
    return run_id


def fork_failed(
    client: Client | None, workflow: "Workflow[Any, Any]", limit: int | None
) -> Operation[list[str]]:
    client = outside_workflow(client)
    sources: list[str] = yield partial(_unforked_failures, client, workflow.references, limit)
    for source in sources:  # so that one that doesn't fit changes nothing
        yield partial(_plan_fork, client, source, None, workflow)
    forks = []
    for source in sources:
        forks.append((yield from fork(client, source, None, workflow, None)))
    return forks


def upgrade(client: Client | None, run_id: str, workflow: "Workflow[Any, Any]") -> Operation[None]:
    client = outside_workflow(client)
    code = yield from _stored_code(client, workflow)
    for _ in range(_UPGRADE_TRIES):
        if (yield partial(_try_upgrade, client, run_id, workflow, code)):
            return
    raise RunConflict(f"the run {run_id!r} keeps moving while its log is checked. Upgrade it once it waits")


def _stored_code(client: Client, workflow: "Workflow[Any, Any]") -> Operation[repair.Code]:
    if not isinstance(workflow, Definition):
        raise InvalidInput(f"{workflow!r} is not a workflow")
    code = client.code_of(workflow.fn)
    yield partial(client.store_code, code)
    return workflow.reference, code.version


def _plan_fork(
    client: Client, source: str, from_step: str | None, workflow: "Workflow[Any, Any] | None"
) -> list[AnyEvent]:
    kept = forking.kept_events(client.access.call(queries.history, source), from_step)
    if workflow is not None:
        _check(client, source, workflow, kept)
    return kept


def _unforked_failures(client: Client, references: tuple[str, ...], limit: int | None) -> list[str]:
    found: list[str] = []
    before = None
    while page := client.access.call(by_workflow.find_runs, "failed", references, None, _PAGE, before):
        found += [run.id for run in page if run.forked_to is None]
        before = page[-1].id
    return found[::-1][:limit]


def _try_upgrade(client: Client, run_id: str, workflow: "Workflow[Any, Any]", code: repair.Code) -> bool:
    run = client.access.call(queries.get_run, run_id)
    if run.outcome is None:
        _check(
            client, run_id, workflow, client.access.call(queries.events_between, run_id, run.base, run.length)
        )
    return client.access.call(repair.upgrade, run_id, run.length, code)


def _check(client: Client, run_id: str, workflow: "Workflow[Any, Any]", events: list[AnyEvent]) -> None:
    try:
        check_replay(workflow.fn, events, lambda key: client.access.call(get_blob, key))
    except Divergence as error:
        raise Divergence(
            f"the log of the run {run_id!r} doesn't replay on {workflow.name}: {error}"
        ) from None
