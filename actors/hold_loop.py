"""Drives a run actor's holders, one for each log actor, on an event loop of their own."""

import threading
import time
from collections.abc import Callable
from typing import Any

from forerun.actors.alarm import Alarm
from forerun.actors.channel import Channel
from forerun.actors.home import Home, StoreAccess, log_name
from forerun.actors.remote_runner import RemoteRunner
from forerun.actors.shelf import StoreShelf
from forerun.actors.telemetry.monitor import Monitor
from forerun.actors.tuning import punctual_loop
from forerun.storage.protocol import FromLog, ToLog
from forerun.storage.rows import Pool
from forerun.workflows import definition
from forerun.workflows.hold import Hold
from forerun.workflows.holder import Holder

SHARED_CAPACITY = 10_000
_ROUNDS_A_FLUSH = 64  # so that a step that never stops emitting can't keep writes from leaving
_LINGER_WHEN_DEDICATED = 5.0  # a new actor costs more than a short sleep in this one


class HoldLoop:
    def __init__(self, home: Home, name: str, pool: str, monitor: Monitor) -> None:
        self.pool = pool
        self.monitor = monitor
        self.loop = punctual_loop()
        self.shelf = StoreShelf(StoreAccess(home))
        self.runner = RemoteRunner(self.loop, home, name, Pool.named(pool).version, monitor)
        self.busy_at = time.monotonic()
        self._scheduled = False
        self._rounds = 0
        self._alarm = Alarm(self.loop, self.schedule)
        self._lines = [
            _Line(self, home.actor(log_name(index)), name, home.shards) for index in range(home.shards)
        ]
        self.holders = [line.holder for line in self._lines]
        self.schedule()
        self.thread = threading.Thread(target=self.loop.run_forever, name="forerun-holds", daemon=True)
        self.thread.start()

    def hold_of(self, run_id: str) -> Hold | None:
        return next((hold for line in self._lines if (hold := line.holder.holds.get(run_id))), None)

    def held(self) -> list[str]:
        return [run_id for line in self._lines for run_id in list(line.holder.holds)]

    def body_of(self, reference: str) -> definition.Body:
        self.shelf.install(Pool.named(self.pool).version)
        return definition.body_of(reference)

    def schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self.loop.call_soon(self._round)

    def _round(self) -> None:
        """Advances the holds, lets the steps that they started run, and sends once nothing moves."""
        moved = False
        try:
            for line in self._lines:
                moved = line.holder.advance() or moved
        finally:
            self._scheduled = False
        if moved:
            self.busy_at = time.monotonic()
            self._rounds += 1
            self.schedule()
            if self._rounds < _ROUNDS_A_FLUSH:
                return
        self._rounds = 0
        for line in self._lines:
            line.channel.flush()
            self._alarm.set(line.holder.next_due())


class _Line:
    """A holder as the peer of a channel."""

    def __init__(self, driver: HoldLoop, log: Any, name: str, shards: int) -> None:
        self._driver = driver
        self._shared = Pool.named(driver.pool).kind == "shared"
        self._capacity = max(SHARED_CAPACITY // shards, 1) if self._shared else 1
        self.holder = Holder(
            driver.runner,
            driver.shelf,
            time.time,
            driver.schedule,
            observer=driver.monitor,
            body_of=driver.body_of,
        )
        if Pool.named(driver.pool).kind == "run":
            self.holder.linger = _LINGER_WHEN_DEDICATED
        self.channel = Channel(driver.loop, log, name, self)

    def hello(self) -> list[ToLog]:
        return self.holder.hello(self._driver.pool, self._capacity)

    def take(self) -> list[ToLog]:
        return [*self.holder.take()]

    def expects_mail(self) -> bool:
        return True

    def preparation(self) -> Callable[[], object] | None:
        shelf = self._driver.shelf
        return shelf.save if shelf.unsaved else None

    def receive(self, mail: list[FromLog]) -> None:
        self.holder.receive(mail)
        self._driver.schedule()

    def failed(self, error: Exception | None) -> None:
        """Holds go on as far as their depth allows, and the next session resends their writes."""
