"""The shell, patch and custom tools, whose callbacks become steps and whose approvals suspensions."""

import asyncio
import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from agents import ApplyPatchTool, CustomTool, LocalShellTool, RunContextWrapper, ShellTool, ToolApprovalItem
from pydantic_core import to_jsonable_python

from forerun.errors import StepCrashed
from forerun.integrations.approvals import approval
from forerun.integrations.closures import StepOptions, never_retrying, to_its_end
from forerun.integrations.openai_agents.contexts import run_with_context
from forerun.integrations.openai_agents.tools import MADE_DURABLE, REJECTED, is_async
from forerun.workflows.vm.core import current_vm

LocalTool = ApplyPatchTool | CustomTool | LocalShellTool | ShellTool
_EDITS = "create_file", "update_file", "delete_file"
_ARGUMENTS = "action", "operation", "operations", "input"  # the fields of a call that say what it would do


def is_local(tool: object) -> bool:
    """Whether the runner would carry it out itself. The provider runs a shell that has no executor."""
    return isinstance(tool, LocalTool) and not (isinstance(tool, ShellTool) and tool.executor is None)


def durable_local_tool(agent: str, tool: Any, options: StepOptions) -> Any:
    """A copy of the tool. Outside a workflow it behaves as the tool does."""
    made, name = copy.copy(tool), f"{agent}.tool.{tool.name}"
    setattr(made, MADE_DURABLE, True)
    # The SDK shows the model a tool's error, and it is for the model to try again.
    options = never_retrying(lambda error: not isinstance(error, StepCrashed), options)

    async def run(function: Callable[..., Any], request: Any) -> Any:
        def body(own: RunContextWrapper[Any]) -> Any:
            return _call(function, replace(request, ctx_wrapper=own))

        asked = getattr(request, "data", request)
        work = asked.action if hasattr(asked, "action") else [asked.type, asked.path, asked.diff]
        identity = {"call": asked.call_id, "arguments": to_jsonable_python(work)}
        return await run_with_context(name, body, request.ctx_wrapper, options, **identity)

    async def run_custom(function: Callable[..., Any], context: Any, text: str) -> Any:
        identity = {"call": context.tool_call_id, "arguments": text}
        return await run_with_context(
            name, lambda own: _call(function, own, text), context, options, **identity
        )

    if isinstance(tool, CustomTool):
        made.on_invoke_tool = _in_workflows(run_custom, tool.on_invoke_tool)
    elif isinstance(tool, ApplyPatchTool):
        made.editor = SimpleNamespace(
            **{each: _in_workflows(run, getattr(tool.editor, each)) for each in _EDITS}
        )
    else:
        made.executor = _in_workflows(run, tool.executor)
    if getattr(tool, "needs_approval", False) is not False:
        made.on_approval = partial(_decide, agent, tool)
    return made


def _in_workflows(as_step: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: as_step(function, *args) if current_vm() else function(*args)


async def _call(function: Callable[..., Any], *args: Any) -> Any:
    """A `def` gets a thread, since it would hold up the steps of other runs."""
    result = function(*args) if is_async(function) else await to_its_end(asyncio.to_thread(function, *args))
    return await result if inspect.isawaitable(result) else result


async def _decide(agent: str, tool: Any, context: RunContextWrapper[Any], item: ToolApprovalItem) -> Any:
    """The tool's own `on_approval` is asked first."""
    decision = tool.on_approval(context, item) if tool.on_approval else None
    decision = await decision if inspect.isawaitable(decision) else decision
    if not current_vm() or (decision and isinstance(decision.get("approve"), bool)):
        return decision
    call = to_jsonable_python(item.raw_item)
    arguments = {field: call[field] for field in _ARGUMENTS if call.get(field) is not None}
    return {"approve": await approval(agent, tool.name, arguments), "reason": REJECTED}
