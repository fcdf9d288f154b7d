"""Failover for any program: the health tracker and executor of routes, without Ray or a store."""

import asyncio
import time
from collections.abc import Callable

from forerun.workflows.define.retry import Duration, Retry
from forerun.workflows.failover import classify as _rules
from forerun.workflows.failover import executor as _executor
from forerun.workflows.failover import health as _health
from forerun.workflows.failover.classify import Classifier
from forerun.workflows.failover.errors import AfterOutputError, ProviderError, UnavailableError
from forerun.workflows.failover.executor import MAX_WAIT, Health, Sleep
from forerun.workflows.failover.health import Clock, Failure, HealthPolicy, HealthState, Observer, Policies
from forerun.workflows.failover.retry_after import MAX_RETRY_AFTER
from forerun.workflows.failover.trace import Attempt, C, Result
from forerun.workflows.failover.verdicts import Classification, Disposition, Effect, Observation

__all__ = [
    "AfterOutputError",
    "Attempt",
    "Classification",
    "Disposition",
    "Effect",
    "Executor",
    "Failure",
    "Health",
    "HealthPolicy",
    "HealthState",
    "HealthTracker",
    "Observation",
    "ProviderError",
    "Result",
    "Retry",
    "UnavailableError",
    "classify",
    "observe",
]


class HealthTracker(_health.HealthTracker):
    """Circuits and cooldowns, by key. Threads may share it. `now` gives Unix seconds."""

    def __init__(
        self, *, policy: Policies = None, observe: Observer | None = None, now: Clock = time.time
    ) -> None:
        super().__init__(now=now, policy=policy, observe=observe)


class Executor(_executor.Executor[C]):
    """Tries candidates in order until one serves. It keeps nothing between calls, so they may overlap.

    `key` names a candidate in `health` and in the trace, and `now` should be the clock of `health`.
    With no `retry` each candidate is tried once. A Retry-After above `max_wait` moves on at once.
    """

    def __init__(
        self,
        *,
        health: Health | None = None,
        key: Callable[[C], str] | None = None,
        retry: Retry | None = None,
        classify: Classifier | None = None,
        max_wait: Duration = MAX_WAIT,
        max_retry_after: Duration = MAX_RETRY_AFTER,
        now: Clock = time.time,
        sleep: Sleep = asyncio.sleep,
    ) -> None:
        super().__init__(
            now=now,
            sleep=sleep,
            health=health,
            key=key,
            retry=retry,
            classifier=classify,
            max_wait=max_wait,
            max_retry_after=max_retry_after,
        )


def classify(error: BaseException) -> Classification:
    """What an error permits, and how long it asks to wait."""
    return _rules.classify(error, time.time())


def observe(error: BaseException | None) -> Observation:
    """What an outcome says about health, by the usual rules. None is a success."""
    return _health.observation_of(error, time.time)
