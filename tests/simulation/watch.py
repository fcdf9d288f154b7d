"""A blocked run actor's heartbeats, through the real `Watchdog` and `WatchedActor`."""

import math

from forerun.actors.cluster.settings import Settings
from forerun.actors.run.watchdog import Blockage, Watchdog
from forerun.actors.supervisor.heartbeats import WatchedActor
from forerun.storage.model.messages import Drain

_INTERVAL = 1.0
_SETTINGS = Settings(stuck_after=2 * _INTERVAL)


class Watch:
    """An actor whose loops turn has nothing to report, so pulses begin with a block and end after it."""

    def __init__(self, host):
        self.host, self.world = host, host.world
        self.due = math.inf
        self.member = WatchedActor(host.name, None, host.pool, _SETTINGS, self._order)
        self._watchdog = Watchdog(host, _SETTINGS, _INTERVAL)
        self._culprit, self._stuck_for = "", 0.0

    def begin(self):
        if self.due == math.inf:
            self.due = self.world.now + self.world.rng.choice((0, 0.01, _INTERVAL))

    def block_holders(self, seconds):
        """As when one run's code computes for that long."""
        host = self.host
        if (held := host.held()) and not host.is_stuck:
            self._culprit, self._stuck_for = self.world.rng.choice(held), 0.0
            host.loop.block(seconds)
            self.begin()

    def pulse(self):
        host = self.host
        blockage = self._watchdog.check()
        if host.is_stuck:  # The watchdog would find the culprit on that thread's stack.
            self._stuck_for += _INTERVAL
            if self._stuck_for >= _SETTINGS.stuck_after:
                blockage = Blockage(self._culprit, "explain", "its code runs on and on", host.retire())
        blocked = host.is_stuck or host.bodies.blocked_until is not None
        self.due = self.world.now + _INTERVAL if blocked else math.inf
        self.world.supervisor_due = True
        if blockage and (eviction := _result(self.member._judge(blockage))):
            self.world.crash(host, eviction)

    def drain_if_retired(self):
        if self.host.runner.is_clogged and not self.host.retired:
            self.world.happened["actors clogged"] += 1
            self.host.retire()
        if self.host.retired and not self.member.draining:
            _result(self.member.drain())

    async def _order(self, order):
        self.world.happened["surrenders"] += not isinstance(order, Drain)
        self.world.order(order)


def _result(coroutine):
    """Runs a coroutine that never waits."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError(f"{coroutine} waited")
