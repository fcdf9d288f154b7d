"""Listens, and runs the app under uvicorn."""

import socket
from collections.abc import Iterable, Sequence
from typing import Any

import uvicorn

from forerun.client.workflow import Workflow
from forerun.errors import InvalidInput
from forerun.web.app import make_app

_GRACE_SECONDS = 5


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"can't listen on {host} port {port}: {error}. See --host and --port") from None
    # Connections inherit this. Without it, a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def make_server(
    token: str | None, max_body: int, hosts: Iterable[str] = (), workflows: Sequence[Workflow[..., Any]] = ()
) -> uvicorn.Server:
    config = uvicorn.Config(
        make_app(token, max_body, hosts, stopping=lambda: server.should_exit, workflows=workflows),
        access_log=False,  # It would print hook tokens.
        log_config=None,
        lifespan="off",
        ws="none",
        server_header=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server: uvicorn.Server = uvicorn.Server(config)
    return server
