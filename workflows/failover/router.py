"""A route's health for the whole cluster. The router actor is a shell around `Router`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from forerun.errors import DefinitionError, NotFound
from forerun.workflows.define.retry import Duration, seconds
from forerun.workflows.failover.health import Clock, HealthState, HealthTracker, Policies
from forerun.workflows.failover.verdicts import Effect, Observation

DECISION_TTL = 1.0


class Replica(NamedTuple):
    """One copy of a candidate, with its own health key."""

    candidate: str
    number: int
    key: str

    def __str__(self) -> str:
        return self.candidate


def replicas_of(candidates: Mapping[str, int]) -> list[list[Replica]]:
    """Each candidate's replicas, from their counts. A lone replica's key is its candidate's name."""
    if not candidates:
        raise DefinitionError("a route needs at least one candidate")
    for name, count in candidates.items():
        if not isinstance(name, str) or not name or "#" in name:
            raise DefinitionError(f"a candidate's name must be text without '#': got {name!r}")
        if type(count) is not int or count < 1:
            raise DefinitionError(f"replicas of {name!r} must be a whole number from 1: got {count!r}")
    return [
        [Replica(name, number, name if count == 1 else f"{name}#{number}") for number in range(count)]
        for name, count in candidates.items()
    ]


class Outcome(NamedTuple):
    """What one call showed of a replica's health."""

    key: str
    seen: Observation
    probe: float | None = None  # when this call's probe was granted, by the router's clock
    age: float = 0.0  # how long a success waited in a batch


class Report(NamedTuple):
    """What a caller tells the router."""

    outcomes: Sequence[Outcome] = ()
    claim: str | None = None  # a half-open key that the caller has reached and wants to probe


class Decision(NamedTuple):
    """Waits are relative, so that callers' clocks needn't agree with the router's."""

    issued: float
    ttl: float
    waits: dict[str, float]  # seconds for which each key is to be skipped
    tripped: frozenset[str]  # keys that need a probe once their wait is over
    failing: frozenset[str]  # Keys with a streak of failures, whose successes must be reported at once.
    granted: bool = False  # whether the report's claim won the probe


class Router:
    """Not for several threads. `revision` grows whenever `export` has something new to save."""

    def __init__(
        self,
        candidates: Mapping[str, int] | None = None,
        *,
        now: Clock,
        policy: Policies = None,
        decision_ttl: Duration = DECISION_TTL,
        probe_ttl: Duration = 30.0,
    ) -> None:
        groups = [] if candidates is None else replicas_of(candidates)
        self._keys = dict.fromkeys(replica.key for group in groups for replica in group)
        self._now = now
        self._tracker = HealthTracker(now=now, policy=policy)
        self._decision_ttl = seconds(decision_ttl, "decision_ttl")
        self._probe_ttl = seconds(probe_ttl, "probe_ttl")
        self._probes: dict[str, float] = {}
        self.revision = 0

    def set_keys(self, keys: Iterable[str]) -> None:
        before, self._keys = self._keys, dict.fromkeys(keys)
        for key in before.keys() - self._keys.keys():
            self._tracker.reset(key)
            self._probes.pop(key, None)
        self.revision += before != self._keys

    def report(self, report: Report) -> Decision:
        """Applies the outcomes in order, then decides."""
        for outcome in report.outcomes:
            if outcome.key in self._keys:
                self._apply(*outcome)
        now, claim = self._now(), report.claim
        waits = {key: wait for key in self._keys if (wait := self._wait(key, now)) > 0}
        tripped = frozenset(filter(self._tracker.tripped, self._keys))
        failing = frozenset(key for key in self._keys if self._tracker.state(key).streak)
        granted = claim in tripped and claim not in waits
        if granted and claim is not None:
            self._probes[claim] = now
            waits[claim] = self._wait(claim, now)
            self.revision += 1
        return Decision(now, self._decision_ttl, waits, tripped, failing, granted)

    def health(self) -> dict[str, HealthState]:
        return {key: self._tracker.state(key) for key in self._keys}

    def reset(self, key: str) -> None:
        if key not in self._keys:
            raise NotFound(f"the route has no key {key!r}: its keys are {', '.join(self._keys)}")
        self._tracker.reset(key)
        self._probes.pop(key, None)
        self.revision += 1

    def export(self) -> dict[str, Any]:
        states = {key: asdict(state) for key, state in self.health().items()}
        return {"states": states, "probes": dict(self._probes)}

    def restore(self, data: Mapping[str, Any]) -> None:
        """Takes an earlier router's `export`, less the keys that the route no longer has."""
        for key in self._keys.keys() & data["states"].keys():
            self._tracker.restore(key, HealthState(**data["states"][key]))
        self._probes = {key: granted for key, granted in data["probes"].items() if key in self._keys}

    def _apply(self, key: str, seen: Observation, probe: float | None, age: float) -> None:
        before = self._tracker.state(key)
        if age and self._now() - age < (before.last_failure or 0.0):
            return  # A success says nothing about the failures that came after it.
        if seen.effect is Effect.SUCCESS and self._tracker.tripped(key):
            # Only a probe is known to have begun after the failure that last opened the circuit.
            fresh = probe is not None and probe >= (before.last_failure or 0.0)
            seen = seen if fresh else replace(seen, effect=Effect.NEUTRAL)
        released = probe is not None and self._probes.get(key) == probe
        self._tracker.apply(key, seen)
        if released or not self._tracker.tripped(key):
            self._probes.pop(key, None)
        if released or self._tracker.state(key) != before:
            self.revision += 1

    def _wait(self, key: str, now: float) -> float:
        wait = (self._tracker.available(key)[1] or now) - now
        if key not in self._probes or not self._tracker.tripped(key):
            return wait
        # Most probes end long before they expire, so others come back soon at first, then less often.
        age = now - self._probes[key]
        return max(wait, min(self._probe_ttl - age, max(DECISION_TTL, 2 * age)))
