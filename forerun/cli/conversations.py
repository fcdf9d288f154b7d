"""`forerun call` and `forerun state`."""

import sys
from contextlib import redirect_stdout
from typing import Any

import click

from forerun import inputs
from forerun.cli.common import Invocation, address_option, command
from forerun.cli.loading import load_workflow
from forerun.cli.terminal import block, note, value
from forerun.client.runs import get_run
from forerun.storage.codec.json_view import to_json
from forerun.storage.codec.values import encode
from forerun.views import reports

start_option = click.option(
    "--start", "target", metavar="FILE.py:NAME", help="Start this workflow if no run of that id is open."
)


@command
@click.argument("run_id", metavar="RUN")
@click.argument("name")
@click.argument("word", metavar="JSON")
@start_option
@click.option("--key", metavar="KEY", help="A call with a repeated key gets the first one's reply.")
@click.option("--timeout", metavar="DURATION", help="How long to wait, such as 30s. Default: for ever.")
@address_option
def call(
    cli: Invocation,
    run_id: str,
    name: str,
    word: str,
    target: str | None,
    key: str | None,
    timeout: str | None,
    address: str | None,
) -> None:
    """Sends a message to a hook, and prints the reply. Only with --start does it start an engine.

    JSON is a value, @FILE, or - for standard input.
    """
    payload = inputs.read_json(word, inputs.in_a_message)
    seconds = None if timeout is None else inputs.read_duration(timeout)
    # What the user's code prints must not mix with the reply.
    with redirect_stdout(sys.stderr), cli.client(address, start_engine=target is not None) as client:
        recipient = get_run(run_id) if target is None else load_workflow(target).options(id=run_id)
        if target is None and client.access.call(reports.engine) is None:
            note(f"No engine is running, and a new reply needs one: {cli.hints.command('up')}")
        reply = recipient.call(name, payload, key, seconds)
    _print(cli, "reply", reply)


@command
@click.argument("run_id", metavar="RUN")
def state(cli: Invocation, run_id: str) -> None:
    """Prints the latest value that a run has given to set_state."""
    with cli.client():
        _print(cli, "state", get_run(run_id).state())


def _print(cli: Invocation, what: str, found: Any) -> None:
    shown = to_json(encode(found))
    cli.print({what: shown}, lambda: block(shown) if isinstance(shown, str) else value(shown, indent=2))
