"""Chooses the backend of this process's routes."""

import threading
import time
from weakref import WeakKeyDictionary

from forerun.actors.cluster import worker
from forerun.actors.cluster.address import has_joined_ray
from forerun.client.setup import Client, current
from forerun.routes.backends.base import Backend
from forerun.routes.backends.in_process import BesideEngine

_LOOKS = 3


_lock = threading.Lock()
_without_ray: WeakKeyDictionary[Client, Backend] = WeakKeyDictionary()


def target() -> tuple[Client | None, str]:
    """The client and engine that calls go to. It is quick, and changes whenever the backend may."""
    if worker.current():
        return None, ""
    client = current()
    return client, client.transport.address.engine


def assign(client: Client, backend: Backend) -> None:
    """Gives a client whose engine doesn't use Ray the backend for its routes."""
    with _lock:
        _without_ray[client] = backend


def uses_ray() -> bool:
    """Whether candidates may run in actors, which need a snapshot of their code."""
    return worker.current() is not None or current().transport.uses_ray


def find_backend() -> Backend:
    """Blocks, and starts an engine if the store has none."""
    if me := worker.current():
        from forerun.routes.backends.on_ray import OnRay

        return OnRay(me.address, me.access, me.environment.id)
    client = current()
    if client.transport.uses_ray and _join(client):
        from forerun.routes.backends.on_ray import OnRay

        return OnRay(client.transport.address, client.access, client.transport.announce())
    with _lock:
        if client not in _without_ray:
            _without_ray[client] = BesideEngine(client.access)
        return _without_ray[client]


def _join(client: Client) -> bool:
    for look in range(_LOOKS):
        # An engine on this Ray may be starting, or its log actor restarting.
        time.sleep(1 if look else 0)
        client.transport.ensure_engine()
        if client.transport.address.engine or not has_joined_ray():
            break
    return bool(client.transport.address.engine)
