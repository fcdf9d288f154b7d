"""Stores retries, forks and upgrades. Each is one transaction, for a run and its children together."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from forerun.errors import RepairRefused, RunConflict
from forerun.storage.admin.forking import Plan
from forerun.storage.db.transaction import Transaction
from forerun.storage.log import hook_types, lifecycle, queues, revisions, schedules
from forerun.storage.log.appends import open_hook
from forerun.storage.log.store import Store
from forerun.storage.model import events as ev
from forerun.storage.model import run_states
from forerun.storage.model.requests import CloseHook, Handler, Options
from forerun.storage.model.rows import KeyRow, RunRow, SuspensionRow
from forerun.storage.model.stretches import History, in_force

_EVENTS_AN_ENTRY = 128
_EARLIER_FORKS = 19


class Code(NamedTuple):
    """The code that a run moves to, and what a check of its log against that code has found."""

    workflow: str
    version: str
    environment: str
    leeway: ev.Leeway | None = None
    hooks: Sequence[ev.HookOpened] = ()
    handler: Handler | None = None  # the new code's `on_failure`. Without one, a run keeps its own

    def applied_to(self, options: Options) -> Options:
        return replace(options, environment=self.environment, on_failure=self.handler or options.on_failure)


@dataclass
class Restart:
    """One run's part in a retry or a fork."""

    source: RunRow  # as it was when its log was read
    plan: Plan
    run_id: str
    parent: str | None = None  # of a fork
    code: Code | None = None
    entries: list[bytes] = field(init=False)

    def __post_init__(self) -> None:
        events = self.plan.events
        starts = range(0, len(events), _EVENTS_AN_ENTRY)
        self.entries = [ev.pack(events[at : at + _EVENTS_AN_ENTRY]) for at in starts]

    def leeway(self, force: bool) -> ev.Leeway | None:
        leeway = self.code.leeway if self.code else self.source.leeway
        return replace(leeway or ev.Leeway(), forced=True) if force else leeway


def retry(
    store: Store, restarts: Sequence[Restart], force: bool, by_handler: bool = False, key_id: str = ""
) -> bool:
    """Reopens the runs. Returns False and does nothing if any has changed since its log was read.

    It does the same if the request's idempotency key, whose row has the id `key_id`, has been used.
    """

    def work(tx: Transaction) -> bool:
        if not _are_unchanged(tx, [each.source for each in restarts]):
            return False
        if key_id:
            if tx.keys.get(key_id):
                return False
            tx.keys.put(KeyRow(key_id, restarts[0].run_id))
        for each in restarts:
            run, plan = tx.run(each.run_id), each.plan
            # A holder reads a log from its start, so the new one begins with a copy, in a new order.
            run_states.retry(run)
            run.handled, run.news = "failed" if by_handler else "", "is retried"
            run.leeway, run.hook_tokens = each.leeway(force), 0
            _forget_suspensions(tx, run, plan.events)
            nonces = [event.nonce for event in plan.events if isinstance(event, ev.Started | ev.Forked)]
            marker = ev.Retried(tx.now, run.id, nonces[-1], plan.kept, plan.clock, run.leeway)
            if (lost := _begin_again(tx, run, each, marker)) and not force:
                raise RepairRefused(
                    f"another run has taken the token of the hook {lost[0]!r} of the run {run.id!r}. "
                    "With force, it goes on without that token"
                )
        return True

    return store.transact(work)


def fork(store: Store, restarts: Sequence[Restart], force: bool = False, by_handler: bool = False) -> None:
    """Creates the forks. The first is of the run that was asked for, and the rest of its descendants."""

    def work(tx: Transaction) -> None:
        for each in restarts:
            source, plan = tx.run(each.source.id), each.plan
            code = each.code or Code(source.workflow, source.version, source.options.environment)
            described = ev.pack((source.id, each.entries, code.workflow, code.version))
            digest = hashlib.blake2b(described, digest_size=16).digest()
            if existing := tx.runs.get(each.run_id):
                if existing.digest == digest:
                    continue
                raise RunConflict(
                    f"the run {each.run_id!r} exists already, and is not this fork. Choose another id"
                )
            if source.created_at != each.source.created_at:
                raise RepairRefused(f"the id {source.id!r} has just gone on to a new run")
            if source.forked_to != each.source.forked_to and not force:
                raise RepairRefused(f"the run {source.id!r} has just been forked, as {source.forked_to!r}")
            options = code.applied_to(source.options)
            if not source.outcome:
                options = schedules.beside_its_source(options, each.run_id)
            run = lifecycle.new_run(tx, each.run_id, code.workflow, code.version, digest, options)
            run.receipts = run.judged = source.receipts  # The copied log's receipts count as judged.
            run.handled = "failed" if by_handler else ""
            run.forked_from, run.leeway = source.id, each.leeway(force)
            marker = ev.Forked(tx.now, run.id, tx.nonce(), source.id, plan.kept, plan.clock, run.leeway)
            _begin_again(tx, run, each, marker)
            if each.parent:
                run.parent, tx.run(each.parent).has_children = each.parent, True
            revisions.copy(tx, source, run, revisions.used_by(plan.events))
            owner = source.parent if source.is_superseded else source.id
            uses = tx.db.query("SELECT blob_id FROM blob_uses WHERE run_id IN (?, ?)", (owner, source.id))
            tx.blob_uses += [(run.id, key) for (key,) in uses]
            if attributes := tx.db.query("SELECT name, value FROM attributes WHERE run_id = ?", (source.id,)):
                tx.attributes[run.id] = dict(attributes)
            if source.forked_to:
                source.earlier_forks = [*source.earlier_forks, source.forked_to][-_EARLIER_FORKS:]
            source.forked_to = run.id
            tx.runs.put(source)

    store.transact(work)


