"""Joins a Ray that is not this program's own."""

import logging
import socket
from contextlib import nullcontext
from typing import Any
from urllib.parse import urlsplit

from forerun.actors.cluster import ray_settings, side_thread
from forerun.errors import EngineError

_CONNECT_SECONDS = 5.0
_OTHER_LOOPBACK = "127.0.0.2"  # Only a listener on every interface answers there.


def join(address: str, **options: Any) -> None:
    ray_settings.keep_environment()
    try:
        on_loopback_only = _probe(address)
        import ray

        # Ray would otherwise swap a loopback address for the machine's own, where this head doesn't listen.
        with ray_settings.local_driver() if on_loopback_only else nullcontext():
            ray.init(address, logging_level=logging.ERROR, **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise EngineError(f"the Ray cluster at {address} can't be joined: {error}") from None


def dashboard_url() -> str | None:
    """Ray's only public way to ask is a second `init`, which must neither log nor take SIGTERM."""
    import ray

    logger, address = logging.getLogger("ray"), ray.get_runtime_context().gcs_address
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        context = side_thread.call(
            lambda: ray.init(address, ignore_reinit_error=True, configure_logging=False)
        )
    finally:
        logger.setLevel(level)
    return f"http://{url}" if (url := context.dashboard_url) else None


def _probe(address: str) -> bool:
    """Whether the head listens on loopback only. Raises if nothing listens, where Ray retries for minutes."""
    place = urlsplit(f"//{address}")
    if "://" in address or not place.hostname or place.port is None:  # Ray's own forms, such as "auto"
        return False
    socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
    if place.hostname not in ("127.0.0.1", "localhost"):
        return False
    with socket.socket() as other:
        other.settimeout(0.5)
        return other.connect_ex((_OTHER_LOOPBACK, place.port)) != 0
