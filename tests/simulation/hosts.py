"""A run actor: real holders, and a runner whose step bodies move only when the simulation says."""

import asyncio
from functools import partial

from forerun.storage.protocol import Park
from forerun.storage.rows import Pool
from forerun.storage.values import encode
from forerun.workflows.abort import Abort
from forerun.workflows.holder import Holder, Observer
from forerun.workflows.steps import running_step

from .ledger import require
from .network import Line
from .program import program

CRASH_LOOP = "its process died again and again"


class Body:
    """One attempt's coroutine, and the `RunningStep` that it sees."""

    def __init__(self, attempt, witness):
        self.attempt = attempt
        self.interrupted = False
        self.view = self.label = None  # the witness's
        self._witness = witness
        self._signals = {}
        self._coroutine = None

    def info(self):
        return self.attempt.info()

    async def emit(self, stream, value):
        self.attempt.emit(stream, value)
        await asyncio.sleep(0)

    def signal(self, position):
        if position not in self._signals:
            view = self._signals[position] = Abort.view(position, partial(self.attempt.abort, position), None)
            self.attempt.listen(position, view.trip)
        return self._signals[position]

    def begin(self):
        """Has the side effect at once. The outcome comes later, as a `Runner` promises."""
        self._ending = self._run_to_pause()

    def resume(self):
        """True once the attempt has ended."""
        if not (ending := self._ending or self._run_to_pause()):
            return False
        self.view.running.discard(self.label)
        ending()
        return True

    def _run_to_pause(self):
        attempt, self._witness.body = self.attempt, self
        token = running_step.set(self)
        try:
            if self._coroutine is None:
                args, _ = attempt.call.args.load()
                self._coroutine = attempt.call.step.fn(*args)
            if self.interrupted:
                self._coroutine.throw(asyncio.CancelledError())
            self._coroutine.send(None)
        except StopIteration as done:
            return partial(attempt.complete, encode(done.value))
        except asyncio.CancelledError:
            return attempt.cancelled
        except Exception as error:
            return partial(attempt.fail, error.with_traceback(None))
        finally:
            running_step.reset(token)
        return None


class Host(Observer):
    def __init__(self, world, name, pool):
        rng = world.rng
        self.world, self.name, self.pool = world, name, pool
        self.frozen_until = 0
        self.evicted = False
        self.bodies = []
        self.skew = rng.choice((0, 0, 0.004, -0.004))
        self.capacity = rng.choice((1, 100, 100)) if Pool.named(pool).kind == "shared" else 1
        self.desks = [Desk(self, log) for log in world.logs]

    def clock(self):
        return self.world.now + self.skew

    def start(self, attempt):
        attempt.work = Body(attempt, self.world.witness)
        self.bodies.append(attempt.work)
        attempt.work.begin()

    def has_begun(self, attempt):
        return True

    def cancel(self, attempt):
        # Some bodies are like threads, which run to their end.
        attempt.work.interrupted = attempt.work.interrupted or self.world.rng.random() < 0.7

    def began(self, hold):
        self.world.witness.hold_began(hold)
        self.world.happened["holds alone"] += hold.alone

    def ended(self, hold, fenced):
        if not fenced and not hold.broken:
            self.world.witness.settle(hold)

    def resume_body(self):
        body = self.world.rng.choice(self.bodies)
        if body.resume():
            self.bodies.remove(body)
        if self.world.rng.random() < 0.8:
            for desk in self.desks:
                desk.advance()

    def close(self):
        for desk in self.desks:
            desk.holder.close()
            desk.line.close()


class Desk:
    """One holder, as the peer of a line to one log."""

    def __init__(self, host, log):
        world, rng = host.world, host.world.rng
        self.host = host
        self.stirred = self.advanced = False
        self.holder = Holder(
            host,
            world.shelf,
            host.clock,
            partial(setattr, self, "stirred", True),
            linger=rng.choice((0, 0.02, 0.5)),
            cached_vms=rng.choice((0, 1, 100, 100)),
            append_bytes=rng.choice((1, 150, 1 << 20, 1 << 20, 1 << 20)),
            observer=host,
            body_of=lambda reference: program.fn,
        )
        self.line = Line(host.name, self, log)

    def is_due(self):
        return self.stirred or self.holder.next_due() <= self.host.clock()

    def advance(self):
        if not self.is_due():
            return
        self.stirred = False
        self.advanced = self.holder.advance() or self.advanced
        for hold in self.holder.holds.values():
            if hold.broken:
                require(CRASH_LOOP in hold.broken.detail, f"{hold.run_id} stalled: {hold.broken.detail}")
            elif not hold.pipeline.ahead and not hold._entries:
                self.host.world.witness.settle(hold)

    def work(self):
        self.advance()
        if self.host.world.rng.random() < 0.7 or not self.stirred:
            self.line.flush()

    def hello(self):
        self.advanced = True
        return self.holder.hello(self.host.pool, self.host.capacity)

    def take(self):
        self.advanced = False
        appends = self.holder.take()
        self.host.world.happened["parks"] += sum(isinstance(each.leave, Park) for each in appends)
        self.host.world.ledger.authors.update({(each.run_id, each.events): each.token for each in appends})
        return appends

    def has_mail(self):
        return self.advanced

    def receive(self, mail):
        self.holder.receive(mail)
        if self.host.world.rng.random() < 0.7:
            self.advance()
