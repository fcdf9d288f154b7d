"""What takes the place of a row whose stored state is damaged.

Most rows only repeat what logs and other tables say, so they are rebuilt from those. A run or a schedule
can't be, and gets a `StandIn`. All of this is slow, and happens only once a checksum has failed.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import reduce
from typing import Any, TypeVar

from msgspec.structs import replace

from forerun.errors import StoreError
from forerun.storage.codec import blobs, revisions
from forerun.storage.db.checksums import read_sealed
from forerun.storage.db.database import Database
from forerun.storage.model import events as ev
from forerun.storage.model.queue_limits import changed
from forerun.storage.model.queue_rows import HIGHEST_PRIORITY, LaneRow, TicketRow
from forerun.storage.model.requests import AwaitResult, Options, Outcome, QueueLimits, Start, refusal
from forerun.storage.model.rows import (
    ExecutionRow,
    HookTypeRow,
    KeyRow,
    QueueRow,
    Row,
    RunRow,
    StreamRow,
    SuspensionRow,
    TokenRow,
    Watcher,
    WatcherRow,
)

E = TypeVar("E", bound=ev.Event)
DAMAGED_ROW = "its row in the store is damaged. Fork it to go on from its log, and kill it"


class StandIn:
    """Marks a row of which only the columns are ever saved, so that its damaged state stays as it is."""

    __slots__ = ()


class DamagedRun(RunRow, StandIn):
    """Stays stalled until it is killed. Its epoch is zero, which fences every holder."""


class DamagedWatcher(WatcherRow, StandIn):
    """Tells `watchers.py` to look for the run's watchers in their logs."""


def _run(db: Database, id: str) -> DamagedRun:
    sql = "SELECT name, version, status, due_at, ended_at, parent FROM runs WHERE id = ?"
    ((name, version, status, due_at, ended_at, parent),) = db.query(sql, (id,))
    state: dict[str, Any] = {"status": "stalled", "detail": DAMAGED_ROW}
    if ended_at is not None:
        state = {"status": status, "ended_at": ended_at, "outcome": _outcome(db, id, status)}
    run = DamagedRun(id, f":{name}", version, b"", Options(), 0.0, 0.0, due_at=due_at, parent=parent, **state)
    run.length = db.query("SELECT coalesce(max(seq) + 1, 0) FROM log WHERE run_id = ?", (id,))[0][0]
    run.streams = dict(
        db.query("SELECT stream, max(stop) FROM chunks WHERE run_id = ? GROUP BY stream", (id,))
    )
    for seq, started in _logged(db, id, ev.Started):
        run.base, run.workflow, run.options = seq, started.workflow, replace(started.options, queue=None)
        run.created_at, run.updated_at = run.created_at or started.at, started.at
    for _, forked in _logged(db, id, ev.Forked):
        run.created_at = forked.at
    for _, upgraded in _logged(db, id, ev.Upgraded):
        run.workflow = upgraded.workflow
    # A receipt keeps its row until it is accepted, and no number may be given out twice.
    keys = db.query("SELECT id FROM write_keys WHERE run_id = ? AND id LIKE '%/%'", (id,))
    run.judged = max((int(judged.position) for _, judged in _logged(db, id, ev.Judged)), default=0)
    run.receipts = max([run.judged, *(int(key.partition("/")[0]) for (key,) in keys)])
    if ended_at is None:
        # These make a kill look for children, tokens, calls and suspensions.
        run.has_children, run.hook_tokens, run.has_calls = True, 1, True
        sql = "SELECT count(*) FROM suspensions WHERE run_id = ? AND status = 'open'"
        run.open_suspensions = db.query(sql, (id,))[0][0]
    return run


def _outcome(db: Database, run_id: str, status: str) -> Outcome:
    if status == "cancelled":
        return Outcome("cancelled", reason="killed" if any(_logged(db, run_id, ev.Killed)) else "")
    for _, completed in _logged(db, run_id, ev.Completed):
        with suppress(StoreError):
            return Outcome("completed", _result(db, run_id, completed.value))
    for _, failed in _logged(db, run_id, ev.Failed):
        return Outcome("failed", failure=failed.failure)
    return Outcome("stalled", reason="its row in the store and the end of its log are damaged")


