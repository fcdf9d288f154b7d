"""`ForerunDurability`, the capability that makes an agent's runs durable."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from pydantic import JsonValue
from pydantic_ai import (
    AgentRunResult,
    AgentStreamEvent,
    DeferredToolRequests,
    DeferredToolResults,
    PartDeltaEvent,
    PartStartEvent,
    RunContext,
    TextPart,
    TextPartDelta,
    ToolCallPart,
)
from pydantic_ai._utils import _disable_threads
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import CapabilityOrdering, HandleDeferredToolCalls, WrapRunHandler
from pydantic_ai.durable_exec import (
    BaseDurabilityCapability,
    ExternalEventError,
    ExternalEventWaiter,
    conversation_id_from_run_id,
    replay_scope,
)
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT
from pydantic_core import to_jsonable_python

from forerun.checks import check_name
from forerun.integrations.approvals import approval, outside_result
from forerun.integrations.closures import StepOptions, checked_options, run_as_step
from forerun.integrations.pydantic_ai.backend import SPEC, Backend
from forerun.workflows.define.steps import emit, running_step
from forerun.workflows.vm.context import sleep, uuid
from forerun.workflows.vm.core import in_workflow, is_replaying
from forerun.workflows.vm.hooks import hook


class ForerunDurability(BaseDurabilityCapability[AgentDepsT]):
    """In a workflow, makes the agent's model calls and tools steps, and its approvals suspensions.

    `stream` names the run's stream that gets the model's text as it arrives. `model_step` and `tool_step` are
    options for those steps. The other arguments are those of every durable engine of Pydantic AI's.
    """

    engine_spec = SPEC
    id = "forerun"  # Without one, each run would make one up.
    # Tools that another capability adds become steps too, and a failed step's events still reach the run.
    _records_wrapper_toolset_leaves = True
    _delivers_failed_unit_side_effects = True

    def __init__(
        self,
        *,
        stream: str | None = None,
        model_step: StepOptions | None = None,
        tool_step: StepOptions | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
    ) -> None:
        self._model_step = checked_options(model_step, "model_step")
        self._tool_step = checked_options(tool_step, "tool_step")
        self._has_handler = event_stream_handler is not None
        self._backend: Backend | None = None
        if stream is not None:
            event_stream_handler = partial(
                _emit_text, check_name(stream, "a stream's name"), event_stream_handler
            )
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)

    @property
    def in_durable_context(self) -> bool:
        return in_workflow()

    def get_durable_operation_backend(self) -> Backend:
        if self._backend is None:  # Each agent asks a copy of the capability, which has its name by then.
            self._backend = Backend(self.name, self._model_step, self._tool_step, self._has_handler)
        return self._backend

    def get_default_run_id(self) -> str | None:
        return str(uuid()) if in_workflow() else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return conversation_id_from_run_id(run_id) if in_workflow() else None

    def get_ordering(self) -> CapabilityOrdering:
        """The user's own handlers are asked about a deferred call before it becomes a suspension."""
        usual = super().get_ordering()
        return replace(usual, wrapped_by=(*usual.wrapped_by, HandleDeferredToolCalls))

    async def wrap_run(self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        if not in_workflow():
            return await handler()
        _disable_threads.set(_WhileInWorkflow())  # type: ignore[arg-type]
        with replay_scope(is_replaying=is_replaying):
            return await super().wrap_run(ctx, handler=handler)

    async def durable_sleep(self, seconds: float) -> None:
        await sleep(seconds)

    def external_event_waiter(self) -> ExternalEventWaiter:
        return _HookWaiter(self.name, self.get_durable_operation_backend().other_options)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Opens a suspension for each call, unless the agent is meant to return such calls as its output."""
        if not in_workflow() or (ctx.agent is not None and _returns_requests(ctx.agent.output_type)):
            return None

        def described(call: ToolCallPart) -> tuple[str, str, Any, Any]:
            arguments = requests.validated_args.get(call.tool_call_id) or call.args_as_dict()
            metadata = to_jsonable_python(requests.metadata.get(call.tool_call_id))
            return self.name, call.tool_name, arguments, metadata

        async with asyncio.TaskGroup() as group:
            start = group.create_task
            approvals = {each.tool_call_id: start(approval(*described(each))) for each in requests.approvals}
            results = {each.tool_call_id: start(outside_result(*described(each))) for each in requests.calls}
        return requests.build_results(
            approvals={id: task.result() for id, task in approvals.items()},
            calls={id: task.result() for id, task in results.items()},
        )


class _WhileInWorkflow:
    """The value for Pydantic AI's switch that denies a `def` its thread, which has no public name.

    Steps inherit their workflow's context variables and need their threads, so it can't be a plain `True`.
    """

    def __bool__(self) -> bool:
        return in_workflow()


def _returns_requests(output_type: object) -> bool:
    members = output_type if isinstance(output_type, list | tuple) else getattr(output_type, "__args__", ())
    return output_type is DeferredToolRequests or any(map(_returns_requests, members))


async def _emit_text(
    stream: str,
    handler: EventStreamHandler[Any] | None,
    ctx: RunContext[Any],
    events: AsyncIterable[AgentStreamEvent],
) -> None:
    """Emits the text among the events, on their way to the user's own handler."""

    async def emitting() -> AsyncIterator[AgentStreamEvent]:
        async for event in events:
            match event:
                case (
                    PartStartEvent(part=TextPart(content=text))
                    | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
                ) if text and running_step.get():
                    await emit(text, stream)
            yield event

    passing = emitting()
    if handler is not None:
        await handler(ctx, passing)
    async for _ in passing:
        pass


class _HookWaiter(ExternalEventWaiter):
    """Pydantic AI's resume token is a hook's token, so `forerun.send` resolves it."""

    def __init__(self, agent: str, options: StepOptions) -> None:
        self._agent, self._options = agent, options

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        async with hook(name) as mailbox:
            step, hand_out = f"{self._agent}.ask.{name}", partial(ask, mailbox.token)
            if (answer := await run_as_step(step, hand_out, self._options, token=mailbox.token)) is not None:
                return answer
            try:
                async with asyncio.timeout(None if timeout is None else timeout.total_seconds()):
                    sent: JsonValue = await mailbox
            except TimeoutError:
                raise ExternalEventError(f"No answer came within {timeout}.") from None
            return sent
