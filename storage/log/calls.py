"""Keeps track of calls, which are messages whose senders wait for a reply.

A call is the `KeyRow` of its idempotency key, so a repeated key finds the reply. A program waits in its log's
memory, and a workflow as one of the row's watchers.
"""

from collections.abc import Sequence

from forerun.errors import NotFound, RunEnded
from forerun.storage.db.transaction import Transaction
from forerun.storage.log.verdicts import News, take_watchers
from forerun.storage.model.requests import Outcome, refusal
from forerun.storage.model.rows import KeyRow, RunRow, Watcher


def begin(tx: Transaction, run: RunRow, id: str, starts: bool) -> None:
    """Records a new call. One that `starts` may be answered by a later run of the same id."""
    tx.keys.put(KeyRow(id, run.id, open_to="id" if starts else "run"))
    run.has_calls = True


def answer(tx: Transaction, run: RunRow, id: str, outcome: Outcome) -> News:
    """Records a reply or a refusal. The first reply stands, also if a retried run gives another."""
    row = tx.keys.get(id)
    # A fork's code replies to what was sent to its source.
    if row is None or row.run_id != run.id or (row.reply and not row.reply.failure):
        return []
    row.reply, row.open_to = outcome, None
    tx.keys.put(row)
    return take_watchers(row, outcome)


def reject(tx: Transaction, run: RunRow, id: str, error: Exception) -> News:
    """Refuses a call whose value the run's code has not taken, which leaves its key free."""
    if (row := tx.keys.get(id)) and row.open_to and row.run_id == run.id:
        row.is_spent = False
        return answer(tx, run, id, refusal(error))
    return []


def abandon(tx: Transaction, run: RunRow, ids: Sequence[str], why: Outcome) -> News:
    """Refuses calls for good, because the code that could have replied is gone."""
    tx.keys.load(ids)
    return [each for id in ids for each in answer(tx, run, id, why)]


def erase_replies(tx: Transaction, run_id: str, ids: Sequence[str]) -> None:
    """Drops the replies of a log that is being deleted. Their keys stay used, so nothing is read twice."""
    gone = refusal(NotFound(f"the reply to that key was deleted with an earlier log of {run_id!r}"))
    tx.keys.load(ids)
    for id in ids:
        if (row := tx.keys.get(id)) and row.run_id == run_id and row.reply:
            row.reply = gone
            tx.keys.put(row)


def open_to(tx: Transaction, run: RunRow, *whom: str) -> list[KeyRow]:
    """The calls that wait for the "run", or for any run of its "id"."""
    condition = "run_id = ? AND open_to = ?"
    return [row for each in whom for row in tx.keys.where(condition, run.id, each)] if run.has_calls else []


def release_callers(tx: Transaction, run: RunRow) -> News:
    """Tells the workflows that wait that the run has ended. The calls stay open, in case it is retried."""
    news = []
    for row in open_to(tx, run, "run", "id"):
        if row.watchers:
            news += take_watchers(row, no_reply(run))
            tx.keys.put(row)
    return news


def watch(tx: Transaction, id: str, watcher: Watcher) -> News:
    """Has the watcher told of the reply, which may be known already."""
    row = tx.keys.get(id)
    assert row is not None
    if (run := tx.run(row.run_id)).outcome or row.reply:
        return [(watcher, row.reply or no_reply(run))]
    row.watchers.append(watcher)
    tx.keys.put(row)
    return []


def no_reply(run: RunRow) -> Outcome:
    """What its callers are told when a run has ended, or has continued as new."""
    how = f"has ended: it is {run.status}" if run.outcome else "has continued as new"
    if run.outcome and (failure := run.outcome.failure):
        how += f", with {failure.kind}: {failure.message}"
    return refusal(RunEnded(f"no reply will come, as the run {run.id!r} {how}"))
