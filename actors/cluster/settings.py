"""The settings of one engine."""

from dataclasses import dataclass, field
from typing import Any

from forerun.actors.telemetry import switch


@dataclass(frozen=True)
class Settings:
    """Fixed by whoever starts the engine."""

    pool_size: int | None = None  # The most run actors for one code version. By default, the cluster's CPUs.
    idle_after: float = 60.0  # An idle run actor is ended after this long.
    stuck_after: float = 5.0  # An actor whose loop is blocked for this long is retired.
    silence_limit: float = 10.0  # `init` calls it `lease`. An actor that is silent for this long is replaced
    log_actors: int | None = None  # on PostgreSQL only
    runtime_env: dict[str, Any] | None = None
    add_nodes_after: float | None = 30.0  # More nodes are asked for once the CPUs have been busy this long.
    busy_share: float = 0.6  # The CPUs count as busy when run actors use more than this share.
    retain: float | None = None  # A run is deleted this long after it has ended.
    otel: dict[str, str] = field(default_factory=switch.variables, repr=False)  # Headers may hold keys.

    @property
    def heartbeat_interval(self) -> float:
        return min(1.0, self.stuck_after / 4, self.silence_limit / 4)

    @property
    def hung_after(self) -> float:
        """Code that blocks other runs for this long, 15 minutes by default, is taken to block for good."""
        return 180 * self.stuck_after
