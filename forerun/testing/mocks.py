"""Runs a test's functions in place of steps' bodies."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from forerun.errors import InvalidInput
from forerun.workflows.define.steps import Step, stand_ins
from forerun.workflows.holder.body_loop import BodyLoop
from forerun.workflows.holder.runner import Execution, InlineRunner
from forerun.workflows.vm.loop import resolve, running_loop
from forerun.workflows.vm.patching import when_imported, wrap

Mocks = Mapping[Step[Any, Any], Callable[..., Any]]

# A mock that calls its own step reaches the real body.
_inside: ContextVar[tuple[Step[Any, Any], ...]] = ContextVar("forerun.mocks", default=())


class MockingRunner(InlineRunner):
    """Runs a step's mock if it has one, and tracks which steps are running."""

    def __init__(self, loop: asyncio.AbstractEventLoop, mocks: Mocks) -> None:
        super().__init__(loop, BodyLoop())
        self._mocks = mocks
        self._executions: dict[Execution, None] = {}

    def launch(self, execution: Execution) -> None:
        self._executions[execution] = None
        if (fake := self._mocks.get(step := execution.attempt.call.step)) is not None:
            execution.context.run(_inside.set, (step,))
            execution.fn = fake.fn if isinstance(fake, Step) else fake
            execution.is_async = inspect.iscoroutinefunction(execution.fn)
        super().launch(execution)

    def release(self, execution: Execution, outcome: bytes | BaseException) -> None:
        super().release(execution, outcome)
        del self._executions[execution]

    def executions(self) -> Iterator[Execution]:
        """Those that a run is waiting for."""
        return (each for each in self._executions if each.attempt.live)


def checked(mocks: Mocks | None) -> Mocks:
    if mocks is not None and not isinstance(mocks, Mapping):
        raise InvalidInput(f"mocks maps steps to functions: got a {type(mocks).__name__}")
    for step, fake in (mocks or {}).items():
        if not isinstance(step, Step) or not callable(fake):
            raise InvalidInput(f"mocks maps steps to functions: got {step!r}: {fake!r}")
    return mocks or {}


@contextmanager
def outside_workflows(mocks: Mocks) -> Iterator[None]:
    """Also replaces the steps where another step, or the test itself, awaits them."""
    before = dict(stand_ins)
    stand_ins.clear()
    stand_ins.update({step: partial(_stand_in, step, fake) for step, fake in mocks.items()})
    try:
        yield
    finally:
        stand_ins.clear()
        stand_ins.update(before)


@contextmanager
def waking_across_threads() -> Iterator[None]:
    """Lets a mock and its `async` test share an Event, Future or Queue, although each has its own thread."""
    with ExitStack() as undo:

        def make_threadsafe(loops: Any) -> None:
            wrap(undo, loops, "call_soon", partial(_call_soon, loops.call_soon_threadsafe))

        make_threadsafe(asyncio.BaseEventLoop)
        when_imported(undo, "uvloop", lambda uvloop: make_threadsafe(uvloop.Loop))
        wrap(undo, asyncio.Event, "set", _set_event)
        yield


def _call_soon(threadsafe: Any, original: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
    """Called from another thread, `call_soon` would leave the loop asleep."""
    return (threadsafe if _runs_elsewhere(loop) else original)(loop, *args, **kwargs)


def _set_event(original: Callable[[Any], None], event: Any) -> None:
    """Each waiter that wakes takes itself off the list which `set` is going through."""
    if not _runs_elsewhere(event._loop):
        original(event)
        return
    event._value = True
    for waiter in list(event._waiters):
        event._loop.call_soon_threadsafe(resolve, waiter, True)


def _runs_elsewhere(loop: asyncio.AbstractEventLoop | None) -> bool:
    return loop is not None and loop.is_running() and running_loop() is not loop


async def _stand_in(step: Step[Any, Any], fake: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    fn = step.fn if step in _inside.get() else fake
    token = _inside.set((*_inside.get(), step))
    try:
        work: Awaitable[Any] = (
            fn(*args, **kwargs) if inspect.iscoroutinefunction(fn) else asyncio.to_thread(fn, *args, **kwargs)
        )
        value = await work
        return await value if inspect.isawaitable(value) else value
    finally:
        _inside.reset(token)
