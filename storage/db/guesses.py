"""What a log last saw of its runs' rows, so that it need not ask a distant database for them.

A transaction starts from these guesses, and the database checks them, under the rows' locks, in the round
trip that commits it. If one is wrong nothing is stored, and the transaction runs again on what it reads. So
a guess may be stale or come from anywhere, and only speed depends on it.
"""

from collections import OrderedDict

from forerun.storage.model.messages import Sighting
from forerun.storage.model.rows import RunRow

_BYTES = 16 << 20
_BYTES_A_RUN = 16 << 10
_OVERHEAD_BYTES = 500  # of the objects around one run's data
_OTHER_ROWS = 8
_MOST_DOUBT = 64


class Guesses:
    """The latest sighting of each of a bounded number of runs."""

    def __init__(self) -> None:
        self._runs: OrderedDict[str, Sighting] = OrderedDict()
        self._others: dict[tuple[str, str], bytes] = {}
        self._bytes = self._doubt = self._pause = 0

    def of(self, run_id: str) -> Sighting | None:
        return self._runs.get(run_id)

    def state(self, table: str, id: str) -> bytes | None:
        """The row's `state` as it was stored, or None if there is no guess."""
        if table != RunRow.TABLE:
            return self._others.get((table, id))
        return sighting.state if (sighting := self._runs.get(id)) else None

    def to_pass_on(self, run_id: str, sighting: Sighting) -> Sighting | None:
        """As much of the new sighting, and of what is known beside it, as another log would keep."""
        return _trimmed(self._completed(run_id, sighting))[0]

    def _completed(self, run_id: str, sighting: Sighting) -> Sighting:
        last = self._runs.get(run_id)
        if not (sighting.others or (last and last.others)):
            return sighting
        older = {key: self._others[key] for key in last.others if key in self._others} if last else {}
        others = dict(list((older | sighting.others).items())[-_OTHER_ROWS:])
        return Sighting(sighting.length, sighting.state, sighting.entries, others)

    def keep(self, run_id: str, sighting: Sighting) -> None:
        """Replaces the run's last sighting, but for the other rows that the new one doesn't mention."""
        kept, size = _trimmed(self._completed(run_id, sighting))
        self.forget(run_id)
        if kept:
            self._runs[run_id] = kept
            self._others |= kept.others
            self._bytes += size
        while self._bytes > _BYTES:
            self.forget(next(iter(self._runs)))

    def hear(self, run_id: str, sighting: Sighting | None) -> None:
        """Takes in another log's word that the run has changed. That word may be older than what is known."""
        if sighting is None:
            self.forget(run_id)
        elif (last := self.of(run_id)) is None or last.length <= sighting.length:
            self.keep(run_id, sighting)

    def forget(self, run_id: str) -> None:
        if sighting := self._runs.pop(run_id, None):
            self._bytes -= _size(sighting)
            for key in sighting.others:
                self._others.pop(key, None)

    def forget_row(self, table: str, id: str) -> None:
        """For one of a run's other rows, which has been deleted."""
        self._others.pop((table, id), None)

    def are_worth_trying(self) -> bool:
        """Asked once for each transaction. A wrong guess costs more than a read, so several bring a pause."""
        self._pause = max(self._pause - 1, 0)
        return not self._pause

    def score(self, were_right: bool) -> None:
        self._doubt = max(self._doubt - 1, 0) if were_right else min(2 * self._doubt + 1, _MOST_DOUBT)
        self._pause = 0 if were_right else self._doubt


def _trimmed(sighting: Sighting) -> tuple[Sighting | None, int]:
    """What is worth keeping of it, and the size of that."""
    if (size := _size(sighting)) > _BYTES_A_RUN:
        size = _size(sighting := Sighting(sighting.length, sighting.state, {}, {}))
    return sighting if size <= _BYTES_A_RUN else None, size


def _size(sighting: Sighting) -> int:
    size = _OVERHEAD_BYTES + len(sighting.state)
    if sighting.entries or sighting.others:
        size += sum(map(len, (*sighting.entries.values(), *sighting.others.values())))
    return size
