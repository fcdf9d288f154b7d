"""Suspensions: durable waits that only a valid answer ends."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar, overload

from forerun.checks import SUSPENSION_BYTES
from forerun.errors import (
    DefinitionError,
    Faults,
    InvalidInput,
    InvalidSuspension,
    LimitExceeded,
    SuspensionTooLarge,
    SuspensionTypeUnknown,
)
from forerun.storage.codec.json_schema import canonical_json, check_schema
from forerun.storage.model import events as ev
from forerun.workflows.define import annotations
from forerun.workflows.vm import judging, screens
from forerun.workflows.vm.core import Core, require_vm
from forerun.workflows.vm.divergence import divergence
from forerun.workflows.vm.loop import Future, resolve
from forerun.workflows.vm.must_await import must_be_awaited
from forerun.workflows.vm.sets import stable_within

T = TypeVar("T")
_SCHEMA_RULE = "a suspension's schema must be a dict, or a type that has a JSON Schema"


@dataclass(frozen=True)
class Suspension:
    """A run's wait for an answer: what it asks for, and the schema that the answer must fit."""

    id: str
    request: Any
    response_schema: dict[str, Any]
    fingerprint: str

    @classmethod
    def of(cls, event: ev.Suspended) -> "Suspension":
        """The suspension that a logged event opened."""
        return cls(
            event.suspension_id, json.loads(event.request), json.loads(event.schema), event.fingerprint
        )


Middleware = Callable[[Suspension, Callable[..., Awaitable[Any]]], Awaitable[Any]]

# Looked up by name, so that a library with its own copy of this module composes with the program's.
CONTEXT_NAME = "forerun.suspension"
_own_variable: ContextVar[tuple[Middleware, ...]] = ContextVar(CONTEXT_NAME)


def _variable() -> ContextVar[tuple[Middleware, ...]]:
    return next((each for each in copy_context() if each.name == CONTEXT_NAME), _own_variable)


@contextmanager
def suspension_middleware(fn: Middleware) -> Iterator[None]:
    """`async fn(suspension, enter)` wraps each wait opened inside. What it returns is never an answer."""
    if not callable(fn):
        raise InvalidInput(f"middleware is an `async def` of (suspension, enter): got {fn!r}")
    variable = _variable()
    token = variable.set((*variable.get(()), fn))
    try:
        yield
    finally:
        variable.reset(token)


def suspension_fingerprint(request: Any, schema: Any) -> str:
    """The fingerprint of the wait that `suspend(request, schema)` opens. It works anywhere."""
    with _as_invalid_suspension():
        return _fingerprint(*_describe(request, schema)[:2])


def _fingerprint(request: bytes, schema: bytes) -> str:
    return hashlib.sha256(b'{"request":%b,"responseSchema":%b}' % (request, schema)).hexdigest()


def _canonical(request: Any, schema: Any) -> tuple[bytes, bytes]:
    return (
        canonical_json(request, "a suspension's request", SUSPENSION_BYTES),
        canonical_json(schema, "a suspension's schema", SUSPENSION_BYTES),
    )


def _describe(request: Any, schema: Any, backtracking: bool = False) -> tuple[bytes, bytes, Any]:
    """The canonical JSON of both, and pydantic's checker if `schema` is a type."""
    if isinstance(schema, dict):
        request, schema = _canonical(request, schema)
        check_schema(schema, backtracking)
        return request, schema, None
    annotations.check_type(schema, _SCHEMA_RULE)
    checker = annotations.adapter(schema)
    if (schema := annotations.json_schema(checker)) is None:
        raise InvalidInput(_SCHEMA_RULE)
    return *_canonical(request, schema), checker


@contextmanager
def _as_invalid_suspension() -> Iterator[None]:
    """Re-raises errors as subclasses that are `InvalidSuspension`s as well as what they were."""
    try:
        yield
    except LimitExceeded as error:
        raise SuspensionTooLarge(*error.args) from None
    except DefinitionError as error:
        raise SuspensionTypeUnknown(*error.args) from None
    except InvalidInput as error:
        raise InvalidSuspension(*error.args) from None


