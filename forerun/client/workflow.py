"""`@workflow`, and starting runs."""

import inspect
from collections.abc import Callable, Coroutine, Iterable, Mapping
from copy import copy
from functools import cached_property, partial, update_wrapper
from typing import Any, Generic, NoReturn, ParamSpec, TypedDict, TypeVar, Unpack, overload
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from forerun import checks
from forerun.actors.telemetry.callers import trace_headers
from forerun.client import repair, sending
from forerun.client.operations import (
    ClientCall,
    Exchange,
    Method,
    Operation,
    accepted,
    call_store,
    deadline_after,
    new_run_id,
    outside_workflow,
    store_if_large,
)
from forerun.client.pickling.workflows import PackedWorkflow, pack
from forerun.client.queues import Queue
from forerun.client.runs import Run, ask_to_join, ask_to_start, result_of
from forerun.client.schedules import Cron
from forerun.client.sending import Verdict
from forerun.client.setup import Client, ClientConfig, Mode, as_stored, check_count, check_flag, mode_for
from forerun.client.transport.in_workflow import InWorkflow
from forerun.errors import DefinitionError, InvalidInput, RunConflict, RunFailed
from forerun.storage.admin import queries
from forerun.storage.codec.outlines import with_arguments_apart
from forerun.storage.log.schedules import Overlap
from forerun.storage.model.requests import Handler, Options, Send, Start
from forerun.storage.model.rows import full_name
from forerun.workflows.code import snapshot
from forerun.workflows.code.snapshot import Snapshot
from forerun.workflows.define.definition import (
    Definition,
    define,
    parameters_of,
    references_of,
    under_decorators,
)
from forerun.workflows.define.queueing import QueueKey, key_hash, limits_of
from forerun.workflows.define.retry import Duration, seconds
from forerun.workflows.define.steps import in_handler, ray_needs
from forerun.workflows.vm.calls import encode_as
from forerun.workflows.vm.core import current_vm
from forerun.workflows.vm.must_await import must_be_awaited

P = ParamSpec("P")
R = TypeVar("R")
_ENTRY_POINTS = frozenset(
    {"options", "send", "call", "start", "run", "start_many", "get", "fork_failed", "cron"}
)


class Choices(TypedDict, total=False):
    """The options that `@workflow` and `Workflow.options` take."""

    id: str | None
    dedicated: bool | None
    run_ahead: int | None
    attributes: Mapping[str, str] | None
    timeout: Duration | None
    queue: Queue | None
    queue_key: QueueKey | None
    priority: int
    num_cpus: float | None
    num_gpus: float | None
    resources: dict[str, float] | None
    on_failure: "Workflow[[str], Any] | None"


