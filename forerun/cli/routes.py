"""`routes`: the health of each candidate."""

import time

from forerun.cli.common import Invocation, command
from forerun.cli.terminal import line, relative, table
from forerun.views import reports
from forerun.views.shapes import CandidateHealth


@command
def routes(cli: Invocation) -> None:
    """Lists the circuits and cooldowns of routes' candidates."""
    with cli.reading() as store:
        rows = reports.routes(store)
    now = time.time()
    head = "ROUTE", "CANDIDATE", "STATE", "FAILURES", "BACK AT"
    cli.print(rows, table([head, *(_cells(row, now) for row in rows)]) if rows else "No route has been used.")


def _cells(row: CandidateHealth, now: float) -> tuple[str, ...]:
    failures = ", ".join(f"{count} {kind}" for kind, count in row["kind_failures"].items())
    back = max(row["open_until"] or 0, row["cooldown_until"] or 0)
    return (
        line(row["route"]),
        line(row["key"]),
        row["state"],
        line(failures),
        relative(back) if back > now else "",
    )
