"""Suspensions: durable waits that only a valid answer ends."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload

from forerun.storage import events as ev
from forerun.storage.errors import InvalidInput
from forerun.storage.failures import printable
from forerun.storage.limits import SUSPENSION_BYTES
from forerun.storage.schemas import canonical_json, check_schema
from forerun.workflows import annotations
from forerun.workflows.loop import Future, require_vm, resolve
from forerun.workflows.sets import stable_within
from forerun.workflows.unawaited import must_be_awaited

if TYPE_CHECKING:
    from forerun.workflows.vm import VM

T = TypeVar("T")
_SCHEMA_RULE = "a suspension's schema must be a dict, or a type that has a JSON Schema"


@dataclass(frozen=True)
class Suspension:
    """One wait: what it is for, and what may end it."""

    id: str
    request: Any
    response_schema: dict[str, Any]
    fingerprint: str

    @classmethod
    def of(cls, event: ev.Suspended) -> "Suspension":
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


def fingerprint(request: bytes, schema: bytes) -> str:
    """Of the canonical JSON of a wait's request and schema."""
    return hashlib.sha256(b'{"request":%b,"responseSchema":%b}' % (request, schema)).hexdigest()


def _canonical(request: Any, schema: Any) -> tuple[bytes, bytes]:
    return (
        canonical_json(request, "a suspension's request", SUSPENSION_BYTES),
        canonical_json(schema, "a suspension's schema", SUSPENSION_BYTES),
    )


class _Wait:
    def __init__(self, vm: "VM", request: Any, schema: Any) -> None:
        self._vm = vm
        self._checker = None if isinstance(schema, dict) else _checker_of(schema)
        request, schema = _canonical(request, _schema_of(self._checker) if self._checker else schema)
        check_schema(schema)
        position = vm.loop.next_position()
        id = vm.derive("suspension", position)[:20]
        self.event = ev.Suspended(vm.wall, position, id, request, schema, fingerprint(request, schema))
        self._answer: list[Any] = []
        self._entered: list[Future] = []
        self._rejections = 0
        self._over = False

    async def run(self) -> Any:
        vm, id = self._vm, self.event.suspension_id
        try:
            await self._pass(_variable().get(()))
        finally:
            self._over = True
            if vm.suspensions.open.pop(id, None):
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
            if self.event.suspension_id not in self._vm.suspensions.open:
                self._vm.suspensions.open[self.event.suspension_id] = self
                self._vm.decide(self.event)
            self._entered.append(answered := self._vm.loop.create_future())
            await answered
        return self._answer[0]

    def _admits(self, presented: Suspension) -> bool:
        described = fingerprint(*_canonical(presented.request, presented.response_schema))
        return (presented.id, described) == (self.event.suspension_id, self.event.fingerprint)

    async def _stop(self, why: str) -> NoReturn:
        """Neither returns nor raises: an error could be caught, and the run would be past its wait."""
        stopped = self._vm.suspensions.stopped
        stopped[self] = f"the suspension at {self.event.position} was never entered: {why}"
        try:
            while True:
                await self._vm.loop.create_future()
        finally:
            stopped.pop(self, None)

    def accept(self, event: ev.Answered) -> None:
        vm = self._vm
        if event.fingerprint != self.event.fingerprint:
            raise vm.divergence(self.event.position, f"an answer for the fingerprint {event.fingerprint}")
        try:
            value = self._checker.validate_json(event.value) if self._checker else json.loads(event.value)
        except Exception as error:  # a validator that the schema can't express
            self._rejections += 1
            position, reason = f"{self.event.position}#{self._rejections}", annotations.explain(error)
            vm.decide(ev.Rejected(vm.wall, position, printable(reason), event.suspension_id))
            return
        del vm.suspensions.open[event.suspension_id]
        self._answer.append(stable_within(value, self.event.schema) if self._checker else value)
        vm.tick(event.at)
        for answered in self._entered:
            resolve(answered)


def _checker_of(annotation: Any) -> Any:
    annotations.check_type(annotation, _SCHEMA_RULE)
    return annotations.adapter(annotation)


def _schema_of(checker: Any) -> Any:
    if (schema := annotations.json_schema(checker)) is None:
        raise InvalidInput(_SCHEMA_RULE)
    return schema


class Suspensions:
    def __init__(self) -> None:
        self.open: dict[str, _Wait] = {}
        self.stopped: dict[_Wait, str] = {}

    def answer(self, event: ev.Answered) -> None:
        if wait := self.open.get(event.suspension_id):
            wait.accept(event)


@overload
async def suspend(request: Any, schema: type[T]) -> T: ...
@overload
async def suspend(request: Any, schema: Any) -> Any: ...
@must_be_awaited
async def suspend(request: Any, schema: Any) -> Any:
    """Waits, holding no process, for an answer that fits `schema`: a JSON Schema dict, or a type."""
    return await _Wait(require_vm("suspend()"), request, schema).run()
