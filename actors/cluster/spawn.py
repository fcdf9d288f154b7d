"""Makes and ends an engine's actors. They are detached and named, in a namespace of the engine's own."""

import secrets
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import ray

from forerun.actors.cluster import nodes
from forerun.actors.cluster.address import SUPERVISOR, Home, Settings, log_name
from forerun.actors.cluster.environment import Environment, merged
from forerun.storage.db.store import sqlite_path
from forerun.storage.model.rows import Pool

RUN_ACTOR, CANDIDATE = "runs-", "candidate-"
_OPEN_CALLS = 20_000  # each peer keeps a call open, and those must never crowd out the rest


@cache
def _remote(cls: type) -> Any:
    return ray.remote(cls)


def spawn(home: Home, name: str, cls: type, *args: object, **options: Any) -> Any:
    defaults = {"num_cpus": 0, "max_concurrency": _OPEN_CALLS, "enable_task_events": False}
    named = {"name": name, "namespace": home.engine, "lifetime": "detached", "get_if_exists": True}
    return _remote(cls).options(**(defaults | named | options)).remote(*args)


def on_head(steps_away: int = 0) -> dict[str, Any]:
    """Options for an actor that lasts as the engine does. If its node is lost, it restarts on another."""
    alive = nodes.alive()
    return {**nodes.on(alive[steps_away % len(alive)].id, soft=True), "max_restarts": -1}


def near_store(home: Home, steps_away: int = 0) -> dict[str, Any]:
    """Options for an actor that opens the store. Call it in a process that can."""
    if sqlite_path(home.url) is None:
        return on_head(steps_away)
    return {**nodes.on(ray.get_runtime_context().get_node_id(), soft=False), "max_restarts": -1}


def log_actors(home: Home, settings: Settings) -> list[Any]:
    from forerun.actors.log.log_actor import LogActor

    spread = bool(settings.log_actors)  # only on request, since their nodes can never be idle
    return [
        spawn(home, log_name(index), LogActor, home, settings, index, **near_store(home, index * spread))
        for index in range(home.shards)
    ]


def run_actor(
    home: Home,
    settings: Settings,
    environment: Environment,
    pool: str,
    label: str,
    needs: dict[str, float],
    private: bool,
    node: str,
) -> tuple[str, Any]:
    from forerun.actors.run.run_actor import RunActor

    name = f"{RUN_ACTOR}{label or Pool.named(pool).version[:8]}-{secrets.token_hex(4)}"
    runtime_env = environment.runtime_env
    if not private:  # a set of strings must iterate the same way wherever a log is replayed
        runtime_env = merged(runtime_env, {"env_vars": {"PYTHONHASHSEED": "0"}})
    options = {**resource_options(needs), "runtime_env": runtime_env or None}
    if not needs:
        options |= nodes.on(node, soft=True)
    return name, spawn(home, name, RunActor, home, settings, environment, name, pool, **options)


def resource_options(needs: dict[str, float]) -> dict[str, Any]:
    custom = {name: amount for name, amount in needs.items() if name not in ("CPU", "GPU")}
    return {"num_cpus": needs.get("CPU", 0), "num_gpus": needs.get("GPU", 0), "resources": custom}


def named_actors() -> list[dict[str, str]]:
    everyone: Any = ray.util.list_named_actors(all_namespaces=True)
    return list(everyone)


def actor_names(home: Home) -> list[str]:
    return [each["name"] for each in named_actors() if each["namespace"] == home.engine]


def kill_orphans(home: Home) -> None:
    """Ends what the store's earlier engines left. One that still has its supervisor ends itself."""
    prefix = home.engine.rpartition("-")[0] + "-"
    kin = [each for each in named_actors() if each["namespace"].startswith(prefix)]
    spared = {home.engine} | {each["namespace"] for each in kin if each["name"] == SUPERVISOR}
    for each in kin:
        if each["namespace"] not in spared:
            kill(replace(home, engine=each["namespace"]), each["name"])


def kill(home: Home, name: str) -> None:
    with suppress(ValueError):
        ray.kill(home.actor(name))


def kill_all(home: Home) -> None:
    kill(home, SUPERVISOR)  # first, or it would replace the others
    for name in actor_names(home):
        kill(home, name)
