"""Where an engine lives, how it is set up, and how any process reaches its store."""

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import Any, Concatenate, ParamSpec, TypeVar

from forerun.actors.telemetry import switch
from forerun.errors import StoreError
from forerun.storage.admin.lease import this_machine
from forerun.storage.db.keys import Keys
from forerun.storage.db.store import Store, open_store, sqlite_path

P = ParamSpec("P")
T = TypeVar("T")
SUPERVISOR = "supervisor"


def has_joined_ray() -> bool:
    # Another thread may be halfway through importing it.
    return bool(getattr(sys.modules.get("ray"), "is_initialized", bool)())


def check_joined() -> None:
    """Ray's calls start a new Ray, with its own defaults, in a program that has none or has left it."""
    if not has_joined_ray():
        raise ValueError("this program has not joined a Ray")


def is_rays_child() -> bool:
    """Whether this is a Ray task, actor or job, whose current folder is Ray's and may be on any node."""
    return "RAY_RAYLET_PID" in os.environ or "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def log_name(shard: int) -> str:
    return f"log-{shard}"


@dataclass(frozen=True)
class Settings:
    """Fixed by whoever starts the engine."""

    pool_size: int | None = None  # run actors a code version; by default one for each of the cluster's CPUs
    idle_after: float = 60.0  # an idle run actor is ended after this long
    stuck_after: float = 5.0  # code that keeps an actor's loop for this long loses its neighbours
    lease: float = 10.0  # an actor that is silent for this long is replaced
    log_actors: int | None = None  # on PostgreSQL only
    runtime_env: dict[str, Any] | None = None
    add_nodes_after: float | None = 30.0  # of busy CPUs
    busy_share: float = 0.6  # of the cluster's CPUs, used by run actors
    retain: float | None = None  # a run is deleted this long after it has ended
    otel: dict[str, str] = field(default_factory=switch.variables, repr=False)  # headers may hold keys

    @property
    def hung_after(self) -> float:
        """Code that blocks other runs for this long, 15 minutes by default, is taken to block for good."""
        return 180 * self.stuck_after


@dataclass(frozen=True)
class Home:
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


@cache
def _let_ray_carry_keys() -> None:
    """Tasks and actors get them in their arguments, which Ray's dashboard doesn't show."""
    from ray.util import register_serializer

    register_serializer(Keys, serializer=attrgetter("secrets"), deserializer=Keys)


# Set in the engine's own processes, so that steps use the store of their run.
here: Home | None = None


class StoreAccess:
    """Calls functions on the store: directly, or from another node than a SQLite file's, in the log actor."""

    def __init__(self, home: Home, store: Store | None = None) -> None:
        self.home = home
        self._store = store
        self._lock = threading.Lock()

    def open(self, create: bool = True) -> Store:
        with self._lock:
            if self._store is None:
                self._store = self.home.open(create)
            return self._store

    def call(self, fn: Callable[Concatenate[Store, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        if self.home.is_reachable:
            return fn(self._store or self.open(create=False), *args, **kwargs)
        if not has_joined_ray():
            raise StoreError("the store is a file on another machine, and this program is not on its Ray")
        from forerun.actors.cluster import far_store

        result: T = far_store.call(self.home, fn, args, kwargs)
        return result

    def create(self) -> None:
        """Makes the store unless it exists."""
        if self.home.is_reachable:
            self.open()
        elif not self.home.engine:
            from forerun.actors.cluster import far_store

            far_store.beside_file(self.home, far_store.create)

    def close(self) -> None:
        with self._lock:
            if self._store:
                self._store.close()
            self._store = None
