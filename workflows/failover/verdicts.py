"""What each kind of error permits, and what it says about a candidate's health."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from forerun.errors import InvalidInput
from forerun.workflows.define.retry import Duration, seconds


class Disposition(StrEnum):
    """What an error lets the executor do next."""

    RETRYABLE = "retryable"  # repeat this candidate, then move on
    FAILOVER = "failover"  # move on at once
    TERMINAL = "terminal"  # No other candidate would do better.


class Effect(StrEnum):
    """What an outcome does to a candidate's health."""

    SUCCESS = "success"
    FAILURE = "failure"
    NEUTRAL = "neutral"


KINDS = {
    "server": (Disposition.RETRYABLE, Effect.FAILURE),
    "transport": (Disposition.RETRYABLE, Effect.FAILURE),
    "timeout": (Disposition.RETRYABLE, Effect.FAILURE),
    "malformed": (Disposition.RETRYABLE, Effect.FAILURE),
    "conflict": (Disposition.RETRYABLE, Effect.SUCCESS),
    "retry_requested": (Disposition.RETRYABLE, Effect.SUCCESS),
    "request_timeout": (Disposition.RETRYABLE, Effect.SUCCESS),
    "rate_limit": (Disposition.RETRYABLE, Effect.SUCCESS),
    "auth": (Disposition.FAILOVER, Effect.FAILURE),
    "quota": (Disposition.FAILOVER, Effect.FAILURE),
    "unknown_model": (Disposition.FAILOVER, Effect.FAILURE),
    "too_long": (Disposition.FAILOVER, Effect.NEUTRAL),
    "request": (Disposition.TERMINAL, Effect.SUCCESS),
    "misconfigured": (Disposition.FAILOVER, Effect.NEUTRAL),
    "unsupported": (Disposition.FAILOVER, Effect.NEUTRAL),
    "unavailable": (Disposition.FAILOVER, Effect.NEUTRAL),
    "cancelled": (Disposition.TERMINAL, Effect.NEUTRAL),
    "after_output": (Disposition.TERMINAL, Effect.NEUTRAL),
    "unclassified": (Disposition.TERMINAL, Effect.NEUTRAL),
}

_STATUS_KINDS = {
    401: "auth",
    402: "quota",
    403: "auth",
    408: "request_timeout",
    409: "conflict",
    413: "too_long",
    429: "rate_limit",
}


def status_kind(status: int | None) -> str | None:
    if status is None or not 400 <= status < 600:
        return None
    return _STATUS_KINDS.get(status, "server" if status >= 500 else "request")


def check_labels(kind: object, status: object = None) -> None:
    """These cross processes and are stored, where a wrong type would fail far from its cause."""
    if not isinstance(kind, str):
        raise InvalidInput(f"kind must be text: got {kind!r}")
    if status is not None and not isinstance(status, int):
        raise InvalidInput(f"status must be an HTTP status as a whole number: got {status!r}")


@dataclass(frozen=True, slots=True)
class Observation:
    """What one outcome does to a key. A positive `retry_after` starts a cooldown."""

    effect: Effect
    kind: str = ""
    retry_after: Duration | None = None

    def __post_init__(self) -> None:
        check_labels(self.kind)
        object.__setattr__(self, "effect", Effect(self.effect))
        if self.retry_after is not None:
            object.__setattr__(self, "retry_after", seconds(self.retry_after, "retry_after"))


SUCCEEDED = Observation(Effect.SUCCESS)


@dataclass(frozen=True, slots=True)
class Classification:
    """All that routing needs from an error. Unlike the error, it crosses processes intact."""

    kind: str
    disposition: Disposition
    effect: Effect
    status: int | None = None
    retry_after: float | None = None

    def __post_init__(self) -> None:
        check_labels(self.kind, self.status)
        object.__setattr__(self, "disposition", Disposition(self.disposition))
        object.__setattr__(self, "effect", Effect(self.effect))

    @classmethod
    def of(cls, kind: str, status: int | None = None, retry_after: float | None = None) -> "Classification":
        """The usual treatment of one of `KINDS`."""
        return cls(kind, *KINDS[kind], status, retry_after)

    def observation(self) -> Observation:
        """What this error says about its candidate's health."""
        return Observation(self.effect, self.kind, self.retry_after)

    def to_data(self) -> dict[str, Any]:
        """Its fields as plain data, to store or send."""
        return {
            "kind": self.kind,
            "disposition": self.disposition.value,
            "effect": self.effect.value,
            "status": self.status,
            "retry_after": self.retry_after,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Classification":
        """Undoes `to_data`."""
        return cls(**data)
