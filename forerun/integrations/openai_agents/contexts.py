"""Gives each attempt of a tool or a handoff's callback its own `RunContextWrapper`."""

import copy
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from agents import RunContextWrapper

from forerun.integrations import contexts
from forerun.integrations.closures import StepOptions

T = TypeVar("T")
W = TypeVar("W", bound=RunContextWrapper[Any])


async def run_with_context(
    name: str, body: Callable[[W], Awaitable[T]], wrapper: W, options: StepOptions, /, **identity: Any
) -> T:
    """Runs `body` as a step, then makes its changes to the workflow's own context."""

    def call(context: Any) -> Awaitable[T]:
        own = copy.copy(wrapper)
        own.usage, own.context = copy.deepcopy(wrapper.usage), context
        return body(own)

    return await contexts.run_with_context(name, call, wrapper.context, options, **identity)
