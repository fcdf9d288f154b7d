"""Has an engine's actors send their last spans before they are ended."""

from contextlib import suppress
from typing import Any

from forerun.actors.telemetry.switch import FLUSH_SECONDS, variables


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
