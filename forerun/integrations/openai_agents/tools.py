"""A function tool as a step, with its approval as a suspension."""

import copy
import inspect
import json
from typing import Any

from agents import (
    FunctionTool,
    RunContextWrapper,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailData,
)
from agents.agent_tool_state import consume_agent_tool_run_result, get_agent_tool_state_scope
from agents.function_schema import function_schema
from agents.tool_context import ToolContext

# The SDK has no public name for this. It asks for approval where validation would change what a policy saw.
from agents.util._approvals import evaluate_function_tool_approval

from forerun.errors import DefinitionError, UnstorableValue
from forerun.integrations.approvals import approval
from forerun.integrations.closures import StepOptions, options_of, to_its_end
from forerun.integrations.openai_agents.contexts import run_with_context
from forerun.storage.codec.values import encode
from forerun.workflows.define.steps import Step, require_step
from forerun.workflows.vm.core import current_vm

REJECTED = "This call was not approved."
MADE_DURABLE = "_forerun_durable"  # the attribute that marks the tools which `durable` has made
MAKES_STEPS = "_forerun_makes_steps"  # the attribute that marks a durable agent's `as_tool`


def is_async(function: object) -> bool:
    """Whether it is an `async def`, or an object that is called through one."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def durable_tool(agent: str, tool: FunctionTool, options: StepOptions) -> FunctionTool:
    """A copy of the tool. Outside a workflow it behaves as the tool does."""
    made, name = copy.copy(tool), f"{agent}.tool.{tool.qualified_name}"
    setattr(made, MADE_DURABLE, True)
    makes_steps, function = hasattr(tool, MAKES_STEPS), getattr(tool, "__wrapped__", None)
    takes_a_thread = function is not None and not is_async(function)
    if isinstance(function, Step):
        # The workflow can call a step itself, unless the context, which can't be stored, is an argument.
        options, makes_steps = options_of(function), not function_schema(function).takes_context
        takes_a_thread = not function.is_async

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        if not current_vm():
            return await tool.on_invoke_tool(context, arguments)

        async def body(own: ToolContext[Any]) -> Any:
            work = tool.on_invoke_tool(own, arguments)
            result = await (to_its_end(work) if takes_a_thread else work)
            _refuse_inner_approvals(name, own)
            return _storable(result)

        identity = {"call": context.tool_call_id, "arguments": arguments}
        return await run_with_context(name, body, context, options, **identity)

    if not makes_steps:
        made.on_invoke_tool = invoke
    if tool.needs_approval is not False:
        _suspend_for_approval(agent, tool, made)
    return made


def _storable(result: Any) -> Any:
    """The model is shown a result as text, so that text can stand for one that can't be stored."""
    if not isinstance(result, str):
        try:
            encode(result)
        except UnstorableValue:
            return str(result)
    return result


def _refuse_inner_approvals(step: str, context: ToolContext[Any]) -> None:
    """An ordinary agent's `as_tool` passes them on beside its result, where a replay would find none."""
    scope = get_agent_tool_state_scope(context)
    if context.tool_call and consume_agent_tool_run_result(context.tool_call, scope_id=scope):
        require_step(step).final = True
        raise DefinitionError(
            f"the agent within {step} needs an approval, and a step can't wait for one. "
            "Use durable(agent).as_tool(...)"
        )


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
            return ToolGuardrailFunctionOutput.reject_content(REJECTED)
        return ToolGuardrailFunctionOutput.allow()

    made.needs_approval = interrupts
    made.tool_input_guardrails = [*(tool.tool_input_guardrails or ()), ToolInputGuardrail(ask, "approval")]