def _result(db: Database, run_id: str, data: bytes) -> bytes:
    """An outcome goes to other runs, so it can't refer to a revision as the log's copy may."""
    if (revision := blobs.revision_in(data)) is None:
        return data

    def fetch(key: str) -> bytes:
        sql = "SELECT data FROM blob_parts WHERE blob_id = ? ORDER BY part"
        return b"".join(part for (part,) in db.query(sql, (db.hide(key) if blobs.is_digest(key) else key,)))

    sql = "SELECT number, data FROM revisions WHERE run_id = ? AND series = ? ORDER BY number DESC"
    return revisions.rebuild(revision, iter(db.query(sql, (run_id, revision.series))), fetch)


def _queue(db: Database, id: str) -> QueueRow:
    """Its runs and steps give the limits. A pause, and the admissions in a rate's window, are forgotten."""
    sql = "SELECT id, status FROM runs WHERE ended_at IS NULL AND queue = ? ORDER BY number"
    runs = db.query(sql, (id,))
    steps = db.query("SELECT run_id, status FROM tickets WHERE queue = ? ORDER BY number", (id,))
    asked = [started.options.queue for run_id, _ in runs for _, started in _logged(db, run_id, ev.Started)]
    asked += [queued.queue for run_id in dict(steps) for _, queued in _logged(db, run_id, ev.StepQueued)]
    waiting = sum(status == "queued" for _, status in runs + steps)
    limits = reduce(changed, (each for each in asked if each and each.name == id), QueueLimits(id))
    ((turns,),) = db.query("SELECT max(coalesce(turn, 1)) FROM lanes WHERE queue = ?", (id,))
    running = len(runs) + len(steps) - waiting
    return QueueRow(id, limits, running, waiting, due_at=0.0, turns=turns or 0, reopening=True)


def _lane(db: Database, id: str) -> LaneRow:
    key_hash, _, queue = id.partition("/")
    sql = "SELECT status FROM {} queue = ? AND key_hash = ?"
    runs = db.query(sql.format("runs WHERE ended_at IS NULL AND"), (queue, key_hash))
    steps = db.query(sql.format("tickets WHERE"), (queue, key_hash))
    waiting_runs, waiting_steps = runs.count(("queued",)), steps.count(("queued",))
    running = len(runs) + len(steps) - waiting_runs - waiting_steps
    ((turn, full_at),) = db.query("SELECT turn, full_at FROM lanes WHERE id = ?", (id,))
    return LaneRow(id, queue, running, waiting_runs, waiting_steps, HIGHEST_PRIORITY, turn, full_at)


def _ticket(db: Database, id: str) -> TicketRow:
    return TicketRow(
        id, *db.query(f"SELECT {','.join(TicketRow.COLUMNS)} FROM tickets WHERE id = ?", (id,))[0]
    )


def _token(db: Database, id: str) -> TokenRow | None:
    run_id = _owner(db, TokenRow, id)
    opened = [(seq, hook) for seq, hook in _logged(db, run_id, ev.HookOpened) if hook.token == id]
    if not opened:
        return None
    opened_at, hook = opened[-1]
    base = max((seq for seq, _ in _logged(db, run_id, ev.Started) if seq <= opened_at), default=0)
    return TokenRow(id, run_id, base, hook)


def _suspension(db: Database, id: str) -> SuspensionRow | None:
    ((run_id, status),) = db.query("SELECT run_id, status FROM suspensions WHERE id = ?", (id,))
    for _, wait in _logged(db, run_id, ev.Suspended):
        if SuspensionRow.key(run_id, wait.suspension_id) == id:
            row = SuspensionRow(id, run_id, wait, status)
            for _, answered in _logged(db, run_id, ev.Answered) if status != "open" else ():
                if answered.suspension_id == wait.suspension_id and answered.receipt:
                    row.unjudged[answered.receipt] = answered.value
                elif answered.suspension_id == wait.suspension_id:
                    row.answer = answered.value
            for _, judged in _logged(db, run_id, ev.Judged):
                if int(judged.position) in row.unjudged:
                    row.judge(int(judged.position), accepted=not judged.refusal)
            return row
    return None


