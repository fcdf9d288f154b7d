"""Keeps track of the messages and answers that a run's code has yet to judge.

The store never looks inside a value. Either its sender has checked it against the wait's `Screen`, or it is
logged with a receipt, and the run's code logs a `Judged` for that receipt as soon as it meets it. Receipts
count from 1 in each run, and are judged in that order.
"""

from collections.abc import Callable, Iterable

from msgspec.msgpack import decode

from forerun.errors import AnswerRefused, RunEnded
from forerun.storage.db.transaction import Transaction
from forerun.storage.model.events import Screen, pack
from forerun.storage.model.requests import OK, PENDING, AwaitVerdict, Outcome, refusal
from forerun.storage.model.rows import KeyRow, RunRow, Watcher

# Workflows to tell, each with what to tell it.
News = list[tuple[Watcher, Outcome]]


def ask_to_screen(hook: str, schema: bytes, screen: Screen) -> Outcome:
    """Nothing is stored. The sender is to check its value against this, and then send it again.

    The outcome's `reason` is the hook's name, which the sender to a token doesn't know.
    """
    return Outcome("screen", pack((schema, screen)), reason=hook)


def screen_in(outcome: Outcome) -> tuple[bytes, Screen]:
    """The schema and the screen that `ask_to_screen` put in an outcome."""
    return decode(outcome.value, type=tuple[bytes, Screen])


def issue(tx: Transaction, run: RunRow, key: str = "", starts: bool = False) -> int:
    """Gives out the next receipt. `key` is the id of the write's own `KeyRow`, which a refusal frees."""
    run.receipts += 1
    tx.keys.put(KeyRow(row_id(run.id, run.receipts), run.id, key=key, starts=starts))
    return run.receipts


def standing(run: RunRow, receipt: int) -> Outcome:
    """What the sender of a write that is stored, and has not been refused, is told at once."""
    return Outcome("pending", pack(AwaitVerdict(run.id, receipt))) if receipt > run.judged else OK


def wait_in(outcome: Outcome) -> AwaitVerdict | None:
    """How to wait on after a pending outcome, if its verdict will come soon."""
    if outcome.status != "pending" or not outcome.value:
        return None
    return decode(outcome.value, type=AwaitVerdict)


def awaited(run: RunRow, receipt: int, find: Callable[[str], KeyRow | None]) -> Outcome | None:
    """The verdict for a sender that waits for one, or None if it has to wait on."""
    if receipt > run.judged:
        return PENDING if run.status in ("stalled", "queued") else None
    row = find(row_id(run.id, receipt))
    return (row and row.refusal) or OK


def watch(tx: Transaction, wait: AwaitVerdict, watcher: Watcher) -> bool:
    """Has the watcher told of the verdict. Returns False if there will be none to wait for."""
    if tx.run(wait.run_id).status == "queued" or not (row := tx.keys.get(row_id(wait.run_id, wait.receipt))):
        return False
    row.watchers.append(watcher)
    tx.keys.put(row)
    return True


def give(tx: Transaction, run: RunRow, receipt: int, verdict: Outcome) -> News:
    """Records the verdict on a receipt, and returns the workflows that were waiting for it."""
    if receipt <= run.judged:  # a fork has judged what was sent to its source
        return []
    run.judged = receipt
    if (row := tx.keys.get(row_id(run.id, receipt))) is None:
        return []
    if verdict is OK:
        tx.keys.delete(row.id)
    else:
        row.refusal = verdict
        tx.keys.put(row)
        if row.key:
            tx.keys.delete(row.key)
    return take_watchers(row, verdict)


def refuse_the_rest(tx: Transaction, run: RunRow, error: str) -> News:
    """Refuses every message and answer that a run has left unjudged at its end.

    A message that may start the next run is accepted, as one is that comes before its hook.
    """
    answers = {receipt for row in tx.suspensions.where("run_id = ?", run.id) for receipt in row.unjudged}
    news = []
    for receipt, row in _unjudged(tx, run):
        kind = AnswerRefused if receipt in answers else RunEnded
        news += give(tx, run, receipt, OK if row.starts else refusal(kind(error)))
    return news


def stop_waiting(tx: Transaction, run: RunRow) -> News:
    """Tells the senders to a stalled run that their verdicts are pending, so that they don't wait on."""
    watched = [row for _, row in _unjudged(tx, run) if row.watchers]
    for row in watched:
        tx.keys.put(row)
    return [each for row in watched for each in take_watchers(row, PENDING)]


def row_id(run_id: str, receipt: int | str) -> str:
    """The id of a receipt's `KeyRow`."""
    return f"{receipt}/{run_id}"


def _unjudged(tx: Transaction, run: RunRow) -> Iterable[tuple[int, KeyRow]]:
    ids = {receipt: row_id(run.id, receipt) for receipt in range(run.judged + 1, run.receipts + 1)}
    tx.keys.load(ids.values())
    return [(receipt, tx.keys.get(id) or KeyRow(id, run.id)) for receipt, id in ids.items()]


def take_watchers(row: KeyRow, outcome: Outcome) -> News:
    """Removes the row's watchers, and returns them with what they are to be told."""
    watchers, row.watchers = row.watchers, []
    return [(watcher, outcome) for watcher in watchers]
