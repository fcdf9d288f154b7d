"""The commands that write to a run. They start no engine, and need none."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from forerun.cli import bulk
from forerun.cli.common import Invocation, command
from forerun.cli.conversations import start_option
from forerun.cli.loading import load_workflow
from forerun.cli.terminal import line
from forerun.client import runs
from forerun.client.operations import accepted
from forerun.client.runs import Run
from forerun.inputs import in_a_message, read_json, with_all_digits
from forerun.storage.admin import queries
from forerun.storage.log.store import Store
from forerun.storage.model.requests import Cancel
from forerun.views import reports

_run_argument = click.argument("run_id", metavar="RUN")
_CANCELS_A_COMMIT = 200
_PENDING = "Stored, but the verdict is pending: the run's own code has yet to validate it, and may refuse it."


@command
@click.argument("words", metavar="[RUN NAME] JSON", nargs=-1)
@click.option(
    "--token", metavar="TOKEN", help="Send to the hook that holds this token, in place of RUN NAME."
)
@click.option("--key", metavar="KEY", help="A message with a repeated key is stored once.")
@start_option
def send(
    cli: Invocation, words: Sequence[str], token: str | None, key: str | None, target: str | None
) -> None:
    """Sends a message to a hook.

    JSON is a value, @FILE, or - for standard input.
    """
    if len(words) != (3 if token is None else 1) or (token is not None and target is not None):
        raise click.UsageError("Give RUN NAME JSON, or --token TOKEN JSON.", click.get_current_context())
    payload = read_json(words[-1], in_a_message)
    if token is None and target is None:
        _write(cli, words[0], lambda run: run.send(words[1], payload, key), "Sent to")
        return
    with cli.client() as client:
        if token is None:
            verdict = load_workflow(target or "").options(id=words[0]).send(words[1], payload, key)
        else:
            verdict = runs.send(token, payload, key)
        if verdict == "pending":
            cli.print({"sent": True, "pending": True}, _PENDING)
        else:
            cli.print({"sent": True}, "Sent.")
        cli.warn_if_no_engine(client)


@command
@_run_argument
@click.argument("suspension")
@click.argument("word", metavar="JSON")
def answer(cli: Invocation, run_id: str, suspension: str, word: str) -> None:
    """Answers a suspension, if the value fits its schema.

    JSON is a value, @FILE, or - for standard input.
    """
    value = read_json(word, with_all_digits)
    _write(cli, run_id, lambda run: run.answer(suspension, value), "Answered")


@command
@_run_argument
@click.option("--only", metavar="ID", help="End just this sleep, or this step's delay. `stall` ends none.")
def wake(cli: Invocation, run_id: str, only: str | None) -> None:
    """Ends a run's sleeps and retry delays. A stalled run is tried again."""
    _write(cli, run_id, lambda run: run.wake_up(only), "Woke")


@command
@click.argument("run_id", metavar="[RUN]", required=False)
@bulk.with_options()
def cancel(cli: Invocation, run_id: str | None, **options: Any) -> None:
    """Raises CancelledError in runs. Their clean-up steps still run."""
    selection = bulk.Selection(run_id, **options)
    if run_id is not None and selection.is_plain:
        _write(cli, run_id, lambda run: run.cancel(), "Asked to cancel")
        return

    def cancel_some(ids: Sequence[str]) -> bulk.Refusals:
        if selection.dry_run:
            return {}
        outcomes = dict(zip(ids, client.access.call(Store.perform, [*map(Cancel, ids)]), strict=True))
        return bulk.one_by_one(lambda id: accepted(outcomes[id]))(ids)

    with cli.client() as client:
        action = bulk.Action("cancel", "Asked to cancel", bulk.UNFINISHED, cancel_some, _CANCELS_A_COMMIT)
        bulk.change(cli, client, selection, action)


@command
@_run_argument
def kill(cli: Invocation, run_id: str) -> None:
    """Ends a run at once, with no clean-up."""
    _write(cli, run_id, lambda run: run.kill(), "Killed")


def _write(cli: Invocation, run_id: str, write: Callable[[Run[Any]], object], did: str) -> None:
    with cli.client() as client:
        run = runs.get_run(run_id)
        before = client.access.call(queries.get_run, run_id)
        is_pending = write(run) == "pending"
        after = client.access.call(queries.get_run, run_id)
        unchanged = f"Nothing changed: the run {line(run_id)} has ended already, as {after.status}."
        if is_pending:
            cli.print({**reports.summary(after), "pending": True}, _PENDING)
        else:
            cli.print(reports.summary(after), unchanged if before.outcome else f"{did} {line(run_id)}.")
        if not after.outcome:
            cli.warn_if_no_engine(client)
