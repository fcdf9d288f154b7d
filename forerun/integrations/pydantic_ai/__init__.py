"""Pydantic AI agents inside workflows. It needs the `pydantic-ai` extra."""

from forerun.integrations.pydantic_ai.durability import ForerunDurability
from forerun.integrations.pydantic_ai.route_model import ModelCandidate, RouteModel

__all__ = ["ForerunDurability", "ModelCandidate", "RouteModel"]
