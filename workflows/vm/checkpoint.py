"""`checkpoint`, which both kinds of step body can call."""

import asyncio
from collections.abc import Awaitable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, NoReturn

from forerun import checks
from forerun.errors import LimitExceeded
from forerun.workflows.define.steps import require_step
from forerun.workflows.vm.calls import encode_as
from forerun.workflows.vm.loop import running_loop


def checkpoint(value: Any) -> Awaitable[None]:
    """Saves the step's progress, which its next attempt finds in `step_info().checkpoint`.

    It is over once the value is committed. Await it in an `async def`, and simply call it in a `def`.
    """
    step = require_step("checkpoint()")
    data = encode_as(value, "the value for", "checkpoint()")
    if len(data) > checks.CHECKPOINT_BYTES:
        raise LimitExceeded(
            f"a checkpoint can have {checks.CHECKPOINT_BYTES >> 20} MiB, and this has {len(data):,} bytes. "
            "Keep it elsewhere and save its address"
        )
    committed = step.checkpoint(data)
    if running_loop() is not None:
        return _wait(committed)
    committed.result()
    return _Done()


async def _wait(committed: Future[None]) -> None:
    await asyncio.wrap_future(committed)


class _Done(Coroutine[None, None, None]):
    """A coroutine that `asyncio.run` accepts, and that Python doesn't warn about if it is dropped."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()

    def send(self, value: None) -> NoReturn:
        raise StopIteration

    def throw(self, error: Any, *rest: Any) -> NoReturn:
        raise error

    def close(self) -> None:
        pass
