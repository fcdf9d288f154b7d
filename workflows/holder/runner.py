"""Connects attempts, which live on the holder's loop, to their bodies, which run on another loop or thread.

So a body that blocks can't hold back a commit, a timeout or a cancellation.
"""

import asyncio
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from typing import Any

from forerun.errors import EngineError, StepTimeout
from forerun.storage.codec.blobs import INLINE_BYTES
from forerun.workflows.define.steps import StepInfo, running_step
from forerun.workflows.failover.classify import is_terminal
from forerun.workflows.holder.attempts import Attempt
from forerun.workflows.holder.bodies import THREADS, Body, BodyExecutor, Phase
from forerun.workflows.holder.body_loop import BodyLoop, Inbox
from forerun.workflows.holder.pipeline import CHUNK_OVERHEAD
from forerun.workflows.vm.abort import Abort

GRACE_SECONDS = 5.0
_UNCHECKED_BYTES = 64 << 10  # After emitting this much, a step waits until the pipeline has room.
_SHORTEST_EXTENSION = 0.05


class Execution(Body):
    """One attempt's body, and the `RunningStep` through which that body reaches its run."""

    outlines = True

    def __init__(self, runner: "InlineRunner", attempt: Attempt) -> None:
        call, step = attempt.call, attempt.call.step
        super().__init__(f"the step {step.name}", step.fn, step.is_async, call.args.load, call.context.copy())
        self.context.run(running_step.set, self)
        self.attempt = attempt
        self.ahead = attempt.ahead
        self.inherited = attempt.attempts.checkpoints.of(attempt.call.position)
        self.trace: Any = None
        self.wait: float | None = None
        self.timed_out = False
        self.timer: asyncio.TimerHandle | None = None
        self._runner = runner
        self._signals: dict[str, Abort] = {}
        self._unchecked_bytes = 0

    def began(self) -> None:
        if self.attempt.call.step.timeout is not None:
            self._runner.inbox.post(self._runner.watch_time, self, self._runner.clock_of(self))

    def ended(self, outcome: bytes | BaseException) -> None:
        self._runner.inbox.post(self._runner.finish, self, outcome)

    @property
    def in_handler(self) -> bool:
        return self.attempt.hold.vm.options.in_handler

    def info(self) -> StepInfo:
        return self.attempt.info()

    async def emit(self, stream: str, value: bytes) -> None:
        self._runner.inbox.post(self.attempt.emit, stream, value)
        self._unchecked_bytes += len(value) + CHUNK_OVERHEAD
        if self._unchecked_bytes < _UNCHECKED_BYTES and not self.attempt.hold.pipeline.is_backed_up:
            await asyncio.sleep(0)  # This lets other bodies run, and a cancellation in.
            return
        self._unchecked_bytes = 0
        room = Future[None]()
        self._runner.inbox.post(self.attempt.when_room, len(value) > INLINE_BYTES, partial(_settle, room))
        await asyncio.wrap_future(room)

    def set_attributes(self, values: dict[str, str | None]) -> None:
        self.attempt.hold.vm.admit_step_attributes(values)
        self._runner.inbox.post(self.attempt.set_attributes, values)

    def checkpoint(self, value: bytes) -> Future[None]:
        def tell(stored: bool) -> None:
            replaced = EngineError(f"this attempt of {self.label} is over, so it can't save a checkpoint")
            _settle(done, None if stored else replaced)

        done = Future[None]()
        self._runner.inbox.post(self.attempt.checkpoint, value, tell)
        return done

    def committed(self) -> Future[None]:
        def tell(stored: bool) -> None:
            lost = EngineError(f"{self.label} started early, on results that were never committed")
            _settle(done, None if stored else lost)

        done = Future[None]()
        self._runner.inbox.post(self.attempt.when_committed, tell)
        return done

    def announce_abort(self, position: str, reason: bytes) -> None:
        self._runner.inbox.post(self.attempt.abort, position, reason)

    def signal(self, position: str) -> Abort:
        if position not in self._signals:
            attempt, runner = self.attempt, self._runner
            announce = partial(self.announce_abort, position)
            view = Abort.view(position, announce, attempt.attempts.abort_reason(position))
            self._signals[position] = view
            # The user's callbacks may touch the body's tasks, so they run on the bodies' loop.
            runner.inbox.post(attempt.listen, position, partial(runner.trip, view))
        return self._signals[position]


