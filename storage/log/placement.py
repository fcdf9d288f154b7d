"""Chooses the holder for a runnable run. This is only one log's memory: the store's rows are the truth."""

from dataclasses import dataclass, field

from forerun.storage.model.rows import RunRow

_CLAIMS_IN_FLIGHT = 250  # a holder gets runs as fast as it takes them up, so a burst waits in the store
_DRAINED_REMEMBERED = 4096
_EXTRA_LOAD_FOR_A_CACHED_VM = 64


@dataclass(eq=False)
class Seat:
    """A connected holder."""

    name: str
    pool: str
    capacity: int
    runs: set[str] = field(default_factory=set)
    unheard: set[str] = field(default_factory=set)  # runs that it was given and has sent no append for yet
    responsive: bool = True
    capacity_changes: int = 0

    def change_capacity(self, runs: int, number: int) -> None:
        if number > self.capacity_changes:
            self.capacity, self.capacity_changes = runs, number

    @property
    def room(self) -> int:
        return min(self.capacity - len(self.runs), _CLAIMS_IN_FLIGHT - len(self.unheard))


class Placement:
    """The holders that are connected to one log, and the runs that each has."""

    def __init__(self) -> None:
        self.seats: dict[str, Seat] = {}
        self.holds: dict[str, tuple[Seat, int]] = {}
        self._pools: dict[str, list[Seat]] = {}
        self._drained: dict[str, None] = {}
        self._before: dict[str, tuple[Seat, int] | None] = {}

    def mark(self) -> None:
        """Remembers the present holds, in case the transaction that is beginning has to run again."""
        self._before = {}

    def undo(self) -> None:
        """Puts the holds back as they were at the last `mark`."""
        for run_id, held in list(self._before.items()):
            self.release(run_id)
            if held and self.seats.get(held[0].name) is held[0]:
                self.hold(held[0], run_id, held[1])

    def join(self, name: str, pool: str, capacity: int, holds: dict[str, int]) -> None:
        self.leave(name)
        seat = self.seats[name] = Seat(name, pool, capacity)
        self._pools.setdefault(pool, []).append(seat)
        for run_id, epoch in holds.items():
            # A holder that has lost a run may still list it, which must not displace the newer hold.
            if epoch > self.holds.get(run_id, (seat, 0))[1]:
                self.hold(seat, run_id, epoch)

    def leave(self, name: str) -> None:
        if seat := self.seats.pop(name, None):
            for run_id in seat.runs:
                del self.holds[run_id]
            self._pools[seat.pool].remove(seat)
            if not self._pools[seat.pool]:
                del self._pools[seat.pool]

    def drain(self, name: str) -> None:
        """Gives the holder no more runs."""
        self._drained[name] = None
        if len(self._drained) > _DRAINED_REMEMBERED:
            del self._drained[next(iter(self._drained))]

    def hold(self, seat: Seat, run_id: str, epoch: int) -> None:
        self.release(run_id)
        self.holds[run_id] = seat, epoch
        seat.runs.add(run_id)

    def release(self, run_id: str) -> None:
        self._before.setdefault(run_id, held := self.holds.pop(run_id, None))
        if held:
            held[0].runs.remove(run_id)
            held[0].unheard.discard(run_id)

    def has_seats(self, pool: str) -> bool:
        return pool in self._pools

    def room(self, pool: str) -> int:
        return sum(seat.room for seat in self._open(pool))

    def choose(self, pool: str, run: RunRow) -> Seat | None:
        """The least loaded holder, with a leaning to the one that has the run's VM."""
        seats = self._open(pool)
        if len(seats) <= 1:
            return seats[0] if seats else None
        best = min(seats, key=lambda seat: len(seat.runs))
        last = self.seats.get(run.parked_by)
        if last in seats:
            # A long log costs more to replay than sharing an actor does.
            cheap_to_move = not best.runs and run.length - run.base < 16
            if len(last.runs) <= len(best.runs) + (0 if cheap_to_move else _EXTRA_LOAD_FOR_A_CACHED_VM):
                return last
        return best

    def _open(self, pool: str) -> list[Seat]:
        return [
            seat
            for seat in self._pools.get(pool, ())
            if seat.responsive and seat.room > 0 and seat.name not in self._drained
        ]
