"""Keeps a store's engine supplied with this program's environment, for the runs that the program starts."""

import os
import threading
import time
from contextlib import suppress

from forerun.actors.cluster.launcher import Launcher
from forerun.actors.cluster.store_access import StoreAccess
from forerun.errors import ForerunError
from forerun.storage.admin import environments
from forerun.storage.admin.lease import LEASE_SECONDS, Owner, live_lease

_LOOK_SECONDS = 1.0


class Announcer:
    """Tells each engine of this program's environment.

    Another engine may take over at any time, so a thread keeps checking who holds the store's lease.
    """

    def __init__(self, access: StoreAccess, launcher: Launcher) -> None:
        # This is the environment that a run which starts now should name. It is None before `begin`.
        self.id: str | None = None
        self._access, self._launcher = access, launcher
        self._lock = threading.Lock()
        self._closed = threading.Event()
        # For each environment's id, this has the engine that was given it, and when.
        self._told: dict[str, tuple[str, float]] = {}

    def begin(self) -> str:
        with self._lock:
            if self.id is None:
                self._look(leaving=False)
                threading.Thread(target=self._follow, name="forerun-announcer", daemon=True).start()
            assert self.id is not None
            return self.id

    def close(self) -> None:
        """An engine that started within the last second still gets the environment."""
        with self._lock, suppress(ForerunError):
            was_open = self.id is not None and not self._closed.is_set()
            self._closed.set()
            if was_open:
                self._look(leaving=True)

    def _follow(self) -> None:
        while not self._closed.wait(_LOOK_SECONDS):
            with self._lock, suppress(ForerunError):
                if not self._closed.is_set():
                    self._look(leaving=False)

    def _look(self, leaving: bool) -> None:
        lease, whole = self._access.call(live_lease), self._launcher.environment
        mine = whole.job_only() if lease and lease.resident else whole
        if mine.id and not (lease and lease.environment == mine.id):
            engine, key = (lease.engine, lease.public_key) if lease and lease.public_key else ("", b"")
            told, at = self._told.get(mine.id, (None, 0.0))
            if leaving or told != engine or time.monotonic() > at + LEASE_SECONDS / 3:
                sealed = mine.seal(key) if key else b""
                self._access.call(
                    environments.announce, mine.id, Owner.of(os.getpid()), engine, sealed, leaving
                )
                self._told[mine.id] = engine, time.monotonic()
        self.id = mine.id
