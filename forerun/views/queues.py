"""Reads queues into views, and says which ones a run waits for."""

from collections.abc import Iterator

from forerun.checks import check_name
from forerun.errors import NotFound
from forerun.storage.log.store import Store
from forerun.storage.model.rows import QueueRow, RunRow
from forerun.views import shapes


def listing(store: Store, limit: int, after: str | None = None) -> list[shapes.QueueState]:
    """By name. `after` is the previous page's last name."""
    after = check_name(after, "a queue's name") if after else ""
    return [_state(row) for row in store.rows(QueueRow, "id > ? ORDER BY id LIMIT ?", after, limit)]


def state(store: Store, name: str) -> shapes.QueueState:
    """Raises `NotFound` if there is no such queue."""
    for row in store.rows(QueueRow, "id = ?", check_name(name, "a queue's name")):
        return _state(row)
    raise NotFound(f"there is no queue {name!r}")


def limits_in_words(queue: shapes.QueueState) -> str:
    rules = [f"{queue['concurrency']} at a time"] if queue["concurrency"] else []
    rules += [f"{queue['per_key']} for each key"] if queue["per_key"] else []
    rules += [f"{queue['rate'][0]} in {queue['rate'][1]:g} s"] if queue["rate"] else []
    return ", ".join(rules) or "no limit"


def waits(store: Store, run: RunRow) -> Iterator[shapes.Wait]:
    """One for the run's own queue, or one for each queue in which its steps wait."""
    waiting = [(run.queue, 0)] if run.status == "queued" else []
    if run.tickets:
        # As it is written, the status can't lead the database to the index of all waiting steps.
        sql = "SELECT queue, count(*) FROM tickets WHERE run_id = ? AND status <> 'admitted' GROUP BY queue"
        waiting += sorted(store.query(sql, (run.id,)))
    for name, steps in waiting:
        for queue in map(_state, store.rows(QueueRow, "id = ?", name)):
            whose = "" if not steps else " for a step" if steps == 1 else f" for {steps:,} steps"
            why = "paused" if queue["paused"] else limits_in_words(queue)
            yield {
                "kind": "queue",
                "text": f"room in the queue {name!r} ({why}){whose}",
                "name": queue["name"],
            }


def _state(row: QueueRow) -> shapes.QueueState:
    return {
        "name": row.id,
        "paused": row.paused,
        "running": row.running,
        "waiting": row.waiting,
        "concurrency": row.limits.concurrency,
        "per_key": row.limits.per_key,
        "rate": row.limits.rate,
    }
