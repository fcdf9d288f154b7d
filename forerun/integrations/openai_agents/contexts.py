"""Gives each attempt of a tool or a handoff's callback its own `RunContextWrapper`."""

import copy
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from agents import RunContextWrapper, Usage
from pydantic import BaseModel

from forerun.integrations import contexts
from forerun.integrations.closures import StepOptions

T = TypeVar("T")
W = TypeVar("W", bound=RunContextWrapper[Any])


@dataclass
class WithUsage:
    """The result of a step that ran an agent of its own, and what that agent used."""

    result: Any
    usage: Usage


async def run_with_context(
    name: str, body: Callable[[W], Awaitable[T]], wrapper: W, options: StepOptions, /, **identity: Any
) -> T:
    """Runs `body` as a step, then makes its changes to the workflow's own context and usage."""

    async def counted(context: Any) -> T | WithUsage:
        own = _around(context, wrapper)
        before = copy.copy(own.usage)
        known = len(before.request_usage_entries)
        result = await body(own)
        if own.usage.requests == before.requests:
            return result
        return WithUsage(result, _difference(own.usage, before, known))

    result = await contexts.run_with_context(name, counted, wrapper.context, options, **identity)
    if not isinstance(result, WithUsage):
        return result
    wrapper.usage.add(result.usage)
    return cast(T, result.result)


def _difference(now: Usage, before: Usage, known_entries: int) -> Usage:
    """What has been added to a usage. Adding replaces its details, so a shallow copy has the earlier ones."""

    def less(new: Any, old: Any) -> Any:
        made = copy.copy(new)
        for name, part in vars(new).items():
            if type(part) is int:
                setattr(made, name, part - (getattr(old, name, 0) or 0))
            elif isinstance(part, BaseModel):
                setattr(made, name, less(part, getattr(old, name, None)))
        return made

    added: Usage = less(now, before)
    added.request_usage_entries = now.request_usage_entries[known_entries:]
    return added


def frozen_wrapper(wrapper: W) -> Callable[[], W]:
    """A function that gives copies with the context as it is now. Changes to those are dropped."""
    make = contexts.frozen(wrapper.context)[0]
    return lambda: _around(make(), wrapper)


def _around(context: Any, wrapper: W) -> W:
    own = copy.copy(wrapper)
    own.usage, own.context = copy.deepcopy(wrapper.usage), context
    return own
