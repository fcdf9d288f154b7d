"""A model of Ray's tasks and of `step_worker.py`, for the real `RemoteRunner` to drive."""

import asyncio
from concurrent.futures import Future
from contextvars import Context
from functools import partial

from ray.exceptions import TaskCancelledError, WorkerCrashedError

from forerun.actors.run.step_mail import AbortedHere, Emitted, Ending, News
from forerun.actors.run.step_worker import QUIET_SECONDS
from forerun.storage.codec.exceptions import capture
from forerun.workflows.define.steps import running_step
from forerun.workflows.holder.bodies import Body, Phase
from forerun.workflows.vm.abort import Abort

from .loops import Executor, Loop


class Worker(Body):
    """One task's process. It is also the task's object reference, and its body's `RunningStep`."""

    def __init__(self, host, execution, number):
        attempt, world = execution.attempt, host.world
        super().__init__(execution.label, execution.fn, execution.is_async, execution.load, Context())
        self.context.run(running_step.set, self)
        self.host, self.attempt, self.ahead, self.info = host, attempt, attempt.ahead, attempt.info
        self.inherited = execution.inherited
        self.loop = Loop(world)
        self._number = number
        self._executor = Executor(self.loop, self.loop)
        self._result = Future()
        self._started = False
        self._ending = None
        self._doom = None  # the error with which Ray will report its end
        self._signals, self._outbox, self._sender, self._batches = {}, [], None, 0
        self._spawn(self._start())
        world.workers.append(self)

    # As Ray.

    def future(self):
        return self._result

    def cancel(self, force, recursive):
        if force or not self._started:
            self._doom = TaskCancelledError()
        else:
            self._executor.cancel(self)

    @property
    def is_doomed(self):
        """Its end takes a while, and until then its body goes on."""
        return self._doom or self.host.closed

    def turn(self):
        self.loop.turn()
        if self._ending:
            self._exit()
            self._result.set_result(self._ending)

    def die(self):
        self._exit()
        self._result.set_exception(self._doom or WorkerCrashedError())

    def _exit(self):
        self.host.world.workers.remove(self)
        self.loop.end()

    # As the body's `RunningStep`.

    async def emit(self, stream, value):
        self._write(Emitted(stream, value))
        await asyncio.sleep(0)

    def set_attributes(self, values):
        self._write(values)

    def committed(self):
        async def ask():
            if await self._ask(lambda task: task.committed()):
                done.set_result(None)
            else:
                self._doom = WorkerCrashedError()

        done = Future()
        done.set_running_or_notify_cancel()
        self._spawn(ask())
        return done

    def signal(self, position):
        async def ask():
            if (reason := await self._ask(lambda task: task.signal(position))) is not None:
                self._signals[position].trip(reason)

        if position not in self._signals:
            self._signals[position] = Abort.view(position, partial(self._announce, position), None)
            self._spawn(ask())
        return self._signals[position]

    def ended(self, outcome):
        self._spawn(self._return(outcome))

    # As the worker's main thread.

    def _spawn(self, coroutine):
        return self.loop.create_task(coroutine, context=Context())

    async def _start(self):
        await self.loop.pause()
        self._started = True
        self._executor.start(self)
        if self.attempt.call.step.timeout is None:
            await asyncio.sleep(QUIET_SECONDS)
        news = News(False, {})
        while news := await self._ask(lambda task, known=news: task.news(known, "", 0)):
            for position, reason in news.reasons.items():
                self._signals[position].trip(reason)
            if news.cancelling:
                self._executor.cancel(self)
        self._doom = WorkerCrashedError()

    async def _return(self, outcome):
        if self._sender:
            await self._sender
        if isinstance(outcome, BaseException):
            outcome = capture(outcome) if isinstance(outcome, Exception) else None
        self._ending = Ending(outcome, self.final, None, None, self._outbox)

    def _announce(self, position, reason):
        self._write(AbortedHere(position, reason))

    def _write(self, write):
        self._outbox.append(write)
        if self._sender is None or self._sender.done():
            self._sender = self._spawn(self._send())

    async def _send(self):
        while self._outbox and self.phase is not Phase.ENDED:
            batch, self._outbox = self._outbox, []
            self._batches += 1
            for _ in range(self.host.world.rng.choice((1, 1, 1, 2))):  # A call whose answer is lost repeats.
                await self._ask(lambda task, batch=batch: task.writes(self._batches, batch))

    async def _ask(self, call):
        async def serve():
            task = self.host.runner.remote.get(self._number)
            answer.set_result(await call(task) if task else None)

        answer = Future()
        await self.loop.pause()
        if not self.host.closed:
            self.host.loop.create_task(serve(), context=Context())
        return await asyncio.wrap_future(answer)
