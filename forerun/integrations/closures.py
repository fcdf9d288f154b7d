"""Steps whose body is a closure, for libraries that hand over their work as a function to call."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, TypedDict, TypeVar

from forerun.errors import InvalidInput
from forerun.workflows.define.queueing import AnyQueue
from forerun.workflows.define.retry import Duration, Retry
from forerun.workflows.define.steps import Step

T = TypeVar("T")


class StepOptions(TypedDict, total=False):
    """The options of `forerun.step` that a closure can have, since it runs in its workflow's process."""

    retry: Retry
    timeout: Duration | None
    barrier: bool
    speculative: bool
    queue: AnyQueue | None


def checked_options(options: StepOptions | None, what: str) -> StepOptions:
    """Refuses bad options when the agent is defined, and not at its first call."""
    options = {} if options is None else options
    if not isinstance(options, dict) or options.keys() - StepOptions.__annotations__:
        raise InvalidInput(f"{what} is a dict of {', '.join(StepOptions.__annotations__)}: got {options!r}")
    Step(checked_options, name=what, **options)
    return options


def options_of(step: Step[Any, Any]) -> StepOptions:
    """The options of a step that the user gave to an agent as a tool."""
    return StepOptions(
        retry=step.retry, timeout=step.timeout, barrier=step.barrier, speculative=step.speculative
    )


def never_retrying(is_hopeless: Callable[[BaseException], bool], options: StepOptions) -> StepOptions:
    """The options, without retries of those errors, unless they say themselves which errors to retry."""
    retry = options.get("retry") or Retry()
    if retry.on == Retry().on:
        retry = replace(retry, on=lambda error: not is_hopeless(error))
    return options | StepOptions(retry=retry)


class ClosureStep(Step[..., T]):
    """A step around an `async def` that is made for one call."""

    def _stand_for(self, fn: Callable[..., Any]) -> bool:
        """Nobody else sees it, so it needs no name or signature."""
        return True


async def run_as_step(
    name: str, body: Callable[[], Awaitable[T]], options: StepOptions, /, **identity: Any
) -> T:
    """Runs `body` as a step of the calling workflow.

    `identity` stands for the step's arguments. A replay compares it, and a repair hands a kept result to any
    call that has the same. So it must tell calls apart, and hold nothing that varies between replays.
    """

    async def call(**_: Any) -> T:
        return await body()

    step: Step[..., T] = ClosureStep(call, name=name, **options)
    return await step(**identity)


async def to_its_end(work: Awaitable[T]) -> T:
    """Holds a cancellation back until work that has a thread is over, as a `def` step does.

    Otherwise the workflow could compensate for a tool that is still running.
    """
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise
