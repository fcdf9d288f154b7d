"""Runs a test's functions in place of steps' bodies."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from forerun.storage.errors import InvalidInput
from forerun.workflows.attempts import Attempt
from forerun.workflows.runner import Execution, LoopRunner, encode_result, invoke
from forerun.workflows.steps import Step, stand_ins

Mocks = Mapping[Step[Any, Any], Callable[..., Any]]

# A mock that calls its own step reaches the real body.
_inside: ContextVar[tuple[Step[Any, Any], ...]] = ContextVar("forerun.mocks", default=())


class MockingRunner(LoopRunner):
    def __init__(self, loop: asyncio.AbstractEventLoop, mocks: Mocks) -> None:
        super().__init__(loop)
        self._mocks = mocks
        self._attempts: dict[Attempt, None] = {}

    def start(self, attempt: Attempt) -> None:
        self._attempts[attempt] = None
        super().start(attempt)

    def cancel(self, attempt: Attempt) -> None:
        if attempt.work.task is None:  # its body will never begin
            self._attempts.pop(attempt, None)
        super().cancel(attempt)

    def executions(self) -> Iterator[Execution]:
        """Those that a run is waiting for."""
        return (attempt.work for attempt in self._attempts if attempt.live)

    async def body(self, execution: Execution, step: Step[Any, Any]) -> bytes:
        try:
            if (fake := self._mocks.get(step)) is None:
                return await super().body(execution, step)
            return encode_result(execution, await self._mocked(execution, step, fake), step.name)
        finally:
            self._attempts.pop(execution.attempt, None)

    async def _mocked(self, execution: Execution, step: Step[Any, Any], fake: Callable[..., Any]) -> Any:
        _inside.set((step,))
        fake = fake.fn if isinstance(fake, Step) else fake
        execution.on_thread = not inspect.iscoroutinefunction(fake)
        value = await invoke(
            fake, execution.attempt.call.args.encoded(), self.on_thread if execution.on_thread else None
        )
        execution.on_thread = False
        return await value if inspect.isawaitable(value) else value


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
