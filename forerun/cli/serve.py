"""`forerun serve`."""

import ipaddress
import logging
import os
import re
import secrets
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import click

from forerun.cli.common import Invocation, command
from forerun.cli.loading import load_workflow
from forerun.cli.terminal import line, note
from forerun.client.setup import Client
from forerun.errors import EngineError, ForerunError, InvalidInput

_TOKEN_VARIABLE = "FORERUN_SERVE_TOKEN"
_LINK_SECONDS = 5.0


@command
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8321, show_default=True, help="0 picks one.")
@click.option("--allow-host", "hosts", metavar="NAME", multiple=True, help="A host name to answer to.")
@click.option("--max-body", type=click.IntRange(1), default=1 << 20, metavar="BYTES", help="Default: 1 MiB.")
@click.option("--no-token", is_flag=True, help="Let in every user of this machine. Only on loopback.")
@click.option(
    "--workflow", "targets", metavar="FILE.py:NAME", multiple=True, help="One that messages may start."
)
@click.option("--address", metavar="ADDRESS", help="The Ray cluster with the engine. Default: RAY_ADDRESS.")
def serve(
    cli: Invocation,
    host: str,
    port: int,
    hosts: Sequence[str],
    max_body: int,
    no_token: bool,
    targets: Sequence[str],
    address: str | None,
) -> None:
    """Serves the web page and the HTTP API. It starts no engine.

    The token is FORERUN_SERVE_TOKEN, or else a new one, which is printed.
    """
    try:
        from forerun.web.server import listen, make_server
    except ModuleNotFoundError as error:
        raise EngineError(
            f"serving needs {error.name}. In Forerun's checkout: pip install '.[web]'"
        ) from None
    for name in hosts:
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII):  # No other name could ever match a Host header.
            raise InvalidInput(f"--allow-host takes a name with no scheme, port or wildcard: got {name!r}")
    if no_token and not _is_loopback(host):
        raise InvalidInput("--no-token works only on a loopback address")
    chosen = None if no_token else _chosen_token()
    made = None if no_token or chosen else secrets.token_urlsafe(24)
    with cli.client(address) as client, listen(host, port) as listener:
        bound, port = listener.getsockname()[:2]
        if not _is_loopback(bound):
            note("Other machines can reach this server, and it doesn't encrypt. Put a TLS proxy in front.")
        client.access.open(create=bool(targets))
        server = make_server(chosen or made, max_body, (host, *hosts), [*map(load_workflow, targets)])
        url = _url(bound, port)
        _log_writes()
        with _linked(client), suppress(KeyboardInterrupt):
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            # A browser sends the fragment to nobody.
            link = f"{url}/#token={made}" if made else url
            cli.print({"url": url, "token": made}, f"Serving on {link}", one_line=True)
            server.run([listener])


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _chosen_token() -> str | None:
    token = os.environ.get(_TOKEN_VARIABLE)
    if token is not None and not re.fullmatch(r"[!-~]{16,}", token):
        raise InvalidInput(f"{_TOKEN_VARIABLE} must be at least 16 ASCII characters, with no spaces")
    return token


def _url(bound: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, bound)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _log_writes() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log = logging.getLogger("forerun.web")
    log.addHandler(handler)
    log.setLevel(logging.INFO)


@contextmanager
def _linked(client: Client) -> Iterator[None]:
    """Links to a cluster's engine, also to one that starts later. This client may not start one."""
    done = threading.Event()

    def keep() -> None:
        said = ""
        while not done.wait(_LINK_SECONDS):
            try:
                client.start()
            except ForerunError as error:
                if said != (said := line(error)):
                    note(f"Writes go through the store for now: {said}")

    client.start()
    threading.Thread(target=keep, name="forerun-link", daemon=True).start()
    try:
        yield
    finally:
        done.set()
