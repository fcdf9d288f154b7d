"""One Pydantic AI agent that many runs use at once."""

import asyncio
import threading

from fastmcp import FastMCP
from harness import until
from pydantic_ai.mcp import MCPToolset
from pydantic_ai_kit import calling, durable, steps

import forerun as fr


def test_an_agent_that_a_workflow_enters_connects_its_mcp_server_only_in_steps(local):
    server = FastMCP("shop")
    server.tool(name="price")(lambda: "7")
    agent = durable(calling(("price", {})), toolsets=[MCPToolset(server, id="shop")])

    async def ask_within():
        async with agent as entered:
            return (await entered.run("go")).output

    @fr.workflow
    async def ask():
        return await ask_within()

    assert (run := ask.start()).result(60) == "7" and ("bot.tool.price", 1) in steps(run)
    assert asyncio.run(ask_within()) == "7"


def test_an_agent_s_limit_holds_within_each_run_and_makes_no_run_wait_for_another(local):
    began, may_end = [], threading.Event()

    def work() -> str:
        began.append(fr.run_id())
        assert may_end.wait(60)
        return "done"

    agent = durable(calling(("work", {})), tools=[work], max_concurrency=1)

    @fr.workflow
    async def twice():
        return [each.output for each in await asyncio.gather(agent.run("go"), agent.run("go"))]

    runs = [twice.start(), twice.start()]
    until(lambda: len(began) >= 2)
    assert sorted(began) == sorted(run.id for run in runs)
    may_end.set()
    assert [run.result() for run in runs] == [["done", "done"]] * 2
