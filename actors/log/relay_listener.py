"""Brings a log actor the hints that the database relays to it: see storage/log/relay.py."""

import asyncio
from collections.abc import Callable

from forerun.storage.db.database import Database
from forerun.storage.log import relay
from forerun.storage.log.batches import Letter


class RelayListener:
    """It listens on the log's own connection, between that log's transactions."""

    def __init__(self, db: Database, deliver: Callable[[Letter], object]) -> None:
        self._db, self._deliver = db, deliver
        self._loop = asyncio.get_running_loop()
        self._socket: int | None = None
        self._key = relay.new_key()
        self.channel = relay.channel_of(self._key)
        db.listen(self)

    @property
    def key(self) -> bytes:
        """Empty while nothing can be relayed to it."""
        return b"" if self._socket is None else self._key

    def watch(self, socket: int | None) -> None:
        if self._socket is not None:
            self._loop.remove_reader(self._socket)
        self._socket = socket
        if socket is not None:
            self._loop.add_reader(socket, self._db.read_notifications)

    def hear(self, payload: bytes) -> None:
        if hint := relay.read(self._key, payload):
            self._deliver((relay.PEER, hint))
