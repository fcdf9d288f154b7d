"""Where an engine and its store are, and whether this process has joined a Ray."""

import os
import sys
from dataclasses import dataclass, field, replace
from functools import cache
from operator import attrgetter
from typing import Any

from forerun.storage.admin.lease import this_machine
from forerun.storage.db.keys import Keys
from forerun.storage.log.store import Store, open_store, sqlite_path

SUPERVISOR = "supervisor"
NODE_LOG = "log-on-"
JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # Ray sets it in a job's driver, to that job's settings.


def has_joined_ray() -> bool:
    # Another thread may be halfway through importing it.
    return bool(getattr(sys.modules.get("ray"), "is_initialized", bool)())


def check_joined() -> None:
    """Ray's calls start a new Ray, with its own defaults, in a program that has none or has left it."""
    if not has_joined_ray():
        raise ValueError("this program has not joined a Ray")


def is_rays_child() -> bool:
    """Whether this is a Ray task, actor or job, whose current folder is Ray's and may be on any node."""
    return "RAY_RAYLET_PID" in os.environ or JOB_VARIABLE in os.environ


def log_name(shard: int) -> str:
    return f"log-{shard}"


def node_log_name(node: str, head: str) -> str:
    """The log of that node's run actors. Empty if they use the homes, as all do when `head` is empty."""
    return NODE_LOG + node[:12] if head and node not in ("", head) else ""


@dataclass(frozen=True)
class Address:
    """All that any process needs to find a store, and the actors of its engine."""

    url: str = field(repr=False)  # may hold a password
    machine: str = field(default_factory=this_machine)  # the one that has a SQLite store's file
    engine: str = ""  # the Ray namespace of the engine's actors, if it is known
    shards: int = 1
    keys: Keys | None = None

    def __getstate__(self) -> dict[str, Any]:
        if self.keys and "ray" in sys.modules:
            _let_ray_carry_keys()
        return self.__dict__

    def open(self, create: bool = True) -> Store:
        return open_store(self.url, create, self.keys)

    @property
    def is_reachable(self) -> bool:
        """Whether this process can open the store itself."""
        return sqlite_path(self.url) is None or self.machine == this_machine()

    def actor(self, name: str) -> Any:
        """Raises `ValueError` if the Ray that this process has joined has no such actor."""
        check_joined()
        import ray

        return ray.get_actor(name, namespace=self.engine)

    def with_engine(self, engine: str, shards: int) -> "Address | None":
        """None unless that engine's log actors are on the Ray that this process has joined."""
        address = replace(self, engine=engine, shards=shards)
        try:
            for index in range(shards):
                address.actor(log_name(index))
        except ValueError:
            return None
        return address


@cache
def _let_ray_carry_keys() -> None:
    """Tasks and actors get them in their arguments, which Ray's dashboard doesn't show."""
    from ray.util import register_serializer

    register_serializer(Keys, serializer=attrgetter("secrets"), deserializer=Keys)
