"""Repair: `retry`, `fork` and `upgrade`."""

from collections.abc import Sequence
from typing import Any

import click

from forerun.cli import bulk
from forerun.cli.common import Invocation, command
from forerun.cli.loading import load_workflow
from forerun.cli.terminal import line, note
from forerun.client import repair
from forerun.client.runs import Run, get_run
from forerun.storage.admin import queries
from forerun.views import reports

_force_option = click.option("--force", is_flag=True, help="Go on although that is refused as unsafe.")


@command
@click.argument("run_id", metavar="[RUN]", required=False)
@_force_option
@bulk.with_options()
def retry(cli: Invocation, run_id: str | None, force: bool, **options: Any) -> None:
    """Lets failed or cancelled runs go on in place. Completed steps don't run again."""
    selection = bulk.Selection(run_id, **options)

    def retry_one(id: str) -> None:
        if selection.dry_run:
            repair.check_retry(client, id, force)
        else:
            Run[Any](id).retry(force=force)

    with cli.client() as client:
        if run_id is not None and selection.is_plain:
            before = get_run(run_id).status()
            retry_one(run_id)
            run = reports.summary(client.access.call(queries.get_run, run_id))
            unchanged = f"Nothing changed: the run {line(run_id)} is {before}."
            cli.print(run, f"Retried {line(run_id)}." if before in repair.REPAIRABLE else unchanged)
            if not run["ended_at"]:
                cli.warn_if_no_engine(client)
            return
        # Someone meant those runs to stop, so filters bring them back only if they ask for them.
        statuses = repair.REPAIRABLE if run_id is not None or "status" in selection.filters else ("failed",)
        bulk.change(
            cli, client, selection, bulk.Action("retry", "Retried", statuses, bulk.one_by_one(retry_one))
        )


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
@_force_option
def fork(
    cli: Invocation,
    run_id: str | None,
    from_step: str | None,
    target: str | None,
    id: str | None,
    failed: bool,
    limit: int | None,
    force: bool,
) -> None:
    """Starts a run that keeps another's earlier results.

    It prints the new run's id.
    """
    with cli.client() as client:
        if failed and target and not (run_id or from_step or id):
            forks = load_workflow(target).fork_failed(limit, force=force)
        elif run_id and not (failed or limit):
            workflow = load_workflow(target) if target else None
            forks = [get_run(run_id).fork(from_step, workflow=workflow, id=id, force=force)]
        else:
            usage = "Give RUN, or --failed with --workflow and at most --limit."
            raise click.UsageError(usage, click.get_current_context())
        made = [reports.summary(client.access.call(queries.get_run, run.id)) for run in forks]
        cli.print(made if failed else made[0], "\n".join(line(run.id) for run in forks))
        if forks:
            cli.warn_if_no_engine(client)
        else:
            note("There is no failed run of that workflow to fork.")


@command
@click.argument("words", metavar="[RUN] FILE.py:NAME", nargs=-1)
@click.option(
    "--no-check-arguments", is_flag=True, help="Keep steps' results although their arguments differ."
)
@bulk.with_options()
def upgrade(cli: Invocation, words: Sequence[str], no_check_arguments: bool, **options: Any) -> None:
    """Moves unfinished runs and their children to other code. Their logs must replay there.

    Filters take only that workflow's runs, unless --workflow names another.
    """
    if len(words) not in (1, 2):
        raise click.UsageError("Give RUN or filters, and FILE.py:NAME.", click.get_current_context())
    selection, check = bulk.Selection(words[0] if words[1:] else None, **options), not no_check_arguments

    def upgrade_one(id: str) -> None:
        if selection.dry_run:
            repair.check_upgrade(client, id, workflow, check)
        else:
            Run[Any](id).upgrade(workflow, check_arguments=check)

    with cli.client() as client:
        workflow = load_workflow(words[-1])
        if selection.is_plain:
            upgrade_one(get_run(words[0]).id)
            run = reports.summary(client.access.call(queries.get_run, words[0]))
            cli.print(run, f"Moved {line(words[0])} to the code version {line(run['version'])}.")
            cli.warn_if_no_engine(client)
            return
        selection.filters.setdefault("workflow", workflow.full_name)
        action = bulk.Action("upgrade", "Upgraded", bulk.UNFINISHED, bulk.one_by_one(upgrade_one))
        bulk.change(cli, client, selection, action)
