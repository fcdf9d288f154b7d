"""Whether tracing is on, and how its settings reach the engine. Quick to import."""

import logging
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forerun.actors.telemetry.spans import Tracing

logger = logging.getLogger("forerun")

FLUSH_SECONDS = 5.0
_ENDPOINTS = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
_started: list["Tracing | None"] = []


def variables() -> dict[str, str]:
    """This process's `OTEL_*` variables if they ask for traces, else nothing."""
    found = {name: value for name, value in os.environ.items() if name.startswith("OTEL_") and value}
    exporter = found.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    asked = exporter != "none" if exporter else any(name in found for name in _ENDPOINTS)
    return found if asked and found.get("OTEL_SDK_DISABLED", "").strip().lower() != "true" else {}


def start(settings: dict[str, str]) -> "Tracing | None":
    """Sets an engine's process up, once. Runs matter more than their traces, so a fault only warns."""
    if settings and not _started:
        # They come as an argument, since Ray shows a runtime_env in its dashboard and logs.
        os.environ.update(settings)
        try:
            from forerun.actors.telemetry.spans import Tracing

            _started.append(Tracing(settings))
        except (ImportError, ValueError) as error:
            logger.warning("tracing is off: %s", error)
            _started.append(None)
    return _started[0] if _started else None


def flush_spans(engine: str = "forerun-") -> None:
    """Call before ending the engines whose names begin so. A collector that is down only delays it."""
    if not variables():
        return
    import ray

    from forerun.actors.cluster import spawn

    with suppress(ValueError, ray.exceptions.RayError):
        calls: list[Any] = [
            ray.get_actor(each["name"], each["namespace"]).end_spans.remote()
            for each in spawn.named_actors()
            if each["namespace"].startswith(engine)
            and each["name"].startswith((spawn.RUN_ACTOR, spawn.CANDIDATE))
        ]
        ray.wait(calls, num_returns=len(calls) or 1, timeout=FLUSH_SECONDS)
