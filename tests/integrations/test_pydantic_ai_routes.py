"""A route as a Pydantic AI agent's model."""

import asyncio
import threading

import pytest
from providers import Provider, Reply, refusing_url
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
)
from pydantic_ai_kit import (
    durable,
    failure_of,
    routed,
    start,
    steps,
)

import forerun as fr
from forerun.integrations.pydantic_ai import RouteModel

pytestmark = pytest.mark.subprocess_without_ray  # The OpenAI client runs `uname`.


class City(BaseModel):
    name: str


@pytest.mark.parametrize("stream", [None, "text"])
def test_a_route_fails_over_and_gives_structured_output(local, stream):
    answer = Reply(tokens=[], tool_calls=[("final_result", {"name": "Oslo"})])
    with refusing_url() as down, Provider(Reply(status=503)) as busy, Provider(answer) as up:
        run = start(durable(routed(down, busy.url, up.url), stream=stream, output_type=City))
        assert run.result() == City(name="Oslo")
    [step] = run.steps()
    assert [entry.get("kind") for entry in step.trace] == ["transport", "server", None]


def test_a_route_is_a_model_outside_workflows_too(local):
    async def main(agent):
        async with agent.run_stream("go") as result:
            texts = [text async for text in result.stream_text(delta=True, debounce_by=None)]
        return texts, result.response.model_name, result.response.finish_reason

    with Provider() as provider:
        assert asyncio.run(main(Agent(routed(provider.url)))) == (["Hello", " world"], "small", "stop")


def test_metadata_that_cannot_reach_a_candidate_is_refused_at_once(local):
    with refusing_url() as url:
        agent = durable(routed(url))
        agent.tool_plain(name="look", metadata={"lock": threading.Lock()})(lambda: "seen")
        error = failure_of(run := start(agent))
    assert isinstance(error, fr.UnstorableValue) and steps(run) == [("bot.model", 1)]


def test_a_route_s_candidates_must_be_models():
    for route in ("llm", fr.route("llm", {"only": fr.candidate(dict)})):
        with pytest.raises(fr.InvalidInput):
            RouteModel(route)
