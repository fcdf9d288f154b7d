"""Keeps a run's row small, however many typed hooks, streams or watchers the run has.

The row is rewritten at each of the run's commits, so it holds only the first few entries of each kind. Every
further entry is a row in that kind's own table, which has the run's id in a `run_id` column. A run that has
not overflowed never reads those tables.
"""

from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass
from typing import Generic, TypeVar

from forerun.storage.db.transaction import Transaction
from forerun.storage.model.rows import OverflowRow, RunRow

IN_THE_ROW = 16

R = TypeVar("R", bound=OverflowRow)


def is_full(entries: Sized) -> bool:
    """Whether a run's row has no room for another entry beside these."""
    return len(entries) >= IN_THE_ROW


@dataclass(frozen=True)
class Overflow(Generic[R]):
    """The table for one kind of entry."""

    kind: type[R]
    may_have_rows: Callable[[RunRow], bool]

    def load(self, tx: Transaction, run: RunRow, ids: Iterable[str]) -> None:
        """Reads several rows in one query, ahead of `get`."""
        if self.may_have_rows(run):
            tx.table(self.kind).load(ids)

    def get(self, tx: Transaction, run: RunRow, id: str) -> R | None:
        return tx.table(self.kind).get(id) if self.may_have_rows(run) else None

    def put(self, tx: Transaction, row: R) -> None:
        tx.table(self.kind).put(row)

    def delete(self, tx: Transaction, run: RunRow, id: str) -> None:
        if self.get(tx, run, id):
            tx.table(self.kind).delete(id)

    def all(self, tx: Transaction, run: RunRow) -> list[R]:
        if not self.may_have_rows(run):
            return []
        return tx.table(self.kind).where(f"run_id = ?{self.kind.ORDER}", run.id)

    def delete_all(self, tx: Transaction, run: RunRow) -> list[R]:
        """Returns the rows that it deletes."""
        if not self.may_have_rows(run):
            return []
        return tx.table(self.kind).delete_where(f"run_id = ?{self.kind.ORDER}", run.id)
