"""A run actor: the real holders, runner and rules for draining, on loops that the simulation turns."""

import threading
from functools import partial

from forerun.actors.run.hold_loop import HoldLoop, _Line
from forerun.actors.run.remote_runner import RemoteRunner
from forerun.errors import StoreUnavailable
from forerun.storage.model.messages import Capacity, Park
from forerun.storage.model.rows import Pool
from forerun.workflows.holder.holder import Holder, Observer

from .ledger import require
from .loops import Bodies, Executor, Loop
from .network import Line
from .program import program
from .watch import Watch
from .witness import runs_at_most_once
from .workers import Worker

CRASH_LOOP = "its process died again and again"
FAILED_FETCH = "a large value could not be read"


class Runner(RemoteRunner):
    def __init__(self, host):
        super().__init__(host.loop, host.bodies, None, None, host.name, "", host)
        self.executor = Executor(host.bodies, host.threads)
        self._host = host

    def launch(self, execution):
        hold, step = execution.attempt.hold, execution.attempt.call.step
        allowed = not hold.holder.stopping or runs_at_most_once(step)  # whose start may be in the log already
        self._host.world.ledger.expect(allowed, f"{hold.run_id} started a step on an actor that is stopping")
        execution.fn = partial(self._host.world.witness.watch_body, execution)
        super().launch(execution)

    def withdraw(self, attempt):
        withdrawn = super().withdraw(attempt)
        self._host.world.happened["bodies withdrawn"] += withdrawn
        return withdrawn

    def _submit(self, execution, number, step):
        return Worker(self._host, execution, number)

    async def _look_for_nodes(self):
        """Every task fits a node."""


class Host(HoldLoop, Observer):
    """It is also its holders' blob store and observer, and its runner's monitor."""

    tracing = None

    def __init__(self, world, name, pool, node):
        rng = world.rng
        self.world, self.name, self.pool = world, name, pool
        self.node = node  # None on the head
        self.frozen_until = 0
        self.evicted = self.closed = self.paused = self.retired = False
        self.has_connected = True
        self.skew = rng.choice((0, 0, 0.004, -0.004))
        self.capacity = rng.choice((1, 100, 100)) if Pool.named(pool).kind == "shared" else 1
        self.loop, self.bodies, self.threads = self.loops = Loop(world), Bodies(world), Loop(world)
        self.runner = Runner(self)
        self._draining_lock = threading.Lock()
        self.desks = self._lines = [Desk(self, log) for log in ([node] if node else world.logs)]
        self.holders = [desk.holder for desk in self.desks]
        self.watch = Watch(self)

    @property
    def is_stuck(self):
        """Whether its holders' thread is blocked."""
        return self.loop.blocked_until is not None

    @property
    def takes_runs(self):
        return not (self.evicted or self.paused or self.retired or self.watch.member.draining)

    def clock(self):
        return self.world.now + self.skew

    def next_due(self):
        holds = [] if self.is_stuck else [holder.next_due() - self.skew for holder in self.holders]
        return min(self.watch.due, *holds, *(loop.next_due() for loop in self.loops))

    def schedule(self):
        for desk in self.desks:
            desk.scheduled = True

    def keep(self, key, data):
        self.world.blob_cache.keep(key, data)

    def fetch(self, key):
        if self.world.strikes("failed fetch", 10):
            raise StoreUnavailable(FAILED_FETCH)
        return self.world.blob_cache.fetch(key)

    def fetch_revision(self, run_id, revision):
        if self.world.strikes("failed fetch", 10):
            raise StoreUnavailable(FAILED_FETCH)
        return self.world.blob_cache.fetch_revision(run_id, revision)

    def began(self, hold):
        self.world.witness.hold_began(hold)
        self.world.happened["holds alone"] += hold.alone

    def ended(self, hold, fenced):
        if not fenced and not hold.broken:
            self.world.witness.settle(hold)

    def attempt_ended(self, attempt):
        pass

    def turn(self, loop):
        """Often a body's end reaches its run, and the run's next body begins, before anything else moves."""
        loop.turn()
        if self.bodies.blocked_until is not None:
            self.watch.begin()
        if not self.is_stuck and self.world.rng.random() < 0.8:
            if self.loop.is_due():
                self.loop.turn()
            for desk in self.desks:
                desk.advance()

    def close(self):
        self.closed = True
        for desk in self.desks:
            desk.holder.close()
            desk.line.close()
        for loop in self.loops:
            loop.end()


class Desk(_Line):
    """One holder, as the peer of a line to one log."""

    def __init__(self, host, log):
        rng = host.world.rng
        self.host = self._driver = host
        self._capacity = self._offered = host.capacity
        self.scheduled = self.advanced = False
        self.holder = Holder(
            host.runner,
            host,
            host.clock,
            partial(setattr, self, "scheduled", True),
            linger=rng.choice((0, 0.02, 0.5)),
            cached_vms=(cached_vms := rng.choice((0, 1, 100, 100))),
            slow_seconds=-1 if cached_vms == 1 else 1,  # The simulated clock stands still while code runs.
            append_bytes=rng.choice((1, 150, 1 << 20, 1 << 20, 1 << 20)),
            observer=host,
            body_of=lambda reference: program.fn,
        )
        self.line = Line(host.name, self, log)

    def is_due(self):
        return self.scheduled or self.holder.next_due() <= self.host.clock()

    def advance(self):
        if not self.is_due():
            return
        self.scheduled = False
        with self.host.loop:
            self.advanced = self.holder.advance() or self.advanced
        for hold in self.holder.holds.values():
            if hold.broken:
                reason = hold.broken.detail
                is_upgraded = hold.broken.status == "running"
                require(
                    CRASH_LOOP in reason or reason == FAILED_FETCH or is_upgraded,
                    f"{hold.run_id} stalled: {reason}",
                )
            elif not hold.pipeline.ahead and not hold._entries:
                self.host.world.witness.settle(hold)

    def work(self):
        self.advance()
        if self.host.world.rng.random() < 0.7 or not self.scheduled:
            self.line.flush()

    def hello(self):
        self.advanced = True
        with self.host.loop:
            return super().hello()

    def take(self):
        self.advanced = False
        mail, world = super().take(), self.host.world
        for each in mail:
            if isinstance(each, Capacity):
                world.happened["capacity changes"] += 1
                continue
            world.ledger.authors[each.run_id, each.events] = each.epoch
            if isinstance(each.leave, Park):
                world.happened["parks"] += 1
                if each.leave.isolate:
                    world.happened["runs isolated"] += 1
                    world.witness.isolated(self.holder.holds[each.run_id])
        return mail

    def has_mail(self):
        return self.advanced or self._offered != self._room

    def receive(self, mail):
        self.holder.receive(mail)
        if self.host.world.rng.random() < 0.7:
            self.advance()
