"""Admits queued runs and steps within their queues' limits. lanes.py says in which order.

A queue's counts change in the same commits that admit and end its runs, so a crash can't leave them wrong.
The same goes for a step's ticket, which goes with its attempt's outcome, or in the commit that takes its run
from the holder.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from forerun.checks import check_name
from forerun.storage.db.transaction import Transaction
from forerun.storage.log import lanes
from forerun.storage.model import run_states
from forerun.storage.model.events import Admitted, SlotsRevoked, StepAdmitted, StepQueued, pack
from forerun.storage.model.queue_limits import changed
from forerun.storage.model.queue_rows import TicketRow
from forerun.storage.model.requests import PauseQueue, QueueLimits
from forerun.storage.model.rows import QueueRow, RunRow

_ADMISSIONS_A_COMMIT = 2000
_TIMES_KEPT = 256


def preload(tx: Transaction, places: Sequence[tuple[str, str]], ticket_ids: Sequence[str] = ()) -> None:
    """Reads these tickets, and the rows for them and for these queue names and key hashes, in bulk."""
    if ticket_ids:
        (tickets := tx.table(TicketRow)).load(ticket_ids)
        places = [*places, *((row.queue, row.key_hash) for id in ticket_ids if (row := tickets.get(id)))]
    if places:
        tx.queues.load(name for name, _ in places)
        lanes.preload(tx, places)


# Runs.


def enqueue(tx: Transaction, run: RunRow) -> None:
    """Queues a new run. The limits that its start names become the queue's."""
    assert run.options.queue is not None
    set_limits(tx, run.options.queue)
    requeue(tx, run)


def requeue(tx: Transaction, run: RunRow) -> None:
    """Queues a retried or forked run, and leaves the queue's limits, which may be newer than the run's."""
    assert run.options.queue is not None
    queue = ensure(tx, run.options.queue)
    lanes.join(tx, queue, run)
    run_states.enqueue(run)
    _mark_changed(tx, queue)


def leave(tx: Transaction, run: RunRow) -> None:
    """Takes a run that is about to end, and its steps, out of their queues' counts."""
    if run.tickets:
        drop_tickets(tx, run)
    if run.queue and (run.status == "queued" or run.admitted):
        _leave(tx, run.queue, run.key_hash, is_step=False, was_waiting=run.status == "queued")


# Steps.


def enqueue_step(tx: Transaction, run: RunRow, event: StepQueued) -> None:
    """Gives the step's next attempt a ticket."""
    release_step(tx, run, event.position)
    queue = ensure(tx, event.queue)
    queue.limited_at = queue.limited_at or run.created_at
    if run.created_at >= queue.limited_at:
        _limit(queue, changed(queue.limits, event.queue), run.created_at)
    else:  # After a deployment, runs of the old code must not keep bringing the old limits back.
        _limit(queue, changed(changed(QueueLimits(queue.id), event.queue), queue.limits), queue.limited_at)
    id = TicketRow.key(run.id, event.position)
    lanes.join(tx, queue, ticket := TicketRow(id, run.id, queue.id, event.key_hash, run.priority))
    tx.table(TicketRow).put(ticket)
    run.tickets += 1
    _mark_changed(tx, queue)


def release_step(tx: Transaction, run: RunRow, position: str) -> None:
    """Frees the step's slot, or its place in the queue."""
    if ticket := tx.table(TicketRow).get(TicketRow.key(run.id, position)):
        _discard(tx, ticket)
        run.tickets -= 1


def revoke_tickets(tx: Transaction, run: RunRow) -> None:
    """For a run that has stalled or lost its holder. The log tells the next one to ask again."""
    if run.tickets:
        drop_tickets(tx, run)
        tx.append(run, pack([SlotsRevoked(tx.now)]))


def drop_tickets(tx: Transaction, run: RunRow) -> None:
    """Frees all that the steps of a run have in queues, when that run won't go on."""
    tickets = tx.table(TicketRow).where("run_id = ?", run.id)
    preload(tx, [(ticket.queue, ticket.key_hash) for ticket in tickets])
    for ticket in tickets:
        _discard(tx, ticket)
    run.tickets = 0


def _discard(tx: Transaction, ticket: TicketRow) -> None:
    _leave(tx, ticket.queue, ticket.key_hash, is_step=True, was_waiting=ticket.status == "queued")
    tx.table(TicketRow).delete(ticket.id)


# Queues.


def set_limits(tx: Transaction, asked: QueueLimits) -> None:
    """Creates the queue, or changes those of its limits that `asked` names."""
    queue = ensure(tx, asked)
    if queue.limits != asked:
        _limit(queue, changed(queue.limits, asked), tx.now)
    _mark_changed(tx, queue)


def set_paused(tx: Transaction, request: PauseQueue) -> None:
    """A paused queue admits nothing. One that doesn't exist yet can be paused too."""
    check_name(request.queue.name, "a queue's name")
    queue = ensure(tx, request.queue)
    queue.paused = request.paused
    _mark_changed(tx, queue)


