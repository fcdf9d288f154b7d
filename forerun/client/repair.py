"""Retrying, forking and upgrading. Each is planned here from the logs, then stored in one commit."""

import hashlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Protocol

from forerun import checks
from forerun.actors.cluster.store_access import StoreAccess
from forerun.client.operations import Operation, new_run_id, outside_workflow
from forerun.client.setup import Client, Mode, check_flag
from forerun.errors import (
    DefinitionError,
    Divergence,
    InvalidInput,
    NotFound,
    RepairRefused,
    RunConflict,
    RunEnded,
    RunStalled,
)
from forerun.storage.admin import browse, forking, queries, repair
from forerun.storage.admin.forking import Plan, Sequels
from forerun.storage.admin.repair import Code, Restart
from forerun.storage.codec.revisions import Revision
from forerun.storage.db.salvage import StandIn
from forerun.storage.log.store import Store, get_blob, get_value
from forerun.storage.model import events as ev
from forerun.storage.model.requests import Handler
from forerun.storage.model.rows import KeyRow, RunRow
from forerun.storage.model.stretches import live_indexes
from forerun.storage.model.unread import without_passed_on
from forerun.workflows.code.snapshot import Snapshot
from forerun.workflows.define.definition import Body, Definition, body_of, defined
from forerun.workflows.define.steps import in_handler
from forerun.workflows.vm.hooks import GENERATED_PREFIX
from forerun.workflows.vm.replay import Fit, check_replay

REPAIRABLE = ("failed", "cancelled")
_TRIES = 5
_PAGE = 500
_NAMED = 10


class WorkflowCode(Protocol):
    """What a repair needs of the `Workflow` that runs are to move to."""

    fn: Body

    @property
    def reference(self) -> str: ...

    @property
    def references(self) -> tuple[str, ...]: ...

    @property
    def handler(self) -> Handler | None: ...

    def code(self, client: Client) -> Snapshot: ...


def retry(mode: Mode, run_id: str, force: bool, key: str | None = None) -> Operation[None]:
    """Calls that have the same `key` act once, even if the run fails again between them."""
    client = outside_workflow(mode)
    check_flag(force, "force")
    key_id = "" if key is None else _keyed_id("retry", run_id, key)

    def attempt() -> bool:
        if key_id and client.access.call(Store.rows, KeyRow, "id = ?", key_id):
            return True
        restarts = check_retry(client, run_id, force)
        return not restarts or client.access.call(repair.retry, restarts, force, in_handler(), key_id)

    yield from _until_stored(attempt, f"the run {run_id!r} keeps changing while its log is read. Try again")
    yield client.start


def fork(
    mode: Mode,
    source: str,
    from_step: str | None,
    workflow: WorkflowCode | None,
    id: str | None,
    force: bool,
) -> Operation[str]:
    client = outside_workflow(mode)
    run_id = new_run_id() if id is None else checks.check_name(id, "a run's id")
    check_flag(force, "force")
    if from_step is not None:
        checks.check_name(from_step, "a step's id")
    target = None if workflow is None else (yield from _Target.stored(client, workflow))
    restarts = yield partial(plan_fork, client, source, run_id, from_step, target, force)
    yield partial(client.access.call, repair.fork, restarts, force, in_handler())
    yield client.start
    return run_id


def fork_once(mode: Mode, source: str, from_step: str | None, force: bool, key: str | None) -> Operation[str]:
    """Calls that have the same `key` give the same fork, even if the source moves on between them."""
    id = None if key is None else _keyed_id("fork", source, key)
    try:
        return (yield from fork(mode, source, from_step, None, id, force))
    except (RunConflict, RepairRefused):
        if id and (yield partial(_find, outside_workflow(mode).access, id)):
            return id
        raise


def _keyed_id(action: str, run_id: str, key: str) -> str:
    parts = action, run_id, checks.check_name(key, "an idempotency key")
    return hashlib.blake2b(ev.pack(parts), digest_size=16).hexdigest()


