"""Pydantic AI agents inside workflows. It needs the `pydantic-ai` extra."""

from forerun.integrations.pydantic_ai import supported  # noqa: F401  # It comes before what it checks.

# isort: split
from forerun.integrations.pydantic_ai import overrides, sharing
from forerun.integrations.pydantic_ai.durability import ForerunDurability
from forerun.integrations.pydantic_ai.route_model import ModelCandidate, RouteModel

__all__ = ["ForerunDurability", "ModelCandidate", "RouteModel"]

overrides.apply()
sharing.apply()
