"""How a refusal lists where a value is wrong: `$.lines[0]['unit price']: why`."""

import re
from collections.abc import Iterable
from itertools import islice

from forerun.errors import Faults
from forerun.storage.codec.exceptions import printable

FAULTS_SHOWN = 50
Path = Iterable[str | int]

_PLAIN_NAME = re.compile(r"[a-zA-Z][a-zA-Z0-9_]*")
_NAME_SHOWN = 255
_MESSAGE_SHOWN = 300


def json_path(path: Path) -> str:
    """Writes a path as in `$.items[0]`."""
    return "$" + "".join(map(_step, path))


def _step(key: str | int) -> str:
    if isinstance(key, int):
        return f"[{key}]"
    name = key[:_NAME_SHOWN]
    if _PLAIN_NAME.fullmatch(name):
        return f".{name}"
    escaped = name.replace("\\", "\\\\").replace("'", "\\'")
    return f"['{escaped}']"


def list_faults(faults: Iterable[tuple[Path, str]]) -> Faults:
    """The first few faults, with their paths and reasons as printable text."""
    shown = islice(faults, FAULTS_SHOWN)
    return tuple((printable(json_path(path)), printable(_shorten(why))) for path, why in shown)


def describe(faults: Faults) -> str:
    return "; ".join(f"{path}: {why}" for path, why in faults)


def _shorten(message: str) -> str:
    return message if len(message) <= _MESSAGE_SHOWN else f"{message[:99]}…{message[-200:]}"