def fork_failed(mode: Mode, workflow: WorkflowCode, limit: int | None, force: bool) -> Operation[list[str]]:
    client = outside_workflow(mode)
    check_flag(force, "force")
    sources: list[str] = yield partial(_unforked_failures, client, workflow.references, limit)
    for source in sources:  # All are checked first, so that a refusal changes nothing.
        yield partial(plan_fork, client, source, "", None, _Target(client, workflow), force)
    forks = []
    for source in sources:
        # A run that calls its own workflow may have been forked with its parent just now.
        if not (yield partial(client.access.call, queries.get_run, source)).forked_to:
            forks.append((yield from fork(client, source, None, workflow, None, force)))
    return forks


def upgrade(mode: Mode, run_id: str, workflow: WorkflowCode, check_arguments: bool) -> Operation[None]:
    client = outside_workflow(mode)
    check_flag(check_arguments, "check_arguments")
    target = yield from _Target.stored(client, workflow)

    def attempt() -> bool:
        return client.access.call(repair.upgrade, _plan_upgrade(client, run_id, target, check_arguments))

    yield from _until_stored(
        attempt, f"the run {run_id!r} keeps moving while its log is checked. Upgrade it once it waits"
    )


def check_retry(client: Client, run_id: str, force: bool = False) -> list[Restart]:
    """Raises what a retry would, and writes nothing. Returns nothing if the run needs none."""
    run = client.access.call(queries.get_run, run_id)
    if run.status not in REPAIRABLE:
        return []
    risks = _risks_above(client.access, run)
    restarts, pending, seen = [], deque([run]), {run.id}
    while pending:
        run = pending.popleft()
        if isinstance(run, StandIn):
            raise RepairRefused(f"the row of the run {run.id!r} is damaged. Fork it to go on from its log")
        if run.is_superseded:
            raise RepairRefused(f"the run {run.id!r} was followed by a new run of {run.parent!r}. Fork it")
        if run.forked_to:
            risks.append(_has_a_fork(run))
        plan = forking.from_failure(_log(client.access, run), in_place=True)
        children = _children_to_repair(client.access, run, plan, risks)
        restarts.append(Restart(run, plan, run.id))
        pending += [child for child in children if child.id not in seen]
        seen.update(child.id for child in children)
    _refuse(risks, force)
    return restarts


def check_upgrade(client: Client, run_id: str, workflow: WorkflowCode, check_arguments: bool = True) -> None:
    """Raises what an upgrade would, and writes nothing."""
    _plan_upgrade(client, run_id, _Target(client, workflow), check_arguments)


class _Target:
    """The code that runs are to move to."""

    def __init__(self, client: Client, workflow: WorkflowCode) -> None:
        if not isinstance(workflow, Definition):
            raise InvalidInput(f"{workflow!r} is not a workflow")
        self._client, self._workflow = client, workflow
        self.reference = workflow.reference
        self.snapshot = workflow.code(client)
        self.environment = ""

    @classmethod
    def stored(cls, client: Client, workflow: WorkflowCode) -> Operation["_Target"]:
        target = cls(client, workflow)
        yield partial(client.store_code, target.snapshot)
        target.environment = yield client.transport.announce
        return target

    def check(
        self, run_id: str, reference: str, events: list[ev.AnyEvent], old: int, check_arguments: bool = True
    ) -> tuple[Code, Fit]:
        name = reference.partition(":")[2]

        def fetch(key: str | Revision) -> bytes:
            return self._client.access.call(get_value, run_id, key)

        try:
            fit = check_replay(
                self._body(reference), events, fetch, check_arguments=check_arguments, old_events=old
            )
        except Divergence as error:
            raise Divergence(f"the log of the run {run_id!r} doesn't replay on {name}: {error}") from None
        leeway = None if fit.leeway == ev.Leeway() else fit.leeway
        handler = self._workflow.handler if reference == self.reference else None
        return Code(reference, self.snapshot.version, self.environment, leeway, fit.hooks, handler), fit

    def _body(self, reference: str) -> Body:
        if reference == self.reference:
            return self._workflow.fn
        try:
            return defined.get(reference) or body_of(reference)
        except (DefinitionError, ImportError) as error:
            raise Divergence(f"this code has no workflow {reference}: {error}") from None


