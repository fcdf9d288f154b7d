"""Moves large values between a process and the store, off the log actor's path."""

import threading

from forerun.actors.cluster.store_access import StoreAccess
from forerun.storage.codec import revisions
from forerun.storage.log.store import get_blob, get_value, put_blob


class BlobCache:
    """Keeps large values in memory until they are saved, which precedes the append that refers to them."""

    def __init__(self, access: StoreAccess) -> None:
        self._access = access
        self.unsaved: dict[str, bytes] = {}
        self._saving = threading.Lock()

    def keep(self, key: str, data: bytes) -> None:
        self.unsaved[key] = data

    def fetch(self, key: str) -> bytes:
        return self.unsaved.get(key) or self._access.call(get_blob, key)

    def fetch_revision(self, run_id: str, revision: revisions.Revision) -> bytes:
        data = revisions.cache.get(revision.digest) or self._access.call(get_value, run_id, revision)
        revisions.cache.put(revision.digest, data)  # The store may have been read by another process.
        return data

    def save(self) -> None:
        """Returns once all that was kept before the call is in the store."""
        with self._saving:
            for key, data in self.unsaved.copy().items():
                self._access.call(put_blob, key, data)
                del self.unsaved[key]
