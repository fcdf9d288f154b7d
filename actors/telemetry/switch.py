"""Whether tracing is on, and how its settings reach the engine. Quick to import."""

import logging
import os
from typing import TYPE_CHECKING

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
