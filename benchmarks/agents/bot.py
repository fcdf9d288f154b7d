"""The agent that both systems run, and how it is sampled. Its model answers at once."""

import asyncio
import importlib
import importlib.util
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic_ai import Agent, ModelMessage, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import AgentInfo, FunctionModel
from timing import timed

MODEL_CALLS = 20  # in one workflow
WORKLOADS = ("answer", "tool")
WARM_UPS = 5
ANSWER = "The order left the warehouse on Monday, and should arrive by the end of the week. " * 3


async def respond(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    if messages[0].parts[0].content == "tool" and len(messages) // 2 < MODEL_CALLS - 1:
        return ModelResponse([ToolCallPart("add_one", {"value": len(messages)})])
    return ModelResponse([TextPart(ANSWER)])


async def add_one(value: int) -> int:
    return value + 1


def make_agent(capabilities: Sequence[Any] = (), tool: Callable[..., Any] = add_one) -> Agent:
    return Agent(FunctionModel(respond), name="bot", tools=[tool], capabilities=capabilities)


async def converse(agent: Agent, workload: str) -> int:
    """Makes `MODEL_CALLS` model calls: each as an agent run of its own, or in one run with tools between."""
    results = [await agent.run(workload) for _ in range(MODEL_CALLS if workload == "answer" else 1)]
    return sum(result.usage.requests for result in results if result.output == ANSWER)


async def _sample(durable: Callable[[str], Awaitable[int]], seconds: float) -> dict[str, list[list[float]]]:
    """Pairs of a plain and a durable conversation's milliseconds for each model call."""
    plain = make_agent()

    async def pair(workload: str) -> list[float]:
        bare = await timed(converse(plain, workload), MODEL_CALLS)
        return [bare / MODEL_CALLS, await timed(durable(workload), MODEL_CALLS) / MODEL_CALLS]

    samples: dict[str, list[list[float]]] = {workload: [] for workload in WORKLOADS}
    for workload in WORKLOADS * WARM_UPS:
        await pair(workload)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for workload in WORKLOADS:
            samples[workload].append(await pair(workload))
    return samples


def measure(durable: Callable[[str], Awaitable[int]], seconds: float) -> None:
    """Leaves the samples in the current folder. It picks its event loop as Ray's workers do."""
    loop = importlib.import_module("uvloop") if importlib.util.find_spec("uvloop") else asyncio
    Path("samples.json").write_text(json.dumps(loop.run(_sample(durable, seconds))))
