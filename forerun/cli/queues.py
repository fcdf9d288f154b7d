"""`queues`: what each has admitted and keeps waiting, and pausing one."""

import click

from forerun.cli.common import Invocation, command
from forerun.cli.reading import read_store
from forerun.cli.terminal import line, note, table
from forerun.client.queues import Queue
from forerun.views import queues as views
from forerun.views.shapes import QueueState


@command
@click.argument("action", type=click.Choice(["list", "pause", "resume"]), default="list")
@click.argument("name", required=False)
def queues(cli: Invocation, action: str, name: str | None) -> None:
    """Lists queues, or pauses or resumes one."""
    if (action == "list") != (name is None):
        raise click.UsageError("Give a NAME with pause or resume only.", click.get_current_context())
    if name is None:
        rows = read_store(cli, lambda store: views.listing(store, 2**31 - 1), list[QueueState]())
        head = "QUEUE", "STATE", "RUNNING", "WAITING", "LIMITS"
        cli.print(rows, lambda: table([head, *map(_cells, rows)]) if rows else "No queues.")
        return
    with cli.client() as client:
        client.access.call(views.state, name)  # A typing error must not pass for a pause.
        getattr(Queue(name), action)()
        cli.print(state := client.access.call(views.state, name), f"{action.title()}d {line(name)}.")
        if action == "pause" and state["running"]:
            note(f"What it has admitted goes on: {state['running']:,} now.")
        elif action == "resume":
            cli.warn_if_no_engine(client)


def _cells(row: QueueState) -> tuple[str, ...]:
    counts = f"{row['running']:,}", f"{row['waiting']:,}"
    return line(row["name"]), "paused" if row["paused"] else "open", *counts, views.limits_in_words(row)
