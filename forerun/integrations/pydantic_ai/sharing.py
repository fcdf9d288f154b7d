"""Keeps workflow code from holding an agent's connections or slots, which all of an actor's runs share.

Pydantic AI takes both before it asks any capability, so these patch its public methods.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from pydantic_ai import Agent, ConcurrencyLimiter

from forerun.integrations.pydantic_ai.durability import ForerunDurability
from forerun.workflows.vm.core import current_vm
from forerun.workflows.vm.patching import wrap


def apply() -> None:
    wrap(ExitStack(), Agent, "__aenter__", _enter)
    wrap(ExitStack(), Agent, "__aexit__", _exit)
    for name in ("acquire", "release"):
        wrap(ExitStack(), ConcurrencyLimiter, name, _on_own_limiter)


def _connects_in_steps(agent: Agent[Any, Any]) -> bool:
    return current_vm() is not None and ForerunDurability.from_agent(agent) is not None


async def _enter(original: Callable[..., Any], agent: Agent[Any, Any]) -> Any:
    return agent if _connects_in_steps(agent) else await original(agent)


async def _exit(original: Callable[..., Any], agent: Agent[Any, Any], *exception: object) -> Any:
    return None if _connects_in_steps(agent) else await original(agent, *exception)


class _OwnLimiters(dict[ConcurrencyLimiter, ConcurrencyLimiter]):
    """One run's copy of each limiter. A replay couldn't repeat a wait for another run's slot."""

    def __missing__(self, shared: ConcurrencyLimiter) -> ConcurrencyLimiter:
        own = ConcurrencyLimiter(shared.max_running, max_queued=shared._max_queued, name=shared.name)
        return self.setdefault(shared, own)


def _on_own_limiter(original: Any, limiter: ConcurrencyLimiter, *args: Any, **kwargs: Any) -> Any:
    if vm := current_vm():
        limiter = vm.parts.setdefault(_OwnLimiters, _OwnLimiters())[limiter]
    return original(limiter, *args, **kwargs)
