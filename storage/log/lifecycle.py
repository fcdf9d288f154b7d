"""Starts, evicts, cancels, continues and ends runs.

run_states.py changes the run's own row. This module adds what follows for its log, its queue and others.
"""

import hashlib
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from forerun.checks import check_attributes, check_name
from forerun.errors import InvalidInput
from forerun.storage.codec.blobs import blob_keys, is_reference
from forerun.storage.codec.values import encode
from forerun.storage.db.migrations import FORMAT
from forerun.storage.db.salvage import StandIn
from forerun.storage.db.transaction import Transaction
from forerun.storage.log import calls, hook_types, latest, queues, same_start, succession, verdicts, watchers
from forerun.storage.model import run_states
from forerun.storage.model.events import (
    Cancelled,
    CancelRequested,
    Continued,
    Event,
    Killed,
    Replied,
    Started,
    pack,
)
from forerun.storage.model.messages import Append, Evict
from forerun.storage.model.notices import Notice
from forerun.storage.model.requests import OK, Options, Outcome, Start
from forerun.storage.model.rows import RunRow, Watcher


def start(tx: Transaction, request: Start, parent: RunRow | None = None) -> Outcome:
    """Creates the run. If its id is taken, the outcome says whether this start repeats the earlier one."""
    if run := tx.runs.get(request.run_id):
        # A program may be sending the start again, after the id has gone on. A workflow never does.
        if run.generation and not parent and same_start.made_first_run(tx, run, request):
            return OK
        return same_start.check(tx, run, request)
    run = _requested_run(tx, request, parent)
    if parent:
        run.parent, parent.has_children = parent.id, True
    _begin(tx, run, request)
    return OK


def open_run(tx: Transaction, request: Start, workflows: Sequence[str], sender: RunRow | None) -> RunRow:
    """For a start-or-send whose message comes next: the open run of that id, which may have to be started."""
    if run := tx.runs.get(request.run_id):
        succession.check(run, workflows)
        if not run.outcome:
            run.is_conversation, run.inherited = True, None
            return run
    new = _requested_run(tx, request, sender)
    unread: succession.Inheritance = ()
    if run:
        unread = succession.left_in_log(tx, run) if run.is_conversation and run.inherited != 0 else ()
        _abandon(tx, run, [row.id for row in calls.open_to(tx, run, "run", "id")])
        succession.supersede(tx, run)
        run.workflow, run.version, run.digest, run.options = (
            new.workflow,
            new.version,
            new.digest,
            new.options,
        )
    run = run or new
    run.is_conversation, run.inherited = True, len(unread) + 1
    _begin(tx, run, request, unread)
    return run


def _requested_run(tx: Transaction, request: Start, parent: RunRow | None) -> RunRow:
    """The row for a start. What a workflow's start leaves open comes from that workflow's run."""
    _check(request)
    version, options = request.version, request.options
    if parent:
        version, options = parent.version, replace(options, environment=parent.options.environment)
        if options.run_ahead is None:
            above = parent.options
            options = replace(options, run_ahead=above.run_ahead, all_speculative=above.all_speculative)
        # A run that is unfinished although its failure was handled has been repaired by its handler.
        if parent.options.in_handler or parent.handled == "failed":
            options = replace(options, in_handler=True)
        if options.all_dedicated is None and parent.options.all_dedicated:
            options = replace(options, all_dedicated=True)
    return new_run(tx, request.run_id, request.workflow, version, same_start.digest(request), options)


def _begin(tx: Transaction, run: RunRow, request: Start, unread: succession.Inheritance = ()) -> None:
    queued = run.options.queue is not None
    started = Started(
        tx.now, run.id, run.workflow, request.args, tx.nonce(), run.options, queued, request.trace, FORMAT
    )
    tx.deliver(run, started, *unread)
    use_value(tx, run, request.args)
    if request.attributes:
        set_attributes(tx, run, request.attributes)
    if request.options.queue:
        queues.enqueue(tx, run)
    elif queued:  # No sender has asked for this run, so it must not bring older limits back.
        queues.requeue(tx, run)


def new_run(tx: Transaction, id: str, workflow: str, version: str, digest: bytes, options: Options) -> RunRow:
    """The row of a run that has no log yet."""
    # Epochs begin at the time, so that a stale holder of a pruned run can't write to a new one with its id.
    return RunRow(id, workflow, version, digest, options, tx.now, tx.now, epoch=int(tx.now * 1e6))


def _check(request: Start) -> None:
    """What a database would refuse only at the commit, where it would fail the whole batch."""
    check_name(request.run_id, "a run's id")
    if request.attributes:
        check_attributes(request.attributes)
    if request.options.queue:
        check_name(request.options.queue.name, "a queue's name")
    if not -(2**31) <= request.options.priority < 2**31:
        raise InvalidInput("a priority must fit in 32 bits")


