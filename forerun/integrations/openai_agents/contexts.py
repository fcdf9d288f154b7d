"""Gives a step a copy of the agent's context, and logs what the step changes in it.

Tools of this SDK commonly keep state in their context. A replay doesn't run them, so their changes have to be
part of the step's result.
"""

import copy
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from agents import RunContextWrapper

from forerun.errors import DefinitionError, UnstorableValue
from forerun.integrations.closures import StepOptions, run_as_step
from forerun.storage.codec.values import decode, encode

T = TypeVar("T")
W = TypeVar("W", bound=RunContextWrapper[Any])


async def run_with_context(
    name: str, body: Callable[[W], Awaitable[T]], wrapper: W, options: StepOptions, /, **identity: Any
) -> T:
    """Runs `body` as a step, then makes its changes to the workflow's own context."""
    context, before = wrapper.context, _encoded(wrapper.context)
    try:
        shell = copy.copy(context)
    except TypeError:  # The context is itself a connection or the like.
        return await run_as_step(name, lambda: body(wrapper), options, **identity)

    async def call() -> tuple[T, dict[Any, Any], list[Any]]:
        own = copy.copy(wrapper)
        own.usage, own.context = copy.deepcopy(wrapper.usage), copy.copy(shell)
        for key, data in before.items():
            _assign(own.context, key, decode(data, importing=True))
        result = await body(own)
        parts, after = _parts(own.context), _encoded(own.context)
        changed = {key: parts[key] for key, data in after.items() if before.get(key) != data}
        return result, changed, [key for key in before if key not in parts]

    result, changed, removed = await run_as_step(name, call, options, **identity)
    now = _encoded(context) if changed or removed else {}
    for key in (*changed, *removed):
        if now.get(key) != before.get(key):
            raise DefinitionError(
                f"{name} changed {key!r} in the agent's context while other code did too, so one change "
                "would be lost. Give each tool its own field, or set parallel_tool_calls=False"
            )
    for key, part in changed.items():
        _assign(context, key, part)
    for key in removed:
        del (context if isinstance(context, dict) else vars(context))[key]
    return result


def _parts(context: Any) -> dict[Any, Any]:
    """A list or a set counts as one part, which has no name."""
    if isinstance(context, dict):
        return context
    if isinstance(context, list | set):
        return {None: context}
    if is_dataclass(context) and not hasattr(context, "__dict__"):
        return {each.name: getattr(context, each.name) for each in fields(context)}
    return getattr(context, "__dict__", {})


def _encoded(context: Any) -> dict[Any, bytes]:
    """The parts that can be stored. The others, such as clients, are shared with the step."""
    found = {}
    for key, part in _parts(context).items():
        with suppress(UnstorableValue):
            found[key] = encode(part)
    return found


def _assign(context: Any, key: Any, part: Any) -> None:
    if isinstance(context, dict):
        context[key] = part
    elif isinstance(context, list):
        context[:] = part
    elif isinstance(context, set):
        context.clear()
        context.update(part)
    else:
        object.__setattr__(context, key, part)
