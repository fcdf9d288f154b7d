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
    return await contexts.run_with_context(
        name, lambda context: body(_around(context, wrapper)), wrapper.context, options, **identity
    )


def frozen_wrapper(wrapper: W) -> Callable[[], W]:
    """A function that gives copies with the context as it is now. Changes to those are dropped."""
    make = contexts.frozen(wrapper.context)[0]
    return lambda: _around(make(), wrapper)


def _around(context: Any, wrapper: W) -> W:
    own = copy.copy(wrapper)
    own.usage, own.context = copy.deepcopy(wrapper.usage), context
    return own
