"""Admits queued runs within their queues' limits.

A queue's counts change in the same commits that admit and end its runs, so a crash can't leave them wrong.
"""

from forerun.storage.db.transaction import Transaction
from forerun.storage.model import run_states
from forerun.storage.model.events import Admitted
from forerun.storage.model.queue_limits import changed
from forerun.storage.model.requests import QueueLimits
from forerun.storage.model.rows import QueueRow, RunRow

_ADMISSIONS_A_COMMIT = 2000
_TIMES_KEPT = 256


def enqueue(tx: Transaction, run: RunRow) -> None:
    """Queues a new run. The limits that its start names become the queue's."""
    assert run.options.queue is not None
    set_limits(tx, run.options.queue)
    requeue(tx, run)


def requeue(tx: Transaction, run: RunRow) -> None:
    """Queues a retried or forked run, and leaves the queue's limits, which may be newer than the run's."""
    assert run.options.queue is not None
    queue = ensure(tx, run.options.queue)
    queue.waiting += 1
    run_states.enqueue(run)
    _mark_changed(tx, queue)


def set_limits(tx: Transaction, asked: QueueLimits) -> None:
    """Creates the queue, or changes those of its limits that `asked` names."""
    queue = ensure(tx, asked)
    if queue.limits != asked:
        queue.limits = changed(queue.limits, asked)
    _mark_changed(tx, queue)


def ensure(tx: Transaction, asked: QueueLimits) -> QueueRow:
    """The queue of that name. It gets these limits only if it is new."""
    if (queue := tx.queues.get(asked.name)) is None:
        tx.queues.put(queue := QueueRow(asked.name, changed(QueueLimits(asked.name), asked)))
    return queue


def leave(tx: Transaction, run: RunRow) -> None:
    """Takes a run that is about to end out of its queue's counts."""
    if run.queue is None or (queue := tx.queues.get(run.queue)) is None:
        return
    if run.status == "queued":
        queue.waiting -= 1
    elif run.admitted:
        queue.running -= 1
    _mark_changed(tx, queue)


def mark_due(tx: Transaction) -> None:
    """Has `admit` look at the queues whose rate limit now allows more runs."""
    for queue in tx.queues.where("due_at <= ?", tx.now):
        _mark_changed(tx, queue)


def _set_aside_damaged(tx: Transaction) -> None:
    """Takes damaged runs out of their queues, which they would block, and tells their waiters."""
    while tx.runs.damaged:
        run, stored = tx.runs.damaged.pop()
        tx.mark_due(run)
        if stored["queue"] and stored["ended_at"] is None and (queue := tx.queues.get(stored["queue"])):
            queue.waiting -= stored["status"] == "queued"
            queue.running -= stored["status"] != "queued"
            _mark_changed(tx, queue)


def admit(tx: Transaction) -> None:
    """Lets runs into every queue that this transaction has touched, as far as its limits allow."""
    _set_aside_damaged(tx)
    while tx.changed_queues:
        _, queue = tx.changed_queues.popitem()
        if room := _room(queue, tx.now):
            order = "queue = ? AND status = 'queued' ORDER BY priority DESC, number LIMIT ?"
            runs = [run for run in tx.runs.where(order, queue.id, room) if run.status == "queued"]
            for run in runs:
                run_states.admit(run)
                tx.deliver(run, Admitted(tx.now))
            queue.running += len(runs)
            queue.waiting -= len(runs)
            if queue.limits.rate:
                _count(queue, len(runs), tx.now, queue.limits.rate[1])
        queue.due_at = _next_chance(queue, tx.now)
        tx.queues.put(queue)
        _set_aside_damaged(tx)


def _count(queue: QueueRow, admitted: int, now: float, per: float) -> None:
    """Records admissions. A long list merges close ones at the later time, which only lowers the rate."""
    times, grain = queue.admissions, per / _TIMES_KEPT
    if len(times) >= _TIMES_KEPT and times[-1][0] // grain == now // grain:
        admitted += times.pop()[1]
    times.append((now, admitted))


def is_unused(queue: QueueRow) -> bool:
    """Whether a new row would behave the same. Limits are kept, since the next start may omit them."""
    return not queue.running and not queue.waiting and queue.limits == QueueLimits(queue.id)


def _mark_changed(tx: Transaction, queue: QueueRow) -> None:
    tx.queues.put(queue)
    tx.changed_queues[queue.id] = queue


def _room(queue: QueueRow, now: float) -> int:
    room = min(queue.waiting, _ADMISSIONS_A_COMMIT)
    if queue.limits.concurrency is not None:
        room = min(room, queue.limits.concurrency - queue.running)
    if queue.limits.rate:
        count, per = queue.limits.rate
        queue.admissions = [admission for admission in queue.admissions if admission[0] + per > now]
        room = min(room, count - sum(admitted for _, admitted in queue.admissions))
    return max(room, 0)


def _next_chance(queue: QueueRow, now: float) -> float | None:
    """When time alone will make room. A run that ends makes room in its own commit."""
    if _room(queue, now):
        return now
    concurrency, rate = queue.limits.concurrency, queue.limits.rate
    if queue.waiting and rate and (concurrency is None or queue.running < concurrency):
        return queue.admissions[0][0] + rate[1]
    return None
