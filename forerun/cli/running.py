"""`forerun run`."""

import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from typing import Any

import click

from forerun import inputs
from forerun.cli import layout
from forerun.cli.arguments import read_arguments
from forerun.cli.common import EXIT_BY_STATUS, Exit, Invocation, address_option, command
from forerun.cli.follow import POLL_SECONDS, Follower, Progress
from forerun.cli.loading import load_workflow
from forerun.cli.terminal import block, line, note, value
from forerun.client.runs import Run
from forerun.errors import RunCancelled, RunFailed, RunStalled, WaitTimeout
from forerun.storage.admin import browse, queries
from forerun.storage.log.store import Store
from forerun.storage.model.rows import RunRow
from forerun.views import reports
from forerun.views.shapes import RunOutcome


@command
@click.argument("target", metavar="FILE.py:NAME")
@click.argument("words", metavar="[ARG]...", nargs=-1)
@click.option("--id", metavar="ID", help="The run's id. If that run exists, this goes on with it.")
@click.option("--detach", is_flag=True, help="Print the run's id once it is stored, and don't wait.")
@click.option("--attribute", "pairs", metavar="NAME=VALUE", multiple=True, help="Set a searchable attribute.")
@address_option
def run(
    cli: Invocation,
    target: str,
    words: Sequence[str],
    id: str | None,
    detach: bool,
    pairs: Sequence[str],
    address: str | None,
) -> None:
    """Starts a workflow and prints its result.

    Each ARG is read by its parameter's annotation: as text, JSON, @FILE, or - for standard input.
    NAME=VALUE gives an argument by name.
    """
    # A private Ray would end with this command, so a detached run is left to the next engine.
    start_engine = not detach or bool(address or os.environ.get("RAY_ADDRESS"))
    # What the user's code prints must not mix with the result.
    with redirect_stdout(sys.stderr), cli.client(address, start_engine) as client:
        workflow = load_workflow(target)
        workflow = workflow if id is None else workflow.options(id=id)
        workflow = workflow.options(attributes=inputs.read_pairs(pairs)) if pairs else workflow
        bound = read_arguments(workflow, words)
        handle, ended = None, None
        try:
            if start_engine and sys.stderr.isatty():
                note(f"Starting {line(workflow.name)}")  # A new Ray takes some seconds to start.
            handle = workflow.start(*bound.args, **bound.kwargs)
            if detach:
                cli.warn_if_no_engine(client)
            else:
                note(f"Run {line(handle.id)}")
                ended = _wait(cli, client.access.open(), handle)
        except KeyboardInterrupt:
            note(_how_to_go_on(cli, handle, (target, *words), address))
            sys.exit(Exit.INTERRUPTED)
        store = client.access.open()
        outcome = reports.outcome(store, ended or queries.get_run(store, handle.id))
    if detach:
        cli.print(outcome, line(handle.id))
    else:
        _report(cli, outcome)


def _wait(cli: Invocation, store: Store, handle: Run[Any]) -> RunRow:
    """Returns the run's row once it has ended or stalled, also if its id has gone on to a new run by then."""
    progress = Progress(follower := Follower(store, handle.id), cli.hints)
    generation = follower.run.generation
    try:
        with suppress(RunFailed, RunCancelled, RunStalled):
            while follower.run.generation == generation:
                with suppress(WaitTimeout):
                    handle.result(timeout=POLL_SECONDS)
                    break
                progress.update()
    finally:
        progress.clear()
    return browse.run_of(store, handle.id, generation)


def _how_to_go_on(cli: Invocation, handle: Run[Any] | None, words: Sequence[str], address: str | None) -> str:
    if handle is None:
        return f"Stopped while starting. To see whether the run was stored: {cli.hints.command('ls')}"
    options = ("--id", handle.id, *(("--address", address) if address else ()))
    return (
        f"Stopped. The run is stored, with all that it has done.\n"
        f"To go on:  {cli.hints.command('run', *words, options=options)}\n"
        f"To cancel: {cli.hints.command('cancel', handle.id)}"
    )


def _report(cli: Invocation, outcome: RunOutcome) -> None:
    result, status = outcome["result"], outcome["status"]
    if status == "completed":
        return cli.print(
            outcome, lambda: block(result) if isinstance(result, str) else value(result, indent=2)
        )
    cli.print(outcome, "")
    if outcome["error"]:
        note(layout.error(outcome["error"]))
    reason = f" ({line(outcome['detail'])})" if outcome["detail"] else ""
    verb = {"failed": "failed", "cancelled": "was cancelled"}.get(status, "is stalled")
    note(f"error: the run {verb}{reason}. See: {cli.hints.command('show', outcome['id'])}")
    sys.exit(EXIT_BY_STATUS.get(status, Exit.STALLED))
