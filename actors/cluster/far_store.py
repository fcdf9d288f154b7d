"""Uses a SQLite store from another machine: through its log actor, or with no engine through a Ray task."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from forerun.actors.cluster import nodes
from forerun.actors.cluster.address import Address, log_name
from forerun.errors import StoreUnavailable
from forerun.storage.log.store import Store


def call(address: Address, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        log = address.actor(log_name(0)) if address.engine else None
    except ValueError:
        log = None
    if log:
        return _result(log.call.remote(_with_own_keys, (address, fn, args, kwargs), {}))
    return beside_file(address, _use, fn, args, kwargs)


def _with_own_keys(
    store: Store, address: Address, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The log actor's store is open already, and must not let in a caller whose key is wrong."""
    store.check_keys(address.keys)
    return fn(store, *args, **kwargs)


def beside_file(address: Address, fn: Callable[..., Any], *args: object) -> Any:
    """Returns `fn(address, *args)` from a node that has the file."""
    host = address.machine.partition("/")[0]
    for node in nodes.alive():
        if node.host == host:  # Containers can share a host name.
            there = _if_reachable.options(num_cpus=0, max_retries=0, **nodes.on(node.id, soft=False))
            for result in _result(there.remote(address, fn, args)):
                return result
    raise StoreUnavailable(f"the store is a file on {host}, which is not a live node of this Ray cluster")


def create(address: Address) -> None:
    address.open().close()


def _use(address: Address, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with closing(address.open(create=False)) as store:
        return fn(store, *args, **kwargs)


@ray.remote
def _if_reachable(address: Address, fn: Callable[..., Any], args: tuple[Any, ...]) -> list[Any]:
    return [fn(address, *args)] if address.is_reachable else []


def _result(ref: Any) -> Any:
    try:
        return ref.future().result()
    except RayTaskError as error:
        raise error.cause from None
    except RayError as error:
        raise StoreUnavailable(f"the node with the store's file can't be reached: {error}") from None
