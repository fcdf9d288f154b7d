"""Uses a SQLite store from another machine: through its log actor, or with no engine through a Ray task."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from forerun.actors.cluster import nodes
from forerun.actors.cluster.address import Home, log_name
from forerun.errors import StoreUnavailable
from forerun.storage.db.store import Store


def call(home: Home, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        log = home.actor(log_name(0)) if home.engine else None
    except ValueError:
        log = None
    if log:
        return _result(log.call.remote(_with_own_keys, (home, fn, args, kwargs), {}))
    return beside_file(home, _use, fn, args, kwargs)


def _with_own_keys(
    store: Store, home: Home, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The log actor's store is open already, and must not let in a caller whose key is wrong."""
    store.check_keys(home.keys)
    return fn(store, *args, **kwargs)


def beside_file(home: Home, fn: Callable[..., Any], *args: object) -> Any:
    """Returns `fn(home, *args)` from a node that has the file."""
    host = home.machine.partition("/")[0]
    for node in nodes.alive():
        if node.host == host:  # containers can share a host name
            there = _if_reachable.options(num_cpus=0, max_retries=0, **nodes.on(node.id, soft=False))
            for result in _result(there.remote(home, fn, args)):
                return result
    raise StoreUnavailable(f"the store is a file on {host}, which is not a live node of this Ray cluster")


def create(home: Home) -> None:
    home.open().close()


def _use(home: Home, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with closing(home.open(create=False)) as store:
        return fn(store, *args, **kwargs)


@ray.remote
def _if_reachable(home: Home, fn: Callable[..., Any], args: tuple[Any, ...]) -> list[Any]:
    return [fn(home, *args)] if home.is_reachable else []


def _result(ref: Any) -> Any:
    try:
        return ref.future().result()
    except RayTaskError as error:
        raise error.cause from None
    except RayError as error:
        raise StoreUnavailable(f"the node with the store's file can't be reached: {error}") from None
