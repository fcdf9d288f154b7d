"""Each client call is written once, as an operation: a generator that yields what it needs done.

`ClientCall` drives it, either blocking or awaiting. It sends back each need's result, or throws its error in
at the `yield`. The call's mode, a `Client` or `InWorkflow`, decides where the requests go.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Generator, Sequence
from functools import partial, update_wrapper
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

from forerun.client.generations import read_generations
from forerun.client.pending import LoopWaiter, LoopWaker, Pending, ThreadWaiter
from forerun.client.setup import Client, Mode
from forerun.client.transport.in_workflow import InWorkflow, refuse_call
from forerun.errors import DefinitionError, NotFound
from forerun.storage.codec import blobs
from forerun.storage.codec.exceptions import rebuild
from forerun.storage.log.store import get_blob
from forerun.storage.model.requests import AnyRequest, Outcome
from forerun.workflows.define.retry import Duration, seconds
from forerun.workflows.define.steps import running_step
from forerun.workflows.vm.core import current_vm
from forerun.workflows.vm.must_await import must_be_awaited

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S")


class Exchange(NamedTuple):
    """Requests to send. The operation gets back their outcomes, or None at the deadline."""

    mode: Mode
    requests: Sequence[AnyRequest]
    deadline: float | None = None


class AsStep(NamedTuple):
    """A step that makes the call for a workflow. The operation gets back its result."""

    step: Callable[..., Awaitable[Any]]
    args: tuple[object, ...]


class GenerationOf(NamedTuple):
    """A read of which run has an id now. It blocks if called, and an event loop makes many in one query."""

    client: Client
    run_id: str

    def __call__(self) -> int:
        return read_generations(self.client.access, [self.run_id])[0]


# An operation may also yield a function that blocks, and gets back what that returns.
Need = Exchange | AsStep | GenerationOf | Callable[[], Any]
Operation = Generator[Need, Any, T]


class ClientCall(Generic[P, T]):
    """Blocks when called. `await call.aio(...)` does the same without blocking.

    In a step that started early, both first wait until the results that the step depends on are committed.
    """

    def __init__(self, begin: Callable[P, Operation[T]]) -> None:
        self._begin = begin

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        if current_vm():
            raise DefinitionError("a workflow can't block. Use `await` and the call's `.aio` form")
        if (step := running_step.get()) and step.ahead:
            step.committed().result()
        operation = self._begin(*args, **kwargs)
        try:
            need = next(operation)
            while True:
                try:
                    assert not isinstance(need, AsStep)  # Only a workflow asks for one, and it can't block.
                    answer = _block(need) if isinstance(need, Exchange) else need()
                except BaseException as error:
                    need = operation.throw(error)
                else:
                    need = operation.send(answer)
        except StopIteration as done:
            result: T = done.value
            return result

    @must_be_awaited
    async def aio(self, *args: P.args, **kwargs: P.kwargs) -> T:
        """The same call as a coroutine. This is the only form that a workflow can use."""
        if (step := running_step.get()) and step.ahead:
            await asyncio.wrap_future(step.committed())
        operation = self._begin(*args, **kwargs)
        try:
            need = next(operation)
            while True:
                try:
                    answer = await _perform(need)
                except BaseException as error:
                    need = operation.throw(error)
                else:
                    need = operation.send(answer)
        except StopIteration as done:
            result: T = done.value
            return result


def function(begin: Callable[P, Operation[T]]) -> ClientCall[P, T]:
    """Makes an operation a function with an `.aio` form."""
    update_wrapper(call := ClientCall(begin), begin)
    return call


class Method(Generic[S, P, T]):
    """Makes an operation a method with an `.aio` form."""

    def __init__(self, begin: Callable[Concatenate[S, P], Operation[T]]) -> None:
        self._begin = begin
        self.__doc__ = begin.__doc__

    def __get__(self, instance: S, owner: type | None = None) -> ClientCall[P, T]:
        return ClientCall(partial(self._begin, instance))


def _perform(need: Need) -> Awaitable[Any]:
    if not isinstance(need, Exchange):
        if isinstance(need, AsStep):
            return need.step(*need.args)
        if current_vm():
            refuse_call()
        if isinstance(need, GenerationOf):
            return need.client.waker(asyncio.get_running_loop()).generations.read(need.run_id)
        return asyncio.to_thread(need)
    mode, requests, deadline = need
    return mode.exchange(requests) if isinstance(mode, InWorkflow) else _await(mode, requests, deadline)


def _block(exchange: Exchange) -> list[Outcome] | None:
    transport, waiter = outside_workflow(exchange.mode).transport, ThreadWaiter(len(exchange.requests))
    batch = [Pending(request, waiter) for request in exchange.requests]
    try:
        transport.submit(batch)
        transport.flush()
        waiter.wait(_time_left(exchange.deadline))
    finally:
        if waiter.left:
            transport.forget(batch)
    return None if waiter.left else _outcomes(batch)


async def _await(
    client: Client, requests: Sequence[AnyRequest], deadline: float | None
) -> list[Outcome] | None:
    loop, transport = asyncio.get_running_loop(), client.transport
    waker = client.waker(loop)
    waiter = LoopWaiter(len(requests), waker)
    batch = [Pending(request, waiter) for request in requests]
    transport.submit(batch)
    # The flush waits for the loop's next turn, so that its other tasks' requests join the batch.
    if not waker.flush_scheduled:
        waker.flush_scheduled = True
        loop.call_soon(_flush, waker, transport.flush)
    try:
        if deadline is None:
            await waiter.future
        else:
            await asyncio.wait([waiter.future], timeout=_time_left(deadline))
    finally:
        if waiter.left:
            transport.forget(batch)
    return None if waiter.left else _outcomes(batch)


def _flush(waker: LoopWaker, flush: Callable[[], None]) -> None:
    waker.flush_scheduled = False
    flush()


def _time_left(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0.0)


def _outcomes(batch: list[Pending]) -> list[Outcome]:
    outcomes = []
    for pending in batch:
        if not isinstance(pending.outcome, Outcome):
            raise pending.outcome or AssertionError()
        outcomes.append(pending.outcome)
    return outcomes


# Parts of operations.


def new_run_id() -> str:
    # Ids that rise with time keep new rows together in the store's indexes.
    return f"{time.time_ns() // 1_000_000:011x}{os.urandom(8).hex()}"


def outside_workflow(mode: Mode) -> Client:
    """The client, for a call that a workflow may not make."""
    return refuse_call() if isinstance(mode, InWorkflow) else mode


def deadline_after(timeout: Duration | None) -> float | None:
    if timeout is not None and current_vm():
        raise DefinitionError("in a workflow, use asyncio.timeout in place of `timeout=`")
    return None if timeout is None else time.monotonic() + seconds(timeout, "timeout")


def accepted(outcome: Outcome) -> Outcome:
    """Returns the outcome, or raises the error with which the log refused the request."""
    if outcome.status == "refused" and outcome.failure:
        raise rebuild(outcome.failure)
    return outcome


def ask(mode: Mode, request: AnyRequest) -> Operation[Outcome]:
    (outcome,) = yield Exchange(mode, (request,))
    return accepted(outcome)


def call_store(mode: Mode, query: Callable[..., T], *args: object) -> Operation[T]:
    """Calls a function that reads or writes the store, with no engine involved."""
    result: T = yield partial(outside_workflow(mode).access.call, query, *args)
    return result


def list_from_store(client: Client, query: Callable[..., list[T]], *args: object) -> Operation[list[T]]:
    """As `call_store`, for a listing, which is empty while there is no store."""
    try:
        return (yield from call_store(client, query, *args))
    except NotFound:
        return []


def store_if_large(mode: Mode, data: bytes) -> Operation[bytes]:
    """Stores a large value as a blob and returns a reference to it. A small value is returned as it is."""
    if not blobs.is_large(data):
        return data
    if isinstance(mode, InWorkflow):
        return mode.vm.shrink(data)
    reference: bytes = yield partial(blobs.shrink, data, mode.store_blob)
    return reference


def load_if_large(mode: Mode, data: bytes) -> Operation[bytes]:
    """Undoes `store_if_large`."""
    if not blobs.is_reference(data):
        return data
    access = outside_workflow(mode).access
    value: bytes = yield partial(blobs.expand, data, lambda key: access.call(get_blob, str(key)))
    return value
