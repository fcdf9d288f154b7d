"""Moves large values and code between a process and the store, off the log actor's path."""

import threading

from forerun.actors.cluster.address import StoreAccess
from forerun.storage.codec.blobs import code_key
from forerun.storage.db.store import get_blob, put_blob
from forerun.workflows.code import snapshot


class StoreShelf:
    def __init__(self, access: StoreAccess) -> None:
        self._access = access
        self.unsaved: dict[str, bytes] = {}
        self._saving = threading.Lock()
        self._version = ""

    def keep(self, key: str, data: bytes) -> None:
        self.unsaved[key] = data

    def fetch(self, key: str) -> bytes:
        return self.unsaved.get(key) or self._access.call(get_blob, key)

    def save(self) -> None:
        """Returns once all that was kept before the call is in the store."""
        with self._saving:
            for key, data in self.unsaved.copy().items():
                self._access.call(put_blob, key, data)
                del self.unsaved[key]

    def install(self, version: str) -> None:
        if self._version != version:
            from forerun.actors.run import nested_work  # It imports Ray, which the testing kit does without.

            snapshot.install(self.fetch(code_key(version)))
            nested_work.pass_on(self._access.home.engine, version)
            self._version = version