def _write_key(db: Database, id: str) -> KeyRow:
    """A receipt's row gets its refusal back, since its sender would otherwise hear that all is well."""
    row = KeyRow(id, _owner(db, KeyRow, id))
    for _, judged in _logged(db, row.run_id, ev.Judged):
        if judged.refusal and id == f"{judged.position}/{row.run_id}":
            row.refusal = refusal(judged.error())
    ((row.open_to,),) = db.query("SELECT open_to FROM write_keys WHERE id = ?", (id,))
    for _, answered in () if row.open_to else _logged(db, row.run_id, ev.CallAnswered):
        if answered.position == id:
            row.reply = row.reply or Outcome("completed", answered.value)
    return row


def _stream(db: Database, id: str) -> StreamRow:
    run_id = _owner(db, StreamRow, id)
    name = id.partition("/")[2].removesuffix(f"/{run_id}")
    sql = "SELECT coalesce(max(stop), 0) FROM chunks WHERE run_id = ? AND stream = ?"
    return StreamRow(id, run_id, name, db.query(sql, (run_id, name))[0][0])


# Each returns None if the log that it needs is damaged too. The row then counts as absent.
REPLACEMENTS: dict[type[Row], Callable[[Database, str], Any]] = {
    RunRow: _run,
    QueueRow: _queue,
    LaneRow: _lane,
    TicketRow: _ticket,
    TokenRow: _token,
    SuspensionRow: _suspension,
    StreamRow: _stream,
    ExecutionRow: lambda db, id: ExecutionRow.new(_owner(db, ExecutionRow, id), id.partition("/")[0]),
    KeyRow: _write_key,
    HookTypeRow: lambda db, id: None,  # Messages to that name are then checked only when they are read.
    WatcherRow: lambda db, id: DamagedWatcher(id, _owner(db, WatcherRow, id), Watcher("", 0.0, 0, "")),
}


def awaiting(db: Database, run_id: str) -> Iterator[tuple[str, int, str]]:
    """The run, entry and position of each request for this run's result that has had no reply yet."""
    names_it, params = _may_contain(db, run_id)
    sql = (
        "SELECT DISTINCT run_id FROM runs JOIN log ON run_id = runs.id"
        f" WHERE ended_at IS NULL AND {names_it} ORDER BY run_id"
    )
    for (id,) in db.query(sql, params):
        replied_at = {reply.position: seq for seq, reply in _logged(db, id, ev.Replied)}
        for seq, asked in _logged(db, id, ev.Requested):
            request = asked.request
            waits = isinstance(request, AwaitResult) or (isinstance(request, Start) and request.wait)
            if waits and request.run_id == run_id and replied_at.get(asked.position, -1) < seq:
                yield id, seq, asked.position


def _may_contain(db: Database, text: str) -> tuple[str, list[bytes]]:
    """A condition on a log entry, and its parameters. In an encrypted store, every entry has to be read."""
    return (f"{db.find_bytes}(data, ?) > 0", [ev.pack(text)]) if db.find_bytes else ("TRUE", [])


def _owner(db: Database, kind: type[Row], id: str) -> str:
    return str(db.query(f"SELECT run_id FROM {kind.TABLE} WHERE id = ?", (id,))[0][0])


def _logged(db: Database, run_id: str, kind: type[E]) -> Iterator[tuple[int, E]]:
    """A run's readable events of one kind. The database picks out the entries that have the kind's tag."""
    has_tag, params = _may_contain(db, kind.__name__)
    sql = f"SELECT seq, data FROM log WHERE run_id = ? AND {has_tag} ORDER BY seq"
    for seq, data in db.query(sql, (run_id, *params)):
        yield from (
            (seq, each) for each in read_sealed(ev.unpack_events, data) or () if isinstance(each, kind)
        )
