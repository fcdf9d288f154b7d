"""Keeps a step away from its workflow's objects, which a replay would not change as the step did."""

import copy
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from pydantic_ai import ModelResponse, RunContext, UserError
from pydantic_ai.durable_exec import (
    DurabilityEngineSpec,
    DurableRunContext,
    ModelRequestParams,
    ParameterTransport,
    ParameterTransports,
)

from forerun.integrations.contexts import frozen

# Pydantic AI leaves these out, as it expects the step to be in another process. Here they can be shared.
_SHARED = ("model", "prompt", "tracer", "validation_context", "model_settings", "model_request_parameters")

_CONTAINERS = (list, set, dict)


class StepContext(DurableRunContext[Any]):
    """The `RunContext` of a tool or a model call. Its events and messages return with the step's result."""

    # The base class checks every attribute that is read. `_Unavailable` refuses the same fields for less.
    __getattribute__ = object.__getattribute__

    @classmethod
    def serialize_run_context(cls, ctx: RunContext[Any]) -> dict[str, Any]:
        shared = {name: getattr(ctx, name) for name in _SHARED}
        return super().serialize_run_context(ctx) | shared | {"messages": ctx.messages}

    def unavailable_field_message(self, name: str) -> str:
        return f"{name!r} belongs to the workflow, so a step can't use it. Use it in a capability's hook."


class _Unavailable:
    """Stands behind a field of `StepContext`, and so is reached only if the step wasn't given that field."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, ctx: StepContext | None, owner: type) -> Any:
        if ctx is None:
            return self
        raise UserError(ctx.unavailable_field_message(self._name))


for _field in fields(RunContext):
    setattr(StepContext, _field.name, _Unavailable(_field.name))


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
    copies = {name: value.copy() for name, value in state.items() if isinstance(value, _CONTAINERS)}
    return state | copies | {"usage": copy.copy(state["usage"])}


class _ByCopy(ParameterTransport[Any, Any]):
    def __init__(self, spec: DurabilityEngineSpec) -> None:
        self._spec = spec

    def dump(self, params: Any) -> Any:
        return frozen_params(params, self._spec)

    def load(self, payload: Any, *, runtime: object) -> Any:
        return payload(runtime)


class _PlainRequest(ParameterTransport[ModelRequestParams, ModelRequestParams]):
    """A request that isn't streamed shows its context to no user code, so a shallow copy will do."""

    def dump(self, params: ModelRequestParams) -> ModelRequestParams:
        return params

    def load(self, payload: ModelRequestParams, *, runtime: object) -> ModelRequestParams:
        own = copy.copy(payload.run_context)
        own.deps, own.tool_manager = runtime, None
        return replace(payload, run_context=own)


class CopyingTransports(ParameterTransports):
    """The parameters of every operation that hands the user a context go through `frozen_params`."""

    def __init__(self, spec: DurabilityEngineSpec) -> None:
        self._transport = _ByCopy(spec)

    def _by_copy(self, *args: Any, **kwargs: Any) -> _ByCopy:
        return self._transport

    def model_request(self, result_type: object) -> ParameterTransport[Any, Any]:
        return _PlainRequest() if result_type is ModelResponse else self._transport

    compact_messages = cancel_suspended_response = event_stream_handler = _by_copy
    capability_operation = workspace_call = function_call = mcp_call = _by_copy
    get_tools = get_instructions = dynamic_get_tools = dynamic_call = _by_copy
