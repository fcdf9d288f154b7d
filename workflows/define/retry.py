"""Durations and retry policies."""

import inspect
import math
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from forerun.errors import InvalidInput, RetryableError, StepCrashed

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

    `attempts` includes the first. `delay` is a duration, or `(failed, error) -> duration`. `on` limits
    retries to some errors: it is an exception class, several of them, or `error -> bool`.
    """

    attempts: int = 4
    delay: Duration | Callable[[int, BaseException], Duration] = backoff
    on: type[BaseException] | Collection[type[BaseException]] | Callable[[Any], bool] = Exception

    def __post_init__(self) -> None:
        if type(self.attempts) is not int or self.attempts < 1:
            raise InvalidInput(f"attempts must be a whole number from 1: got {self.attempts!r}")
        if not callable(self.delay):
            seconds(self.delay, "delay")
        if isinstance(self.on, type) or not callable(self.on):
            classes = tuple(self.on) if isinstance(self.on, Collection) else (self.on,)
            is_valid = all(isinstance(each, type) and issubclass(each, BaseException) for each in classes)
        else:
            classes, is_valid = None, not inspect.iscoroutinefunction(self.on)
        if not is_valid:
            raise InvalidInput(f"on takes exception classes, or a plain `def` of the error: got {self.on!r}")
        if classes is not None:
            object.__setattr__(self, "on", classes)

    def covers(self, error: BaseException) -> bool:
        """Whether `on` lets this error be retried. A crash and a `RetryableError` always may be."""
        if isinstance(error, StepCrashed | RetryableError):
            return True
        return bool(self.on(error)) if callable(self.on) else isinstance(error, tuple(self.on))

    def pause(self, failed: int, error: BaseException) -> float:
        """Seconds to wait after `failed` attempts, the last of which raised `error`."""
        return seconds(self.delay(failed, error) if callable(self.delay) else self.delay, "delay")
