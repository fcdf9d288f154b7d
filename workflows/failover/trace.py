"""The record of one execution: who was skipped, who failed and why, and who served."""

import re
import traceback
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from forerun.workflows.failover.verdicts import Classification, Disposition

C = TypeVar("C")
R = TypeVar("R")

_MAX_TEXT = 1000
# Clients quote the URL in their messages, and its user and query parts often hold a key.
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)[\w.%-]+=[^\s'\"]*")


@dataclass(slots=True)
class Attempt(Generic[C]):
    """One candidate that was reached. `error` is its last try's, and `duration` includes the waits."""

    candidate: C
    key: str
    unavailable: bool = False
    until: float | None = None
    tries: int = 0
    error: BaseException | None = None
    classification: Classification | None = None
    duration: float = 0.0

    @property
    def kind(self) -> str | None:
        return self.classification.kind if self.classification else None

    @property
    def disposition(self) -> Disposition | None:
        return self.classification.disposition if self.classification else None

    def to_data(self) -> dict[str, Any]:
        # A replica's key is its candidate's name and a number. The candidate's own text may hold a secret.
        data = {"candidate": self.key.partition("#")[0], "key": self.key, "tries": self.tries}
        if self.unavailable:
            return {**data, "outcome": "skipped", "until": self.until}
        if self.error is None or self.classification is None:
            return {**data, "outcome": "served", "duration": self.duration}
        data |= {"outcome": "failed", "duration": self.duration, "error": describe(self.error)}
        return data | self.classification.to_data()


@dataclass(slots=True)
class Result(Generic[C, R]):
    """`value` and `candidate` are None unless one served. `attempts` is there on failure too."""

    value: R | None = None
    candidate: C | None = None
    attempts: list[Attempt[C]] = field(default_factory=list)
    error: BaseException | None = None

    @property
    def terminal(self) -> bool:
        """Whether the error rules out another execution."""
        return bool(self.attempts) and self.attempts[-1].disposition is Disposition.TERMINAL

    def unwrap(self) -> R:
        if self.error is not None:
            raise self.error
        return cast(R, self.value)

    def trace(self) -> list[dict[str, Any]]:
        return [attempt.to_data() for attempt in self.attempts]


def describe(error: BaseException) -> str:
    """The error's type and message: short, valid UTF-8, and without the secrets in URLs."""
    # A `SyntaxError` first shows its place, in indented lines.
    text = next(line for line in traceback.format_exception_only(error) if not line.startswith(" ")).strip()
    text = without_url_secrets(text[: 4 * _MAX_TEXT])[:_MAX_TEXT]
    return text.encode(errors="backslashreplace").decode()


def without_url_secrets(text: str) -> str:
    return _URL_SECRETS.sub("***", text)
