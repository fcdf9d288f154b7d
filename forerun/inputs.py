"""Reads the JSON, durations, times and attributes that a command or a request is given."""

import json
import math
import re
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from forerun.errors import InvalidInput
from forerun.storage.codec.long_floats import LongFloat, is_long, is_padded

_SECONDS_IN = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}


def finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text[:40]} is too large for a float")
    return number


def with_all_digits(text: str) -> float:
    """For an answer, whose type isn't known yet."""
    number = finite(text)
    return LongFloat(text) if is_padded(text) or is_long(number, text) else number


def in_a_message(text: str) -> float:
    """The same for a message. A plain float costs far less to store, and does for 20.0: see decimals.py."""
    return number if text.endswith(".0") and repr(number := float(text)) == text else with_all_digits(text)


def read_json(word: str, number: Callable[[str], float] = finite) -> Any:
    """`word` is JSON, `@FILE`, or `-` for standard input."""
    if not names_a_source(word):
        advice = """ (text needs double quotes inside the shell's: '"yes"')"""
        return parse_json(word, "the value", number, advice)
    if word == "-":
        return parse_json(sys.stdin.buffer.read() if sys.stdin else b"", "standard input", number)
    try:
        return parse_json(Path(word[1:]).read_bytes(), word[1:], number)
    except OSError as error:
        raise InvalidInput(f"{word[1:] or word} can't be read: {error.strerror}") from None


def names_a_source(word: str) -> bool:
    return word == "-" or word.startswith("@")


def parse_json(
    source: str | bytes, what: str, number: Callable[[str], float] = finite, advice: str = ""
) -> Any:
    try:
        # Given bytes, this reads UTF-8, UTF-16 and UTF-32, with or without a byte order mark.
        return json.loads(
            source, parse_float=number, parse_constant=_refuse_constant, object_pairs_hook=_unique_keys
        )
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{what} is not UTF-8 or UTF-16 at byte {error.start}. Save it as UTF-8") from None
    except json.JSONDecodeError as error:
        found = repr(rest) if (rest := error.doc[error.pos : error.pos + 20]) else "its end"
        reason = f"{error}, at {found}" if error.doc.strip() else "it is empty"
        raise InvalidInput(f"{what} is not JSON: {reason}{advice}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{what} is refused: {error}") from None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is no JSON number")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"an object has the key {key!r} twice")
        found[key] = value
    return found


def read_duration(word: str) -> float:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", word):
        return float(match[1]) * _SECONDS_IN[match[2]]
    raise InvalidInput(f"a duration is a number and s, m, h, d or w, such as 30d: got {word!r}")


def read_time(word: str, zone: ZoneInfo | None = None) -> float:
    """A date or time, a duration ago, or seconds since the epoch. Times are local unless a zone is given."""
    with suppress(InvalidInput):
        return time.time() - read_duration(word)
    if re.fullmatch(r"\d{9,12}(\.\d+)?", word):  # Eight digits are a date.
        return float(word)
    try:
        given = datetime.fromisoformat(word)
        return given.replace(tzinfo=given.tzinfo or zone).timestamp()
    except (ValueError, OverflowError):
        forms = "2027-01-31, 2027-01-31T09:00Z, a duration ago such as 2h, or seconds since the epoch"
        raise InvalidInput(f"a time is {forms}: got {word!r}") from None


def read_time_in(word: str, zone: str) -> datetime:
    """As `read_time`, for a time that is in this zone unless it has an offset."""
    seconds = read_time(word, ZoneInfo(zone))
    try:
        return datetime.fromtimestamp(seconds, ZoneInfo(zone))
    except (ValueError, OverflowError, OSError):
        raise InvalidInput(f"the time {word!r} is out of range") from None


def read_pairs(words: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise InvalidInput(f"an attribute is NAME=VALUE: got {word!r}")
        if pairs.setdefault(name, value) != value:
            raise InvalidInput(f"the attribute {name!r} is given twice, and a run has one value for it")
    return pairs
