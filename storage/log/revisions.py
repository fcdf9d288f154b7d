"""Stores and copies a run's revisions, which storage/codec/revisions.py describes."""

from collections.abc import Iterable

from forerun.errors import RepairRefused
from forerun.storage.codec.blobs import revision_in
from forerun.storage.codec.revisions import Revision, own_blob
from forerun.storage.db.transaction import Transaction
from forerun.storage.model.events import Event
from forerun.storage.model.messages import Revised
from forerun.storage.model.rows import RunRow

_COLUMNS = "run_id", "series", "number", "data"
_ONE_ROW = "run_id = ? AND series = ? AND number = ?"
_RETIRE = f"UPDATE revisions SET retired_at = ? WHERE {_ONE_ROW}"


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
            delete_own_blob(tx, run.id, series)
            tx.db.delete("revisions", ("run_id", "series"), [(run.id, series)])
    run.logged_series = sorted(logged & going_on)
    run.sources, run.revisions = revised.sources, run.revisions + len(revised.rows)


def delete_own_blob(tx: Transaction, run_id: str, series: int) -> None:
    """Deletes the blob that was stored for a series, unless a fork or its source has it too.

    Only a fork can come to use it, and the caller's lock on the run's row keeps that out.
    """
    for (row,) in tx.db.query(f"SELECT data FROM revisions WHERE {_ONE_ROW}", (run_id, series, series)):
        if key := own_blob(row):
            tx.db.delete("blob_uses", ("run_id", "blob_id"), [(run_id, key)])
            if not tx.db.query("SELECT 1 FROM blob_uses WHERE blob_id = ? LIMIT 1", (key,)):
                tx.db.delete("blob_parts", ("blob_id",), [(key,)])
                tx.db.delete("blobs", ("id",), [(key,)])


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
        # A prune deletes a series from its last row down.
        if not tx.db.query(f"SELECT 1 FROM revisions WHERE {_ONE_ROW}", (fork.id, series, number)):
            raise RepairRefused(
                f"the store no longer has a value in the log of {source.id!r} that was to be forked"
            )
