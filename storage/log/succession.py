"""Passes an id from a run that has ended to the next, together with the messages that may start one.

The id keeps its row and goes on with a new log, as after `continue_as_new`. The ended run gets a row of its
own under another id, and takes its log along. lifecycle.py decides when that happens.
"""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from forerun.checks import NAME_BYTES
from forerun.errors import NotFound, RunConflict, StoreError
from forerun.storage.codec.blobs import INLINE_BYTES, blob_key
from forerun.storage.db.salvage import StandIn
from forerun.storage.db.transaction import OUTSIDE, Transaction, blob_name
from forerun.storage.log import latest
from forerun.storage.model import events as ev
from forerun.storage.model import run_states
from forerun.storage.model.messages import Append
from forerun.storage.model.rows import BEING_DELETED, RunRow, full_name
from forerun.storage.model.unread import Unread, with_backlogs_read

Inheritance = Sequence[ev.Message | ev.Backlog]
_SUFFIX_BYTES = 20
_MOVE_SMALL_BLOB = (
    "UPDATE blob_uses SET run_id = ? WHERE run_id = ? AND blob_id = ?"
    f" AND (SELECT length(data) FROM blob_parts WHERE blob_id = ? AND part = 0) <= {INLINE_BYTES}"
)


def check(run: RunRow, workflows: Sequence[str]) -> None:
    """Raises unless a start-or-send for a workflow with these references may use the run's id."""
    if run.ended_at == BEING_DELETED:
        raise RunConflict(f"the run {run.id!r} is being deleted. Send again once that is done")
    if run.workflow not in workflows:
        raise RunConflict(
            f"the run {run.id!r} is of the workflow {full_name(run.workflow)}. Choose another id"
        )
    if run.is_superseded:
        raise RunConflict(f"the run {run.id!r} is an earlier run of {run.parent!r}. Send to that id")
    if run.outcome and isinstance(run, StandIn):
        raise RunConflict(f"the row of the run {run.id!r} is damaged. Delete the run, or choose another id")


def count(inheritance: Inheritance) -> int:
    """How many of these messages a run must read to have read all that may start one."""
    return sum(each.starting if isinstance(each, ev.Backlog) else each.starts for each in inheritance)


def left_by_holder(tx: Transaction, run: RunRow, last: Append) -> Inheritance | None:
    """What the run's code has not read, and what came too late for it to see. None if that is unknown."""
    left = list(last.left.unread) if last.left else []
    if any(isinstance(each, ev.Backlog) and each.is_mixed for each in left):
        # The others were for this run alone. From the next run on, its pages have none of them.
        left = [
            each
            for each in with_backlogs_read(left, tx.fetch)
            if isinstance(each, ev.Message) and each.starts
        ]
    (entries,) = tx.read_logs([(run.id, last.known, run.length)])
    if not all(data for _, data in entries):
        return None
    for event in (each for epoch, data in entries if epoch == OUTSIDE for each in ev.unpack_events(data)):
        if isinstance(event, ev.Message) and event.starts:
            left.append(event.carried())
    return left


def left_in_log(tx: Transaction, run: RunRow) -> Inheritance:
    """The same for a run that ended some time ago, but for its calls, whose callers were told so."""
    (entries,) = tx.read_logs([(run.id, run.base, run.length)])
    if not all(data for _, data in entries):
        raise StoreError(f"the store is corrupt: the log of {run.id!r} is damaged, and has unread messages")
    unread = Unread([each for _, data in entries for each in ev.unpack_events(data)])
    return [each.carried() for each in unread.messages(tx.fetch) if each.starts and not each.call]


def earlier_id(run_id: str, generation: int) -> str:
    """The id under which a run is kept once `run_id` has gone on to that generation."""
    return f"{run_id.encode()[: NAME_BYTES - _SUFFIX_BYTES].decode(errors='ignore')}~{generation}"


def run_of(run: RunRow, generation: int, find: Callable[[str], RunRow | None]) -> RunRow:
    """The run that had this one's id at that generation. Raises `NotFound` if it has been deleted."""
    if generation >= run.generation:
        return run
    while ended := find(earlier_id(run.id, generation := generation + 1)):
        if ended.is_superseded and ended.parent == run.id:  # Otherwise `supersede` found that id taken.
            return ended
    raise NotFound(f"the run that had the id {run.id!r} has ended, and has been deleted")


def supersede(tx: Transaction, run: RunRow) -> RunRow:
    """Moves an ended run to a new row, and returns that. The old one is left runnable, with an empty log."""
    run.generation += 1
    while tx.runs.get(id := earlier_id(run.id, run.generation)):
        run.generation += 1
    # Streams, keys, replies, large values and children stay with the id. As its child, the ended run is
    # deleted with it, and so never outlasts what its log refers to.
    ended = replace(run, id=id, parent=run.id, is_superseded=True, generation=0, due_at=None, streams={})
    ended.has_children = False
    tx.runs.put(ended)
    tx.flush_additions()
    tx.db.execute("UPDATE log SET run_id = ? WHERE run_id = ? AND seq >= ?", (id, run.id, run.base))
    if run.revisions:
        tx.db.execute("UPDATE revisions SET run_id = ? WHERE run_id = ?", (id, run.id))
    if run.outcome and (key := blob_key(run.outcome.value)):
        # A result that is a blob only to keep it out of the row must still be erased with its run.
        tx.db.execute(_MOVE_SMALL_BLOB, (id, run.id, name := blob_name(tx.db, key), name))
    latest.move(tx, run, ended)
    if attributes := tx.db.query("SELECT name, value FROM attributes WHERE run_id = ?", (run.id,)):
        tx.attributes[id] = dict(attributes)
    run_states.begin_anew(run)
    run.created_at, run.has_children, run.hook_tokens = tx.now, True, 0
    run.leeway, run.retries, run.sources, run.handled, run.news = None, 0, [], "", ""
    run.forked_to, run.earlier_forks, run.forked_from = None, [], None
    return ended
