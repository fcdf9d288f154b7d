"""Queues, from Python."""

import math
from dataclasses import dataclass

from forerun.checks import check_name
from forerun.client.operations import Method, Operation, ask
from forerun.client.setup import check_count, mode_for
from forerun.errors import InvalidInput
from forerun.storage.model.queue_limits import LIFTED
from forerun.storage.model.requests import PauseQueue, QueueLimits
from forerun.workflows.define.retry import Duration, seconds


@dataclass(frozen=True)
class Queue:
    """Cluster-wide limits on runs, or on a step's attempts.

    `concurrency` of them may be under way, `per_key` for each key, and a `rate` of `(count, per)` may begin.
    A start sets the limits that are given, and leaves the others as they are. `math.inf` removes a limit.
    """

    name: str
    concurrency: float | None = None
    rate: tuple[int, Duration] | float | None = None
    per_key: float | None = None

    def __post_init__(self) -> None:
        self.limits()

    @Method
    def pause(self) -> Operation[None]:
        """Admits nothing until `resume`. What is under way goes on, and new runs and steps wait."""
        yield from ask(mode_for(), PauseQueue("", self.limits(), True))

    @Method
    def resume(self) -> Operation[None]:
        """Admits again, within the queue's limits."""
        yield from ask(mode_for(), PauseQueue("", self.limits(), False))

    def limits(self) -> QueueLimits:
        """The limits in the form that a start carries. Raises `InvalidInput` if one is wrong."""
        name = check_name(self.name, "a queue's name")
        concurrency, per_key = _limit(self.concurrency, "concurrency"), _limit(self.per_key, "per_key")
        return QueueLimits(name, concurrency, self._rate(), per_key)

    def _rate(self) -> tuple[int, float] | None:
        if self.rate is None:
            return None
        if self.rate == math.inf:
            return LIFTED, 0.0
        if not isinstance(self.rate, tuple | list) or len(self.rate) != 2 or not seconds(self.rate[1], "per"):
            raise InvalidInput(
                f"a rate is (count, per), where per is a duration above zero: got {self.rate!r}"
            )
        check_count(self.rate[0], "a rate's count")
        return self.rate[0], seconds(self.rate[1])


def _limit(count: float | None, what: str) -> int | None:
    if count is None:
        return None
    if count == math.inf:
        return LIFTED
    check_count(count, what)
    return int(count)
