"""One route name's router, for callers whose code versions may differ in candidates and policies."""

from collections.abc import Mapping
from typing import Any

from forerun.workflows.failover.health import Clock, HealthPolicy
from forerun.workflows.failover.router import Decision, Report, Router

_FORGET_AFTER = 3600.0


class Board:
    """Each report names the caller's keys with their policies, so a new router needs no setting up."""

    def __init__(self, saved: Mapping[str, Any], now: Clock) -> None:
        self._now = now
        self._policies: dict[str, HealthPolicy] = dict.fromkeys(saved["states"], HealthPolicy())
        self._named_at: dict[str, float] = {}
        self.router = Router(now=now, policy=self._policies.__getitem__)
        self.router.set_keys(self._policies)
        self.router.restore(saved)

    def report(self, policies: Mapping[str, HealthPolicy], report: Report) -> Decision:
        now = self._now()
        self._policies.update(policies)
        self._named_at.update(dict.fromkeys(policies, now))
        if others := self._policies.keys() - policies.keys():
            health = self.router.health()
            for key in others:
                if max(self._named_at.get(key, 0.0), health[key].until) + _FORGET_AFTER < now:
                    del self._policies[key]
                    self._named_at.pop(key, None)
        self.router.set_keys(self._policies)
        return self.router.report(report)

    def reset(self, key: str) -> None:
        if key in self._policies:
            self.router.reset(key)
