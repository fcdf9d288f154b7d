"""Keeps the values of which only the latest matters, such as a run's state. They are no part of its log."""

from collections.abc import Mapping

from forerun.storage.db.transaction import Transaction
from forerun.storage.model.rows import LatestRow, RunRow


def save(tx: Transaction, run: RunRow, values: Mapping[str, bytes | None]) -> None:
    """Replaces these values, without reading the old ones. None removes one."""
    rows = tx.table(LatestRow)
    for name, value in values.items():
        id = LatestRow.key(run.id, name)
        if value is None:
            rows.delete(id)
        else:
            rows.overwrite(LatestRow(id, run.id, name, value))


def move(tx: Transaction, run: RunRow, other: RunRow) -> None:
    """Gives all of the run's values to the other."""
    save(tx, other, {row.name: row.value for row in tx.table(LatestRow).delete_where("run_id = ?", run.id)})
