"""A function tool as a step, with its approval as a suspension."""

import copy
import json
from typing import Any

from agents import (
    FunctionTool,
    RunContextWrapper,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailData,
)
from agents.function_schema import function_schema

# Only this says that the SDK will give a tool a thread.
from agents.tool import _SYNC_FUNCTION_TOOL_MARKER
from agents.tool_context import ToolContext

# The SDK has no public name for this. It asks for approval where validation would change what a policy saw.
from agents.util._approvals import evaluate_function_tool_approval

from forerun.integrations.approvals import approval
from forerun.integrations.closures import StepOptions, options_of, to_its_end
from forerun.integrations.openai_agents.contexts import run_with_context
from forerun.integrations.openai_agents.models import MADE_DURABLE, StepModel
from forerun.workflows.define.steps import Step
from forerun.workflows.vm.core import current_vm

_REJECTED = "This call was not approved."


def durable_tool(agent: str, tool: FunctionTool, options: StepOptions) -> FunctionTool:
    """A copy of the tool. Outside a workflow it behaves as the tool does."""
    made, name = copy.copy(tool), f"{agent}.tool.{tool.qualified_name}"
    setattr(made, MADE_DURABLE, True)
    makes_steps = isinstance(getattr(tool._agent_instance, "model", None), StepModel)
    takes_a_thread = getattr(tool.on_invoke_tool, _SYNC_FUNCTION_TOOL_MARKER, False)
    if isinstance(function := getattr(tool, "__wrapped__", None), Step):
        # The workflow can call a step itself, unless the context, which can't be stored, is an argument.
        options, makes_steps = options_of(function), not function_schema(function).takes_context
        takes_a_thread = not function.is_async

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        if not current_vm():
            return await tool.on_invoke_tool(context, arguments)

        async def body(own: ToolContext[Any]) -> Any:
            work = tool.on_invoke_tool(own, arguments)
            return await (to_its_end(work) if takes_a_thread else work)

        identity = {"call": context.tool_call_id, "arguments": arguments}
        return await run_with_context(name, body, context, options, **identity)

    if not makes_steps:
        made.on_invoke_tool = invoke
    if tool.needs_approval is not False:
        _suspend_for_approval(agent, tool, made)
    return made


def _suspend_for_approval(agent: str, tool: FunctionTool, made: FunctionTool) -> None:
    """The wait is the tool's last input guardrail, so the tool's timeout doesn't count it."""

    async def is_needed(context: RunContextWrapper[Any], arguments: str, call: str) -> bool:
        return (await evaluate_function_tool_approval(tool, context, arguments, call)).outcome != "invoke"

    async def interrupts(context: RunContextWrapper[Any], arguments: dict[str, Any], call: str) -> bool:
        return not current_vm() and await is_needed(context, json.dumps(arguments), call)

    async def ask(data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
        context, arguments = data.context, data.context.tool_arguments
        if (
            current_vm()
            and await is_needed(context, arguments, context.tool_call_id)
            and not await approval(agent, tool.qualified_name, json.loads(arguments))
        ):
            return ToolGuardrailFunctionOutput.reject_content(_REJECTED)
        return ToolGuardrailFunctionOutput.allow()

    made.needs_approval = interrupts
    made.tool_input_guardrails = [*(tool.tool_input_guardrails or ()), ToolInputGuardrail(ask, "approval")]
