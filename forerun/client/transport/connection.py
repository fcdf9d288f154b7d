"""A program's way to one store's engine.

With the engine on the program's own Ray, requests go to its log actors. Otherwise one thread carries them
through the store, by the same transaction code, and starts an engine when one is needed and none is live.
"""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from forerun.actors.cluster import side_thread, worker
from forerun.actors.cluster.address import Address, has_joined_ray
from forerun.actors.cluster.launcher import Launcher, NeedsCluster, wind_down
from forerun.actors.cluster.store_access import StoreAccess
from forerun.client import pending
from forerun.client.pending import Ticket
from forerun.client.stopping import GRACE_SECONDS, wind_down_on_sigterm
from forerun.client.transport.announcer import Announcer
from forerun.errors import EngineError, NotFound, StoreUnavailable
from forerun.storage.admin import queries
from forerun.storage.admin.lease import live_lease, release
from forerun.storage.log import commands, verdicts
from forerun.storage.log.store import Store
from forerun.storage.model.requests import OK, PENDING, AnyRequest, AwaitVerdict, Outcome, Start
from forerun.storage.model.rows import KeyRow

if TYPE_CHECKING:
    from forerun.client.transport.ray_link import RayLink

logger = logging.getLogger("forerun")

_WRITE_PATIENCE = 60.0
_WRITES_A_COMMIT = 1000
_QUICKEST_POLL, _SLOWEST_POLL = 0.0005, 0.1
_LOOK_AGAIN_SECONDS = 1.0