def _reference_of(child: RunRow, started: str | None, parent: RunRow, parent_code: Code) -> str:
    """The new code's name for a child's workflow. A replay that has started the child knows best."""
    module, _, name = child.workflow.partition(":")
    moved_along = module == parent.workflow.partition(":")[0]
    return started or (f"{parent_code.workflow.partition(':')[0]}:{name}" if moved_along else child.workflow)


def _plan_upgrade(
    client: Client, run_id: str, target: _Target, check_arguments: bool
) -> list[tuple[RunRow, Code]]:
    access = client.access
    run = access.call(queries.get_run, run_id)
    if run.outcome:
        raise RunEnded(f"the run {run_id!r} has ended: it is {run.status}. Fork it instead")
    moves, pending = [], deque([(run, target.reference)])
    while pending:
        run, reference = pending.popleft()
        if isinstance(run, StandIn):
            raise RunStalled(f"the run {run.id!r} can't be upgraded: {run.detail}")
        seen = run.length if run.held else max(run.seen, run.base)
        events = access.call(queries.events_between, run.id, run.base, seen)
        old = len(events)
        if seen < run.length:
            events += access.call(queries.events_between, run.id, seen, run.length)
        code, fit = target.check(run.id, reference, events, old, check_arguments)
        moves.append((run, code))
        for child in access.call(_unfinished_children, run.id) if run.has_children else ():
            pending.append((child, _reference_of(child, fit.children.get(child.id), run, code)))
    return moves


def _unfinished_children(store: Store, run_id: str) -> list[RunRow]:
    # With IS NULL, PostgreSQL might walk the index of all open runs.
    return store.rows(RunRow, "parent = ? AND coalesce(ended_at, -1) < 0 ORDER BY number", run_id)


def plan_fork(
    client: Client, source: str, run_id: str, from_step: str | None, target: _Target | None, force: bool
) -> list[Restart]:
    """The new logs of a fork and of the children that are forked with it. It writes nothing."""
    access = client.access
    run = access.call(queries.get_run, source)
    risks = _risks_above(access, run) if from_step is None else []
    restarts: list[Restart] = []
    pending: deque[tuple[RunRow, str, str | None, str]] = deque()
    pending.append((run, run_id, None, target.reference if target else ""))
    forks = {source: run_id}
    while pending:
        run, fork_id, parent, reference = pending.popleft()
        if from_step is None:
            if (
                run.status in REPAIRABLE
                and run.forked_to
                and fork_id not in (run.forked_to, *run.earlier_forks)
            ):
                risks.append(_has_a_fork(run))
            # New code may be the fix for an error of the workflow's own.
            may_guess = force or target is None or target.snapshot.version == run.version
            plan = forking.from_failure(_log(access, run), in_place=False, may_guess=may_guess)
        else:
            plan = forking.from_step(_log(access, run), from_step)
        children = [each for each in _children_to_repair(access, run, plan, risks) if each.id not in forks]
        for child in children:
            forks[child.id] = hashlib.blake2b(f"{run_id}/{child.id}".encode(), digest_size=16).hexdigest()
        plan.redirect({id: forks[id] for id in plan.awaited if id in forks})
        restarts.append(restart := Restart(run, plan, fork_id, parent))
        if target is None:
            pending += [(child, forks[child.id], fork_id, "") for child in children]
            continue
        marker = ev.Forked(0.0, fork_id, b"", run.id, plan.kept, plan.clock, restart.leeway(force))
        restart.code, fit = target.check(run.id, reference, [*plan.events, marker], _old_events(plan))
        plan.redirect(dict.fromkeys(fit.replaced))
        for child in children:
            if (id := forks[child.id]) not in fit.replaced:
                pending.append(
                    (child, id, fork_id, _reference_of(child, fit.children.get(id), run, restart.code))
                )
    _refuse(risks, force)
    return restarts


def _old_events(plan: Plan) -> int:
    """What the old code did after the last event that a fork replays is undone, so a patch is on there."""
    if any(keep.role == "result" and keep.position for keep in plan.kept):
        return len(plan.events) + 1
    live = list(live_indexes(plan.events))
    written = [at for at in live if isinstance(plan.events[at], ev.StepEvent | ev.Decision | ev.TimerFired)]
    return max(written, default=0)


