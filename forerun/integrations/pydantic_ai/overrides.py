"""Lets a test's `agent.override` reach the workflows and steps that run in the test's own process.

Pydantic AI keeps an override in context variables, and a workflow doesn't inherit its starter's.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, Token
from itertools import count
from typing import Any

from pydantic_ai import Agent
from pydantic_ai.models import Model

from forerun.integrations.pydantic_ai.durability import ForerunDurability
from forerun.workflows.define.steps import running_step
from forerun.workflows.vm.core import in_workflow
from forerun.workflows.vm.monkeypatches import is_applied_for_good
from forerun.workflows.vm.patching import wrap

_numbers = count()


def apply() -> None:
    wrap(ExitStack(), Agent, "override", _override)


@contextmanager
def _override(original: Callable[..., Any], agent: Agent[Any, Any], **overrides: Any) -> Iterator[None]:
    with ExitStack() as stack:
        # In the engine's own processes, one run's override must never reach another.
        if not (is_applied_for_good() or _is_in_a_run()):
            _share_with_runs(stack, agent, overrides.get("model"))
        stack.enter_context(original(agent, **overrides))
        yield


def _share_with_runs(undo: ExitStack, agent: Agent[Any, Any], model: object) -> None:
    for name, value in list(vars(agent).items()):
        if name.startswith("_override_") and isinstance(value, ContextVar):
            setattr(agent, name, _Inherited(value))
    # A durable agent refuses any model object that it hasn't been told of.
    if isinstance(model, Model) and (durability := ForerunDurability.from_agent(agent)):
        durability.register_model(key := f"override-{next(_numbers)}", model)
        undo.callback(durability._extra_models.pop, key)


def _is_in_a_run() -> bool:
    return in_workflow() or running_step.get() is not None


class _Inherited:
    """Stands for a context variable. A run that hasn't set it gets the latest value that the test has set."""

    def __init__(self, variable: ContextVar[Any]) -> None:
        self._variable = variable
        self._set_by_test: dict[int, Any] = {}  # by the id of each token that has not been reset

    def get(self) -> Any:
        values = list(self._set_by_test.values())
        return self._variable.get(values[-1]) if values and _is_in_a_run() else self._variable.get()

    def set(self, value: Any) -> Token[Any]:
        token = self._variable.set(value)
        if not _is_in_a_run():
            self._set_by_test[id(token)] = value
        return token

    def reset(self, token: Token[Any]) -> None:
        self._set_by_test.pop(id(token), None)
        self._variable.reset(token)
