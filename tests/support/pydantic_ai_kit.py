"""Models and agents for the tests of Pydantic AI."""

import pytest
from pydantic_ai import (
    Agent,
    ModelResponse,
    TextPart,
    ToolCallPart,
)
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import forerun as fr
from forerun.integrations.pydantic_ai import ForerunDurability, ModelCandidate, RouteModel

KEY = "sk-0123456789abcdef"


def calling(*calls):
    """A model that makes these calls at once, and then answers with their results."""

    async def respond(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart(*call, f"call_{n}") for n, call in enumerate(calls)])
        return ModelResponse([TextPart(", ".join(str(part.content) for part in messages[-1].parts))])

    return FunctionModel(respond)


def openai(url, key=KEY):
    model = OpenAIChatModel("small", provider=OpenAIProvider(base_url=f"{url}/v1", api_key=key))
    model.client.max_retries = 0
    return model


class Endpoint(ModelCandidate):
    def __init__(self, url, key=KEY):
        super().__init__(openai(url, key))


def routed(*urls):
    return RouteModel(fr.route("llm", {f"n{n}": fr.candidate(Endpoint, url) for n, url in enumerate(urls)}))


def durable(model, *capabilities, stream=None, **options):
    return Agent(model, name="bot", capabilities=[ForerunDurability(stream=stream), *capabilities], **options)


def start(agent, **options):
    @fr.workflow
    async def ask():
        return (await agent.run("go", **options)).output

    return ask.start()


def steps(run):
    return [(step.name, step.attempts) for step in run.steps()]


def failure_of(run):
    with pytest.raises(fr.RunFailed) as caught:
        run.result()
    return caught.value.cause


def refunding(*capabilities, **options):
    agent = durable(calling(("refund", {"order": "1"}), ("refund", {"order": 2})), *capabilities, **options)

    @agent.tool_plain(requires_approval=True)
    async def refund(order: int) -> str:
        return f"refunded {order}"

    return agent
