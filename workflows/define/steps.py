"""`@step`, and what a step's body can see of the run that it works for."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import update_wrapper
from types import MethodType
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from forerun.checks import check_name
from forerun.errors import DefinitionError, InvalidInput
from forerun.storage.codec.values import decode, encode
from forerun.workflows.code.snapshot import note_definition
from forerun.workflows.define.queueing import AnyQueue, QueueKey, limits_of
from forerun.workflows.define.retry import Duration, Retry, seconds
from forerun.workflows.vm.core import current_vm
from forerun.workflows.vm.must_await import must_be_awaited, pose_as_async

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class Step(Generic[P, R]):
    """A function under `@step`. In a workflow its outcome is logged; elsewhere it simply runs."""

    def __init__(
        self,
        fn: Callable[P, Any],
        *,
        name: str | None = None,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        barrier: bool = False,
        speculative: bool = False,
        remote: dict[str, Any] | None = None,
        queue: AnyQueue | None = None,
        queue_key: Callable[..., QueueKey | None] | None = None,
    ) -> None:
        self.is_async = self._stand_for(fn)
        self.fn: Callable[..., Any] = fn
        if name is None and not hasattr(fn, "__qualname__"):
            raise DefinitionError(f"a step is logged by its name, and {fn!r} has none. Call it from a `def`")
        if retry is not None and not isinstance(retry, Retry):
            raise InvalidInput(f"retry must be a forerun.Retry: got {retry!r}")
        self.name = name or fn.__qualname__
        self.retry = retry or Retry()
        self.timeout = None if timeout is None else seconds(timeout, "timeout")
        if speculative and barrier:
            raise DefinitionError(f"the step {self.name} can be speculative or a barrier, but not both")
        # A speculative step is harmless to repeat, so for it `attempts=1` only turns retries off.
        self.barrier = barrier or (self.retry.attempts == 1 and not speculative)
        self.speculative = speculative
        if remote and ("<" in fn.__qualname__ or inspect.ismethod(fn)):
            raise not_importable(self.name)
        self.remote = remote  # the options of its Ray task, if it isn't run inline
        if queue_key is not None and (queue is None or not callable(queue_key)):
            raise InvalidInput(
                f"the queue_key of the step {self.name} must be a function of its arguments, beside a queue"
            )
        self.queue, self.queue_key = limits_of(queue), queue_key

    def _stand_for(self, fn: Callable[P, Any]) -> bool:
        """Takes on the function's name and signature, and returns whether it is an `async def`."""
        if not callable(fn) or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise DefinitionError(f"a step is a `def` or an `async def` that returns, and {fn!r} is not")
        update_wrapper(self, fn)
        pose_as_async(self, Step.__call__)
        return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(inspect.unwrap(fn))

    @must_be_awaited
    async def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R
        if vm := current_vm():
            result = await vm.open_step(self, args, kwargs)
        elif stand_in := stand_ins.get(self):
            result = await stand_in(*args, **kwargs)
        elif self.is_async:
            result = await self.fn(*args, **kwargs)
        else:
            result = await asyncio.to_thread(self.fn, *args, **kwargs)
        return result

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Step[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> Callable[Q, Coroutine[Any, Any, R]]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def is_method_of(self, value: object) -> bool:
        """Whether the step was defined in the body of that value's class, or of one of its bases."""
        owner = getattr(self.fn, "__qualname__", "").rpartition(".")[0]
        return any(cls.__qualname__ == owner for cls in type(value).__mro__)

    def __repr__(self) -> str:
        return f"<step {self.name}>"


# The testing kit's mocks, for calls from outside a workflow, such as from another step.
stand_ins: dict[Step[Any, Any], Callable[..., Awaitable[Any]]] = {}


def not_importable(name: str) -> DefinitionError:
    """The error for a remote step that another process couldn't import."""
    return DefinitionError(
        f"the step {name} asks for resources or a runtime_env, so it runs in another process, which can't "
        "import it by that name. Define it as a function at the top level of a module"
    )


class _StepDecorator(Protocol):
    @overload
    def __call__(self, fn: Callable[P, Coroutine[Any, Any, R]], /) -> Step[P, R]: ...
    @overload
    def __call__(self, fn: Callable[P, R], /) -> Step[P, R]: ...


class _StepOptions(TypedDict, total=False):
    retry: Retry | None
    timeout: Duration | None
    barrier: bool
    speculative: bool
    queue: AnyQueue | None
    queue_key: Callable[..., QueueKey | None] | None
    num_cpus: float | None
    num_gpus: float | None
    resources: dict[str, float] | None
    runtime_env: dict[str, Any] | None


@overload
def step(fn: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[_StepOptions]) -> Step[P, R]: ...
@overload
def step(fn: Callable[P, R], /, **options: Unpack[_StepOptions]) -> Step[P, R]: ...
@overload
def step(**options: Unpack[_StepOptions]) -> _StepDecorator: ...
def step(
    fn: Any = None,
    /,
    *,
    retry: Retry | None = None,
    timeout: Duration | None = None,
    barrier: bool = False,
    speculative: bool = False,
    queue: AnyQueue | None = None,
    queue_key: Callable[..., QueueKey | None] | None = None,
    num_cpus: float | None = None,
    num_gpus: float | None = None,
    resources: dict[str, float] | None = None,
    runtime_env: dict[str, Any] | None = None,
) -> Any:
    """Makes a function a step: in a workflow its outcome is logged, and it is retried when it fails.

    A `speculative` step is harmless to run and throw away, so it may start before the results that it rests
    on are committed. A `barrier` starts only once its own start is committed. Each attempt waits for a slot
    in the `queue`, under the key that `queue_key` gives for the call's arguments.
    """
    check_runtime_env(runtime_env)
    needs = ray_needs(num_cpus, num_gpus, resources)
    remote = {"needs": needs, "runtime_env": runtime_env} if needs is not None or runtime_env else None

    def define(fn: Any) -> Step[Any, Any]:
        note_definition(fn)
        return Step(
            fn,
            retry=retry,
            timeout=timeout,
            barrier=barrier,
            speculative=speculative,
            remote=remote,
            queue=queue,
            queue_key=queue_key,
        )

    return define if fn is None else define(fn)


def check_runtime_env(runtime_env: object) -> None:
    """Refuses a `runtime_env` that isn't a dict."""
    if runtime_env is not None and not isinstance(runtime_env, dict):
        raise InvalidInput(f"runtime_env must be a dict: got a {type(runtime_env).__name__}")


def ray_needs(
    num_cpus: float | None, num_gpus: float | None, resources: dict[str, float] | None
) -> dict[str, float] | None:
    """The Ray resources that were asked for, by their names in Ray, or None if none were."""
    if resources is not None and not isinstance(resources, Mapping):
        raise InvalidInput(f"resources maps names to amounts: got {resources!r}")
    asked = {"CPU": num_cpus, "GPU": num_gpus, **(resources or {})}
    needs = {name: amount for name, amount in asked.items() if amount is not None}
    for name, amount in needs.items():
        check_name(name, "a resource's name")
        is_number = isinstance(amount, int | float) and not isinstance(amount, bool)
        if not is_number or not amount >= 0 or (amount > 1 and amount % 1):
            raise InvalidInput(f"{name} must be a whole number, or a fraction below 1: got {amount!r}")
    return needs or None


@dataclass(frozen=True)
class StepInfo:
    """Identifies the running attempt of a step. `idempotency_key` is the same for all its attempts."""

    run_id: str
    step_id: str
    attempt: int
    idempotency_key: str
    checkpoint: Any = field(default=None, hash=False, repr=False)  # the last that an earlier attempt saved
    tick: str | None = field(default=None, repr=False)  # what `scheduled_time` gives, in ISO 8601


class RunningStep(Protocol):
    """One attempt, as its body sees it. It may be used from any thread."""

    trace: Any  # plain data that is stored with the outcome
    final: bool  # if set when the body raises, the step is not retried
    ahead: bool  # Whether it started before the results that it depends on were committed.

    @property
    def in_handler(self) -> bool:
        """Whether its run is a failure's handler, or was started by one."""

    inherited: bytes | None  # the checkpoint that it began with

    def info(self) -> StepInfo:
        """All but the checkpoint, which few callers need decoded."""

    def checkpoint(self, value: bytes) -> "Future[None]":
        """Done once the value is committed. It fails if this attempt has been replaced."""

    def emit(self, stream: str, value: bytes) -> Awaitable[None]: ...

    def set_attributes(self, values: dict[str, str | None]) -> None: ...

    def committed(self) -> "Future[None]":
        """Done once the results that it rests on are committed. It fails if they never will be."""

    def signal(self, position: str) -> Any:
        """This attempt's view of one of the run's `Abort`s."""


running_step: ContextVar[RunningStep | None] = ContextVar("forerun.step", default=None)


def in_handler() -> bool:
    """Whether the caller is a step of a failure's handler, whose doings must not start another."""
    return (running := running_step.get()) is not None and running.in_handler


def require_step(name: str) -> RunningStep:
    """The running step. Outside one it raises, naming the function that the user called."""
    if (running := running_step.get()) is None:
        raise DefinitionError(f"{name} works only in a step that a workflow has called")
    return running


def step_info() -> StepInfo:
    """The run, step id, attempt number, idempotency key and checkpoint of the step that calls this."""
    running = require_step("step_info()")
    if running.inherited is None:
        return running.info()
    return replace(running.info(), checkpoint=decode(running.inherited, importing=True))


async def emit(value: Any, stream: str = "default") -> None:
    """Appends to the run's durable stream. Waits only while the store is behind."""
    await require_step("emit()").emit(check_name(stream, "a stream's name"), encode(value))
