"""Forks and upgrades. Each is one transaction, and any engine finds the run that it makes runnable."""

import hashlib
from collections.abc import Sequence

from forerun.storage import events as ev
from forerun.storage import lifecycle, queues
from forerun.storage.appends import open_hook
from forerun.storage.errors import RunConflict, RunEnded, RunStalled
from forerun.storage.rows import RunRow, SuspensionRow
from forerun.storage.salvage import StandIn
from forerun.storage.store import Store
from forerun.storage.transaction import Transaction

_EVENTS_AN_ENTRY = 128
Code = tuple[str, str]  # a workflow's reference and its version


def fork(store: Store, source_id: str, run_id: str, kept: Sequence[ev.AnyEvent], code: Code | None) -> None:
    entries = [ev.pack(kept[at : at + _EVENTS_AN_ENTRY]) for at in range(0, len(kept), _EVENTS_AN_ENTRY)]

    def work(tx: Transaction) -> None:
        source = tx.run(source_id)
        workflow, version = code or (source.workflow, source.version)
        digest = hashlib.blake2b(ev.pack((source_id, entries, workflow, version)), digest_size=16).digest()
        if existing := tx.runs.get(run_id):
            if existing.digest != digest:
                raise RunConflict(
                    f"the run {run_id!r} exists already, and is not this fork. Choose another id"
                )
            return
        run = lifecycle.new_run(tx, run_id, workflow, version, digest, source.options)
        for entry in entries:
            tx.append(run, entry)
        run.seen = run.length
        run.receipts = run.judged = source.receipts  # so that the copied log's mean nothing here
        run.cancelling = any(isinstance(event, ev.CancelDelivered) for event in kept)
        tx.deliver(run, ev.Forked(tx.now, run_id, tx.nonce(), source_id))
        _take_tokens(tx, run, kept)
        _reopen_suspensions(tx, run, kept)
        uses = tx.db.query("SELECT blob_id FROM blob_uses WHERE run_id = ?", (source_id,))
        tx.blob_uses += [(run_id, key) for (key,) in uses]
        attributes = tx.db.query("SELECT name, value FROM attributes WHERE run_id = ?", (source_id,))
        if attributes:
            tx.attributes[run_id] = dict(attributes)
        if run.queue:
            queues.requeue(tx, run)
        source.forked_to = run_id
        tx.runs.put(source)

    store.transact(work)


def _take_tokens(tx: Transaction, run: RunRow, kept: Sequence[ev.AnyEvent]) -> None:
    """A token that an unfinished run holds, such as the source, stays with that run."""
    hooks: dict[str, ev.HookOpened] = {}
    for event in kept:
        if isinstance(event, ev.HookOpened):
            hooks[event.position] = event
        elif isinstance(event, ev.HookClosed | ev.HookTaken) or (
            isinstance(event, ev.Replied) and event.outcome.failure
        ):
            hooks.pop(event.position, None)
    for hook in hooks.values():
        open_hook(tx, run, hook, force=False)


def _reopen_suspensions(tx: Transaction, run: RunRow, kept: Sequence[ev.AnyEvent]) -> None:
    rows: dict[str, SuspensionRow] = {}
    for event in kept:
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


def upgrade(store: Store, run_id: str, length: int, code: Code) -> bool:
    """False, with nothing changed, if the log is longer than the `length` that was checked."""

    def work(tx: Transaction) -> bool:
        run = tx.run(run_id)
        if run.outcome:
            raise RunEnded(f"the run {run_id!r} has ended: it is {run.status}. Fork it instead")
        if isinstance(run, StandIn):
            raise RunStalled(f"the run {run_id!r} can't be upgraded: {run.detail}")
        if run.length != length:
            return False
        run.workflow, run.version = code
        run.strikes = 0
        tx.deliver(run, ev.Upgraded(tx.now, *code))
        lifecycle.fence(tx, run)
        return True

    return store.transact(work)
