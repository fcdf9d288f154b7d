"""Runs each of an agent's operations, such as a model request or a tool call, as a step."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_ai import (
    ModelMessage,
    ModelResponse,
    RunContext,
    RunUsage,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BoundDurableOperation,
    DurabilityEngineSpec,
    DurableOperation,
    DurableOperationId,
    JournalOperationNamer,
    ModelRequestId,
    RegisteredOperationBackend,
    RoleBasedOperationConfig,
    ToolsetCallToolId,
    durable_unit_scope,
    is_non_retryable,
)
from pydantic_ai.toolsets.function import FunctionToolsetTool
from pydantic_core import to_jsonable_python

from forerun.errors import UnstorableValue
from forerun.integrations.closures import StepOptions, never_retrying, options_of, to_its_end
from forerun.integrations.contexts import run_with_context
from forerun.integrations.providers import hiding_keys, is_refusal
from forerun.integrations.pydantic_ai.contexts import CopyingTransports, context_field, schema_of
from forerun.integrations.pydantic_ai.route_model import keys_of
from forerun.workflows.define.steps import Step, step_info
from forerun.workflows.vm.context import uuid

SPEC = DurabilityEngineSpec(
    engine_name="Forerun",
    durable_unit_noun="step",
    durable_container_noun="workflow",
    codec=JSON_CODEC,
    serialization_failure=lambda error: UnstorableValue(f"an agent's step must return JSON data: {error}"),
    # A run may park or move between two steps, so nothing stays open: each step connects for itself.
    toolset_lifecycles={
        "function": "enter-outside-durable",
        "mcp": "enter-outside-durable",
        "dynamic": "enter-never",
    },
    unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
    accepts_cancellation_token=True,
    thread_wakeable_loop=False,
)


def _is_hopeless(error: BaseException) -> bool:
    return isinstance(error, UnstorableValue) or is_non_retryable(error)


def _step_of(tool: object) -> Step[Any, Any] | None:
    return step if isinstance(step := getattr(schema_of(tool), "function", None), Step) else None


def _takes_a_thread(tool: object) -> bool:
    return isinstance(tool, FunctionToolsetTool) and not (_step_of(tool) or tool).is_async


class Backend(RegisteredOperationBackend[StepOptions]):
    """One agent's steps. Without `logs_events`, the events that arise in workflow code cost no step."""

    def __init__(self, agent: str, model: StepOptions, tool: StepOptions, logs_events: bool) -> None:
        self._agent, self._logs_events = agent, logs_events
        self._tool = never_retrying(_is_hopeless, tool)
        self.other_options = never_retrying(_is_hopeless, {})
        config = RoleBasedOperationConfig(
            model=never_retrying(lambda error: _is_hopeless(error) or is_refusal(error), model),
            tool=self._tool,
            event=self.other_options,
            capability=self.other_options,
            resolve_tool=self._options_of_tool,
        )
        super().__init__(
            namer=JournalOperationNamer(agent), config=config, parameter_transports=CopyingTransports(SPEC)
        )

    def register(
        self, operation: DurableOperation[Any, Any, Any], *, name: str, config: StepOptions
    ) -> tuple["_Steps", tuple[()]]:
        if isinstance(operation.operation_id, ModelRequestId):
            name = f"{self._agent}.model"
        elif isinstance(operation.operation_id, ToolsetCallToolId):
            name = f"{self._agent}.tool"
        return _Steps(operation, name, config, operation.config_role == "event" and not self._logs_events), ()

    def execution_attempt(self) -> int:
        return step_info().attempt

    def _options_of_tool(self, id: DurableOperationId, tool: Any, name: str) -> StepOptions | Literal[False]:
        """A tool that is a step already keeps its options. False lets the workflow call it itself."""
        if not isinstance(id, ToolsetCallToolId) or (step := _step_of(tool)) is None:
            return self._tool
        return False if step.remote or step.queue else never_retrying(_is_hopeless, options_of(step))


@dataclass
class _Steps(BoundDurableOperation[Any, Any, Any]):
    """Makes a step of each call of one operation."""

    _operation: DurableOperation[Any, Any, Any]
    _name: str
    _options: StepOptions
    _is_skipped: bool

    @property
    def operation(self) -> DurableOperation[Any, Any, Any]:
        return self._operation

    async def __call__(self, params: Any, *, config: Any = None) -> Any:
        if self._is_skipped:
            return None
        operation, field = self._operation, context_field(params)
        ctx: RunContext[Any] = getattr(params, field)
        is_tool_call = isinstance(operation.operation_id, ToolsetCallToolId)
        payload = operation.parameter_transport.dump(params)

        async def body(deps: Any) -> list[object]:
            own = operation.parameter_transport.load(payload, runtime=deps)
            usage: RunUsage = getattr(own, field).usage
            # A tool that asks another agent adds to the usage, and a replay must count that too.
            before = copy.copy(usage) if is_tool_call else None
            with durable_unit_scope(), hiding_keys(keys_of(ctx.model)):
                work = operation.handler(own)
                value = await (to_its_end(work) if _takes_a_thread(getattr(own, "tool", None)) else work)
                result = operation.result_codec.dump(value)
            if before is None or vars(usage) == vars(before):
                return [result, None]
            return [result, JSON_CODEC.dump(RunUsage, usage - before)]

        name = f"{self._name}.{params.name}" if is_tool_call else self._name
        # A capability may make many like calls in one turn, and only their places tell them apart.
        identity: dict[str, object]
        identity = {"place": uuid()} if operation.config_role == "capability" else _identity(ctx)
        if operation.config_role == "model":
            identity["latest"] = _latest_exchange(ctx.messages)
        result, used = await run_with_context(name, body, ctx.deps, config or self._options, **identity)
        if used:
            ctx.usage.incr(JSON_CODEC.load(RunUsage, used))
        return operation.result_codec.load(result)


def _identity(ctx: RunContext[Any]) -> dict[str, object]:
    """Which agent run a step belongs to, how far that is, and the prompt or tool call that the step answers.

    Instructions and settings are left out, so that a run goes on after an edit, a new key or a new release.
    """
    place: dict[str, object] = {"agent_run": ctx.run_id, "turn": ctx.run_step}
    if ctx.tool_call_id is None:
        return place | {"prompt": ctx.prompt if type(ctx.prompt) is str else _as_text(ctx.prompt)}
    latest = next((each for each in reversed(ctx.messages) if isinstance(each, ModelResponse)), None)
    calls = [call for call in latest.tool_calls if call.tool_call_id == ctx.tool_call_id] if latest else []
    return place | {"tool_call": _as_text([ctx.tool_call_id, *(call.args for call in calls)])}


def _latest_exchange(messages: list[ModelMessage]) -> str:
    """The last response and the tools' results since, so that a repair doesn't keep an answer to others.

    The whole history would slow every step of a long chat. Ids and times may differ between processes.
    """
    said: list[object] = []
    for message in reversed(messages):
        for part in message.parts:
            if isinstance(part, (TextPart, ToolReturnPart)):
                said.append(part.content)
            elif isinstance(part, ToolCallPart):
                said.append([part.tool_name, part.args])
        if isinstance(message, ModelResponse):
            break
    return _as_text(said)


def _as_text(value: object) -> str:
    """An identity is only hashed, and a step's call is quickest if its arguments are flat."""
    return ascii(to_jsonable_python(value, bytes_mode="base64", fallback=lambda _: None))
