"""`durable`, which copies an agent and all that it can hand off to."""

import copy
import weakref
from typing import Any, ClassVar, TypeVar

from agents import Agent, ComputerTool, FunctionTool, Handoff, ModelProvider, RunContextWrapper, Tool

from forerun.checks import check_name
from forerun.errors import DefinitionError, InvalidInput
from forerun.integrations.closures import StepOptions, checked_options
from forerun.integrations.openai_agents.contexts import run_with_context
from forerun.integrations.openai_agents.local_tools import durable_local_tool, is_local
from forerun.integrations.openai_agents.mcp_servers import with_stand_ins
from forerun.integrations.openai_agents.models import ModelSteps, SteppedAgent
from forerun.integrations.openai_agents.tools import MADE_DURABLE, MAKES_STEPS, durable_tool
from forerun.workflows.vm.core import current_vm

C = TypeVar("C")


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


class _Durable(SteppedAgent):
    """What a copy adds to its original's class. A clone of the copy has it too."""

    mcp_tool_step: ClassVar[StepOptions]

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        """Refuses a tool that is no step, since it would run again at each replay."""
        for tool in self.tools if current_vm() else ():
            is_run_here = isinstance(tool, FunctionTool | ComputerTool) or is_local(tool)
            if is_run_here and not hasattr(tool, MADE_DURABLE):
                raise DefinitionError(
                    f"the agent {self.name!r} got the tool {tool.name!r} after durable(), so that is no "
                    "step. Change or clone the original agent, and pass the result to durable()"
                )
        return await super().get_all_tools(run_context)

    async def get_mcp_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        if not (self.mcp_servers and current_vm()):
            return await super().get_mcp_tools(run_context)
        tools: list[Any] = await super(_Durable, with_stand_ins(self)).get_mcp_tools(run_context)
        return [durable_tool(self.name, tool, self.mcp_tool_step) for tool in tools]

    def as_tool(self, *args: Any, **kwargs: Any) -> FunctionTool:
        tool = super().as_tool(*args, **kwargs)
        setattr(tool, MAKES_STEPS, True)
        return tool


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
        if isinstance(agent, _Durable):
            return agent
        if id(agent) in self._copies:
            return self._copies[id(agent)][1]
        made = agent.clone(tools=[self._tool(agent, tool) for tool in agent.tools], handoffs=[])
        steps = ModelSteps(f"{agent.name}.model", self._model_step, self._stream, self._provider)
        members = {"model_steps": steps, "mcp_tool_step": self._tool_step}
        made.__class__ = type(type(agent).__name__, (_Durable, type(agent)), members)
        self._copies[id(agent)] = agent, made
        made.handoffs += [
            self.agent(each) if isinstance(each, Agent) else self._handoff(agent, each)
            for each in agent.handoffs
        ]
        return made

    def _tool(self, agent: Agent[Any], tool: Tool) -> Tool:
        if isinstance(tool, FunctionTool):
            return durable_tool(agent.name, tool, self._tool_step)
        if is_local(tool):
            made: Tool = durable_local_tool(agent.name, tool, self._tool_step)
            return made
        if isinstance(tool, ComputerTool):
            raise DefinitionError(
                f"the agent {agent.name!r} has a ComputerTool, whose screen wouldn't outlast a crash or a "
                "move. Run that agent within one step, or as an ordinary agent's `as_tool`"
            )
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