class Workflow(Definition, Generic[P, R]):
    """What `@workflow` makes of an `async def`.

    A program calls `run` or `start`. Another workflow awaits it, which runs it as a child.
    """

    _config: ClientConfig | None = None  # It is set if the workflow came from another process.

    def __init__(self, fn: Callable[P, Coroutine[Any, Any, R]]) -> None:
        define(fn)
        update_wrapper(self, fn)
        self.fn = fn
        self.name = fn.__qualname__
        self._choices: Choices = {}
        self._options = Options()

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"

    def __copy__(self) -> "Workflow[P, R]":
        other = object.__new__(type(self))
        vars(other).update({name: value for name, value in vars(self).items() if name not in _ENTRY_POINTS})
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self._pack(), self._choices)

    def options(self, **choices: Unpack[Choices]) -> "Workflow[P, R]":
        """A copy with these options. Asking for Ray resources makes a run dedicated."""
        if unknown := choices.keys() - Choices.__annotations__.keys():
            raise InvalidInput(
                f"{unknown.pop()!r} is no option. There are {', '.join(Choices.__annotations__)}"
            )
        if (id := choices.get("id")) is not None:
            checks.check_name(id, "a run's id")
        checks.check_attributes(choices.get("attributes") or {})
        other = copy(self)
        other._choices = {**self._choices, **choices}
        if choices.get("on_failure") is not None:
            other._choices["on_failure"] = _checked_handler(choices["on_failure"])
        other._options = _options(other._choices)
        return other

    @property
    def start(self) -> ClientCall[P, Run[R]]:
        """Returns once the run is stored."""
        return ClientCall(self._start)

    @property
    def run(self) -> ClientCall[P, R]:
        """Starts a run and returns its result."""
        return ClientCall(self._run)

    @Method
    def start_many(self, calls: Iterable[tuple[Any, ...]]) -> Operation[list[Run[R]]]:
        """Starts a run for each tuple of arguments. If any tuple is wrong, none is started."""
        if self._choices.get("id") is not None:
            raise InvalidInput("start_many gives each run an id of its own, so it can't take `id`")
        if not isinstance(calls, Iterable):
            raise InvalidInput(f"start_many takes an iterable of tuples, not a {type(calls).__name__}")
        mode, requests = mode_for(self._config), []
        for args in calls:
            if not isinstance(args, tuple | list):
                raise InvalidInput(f"start_many takes tuples of arguments, not a {type(args).__name__}")
            requests.append(_traced(mode, (yield from self.request(mode, tuple(args), {}))))
        for outcome in (yield Exchange(mode, requests)) if requests else ():
            accepted(outcome)
        return [Run(request.run_id, mode.address) for request in requests]

    @Method
    def send(self, name: str, value: Any, key: str | None = None) -> Operation[Verdict]:
        """As `Run.send`, to the open run of this `id`. If there is none, it starts one with no arguments.

        If that run ends without having read the message, the next run of the id gets it.
        """
        mode = mode_for(self._config)
        return (yield from sending.send(mode, (yield from self._addressed(mode, name)), value, key))

    @Method
    def call(
        self, name: str, value: Any, key: str | None = None, timeout: Duration | None = None
    ) -> Operation[Any]:
        """As `send`, and returns the reply as `Run.call` does."""
        mode, deadline = mode_for(self._config), deadline_after(timeout)
        to = yield from self._addressed(mode, name)
        outcome = yield from sending.call(mode, to, value, key, deadline)
        return (yield from result_of(mode, to.run_id, outcome))

    @Method
    def get(self, id: str) -> Operation[Run[R]]:
        """A handle on this workflow's run with that id.

        Outside a workflow, it raises `NotFound` if there is none, and `RunConflict` for another workflow's.
        """
        checks.check_name(id, "a run's id")
        if isinstance(mode := mode_for(self._config), InWorkflow):
            return Run(id)
        run = yield from call_store(mode, queries.get_run, id)
        if run.workflow not in self.references:
            raise RunConflict(
                f"the run {id!r} is of the workflow {full_name(run.workflow)}, not {self.full_name}"
            )
        return Run(id, mode.address)

    @Method
    def fork_failed(self, limit: int | None = None, *, force: bool = False) -> Operation[list[Run[R]]]:
        """Forks onto this code each failed run of this workflow that has no fork yet, oldest first."""
        check_count(0 if limit is None else limit, "limit", least=0)
        client = outside_workflow(mode_for(self._config))
        forks = yield from repair.fork_failed(client, self, limit, force)
        return [Run(id, client.address) for id in forks]

    def cron(
        self, expression: str, id: str | None = None, tz: str | ZoneInfo = "UTC", overlap: Overlap = "skip"
    ) -> Cron[P]:
        """A schedule, which `.start(*args)` stores. Its id is `module.function` unless one is given."""
        if not isinstance(tz, str | ZoneInfo):
            raise InvalidInput(f"tz must be a time zone or its name: got {tz!r}")
        return Cron(self, expression, id, str(tz), overlap)

    @must_be_awaited
    async def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """In a workflow: runs this one as a child, and raises what it raises."""
        if not current_vm():
            raise DefinitionError(f"outside a workflow, use {self.name}.run(...) or {self.name}.start(...)")
        try:
            return await self.run.aio(*args, **kwargs)
        except RunFailed as failed:
            error = failed.cause
        raise error

    @cached_property
    def reference(self) -> str:
        """Where a run actor finds its function, as `module:name`."""
        return snapshot.reference(self.fn)

    @cached_property
    def references(self) -> tuple[str, ...]:
        """Every reference that its runs may have, since a file may be both imported and run as a script."""
        return references_of(self.fn)

    @property
    def full_name(self) -> str:
        """`module.name`, which is also its schedule's default id."""
        return full_name(self.references[0])

    def _pack(self) -> PackedWorkflow:
        return pack(self.fn)

    def _check(self, args: Any, kwargs: Any) -> list[Any]:
        return parameters_of(self.fn).check(args, kwargs)

    def _code(self, client: Client) -> Snapshot:
        return client.code_of(self.fn)

    def code(self, client: Client) -> Snapshot:
        """The code version for its runs. It has their handler too, from whichever module that is."""
        code = self._code(client)
        if handler := self._choices.get("on_failure"):
            joined = code.including(handler._code(client))
            return code if joined == code else as_stored(joined, client.access.address)
        return code

    @property
    def handler(self) -> Handler | None:
        """Its `on_failure`, in the form that a run keeps."""
        return self._options.on_failure

    def request(
        self,
        mode: Mode,
        args: Any,
        kwargs: Any,
        wait: bool = False,
        outline: bool = True,
        in_use: list[bytes] | None = None,
    ) -> Operation[Start]:
        """Checks a call, and stores the code and any large arguments that its start refers to.

        While the caller keeps `in_use`, a result that has the same large values needn't fetch them.
        """
        if self._options.key_hash and not self._options.queue:
            raise InvalidInput(f"the workflow {self.name} has a queue_key, but no queue")
        arguments = self._check(args, kwargs)
        outline = outline and (isinstance(mode, Client) or mode.vm.outlines)
        data = encode_as(arguments, "the arguments of the workflow", self.name, outline)
        id, options, version = self._choices.get("id"), self._options, ""
        if isinstance(mode, Client):
            code = self.code(mode)
            code.check_classes(data)
            if not mode.has_stored(code):
                yield partial(mode.store_code, code)
            id, version = id or new_run_id(), code.version
            if options.run_ahead is None and mode.run_ahead is not None:
                options = replace(options, run_ahead=mode.run_ahead, all_speculative=True)
            if (environment := mode.transport.environment) is None:
                environment = yield mode.transport.announce
            options = replace(options, all_dedicated=mode.dedicated or None, environment=environment)
            if in_handler():
                options = replace(options, in_handler=True)
        elif id is None and not wait:
            vm = mode.vm
            id = vm.derive("start", vm.loop.next_position())
        data = with_arguments_apart(data) if outline else data
        if in_use is not None:
            in_use.append(data)
        data = yield from store_if_large(mode, data)
        attributes = self._choices.get("attributes")
        return Start(
            id or "", self.reference, version, data, options, dict(attributes) if attributes else None, wait
        )

    def _addressed(self, mode: Mode, name: str) -> Operation[Send]:
        if (id := self._choices.get("id")) is None:
            raise InvalidInput(f"a message needs a run's id: use {self.name}.options(id=...)")
        to = sending.addressed(id, name)
        start = _traced(mode, (yield from self.request(mode, (), {})))
        return replace(to, start=start, workflows=(self.reference, *self.references))

    def _start(self, /, *args: Any, **kwargs: Any) -> Operation[Run[R]]:
        mode = mode_for(self._config)
        request = _traced(mode, (yield from self.request(mode, args, kwargs)))
        yield from ask_to_start(mode, request)
        return Run(request.run_id, mode.address)

    def _run(self, /, *args: Any, **kwargs: Any) -> Operation[R]:
        mode = mode_for(self._config)
        in_use: list[bytes] = []
        request = _traced(mode, (yield from self.request(mode, args, kwargs, wait=True, in_use=in_use)))
        if isinstance(mode, Client) and self._choices.get("id") and not (args or kwargs):
            outcome = yield from ask_to_join(mode, request)
        else:
            outcome = yield from ask_to_start(mode, request)
        result: R = yield from result_of(mode, request.run_id or self.name, outcome)
        return result