class Connection:
    def __init__(
        self, access: StoreAccess, launcher: Launcher, may_start: bool, inside: bool = False
    ) -> None:
        """`inside` says that this process is one of that engine's own."""
        self.lock = threading.RLock()
        self._access = access
        self._launcher = launcher
        self._may_start = may_start
        self._tickets: dict[int, Ticket] = {}
        self._link: RayLink | None = None
        self._last_address: Address | None = None
        self._engine_lock = threading.Lock()
        self._next_look = self._seen_live_at = 0.0
        self._work = threading.Event()
        self._carrier: threading.Thread | None = None
        self._closed = False
        self._pid = os.getpid()
        self._inside = inside
        self._announcer = Announcer(access, launcher)
        self.refusal: NeedsCluster | None = None  # why it starts no engine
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

    def submit(self, new: Sequence[Ticket]) -> None:
        """They leave at the next `flush`."""
        with self.lock:
            for ticket in new:
                self._tickets[ticket.number] = ticket
                if self._link:
                    self._link.add(ticket)

    def flush(self) -> None:
        with self.lock:
            if self._closed:
                self._fail_all(EngineError("Forerun was shut down"))
            elif self._link:
                self._link.flush()
            elif self._tickets:
                self._work.set()
                if self._carrier is None:
                    self._carrier = threading.Thread(target=self._carry, name="forerun-client", daemon=True)
                    self._carrier.start()

    def forget(self, abandoned: Sequence[Ticket]) -> None:
        with self.lock:
            for ticket in abandoned:
                if self._tickets.pop(ticket.number, None) and self._link:
                    self._link.forget(ticket)

    def settle(self, outcomes: Sequence[tuple[Ticket, Outcome | Exception]]) -> None:
        with self.lock:
            pending.settle([each for each in outcomes if self._tickets.pop(each[0].number, None)])

    def unlink(self) -> None:
        """The log actors or the store failed. What is open goes through the store until they are back."""
        with self.lock:
            if self._link:
                self._link.close()
            self._link, self._next_look = None, time.monotonic() + _SLOWEST_POLL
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
        self._work.set()
        with self._engine_lock:
            self._launcher.stop()
        if self._carrier and self._carrier is not threading.current_thread():
            self._carrier.join()

    def _at_exit(self) -> None:
        with suppress(KeyboardInterrupt):
            self.wind_down(GRACE_SECONDS, exiting=True)
        self.close()

    def _use(self, address: Address | None) -> bool:
        if address is None or self._closed:
            return False
        from forerun.client.transport.ray_link import RayLink

        try:
            link = RayLink(self, address)
        except ValueError:  # it has just ended
            return False
        if not address.is_reachable:
            self._access.address = address  # from now on, reads go through this engine's log actor
        # Exit hooks run last first, and no call may be open while Ray's own shuts it down.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        with self.lock:
            if self._closed:
                link.close()
                return False
            self._link, self._last_address = link, address
            for ticket in self._tickets.values():
                link.add(ticket)
            self.flush()
        return True

    def _carry(self) -> None:
        pause: float | None = None
        while not self._closed:
            if self._work.wait(pause):
                pause = _QUICKEST_POLL
            self._work.clear()
            spent = 0.0
            try:
                spent = self._carry_once()
            except StoreUnavailable as error:
                self._give_up_on_writes(error)
                pause = _SLOWEST_POLL
            except Exception as error:
                self._fail_all(error)
            if self._link or not self._tickets:
                pause = None
            else:  # however many wait, polling takes a small share of the time
                pause = max(min((pause or 0) * 1.3, _SLOWEST_POLL), _QUICKEST_POLL, 4 * min(spent, 0.2))

    def _carry_once(self) -> float:
        """Returns how long it took to check on the waits."""
        if not (open := self._open_tickets()):
            return 0.0
        starts = any(isinstance(ticket.request, Start) and not ticket.stored for ticket in open)
        if self._may_start and self.environment is None:
            # This program may be about to resume a run that an earlier one with its environment started.
            with suppress(NotFound):
                self._announcer.begin()
        # A look at the engine costs more than a poll does, so a recent one serves.
        recent = not starts and time.monotonic() < self._seen_live_at + _SLOWEST_POLL
        live = recent or self.ensure_engine(start=starts)
        if not (open := self._open_tickets()):
            return 0.0
        self._write([ticket for ticket in open if not ticket.stored and commands.writes(ticket.request)])
        waits = [ticket for ticket in open if commands.waits(ticket.request)]
        began = time.monotonic()
        outcomes = self._access.call(_check_all, [each.request for each in waits], live)
        spent = time.monotonic() - began
        self.settle([(ticket, outcome) for ticket, outcome in zip(waits, outcomes, strict=True) if outcome])
        waiting = any(ticket.number in self._tickets for ticket in waits)
        if waiting and not recent and (live if starts else self.ensure_engine()):
            self._seen_live_at = time.monotonic()
        return spent

    def _open_tickets(self) -> list[Ticket]:
        with self.lock:
            return [] if self._link else list(self._tickets.values())

    def _write(self, writes: list[Ticket]) -> None:
        for start in range(0, len(writes), _WRITES_A_COMMIT):
            batch = writes[start : start + _WRITES_A_COMMIT]
            done = []
            outcomes = self._access.call(Store.perform, [each.request for each in batch])
            for ticket, outcome in zip(batch, outcomes, strict=True):
                ticket.stored = True
                if outcome != OK or not commands.waits(ticket.request):
                    done.append((ticket, outcome))
            self.settle(done)

    def _give_up_on_writes(self, error: StoreUnavailable) -> None:
        """A wait outlasts any outage. A plain write fails after a while, so that its caller can react."""
        too_old = time.monotonic() - _WRITE_PATIENCE
        late = [each for each in self._open_tickets() if each.made_at < too_old]
        self.settle([(each, error) for each in late if not commands.waits(each.request)])

    def _fail_all(self, error: Exception) -> None:
        with self.lock:
            self.settle([(ticket, error) for ticket in self._tickets.values()])


def _before_exit(work: Callable[[], object]) -> None:
    if threading.current_thread().daemon:
        side_thread.call(work)
    else:
        work()


def _check_all(store: Store, requests: list[AnyRequest], live: bool) -> list[Outcome | Exception | None]:
    return [_check(store, request, live) for request in requests]


def _check(store: Store, request: AnyRequest, live: bool) -> Outcome | Exception | None:
    try:
        run = queries.get_run(store, request.run_id)
    except NotFound as error:
        return error
    if isinstance(request, AwaitVerdict):  # It is no reason to start an engine.
        return verdicts.awaited(run, request.receipt, partial(_key_row, store)) or (None if live else PENDING)
    outcome = commands.awaited(run, request)
    # A new engine tries stalled runs again, so only a live one's verdict counts.
    return None if outcome and outcome.status == "stalled" and not live else outcome


def _key_row(store: Store, id: str) -> KeyRow | None:
    states = store.query("SELECT state FROM write_keys WHERE id = ?", (id,))
    return store.row(KeyRow, id, states[0][0]) if states else None
