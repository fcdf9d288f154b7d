"""Drives a run actor's holders, one for each log actor that it talks to, on the holders' event loop."""

import itertools
import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from forerun.actors.cluster.address import log_name
from forerun.actors.cluster.worker import Worker
from forerun.actors.log.channel import Channel
from forerun.actors.run import code
from forerun.actors.run.blob_cache import BlobCache
from forerun.actors.run.guest_loop import GuestLoop
from forerun.actors.run.remote_runner import RemoteRunner
from forerun.actors.telemetry.monitor import Monitor
from forerun.storage.model.messages import Capacity, FromLog, ToLog
from forerun.storage.model.rows import Pool
from forerun.workflows.define import definition
from forerun.workflows.holder.hold import Hold
from forerun.workflows.holder.holder import Holder

SHARED_CAPACITY = 10_000
_LINGER_WHEN_DEDICATED = 5.0  # Starting a new actor costs more than waiting out a short sleep.
_capacity_changes = itertools.count(1)


class HoldLoop:
    """Gives a run actor's holders their clock, their step runner and their channels to the logs."""

    def __init__(self, worker: Worker, name: str, pool: str, monitor: Monitor, node_log: str) -> None:
        """With no `node_log`, it talks to every home log."""
        address, environment = worker.address, worker.environment
        self._worker = worker
        self.pool = pool
        self.monitor = monitor
        self.paused = False  # Its bodies' loop is blocked.
        self.loop = GuestLoop(lambda: self.paused)
        self.blobs = BlobCache(worker.access)
        self.runner = RemoteRunner(
            self.loop, self.loop.host, address, environment, name, Pool.named(pool).version, monitor
        )
        self.retired = False
        self.has_connected = False  # Until then it waits for its node's log to start, and isn't idle.
        self.busy_at = time.monotonic()
        self._scheduled = True  # A channel may call back from the loop's thread before all of them exist.
        self._draining_lock = threading.Lock()
        logs = [node_log] if node_log else [log_name(index) for index in range(address.shards)]
        self._lines = [_Line(self, partial(address.actor, log), name, len(logs)) for log in logs]
        self.holders = [line.holder for line in self._lines]
        self.loop.call_soon_threadsafe(self._round)

    def hold_of(self, run_id: str) -> Hold | None:
        return next((hold for line in self._lines if (hold := line.holder.holds.get(run_id))), None)

    def held(self) -> list[str]:
        return [run_id for line in self._lines for run_id in list(line.holder.holds)]

    def body_of(self, reference: str) -> definition.Body:
        code.install(self._worker, Pool.named(self.pool).version)
        return definition.body_of(reference)

    def schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self.loop.call_soon(self._round)

    def pause_until_bodies_move(self) -> None:
        """Any thread may call it. Meanwhile the actor takes no runs, and gives up those that it can."""

        def resume() -> None:
            self.paused = False
            self.runner.inbox.post(self._update_draining)

        if not self.paused:
            self.paused = True
            self.runner.inbox.post(self._update_draining)
            self.runner.executor.inbox.post(resume)

    def retire(self) -> frozenset[str]:
        """Any thread may call it. Gives up every run that can move, for good, and returns the others."""
        if Pool.named(self.pool).kind != "shared" and not self.runner.is_clogged:
            return frozenset(self.held())  # Its one run has no neighbour to get away from.
        with self._draining_lock:
            self.retired = True
            spared = frozenset(run_id for holder in self.holders for run_id in holder.surrender())
        self.runner.inbox.post(self._update_draining)
        return spared

    def keep_only(self, count: int) -> None:
        """Any thread may call it. Gives up the runs beyond that many, as they come free."""
        for holder in self.holders:
            self.runner.inbox.post(partial(holder.keep_only, -(-count // len(self.holders))))

    def stop(self) -> None:
        """Any thread may call it. As `retire`, and no run starts another step here."""
        self.retired = True
        for holder in self.holders:
            holder.stopping = True
        self.runner.inbox.post(self._update_draining)

    def _update_draining(self) -> None:
        with self._draining_lock:
            for holder in self.holders:
                holder.drain(self.paused or self.retired)
        self.schedule()

    def _round(self) -> None:
        """Advances the holds, and sends what they have written."""
        self._scheduled, due = False, math.inf
        for line in self._lines:
            if line.holder.advance():
                self.busy_at = time.monotonic()
            line.channel.flush()
            due = min(due, line.holder.next_due())
        self.loop.set_alarm(due, self.schedule)


class _Line:
    """A holder as the peer of a channel."""

    def __init__(self, driver: HoldLoop, find_log: Callable[[], Any], name: str, logs: int) -> None:
        self._driver = driver
        self._shared = Pool.named(driver.pool).kind == "shared"
        self._capacity = self._offered = max(SHARED_CAPACITY // logs, 1) if self._shared else 1
        self.holder = Holder(
            driver.runner,
            driver.blobs,
            time.time,
            driver.schedule,
            observer=driver.monitor,
            body_of=driver.body_of,
        )
        if Pool.named(driver.pool).kind == "run":
            self.holder.linger = _LINGER_WHEN_DEDICATED
        self.channel = Channel(driver.loop, find_log, name, self)

    @property
    def _room(self) -> int:
        return 0 if self.holder.draining else self._capacity

    def hello(self) -> list[ToLog]:
        self._offered = self._room
        return self.holder.hello(self._driver.pool, self._offered)

    def take(self) -> list[ToLog]:
        # The capacity goes first, so that a run that is given up doesn't come straight back.
        mail: list[ToLog] = []
        if (room := self._room) != self._offered:  # It is read once, since the watchdog can change it.
            self._offered = room
            mail.append(Capacity(room, next(_capacity_changes)))
        return [*mail, *self.holder.take()]

    def expects_mail(self) -> bool:
        return True

    def preparation(self) -> Callable[[], object] | None:
        blobs = self._driver.blobs
        return blobs.save if blobs.unsaved else None

    def receive(self, mail: list[FromLog]) -> None:
        if not self._driver.has_connected:
            self._driver.busy_at, self._driver.has_connected = time.monotonic(), True
        self.holder.receive(mail)
        self._driver.schedule()

    def failed(self, error: Exception | None) -> None:
        """Holds go on as far as their depth allows, and the next session resends their writes."""
