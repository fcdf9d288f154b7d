"""Chooses the holder for a runnable run. This is only one log's memory: the store's rows are the truth."""

from collections import deque
from dataclasses import dataclass, field

from forerun.storage.model.messages import Vacancies, Vacancy
from forerun.storage.model.rows import RunRow

_CLAIMS_IN_FLIGHT = 250  # a holder gets runs as fast as it takes them up, so a burst waits in the store
_PROMPT_SECONDS = 0.1
_DRAINED_REMEMBERED = 4096
_EXTRA_LOAD_FOR_A_CACHED_VM = 64


@dataclass(eq=False)
class Seat:
    """A connected holder, or one that a node's log has reported."""

    name: str
    pool: str
    capacity: int
    runs: set[str] = field(default_factory=set)
    unheard: set[str] = field(default_factory=set)  # runs that it was given and has sent no append for yet
    responsive: bool = True
    capacity_changes: int = 0
    node: str = ""  # the log that it is connected to, if that is another
    reported: int = 0  # how many runs it has there, or has been offered since

    def change_capacity(self, runs: int, number: int) -> None:
        if number > self.capacity_changes:
            self.capacity, self.capacity_changes = runs, number

    @property
    def load(self) -> int:
        return len(self.runs) + self.reported

    @property
    def room(self) -> int:
        return min(self.capacity - self.load, _CLAIMS_IN_FLIGHT - len(self.unheard))


@dataclass
class Node:
    """A connected node's log."""

    report: int = 0  # the number of its latest
    term: int = 0  # This and the next are as in that report.
    relay_key: bytes = b""
    seats: list[str] = field(default_factory=list)
    last_offer: int = 0
    # The number, seat and time of each offer that it has yet to count.
    offers: deque[tuple[int, str, float]] = field(default_factory=deque)
    responsive: bool = True

    def is_prompt(self, now: float) -> bool:
        """Whether it has answered all but its very latest offers."""
        return not self.offers or now - self.offers[0][2] < _PROMPT_SECONDS


class Placement:
    """The holders that one log can give runs to, and the runs that each has."""

    def __init__(self) -> None:
        self.seats: dict[str, Seat] = {}
        self.holds: dict[str, tuple[Seat, int]] = {}
        self.nodes: dict[str, Node] = {}
        self._pools: dict[str, list[Seat]] = {}
        self._offered: list[Seat] = []  # since the last `mark`
        self._drained: dict[str, None] = {}
        self._before: dict[str, tuple[Seat, int] | None] = {}

    def mark(self) -> None:
        """Remembers the present holds, in case the transaction that is beginning has to run again."""
        self._before, self._offered = {}, []

    def undo(self) -> None:
        """Puts the holds back as they were at the last `mark`."""
        for run_id, held in list(self._before.items()):
            self.release(run_id)
            if held and self.seats.get(held[0].name) is held[0]:
                self.hold(held[0], run_id, held[1])
        while self._offered:
            seat = self._offered.pop()
            seat.reported -= 1
            (node := self.nodes[seat.node]).offers.pop()
            node.last_offer -= 1

    def join(self, name: str, pool: str, capacity: int, holds: dict[str, int]) -> None:
        self.leave(name)
        seat = self.seats[name] = Seat(name, pool, capacity)
        self._pools.setdefault(pool, []).append(seat)
        for run_id, epoch in holds.items():
            # A holder that has lost a run may still list it, which must not displace the newer hold.
            if epoch > self.holds.get(run_id, (seat, 0))[1]:
                self.hold(seat, run_id, epoch)

    def report(self, name: str, report: Vacancies, homes: int) -> set[str]:
        """Replaces a node's seats, of which each home counts its share. Returns the pools that had none."""
        node = self.nodes.setdefault(name, Node())
        if report.number <= node.report:
            return set()
        new_pools = {each.pool for each in report.holders if not self.has_seats(each.pool)}
        for holder in node.seats:
            self.leave(holder)
        node.report, node.term, node.relay_key = report.number, report.term, report.relay_key
        node.seats = [each.holder for each in report.holders]
        for each in report.holders:
            load, room = -(-each.load // homes), -(-each.room // homes)
            self.join(each.holder, each.pool, load + room, {})
            seat = self.seats[each.holder]
            seat.node, seat.reported, seat.responsive = name, load, node.responsive
        while node.offers and node.offers[0][0] <= report.last_offer:
            node.offers.popleft()
        for _, holder, _ in node.offers:
            if holder in self.seats:
                self.seats[holder].reported += 1
        return new_pools

    def vacancies(self) -> list[Vacancy]:
        return [
            Vacancy(seat.name, pool, seat.load, seat.room)
            for pool in self._pools
            for seat in self._open(pool)
        ]

    def offer(self, seat: Seat, now: float) -> int:
        """Counts a run against a reported seat until its node does. Returns the offer's number."""
        node = self.nodes[seat.node]
        node.last_offer += 1
        node.offers.append((node.last_offer, seat.name, now))
        seat.reported += 1
        self._offered.append(seat)
        return node.last_offer

    def relieve(self, holder: str) -> None:
        """A run has left a reported seat, and the next report is yet to come."""
        if (seat := self.seats.get(holder)) and seat.reported:
            seat.reported -= 1

    def set_responsive(self, peer: str, responsive: bool) -> bool:
        """Returns True if the peer is a node that has just fallen silent."""
        if seat := self.seats.get(peer):
            seat.responsive = responsive
        elif (node := self.nodes.get(peer)) and node.responsive != responsive:
            node.responsive = responsive
            for holder in node.seats:
                self.seats[holder].responsive = responsive
            return not responsive
        return False

    def leave(self, name: str) -> None:
        if node := self.nodes.pop(name, None):
            for holder in node.seats:
                self.leave(holder)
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

    def released_from(self, run_id: str) -> str:
        """The holder that the run has left since the last `mark`, if it has."""
        held = self._before.get(run_id)
        return held[0].name if held and run_id not in self.holds else ""

    def has_seats(self, pool: str) -> bool:
        return pool in self._pools

    def room(self, pool: str) -> int:
        return sum(seat.room for seat in self._open(pool))

    def choose(self, pool: str, run: RunRow) -> Seat | None:
        """The least loaded holder, with a leaning to the one that has the run's VM."""
        seats = self._open(pool)
        if len(seats) <= 1:
            return seats[0] if seats else None
        # Ties always go the same way, so that a light load leaves whole nodes idle.
        best = min(seats, key=lambda seat: (seat.load, seat.node))
        last = self.seats.get(run.parked_by)
        if last in seats:
            # A long log costs more to replay than sharing an actor does.
            cheap_to_move = not best.load and run.length - run.base < 16
            if last.load <= best.load + (0 if cheap_to_move else _EXTRA_LOAD_FOR_A_CACHED_VM):
                return last
        return best

    def takes_runs(self, seat: Seat) -> bool:
        return seat.responsive and seat.room > 0 and seat.name not in self._drained

    def _open(self, pool: str) -> list[Seat]:
        return [seat for seat in self._pools.get(pool, ()) if self.takes_runs(seat)]
