"""Event loops that run on the simulated clock, and only when the simulation gives them a turn."""

import asyncio
import heapq
import math
from contextvars import copy_context
from selectors import SelectSelector

from forerun.workflows.holder import bodies
from forerun.workflows.holder.body_loop import BodyLoop, current_owner


class _TakesTurns:
    """Replaces the part of an asyncio loop that waits. Its tasks, futures and timers are asyncio's own."""

    def __init__(self, world, *args):
        self.world = world
        self.blocked_until = None
        self.paused = []
        self.binding = None  # its means of calling routes
        self._tasks = []
        super().__init__(*args)

    def __del__(self):
        """It has no file to close."""

    def _write_to_self(self):
        """No thread sleeps in it, so none needs waking."""

    _make_self_pipe = _write_to_self

    def __enter__(self):
        asyncio._set_running_loop(self)

    def __exit__(self, *exception):
        asyncio._set_running_loop(None)

    def time(self):
        return self.world.now

    def create_task(self, coro, **options):
        self._tasks.append(task := super().create_task(coro, **options))
        return task

    def call_exception_handler(self, context):
        # A future's error that nobody read is reported by the garbage collector, at no fixed moment.
        if "future" not in context:
            self.world.ledger.expect(False, f"a callback raised {context.get('exception')!r}")

    def pause(self):
        """A wait that ends at some later move, with no need for time to pass."""
        self.paused.append(future := self.create_future())
        return future

    def next_due(self):
        if self.blocked_until is not None:
            return self.blocked_until
        timers = self._scheduled
        while timers and timers[0].cancelled():
            heapq.heappop(timers)
        return timers[0].when() if timers else math.inf

    def is_due(self):
        if self.blocked_until is not None:
            return self.blocked_until <= self.world.now
        return self._ready or self.paused or (self._scheduled and self.next_due() <= self.world.now)

    def turn(self):
        """Mostly runs all that is ready. Sometimes it stops after one callback, so that others cut in."""
        rng, ready = self.world.rng, self._ready
        if self.blocked_until is not None:
            self.unblock()
        while self.next_due() <= self.world.now:
            ready.append(heapq.heappop(self._scheduled))
        if self.paused and not ready:
            future = self.paused.pop(rng.randrange(len(self.paused)))
            if not future.done():
                future.set_result(None)
        briefly = rng.random() < 0.1
        with self:
            while ready and self.blocked_until is None:
                if not (handle := ready.popleft()).cancelled():
                    handle._run()
                    if briefly:
                        break

    def block(self, seconds):
        self.blocked_until = self.world.now + seconds

    def unblock(self):
        self.blocked_until = None

    def end(self, patience=None):
        """Its process is gone. Coroutines are closed here, or the garbage collector would do it later."""
        for task in self._tasks:
            if not task.done():
                task._log_destroy_pending = False
                task.get_coro().close()
            elif not task.cancelled():
                self.world.ledger.expect(not task.exception(), f"a task raised {task.exception()!r}")
        for queue in (self._tasks, self._ready, self._scheduled, self.paused):
            queue.clear()


class Loop(_TakesTurns, asyncio.BaseEventLoop):
    thread = None  # As if the holders always had a thread of their own, which allows every interleaving.


class Bodies(_TakesTurns, BodyLoop):
    """The real `BodyLoop`, which a body can block for a span of simulated time."""

    is_current = False

    def __init__(self, world):
        self.blocks = []  # the owner, start and end of each
        self._behind = 0.0
        super().__init__(world, SelectSelector())

    def time(self):
        return self.world.now - self._behind

    def block(self, seconds):
        super().block(seconds)
        self.blocks.append([current_owner.get(), self.world.now, math.inf])
        self._blocker = copy_context()

    def turn(self):
        super().turn()
        if self.blocked_until is not None:
            self.running = tuple(self.blocks[-1][:2])

    def unblock(self):
        """`BodyLoop` times each callback. So it is shown one that lasts from the block's start until now."""
        super().unblock()
        self.blocks[-1][2] = self.world.now
        self._behind = self.world.now - self.blocks[-1][1]
        self._blocker.run(self.call, setattr, (self, "_behind", 0.0))


class Executor(bodies.BodyExecutor):
    """The real executor, except that a thread is a task on `threads`, which nothing cancels or blocks."""

    def __init__(self, loop, threads):
        super().__init__(loop)
        self._threads = self
        self._thread_loop = threads

    def submit(self, use_thread, body):
        self._thread_loop.create_task(self._as_thread(use_thread, body), context=body.context.copy())

    async def _as_thread(self, use_thread, body):
        if self._leave_queue(body, bodies.Phase.ON_THREAD):
            try:
                outcome = bodies._encoded(body, await bodies._begin(body))
            except Exception as error:
                outcome = bodies._as_failure(body, error)
            bodies._end(body, outcome)
        use_thread(body)  # The body has left the queue, so this only gives the thread back.
