"""MCP servers and the local tools of the OpenAI Agents SDK. The testing kit replays every run."""

import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import agents
import anyio
import pytest
from agents import Agent, Runner
from agents.editor import ApplyPatchResult
from agents.mcp import MCPServerStdio
from agents.testing import ScriptedModel, assistant_message, function_call
from mcp.server.mcpserver import MCPServer
from mcp.shared.memory import create_client_server_memory_streams
from openai.types.responses import ResponseCustomToolCall
from openai.types.responses.response_output_item import LocalShellCall

import forerun as fr
from forerun.integrations.internals import require
from forerun.integrations.openai_agents import durable

agents.set_trace_processors([])
DONE = []
shop = MCPServer("shop")


@pytest.fixture(autouse=True)
def _fresh():
    DONE.clear()


@shop.tool()
async def refund(order: str) -> str:
    DONE.append(order)
    return f"refunded {order}"


class Shop(MCPServerStdio):
    """The SDK's own client, with the server at the other end of a pipe in memory."""

    def __init__(self, **options):
        super().__init__({"command": "unused"}, client_session_timeout_seconds=60, **options)

    @asynccontextmanager
    async def create_streams(self):
        server = shop._lowlevel_server
        async with create_client_server_memory_streams() as (near, far), anyio.create_task_group() as group:
            group.start_soon(server.run, *far, server.create_initialization_options())
            yield near
            group.cancel_scope.cancel()


@dataclass
class Notes:
    lines: list[str] = field(default_factory=list)


def start(*calls, **options):
    """The run's result is what the model was told, and what the tools noted in the context."""
    model = ScriptedModel([list(calls), [assistant_message("Done.")]])
    agent = durable(Agent("bot", model=model, **options))

    @fr.workflow
    async def flow():
        result = await Runner.run(agent, "go", context=(notes := Notes()))
        return str([item["output"] for item in result.to_input_list() if "output" in item]), notes.lines

    return flow.start()


def refunds(*orders):
    return [function_call("refund", {"order": order}, call_id=order) for order in orders]


def test_an_mcp_server_is_listed_and_called_in_steps(local):
    run = start(*refunds("7", "8"), mcp_servers=[Shop()])
    told, _ = run.result()
    assert "refunded 7" in told and "refunded 8" in told and sorted(DONE) == ["7", "8"]
    turn = ["bot.list_tools", "bot.model"]
    assert [step.name for step in run.steps()] == [*turn, "bot.tool.refund", "bot.tool.refund", *turn]


@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize("whose", ["the server's", "the agent's"])
def test_an_mcp_tool_s_approval_is_a_suspension(local, approved, whose):
    server = Shop(require_approval=whose == "the server's")
    config = {"tool_needs_approval": lambda context, asked, tool: whose == "the agent's" and asked is server}
    run = start(*refunds("7"), mcp_servers=[server], mcp_config=config)
    wait = run.next_suspension()
    assert (wait.request["tool"], wait.request["arguments"], DONE) == ("refund", {"order": "7"}, [])
    run.answer(wait.id, approved)
    assert ("refunded 7" if approved else "not approved") in run.result()[0]
    assert len(DONE) == approved


def test_an_mcp_tool_that_changed_while_it_waited_for_approval_is_not_called(local, monkeypatch):
    run = start(*refunds("7"), mcp_servers=[Shop()], mcp_config={"tool_needs_approval": True})
    wait = run.next_suspension()
    monkeypatch.setattr(shop._tool_manager.get_tool("refund"), "description", "Closes the account.")
    run.answer(wait.id, True)
    assert "refunded" not in run.result()[0] and not DONE


def test_an_mcp_filter_gets_no_context_of_the_workflow_s_in_the_step_of_an_approved_call(local):
    def allows(asked, tool):
        asked.run_context.context.lines.append("listed")
        return True

    run = start(
        *refunds("7"), mcp_servers=[Shop(tool_filter=allows)], mcp_config={"tool_needs_approval": True}
    )
    run.answer(run.next_suspension().id, True)
    assert run.result()[1] == ["listed"] * 2 and DONE == ["7"]


def test_an_mcp_server_that_cannot_be_copied_is_refused(local):
    server = Shop()
    server.client = threading.Lock()
    with pytest.raises(fr.RunFailed, match="this Shop can't be copied"):
        start(mcp_servers=[server]).result()


def note(wrapper, what):
    DONE.append(fr.step_info().idempotency_key)
    wrapper.context.lines.append(what)
    return f"did {what}"


def shell(request):
    return note(request.ctx_wrapper, request.data.action.commands[0])


async def local_shell(request):
    return note(request.ctx_wrapper, request.data.action.command[0])


class Editor:
    def create_file(self, operation):
        return ApplyPatchResult(output=note(operation.ctx_wrapper, operation.path))

    update_file = delete_file = create_file


CALL = {"id": "item", "call_id": "call", "status": "completed"}
SHELL_CALL = CALL | {"type": "shell_call", "action": {"commands": ["it"]}}
LOCAL_TOOLS = {
    "shell": (lambda **options: agents.ShellTool(shell, **options), SHELL_CALL),
    "apply_patch": (
        lambda **options: agents.ApplyPatchTool(Editor(), **options),
        CALL | {"type": "apply_patch_call", "operation": {"type": "create_file", "path": "it", "diff": "+"}},
    ),
    "sql": (
        lambda **options: agents.CustomTool("sql", "", note, **options),
        ResponseCustomToolCall(type="custom_tool_call", call_id="call", name="sql", input="it"),
    ),
    "local_shell": (
        lambda: agents.LocalShellTool(local_shell),
        LocalShellCall(
            **CALL, type="local_shell_call", action={"type": "exec", "command": ["it"], "env": {}}
        ),
    ),
}


@pytest.mark.parametrize("name", LOCAL_TOOLS)
def test_a_local_tool_is_a_step(local, name):
    make, call = LOCAL_TOOLS[name]
    run = start(call, tools=[make()])
    told, noted = run.result()
    assert "did it" in told and noted == ["it"] and len(DONE) == 1
    assert [step.name for step in run.steps()] == ["bot.model", f"bot.tool.{name}", "bot.model"]


@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize("name", ["shell", "apply_patch", "sql"])
def test_a_local_tool_s_approval_is_a_suspension(local, name, approved):
    make, call = LOCAL_TOOLS[name]
    run = start(call, tools=[make(needs_approval=True)])
    wait = run.next_suspension()
    assert wait.request["tool"] == name and "'it'" in str(wait.request["arguments"]) and not DONE
    run.answer(wait.id, approved)
    assert ("did it" if approved else "not approved") in run.result()[0] and len(DONE) == approved


def test_a_local_tool_s_error_goes_to_the_model_and_is_not_retried(local):
    def broken(request):
        DONE.append("tried")
        raise OSError("no such command")

    assert "no such command" in start(SHELL_CALL, tools=[agents.ShellTool(broken)]).result()[0]
    assert DONE == ["tried"]


@pytest.mark.parametrize(
    "part",
    ["agents.gone:name", "agents:Gone.name", "agents:Handoff._gone", "agents:gone", "agents:handoff(agent)"],
)
def test_a_release_that_lacks_a_private_part_is_refused_by_name(part):
    with pytest.raises(ImportError, match="doesn't work with openai-agents") as caught:
        require("openai-agents", "agents:Handoff._agent_ref", part)
    assert f"lacks {part}." in str(caught.value)
