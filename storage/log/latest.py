"""Keeps the values of which only the latest matters, such as a run's state. They are no part of its log."""

from collections.abc import Mapping

from forerun.storage.db.transaction import Transaction, read_row
from forerun.storage.model.rows import CHECKPOINT, LatestRow, RunRow

_CHECKPOINTS_OF = "run_id = ? AND id LIKE ?"
_CHECKPOINT_IDS = f"__/{CHECKPOINT}%"


def save(tx: Transaction, run: RunRow, values: Mapping[str, bytes | None]) -> None:
    """Replaces these values, without reading the old ones. None removes one."""
    rows = tx.table(LatestRow)
    for name, value in values.items():
        id = LatestRow.key(run.id, name)
        if value is None:
            rows.delete(id)
        else:
            rows.overwrite(LatestRow(id, run.id, name, value))
            run.has_checkpoints |= name.startswith(CHECKPOINT)


def checkpoints(tx: Transaction, run: RunRow) -> dict[str, bytes]:
    """Those of the run's steps, by name. One that is damaged is left out, so its step starts over."""
    tx.table(LatestRow).flush()
    found = tx.db.lock_where(LatestRow.TABLE, _CHECKPOINTS_OF, (run.id, _CHECKPOINT_IDS))
    run.has_checkpoints = bool(found)
    return {row.name: row.value for id, state in found if (row := read_row(LatestRow, id, state))}


def forget_checkpoints(tx: Transaction, run: RunRow) -> None:
    """Deletes those that failed or cancelled steps have left, once no retry can run these again."""
    if run.has_checkpoints:
        run.has_checkpoints = False
        (rows := tx.table(LatestRow)).flush()
        for (id,) in tx.db.query(f"SELECT id FROM latest WHERE {_CHECKPOINTS_OF}", (run.id, _CHECKPOINT_IDS)):
            rows.delete(id)


def move(tx: Transaction, run: RunRow, other: RunRow) -> None:
    """Gives the run's values to the other. One that is damaged is dropped."""
    (rows := tx.table(LatestRow)).flush()
    for id, state in tx.db.lock_where(LatestRow.TABLE, "run_id = ?", (run.id,)):
        rows.delete(id)
        if row := read_row(LatestRow, id, state):
            save(tx, other, {row.name: row.value})
