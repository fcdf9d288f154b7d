"""The dashboard's address, on a Ray that the program has joined itself."""

import logging
from concurrent.futures import ThreadPoolExecutor

import ray


def dashboard_url() -> str | None:
    """Ray's only public way to ask is a second `init`, which must neither log nor take SIGTERM."""
    logger, address = logging.getLogger("ray"), ray.get_runtime_context().gcs_address
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with ThreadPoolExecutor(1) as thread:
            asking = thread.submit(ray.init, address, ignore_reinit_error=True, configure_logging=False)
    finally:
        logger.setLevel(level)
    return f"http://{url}" if (url := asking.result().dashboard_url) else None
