"""The two ways in which a channel's calls reach a log actor.

From another node, each is a Ray call. On the log actor's own node they cross a Unix socket, which is much
quicker. The socket is asked for through Ray, lies in a folder that only this user can enter, and
is removed as soon as its one peer has connected.
"""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol, cast

from forerun.actors.cluster.address import check_joined

Send = Callable[[bytes], object]
_HEAD = 8
_READ_BYTES = 256 << 10
_ACCEPT_SECONDS = 10.0


class LogTransport(Protocol):
    """Takes a channel's calls to a log actor."""

    def send(self, data: bytes) -> None: ...

    def close(self) -> None: ...


class RayTransport:
    """Makes each call a Ray call."""

    def __init__(self, log: Any, received: Send, lost: Callable[[Exception], object]) -> None:
        self._log = log
        self._received = received
        self._lost = lost
        self._loop = asyncio.get_running_loop()

    def send(self, data: bytes) -> None:
        check_joined()
        self._log.exchange.remote(data).future().add_done_callback(self._done)

    def close(self) -> None:
        """The log actor returns an open call by itself."""

    def _done(self, call: Future[bytes]) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            try:
                self._loop.call_soon_threadsafe(self._received, call.result())
            except Exception as error:
                self._loop.call_soon_threadsafe(self._lost, error)


class SocketTransport(asyncio.BufferedProtocol):
    """Either end of a socket. Each message has its length in front."""

    def __init__(self, received: Send, lost: Callable[[Exception], object]) -> None:
        self._received = received
        self._lost = lost
        self._landing = memoryview(bytearray(_READ_BYTES))  # This saves an allocation for each read.
        self._unread = bytearray()

    def send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(len(data).to_bytes(_HEAD) + data)

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._lost(error or ConnectionResetError())

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._landing

    def buffer_updated(self, nbytes: int) -> None:
        unread = self._unread
        unread += self._landing[:nbytes]
        while len(unread) >= _HEAD and len(unread) >= (stop := _HEAD + int.from_bytes(unread[:_HEAD])):
            data = bytes(unread[_HEAD:stop])
            del unread[:stop]
            self._received(data)


def this_node() -> str:
    import ray

    return str(ray.get_runtime_context().get_node_id())


async def connect(log: Any, received: Send, lost: Callable[[Exception], object]) -> LogTransport:
    check_joined()
    if path := await log.offer_socket.remote(this_node()):
        with suppress(OSError):  # A driver can be on the node and yet be another user, or in a container.
            # Once an offer is withdrawn, anyone can make a folder of that name.
            if os.lstat(os.path.dirname(path)).st_uid == os.geteuid():
                loop = asyncio.get_running_loop()
                return (await loop.create_unix_connection(lambda: SocketTransport(received, lost), path))[1]
    return RayTransport(log, received, lost)


async def listen_once(make_end: Callable[[], SocketTransport]) -> str | None:
    """The path of a socket that accepts one connection, or None if this machine can't make one."""
    loop = asyncio.get_running_loop()

    def withdraw() -> None:
        server.close()
        shutil.rmtree(folder, ignore_errors=True)

    def accept() -> SocketTransport:
        timer.cancel()
        loop.call_soon(withdraw)
        return make_end()

    try:
        folder = tempfile.mkdtemp(prefix="forerun-")
    except OSError:
        return None
    try:
        server = await loop.create_unix_server(accept, path := os.path.join(folder, "log"))
    except (OSError, NotImplementedError):
        shutil.rmtree(folder, ignore_errors=True)
        return None
    timer = loop.call_later(_ACCEPT_SECONDS, withdraw)
    return path
