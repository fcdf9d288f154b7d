"""An agent's tool calls that wait for a person, as suspensions."""

from typing import Any

from forerun.workflows.vm.suspension import suspend


async def approval(agent: str, tool: str, arguments: Any, metadata: Any = None) -> bool:
    """Waits for a yes or a no to one call of a tool."""
    return await suspend(_request("approval", agent, tool, arguments, metadata), bool)


async def outside_result(agent: str, tool: str, arguments: Any, metadata: Any = None) -> Any:
    """Waits for the result of a call that someone else carries out. Any JSON value will do."""
    return await suspend(_request("result", agent, tool, arguments, metadata), {})


def _request(wants: str, agent: str, tool: str, arguments: Any, metadata: Any) -> dict[str, Any]:
    request = {"wants": wants, "agent": agent, "tool": tool, "arguments": arguments}
    return request | {"metadata": metadata} if metadata else request
