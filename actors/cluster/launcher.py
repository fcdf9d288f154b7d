"""Starts an engine, or finds the one that a store has."""

import logging
import os
import secrets
import sys
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property

import psutil
from msgspec import structs

from forerun.actors.cluster import joining, side_thread
from forerun.actors.cluster.address import SUPERVISOR, Address, has_joined_ray
from forerun.actors.cluster.environment import Environment, Starter, job_runtime_env
from forerun.actors.cluster.private import private_ray
from forerun.actors.cluster.settings import Settings
from forerun.actors.telemetry.flush import flush_spans
from forerun.errors import EngineError, InvalidInput, StoreError
from forerun.storage.admin import lease as leases
from forerun.storage.admin.lease import Lease, Owner
from forerun.storage.log.store import Store, sqlite_path

logger = logging.getLogger("forerun")

_START_SECONDS = 120.0
_ANSWER_SECONDS = 10.0
_NOTICE_SECONDS = 1.0
_POSTGRES_LOG_ACTORS = 8
_PRIVATE = "local"  # Ray's own word for a new Ray on this machine


class NeedsCluster(EngineError):
    """A private Ray would run a cluster's steps on whichever machine happened to wait for one."""


class Launcher:
    """One program's dealings with Ray."""

    def __init__(self, ray_address: str | None, settings: Settings, dashboard: bool | int) -> None:
        ray_address = ray_address or os.environ.get("RAY_ADDRESS")
        self._asked_for_private = ray_address == _PRIVATE
        self._ray_address = None if self._asked_for_private else ray_address
        self._settings = settings
        self._dashboard = dashboard
        self._dashboard_url: str | None = None
        self._private = self._joined = self._abandoned = False
        self._next_name = ""
        self._started: list[tuple[Store, str]] = []
        self._mortal: Address | None = None  # an engine whose Ray ends with this program
        self.resident = False  # The engine that it starts gives this program's environment to every run.

    @cached_property
    def environment(self) -> Environment:
        """This program's, as it is when it is first needed."""
        return Environment.of_this_program(self._settings.runtime_env)

    @property
    def has_cluster(self) -> bool:
        return bool(self._ray_address) or (has_joined_ray() and not self._private)

    def drop_dead_ray(self) -> None:
        """Clears the way for a new private Ray, and gives up the old engine's lease."""
        if self._private and private_ray.has_died():
            self.stop()

    def find(self, address: Address, lease: Lease) -> Address | None:
        """The live engine's address, if its actors are on this program's Ray."""
        if not has_joined_ray():
            if lease.private or not self._ray_address:
                return None
            self._join()
        return address.with_engine(lease.engine, lease.shards)

    def is_alive(self, address: Address) -> bool:
        """An engine can't renew its lease while the store is out, and is none the worse for that."""
        if not has_joined_ray():
            return False
        import ray

        with suppress(ValueError, ray.exceptions.RayError):
            return bool(ray.get(address.actor(SUPERVISOR).describe.remote(), timeout=_ANSWER_SECONDS))
        return False

    def start_afar(self, address: Address) -> Address | None:
        """Starts the engine on the node that has the store's file."""
        from forerun.actors.cluster.far_store import beside_file

        starter = self._starter(self._is_on_cluster())
        started: Address | None = beside_file(address, _start_here, self._settings, starter)
        return started

    def start(self, address: Address, store: Store, starter: Starter | None = None) -> Address | None:
        """None if another program was first."""
        self._check_wanted()
        on_cluster = self._is_on_cluster()
        had_cluster = leases.had_cluster(store)
        if had_cluster and not on_cluster and not self._asked_for_private:
            raise NeedsCluster(
                "this store's engine has run on a Ray cluster, so none is started on this machine. Start one "
                "with `forerun up --address ADDRESS`. To run its steps here, give the address `local`"
            )
        starter = starter or self._starter(on_cluster)
        if sqlite_path(address.url) and (self._settings.log_actors or 1) != 1:
            raise InvalidInput("a SQLite store has one log actor. Use PostgreSQL for more")
        # If it is unknown whether the lease was stored, the next try must ask under the same name.
        name = self._next_name = self._next_name or f"forerun-{store.id[:8]}-{secrets.token_hex(4)}"
        lease = Lease(
            name,
            Owner.of(os.getpid()),
            private=not self.has_cluster,
            had_cluster=had_cluster or on_cluster,
            resident=starter.resident,
            environment=starter.environment.id,
            public_key=starter.key.public(),
        )
        if not leases.acquire(store, lease, _START_SECONDS):
            return None
        self._next_name = ""
        try:
            self._started.append((store, name))
            address = self._spawn(address, store, lease, starter)
            self._mortal = None if on_cluster else address
            return address
        except BaseException:
            leases.release(store, name)
            raise

    def abandon(self) -> None:
        """Any thread may call it. A private Ray that is still starting is given up."""
        self._abandoned = True

    def stop_engine(self, address: Address) -> None:
        import ray

        from forerun.actors.cluster import spawn

        flush_spans(address.engine)
        # The supervisor kills itself, so this call fails.
        with suppress(ValueError, ray.exceptions.RayError):
            ray.get(address.actor(SUPERVISOR).stop.remote(), timeout=_ANSWER_SECONDS)
        spawn.kill_all(address)  # The supervisor may have been frozen or restarting.

    def wind_down(self, grace: float, exiting: bool) -> None:
        """Lets running steps finish, if their engine is on a Ray that this program started."""
        if (address := self._mortal) is None or private_ray.has_died():
            return
        try:
            wind_down(address, grace)
        finally:
            # The program's own Ray goes on, and must not keep an engine that starts no steps.
            if not (exiting or self._private) and has_joined_ray():
                self.stop_engine(address)

    def stop(self) -> None:
        """A private Ray ends, and its engine with it. An engine on a cluster goes on."""
        if self._private:
            private_ray.stop()
            for store, name in self._started:
                with suppress(StoreError):  # The lease ends with this process in any case.
                    leases.release(store, name)
        elif self._joined:
            sys.modules["ray"].shutdown()
        self._private = self._joined = False
        self._started.clear()
        self._mortal = None

    def _starter(self, on_cluster: bool) -> Starter:
        return Starter(self.environment, self.resident, owns_ray=not on_cluster)

    def _is_on_cluster(self) -> bool:
        return bool(self._ray_address) or (self.has_cluster and not _owns_its_ray())

    def _check_wanted(self) -> None:
        if self._abandoned or side_thread.delays_exit():
            raise EngineError("Forerun was shut down")

    def _spawn(self, address: Address, store: Store, lease: Lease, starter: Starter) -> Address:
        if not has_joined_ray():
            self._join()
        from forerun.actors.cluster import engine_job, nodes, spawn

        shards = self._settings.log_actors or 1
        if not sqlite_path(address.url) and not self._settings.log_actors:
            shards = min(max(int(nodes.alive()[0].cpus) // 4, 1), _POSTGRES_LOG_ACTORS)
        dashboard = self._dashboard_url if lease.private else joining.dashboard_url()
        host = Owner.of(private_ray.host_pid()) if self._private else None
        lease = structs.replace(lease, shards=shards, dashboard=dashboard, ray_host=host)
        leases.renew(store, lease, _START_SECONDS)
        address = replace(address, engine=lease.engine, shards=shards)
        try:
            if (runtime_env := job_runtime_env()) or not starter.owns_ray:
                engine_job.begin(address, runtime_env, _make_actors, self._settings, lease, starter)
            else:  # This program's job is plain, and its Ray ends with it.
                _make_actors("", address, self._settings, lease, starter)
        except EngineError:
            spawn.kill_all(address)
            raise
        return address

    def _join(self) -> None:
        if self._ray_address:
            joining.join(self._ray_address)
            self._joined = True
        else:
            self._dashboard_url = private_ray.start(
                dashboard=self._dashboard, check_wanted=self._check_wanted
            )
            self._private = True


def wind_down(address: Address, grace: float) -> None:
    """Starts no more steps, and returns once those that are running are committed, or after `grace`."""
    if not grace or not has_joined_ray():
        return
    import ray

    with suppress(ValueError, ray.exceptions.RayError):
        done = address.actor(SUPERVISOR).wind_down.remote(grace)
        if not ray.wait([done], timeout=min(_NOTICE_SECONDS, grace))[0] and grace > _NOTICE_SECONDS:
            logger.warning("Forerun is waiting for running steps to finish. Ctrl-C ends them at once.")
            ray.wait([done], timeout=min(grace - _NOTICE_SECONDS, 1e9))


def _make_actors(node: str, address: Address, settings: Settings, lease: Lease, starter: Starter) -> None:
    import ray

    from forerun.actors.cluster import spawn
    from forerun.actors.log.log_actor import start_log_actors
    from forerun.actors.supervisor.supervisor import Supervisor

    spawn.kill_orphans(address)
    logs = start_log_actors(address, settings, node)
    place = spawn.near_store(address, node=node)
    supervisor = spawn.spawn(address, SUPERVISOR, Supervisor, address, settings, lease, starter, **place)
    try:
        ray.get([actor.describe.remote() for actor in (*logs, supervisor)], timeout=_START_SECONDS)
    except ray.exceptions.RayError as error:
        raise EngineError(f"the engine's actors could not start: {error}") from None


def _owns_its_ray() -> bool:
    """Whether the Ray that this program has joined is one that its own `ray.init()` started."""
    with suppress(psutil.Error):
        return any(each.name() == "raylet" for each in psutil.Process().children(recursive=True))
    return False


def _start_here(address: Address, settings: Settings, starter: Starter) -> Address | None:
    with closing(address.open()) as store:
        return Launcher(None, settings, dashboard=False).start(address, store, starter)
