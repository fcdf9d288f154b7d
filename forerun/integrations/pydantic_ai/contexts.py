"""Keeps a step away from its workflow's objects, which a replay would not change as the step did."""

import copy
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

from pydantic_ai import FunctionToolset, ModelResponse, RunContext, UserError
from pydantic_ai.durable_exec import (
    DurabilityEngineSpec,
    DurableRunContext,
    ParameterTransport,
    ParameterTransports,
)
from pydantic_ai.toolsets.function import FunctionToolsetTool

from forerun.integrations.contexts import frozen

T = TypeVar("T")
# Pydantic AI leaves these out, as it expects the step to be in another process. Here they can be shared.
_SHARED = ("model", "prompt", "tracer", "validation_context", "model_settings", "model_request_parameters")

_CONTAINERS = (list, set, dict)
_ARGUMENTS = ("tool_args", "arguments")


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


def schema_of(tool: object) -> Any:
    """A function tool's schema, which has its function. A wrapper may have replaced `tool.toolset`."""
    return getattr(tool.call_func, "__self__", None) if isinstance(tool, FunctionToolsetTool) else None


def _step_context(ctx: RunContext[Any], spec: DurabilityEngineSpec) -> Callable[[Any], RunContext[Any]]:
    """A function of an attempt's `deps` that gives it a copy of the context, as that is now."""
    state = _copied(StepContext.serialize_run_context(ctx))

    def make(deps: Any) -> RunContext[Any]:
        own = StepContext.restore(_copied(state), deps=deps, agent=ctx.agent, engine_spec=spec)
        own.root_capability = ctx.root_capability  # It includes the capabilities that were given to the run.
        return own

    return make


def _unseen_context(ctx: RunContext[Any], deps: Any) -> RunContext[Any]:
    """A shallower copy, which costs far less. It serves where no tool or event handler gets the context."""
    return _with(ctx, deps=deps, usage=copy.copy(ctx.usage), tool_manager=None, messages=ctx.messages.copy())


def _with(record: T, **changes: object) -> T:
    """A dataclass's shallow copy, for a fraction of what `copy` or `replace` would cost."""
    made = object.__new__(type(record))
    vars(made).update(vars(record), **changes)
    return made


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    """The history's list is copied but not its messages, which in a long chat would slow every step."""
    copies = {name: value.copy() for name, value in state.items() if isinstance(value, _CONTAINERS)}
    return state | copies | {"usage": copy.copy(state["usage"])}


class _ByCopy(ParameterTransport[Any, Any]):
    """`hides_context` tells from an operation's parameters that a shallower copy of its context will do."""

    def __init__(
        self, spec: DurabilityEngineSpec, hides_context: Callable[[Any], bool] = lambda _: False
    ) -> None:
        self._spec, self._hides_context = spec, hides_context

    def dump(self, params: Any) -> Any:
        """A function of an attempt's `deps` that gives it a copy of the parameters, as they are now."""
        ctx = getattr(params, field := context_field(params))
        context = (
            partial(_unseen_context, ctx) if self._hides_context(params) else _step_context(ctx, self._spec)
        )
        makers = {name: frozen(getattr(params, name))[0] for name in _ARGUMENTS if hasattr(params, name)}

        def make(deps: Any) -> Any:
            return _with(params, **{field: context(deps)}, **{name: each() for name, each in makers.items()})

        return make

    def load(self, payload: Any, *, runtime: object) -> Any:
        return payload(runtime)


def _takes_no_context(params: Any) -> bool:
    takes_context = getattr(schema_of(params.tool), "takes_ctx", True)
    return not takes_context and params.tool.args_validator_func is None


class CopyingTransports(ParameterTransports):
    """Every operation gets copies of its parameters."""

    def __init__(self, spec: DurabilityEngineSpec) -> None:
        self._spec = spec

    def _by_copy(self, *args: Any, **kwargs: Any) -> _ByCopy:
        return _ByCopy(self._spec)

    def model_request(self, result_type: object) -> _ByCopy:
        """A plain request shows its context only to the hooks that resolve its model and its settings."""
        return _ByCopy(self._spec, lambda _: result_type is ModelResponse)

    def function_call(self, toolset: FunctionToolset[Any]) -> _ByCopy:
        is_standard = type(toolset).call_tool is FunctionToolset.call_tool
        return _ByCopy(self._spec, lambda params: is_standard and _takes_no_context(params))

    compact_messages = cancel_suspended_response = event_stream_handler = _by_copy
    capability_operation = workspace_call = mcp_call = _by_copy
    get_tools = get_instructions = dynamic_get_tools = dynamic_call = _by_copy
