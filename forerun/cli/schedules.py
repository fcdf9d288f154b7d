"""`schedules`: listing and changing them, and starting their runs by hand."""

import click
import msgspec

from forerun.cli.common import Invocation, command
from forerun.cli.terminal import line, note, table
from forerun.client.schedules import get_schedule, list_schedules
from forerun.inputs import read_time_in
from forerun.storage.admin import queries
from forerun.views import reports
from forerun.views.shapes import Json

_ACTIONS = ["list", "pause", "resume", "delete", "trigger", "backfill"]


@command
@click.argument("action", type=click.Choice(_ACTIONS), default="list")
@click.argument("id", required=False)
@click.option("--start", metavar="TIME", help="With backfill: a time in the schedule's zone, or such as 7d.")
@click.option("--end", metavar="TIME", help="With backfill: the last time to include. Default: now.")
@click.option("--key", metavar="KEY", help="With trigger: a repeat with the same key starts nothing.")
def schedules(
    cli: Invocation, action: str, id: str | None, start: str | None, end: str | None, key: str | None
) -> None:
    """Lists or changes schedules, or starts one's runs now or for past ticks."""
    for is_wrong, usage in (
        ((action == "list") != (id is None), "Give an ID with every action but list."),
        ((action == "backfill") != (start is not None), "Give --start with backfill, and only with that."),
        (action != "backfill" and end is not None, "Give --end with backfill only."),
        (action != "trigger" and key is not None, "Give --key with trigger only."),
    ):
        if is_wrong:
            raise click.UsageError(usage, click.get_current_context())
    with cli.client() as client:
        if cli.names_store:
            client.access.open(create=False)
        if id is None:
            rows = [msgspec.to_builtins(each.describe()) for each in list_schedules()]
            cli.print(rows, lambda: _table(rows))
            return
        schedule = get_schedule(id)
        if action == "trigger":
            run = schedule.trigger(key)
            cli.print(reports.summary(client.access.call(queries.get_run, run.id)), line(run.id))
            cli.warn_if_no_engine(client)
        elif start is not None:
            zone = schedule.describe().tz
            runs = schedule.backfill(read_time_in(start, zone), read_time_in(end or "0s", zone))
            cli.print({"runs": [run.id for run in runs]}, "\n".join(line(run.id) for run in runs))
            if runs:
                cli.warn_if_no_engine(client)
            else:
                note(
                    "The schedule has no past tick in that range, or their runs have been pruned or deleted."
                )
        else:
            getattr(schedule, action)()
            state = {"id": id, "deleted": True} if action == "delete" else schedule.describe()
            cli.print(msgspec.to_builtins(state), f"{action.title()}d {line(id)}.")


def _table(rows: list[Json]) -> str:
    cells = [
        (
            *(line(row[name]) for name in ("id", "workflow", "cron", "tz")),
            "paused" if row["paused"] else row["next_tick"] or "never",
            line(row["last_run"] or ""),
            str(row["skipped"]),
        )
        for row in rows
    ]
    return (
        table([("ID", "WORKFLOW", "CRON", "ZONE", "NEXT", "LAST RUN", "SKIPPED"), *cells])
        if rows
        else "No schedules."
    )
