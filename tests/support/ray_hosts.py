"""Puts the Ray nodes of `clusters.py` on the hosts of a test network."""

from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def starting_on(host):
    """A node that is started meanwhile has that host's address, and its processes live there.

    This process itself stays where it is, since gRPC's threads would keep a host that they began on.
    """
    from ray._private import services

    class Popen(services.ConsolePopen):
        def __init__(self, *args, **kwargs):
            with host.entered():
                super().__init__(*args, **kwargs)

    with (
        patch.object(services, "ConsolePopen", Popen),
        patch("ray.util.get_node_ip_address", lambda: host.address),
    ):
        yield
