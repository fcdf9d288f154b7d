"""Circuits and cooldowns, by key. Times are Unix seconds from the injected clock."""

import inspect
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from forerun.errors import DefinitionError, InvalidInput
from forerun.workflows.define.retry import Duration, seconds
from forerun.workflows.failover.classify import carried, classify
from forerun.workflows.failover.trace import describe
from forerun.workflows.failover.verdicts import SUCCEEDED, Effect, Observation

Clock = Callable[[], float]
# A route's own reading of an error. None leaves it to the error's classification.
Observer = Callable[[BaseException], Observation | None]
# Whether a key may be tried and, if not, until when.
Availability = tuple[bool, float | None]
AVAILABLE: Availability = (True, None)

_log = logging.getLogger("forerun.failover")


def check_rule(rule: object, name: str) -> None:
    """A route's rules are called and never awaited."""
    if rule is not None and (not callable(rule) or inspect.iscoroutinefunction(rule)):
        raise InvalidInput(f"{name} must be a function, and not an `async def`: got {rule!r}")


@dataclass(frozen=True, slots=True)
class Failure:
    """What a backoff is told. `streak` and `kind_failures` include this failure."""

    key: str
    kind: str
    streak: int
    kind_failures: int


@dataclass(frozen=True, slots=True)
class HealthPolicy:
    """When a circuit opens, and for how long.

    A `failure_threshold` of zero or less turns breaking off. `backoff` replaces `open_duration`; it runs
    under the tracker's lock, so it must be pure. A gap longer than `failure_window` starts a new streak.
    """

    failure_threshold: int = 5
    open_duration: Duration = 30.0
    backoff: Callable[[Failure], Duration] | None = None
    failure_window: Duration | None = None
    ignore_retry_after: bool = False

    def __post_init__(self) -> None:
        if type(self.failure_threshold) is not int:
            raise InvalidInput(f"failure_threshold must be a whole number: got {self.failure_threshold!r}")
        check_rule(self.backoff, "backoff")
        seconds(self.open_duration, "open_duration")
        seconds(self.failure_window or 0, "failure_window")


Policies = HealthPolicy | Callable[[str], HealthPolicy] | None
_USUAL = HealthPolicy()


def policy_of(policies: Policies, key: str) -> HealthPolicy:
    if policies is None:
        return _USUAL
    policy = policies(key) if callable(policies) else policies
    if not isinstance(policy, HealthPolicy):
        raise DefinitionError(f"the health policy of {key!r} must be a HealthPolicy: got {policy!r}")
    return policy


@dataclass(frozen=True, slots=True)
class HealthState:
    """One key's streak of failures, its circuit and its cooldown."""

    streak: int = 0
    kind_failures: dict[str, int] = field(default_factory=dict)
    last_failure: float | None = None
    open_until: float | None = None
    cooldown_until: float | None = None

    @property
    def until(self) -> float:
        """The later of the two deadlines, or zero."""
        return max(self.open_until or 0.0, self.cooldown_until or 0.0)


def observation_of(error: BaseException | None, now: Clock, observe: Observer | None = None) -> Observation:
    if error is None:
        return SUCCEEDED
    chosen = observe(error) if observe else None
    if chosen is not None and not isinstance(chosen, Observation):
        raise DefinitionError(f"observe must return an Observation or None: got {chosen!r}")
    # What an error carries has been capped already, perhaps at more than the usual hour.
    return chosen or (carried(error) or classify(error, now())).observation()


class HealthTracker:
    """Safe to share between threads. Only keys with something against them take memory."""

    def __init__(self, *, now: Clock, policy: Policies = None, observe: Observer | None = None) -> None:
        if not isinstance(policy, HealthPolicy):
            check_rule(policy, "a policy that is no HealthPolicy")
        check_rule(observe, "observe")
        self._now = now
        self._policies = policy
        self._observe = observe
        self._states: dict[str, HealthState] = {}
        self._lock = threading.Lock()

    def policy(self, key: str) -> HealthPolicy:
        return policy_of(self._policies, key)

    def available(self, key: str) -> Availability:
        state = self._states.get(key)
        if state is None:
            return AVAILABLE
        open_until = state.open_until if self.policy(key).failure_threshold > 0 else None
        until = max(open_until or 0.0, state.cooldown_until or 0.0)
        return AVAILABLE if self._now() >= until else (False, until)

    def tripped(self, key: str) -> bool:
        """Whether the circuit is open or half-open."""
        state, threshold = self._states.get(key), self.policy(key).failure_threshold
        if state is None or state.open_until is None or threshold <= 0:
            return False
        return state.streak >= threshold or state.open_until > self._now()

    def record(self, key: str, error: BaseException | None) -> None:
        """Takes the outcome of one operation. None is a success."""
        if error is not None or key in self._states:
            self.apply(key, observation_of(error, self._now, self._observe))

    def apply(self, key: str, seen: Observation) -> None:
        policy, now = self.policy(key), self._now()
        with self._lock:
            state = self._states.get(key) or HealthState()
            if seen.effect is Effect.SUCCESS:
                state = HealthState(cooldown_until=state.cooldown_until)
            elif seen.effect is Effect.FAILURE and policy.failure_threshold > 0:
                state = _failed(state, key, seen.kind, policy, now)
            if seen.retry_after and not policy.ignore_retry_after:
                until = max(state.cooldown_until or 0.0, now + seconds(seen.retry_after))
                state = replace(state, cooldown_until=until)
            if state.streak or (state.cooldown_until or 0.0) > now:
                self._states[key] = state
            else:
                self._states.pop(key, None)

    def state(self, key: str) -> HealthState:
        state = self._states.get(key) or HealthState()
        return replace(state, kind_failures=dict(state.kind_failures))

    def restore(self, key: str, state: HealthState) -> None:
        with self._lock:
            self._states[key] = state

    def reset(self, key: str) -> None:
        with self._lock:
            self._states.pop(key, None)


def _failed(state: HealthState, key: str, kind: str, policy: HealthPolicy, now: float) -> HealthState:
    window = seconds(policy.failure_window or 0)
    if window and state.last_failure is not None and now - state.last_failure > window:
        state = replace(state, streak=0, kind_failures={})
    counts = {**state.kind_failures, kind: state.kind_failures.get(kind, 0) + 1}
    state = replace(state, streak=state.streak + 1, kind_failures=counts, last_failure=now)
    if state.streak < policy.failure_threshold:
        return state
    duration = _open_for(policy, Failure(key, kind, state.streak, counts[kind]))
    return replace(state, open_until=max(state.open_until or 0.0, now + duration))


def _open_for(policy: HealthPolicy, failure: Failure) -> float:
    if policy.backoff:
        try:
            return seconds(policy.backoff(failure), "a backoff")
        except Exception as error:  # Raising would refuse this report, and each one that resends it.
            _log.warning(
                "The backoff of %s failed, so open_duration applies: %s", failure.key, describe(error)
            )
    return seconds(policy.open_duration)
