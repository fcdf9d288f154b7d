"""What a run's steps see of the program that started it: its variables, folder and job's runtime_env."""

import hashlib
import json
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from forerun.actors.cluster.address import JOB_VARIABLE, has_joined_ray
from forerun.errors import EngineError
from forerun.storage.admin.environments import JOB

# The engine puts these in its workers' runtime_env, and Ray passes them on to what those submit.
# A store's key is listed too, since it must not reach an actor's runtime_env or the store.
_OF_THE_ENGINE = re.compile(
    rb"PYTHONHASHSEED|FORERUN_(WORKER|CODE|KEY|USERS_SETUP_HOOK)|RAY_JOB_ID"
    rb"|__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR|RAY_grpc_client_keepalive_time_ms"
)
# Ray sets these for each process, or a shell changes them from one command to the next.
_NEVER_CARRIED = re.compile(
    _OF_THE_ENGINE.pattern + rb"|_*RAY_.*|.*_VISIBLE_DEVICES|OMP_NUM_THREADS|SPT_NOENV|PYTHONBREAKPOINT"
    rb"|_|OLDPWD|SHLVL"
)
# These describe a machine, so on a cluster each node keeps its own.
_OF_THE_MACHINE = re.compile(
    rb"PATH|HOME|PWD|USER|LOGNAME|SHELL|HOSTNAME|TMPDIR|LANG|LC_.*|(DY)?LD_.*|PYTHON.*|VIRTUAL_ENV.*|_?CONDA.*"
    rb"|XDG_.*|SSH_.*|KUBERNETES_.*|POD_.*|NODE_NAME"
)
_STRETCHING = 10_000  # An id is stored, so guessing a password from it has to be slow.


class Environment(msgspec.Struct, frozen=True):
    """A program's variables, folder and Ray runtime_env, with an id that follows from them."""

    id: str
    variables: dict[bytes, bytes]
    folder: bytes
    runtime_env: dict[str, Any]
    exclusive: bool = False  # Steps see no variable but these, and can't do without the folder.

    def __repr__(self) -> str:
        return f"<environment {self.id}>"

    @classmethod
    def of_this_program(cls, own_runtime_env: dict[str, Any] | None) -> "Environment":
        job = job_runtime_env()
        variables = dict(os.environb) | _as_bytes((own_runtime_env or {}).get("env_vars", {}))
        of_the_job = _as_bytes(job.get("env_vars", {}))
        variables = {
            name: value
            for name, value in sorted(variables.items())
            if not _NEVER_CARRIED.fullmatch(name) and of_the_job.get(name) != value
        }
        folder = b""
        if "working_dir" not in job:  # Ray gives each worker its own copy of that.
            with suppress(FileNotFoundError):
                folder = os.getcwdb()
        id = _digest([variables, folder]) + (JOB + _digest(job) if job else "")
        return cls(id, variables, folder, job)

    def job_only(self) -> "Environment":
        """All that an engine of `forerun up` takes from a program."""
        _, mark, job = self.id.partition(JOB)
        return Environment(mark + job, {}, b"", self.runtime_env)

    def seal(self, public_key: bytes) -> bytes:
        from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

        sealed: bytes = _suite().encrypt(
            msgspec.msgpack.encode(self), X25519PublicKey.from_public_bytes(public_key)
        )
        return sealed

    def on_top_of(self, runtime_env: dict[str, Any] | None) -> "Environment":
        return replace(self, runtime_env=merged(runtime_env or {}, self.runtime_env))

    def enter(self) -> None:
        """Makes it this worker's. What the worker's own runtime_env has set stays on top."""
        import ray

        runtime_env = ray.get_runtime_context().runtime_env
        on_top = _as_bytes(runtime_env.get("env_vars", {}))

        def is_ours(name: bytes) -> bool:
            ours = self.exclusive or not _OF_THE_MACHINE.fullmatch(name)
            return ours and name not in on_top and not _NEVER_CARRIED.fullmatch(name)

        for name in filter(is_ours, os.environb.keys() - self.variables.keys() if self.exclusive else ()):
            del os.environb[name]
        for name, value in self.variables.items():
            if is_ours(name) and os.environb.get(name) != value:
                os.environb[name] = value
        time.tzset()  # The C library has read TZ already.
        if self.folder and not runtime_env.get("working_dir"):
            try:
                os.chdir(self.folder)
            except OSError as error:
                if self.exclusive:
                    raise EngineError(f"the folder of the program that started it is gone: {error}") from None


class EngineKey:
    """Opens the environments that programs seal for one engine. It lives only in that engine's memory."""

    def __init__(self) -> None:
        self._secret = os.urandom(32)

    def public(self) -> bytes:
        public: bytes = self._private().public_key().public_bytes_raw()
        return public

    def open(self, sealed: bytes) -> Environment:
        return msgspec.msgpack.decode(_suite().decrypt(sealed, self._private()), type=Environment)

    def _private(self) -> Any:
        from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

        return X25519PrivateKey.from_private_bytes(self._secret)


@dataclass(frozen=True)
class Starter:
    """The program that started an engine."""

    environment: Environment
    resident: bool  # It is `forerun up`, whose environment every run gets.
    owns_ray: bool  # It started the engine's Ray too, so every worker begins with its variables.
    key: EngineKey = field(default_factory=EngineKey, repr=False)


def job_runtime_env() -> dict[str, Any]:
    """The runtime_env of the Ray job, task or actor that this process is. Empty if it has none."""
    if has_joined_ray():
        import ray

        found = dict(ray.get_runtime_context().runtime_env)
    else:
        found = json.loads(os.environ.get(JOB_VARIABLE, "{}")).get("runtime_env") or {}
    variables = found.get("env_vars", {})
    found["env_vars"] = {
        name: variables[name] for name in variables if not _OF_THE_ENGINE.fullmatch(name.encode())
    }
    # These differ from one submission to the next, and say nothing of what a worker sees.
    return {name: value for name, value in found.items() if value and name not in ("config", "excludes")}


def merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """As Ray merges an actor's runtime_env into that of the actor that makes it."""
    variables = base.get("env_vars", {}) | own.get("env_vars", {})
    return base | own | ({"env_vars": variables} if variables else {})


def _as_bytes(variables: dict[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(str(value)) for name, value in variables.items()}


def _digest(value: object) -> str:
    data = msgspec.msgpack.encode(value, order="sorted" if isinstance(value, dict) else None)
    return hashlib.pbkdf2_hmac("sha256", data, b"forerun", _STRETCHING, dklen=8).hex()


def _suite() -> Any:
    from cryptography.hazmat.primitives import hpke

    return hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
