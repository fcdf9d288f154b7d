"""What a run keeps once its code has seeded `random`, or taken or set its state."""

import hashlib
from collections import Counter
from random import Random
from typing import Any

_LOANS_KEPT = 16


class Seeded:
    """The usual sequence, for the user's own draws, and branches of it for those that a replay may skip."""

    def __init__(self, sequence: Random, seeder: str) -> None:
        self.sequence = sequence
        self.seeder = seeder  # the call into a library that seeded it, or else empty
        self.origin = hashlib.blake2b(repr(sequence.getstate()).encode(), digest_size=16).hexdigest()
        self._draws = Counter[str]()
        self._saved: tuple[object, str, Counter[str]] | None = None

    def branch(self, path: str) -> Random:
        """A generator for the next draw by these calls. It depends on the seed, and on no other draw."""
        self._draws[path] += 1
        return Random(f"{self.origin}/{path}/{self._draws[path]}")

    def save(self, state: object) -> None:
        """Notes how far the branches are, since the state that the code gets has no room for that."""
        self._saved = state, self.origin, self._draws.copy()

    def resume(self, earlier: "Seeded") -> None:
        """Takes the branches back to where they were, if the sequence is back at the state last saved."""
        self._saved = saved = earlier._saved
        if saved and saved[0] == self.sequence.getstate():
            self.origin, self._draws = saved[1], saved[2].copy()


class Loans:
    """The states of `random` that libraries took last, each with what the run was drawing from then."""

    def __init__(self) -> None:
        self._before: dict[object, tuple[Seeded | None, Any]] = {}

    def __contains__(self, state: object) -> bool:
        return state in self._before

    def lend(self, state: object, seeded: Seeded | None) -> None:
        self._before[state] = seeded, seeded and seeded.sequence.getstate()
        if len(self._before) > _LOANS_KEPT:
            del self._before[next(iter(self._before))]

    def take_back(self, state: object, for_good: bool) -> Seeded | None:
        """What the run drew from when that state was taken, rewound to that moment."""
        seeded, place = self._before.pop(state) if for_good else self._before[state]
        if seeded:
            seeded.sequence.setstate(place)
        return seeded
