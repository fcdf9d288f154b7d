"""Durations and retry policies."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from forerun.errors import InvalidInput

Duration = float | timedelta


def seconds(duration: Duration, what: str = "a duration") -> float:
    """A duration in seconds. `what` names it in the error for a bad one."""
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise InvalidInput(
            f"{what} must be seconds or a timedelta, finite and not negative: got {duration!r}"
        )
    return float(value)


def backoff(failed: int, error: BaseException) -> float:
    """The default delay: up to 0.5 s, doubling to at most a minute. Jitter spreads out runs' retries."""
    return min(0.25 * 2.0 ** min(failed, 10), 60.0) * random.uniform(0.5, 1.0)


@dataclass(frozen=True)
class Retry:
    """How often a step is tried, and how long it waits between attempts.

    `attempts` includes the first. `delay` is a duration, or `(failed, error) -> duration`.
    """

    attempts: int = 4
    delay: Duration | Callable[[int, BaseException], Duration] = backoff

    def __post_init__(self) -> None:
        if type(self.attempts) is not int or self.attempts < 1:
            raise InvalidInput(f"attempts must be a whole number from 1: got {self.attempts!r}")
        if not callable(self.delay):
            seconds(self.delay, "delay")

    def pause(self, failed: int, error: BaseException) -> float:
        """Seconds to wait after `failed` attempts, the last of which raised `error`."""
        return seconds(self.delay(failed, error) if callable(self.delay) else self.delay, "delay")