class ReceivedWorkflow(Workflow[..., Any]):
    """A workflow that was unpickled in another process, which may be unable to import its function."""

    def __init__(self, packed: PackedWorkflow) -> None:
        self.name, self.reference, self.references = packed.name, packed.reference, packed.references
        self._choices, self._options = {}, Options()
        self._config, self._packed = packed.config, packed

    @property
    def fn(self) -> NoReturn:  # type: ignore[override]
        raise DefinitionError(
            f"{self.name} came from another process, so here it can only start and get runs. "
            "Import it to do more"
        )

    def _pack(self) -> PackedWorkflow:
        return self._packed

    def _check(self, args: Any, kwargs: Any) -> list[Any]:
        return self._packed.parameters().check(args, kwargs)

    def _code(self, client: Client) -> Snapshot:
        assert self._packed.code is not None
        return as_stored(self._packed.code, client.access.address)


def _unpack(packed: PackedWorkflow, choices: Choices) -> Workflow[..., Any]:
    fn = packed.original()
    return (Workflow(fn) if fn else ReceivedWorkflow(packed)).options(**choices)


def _traced(mode: Mode, start: Start) -> Start:
    """Adds the caller's span. A child gets its parent's from the holder, and a schedule keeps none."""
    return replace(start, trace=trace) if isinstance(mode, Client) and (trace := trace_headers()) else start


