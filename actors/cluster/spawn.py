"""Makes and ends an engine's actors. They are detached and named, in a namespace of the engine's own."""

import inspect
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import ray

from forerun.actors.cluster import nodes
from forerun.actors.cluster.address import SUPERVISOR, Address
from forerun.storage.log.store import sqlite_path

RUN_ACTOR, CANDIDATE = "runs-", "candidate-"
_OPEN_CALLS = 20_000  # Each peer keeps a call open, and those must never crowd out the rest.


@cache
def _remote(cls: type) -> Any:
    return ray.remote(cls)


def spawn(address: Address, name: str, cls: type, *args: object, **options: Any) -> Any:
    # For a class with no `async` method, Ray would start a thread for each call that may be open.
    open_calls = _OPEN_CALLS if inspect.getmembers(cls, inspect.iscoroutinefunction) else 1
    defaults = {"num_cpus": 0, "max_concurrency": open_calls, "enable_task_events": False}
    named = {"name": name, "namespace": address.engine, "lifetime": "detached", "get_if_exists": True}
    return _remote(cls).options(**(defaults | named | options)).remote(*args)


def on_head() -> dict[str, Any]:
    """Options for an actor that lasts as the engine does. If its node is lost, it restarts on another."""
    return {**nodes.on(nodes.alive()[0].id, soft=True), "max_restarts": -1}


def near_store(address: Address, node: str = "") -> dict[str, Any]:
    """Options for an actor that opens the store. A SQLite file is on `node`, or else on this one."""
    if sqlite_path(address.url) is None:
        return on_head()
    return {**nodes.on(node or ray.get_runtime_context().get_node_id(), soft=False), "max_restarts": -1}


def resource_options(needs: dict[str, float]) -> dict[str, Any]:
    custom = {name: amount for name, amount in needs.items() if name not in ("CPU", "GPU")}
    return {"num_cpus": needs.get("CPU", 0), "num_gpus": needs.get("GPU", 0), "resources": custom}


def named_actors() -> list[dict[str, str]]:
    everyone: Any = ray.util.list_named_actors(all_namespaces=True)
    return list(everyone)


def actor_names(address: Address) -> list[str]:
    return [each["name"] for each in named_actors() if each["namespace"] == address.engine]


def kill_orphans(address: Address) -> None:
    """Ends what the store's earlier engines left. One that still has its supervisor ends itself."""
    prefix = address.engine.rpartition("-")[0] + "-"
    kin = [each for each in named_actors() if each["namespace"].startswith(prefix)]
    spared = {address.engine} | {each["namespace"] for each in kin if each["name"] == SUPERVISOR}
    for each in kin:
        if each["namespace"] not in spared:
            kill(replace(address, engine=each["namespace"]), each["name"])


def kill(address: Address, name: str) -> None:
    with suppress(ValueError):
        ray.kill(address.actor(name))


def kill_all(address: Address) -> None:
    kill(address, SUPERVISOR)  # The supervisor goes first, or it would replace the others.
    for name in actor_names(address):
        kill(address, name)
