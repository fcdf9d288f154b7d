"""An agent of the OpenAI Agents SDK on a real engine, whose actor is killed in a model call."""

import os
import signal

import agents
import ray
from openai import AsyncOpenAI
from providers import Provider, Reply

import forerun as fr
from forerun.integrations.openai_agents import durable

agents.set_trace_processors([])


@agents.function_tool
def note(context: agents.RunContextWrapper[dict], text: str) -> str:
    context.context["note"] = text
    return "noted"


@fr.workflow
async def take_note(url):
    model = agents.OpenAIChatCompletionsModel("small", AsyncOpenAI(base_url=f"{url}/v1", api_key="none"))
    agent = durable(agents.Agent("bot", model=model, tools=[note]), stream="default")
    result = agents.Runner.run_streamed(agent, "go", context=(context := {}))
    async for _ in result.stream_events():
        pass
    return result.final_output, context


def test_only_the_interrupted_call_is_repeated(engine):
    replies = Reply([], [("note", {"text": "tea"})]), Reply(["Do"], fault="stall", after=1), Reply(["Done"])
    with Provider(*replies) as provider:
        run = take_note.start(provider.url)
        assert next(iter(run.stream())).value == "Do"
        os.kill(ray.get(run.actor().describe.remote(run.id))["pid"], signal.SIGKILL)
        assert run.result() == ("Done", {"note": "tea"})
    assert len(provider.requests) == 3 and provider.requests[1] == provider.requests[2]
    assert [(chunk.value, chunk.abandoned) for chunk in run.stream()] == [("Do", True), ("Done", False)]
