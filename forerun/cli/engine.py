"""`forerun up` and `forerun down`."""

import os
import signal
import time
from contextlib import suppress
from itertools import pairwise
from typing import Any

import click
import psutil

from forerun import views
from forerun.cli.common import Call, address_option, command
from forerun.cli.inputs import read_duration, read_json
from forerun.cli.terminal import line, note
from forerun.client.client import Client
from forerun.storage.errors import EngineError, InvalidInput, StoreUnavailable
from forerun.storage.lease import Lease, live_lease, this_machine

_CHECK_SECONDS = 2.0
_STOP_SECONDS = 60.0


@command
@address_option
@click.option("--pool-size", type=int, metavar="N", help="The most run actors for one code version.")
@click.option("--log-actors", type=int, metavar="N", help="How many log actors, on PostgreSQL.")
@click.option("--idle-after", metavar="DURATION", help="An idle run actor ends after this long, such as 60s.")
@click.option("--stuck-after", metavar="DURATION", help="Code that blocks its actor this long is isolated.")
@click.option("--lease", metavar="DURATION", help="An actor that is silent for this long is replaced.")
@click.option("--add-nodes-after", metavar="DURATION", help="Ask for nodes when busy this long, or `never`.")
@click.option("--runtime-env", metavar="JSON", help="Ray's, for run actors. Also @FILE or -.")
@click.option("--no-dashboard", is_flag=True, help="Start a private Ray without its dashboard.")
def up(call: Call, address: str | None, no_dashboard: bool, **given: Any) -> None:
    """Starts an engine, unless the store has one.

    It resumes every unfinished run. On a cluster it outlives this command. On a private Ray it runs until
    Ctrl-C or `forerun down`. The settings are those of `fr.init`, with the same defaults.
    """
    settings = {name: _setting(name, word) for name, word in given.items() if word is not None}
    with call.client(address, start_engine=True, dashboard=not no_dashboard, **settings) as client:
        store = client.access.open()
        found = views.engine(store)
        client.start()
        if (engine := views.engine(store)) is None:
            raise EngineError("the engine ended as soon as it had started")
        where = f"on a private Ray, in process {engine['pid']}" if engine["private"] else "on the Ray cluster"
        text = f"The engine is running {'already ' if found else ''}{where}."
        ours = engine["pid"] == os.getpid()
        if found and settings:
            note(f"A running engine keeps its settings. To change them, first: {call.hints.command('down')}")
        with suppress(KeyboardInterrupt):
            if ours:
                signal.signal(signal.SIGTERM, signal.default_int_handler)
            call.print(engine, text + (f"\nDashboard: {line(url)}" if (url := engine["dashboard"]) else ""))
            if ours:
                note("Ctrl-C stops it.")
                _keep(client)
    if ours:
        note("Stopped. Unfinished runs go on when an engine next starts.")


def _setting(name: str, word: Any) -> Any:
    if name == "runtime_env":
        if not isinstance(environment := read_json(word), dict):
            raise InvalidInput('--runtime-env takes a JSON object, such as {"pip": ["httpx"]}')
        return environment
    if (name, word) == ("add_nodes_after", "never"):
        return None
    return read_duration(word) if isinstance(word, str) else word


def _keep(client: Client) -> None:
    """The private Ray lives as long as this process does."""
    while True:
        time.sleep(_CHECK_SECONDS)
        with suppress(StoreUnavailable):
            if client.access.call(live_lease) is None:
                client.start()


@command
@address_option
def down(call: Call, address: str | None) -> None:
    """Stops the store's engine. Unfinished runs go on when another starts."""
    with call.client(address) as client:
        lease = client.access.call(live_lease)
        if lease and lease.private:
            _end_up_command(lease)
        elif lease:
            try:
                client.stop()
            except EngineError as error:
                raise EngineError(f"{error}. Give its cluster as --address") from None
    call.print({"stopped": bool(lease)}, "The engine is stopped." if lease else "No engine is running.")


def _end_up_command(lease: Lease) -> None:
    """Any other owner is the user's own program, which is not ours to end."""
    owner = lease.owner
    try:
        process = psutil.Process(owner.pid) if owner.machine == this_machine() else None
        words = [os.path.basename(word) for word in process.cmdline()] if process else []
        if not process or ("forerun", "up") not in pairwise(words):
            host = owner.machine.partition("/")[0]
            raise EngineError(
                f"the engine belongs to the program with process id {owner.pid} on {host}: end that"
            )
        process.terminate()
    except psutil.NoSuchProcess:
        return
    except psutil.AccessDenied:
        raise EngineError(f"the engine's process {owner.pid} belongs to another user") from None
    deadline = time.monotonic() + _STOP_SECONDS
    while not owner.is_dead():
        if time.monotonic() > deadline:
            raise EngineError(f"the engine's process {owner.pid} has not ended after {_STOP_SECONDS:g} s")
        time.sleep(0.05)
