"""`routes`: the health of each candidate."""

import time
from typing import Any

from forerun.cli.common import Call, command
from forerun.cli.terminal import line, relative, table
from forerun.storage.routes import all_routes


@command
def routes(call: Call) -> None:
    """Lists each route's candidates, with their circuits and cooldowns."""
    with call.reading() as store:
        saved = all_routes(store)
    now = time.time()
    rows = [
        {"route": route, "key": key, "state": _state(health, now), **health}
        for route, keys in saved.items()
        for key, health in keys.items()
    ]
    head = "ROUTE", "CANDIDATE", "STATE", "FAILURES", "BACK AT"
    call.print(
        rows, table([head, *(_cells(row, now) for row in rows)]) if rows else "No route has been used."
    )


def _state(health: dict[str, Any], now: float) -> str:
    if (health["open_until"] or 0) > now:
        return "open"
    if (health["cooldown_until"] or 0) > now:
        return "cooling"
    return "half-open" if health["open_until"] else "failing" if health["streak"] else "healthy"


def _cells(row: dict[str, Any], now: float) -> tuple[str, ...]:
    failures = ", ".join(f"{count} {kind}" for kind, count in row["kind_failures"].items())
    back = max(row["open_until"] or 0, row["cooldown_until"] or 0)
    return (
        line(row["route"]),
        line(row["key"]),
        row["state"],
        line(failures),
        relative(back) if back > now else "",
    )
