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
    """Signals the store's log actor, if one listens on this machine. It never blocks or fails."""
    if sys.platform == "linux":
        with suppress(OSError), _socket() as bell:
            bell.sendto(b"", _address(store_id))


def install(store_id: str) -> socket.socket | None:
    """The socket that becomes readable at each ring.

    None if this system has no doorbells, or if another engine has this one, as that of a copied store may.
    """
    if sys.platform != "linux":
        return None
    bell = _socket()
    try:
        bell.bind(_address(store_id))
    except OSError:
        bell.close()
        return None
    return bell
