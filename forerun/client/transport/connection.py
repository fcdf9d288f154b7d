"""A program's way to one store's engine.

It keeps the pending requests and chooses their transport: Ray while the engine's log actors can be reached,
and otherwise the store. It starts an engine when one is needed and none is live.
"""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from forerun.actors.cluster import side_thread, worker
from forerun.actors.cluster.address import Address, has_joined_ray
from forerun.actors.cluster.launcher import Launcher, NeedsCluster, wind_down
from forerun.actors.cluster.store_access import StoreAccess
from forerun.client.pending import Pending, settle
from forerun.client.stopping import GRACE_SECONDS, wind_down_on_sigterm
from forerun.client.transport.announcer import Announcer
from forerun.client.transport.through_store import StoreTransport
from forerun.errors import EngineError, NotFound
from forerun.storage.admin.lease import live_lease, release
from forerun.storage.model.requests import Outcome

if TYPE_CHECKING:
    from forerun.client.transport.ray_link import RayTransport

logger = logging.getLogger("forerun")

_RELINK_SECONDS = 0.1
_LOOK_AGAIN_SECONDS = 1.0


class Connection:
    """The `Transport` of every client but the testing kit's."""

    uses_ray = True

    def __init__(
        self, access: StoreAccess, launcher: Launcher, may_start: bool, inside: bool = False
    ) -> None:
        """`inside` says that this process is one of that engine's own."""
        self.lock = threading.RLock()
        self._access = access
        self._launcher = launcher
        self._may_start = may_start
        self._pending: dict[int, Pending] = {}
        self._link: RayTransport | None = None
        self._last_address: Address | None = None
        self._engine_lock = threading.Lock()
        self._next_look = 0.0
        self._through_store = StoreTransport(self)
        self._closed = False
        self._pid = os.getpid()
        self._inside = inside
        self._announcer = Announcer(access, launcher)
        self.refusal: NeedsCluster | None = None  # This says why it starts no engine.
        if may_start:
            wind_down_on_sigterm(self.wind_down)

    @property
    def address(self) -> Address:
        return link.address if (link := self._link) else self._access.address

    @property
    def access(self) -> StoreAccess:
        return self._access

    @property
    def environment(self) -> str | None:
        return me.environment.id if self._inside and (me := worker.current()) else self._announcer.id

    @property
    def has_cluster(self) -> bool:
        return self._launcher.has_cluster

    def announce(self) -> str:
        if (id := self.environment) is not None:
            return id
        self._access.create()
        return self._announcer.begin()

    def start_resident(self) -> None:
        """For `forerun up`. Any engine that this program starts gives its environment to every run."""
        self._launcher.resident = True
        self.ensure_engine()

    def submit(self, new: Sequence[Pending]) -> None:
        with self.lock:
            for pending in new:
                self._pending[pending.number] = pending
                if self._link:
                    self._link.add(pending)

    def flush(self) -> None:
        with self.lock:
            if self._closed:
                self.fail_all(EngineError("Forerun was shut down"))
            elif self._link:
                self._link.flush()
            elif self._pending:
                self._through_store.flush()

    def forget(self, abandoned: Sequence[Pending]) -> None:
        with self.lock:
            for pending in abandoned:
                if self._pending.pop(pending.number, None) and self._link:
                    self._link.forget(pending)

    def settle(self, outcomes: Sequence[tuple[Pending, Outcome | Exception]]) -> None:
        with self.lock:
            settle([each for each in outcomes if self._pending.pop(each[0].number, None)])

    def unlink(self) -> None:
        """Gives up on the log actors. Requests go through the store until they are back."""
        with self.lock:
            if self._link:
                self._link.close()
            self._link, self._next_look = None, time.monotonic() + _RELINK_SECONDS
            self.flush()

    def ensure_engine(self, start: bool = True) -> bool:
        """Links to the live engine if it can, or starts one. Returns whether one is live."""
        with self._engine_lock:
            if self._link or self._closed:
                return not self._closed
            address = self._access.address
            self._launcher.drop_dead_ray()
            if start:
                self._access.create()
            if lease := self._access.call(live_lease):
                if time.monotonic() >= self._next_look and (start or has_joined_ray()):
                    self._next_look = time.monotonic() + _LOOK_AGAIN_SECONDS
                    self._use(self._launcher.find(address, lease))
                return True
            if not (start and self._may_start):
                return False
            if self._last_address and self._launcher.is_alive(self._last_address):
                return self._use(self._last_address)
            try:
                if address.is_reachable:
                    _before_exit(lambda: self._use(self._launcher.start(address, self._access.open())))
                else:
                    self._use(self._launcher.start_afar(address))
            except NeedsCluster as refusal:
                if self.refusal is None and not self._launcher.resident:
                    logger.warning("No engine is running, and runs wait for one: %s.", refusal)
                self.refusal = refusal
                return False
            return True

    def stop_engine(self, grace: float) -> None:
        if not self.ensure_engine(start=False):
            return
        self._next_look = 0.0
        self.ensure_engine()
        if (link := self._link) is None:
            raise EngineError("the engine is on a Ray that this program has not joined")
        try:
            wind_down(link.address, grace)
        finally:  # A Ctrl-C only cuts the grace short.
            self.unlink()
            self._launcher.stop_engine(link.address)
            self._access.call(release, link.address.engine)

    def wind_down(self, grace: float, exiting: bool) -> None:
        if self._pid == os.getpid() and not self._closed:
            self._launcher.wind_down(grace, exiting)

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        atexit.unregister(self._at_exit)
        self._announcer.close()
        self._closed = True
        self._launcher.abandon()
        self.unlink()
        self._through_store.close()
        with self._engine_lock:
            self._launcher.stop()
        self._through_store.join()

    def _at_exit(self) -> None:
        with suppress(KeyboardInterrupt):
            self.wind_down(GRACE_SECONDS, exiting=True)
        self.close()

    def _use(self, address: Address | None) -> bool:
        if address is None or self._closed:
            return False
        from forerun.client.transport.ray_link import RayTransport

        try:
            link = RayTransport(self, address)
        except ValueError:  # The engine has just ended.
            return False
        if not address.is_reachable:
            self._access.address = address  # From now on, reads go through this engine's log actor.
        # Exit hooks run in reverse order, and no call may be open when Ray's hook shuts Ray down.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        with self.lock:
            if self._closed:
                link.close()
                return False
            self._link, self._last_address = link, address
            for pending in self._pending.values():
                link.add(pending)
            self.flush()
        return True

    def announce_if_needed(self) -> None:
        # This program may be about to resume a run that an earlier one with its environment started.
        if self._may_start and self.environment is None:
            with suppress(NotFound):
                self._announcer.begin()

    def pending_for_store(self) -> list[Pending]:
        with self.lock:
            return [] if self._link else list(self._pending.values())

    def fail_all(self, error: Exception) -> None:
        with self.lock:
            self.settle([(pending, error) for pending in self._pending.values()])


def _before_exit(work: Callable[[], object]) -> None:
    """Does the work on a thread that the interpreter waits for when it exits."""
    if threading.current_thread().daemon:
        side_thread.call(work)
    else:
        work()