def _checked_handler(given: object) -> "Workflow[[str], Any]":
    if not isinstance(handler := under_decorators(given), Workflow):
        raise InvalidInput(f"on_failure must be a workflow, which gets the run's id: got {given!r}")
    if handler._choices.get("id") is not None:
        raise InvalidInput("each run of on_failure gets an id of its own, so that workflow can't have `id`")
    if not isinstance(handler, ReceivedWorkflow):
        try:
            inspect.signature(handler.fn).bind("")
        except TypeError as error:
            raise DefinitionError(f"on_failure calls {handler.name}(run_id), which fails: {error}") from None
    return handler


def _as_handler(handler: Workflow[Any, Any]) -> Handler:
    attributes = handler._choices.get("attributes")
    options = replace(handler._options, on_failure=None)
    return Handler(handler.reference, options, dict(attributes) if attributes else None)


def _options(choices: Choices) -> Options:
    depth, timeout, queue = choices.get("run_ahead"), choices.get("timeout"), choices.get("queue")
    if depth is not None:
        check_count(depth, "run_ahead", least=0)
    check_count(priority := choices.get("priority", 0), "priority", least=-(2**31))
    needs = ray_needs(choices.get("num_cpus"), choices.get("num_gpus"), choices.get("resources"))
    if (dedicated := choices.get("dedicated")) is not None:
        check_flag(dedicated, "dedicated")
    dedicated = True if needs else dedicated
    return Options(
        run_ahead=depth,
        all_speculative=depth is not None,
        dedicated=None if dedicated is None else bool(dedicated),
        resources=needs,
        timeout=None if timeout is None else seconds(timeout, "timeout"),
        queue=limits_of(queue),
        key_hash=key_hash(choices.get("queue_key"), "a queue_key"),
        priority=priority,
        on_failure=_as_handler(handler) if (handler := choices.get("on_failure")) else None,
    )


@overload
def workflow(fn: Callable[P, Coroutine[Any, Any, R]], /, **choices: Unpack[Choices]) -> Workflow[P, R]: ...
@overload
def workflow(
    **choices: Unpack[Choices],
) -> Callable[[Callable[P, Coroutine[Any, Any, R]]], Workflow[P, R]]: ...
def workflow(fn: Any = None, /, **choices: Unpack[Choices]) -> Any:
    """Makes an `async def` a workflow. Takes the same options as `Workflow.options`."""

    def decorate(fn: Any) -> Workflow[Any, Any]:
        made = Workflow(fn).options(**choices)
        # `functools.wraps` copies an object's own attributes, so a decorator above this one keeps these.
        vars(made).update({name: getattr(made, name) for name in _ENTRY_POINTS})
        return made

    return decorate if fn is None else decorate(fn)