def use_value(tx: Transaction, run: RunRow, data: bytes) -> None:
    """If the data refers to a large value, records that the run needs it, so that pruning keeps it."""
    if is_reference(data):
        tx.blob_uses += [(run.id, key) for key in blob_keys(data)]


def set_attributes(tx: Transaction, run: RunRow, values: Mapping[str, str | None]) -> None:
    """Checks a change to the run's attributes, and adds it to the transaction."""
    check_attributes(values)
    if values:
        tx.attributes.setdefault(run.id, {}).update(values)


def fence(tx: Transaction, run: RunRow) -> None:
    """Takes the run from whoever holds it."""
    run_states.fence(run)
    queues.revoke_tickets(tx, run)
    tx.mark_due(run)


def stall(tx: Transaction, run: RunRow, reason: str) -> None:
    """Takes the run from whoever holds it, and leaves it until it is repaired or woken."""
    tx.mark_due(run)
    run_states.stall(run, reason)
    queues.revoke_tickets(tx, run)
    follow_stall(tx, run)


def follow_stall(tx: Transaction, run: RunRow) -> None:
    """Tells whoever should know that the run has just stalled."""
    release_senders(tx, run)
    tx.notices.append(Notice.of_stall(run.id, run.name, run.detail))
    start_handler(tx, run)


def start_handler(tx: Transaction, run: RunRow) -> None:
    """Starts the `on_failure` of a run that has failed or stalled, as its child.

    It is started once for a failure, and again only after a retry that no handler made. It is started once
    for a stall, and again only after a step has ended, since any message makes a stalled run stall again.
    """
    handler, status = run.options.on_failure, run.status
    if not handler or run.options.in_handler or run.handled in ("failed", status):
        return
    assert status == "failed" or status == "stalled"
    run.handled = status
    # A damaged row can't remember that it is handled, so its handler's id has to stay the same.
    occasion = pack((run.id, run.created_at, 0 if isinstance(run, StandIn) else run.length))
    id = f"on_failure-{hashlib.blake2b(occasion, digest_size=12).hexdigest()}"
    inherited = {"environment": run.options.environment, "all_dedicated": run.options.all_dedicated}
    options = replace(handler.options, in_handler=True, **inherited)
    if not tx.runs.get(id):
        start(
            tx, Start(id, handler.workflow, run.version, encode([[run.id], {}]), options, handler.attributes)
        )
        tx.run(id).parent, run.has_children = run.id, True


def take_away(tx: Transaction, run: RunRow, why: str) -> None:
    """As `fence`, for a holder that can't go on. The run's next claim reports the takeover."""
    if run.held:
        run.news = f"is taken over from {run.holder}, {why}"
    fence(tx, run)


def evict(tx: Transaction, run: RunRow, order: Evict) -> None:
    """Applies the order to one of the runs that its holder has."""
    if run.id in order.spared:
        return
    is_blamed = run.id == order.culprit or (not order.culprit and order.remedy == "stall")
    if run.outdated_hold == run.epoch and order.remedy != "explain":
        fence(tx, run)  # The fault is in code that the run has since been upgraded from.
    elif not is_blamed:
        run_states.suspect(run, order.strikes)
        if order.strikes and not order.culprit:
            run_states.note_loss(run, order.reason)
        take_away(tx, run, "which another run blocked" if order.culprit else "which was lost")
    elif order.remedy == "explain":
        run_states.explain(run, order.reason)
        tx.runs.put(run)
    elif order.remedy == "isolate":
        run_states.explain(run, order.reason)
        run_states.isolate(run, crashed=run.alone)
        take_away(tx, run, "which it blocked")
    else:
        if order.culprit:
            run_states.isolate(run)
        stall(tx, run, order.reason)


def release_senders(tx: Transaction, run: RunRow) -> None:
    """Tells the workflows that wait for a verdict of this run, which has stalled, that it is pending."""
    tell_all(tx, verdicts.stop_waiting(tx, run))


def cancel(tx: Transaction, run: RunRow) -> None:
    """Asks the run's code to cancel. A queued run has run no code, so it just ends."""
    # A second request would interrupt the compensation that the first one began.
    if run.outcome or run.cancelling:
        return
    run_states.request_cancel(run)
    if run.status == "queued":
        tx.append(run, pack([Cancelled(tx.now)]))
        end(tx, run, Outcome("cancelled"))
    else:
        tx.deliver(run, CancelRequested(tx.now))


def kill(tx: Transaction, run: RunRow) -> None:
    """Ends the run without running its code, and cancels the children that it was waiting for."""
    if run.outcome:
        return
    queues.revoke_tickets(tx, run)
    tx.append(run, pack([Killed(tx.now)]))
    fence(tx, run)
    end(tx, run, Outcome("cancelled", reason="killed"))
    if run.has_children:
        # With IS NULL, PostgreSQL might walk the index of all open runs.
        for child in tx.runs.where("parent = ? AND coalesce(ended_at, -1) < 0", run.id):
            if any(watcher.is_in(run) for watcher in watchers.of(tx, child)):
                cancel(tx, child)


