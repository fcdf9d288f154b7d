"""The supervisor's knowledge of environments: which one a pool's actors get, and what to do if it is gone."""

import hashlib
from typing import Any

from msgspec.structs import replace

from forerun.actors.cluster import spawn
from forerun.actors.cluster.address import Address
from forerun.actors.cluster.environment import Environment, Starter
from forerun.actors.cluster.store_access import StoreAccess
from forerun.errors import EngineError
from forerun.storage.admin import environments
from forerun.storage.admin.environments import JOB, job_of
from forerun.storage.model.rows import Pool

_PACKAGES = "packages-"
_PACKAGES_KEPT = 64
_JOB_IS_GONE = (
    "the runtime_env of the Ray job that started it ended with an earlier engine. Submit a job with the same "
    "runtime_env and start a run or an engine from it, or upgrade the run to take another environment"
)


class PackageKeeper:
    """Ray deletes a job's uploaded folders when the job ends, unless a detached actor names them."""

    def __repr__(self) -> str:
        return "Forerun keeper of jobs' folders"


class EnvironmentRegistry:
    """Opens and keeps the environments that programs have announced. Its methods block."""

    def __init__(
        self,
        address: Address,
        access: StoreAccess,
        starter: Starter,
        runtime_env: dict[str, Any] | None,
    ) -> None:
        self._address, self._access, self._starter = address, access, starter
        self._runtime_env = runtime_env or {}
        self._jobs: set[str] = set()
        self._packages: dict[str, None] = {}  # Their URIs, oldest first.

    def find(self, id: str) -> Environment | None:
        own = self._starter.environment
        if id in ("", own.id):
            # The starter's folder may be gone by now, and its Ray is in that folder all the same.
            return replace(own, id=id).on_top_of(self._runtime_env)
        if self._starter.resident and not id.startswith(JOB):
            return None
        if (sealed := self._access.call(environments.sealed_for, self._address.engine, id)) is None:
            return None
        found = self._starter.key.open(sealed)
        if self._starter.resident:
            return replace(found, variables=own.variables, folder=own.folder).on_top_of(self._runtime_env)
        # The variables of the starter's runtime_env are its own, but its packages serve every run.
        packages = {name: value for name, value in self._runtime_env.items() if name != "env_vars"}
        return replace(found, exclusive=self._starter.owns_ray and bool(found.variables)).on_top_of(packages)

    def for_pool(self, pool: str) -> Environment | None:
        """None if the pool needs no actor for now: its environment is on its way, or its runs got another.

        Raises `EngineError` if its runs can't go on.
        """
        id, starter, engine = Pool.named(pool).environment, self._starter, self._address.engine
        if found := self.find(id):
            return found
        successor = "" if starter.resident else starter.environment.id
        if job := job_of(id):
            known = [starter.environment.id, *self._access.call(environments.ids_of_jobs, engine)]
            successor = next((each for each in known if job_of(each) == job and self.find(each)), "")
            if not successor:
                if any(self._access.call(environments.is_coming, each) for each in {id, JOB + job}):
                    return None
                raise EngineError(_JOB_IS_GONE)
        self._access.call(environments.reassign, pool, successor, None if starter.resident else engine)
        return None

    def keep_packages(self) -> None:
        """A run may wait for a month, and then still needs the folder that its job uploaded."""
        ids = [
            self._starter.environment.id,
            *self._access.call(environments.ids_of_jobs, self._address.engine),
        ]
        before = list(self._packages)
        for id in ids:
            if id not in self._jobs and (found := self.find(id)):
                self._jobs.add(id)
                uris = [found.runtime_env.get("working_dir", ""), *found.runtime_env.get("py_modules", ())]
                self._packages |= {uri: None for uri in uris if str(uri).startswith("gcs://")}
        if (uris := list(self._packages)[-_PACKAGES_KEPT:]) == before:
            return
        self._packages = dict.fromkeys(uris)
        name = _PACKAGES + hashlib.sha256(repr(uris).encode()).hexdigest()[:12]
        spawn.spawn(self._address, name, PackageKeeper, runtime_env={"py_modules": uris}, **spawn.on_head())
        for other in spawn.actor_names(self._address):
            if other.startswith(_PACKAGES) and other != name:
                spawn.kill(self._address, other)
