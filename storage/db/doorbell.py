"""Tells the engine on this machine that a program has written straight to its store.

A ring carries no data and only saves time: the log actor also looks for itself. It uses Linux's abstract
sockets, which leave no file behind. Elsewhere there is no doorbell.
"""

import socket
import sys
from contextlib import suppress


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)


def _address(store_id: str) -> str:
    return f"\0forerun-{store_id}"


def ring(store_id: str) -> None:
    if sys.platform == "linux":
        with suppress(OSError), _socket() as bell:
            bell.sendto(b"", _address(store_id))


def install(store_id: str) -> socket.socket | None:
    """None if there can be none, or if another engine has it, such as that of a copy of the store."""
    if sys.platform != "linux":
        return None
    bell = _socket()
    try:
        bell.bind(_address(store_id))
    except OSError:
        bell.close()
        return None
    return bell
