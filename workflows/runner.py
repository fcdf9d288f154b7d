"""Runs step bodies on an ordinary asyncio loop: an `async def` as a task, and a `def` on a thread."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from forerun.storage.blobs import INLINE_BYTES
from forerun.storage.errors import LimitExceeded, StepError, StepTimeout, UnstorableValue
from forerun.storage.limits import attribute_names_after
from forerun.storage.values import decode
from forerun.workflows.abort import Abort
from forerun.workflows.attempts import Attempt
from forerun.workflows.calls import encode_as
from forerun.workflows.failover.classify import is_terminal
from forerun.workflows.loop import resolve, running_loop
from forerun.workflows.steps import RunningStep, Step, StepInfo, running_step

_THREADS = 1024
GRACE_SECONDS = 5.0


class Execution:
    """One attempt's body, and what that body sees of its run."""

    __slots__ = ("attempt", "cancelling", "final", "loop", "on_thread", "task", "timed_out", "timer", "trace")

    def __init__(self, attempt: Attempt, loop: asyncio.AbstractEventLoop) -> None:
        self.attempt = attempt
        self.loop = loop
        self.trace: Any = None
        self.final = False
        self.cancelling = False
        self.timed_out = False
        self.on_thread = False
        self.task: asyncio.Task[None] | None = None  # None until the body has begun
        self.timer: asyncio.TimerHandle | None = None

    def info(self) -> StepInfo:
        return self.attempt.info()

    async def emit(self, stream: str, value: bytes) -> None:
        if running_loop() is not self.loop:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.emit(stream, value), self.loop))
            return
        attempt = self.attempt
        attempt.emit(stream, value)
        pipeline = attempt.hold.pipeline
        # A large value waits on the shelf, where the pipeline doesn't weigh it, so it goes one at a time.
        stored_at = pipeline.written if len(value) > INLINE_BYTES else 0
        await asyncio.sleep(0)  # lets the chunk leave while the step goes on
        while attempt.live and (pipeline.is_backed_up or pipeline.confirmed < stored_at):
            room = self.loop.create_future()
            attempt.attempts.on_room.append(partial(resolve, room))
            await room

    def set_attributes(self, values: dict[str, str | None]) -> None:
        vm = self.attempt.hold.vm
        vm.step_attribute_names = attribute_names_after(vm.step_attribute_names, values)
        self._on_loop(self.attempt.set_attributes, values)

    def signal(self, position: str) -> Abort:
        return self.attempt.signal(position, partial(self._on_loop, self.attempt.abort, position))

    def _on_loop(self, fn: Callable[..., object], *args: Any) -> None:
        if running_loop() is self.loop:
            fn(*args)
        else:
            self.loop.call_soon_threadsafe(fn, *args)


class LoopRunner:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, on_end: Callable[[Attempt], object] | None = None
    ) -> None:
        self.loop = loop
        self._on_end = on_end
        self._threads = ThreadPoolExecutor(_THREADS, "forerun-step")
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, attempt: Attempt) -> None:
        execution = attempt.work = Execution(attempt, self.loop)
        # The loop keeps the task alive until its first step, and `_run` does from there.
        self.loop.create_task(self._run(execution), context=Context())

    def cancel(self, attempt: Attempt) -> None:
        execution: Execution = attempt.work
        if not execution.cancelling:
            execution.cancelling = True
            # A thread can't be interrupted, so the attempt goes on until the thread has ended.
            if execution.task and not execution.on_thread:
                execution.task.cancel()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def body(self, execution: Execution, step: Step[Any, Any]) -> Awaitable[bytes]:
        """Runs the step and encodes its result. A driver overrides this to run it elsewhere, or a mock."""
        return self.call(execution, step.fn, step.is_async)

    async def call(self, execution: Execution, fn: Callable[..., Any], is_async: bool) -> bytes:
        call = execution.attempt.call
        execution.on_thread = not is_async
        value = await invoke(fn, call.args.encoded(), None if is_async else self.on_thread)
        return encode_result(execution, value, call.step.name)

    def on_thread(self, work: Callable[[], Any]) -> Awaitable[Any]:
        return self.loop.run_in_executor(self._threads, work)

    async def _run(self, execution: Execution) -> None:
        attempt = execution.attempt
        if execution.cancelling:
            attempt.cancelled()
            return
        step = attempt.call.step
        task = execution.task = asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        running_step.set(execution)
        self.set_timeout(execution, step)
        try:
            value = await self.body(execution, step)
        except BaseException as error:
            if execution.timed_out:
                attempt.fail(_timeout_error(step), execution.trace)
            elif execution.cancelling and isinstance(error, asyncio.CancelledError):
                attempt.cancelled()
            else:
                attempt.fail(error, execution.trace, execution.final or is_terminal(error))
        else:
            attempt.complete(value, execution.trace)
        finally:
            self._tasks.discard(task)
            execution.task = None
            if execution.timer:
                execution.timer.cancel()
            if self._on_end:
                self._on_end(attempt)
            attempt.work = None

    def set_timeout(self, execution: Execution, step: Step[Any, Any]) -> None:
        if step.timeout is not None:
            execution.timer = self.loop.call_later(step.timeout, self._time_out, execution)

    def _time_out(self, execution: Execution) -> None:
        """A thread is left to finish unheard. A body that ignores its cancellation is, a little later."""
        assert execution.task is not None
        execution.timed_out = True
        execution.task.cancel()
        attempt = execution.attempt
        execution.timer = self.loop.call_later(GRACE_SECONDS, attempt.fail, _timeout_error(attempt.call.step))


async def invoke(
    fn: Callable[..., Any], data: bytes, on_thread: Callable[[Callable[[], Any]], Awaitable[Any]] | None
) -> Any:
    """Calls a body with its encoded arguments. `on_thread` is for a `def`."""
    args, kwargs = decode(data, importing=True)  # a copy, so the body can't change the code's state
    if on_thread is None:
        return await fn(*args, **kwargs)
    return await on_thread(partial(copy_context().run, _guarded, fn, args, kwargs))


def encode_result(running: RunningStep, value: Any, name: str) -> bytes:
    try:
        return encode_as(value, "the result of the step", name)
    except (UnstorableValue, LimitExceeded):
        running.final = True
        raise


def _timeout_error(step: Step[Any, Any]) -> StepTimeout:
    return StepTimeout(f"the step {step.name} took longer than its timeout of {step.timeout} s")


def _guarded(fn: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return fn(*args, **kwargs)
    except StopIteration as error:  # a future can't carry it
        raise StepError(f"the step raised {error!r}") from error
