"""Text for a terminal. All that came from a user passes through `line`, `block` or `value`."""

import json
import re
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import click

# Controls, line separators, marks that reorder text, and lone surrogates.
UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {
    "completed": "green",
    "failed": "red",
    "stalled": "red",
    "retrying": "yellow",
    "suspended": "yellow",
    "running": "cyan",
}
_UNITS = (("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1))


def line(text: object, limit: int | None = None) -> str:
    """One line, with whatever a terminal would act on spelled out."""
    whole = str(text)
    shown = UNSAFE.sub(lambda match: ascii(match[0])[1:-1], whole[:limit])
    return shown if limit is None or max(len(whole), len(shown)) <= limit else f"{shown[: limit - 3]}..."


def block(text: str, indent: str = "") -> str:
    """As `line`, but keeps line breaks and tabs."""
    rows = re.split(r"\r?\n", text.rstrip("\r\n"))
    return "\n".join(indent + "\t".join(map(line, row.split("\t"))) for row in rows)


def value(data: Any, limit: int | None = None, indent: int | None = None) -> str:
    """JSON, with letters outside ASCII left readable."""
    text = json.dumps(data, ensure_ascii=False, indent=indent)
    text = UNSAFE.sub(lambda match: match[0] if match[0] == "\n" else json.dumps(match[0])[1:-1], text)
    return text if indent else line(text, limit)


def note(text: str) -> None:
    """Remarks go to standard error, so that standard output is only what was asked for."""
    click.echo(text, err=True)


def status(word: str) -> str:
    return click.style(word, fg=_COLOURS[word]) if word in _COLOURS else word


def span(seconds: float) -> str:
    for unit, size in _UNITS:
        if seconds >= size * (1 if unit == "s" else 2):
            return f"{seconds / size:.1f} {unit}"
    return f"{max(seconds, 0) * 1000:.0f} ms"


def moment(at: float) -> str:
    """Local time."""
    try:
        return datetime.fromtimestamp(at).isoformat(" ", "seconds")
    except (OverflowError, ValueError, OSError):
        return "the far future"


def relative(at: float) -> str:
    ahead = at - time.time()
    return f"{moment(at)} (in {span(ahead)})" if ahead > 0 else f"{moment(at)} ({span(-ahead)} ago)"


def table(rows: Iterable[Sequence[str]]) -> str:
    """Aligns cells that are safe already."""
    measured = [[(cell, len(click.unstyle(cell))) for cell in row] for row in rows]
    widths = [max(length for _, length in column) for column in zip(*measured, strict=True)]
    return "\n".join(
        "  ".join(
            cell + " " * (width - used) for (cell, used), width in zip(row, widths, strict=True)
        ).rstrip()
        for row in measured
    )