def end(tx: Transaction, run: RunRow, outcome: Outcome, last: Append | None = None) -> None:
    """Ends the run, frees what it held, and tells the workflows that wait for it.

    `last` has the ending, if the run's own code has made it. The id may then go on to a new run at once.
    """
    queues.leave(tx, run)
    run_states.end(run, outcome, tx.now)
    if outcome.status == "completed":
        latest.forget_checkpoints(tx, run)
    hook_types.forget_all(tx, run)
    if run.hook_tokens:
        tx.freed_tokens.append((run.id,))
    _close_suspensions(tx, run)
    for watcher in watchers.take(tx, run):
        tell(tx, watcher, outcome)
    if run.judged < run.receipts:
        tell_all(tx, verdicts.refuse_the_rest(tx, run, f"the run {run.id!r} has ended: it is {run.status}"))
    tx.mark_due(run)
    ended = _pass_on(tx, run, last) if run.is_conversation else run
    if ended is run and run.has_calls:
        tell_all(tx, calls.release_callers(tx, run))
    if outcome.failure:
        tx.notices.append(Notice.of_failure(ended.id, ended.name, outcome.failure))
        start_handler(tx, ended)


def _pass_on(tx: Transaction, run: RunRow, last: Append | None) -> RunRow:
    """Starts the next run of the id if this one has left it messages, and returns the ended run's row.

    If it starts none, the next sender does.
    """
    unread = succession.left_by_holder(tx, run, last) if last else None
    began_with, run.inherited = run.inherited, None if unread is None else succession.count(unread)
    # After a run that has read none of what it began with, the same would happen again and again.
    if last is None or not unread or run.inherited == began_with:
        return run
    unanswered = last.left.unanswered if last.left else []
    _abandon(tx, run, [*unanswered, *(row.id for row in calls.open_to(tx, run, "run"))])
    ended = succession.supersede(tx, run)
    request = Start(run.id, run.workflow, run.version, encode([[], {}]), Options())
    run.digest = same_start.digest(request)
    _begin(tx, run, request, unread)
    return ended


def _abandon(tx: Transaction, run: RunRow, ids: Sequence[str]) -> None:
    if ids:
        tell_all(tx, calls.abandon(tx, run, ids, calls.no_reply(run)))


def watch(tx: Transaction, run: RunRow, watcher: Watcher) -> None:
    """Has the watcher told of the run's outcome, at once if the run has ended."""
    if run.outcome:
        tell(tx, watcher, run.outcome)
    else:
        watchers.add(tx, run, watcher)


def tell(tx: Transaction, watcher: Watcher, outcome: Outcome) -> None:
    """Delivers an outcome to a waiting workflow, unless that has since ended or begun a new log."""
    run = tx.runs.get(watcher.run_id)
    if run and not run.outcome and watcher.is_in(run) and run.base == watcher.base:
        use_value(tx, run, outcome.value)
        tx.deliver(run, Replied(tx.now, watcher.position, outcome))


def tell_all(tx: Transaction, news: verdicts.News) -> None:
    for watcher, outcome in news:
        tell(tx, watcher, outcome)


def continue_as_new(tx: Transaction, run: RunRow, event: Continued, unanswered: Sequence[str]) -> None:
    """Ends the run's current log and begins the next, which starts with the unread messages."""
    tx.append_last(run, event)
    _abandon(tx, run, unanswered)
    _close_suspensions(tx, run)
    # A chosen token stays with the run, so that senders meet no gap before the new log claims it again.
    for token in tx.tokens.where("run_id = ?", run.id) if run.hook_tokens else ():
        if token.run_id == run.id and (token.hook.claim == "generated" or token.base != run.base):
            tx.tokens.delete(token.id)
            run.hook_tokens -= 1
    run_states.continue_as_new(run)
    latest.forget_checkpoints(tx, run)
    hook_types.forget_all(tx, run)
    run.leeway, run.retries = None, 0
    options = replace(run.options, timeout=event.timeout)
    first: list[Event] = [
        Started(
            tx.now, run.id, run.workflow, event.args, tx.nonce(), options, trace=event.trace, format=FORMAT
        ),
        *event.unread,
    ]
    if run.cancelling:
        first.append(CancelRequested(tx.now))
    tx.deliver(run, *first)


def _close_suspensions(tx: Transaction, run: RunRow) -> None:
    if run.open_suspensions:
        run.open_suspensions = 0
        for suspension in tx.suspensions.where("run_id = ? AND status = ?", run.id, "open"):
            suspension.status = "left"
            tx.suspensions.put(suspension)
