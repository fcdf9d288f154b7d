"""The settings of one engine."""

from dataclasses import dataclass, field
from typing import Any

from forerun.actors.telemetry import switch


@dataclass(frozen=True)
class Settings:
    """Fixed by whoever starts the engine."""

    pool_size: int | None = None  # run actors a code version; by default one for each of the cluster's CPUs
    idle_after: float = 60.0  # an idle run actor is ended after this long
    stuck_after: float = 5.0  # code that keeps an actor's loop for this long loses its neighbours
    lease: float = 10.0  # an actor that is silent for this long is replaced
    log_actors: int | None = None  # on PostgreSQL only
    runtime_env: dict[str, Any] | None = None
    add_nodes_after: float | None = 30.0  # of busy CPUs
    busy_share: float = 0.6  # of the cluster's CPUs, used by run actors
    retain: float | None = None  # a run is deleted this long after it has ended
    otel: dict[str, str] = field(default_factory=switch.variables, repr=False)  # headers may hold keys

    @property
    def hung_after(self) -> float:
        """Code that blocks other runs for this long, 15 minutes by default, is taken to block for good."""
        return 180 * self.stuck_after
