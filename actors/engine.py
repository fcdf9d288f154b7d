"""Starts an engine, or finds the one that a store has."""

import os
import secrets
import sys
from contextlib import closing, suppress
from dataclasses import replace

from msgspec import structs

from forerun.actors import joining, private_ray, side_thread
from forerun.actors.home import SUPERVISOR, Home, Settings, has_joined_ray, log_name
from forerun.actors.telemetry.switch import flush_spans
from forerun.storage import lease as leases
from forerun.storage.errors import EngineError, InvalidInput, StoreError
from forerun.storage.lease import Lease, Owner
from forerun.storage.store import Store, open_store, sqlite_path

_START_SECONDS = 120.0
_ANSWER_SECONDS = 10.0
_POSTGRES_LOG_ACTORS = 8


class Launcher:
    """One program's dealings with Ray."""

    def __init__(self, address: str | None, settings: Settings, dashboard: bool) -> None:
        self._address = address or os.environ.get("RAY_ADDRESS")
        self._settings = settings
        self._dashboard = dashboard
        self._dashboard_url: str | None = None
        self._private = self._joined = self._abandoned = False
        self._next_name = ""
        self._started: list[tuple[Store, str]] = []

    @property
    def has_cluster(self) -> bool:
        return bool(self._address) or (has_joined_ray() and not self._private)

    def drop_dead_ray(self) -> None:
        """Clears the way for a new private Ray, and gives up the old engine's lease."""
        if self._private and private_ray.has_died():
            self.stop()

    def find(self, home: Home, lease: Lease) -> Home | None:
        """The live engine's home, if its actors are on this program's Ray."""
        if not has_joined_ray():
            if lease.private or not self._address:
                return None
            self._join()
        home = replace(home, engine=lease.engine, shards=lease.shards)
        try:
            for index in range(home.shards):
                home.actor(log_name(index))
        except ValueError:
            return None
        return home

    def is_alive(self, home: Home) -> bool:
        """An engine can't renew its lease while the store is out, and is none the worse for that."""
        if not has_joined_ray():
            return False
        import ray

        with suppress(ValueError, ray.exceptions.RayError):
            return bool(ray.get(home.actor(SUPERVISOR).describe.remote(), timeout=_ANSWER_SECONDS))
        return False

    def start_afar(self, home: Home) -> Home | None:
        """Starts the engine on the node that has the store's file."""
        from forerun.actors.far_store import beside_file

        started: Home | None = beside_file(home, _start_here, self._settings)
        return started

    def start(self, home: Home, store: Store) -> Home | None:
        """None if another program was first."""
        self._check_wanted()
        if sqlite_path(home.url) and (self._settings.log_actors or 1) != 1:
            raise InvalidInput("a SQLite store has one log actor. Use PostgreSQL for more")
        # If it is unknown whether the lease was stored, the next try must ask under the same name.
        name = self._next_name = self._next_name or f"forerun-{store.id[:8]}-{secrets.token_hex(4)}"
        lease = Lease(name, Owner.of(os.getpid()), private=not self.has_cluster)
        if not leases.acquire(store, lease, _START_SECONDS):
            return None
        self._next_name = ""
        try:
            self._started.append((store, name))
            return self._spawn(home, store, lease)
        except BaseException:
            leases.release(store, name)
            raise

    def abandon(self) -> None:
        """Any thread may call it. A private Ray that is still starting is given up."""
        self._abandoned = True

    def stop_engine(self, home: Home) -> None:
        import ray

        from forerun.actors import spawn

        flush_spans(home.engine)
        with suppress(ValueError, ray.exceptions.RayError):  # it ends itself last
            ray.get(home.actor(SUPERVISOR).stop.remote(), timeout=_ANSWER_SECONDS)
        spawn.kill_all(home)  # it may have been frozen or restarting

    def stop(self) -> None:
        """A private Ray ends, and its engine with it. An engine on a cluster goes on."""
        if self._private:
            private_ray.stop()
            for store, name in self._started:
                with suppress(StoreError):  # the lease also ends with this process
                    leases.release(store, name)
        elif self._joined:
            sys.modules["ray"].shutdown()
        self._private = self._joined = False
        self._started.clear()

    def _check_wanted(self) -> None:
        if self._abandoned or side_thread.delays_exit():
            raise EngineError("Forerun was shut down")

    def _spawn(self, home: Home, store: Store, lease: Lease) -> Home:
        if not has_joined_ray():
            self._join()
        import ray

        from forerun.actors import nodes, spawn
        from forerun.actors.supervisor import Supervisor

        shards = self._settings.log_actors or 1
        if not sqlite_path(home.url) and not self._settings.log_actors:
            shards = min(max(int(nodes.alive()[0].cpus) // 4, 1), _POSTGRES_LOG_ACTORS)
        dashboard = self._dashboard_url if lease.private else joining.dashboard_url()
        lease = structs.replace(lease, shards=shards, dashboard=dashboard)
        leases.renew(store, lease, _START_SECONDS)
        home = replace(home, engine=lease.engine, shards=shards)
        spawn.kill_orphans(home)
        logs = spawn.log_actors(home, self._settings)
        supervisor = spawn.spawn(
            home, SUPERVISOR, Supervisor, home, self._settings, lease, **spawn.near_store(home)
        )
        try:
            ray.get([actor.describe.remote() for actor in (*logs, supervisor)], timeout=_START_SECONDS)
        except ray.exceptions.RayError as error:
            spawn.kill_all(home)
            raise EngineError(f"the engine's actors could not start: {error}") from None
        return home

    def _join(self) -> None:
        if self._address:
            joining.join(self._address)
            self._joined = True
        else:
            self._dashboard_url = private_ray.start(
                dashboard=self._dashboard, check_wanted=self._check_wanted
            )
            self._private = True


def _start_here(home: Home, settings: Settings) -> Home | None:
    with closing(open_store(home.url)) as store:
        return Launcher(None, settings, dashboard=False).start(home, store)
