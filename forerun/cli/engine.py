"""`forerun up` and `forerun down`."""

import os
import signal
import time
from contextlib import suppress
from datetime import timedelta
from itertools import pairwise
from typing import Any, cast

import click
import psutil

from forerun.actors.cluster.private.ray_host import token_source
from forerun.cli.common import Invocation, address_option, command
from forerun.cli.terminal import line, note
from forerun.client.setup import Client, shutdown
from forerun.client.stopping import GRACE_SECONDS
from forerun.client.transport.connection import Connection
from forerun.errors import EngineError, InvalidInput, StoreUnavailable
from forerun.inputs import read_duration, read_json
from forerun.storage.admin.lease import Lease, Owner, live_lease, this_machine
from forerun.storage.log.store import Store
from forerun.views import reports

_CHECK_SECONDS = 2.0
_STOP_SECONDS = 60.0
_DOWN = signal.SIGUSR1


class _Down(BaseException):
    """`forerun down` has asked this `forerun up` to stop."""


def _raise_down(*_: object) -> None:
    raise _Down


@command
@address_option
@click.option("--pool-size", type=int, metavar="N", help="The most run actors for one code version.")
@click.option("--log-actors", type=int, metavar="N", help="How many log actors, on PostgreSQL.")
@click.option("--idle-after", metavar="DURATION", help="An idle run actor ends after this long, such as 60s.")
@click.option("--stuck-after", metavar="DURATION", help="Code that blocks its actor this long is isolated.")
@click.option("--lease", metavar="DURATION", help="An actor that is silent for this long is replaced.")
@click.option("--add-nodes-after", metavar="DURATION", help="Ask for nodes when busy this long, or `never`.")
@click.option("--busy-share", type=float, metavar="SHARE", help="Busy means this share of CPUs, such as 0.6.")
@click.option("--retain", metavar="DURATION", help="Delete runs this long after they end, such as 30d.")
@click.option("--runtime-env", metavar="JSON", help="Ray's, for run actors. Also @FILE or -.")
@click.option("--no-dashboard", is_flag=True, help="Start a private Ray without its dashboard.")
@click.option(
    "--dashboard-port",
    type=click.IntRange(2, 65535),
    metavar="PORT",
    help="A private Ray's. Default: a free one.",
)
def up(
    cli: Invocation, address: str | None, no_dashboard: bool, dashboard_port: int | None, **given: Any
) -> None:
    """Starts an engine, unless the store has one.

    It resumes every unfinished run, and all steps see this command's variables and folder. On a cluster it
    outlives this command. On a private Ray it runs until Ctrl-C or `forerun down`. The settings are those of
    `fr.init`, with the same defaults.
    """
    settings = {name: _setting(name, word) for name, word in given.items() if word is not None}
    if dashboard_port and no_dashboard:
        raise click.UsageError("--dashboard-port and --no-dashboard contradict each other.")
    dashboard = dashboard_port or not no_dashboard
    with cli.client(address, start_engine=True, dashboard=dashboard, **settings) as client:
        store, connection = client.access.open(), cast(Connection, client.transport)
        if dashboard_port and connection.has_cluster:
            raise InvalidInput("--dashboard-port is for a private Ray. A cluster's is set by `ray start`")
        found = reports.engine(store)
        connection.start_resident()
        lease, engine = _lease_with_job(store), reports.engine(store)
        if lease is None or engine is None:
            raise connection.refusal or EngineError("the engine ended as soon as it had started")
        where = f"on a private Ray, in process {engine['pid']}" if engine["private"] else "on the Ray cluster"
        if lease.private and connection.has_cluster:
            raise EngineError(
                f"no engine was started on the cluster, since one is running {where}. End that first"
            )
        text = f"The engine is running {'already ' if found else ''}{where}."
        ours = engine["pid"] == os.getpid()
        if (found and (settings or dashboard_port)) or not lease.resident:
            note(
                "A running engine keeps its settings and its environment. To change them, first: "
                + cli.hints.command("down")
            )
        text += _way_to_dashboard(lease)
        shown = {**engine, "job": lease.job or None}
        if not ours:
            cli.print(shown, text)
            return
        try:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            signal.signal(_DOWN, _raise_down)
            cli.print(shown, text)
            note("Ctrl-C stops it.")
            _keep(client)
        except (KeyboardInterrupt, _Down) as stop:
            signal.signal(_DOWN, signal.SIG_IGN)
            with suppress(KeyboardInterrupt):  # `down` keeps the time, and ends the grace with SIGTERM.
                shutdown(timedelta.max if isinstance(stop, _Down) else GRACE_SECONDS)
    note("Stopped. Unfinished runs go on when an engine next starts.")


def _lease_with_job(store: Store) -> Lease | None:
    """A new engine's supervisor adds its job in its first moments."""
    deadline = time.monotonic() + _CHECK_SECONDS
    while (lease := live_lease(store)) and not lease.job and time.monotonic() < deadline:
        time.sleep(0.02)
    return lease


def _way_to_dashboard(lease: Lease) -> str:
    if not lease.dashboard:
        return ""
    url = line(lease.dashboard)
    runs = f"\nIts runs are the tasks of job {lease.job}: {url}/#/jobs/{lease.job}" if lease.job else ""
    asks = "It asks for the token in" if lease.private else "If it asks for a token, Ray's is in"
    return f"\nDashboard: {url}\n{asks} {line(token_source())}{runs}"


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
@click.option("--grace", metavar="DURATION", help="How long running steps get to finish. Default: 30s.")
def down(cli: Invocation, address: str | None, grace: str | None) -> None:
    """Stops the store's engine. Unfinished runs go on when another starts.

    No new step starts, and those that are running get the grace to finish. Ctrl-C ends them at once.
    """
    patience = GRACE_SECONDS if grace is None else read_duration(grace + "s" * grace[-1:].isdigit())
    with cli.client(address) as client:
        lease = client.access.call(live_lease)
        if lease and lease.private:
            _end_up_command(lease, patience)
        elif lease:
            try:
                client.stop(patience)
            except EngineError as error:
                raise EngineError(f"{error}. Give its cluster as --address") from None
    cli.print({"stopped": bool(lease)}, "The engine is stopped." if lease else "No engine is running.")


def _end_up_command(lease: Lease, grace: float) -> None:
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
        process.send_signal(_DOWN)
        try:
            _wait_for_end(owner, grace)
        finally:
            process.terminate()
    except psutil.NoSuchProcess:
        return
    except psutil.AccessDenied:
        raise EngineError(f"the engine's process {owner.pid} belongs to another user") from None
    if not _wait_for_end(owner, _STOP_SECONDS):
        raise EngineError(f"the engine's process {owner.pid} has not ended after {_STOP_SECONDS:g} s")


def _wait_for_end(owner: Owner, patience: float) -> bool:
    deadline = time.monotonic() + patience
    while not owner.is_dead() and time.monotonic() < deadline:
        time.sleep(0.05)
    return owner.is_dead()