def ensure(tx: Transaction, asked: QueueLimits) -> QueueRow:
    """The queue of that name. It gets these limits only if it is new."""
    if (queue := _find(tx, asked.name)) is None:
        tx.queues.put(queue := QueueRow(asked.name, changed(QueueLimits(asked.name), asked)))
    return queue


def is_unused(queue: QueueRow) -> bool:
    """Whether a new row would behave the same. Limits are kept, since the next start may omit them."""
    return not (queue.running or queue.waiting or queue.paused) and queue.limits == QueueLimits(queue.id)


def _find(tx: Transaction, name: str) -> QueueRow | None:
    if queue := tx.queues.get(name):
        lanes.adopt_old_runs(tx, queue)
    return queue


def _limit(queue: QueueRow, limits: QueueLimits, at: float) -> None:
    if limits != queue.limits:
        queue.reopening |= limits.per_key != queue.limits.per_key
        queue.limits, queue.limited_at = limits, at


def _leave(tx: Transaction, name: str, key_hash: str, *, is_step: bool, was_waiting: bool) -> None:
    if queue := _find(tx, name):
        lanes.leave(tx, queue, key_hash, is_step=is_step, was_waiting=was_waiting)
        _mark_changed(tx, queue)


def _mark_changed(tx: Transaction, queue: QueueRow) -> None:
    tx.queues.put(queue)
    tx.changed_queues[queue.id] = queue


# Admission.


def mark_due(tx: Transaction) -> None:
    """Has `admit` look at the queues whose rate limit now allows more."""
    for queue in tx.queues.where("due_at <= ?", tx.now):
        lanes.adopt_old_runs(tx, queue)
        _mark_changed(tx, queue)


def admit(tx: Transaction) -> float | None:
    """Fills every queue that this transaction has touched. Returns when one of them next needs a look."""
    _set_aside_damaged(tx)
    due = None
    while tx.changed_queues:
        _, queue = tx.changed_queues.popitem()
        if queue.reopening:
            queue.reopening = lanes.reopen(tx, queue, _ADMISSIONS_A_COMMIT)
        has_more = _fill(tx, queue) or queue.reopening
        queue.due_at = tx.now if has_more else _next_chance(queue, tx.now)
        if queue.due_at is not None and (due is None or queue.due_at < due):
            due = queue.due_at
        tx.queues.put(queue)
        _set_aside_damaged(tx)
    return due


def _fill(tx: Transaction, queue: QueueRow) -> bool:
    """Admits as far as the limits allow. Returns whether it has left some of that to the next commit."""
    budget = _ADMISSIONS_A_COMMIT
    while room := min(_room(queue, tx.now), budget):
        if (entrants := lanes.serve(tx, queue, room)) is None:
            return False
        tx.runs.load(each.run_id for each in entrants if isinstance(each, TicketRow))
        for entrant in entrants:
            _let_in(tx, entrant)
        if entrants and queue.limits.rate:
            _count(queue, len(entrants), tx.now, queue.limits.rate[1])
        budget -= len(entrants) or room
    return _room(queue, tx.now) > 0


def _let_in(tx: Transaction, entrant: lanes.Entrant) -> None:
    if isinstance(entrant, TicketRow):
        tx.table(TicketRow).put(replace(entrant, status="admitted"))
        tx.deliver(tx.run(entrant.run_id), StepAdmitted(tx.now, entrant.position, entrant.queue))
    else:
        run_states.admit(entrant)
        tx.deliver(entrant, Admitted(tx.now))


def _set_aside_damaged(tx: Transaction) -> None:
    """Takes damaged runs out of their queues, which they would block, and tells their waiters."""
    while tx.runs.damaged:
        run, stored = tx.runs.damaged.pop()
        tx.mark_due(run)
        drop_tickets(tx, run)
        if stored["queue"] and stored["ended_at"] is None:
            _leave(
                tx,
                stored["queue"],
                stored["key_hash"],
                is_step=False,
                was_waiting=stored["status"] == "queued",
            )


def _count(queue: QueueRow, admitted: int, now: float, per: float) -> None:
    """Records admissions. A long list merges close ones at the later time, which only lowers the rate."""
    times, grain = queue.admissions, per / _TIMES_KEPT
    if len(times) >= _TIMES_KEPT and times[-1][0] // grain == now // grain:
        admitted += times.pop()[1]
    times.append((now, admitted))


def _room(queue: QueueRow, now: float) -> int:
    room = _room_but_for_the_rate(queue)
    if queue.limits.rate:
        count, per = queue.limits.rate
        queue.admissions = [admission for admission in queue.admissions if admission[0] + per > now]
        room = min(room, count - sum(admitted for _, admitted in queue.admissions))
    return max(room, 0)


def _room_but_for_the_rate(queue: QueueRow) -> int:
    if queue.paused:
        return 0
    concurrency = queue.limits.concurrency
    return queue.waiting if concurrency is None else min(queue.waiting, concurrency - queue.running)


def _next_chance(queue: QueueRow, now: float) -> float | None:
    """When time alone will make room. A run or a step that ends makes room in its own commit."""
    if queue.limits.rate and _room_but_for_the_rate(queue) > 0 and not _room(queue, now):
        return queue.admissions[0][0] + queue.limits.rate[1]
    return None
