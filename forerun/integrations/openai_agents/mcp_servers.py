"""MCP servers that are listed and called in steps, each with a session of its own."""

import copy
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from agents import Agent, RunContextWrapper, UserError

from forerun.errors import DefinitionError
from forerun.integrations.closures import never_retrying
from forerun.integrations.openai_agents.contexts import frozen_wrapper, run_with_context
from forerun.integrations.providers import hiding_keys

if TYPE_CHECKING:
    from agents.mcp import MCPServer

A = TypeVar("A", bound=Agent[Any])
_LISTING = never_retrying(lambda error: isinstance(error, DefinitionError), {})


def with_stand_ins(agent: A) -> A:
    """A copy whose servers workflow code can list. Each of their tools must still be made a step."""
    made, servers = copy.copy(agent), agent.mcp_servers
    made.mcp_servers = [_stand_in(agent, number) for number in range(len(servers))]
    if callable(policy := agent.mcp_config.get("tool_needs_approval")):
        # A policy may tell the servers apart with `is`.
        originals = dict(zip(map(id, made.mcp_servers), servers, strict=True))
        made.mcp_config = agent.mcp_config | {
            "tool_needs_approval": lambda context, server, tool: policy(context, originals[id(server)], tool)
        }
    return made


def _stand_in(agent: Agent[Any], number: int) -> "MCPServer":
    server = agent.mcp_servers[number]
    made = copy.copy(server)

    async def list_tools(context: RunContextWrapper[Any], _: object = None) -> Any:
        async def body(own: RunContextWrapper[Any]) -> Any:
            async with _connected(server) as session:
                return await session.list_tools(own, agent)

        # The SDK ties such an approval to the tool's definition, but can only within one session.
        as_listed = frozen_wrapper(context) if agent.mcp_config.get("tool_needs_approval") else None

        async def call_tool(name: str, *args: Any, **kwargs: Any) -> Any:
            async with _connected(server) as session:
                if as_listed:
                    now = await session.list_tools(as_listed(), agent)
                    if any(each.name == name and each not in now for each in tools):
                        raise UserError(f"The MCP tool {name!r} has changed since it was listed.")
                return await session.call_tool(name, *args, **kwargs)

        # The step has no server's name, since that may be an address with a key in it.
        tools = await run_with_context(f"{agent.name}.list_tools", body, context, _LISTING, server=number)
        vars(made)["call_tool"] = call_tool
        return tools

    vars(made)["list_tools"] = list_tools
    return made


@asynccontextmanager
async def _connected(server: "MCPServer") -> AsyncIterator["MCPServer"]:
    """A run may park or move between two steps, and many runs share the server's object."""
    try:
        own: Any = copy.deepcopy(server)
    except TypeError as error:
        raise DefinitionError(
            f"each step connects a copy of an MCP server, and this {type(server).__name__} can't be copied: "
            f"{error}. Give the agent one that isn't connected, and holds no open client"
        ) from None
    with hiding_keys():
        await own.connect()
        try:
            yield own
        finally:
            await own.cleanup()