class _Wait:
    def __init__(self, vm: Core, request: Any, schema: Any) -> None:
        self._vm, self._suspensions = vm, vm.part(Suspensions)
        # A log of format 1 may have any pattern that Python takes, or an error's older class.
        self._is_old = vm.log_format == 1
        with nullcontext() if self._is_old else _as_invalid_suspension():
            request, schema, self._checker = _describe(request, schema, backtracking=self._is_old)
        screen = screens.of_type(self._checker) if self._checker else screens.of_schema(schema)
        position = vm.loop.next_position()
        id = vm.derive("suspension", position)[:20]
        self.event = ev.Suspended(
            vm.wall, position, id, request, schema, _fingerprint(request, schema), screen
        )
        self._answer: list[Any] = []
        self._answer_json = b""
        self._entered: list[Future] = []
        self._rejections = 0
        self._over = self._has_middleware = False

    async def run(self) -> Any:
        vm, id = self._vm, self.event.suspension_id
        self._has_middleware = bool(chain := _variable().get(()))
        try:
            await self._pass(chain)
        finally:
            self._over = True
            if self._suspensions.open.pop(id, None):
                vm.decide(ev.SuspensionLeft(vm.wall, self.event.position, id))
        if not self._answer:
            await self._stop("middleware suppressed it")
        return self._answer[0]

    async def _pass(self, chain: tuple[Middleware, ...], presented: Suspension | None = None) -> Any:
        if self._over or (presented is not None and not self._admits(presented)):
            await self._stop("middleware entered a wait that is not the one at its position")
        if chain:
            return await chain[0](Suspension.of(self.event), partial(self._pass, chain[1:]))
        if not self._answer:
            if self.event.suspension_id not in self._suspensions.open:
                self._open()
            self._entered.append(answered := self._vm.loop.create_future())
            await answered
        if self._has_middleware and not self._is_old:  # It gets a copy, which it is free to change.
            return self._read(self._answer_json, screened=True)
        return self._answer[0]

    def _open(self) -> None:
        vm = self._vm
        self._suspensions.open[self.event.suspension_id] = self
        vm.decide(self.event)
        if vm.causes.is_tracing:
            vm.causes.opened(self.event.position)
        if vm.earlier:
            vm.match_kept(self.event)

    def _admits(self, presented: Suspension) -> bool:
        described = _fingerprint(*_canonical(presented.request, presented.response_schema))
        return (presented.id, described) == (self.event.suspension_id, self.event.fingerprint)

    async def _stop(self, why: str) -> NoReturn:
        """Blocks for ever, which stalls the run. Code could catch an error and skip its wait."""
        stopped = self._suspensions.stopped
        stopped[self] = f"the suspension at {self.event.position} was never entered: {why}"
        try:
            while True:
                await self._vm.loop.create_future()
        finally:
            stopped.pop(self, None)

    def accept(self, event: ev.Answered) -> None:
        vm = self._vm
        if event.fingerprint != self.event.fingerprint:
            raise divergence(vm, self.event.position, f"an answer for the fingerprint {event.fingerprint}")
        try:
            is_screened = not (event.strict if self._checker else event.receipt)
            value = vm.as_of(event.at, self._read, event.value, is_screened)
        except judging.Unfit as unfit:
            if event.receipt:
                _give_verdict(vm, event, judging.answer_refusal(unfit), unfit.faults)
            else:  # Format 1 stored it, or the run has been upgraded to a stricter type.
                self._rejections += 1
                position = f"{self.event.position}#{self._rejections}"
                vm.decide(ev.Rejected(vm.wall, position, str(unfit), event.suspension_id))
            return
        _give_verdict(vm, event, "")
        if vm.causes.is_tracing:
            vm.causes.ended(self.event.position, (event.suspension_id, event.at), "suspend", is_harmless=True)
        del self._suspensions.open[event.suspension_id]
        self._answer, self._answer_json = [value], event.value
        vm.tick(event.at)
        for answered in self._entered:
            resolve(answered)

    def _read(self, data: bytes, screened: bool) -> Any:
        value = judging.read_answer(self._checker, self.event.schema, data, screened)
        return stable_within(value, self.event.schema) if self._checker else value


def _give_verdict(vm: Core, event: ev.Answered, refusal: str, faults: Faults = ()) -> None:
    if event.receipt:
        vm.decide(ev.Judged(vm.wall, str(event.receipt), refusal, event.suspension_id, faults))


class Suspensions:
    """One run's suspensions: those that await an answer, and those that middleware has blocked."""

    def __init__(self, vm: Core) -> None:
        self._vm = vm
        self.open: dict[str, _Wait] = {}
        self.stopped: dict[_Wait, str] = {}

    def answer(self, event: ev.Answered) -> None:
        if wait := self.open.get(event.suspension_id):
            wait.accept(event)
        else:
            why = f"the suspension {event.suspension_id} has a different answer already, or is over"
            _give_verdict(self._vm, event, why)


@overload
async def suspend(request: Any, schema: type[T]) -> T: ...
@overload
async def suspend(request: Any, schema: Any) -> Any: ...
@must_be_awaited
async def suspend(request: Any, schema: Any) -> Any:
    """Waits, holding no process, for an answer that fits `schema`: a JSON Schema dict, or a type."""
    return await _Wait(require_vm("suspend()"), request, schema).run()