class InlineRunner:
    """The `Runner` that runs bodies in this process, and enforces their timeouts from the holder's `loop`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, body_loop: BodyLoop) -> None:
        self.loop = loop
        self.body_loop = body_loop
        self.inbox = Inbox(loop)
        self.executor = BodyExecutor(body_loop)

    @property
    def is_clogged(self) -> bool:
        """Whether so many threads were left behind that the process should be replaced."""
        return len(self.executor.left_behind) + len(self.body_loop.left_behind) >= THREADS // 4

    def start(self, attempt: Attempt) -> None:
        attempt.work = Execution(self, attempt)
        self.launch(attempt.work)

    def launch(self, execution: Execution) -> None:
        """A driver overrides this to run the body elsewhere, or a mock in its place."""
        self.executor.start(execution)

    def has_begun(self, attempt: Attempt) -> bool:
        return attempt.work.phase is not Phase.QUEUED

    def withdraw(self, attempt: Attempt) -> bool:
        if withdrawn := self.executor.withdraw(attempt.work):
            self.release(attempt.work, asyncio.CancelledError())
        return withdrawn

    def cancel(self, attempt: Attempt) -> None:
        self.executor.cancel(attempt.work)
        if not attempt.live:
            self.executor.leave_behind(attempt.work)

    def finish(self, execution: Execution, outcome: bytes | BaseException) -> None:
        attempt = execution.attempt
        if attempt.work is None:  # It was left behind at its timeout.
            return
        if execution.timed_out and not isinstance(outcome, bytes):
            outcome, execution.final = _timeout_error(execution), False
        self.release(execution, outcome)
        if isinstance(outcome, bytes):
            attempt.complete(outcome, execution.trace)
        elif isinstance(outcome, Exception):
            attempt.fail(outcome, execution.trace, execution.final or is_terminal(outcome), execution.wait)
        else:
            attempt.cancelled()

    def release(self, execution: Execution, outcome: bytes | BaseException) -> None:
        """Called when the runner is done with an execution. A driver extends this to record the outcome."""
        if execution.timer:
            execution.timer.cancel()
        # These cycles would keep the run's memory until a collection.
        execution.attempt.work, execution.context = None, Context()

    def trip(self, view: Abort, reason: bytes) -> None:
        self.executor.inbox.post(self.body_loop.call_soon, view.trip, reason)

    def clock_of(self, execution: Execution) -> float:
        """An async body's clock stands still while another body blocks their loop."""
        return self.loop.time() - (self.body_loop.time_lost(execution) if execution.is_async else 0.0)

    def watch_time(self, execution: Execution, began: float) -> None:
        timeout = execution.attempt.call.step.timeout
        if timeout is None or execution.phase is Phase.ENDED:
            return
        if (left := began + timeout - self.clock_of(execution)) > 0:
            delay = max(left, _SHORTEST_EXTENSION) if execution.timer else left
            execution.timer = self.loop.call_later(delay, self.watch_time, execution, began)
            return
        execution.timed_out = execution.cancelling = True
        self.executor.interrupt(execution)
        # A thread can't be stopped. An async body gets a grace period to unwind.
        grace = GRACE_SECONDS if execution.phase is Phase.ON_LOOP else 0.0
        execution.timer = self.loop.call_later(grace, self._abandon, execution)

    def close(self) -> None:
        self.executor.close()
        self.body_loop.end(patience=1.0)

    def _abandon(self, execution: Execution) -> None:
        if (running := self.body_loop.running) and running[0] is execution:
            execution.attempt.hold.harms_neighbours = True
        self.executor.leave_behind(execution)
        self.finish(execution, _timeout_error(execution))


def _timeout_error(execution: Execution) -> StepTimeout:
    return StepTimeout(
        f"{execution.label} took longer than its timeout of {execution.attempt.call.step.timeout} s"
    )


def _settle(future: Future[None], error: Exception | None = None) -> None:
    if future.set_running_or_notify_cancel():
        future.set_exception(error) if error else future.set_result(None)
