"""Stores a holder's appends, together with what they cause.

An append is refused if its hold is over, and is stored only once however often it is sent.
"""

from collections.abc import Sequence
from operator import attrgetter

from forerun.errors import HookConflict, invalid_value
from forerun.storage.db.transaction import Transaction
from forerun.storage.log import (
    calls,
    commands,
    hook_types,
    latest,
    lifecycle,
    queues,
    revisions,
    streams,
    verdicts,
    watchers,
)
from forerun.storage.model import events as ev
from forerun.storage.model import run_states
from forerun.storage.model.messages import Append, Park
from forerun.storage.model.queue_rows import TicketRow
from forerun.storage.model.requests import OK, PENDING, AwaitVerdict, Outcome, Request, Send, refusal
from forerun.storage.model.rows import RunRow, SuspensionRow, TokenRow, Watcher

_effects_of = attrgetter("effects")


def preload(tx: Transaction, appends: Sequence[Append], requests: Sequence[Request]) -> None:
    """Reads what a batch will need, in a number of queries that doesn't grow with it."""
    run_ids = [append.run_id for append in appends]
    if not (requests or any(map(_effects_of, appends))):  # Most batches have only steps.
        tx.runs.load(run_ids)
        return
    wanted, tokens, suspensions, ending, keys = list(requests), [], [], [], []
    places, tickets, opened = list[tuple[str, str]](), list[str](), set[str]()
    for append in appends:
        for effect in append.effects:
            if isinstance(effect, ev.Ending):
                ending.append(append.run_id)
            elif isinstance(effect, ev.Requested):
                wanted.append(effect.request)
            elif isinstance(effect, ev.ChildCancelled):
                run_ids.append(effect.child_id)
            elif isinstance(effect, ev.HookOpened | ev.HookClosed):
                tokens.append(effect.token)
                if isinstance(effect, ev.HookOpened):
                    opened.add(effect.token)
            elif isinstance(effect, ev.Suspended | ev.SuspensionLeft):
                suspensions.append(SuspensionRow.key(append.run_id, effect.suspension_id))
                if isinstance(effect, ev.Suspended):
                    opened.add(suspensions[-1])
            elif isinstance(effect, ev.StepQueued | ev.SlotReleased):
                tickets.append(TicketRow.key(append.run_id, effect.position))
                if isinstance(effect, ev.StepQueued):
                    places.append((effect.queue.name, effect.key_hash))
            elif isinstance(effect, ev.CallAnswered):
                keys.append(effect.position)
            elif isinstance(effect, ev.Judged):
                keys.append(verdicts.row_id(append.run_id, effect.position))
                if effect.suspension_id:
                    suspensions.append(SuspensionRow.key(append.run_id, effect.suspension_id))
    commands.preload(tx, wanted, run_ids)
    if ending:
        tx.runs.load([each.run_id for id in ending if (run := tx.runs.get(id)) for each in run.watchers])
        places += [(run.queue, run.key_hash) for id in ending if (run := tx.runs.get(id)) and run.queue]
    if places or tickets:
        queues.preload(tx, places, tickets)
    if tokens:
        tx.tokens.load(tokens, likely_new=opened)
    if suspensions:
        tx.suspensions.load(suspensions, likely_new=opened)
    if keys:
        tx.keys.load(keys)


def is_fenced(run: RunRow, append: Append) -> bool:
    """Whether the run has changed hands since the append's hold began."""
    return run.epoch != append.epoch


def has_unseen_events(run: RunRow, append: Append) -> bool:
    """Whether someone else has written entries that the holder hadn't read when it sent the append."""
    return run.length > append.known + bool(append.events)


def apply(tx: Transaction, append: Append) -> RunRow | None:
    """Returns the run, or None if the append is refused because its hold is over."""
    run = tx.runs.get(append.run_id)
    if run is None or is_fenced(run, append):
        return None
    if append.number <= run.appended:
        return run
    if not run.held or append.number != run.appended + 1:
        return None
    run.appended = append.number
    tx.runs.put(run)
    if append.events:
        tx.append(run, append.events, run.epoch)
        run.seen = run.length
    if append.progress:
        run_states.note_progress(run)
    if append.blobs:
        tx.blob_uses += [(run.id, key) for key in append.blobs]
    if append.revised:
        revisions.add(tx, run, append.revised)
    if append.chunks:
        streams.add(tx, run, append.chunks)
    if append.executions:
        streams.mark(tx, run, append.executions)
    if append.latest:
        latest.save(tx, run, append.latest)
    for effect in append.effects:
        if run.held:  # a run can kill itself
            _take_effect(tx, run, effect, append)
    if append.leave and run.held:
        _leave(tx, run, append, append.leave)
    return run


def _leave(tx: Transaction, run: RunRow, append: Append, leave: Park | ev.Continued) -> None:
    if has_unseen_events(run, append) and not (isinstance(leave, Park) and leave.force):
        return
    if isinstance(leave, ev.Continued):
        lifecycle.continue_as_new(tx, run, leave, append.left.unanswered if append.left else ())
        return
    run_states.leave(run, leave)
    run.updated_at = tx.now
    if leave.force or run.status == "stalled":  # Otherwise it has no slot, or goes on with it at once.
        queues.revoke_tickets(tx, run)
    if run.status == "stalled":
        lifecycle.follow_stall(tx, run)
    elif run.status == "running":
        tx.mark_due(run)


