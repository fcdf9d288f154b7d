"""The keys that a user gives. They are in no message, and in no pickle but Ray's own."""

import hmac
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from forerun.errors import InvalidInput

VARIABLE = "FORERUN_KEY"
_SHORTEST = 32
_FORM = (
    f"must be a random string of at least {_SHORTEST} ASCII characters, such as `openssl rand -hex 32` "
    "prints, or several with the newest first"
)


@dataclass(frozen=True)
class Keys:
    """A program's encryption keys. The newest encrypts, and all of them decrypt."""

    secrets: tuple[bytes, ...] = field(repr=False)  # the newest first

    def disguise(self, version: str) -> str:
        """Keys a code version's digest. Versions are stored unencrypted, and a plain one would confirm a
        guess at the code.
        """
        return hmac.digest(self.secrets[0], f"version {version}".encode(), "sha256").hex()[: len(version)]

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled handle may end up in a file, so whoever loads it uses their own keys."""
        return chosen_keys, ()


def chosen_keys(key: str | Sequence[str] | None = None) -> Keys | None:
    """The argument, or else the variable. An empty one is refused, as it tends to be a missing secret."""
    given, name = (os.environ.get(VARIABLE), VARIABLE) if key is None else (key, "key")
    if given is None:
        return None
    texts: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not texts or not all(isinstance(each, str) and each.isascii() for each in texts):
        raise InvalidInput(f"{name} {_FORM}")
    secrets = [each.strip().encode() for each in ",".join(texts).split(",")]
    if min(map(len, secrets)) < _SHORTEST:
        raise InvalidInput(f"{name} {_FORM}")
    return Keys(tuple(secrets))
