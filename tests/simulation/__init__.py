"""A deterministic simulator of the whole engine. See docs/simulator.md."""

from .ledger import Violation
from .world import Report, SimulationFailed, simulate

__all__ = ["Report", "SimulationFailed", "Violation", "simulate"]