def _children_to_repair(access: StoreAccess, run: RunRow, plan: Plan, risks: list[str]) -> list[RunRow]:
    """Those that are to be repaired with their parent. Adds what is risky about its plan to `risks`."""
    if plan.followers:
        risks.append(_went_on(run, "its code", plan.followers))
    if plan.in_doubt:
        risks.append(
            f"the run {run.id!r} lost track of {_listed(plan.in_doubt)}, "
            "which must run at most once and may have had its effect"
        )
    family = {each.run_id for each in plan.events if isinstance(each, ev.Started | ev.Forked)}
    children = []
    for id, is_child in plan.awaited.items():
        child = _find(access, id)
        if child is None:
            risks.append(f"the run {id!r}, which {run.id!r} waited for, is deleted and would start over")
            plan.redirect({id: None})
        elif is_child or child.parent in family:
            if child.status in REPAIRABLE:
                children.append(child)
            elif child.cancelling and not child.outcome and run.outcome:
                raise RepairRefused(f"the child {id!r} is still being cancelled. Wait for it, or kill it")
    return children


def _risks_above(access: StoreAccess, run: RunRow) -> list[str]:
    """A child's failure may have been made up for by its parent."""
    risks = []
    while run.parent and run.status in REPAIRABLE and (parent := _find(access, run.parent)):
        if run.is_superseded:  # Its parent is only a later run of its id.
            break
        plan, sequels = _parents_view(access, parent.id, parent.base, parent.length, parent.created_at)
        failed_with_it = parent.status in REPAIRABLE and run.id in plan.awaited
        if steps := plan.followers if failed_with_it else sequels.after(run.id):
            risks.append(_went_on(run, "its parent", steps))
        elif parent.base and run.ended_at is not None and sequels.began_after(run.id, run.ended_at):
            risks.append(f"the parent of the run {run.id!r} has continued as new, and may have compensated")
        if not failed_with_it:
            break
        run = parent
    return risks


@lru_cache(maxsize=4)
def _parents_view(access: StoreAccess, id: str, base: int, length: int, _: float) -> tuple[Plan, Sequels]:
    """Cached, since a bulk retry asks about one parent for each of its children."""
    history = access.call(queries.events_between, id, base, length)
    plan = forking.from_failure(history, in_place=True)
    return Plan([], awaited=plan.awaited, followers=plan.followers), Sequels(history)


def _find(access: StoreAccess, run_id: str) -> RunRow | None:
    with suppress(NotFound):
        return access.call(queries.get_run, run_id)
    return None


def _has_a_fork(run: RunRow) -> str:
    return f"the run {run.id!r} has the fork {run.forked_to!r}, which does what it left undone"


def _went_on(run: RunRow, who: str, steps: list[str]) -> str:
    return f"after the run {run.id!r} went wrong, {who} went on to {_listed(steps)}"


def _refuse(risks: list[str], force: bool) -> None:
    """Names every kind of risk at once, since force overrides them all."""
    if risks and not force:
        raise RepairRefused(
            f"{_listed(risks, '; ')}. Going on might repeat or contradict what has happened, so nothing was "
            "changed. To go on all the same, use force"
        )


def _listed(names: list[str], separator: str = ", ") -> str:
    more = len(names) - _NAMED
    return separator.join(names[:_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _log(access: StoreAccess, run: RunRow) -> list[ev.AnyEvent]:
    events = access.call(queries.events_between, run.id, run.base, run.length)
    if run.is_superseded:
        return without_passed_on(events, lambda key: access.call(get_blob, key), GENERATED_PREFIX)
    return events


def _until_stored(attempt: Callable[[], bool], complaint: str) -> Operation[None]:
    for _ in range(_TRIES):
        if (yield attempt):
            return
    raise RunConflict(complaint)


def _unforked_failures(client: Client, references: tuple[str, ...], limit: int | None) -> list[str]:
    found: list[str] = []
    before = None
    while page := client.access.call(browse.find_runs, "failed", references, None, _PAGE, before):
        found += [run.id for run in page if run.forked_to is None]
        before = page[-1].id
    return found[::-1][:limit]
