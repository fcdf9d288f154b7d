"""Keeps a step away from its workflow's objects, which a replay would not change as the step did."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.durable_exec import (
    DurabilityEngineSpec,
    DurableRunContext,
    ParameterTransport,
    ParameterTransports,
)

from forerun.integrations.contexts import frozen

# Pydantic AI leaves these out, as it expects the step to be in another process. Here they can be shared.
_SHARED = ("model", "prompt", "tracer", "validation_context", "model_settings", "model_request_parameters")


class StepContext(DurableRunContext[Any]):
    """The `RunContext` of a tool or a model call. Its events and messages return with the step's result."""

    @classmethod
    def serialize_run_context(cls, ctx: RunContext[Any]) -> dict[str, Any]:
        shared = {name: getattr(ctx, name) for name in _SHARED}
        return super().serialize_run_context(ctx) | shared | {"messages": ctx.messages}

    def unavailable_field_message(self, name: str) -> str:
        return f"{name!r} belongs to the workflow, so a step can't use it. Use it in a capability's hook."


def context_field(params: Any) -> str:
    """The name of the field that holds an operation's `RunContext`."""
    return "ctx" if hasattr(params, "ctx") else "run_context"


def frozen_params(params: Any, spec: DurabilityEngineSpec) -> Callable[[Any], Any]:
    """A function of an attempt's `deps` that gives it a copy of the parameters, as they are now."""
    ctx = getattr(params, field := context_field(params))
    state = _copied(StepContext.serialize_run_context(ctx))
    makers = {
        name: frozen(getattr(params, name))[0] for name in ("tool_args", "arguments") if hasattr(params, name)
    }

    def make(deps: Any) -> Any:
        own = StepContext.restore(_copied(state), deps=deps, agent=ctx.agent, engine_spec=spec)
        own.root_capability = ctx.root_capability  # It includes the capabilities that were given to the run.
        return replace(params, **{field: own}, **{name: maker() for name, maker in makers.items()})

    return make


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    """The history's list is copied but not its messages, which in a long chat would slow every step."""
    copies = {name: value.copy() for name, value in state.items() if isinstance(value, list | set | dict)}
    return state | copies | {"usage": copy.copy(state["usage"])}


class _ByCopy(ParameterTransport[Any, Any]):
    def __init__(self, spec: DurabilityEngineSpec) -> None:
        self._spec = spec

    def dump(self, params: Any) -> Any:
        return frozen_params(params, self._spec)

    def load(self, payload: Any, *, runtime: object) -> Any:
        return payload(runtime)


class CopyingTransports(ParameterTransports):
    """Every operation's parameters go through `frozen_params`."""

    def __init__(self, spec: DurabilityEngineSpec) -> None:
        self._transport = _ByCopy(spec)

    def _by_copy(self, *args: Any, **kwargs: Any) -> _ByCopy:
        return self._transport

    model_request = compact_messages = cancel_suspended_response = event_stream_handler = _by_copy
    capability_operation = workspace_call = function_call = mcp_call = _by_copy
    get_tools = get_instructions = dynamic_get_tools = dynamic_call = _by_copy
