"""JSON Schema's regular expressions, matched in linear time.

The standard's dialect is ECMA-262 in Unicode mode. The engine is Rust's `regex`, which pydantic ships. The
two read `\\d`, `\\w`, `\\s`, `\\b`, `.` and some punctuation differently, so a pattern is translated first.
A few spellings of Python's that are errors in ECMA-262 have their Python meaning.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from forerun.errors import InvalidInput

_WHITE_SPACE = r"\t-\r\p{Zs}\x{2028}\x{2029}\x{FEFF}"
_SETS = {"d": "0-9", "w": "0-9A-Za-z_", "s": _WHITE_SPACE}
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "0": 0, "b": 8}
_ANYTHING = r"\x{0}-\x{10FFFF}"
_SPELLED_OTHERWISE = {".": r"[^\n\r\x{2028}\x{2029}]", r"\b": r"(?-u:\b)", r"\B": r"(?-u:\B)"}
_PYTHONS_ANCHORS = {r"\A": "^", r"\Z": "$"}
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPE = r"""\\(?: u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2} | u[0-9a-fA-F]{4}
    | u\{[0-9a-fA-F]{1,6}\} | x[0-9a-fA-F]{2} | c[a-zA-Z] | [pP]\{[\w=]+\} | .? )"""
_IN_A_CLASS = re.compile(rf"{_ESCAPE} | .", re.VERBOSE | re.DOTALL)
_TOKEN = re.compile(
    rf"""(?P<members> \[ (?: [^\]\\] | \\. )*+ \]? )
    | (?P<repeat> (?: [*+?]
        | \{{ (?P<least> [0-9]{{1,9}} | (?=,[0-9]) ) (?: , (?P<most>[0-9]{{0,9}}) )? \}} ) \?? )
    | (?P<lookaround> \(\?<?[=!] )
    | (?P<group> \( (?: \?: | \?P?<[\w$]+> | (?!\?) ) )
    | (?P<flags> \(\? )
    | {_ESCAPE} | .""",
    re.VERBOSE | re.DOTALL,
)


class Pattern(NamedTuple):
    """A schema's compiled regular expression."""

    is_found_in: Callable[[str], bool]
    weight: int  # about how many steps the engine may need for each character


MATCHES_ANYTHING = Pattern(lambda text: True, 0)


@lru_cache(maxsize=256)
def compile_pattern(source: str) -> Pattern:
    """Raises `InvalidInput` for one that is malformed, or that only backtracking can match."""
    from pydantic_core import SchemaError

    try:
        return _compile(*_translate(source))
    except (ValueError, SchemaError) as error:
        why = str(error).splitlines()[-1].strip().removeprefix("error: ")
        if "size limit" in why:
            why = "it is past the engine's size limit. Use maxLength in place of a large count"
        raise InvalidInput(f"the pattern {source[:200]!r} is not valid: {why}") from None


@lru_cache(maxsize=256)
def pydantic_pattern(source: str) -> Pattern:
    """A pattern as pydantic reads it. One that needs backtracking is left to pydantic, and matches here."""
    from pydantic_core import SchemaError

    try:
        return _compile(source, weight=1)
    except SchemaError:
        return MATCHES_ANYTHING


def _compile(source: str, weight: int) -> Pattern:
    from pydantic_core import SchemaValidator, core_schema

    matcher = SchemaValidator(core_schema.str_schema(pattern=source, regex_engine="rust-regex"))

    def is_found_in(text: str) -> bool:
        # Rust's strings can't hold a lone surrogate.
        return matcher.isinstance_python(text if text.isascii() else _SURROGATE.sub("\ufffd", text))

    return Pattern(is_found_in, weight)


def _translate(source: str) -> tuple[str, int]:
    parts: list[str] = []
    weights = [[0]]  # of each item so far, in each open group
    repeatable = False
    for token in _TOKEN.finditer(source):
        text, kind = _PYTHONS_ANCHORS.get(token[0], token[0]), token.lastgroup
        if kind == "lookaround":
            raise ValueError("look-ahead and look-behind can't be matched in linear time. Use allOf or not")
        if kind == "flags":
            raise ValueError("JSON Schema's patterns have no flags, and no other group that begins with (?")
        if kind == "repeat":
            if not repeatable:
                raise ValueError(f"{text!r} has nothing to repeat")
            weights[-1][-1] *= max(int(token["most"] or token["least"] or 1), 1)
            text = text.replace("{,", "{0,")
        elif kind == "group":
            text = "(?:"
            weights.append([0])
        elif text == ")" and len(weights) > 1:
            inside = sum(weights.pop())
            weights[-1].append(inside)
        else:
            text = _class(text) if kind == "members" else _single(text)
            weights[-1].append(1)
        parts.append(text)
        repeatable = kind not in ("repeat", "group") and text not in ("|", "^", "$")
    return "".join(parts), sum(weights[0])


def _single(text: str) -> str:
    if text in "|^$)":
        return text
    if text in _SPELLED_OTHERWISE:
        return _SPELLED_OTHERWISE[text]
    member = _member(text)
    return member if isinstance(member, str) else _range(member, member)


def _class(text: str) -> str:
    negated = text.startswith("[^")
    tokens = _IN_A_CLASS.findall(text, 1 + negated)
    if not tokens or tokens.pop() != "]":
        raise ValueError("a [ is never closed")
    parts, at = [], 0
    while at < len(tokens):
        low = high = _member(tokens[at])
        if isinstance(low, int) and at + 2 < len(tokens) and tokens[at + 1] == "-":
            end = _member(tokens[at + 2])
            if isinstance(end, int):
                high, at = end, at + 2
        parts.append(_range(low, high) if isinstance(low, int) and isinstance(high, int) else str(low))
        at += 1
    return f"[{'^' * negated}{''.join(parts) or f'[^{_ANYTHING}]'}]"


def _member(text: str) -> int | str:
    """A character's code, or a set of characters in the engine's syntax."""
    if not text.startswith("\\"):
        return ord(text)
    letter, rest = text[1:2], text[2:]
    if letter.lower() in _SETS:
        return f"[{'^' * letter.isupper()}{_SETS[letter.lower()]}]"
    if letter in _CONTROLS:
        return _CONTROLS[letter]
    if rest:
        if letter in "pP":
            return text
        if letter == "c":
            return ord(rest) % 32
        if "\\" in rest:
            return ord(bytes.fromhex(rest.replace("\\u", "")).decode("utf-16-be"))
        return int(rest.strip("{}"), 16)
    if letter.isdigit() or letter == "k":
        raise ValueError("a back-reference can't be matched in linear time")
    if not letter or (letter.isascii() and letter.isalpha()):
        raise ValueError(f"{text} means nothing in JSON Schema's patterns")
    return ord(letter)


def _range(low: int, high: int) -> str:
    """The engine knows no surrogates, so a range ends just short of them."""
    if low > high:
        raise ValueError("a range is out of order")
    low, high = (0xE000 if 0xD800 <= low <= 0xDFFF else low), (0xD7FF if 0xD800 <= high <= 0xDFFF else high)
    return rf"[\x{{{low:X}}}-\x{{{high:X}}}]" if low <= high else f"[^{_ANYTHING}]"
