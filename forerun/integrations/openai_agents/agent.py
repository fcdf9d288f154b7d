"""`durable`, which copies an agent and all that it can hand off to."""

import copy
import weakref
from typing import Any, TypeVar

import agents
from agents import Agent, FunctionTool, Handoff, ModelProvider, RunContextWrapper, Tool

from forerun.checks import check_name
from forerun.errors import DefinitionError, InvalidInput
from forerun.integrations.closures import StepOptions, checked_options
from forerun.integrations.openai_agents.contexts import run_with_context
from forerun.integrations.openai_agents.models import StepModel
from forerun.integrations.openai_agents.tools import durable_tool
from forerun.workflows.vm.core import current_vm

C = TypeVar("C")
# The runner would carry these out itself, in the workflow's code, and again at each replay.
_LOCAL_TOOLS = (agents.ApplyPatchTool, agents.ComputerTool, agents.CustomTool, agents.LocalShellTool)


def durable(
    agent: Agent[C],
    *,
    stream: str | None = None,
    model_step: StepOptions | None = None,
    tool_step: StepOptions | None = None,
    provider: ModelProvider | None = None,
) -> Agent[C]:
    """A copy whose model calls, tools and handoffs are steps in a workflow, and whose approvals suspend it.

    `stream` names the run's stream that gets the text of a streamed response as it arrives. `provider` looks
    up models that are given by name, in place of the `RunConfig`'s.
    """
    if not isinstance(agent, Agent):
        raise InvalidInput(f"durable takes an Agent of the OpenAI Agents SDK: got a {type(agent).__name__}")
    return _Copier(
        None if stream is None else check_name(stream, "a stream's name"),
        checked_options(model_step, "model_step"),
        checked_options(tool_step, "tool_step"),
        provider,
    ).agent(agent)


class _Copier:
    """Copies each agent once, since handoffs may lead in a ring."""

    def __init__(
        self,
        stream: str | None,
        model_step: StepOptions,
        tool_step: StepOptions,
        provider: ModelProvider | None,
    ) -> None:
        self._stream, self._model_step, self._tool_step = stream, model_step, tool_step
        self._provider = provider
        self._copies: dict[int, tuple[Agent[Any], Agent[Any]]] = {}  # Holding the original keeps its id.

    def agent(self, agent: Agent[Any]) -> Agent[Any]:
        if isinstance(agent.model, StepModel):
            return agent
        if id(agent) in self._copies:
            return self._copies[id(agent)][1]
        if agent.mcp_servers:
            raise _unsupported(agent, "an MCP server")
        model = StepModel(f"{agent.name}.model", agent.model, self._provider, self._model_step, self._stream)
        tools = [self._tool(agent, tool) for tool in agent.tools]
        # The settings are passed on, or the SDK would drop the defaults that go with the model's name.
        made = agent.clone(model=model, model_settings=agent.model_settings, tools=tools, handoffs=[])
        self._copies[id(agent)] = agent, made
        made.handoffs += [
            self.agent(each) if isinstance(each, Agent) else self._handoff(agent, each)
            for each in agent.handoffs
        ]
        return made

    def _tool(self, agent: Agent[Any], tool: Tool) -> Tool:
        if isinstance(tool, FunctionTool):
            return durable_tool(agent.name, tool, self._tool_step)
        if isinstance(tool, _LOCAL_TOOLS) or (isinstance(tool, agents.ShellTool) and tool.executor):
            raise _unsupported(agent, f"a {type(tool).__name__}")
        return tool  # The provider runs it, within the model's step.

    def _handoff(self, agent: Agent[Any], handoff: Handoff[Any, Any]) -> Handoff[Any, Any]:
        """The callback is a step. A `Handoff` that chooses its target by itself is workflow code."""
        known = handoff._agent_ref and handoff._agent_ref()
        target = self.agent(known) if isinstance(known, Agent) else None

        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            async def call_back(context: RunContextWrapper[Any]) -> None:
                await handoff.on_invoke_handoff(context, arguments)

            if target is None or not current_vm():
                return self.agent(await handoff.on_invoke_handoff(context, arguments))
            name = f"{agent.name}.handoff.{handoff.tool_name}"
            await run_with_context(name, call_back, context, self._tool_step, arguments=arguments)
            return target

        made = copy.copy(handoff)
        made.on_invoke_handoff, made._agent_ref = invoke, None if target is None else weakref.ref(target)
        return made


def _unsupported(agent: Agent[Any], what: str) -> DefinitionError:
    return DefinitionError(
        f"the agent {agent.name!r} has {what}, which can't be made a step. Call it from a function tool"
    )
