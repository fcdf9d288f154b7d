"""How a process reaches a store, even one whose file is on another machine."""

import threading
import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from forerun.actors.cluster.address import Address, has_joined_ray
from forerun.errors import StoreError
from forerun.storage.log.store import Store

P = ParamSpec("P")
T = TypeVar("T")
_IDLE_SECONDS = 10.0


class StoreAccess:
    """Calls functions on the store: directly, or from another node than a SQLite file's, in the log actor."""

    def __init__(self, address: Address, store: Store | None = None) -> None:
        self.address = address
        self._store = store
        self._lock = threading.Lock()
        self._calls = 0  # those in progress
        self._used_at = 0.0

    def open(self, create: bool = True) -> Store:
        with self._lock:
            if self._store is None:
                self._store = self.address.open(create)
            return self._store

    def call(self, fn: Callable[Concatenate[Store, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        if self.address.is_reachable:
            with self._lock:
                self._calls += 1
            try:
                return fn(self._store or self.open(create=False), *args, **kwargs)
            finally:
                with self._lock:
                    self._calls, self._used_at = self._calls - 1, time.monotonic()
        if not has_joined_ray():
            raise StoreError("the store is a file on another machine, and this program is not on its Ray")
        from forerun.actors.cluster import far_store

        result: T = far_store.call(self.address, fn, args, kwargs)
        return result

    def create(self) -> None:
        """Makes the store unless it exists."""
        if self.address.is_reachable:
            self.open()
        elif not self.address.engine:
            from forerun.actors.cluster import far_store

            far_store.beside_file(self.address, far_store.create)

    def close_if_idle(self) -> None:
        """Frees a connection to a server, which has only so many. The owner must use only `call`."""
        if self._lock.acquire(blocking=False):  # Another thread may have it for as long as connecting takes.
            try:
                is_idle = not self._calls and time.monotonic() >= self._used_at + _IDLE_SECONDS
                if is_idle and self._store and self._store.db.is_remote:
                    self._store.close()
                    self._store = None
            finally:
                self._lock.release()

    def close(self) -> None:
        with self._lock:
            if self._store:
                self._store.close()
            self._store = None