def _take_effect(tx: Transaction, run: RunRow, effect: ev.Effect, append: Append) -> None:
    match effect:
        case ev.Completed():
            lifecycle.end(tx, run, Outcome("completed", effect.value), append)
        case ev.Failed():
            lifecycle.end(tx, run, Outcome("failed", failure=effect.failure), append)
        case ev.Cancelled():
            lifecycle.end(tx, run, Outcome("cancelled"), append)
        case ev.CallAnswered():
            lifecycle.tell_all(tx, calls.answer(tx, run, effect.position, Outcome("completed", effect.value)))
        case ev.Rejected() if effect.call:
            error = invalid_value(effect.reason, effect.faults, is_answer=False)
            lifecycle.tell_all(tx, calls.reject(tx, run, effect.call, error))
        case ev.Requested():
            _request(tx, run, effect)
        case ev.ChildCancelled():
            if child := tx.runs.get(effect.child_id):
                _cancel_child(tx, run, child, effect.position)
        case ev.HookOpened():
            verdict = open_hook(tx, run, effect, force=effect.claim == "forced")
            if effect.claim != "generated":
                tx.deliver(run, ev.Replied(tx.now, effect.position, verdict))
        case ev.HookClosed():
            _close_hook(tx, run, effect)
        case ev.Suspended():
            tx.suspensions.put(SuspensionRow(SuspensionRow.key(run.id, effect.suspension_id), run.id, effect))
            run.open_suspensions += 1
        case ev.SuspensionLeft():
            _leave_suspension(tx, run, effect.suspension_id)
        case ev.Rejected():
            if effect.suspension_id and (row := _suspension(tx, run, effect.suspension_id)):
                row.status, row.answer = "open", None
                run.open_suspensions += 1
                tx.suspensions.put(row)
        case ev.StepQueued():
            queues.enqueue_step(tx, run, effect)
        case ev.SlotReleased():
            queues.release_step(tx, run, effect.position)
        case ev.Judged():
            _judge(tx, run, effect)
        case ev.AttributesSet() | ev.StepAttributesSet():
            lifecycle.set_attributes(tx, run, effect.values)


def _request(tx: Transaction, run: RunRow, event: ev.Requested) -> None:
    watcher = Watcher.at(run, event.position)
    outcome = commands.perform(tx, event.request, run)
    if outcome is OK and isinstance(event.request, Send) and event.request.wait:
        lifecycle.tell_all(tx, calls.watch(tx, commands.key_of(event.request), watcher))
    elif outcome is OK and commands.waits(event.request):
        lifecycle.watch(tx, tx.run(event.request.run_id), watcher)
    elif not isinstance(wait := verdicts.wait_in(outcome), AwaitVerdict):
        lifecycle.tell(tx, watcher, outcome)
    elif not verdicts.watch(tx, wait, watcher):
        lifecycle.tell(tx, watcher, PENDING)


def _judge(tx: Transaction, run: RunRow, event: ev.Judged) -> None:
    receipt, verdict = int(event.position), OK
    if event.refusal:
        verdict = refusal(event.error())
    if event.suspension_id and (row := _suspension(tx, run, event.suspension_id)):
        run.open_suspensions += row.judge(receipt, accepted=not event.refusal)
        tx.suspensions.put(row)
    lifecycle.tell_all(tx, verdicts.give(tx, run, receipt, verdict))


def _cancel_child(tx: Transaction, run: RunRow, child: RunRow, position: str) -> None:
    # If the start was refused, that id is someone else's run.
    if watchers.has(tx, child, Watcher.at(run, position)):
        lifecycle.cancel(tx, child)


def open_hook(tx: Transaction, run: RunRow, hook: ev.HookOpened, force: bool) -> Outcome:
    """Gives the hook its token, or refuses if an unfinished run has that token and `force` is off."""
    held = tx.tokens.get(hook.token)
    if held and (owner := tx.runs.get(held.run_id)) and not owner.outcome:
        from_earlier_log = held.base != owner.base
        if not force and not (owner is run and from_earlier_log):
            return refusal(HookConflict(f"the token is held by a hook of the run {owner.id!r}"))
        owner.hook_tokens -= 1
        tx.runs.put(owner)
        if not from_earlier_log:
            tx.deliver(owner, ev.HookTaken(tx.now, held.hook.position))
    tx.tokens.put(TokenRow(hook.token, run.id, run.base, hook))
    run.hook_tokens += 1
    hook_types.remember(tx, run, hook)
    return OK


def _close_hook(tx: Transaction, run: RunRow, event: ev.HookClosed) -> None:
    held = tx.tokens.get(event.token)
    if held and (held.run_id, held.base, held.hook.position) == (run.id, run.base, event.position):
        tx.tokens.delete(event.token)
        run.hook_tokens -= 1
        hook_types.forget(tx, run, event.name)


def _suspension(tx: Transaction, run: RunRow, suspension_id: str) -> SuspensionRow | None:
    return tx.suspensions.get(SuspensionRow.key(run.id, suspension_id))


def _leave_suspension(tx: Transaction, run: RunRow, suspension_id: str) -> None:
    if (row := _suspension(tx, run, suspension_id)) is None:
        return
    if row.status == "open":
        run.open_suspensions -= 1
    elif row.answer is not None:
        tx.deliver(run, ev.AnswerUnused(tx.now, suspension_id))
    row.status = "left"
    tx.suspensions.put(row)
