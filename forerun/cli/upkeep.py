"""Repair and housekeeping: `retry`, `fork`, `upgrade` and `schedules`."""

import click
import msgspec

from forerun import views
from forerun.cli.common import Call, command
from forerun.cli.loading import load_workflow
from forerun.cli.terminal import line, note, table
from forerun.client.runs import get_run
from forerun.client.schedules import get_schedule, list_schedules
from forerun.storage import queries
from forerun.timeline import Json


@command
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--from-step", metavar="STEP", help="The first step to run again. Default: the failed one.")
@click.option(
    "--workflow", "target", metavar="FILE.py:NAME", help="The code to go on with. Default: its own."
)
@click.option("--id", metavar="ID", help="The new run's id.")
@click.option(
    "--failed", is_flag=True, help="In place of RUN: every failed run of --workflow not yet forked."
)
@click.option("--limit", type=click.IntRange(1), metavar="N", help="With --failed: only the oldest N.")
def fork(
    call: Call,
    run_id: str | None,
    from_step: str | None,
    target: str | None,
    id: str | None,
    failed: bool,
    limit: int | None,
) -> None:
    """Starts a run that keeps another's earlier results.

    It prints the new run's id.
    """
    with call.client() as client:
        if failed and target and not (run_id or from_step or id):
            forks = load_workflow(target).fork_failed(limit)
        elif run_id and not (failed or limit):
            workflow = load_workflow(target) if target else None
            forks = [get_run(run_id).fork(from_step, workflow=workflow, id=id)]
        else:
            usage = "Give RUN, or --failed with --workflow and at most --limit."
            raise click.UsageError(usage, click.get_current_context())
        made = [views.summary(client.access.call(queries.get_run, run.id)) for run in forks]
        call.print(made if failed else made[0], "\n".join(line(run.id) for run in forks))
        if forks:
            call.warn_if_no_engine(client)
        else:
            note("There is no failed run of that workflow to fork.")


@command
@click.argument("run_id", metavar="RUN")
@click.argument("target", metavar="FILE.py:NAME")
def upgrade(call: Call, run_id: str, target: str) -> None:
    """Moves an unfinished run to other code. Its log must replay there."""
    with call.client() as client:
        get_run(run_id).upgrade(load_workflow(target))
        run = views.summary(client.access.call(queries.get_run, run_id))
        call.print(run, f"Moved {line(run_id)} to the code version {line(run['version'])}.")
        call.warn_if_no_engine(client)


@command
@click.argument("action", type=click.Choice(["list", "pause", "resume", "delete"]), default="list")
@click.argument("id", required=False)
def schedules(call: Call, action: str, id: str | None) -> None:
    """Lists schedules, or pauses, resumes or deletes one."""
    if (action == "list") != (id is None):
        raise click.UsageError("Give an ID with pause, resume or delete only.", click.get_current_context())
    with call.client() as client:
        if call.names_store:
            client.access.open(create=False)
        if id is None:
            rows = [msgspec.to_builtins(each.describe()) for each in list_schedules()]
            call.print(rows, lambda: _schedule_table(rows))
            return
        schedule = get_schedule(id)
        getattr(schedule, action)()
        state = (
            {"id": id, "deleted": True} if action == "delete" else msgspec.to_builtins(schedule.describe())
        )
        call.print(state, f"{action.title()}d {line(id)}.")


def _schedule_table(rows: list[Json]) -> str:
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
