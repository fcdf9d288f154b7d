"""Stores and copies a run's revisions, which storage/codec/revisions.py describes."""

from collections.abc import Iterable

from forerun.storage.codec.blobs import revision_in
from forerun.storage.codec.revisions import Revision
from forerun.storage.db.transaction import Transaction
from forerun.storage.model.events import Event
from forerun.storage.model.messages import Revised
from forerun.storage.model.rows import RunRow

_COLUMNS = "run_id", "series", "number", "data"
_RETIRE = "UPDATE revisions SET retired_at = ? WHERE run_id = ? AND series = ? AND number = ?"


def field_of(event: Event) -> str:
    """The name of the field in which an event may refer to a revision, if it has that field."""
    return "args" if hasattr(event, "args") else "value"


def used_by(events: Iterable[Event]) -> list[Revision]:
    values = (getattr(event, field_of(event), b"") for event in events)
    return [revision for value in values if (revision := revision_in(value))]


def add(tx: Transaction, run: RunRow, revised: Revised) -> None:
    """Stores new revisions, and ends each series that has no source left.

    One that only held states is deleted. Any other gets the log's length, so that it is pruned with that log.
    """
    tx.db.insert("revisions", _COLUMNS, [(run.id, *row) for row in revised.rows])
    known = {each.revision.series for each in run.sources} | {series for series, _, _ in revised.rows}
    going_on, logged = (
        {each.revision.series for each in revised.sources},
        {*run.logged_series, *revised.logged},
    )
    for series in sorted(known - going_on):
        if series in logged:
            tx.db.execute(_RETIRE, (run.length, run.id, series, series))
        else:
            tx.db.delete("revisions", ("run_id", "series"), [(run.id, series)])
    run.logged_series = sorted(logged & going_on)
    run.sources, run.revisions = revised.sources, run.revisions + len(revised.rows)


def copy(tx: Transaction, source: RunRow, fork: RunRow, needed: Iterable[Revision]) -> None:
    """Gives a fork its own copy of these revisions, and none that came after them."""
    last = {each.series: each.number for each in sorted(needed, key=lambda each: each.number)}
    fork.revisions = max(last.values(), default=-1) + 1
    for series, number in last.items():
        tx.db.execute(
            f"INSERT INTO revisions ({','.join(_COLUMNS)}) SELECT ?, series, number, data FROM revisions"
            " WHERE run_id = ? AND series = ? AND number <= ?",
            (fork.id, source.id, series, number),
        )
        tx.db.execute(_RETIRE, (fork.length, fork.id, series, series))
