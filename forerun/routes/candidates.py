"""`candidate`: what a route may call."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, ParamSpec, TypeVar, overload

from forerun.checks import check_name
from forerun.client.setup import check_count
from forerun.errors import DefinitionError
from forerun.workflows.code.snapshot import note_definition
from forerun.workflows.define.retry import Duration, seconds
from forerun.workflows.define.steps import check_runtime_env, ray_needs

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, eq=False)
class Candidate(Generic[T_co]):
    """One provider or model that a route may call. `forerun.candidate` makes it."""

    cls: type | None
    # The arguments may hold API keys, so the repr leaves them out.
    args: tuple[Any, ...] = field(default=(), repr=False)
    kwargs: dict[str, Any] = field(default_factory=dict, repr=False)
    runtime_env: dict[str, Any] | None = field(default=None, repr=False)
    needs: dict[str, float] = field(default_factory=dict)
    replicas: int = 1
    start_timeout: float = 30.0
    idle_after: float = 300.0
    actor_name: str | None = None
    namespace: str | None = None

    def options(
        self,
        *,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        resources: dict[str, float] | None = None,
        runtime_env: dict[str, Any] | None = None,
        replicas: int | None = None,
        start_timeout: Duration | None = None,
        idle_after: Duration | None = None,
    ) -> "Candidate[T_co]":
        """A copy with these options. Resources are those of each replica."""
        if self.actor_name is not None:
            raise DefinitionError(f"the actor {self.actor_name!r} exists already, so it takes no options")
        check_runtime_env(runtime_env)
        check_count(replicas := self.replicas if replicas is None else replicas, "replicas")
        return replace(
            self,
            needs=self.needs | (ray_needs(num_cpus, num_gpus, resources) or {}),
            runtime_env=self.runtime_env if runtime_env is None else runtime_env,
            replicas=replicas,
            start_timeout=seconds(
                self.start_timeout if start_timeout is None else start_timeout, "start_timeout"
            ),
            idle_after=seconds(self.idle_after if idle_after is None else idle_after, "idle_after"),
        )


class _Candidates:
    """`candidate(cls, *args)` describes a class for a route to call, and `.named` an existing actor."""

    def __call__(self, cls: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Candidate[T]:
        """A plain class with its constructor's arguments. Each replica is a Ray actor."""
        if not isinstance(cls, type):
            raise DefinitionError(
                f"a candidate is made from a plain class, without @ray.remote: got a {type(cls).__name__}"
            )
        note_definition(cls)
        return Candidate(cls, args, kwargs)

    @overload
    def named(self, name: str, *, namespace: str | None = None) -> Candidate[Any]: ...
    @overload
    def named(self, name: str, cls: type[T], *, namespace: str | None = None) -> Candidate[T]: ...
    def named(self, name: str, cls: type | None = None, *, namespace: str | None = None) -> Candidate[Any]:
        """An existing Ray actor. `cls` is a plain class that has its methods, and tells which stream."""
        if cls is not None and not isinstance(cls, type):
            raise DefinitionError(f"cls must be a plain class, without @ray.remote: got {cls!r}")
        if namespace is not None:
            check_name(namespace, "an actor's namespace")
        return Candidate(cls, actor_name=check_name(name, "an actor's name"), namespace=namespace)


candidate = _Candidates()
