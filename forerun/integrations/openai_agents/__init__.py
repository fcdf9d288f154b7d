"""Agents of the OpenAI Agents SDK inside workflows. It needs the `openai-agents` extra."""

from forerun.integrations.openai_agents import supported  # noqa: F401  # It comes before what it checks.

# isort: split
from forerun.integrations.openai_agents import cancelling
from forerun.integrations.openai_agents.agent import durable
from forerun.integrations.openai_agents.route_model import ModelCandidate, RouteModel

__all__ = ["ModelCandidate", "RouteModel", "durable"]

cancelling.apply()
