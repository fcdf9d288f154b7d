"""Named times, earliest first."""

import heapq
import math


class Agenda:
    """A priority queue of keys by due time, in which a key can be rescheduled or removed."""

    def __init__(self) -> None:
        self.times: dict[str, tuple[float, int, str]] = {}
        self._heap: list[tuple[float, int, str]] = []
        self._added = 0

    def set(self, key: str, due: float) -> None:
        self._added += 1
        entry = self.times[key] = due, self._added, key
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 64 + 2 * len(self.times):
            self._heap = sorted(self.times.values())

    def discard(self, key: str) -> None:
        self.times.pop(key, None)

    def first(self) -> float:
        """The earliest due time, or infinity."""
        heap = self._heap
        while heap and self.times.get(heap[0][2]) is not heap[0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf

    def pop_due(self, now: float) -> list[str]:
        keys = []
        while self.first() <= now:
            keys.append(key := heapq.heappop(self._heap)[2])
            del self.times[key]
        return keys