def upgrade(store: Store, moves: Sequence[tuple[RunRow, Code]]) -> bool:
    """Moves the runs to new code. Returns False and does nothing if any has changed since its check."""

    def work(tx: Transaction) -> bool:
        if not _are_unchanged(tx, [checked for checked, _ in moves]):
            return False
        for checked, code in moves:
            run = tx.run(checked.id)
            run.workflow, run.version, run.leeway = code.workflow, code.version, code.leeway
            run.options = code.applied_to(run.options)
            retyped = [hook for hook in code.hooks if _retype(tx, run, hook)]
            tx.deliver(run, ev.Upgraded(tx.now, code.workflow, code.version, code.leeway, retyped))
            run_states.upgrade(run)
        return True

    return store.transact(work)


def _are_unchanged(tx: Transaction, runs: Sequence[RunRow]) -> bool:
    def state(run: RunRow | None) -> object:
        return run and (run.created_at, run.length, run.ended_at, run.forked_to)

    tx.runs.load(run.id for run in runs)
    return all(state(tx.runs.get(run.id)) == state(run) for run in runs)


def _begin_again(tx: Transaction, run: RunRow, restart: Restart, marker: ev.Forked | ev.Retried) -> list[str]:
    """Returns the names of the open hooks whose tokens stay with other unfinished runs."""
    for entry in restart.entries:
        tx.append(run, entry)
    run.seen = run.length
    tx.deliver(run, marker)
    events = in_force([*restart.plan.events, marker])
    run_states.restore_cancelling(run, any(isinstance(event, ev.CancelDelivered) for event in events))
    _reopen_suspensions(tx, run, events)
    for name in _closed_names(events):
        hook_types.close(tx, run, name)
    if run.queue:
        queues.requeue(tx, run)
    upgrades = [each for each in restart.plan.events if isinstance(each, ev.Upgraded)]
    retyped = [
        *(hook for each in upgrades for hook in each.hooks),
        *(restart.code.hooks if restart.code else ()),
    ]
    hooks = _open_hooks(events, {hook.position: hook for hook in retyped})
    return [hook.name for hook in hooks if open_hook(tx, run, hook, force=False).failure]


def _open_hooks(events: History, retyped: dict[str, ev.HookOpened]) -> list[ev.HookOpened]:
    hooks: dict[str, ev.HookOpened] = {}
    for event in events:
        if isinstance(event, ev.HookOpened):
            hooks[event.position] = retyped.get(event.position, event)
        elif isinstance(event, ev.HookClosed | ev.HookTaken) or (
            isinstance(event, ev.Replied) and event.outcome.failure
        ):
            hooks.pop(event.position, None)
    return list(hooks.values())


def _closed_names(events: History) -> list[str]:
    closed: dict[str, None] = {}
    for event in events:
        if isinstance(event, ev.HookOpened):
            closed.pop(event.name, None)
        elif isinstance(event, ev.Requested) and isinstance(event.request, CloseHook):
            closed[event.request.name] = None
    return list(closed)


def _retype(tx: Transaction, run: RunRow, hook: ev.HookOpened) -> bool:
    """Stores an open hook's new type, which senders check against. Returns whether it has changed."""
    held = tx.tokens.get(hook.token)
    if not held or (held.run_id, held.base, held.hook.position) != (run.id, run.base, hook.position):
        return False
    if (held.hook.schema, held.hook.screen) == (hook.schema, hook.screen):
        return False
    named = hook_types.named(tx, run, hook.name)
    held.hook = hook
    tx.tokens.put(held)
    if named and named.position == hook.position:
        hook_types.remember(tx, run, hook)
    return True


def _forget_suspensions(tx: Transaction, run: RunRow, events: History) -> None:
    """Deletes the run's suspensions, since its code may open them again under the same ids."""
    keys = [
        SuspensionRow.key(run.id, each.suspension_id) for each in events if isinstance(each, ev.Suspended)
    ]
    tx.suspensions.load(keys)
    for key in keys:
        tx.suspensions.delete(key)


def _reopen_suspensions(tx: Transaction, run: RunRow, events: History) -> None:
    rows: dict[str, SuspensionRow] = {}
    for event in events:
        if isinstance(event, ev.Suspended):
            rows[event.suspension_id] = SuspensionRow(
                SuspensionRow.key(run.id, event.suspension_id), run.id, event
            )
        elif row := rows.get(getattr(event, "suspension_id", "")):
            if isinstance(event, ev.Answered) and event.receipt:
                row.status = "left" if row.status == "left" else "answered"
                row.unjudged[event.receipt] = event.value
            elif isinstance(event, ev.Answered):
                row.status, row.answer = "answered", event.value
            elif isinstance(event, ev.Judged):
                row.judge(int(event.position), accepted=not event.refusal)
            elif isinstance(event, ev.Rejected) and row.status == "answered":
                row.status, row.answer = "open", None
            elif isinstance(event, ev.SuspensionLeft):
                row.status = "left"
    for row in rows.values():
        run.open_suspensions += row.status == "open"
        tx.suspensions.put(row)
