"""Who is next in a queue. Each key has a lane, and the lanes that have room take turns.

An index holds only those lanes, in the order of their turns. So an admission costs the same however many keys
wait or are at their limit.
"""

import heapq
from collections import deque
from collections.abc import Iterable

from forerun.storage.db.transaction import Transaction
from forerun.storage.model.queue_rows import HIGHEST_PRIORITY, LaneRow, TicketRow
from forerun.storage.model.rows import QueueRow, RunRow

Entrant = RunRow | TicketRow

_NEXT_LANES = "queue = ? AND turn IS NOT NULL ORDER BY priority DESC, turn LIMIT ?"
_NEXT_IN_LANE = "queue = ? AND key_hash = ? AND status = 'queued' ORDER BY priority DESC, number LIMIT ?"
_NO_LONGER_FULL = "queue = ? AND full_at < ? ORDER BY full_at LIMIT ?"


def preload(tx: Transaction, places: Iterable[tuple[str, str]]) -> None:
    """Reads the lanes of these queue names and key hashes in one query."""
    tx.table(LaneRow).load(LaneRow.key(*place) for place in places)


def join(tx: Transaction, queue: QueueRow, entrant: Entrant) -> None:
    """Counts one more that waits."""
    lane = _lane(tx, queue, entrant.key_hash)
    lane.priority = max(lane.priority, entrant.priority) if lane.waiting else entrant.priority
    _count_waiting(queue, lane, type(entrant) is TicketRow, 1)
    _save(tx, queue, lane)


def leave(tx: Transaction, queue: QueueRow, key_hash: str, *, is_step: bool, was_waiting: bool) -> None:
    """Counts one fewer."""
    lane = _lane(tx, queue, key_hash)
    if was_waiting:
        _count_waiting(queue, lane, is_step, -1)
    else:
        queue.running -= 1
        lane.running -= 1
    _save(tx, queue, lane)


def adopt_old_runs(tx: Transaction, queue: QueueRow) -> None:
    """Before format 3 a queue had no lanes, and none of its runs had a key."""
    if not queue.turns and (queue.running or queue.waiting):
        queue.turns = 1
        id = LaneRow.key(queue.id, "")
        _save(tx, queue, LaneRow(id, queue.id, queue.running, queue.waiting, priority=HIGHEST_PRIORITY))
        tx.queues.put(queue)


def reopen(tx: Transaction, queue: QueueRow, limit: int) -> bool:
    """Gives a turn to lanes that a higher `per_key` has made room in. Returns whether there may be more."""
    per_key = queue.limits.per_key or HIGHEST_PRIORITY
    lanes = tx.table(LaneRow).where(_NO_LONGER_FULL, queue.id, per_key, limit)
    for lane in lanes:
        _save(tx, queue, lane)
    return len(lanes) == limit


def serve(tx: Transaction, queue: QueueRow, room: int) -> list[Entrant] | None:
    """Picks up to `room` entrants, and counts them as running. None if no lane has a turn.

    The caller marks them as admitted, and calls again if it has room left: this looks at only `room` lanes.
    """
    lanes = tx.table(LaneRow).where(_NEXT_LANES, queue.id, room)
    if not lanes:
        return None
    share, per_key = room // len(lanes), queue.limits.per_key or HIGHEST_PRIORITY
    heap = [(_rank(lane), _Line(tx, lane, min(share, max(per_key - lane.running, 1)))) for lane in lanes]
    # Lanes that weren't read come after the last one that was, and may come before any that has been moved.
    last = heap[-1][0] if len(lanes) == room else None
    picked: list[Entrant] = []
    while heap and len(picked) < room and (last is None or heap[0][0] <= last):
        line = heapq.heappop(heap)[1]
        lane = line.lane
        if _is_full(queue, lane):  # `per_key` was lowered after it got its turn.
            _save(tx, queue, lane)
        elif (entrant := line.first()) is None:  # Only damaged runs wait in it.
            lane.turn = None
            tx.table(LaneRow).rewrite(lane)
        elif entrant.priority < lane.priority:
            lane.priority = entrant.priority
            _save(tx, queue, lane)
        else:
            picked.append(line.take())
            _count_waiting(queue, lane, type(entrant) is TicketRow, -1)
            queue.running += 1
            lane.running += 1
            lane.turn = None
            _save(tx, queue, lane)
        if lane.turn is not None:
            heapq.heappush(heap, (_rank(lane), line))
    return picked


class _Line:
    """A lane's entrants in their order, read in pages that double, so that few are read in vain."""

    def __init__(self, tx: Transaction, lane: LaneRow, share: int) -> None:
        self.lane = lane
        self._tx = tx
        self._page = share
        self._read: deque[Entrant] = deque()
        self._taken: set[tuple[type, str]] = set()

    def first(self) -> Entrant | None:
        if not self._read:
            lane, tx = self.lane, self._tx
            params = lane.queue, lane.key_hash, self._page
            steps = tx.table(TicketRow).where(_NEXT_IN_LANE, *params) if lane.waiting_steps else []
            runs = tx.runs.where(_NEXT_IN_LANE, *params) if lane.waiting_runs else []
            # The sort is stable, so steps go first among equals: their runs are under way already.
            found: list[Entrant] = [*steps, *runs]
            found = sorted(found, key=lambda each: -each.priority)[: self._page]
            self._read.extend(
                each for each in found if each.status == "queued" and (type(each), each.id) not in self._taken
            )
            self._page *= 2
        return self._read[0] if self._read else None

    def take(self) -> Entrant:
        entrant = self._read.popleft()
        self._taken.add((type(entrant), entrant.id))
        return entrant


def _rank(lane: LaneRow) -> tuple[int, int, str]:
    return -lane.priority, lane.turn or 0, lane.id


def _lane(tx: Transaction, queue: QueueRow, key_hash: str) -> LaneRow:
    id = LaneRow.key(queue.id, key_hash)
    return tx.table(LaneRow).get(id) or LaneRow(id, queue.id)


def _is_full(queue: QueueRow, lane: LaneRow) -> bool:
    return queue.limits.per_key is not None and lane.running >= queue.limits.per_key


def _count_waiting(queue: QueueRow, lane: LaneRow, is_step: bool, change: int) -> None:
    queue.waiting += change
    if is_step:
        lane.waiting_steps += change
    else:
        lane.waiting_runs += change


def _save(tx: Transaction, queue: QueueRow, lane: LaneRow) -> None:
    """A lane that could be served keeps its turn, or gets the last one."""
    lane.full_at = lane.running if lane.waiting and _is_full(queue, lane) else None
    if not lane.waiting or lane.full_at is not None:
        lane.turn = None
    elif lane.turn is None:
        lane.turn = queue.turns = queue.turns + 1
    if lane.running or lane.waiting:
        tx.table(LaneRow).put(lane)
    else:
        tx.table(LaneRow).delete(lane.id)
