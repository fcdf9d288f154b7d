"""`route`: an object with its candidates' methods, each of which is a step."""

import inspect
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from forerun.actors.telemetry.callers import traced_call, traced_stream
from forerun.errors import DefinitionError
from forerun.routes.bindings import Bindings
from forerun.routes.candidates import Candidate
from forerun.routes.plan import RoutePlan
from forerun.workflows.define.retry import Duration, Retry, seconds
from forerun.workflows.define.steps import RunningStep, Step, running_step
from forerun.workflows.failover.classify import Classifier
from forerun.workflows.failover.health import Observer, Policies
from forerun.workflows.failover.router import Replica
from forerun.workflows.failover.trace import Result
from forerun.workflows.vm.calls import encode_as
from forerun.workflows.vm.core import current_vm

T = TypeVar("T")
# A step that calls routes in a long loop keeps only this many of its latest trace entries.
_TRACE_ENTRIES = 256
_faking: ContextVar[tuple[object, ...]] = ContextVar("forerun.faked_streams", default=())


def route(
    name: str,
    candidates: Mapping[str, Candidate[T]],
    *,
    retry: Retry | None = None,
    step_retry: Retry | None = None,
    health: Policies = None,
    timeout: Duration | None = None,
    classify: Classifier | None = None,
    observe: Observer | None = None,
    is_output: Callable[[Any], bool] | None = None,
    speculative: bool = False,
) -> T:
    """Calls go to the first candidate that is healthy, and on to the next when it fails.

    `retry` repeats one candidate, `step_retry` the whole call in a workflow, and `timeout` bounds one try.
    A `speculative` route's calls are harmless to run and throw away, so they may start early.
    """
    if not isinstance(candidates, Mapping):
        raise DefinitionError(f"candidates maps names to candidates: got a {type(candidates).__name__}")
    limit = None if timeout is None else seconds(timeout, "timeout")
    plan = RoutePlan(
        name, dict(candidates), retry, step_retry, health, limit, classify, observe, is_output, speculative
    )
    return cast(T, Route(plan))


class Route:
    """It has no public names of its own, which would hide a candidate's methods."""

    def __init__(self, plan: RoutePlan) -> None:
        self._plan = plan
        self._bindings = Bindings(plan)

    def __repr__(self) -> str:
        return f"<route {self._plan.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Route, (self._plan,)  # A Ray task that gets the route makes its own links.

    def __getattr__(self, method: str) -> Step[Any, Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        classes = [each.cls for each in self._plan.candidates.values()]
        found = [fn for cls in classes if callable(fn := getattr(cls, method, None))]
        if not found and None not in classes:
            raise AttributeError(f"no candidate of the route {self._plan.name!r} has a method {method!r}")
        streams = {_streams(fn) for fn in found}
        if len(streams) > 1:
            raise DefinitionError(
                f"{method} must stream in every candidate of {self._plan.name!r}, or in none"
            )
        kind = _StreamingMethod if True in streams else _Method
        step: Step[Any, Any] = vars(self).setdefault(method, kind(self._plan, self._bindings, method))
        return step


def _streams(fn: Callable[..., Any]) -> bool:
    fn = fn if inspect.iscoroutinefunction(fn) else inspect.unwrap(fn)
    return inspect.isasyncgenfunction(fn) or inspect.isgeneratorfunction(fn)


class _Method(Step[Any, Any]):
    def __init__(self, plan: RoutePlan, bindings: Bindings, method: str) -> None:
        super().__init__(
            self._call, name=f"{plan.name}.{method}", retry=plan.step_retry, speculative=plan.speculative
        )
        self._plan, self._bindings, self._method = plan, bindings, method

    async def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        binding = self._bindings.current() or await self._bindings.make()
        data, links, method = self._encode(args, kwargs), binding.links, self._method
        result: Result[Replica, Any] = Result()
        invoke = traced_call(self.name, lambda replica: links[replica.key].call(method, data))
        try:
            await binding.caller.call(invoke, result)
        finally:
            self._record(running_step.get(), result)
        return result.unwrap()

    def _encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        return encode_as([list(args), kwargs], "the arguments of", self.name)

    def _record(self, step: RunningStep | None, result: Result[Replica, Any]) -> None:
        if step is not None:
            entries = [{"route": self._plan.name, **entry} for entry in result.trace()]
            step.trace = [*(step.trace or ()), *entries][-_TRACE_ENTRIES:]


class _StreamingMethod(_Method):
    def __call__(self, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:  # type: ignore[override]
        if current_vm():
            raise DefinitionError(
                f"{self.name} streams, and a workflow's own code can't replay a stream. "
                "Read it in a step, which can pass it on with forerun.emit"
            )
        return self._stream(args, kwargs)

    async def _stream(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AsyncGenerator[Any, None]:
        binding = self._bindings.current() or await self._bindings.make()
        result: Result[Replica, None] = Result()
        if (fake := binding.backend.mocks.get(self)) and self not in _faking.get():
            frames = _faked(self, fake(*args, **kwargs))
        else:
            data = self._encode(args, kwargs)
            frames = binding.caller.stream(
                traced_stream(
                    self.name, lambda replica: binding.links[replica.key].stream(self._method, data)
                ),
                is_output=self._plan.is_output,
                result=result,
            )
        # A reader that breaks off may end its step before this generator is closed, so the trace is
        # stored with the first frame, and its entries are brought up to date at the end.
        step, stored = running_step.get(), None
        try:
            async with aclosing(frames):
                async for frame in frames:
                    if stored is None and step is not None and result.attempts:
                        self._record(step, result)
                        stored = step.trace[-1]
                    yield frame
        finally:
            if stored is None:
                self._record(step, result)
            else:
                stored.update(result.attempts[-1].to_data())


async def _faked(method: _StreamingMethod, frames: Any) -> AsyncGenerator[Any, None]:
    """A mock that reads its own method gets the real stream."""
    if not hasattr(frames, "__aiter__"):
        for frame in frames:
            yield frame
        return
    frames = aiter(frames)
    while True:
        # The mark is set only while the mock runs, since the stream's reader shares this context.
        token = _faking.set((*_faking.get(), method))
        try:
            frame = await anext(frames)
        except StopAsyncIteration:
            return
        finally:
            _faking.reset(token)
        yield frame
