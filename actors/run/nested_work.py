"""Gives the Ray tasks and actors that a step makes, Ray Data's among them, the step's code and environment.

Ray starts a worker for each `runtime_env`, runs the setup hook that it names, and passes it on to whatever
that worker submits. So the version goes into the `runtime_env` of each submission. A run actor's own
`runtime_env` would do too, but then no run actor could use a process that Ray has started in advance.
"""

import os
import threading
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import ray
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR as _HOOK
from ray._private.runtime_env.setup_hook import load_and_execute_setup_hook
from ray._private.utils import get_runtime_env_info
from ray._private.worker import global_worker
from ray.actor import ActorClass
from ray.remote_function import RemoteFunction
from ray.runtime_env import RuntimeEnv

from forerun.actors.cluster.address import SUPERVISOR, log_name
from forerun.actors.cluster.environment import merged
from forerun.errors import EngineError
from forerun.storage.codec.blobs import code_key
from forerun.storage.log.store import get_blob
from forerun.workflows.code import snapshot

_CODE = "FORERUN_CODE"  # the engine's namespace, the version and the environment's id
_USERS_HOOK = "FORERUN_USERS_SETUP_HOOK"
_OUR_HOOK = f"{__name__}.set_up_worker"

_variables: dict[str, str] = {}
_installing = threading.Lock()


def pass_on(engine: str, version: str, environment: str) -> None:
    """From now on, what this process submits to Ray gets that code."""
    if _variables:
        return
    hook = os.environ.get(_HOOK, "")
    users = os.environ.get(_USERS_HOOK, "") if hook == _OUR_HOOK else hook
    _variables.update({_HOOK: _OUR_HOOK, _CODE: f"{engine} {version} {environment}", _USERS_HOOK: users})
    RemoteFunction._remote = _for_tasks(RemoteFunction._remote)  # type: ignore[method-assign]
    ActorClass._remote = _for_actors(ActorClass._remote)  # type: ignore[method-assign]


def set_up_worker() -> None:
    """Runs in a new worker. Ray aborts one that calls an actor this early, so the code comes later."""
    if os.environ.get(_CODE):
        loader: Any = global_worker.function_actor_manager
        loader.get_execution_info = _after_installing(loader.get_execution_info)
        loader.load_actor_class = _after_installing(loader.load_actor_class)
    if (hook := os.environ.get(_USERS_HOOK)) and (error := load_and_execute_setup_hook(hook)):
        raise EngineError(error)


def _after_installing(load: Callable[..., Any]) -> Callable[..., Any]:
    def install_and_load(*args: Any, **kwargs: Any) -> Any:
        # Finding an actor loads its class, and so comes back here.
        if not _variables and _installing.acquire(blocking=False):
            try:
                _install(*os.environ[_CODE].split(" "))
            finally:
                _installing.release()
        return load(*args, **kwargs)

    return install_and_load


def _install(engine: str, version: str, environment_id: str) -> None:
    """The engine is asked for both, so that no password is in the runtime_env, which the dashboard shows."""

    def ask(actor: str, method: str, *args: object) -> Any:
        call = getattr(ray.get_actor(actor, namespace=engine), method)
        return call.options(max_task_retries=-1).remote(*args).future().result()

    if (environment := ask(SUPERVISOR, "environment", environment_id)) is None:
        raise EngineError("the engine no longer has the environment of the step that made this task or actor")
    environment.enter()
    snapshot.install(ask(log_name(0), "call", get_blob, (code_key(version),), {}))
    pass_on(engine, version, environment_id)


def _for_tasks(submit: Callable[..., Any]) -> Any:
    @wraps(submit)
    def with_code(
        self: Any,
        args: Any = None,
        kwargs: Any = None,
        serialized_runtime_env_info: str | None = None,
        **options: Any,
    ) -> Any:
        info = serialized_runtime_env_info
        if added := _variables_for(self._function.__module__):
            own = RuntimeEnv(**(options.get("runtime_env") or {})).serialize() if info else "{}"
            info = _task_environment(own, *added.items())
        return submit(self, args=args, kwargs=kwargs, serialized_runtime_env_info=info, **options)

    return with_code


def _for_actors(create: Callable[..., Any]) -> Any:
    @wraps(create)
    def with_code(self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        module = self.__ray_metadata__.modified_class.__module__
        # Ray Data keeps a few actors for the whole cluster, which outlive the step and its engine.
        is_rays_own = module.startswith("ray.") and options.get("lifetime") == "detached"
        if added := _without_code() if is_rays_own else _variables_for(module):
            options["runtime_env"] = _extended(options.get("runtime_env") or {}, added)
        return create(self, args=args, kwargs=kwargs, **options)

    return with_code


def _variables_for(module: str | None) -> dict[str, str]:
    """Forerun's own tasks and actors install the code that they need, which may be another version."""
    return _without_code() if (module or "").startswith("forerun.actors.") else _variables


def _without_code() -> dict[str, str]:
    return {_CODE: ""} if os.environ.get(_CODE) else {}


@lru_cache(maxsize=256)
def _task_environment(own: str, *added: tuple[str, str]) -> str:
    environment = _extended(RuntimeEnv.deserialize(own), dict(added))
    return str(get_runtime_env_info(environment, serialize=True))


def _extended(environment: dict[str, Any], variables: dict[str, str]) -> RuntimeEnv:
    return RuntimeEnv(**merged(environment, {"env_vars": variables}))
