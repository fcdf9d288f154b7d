"""Each client call is written once, as a generator that yields what it needs done.

Three drivers run it: one blocks, one awaits, and one goes through a workflow's own pipeline.
"""

import asyncio
import os
import time
from collections.abc import Callable, Generator, Sequence
from functools import partial, update_wrapper
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

from forerun.client.pending import Doorbell, LoopWaiter, Ticket, Waiter
from forerun.client.setup import Client
from forerun.errors import DefinitionError, NotFound
from forerun.storage.codec import blobs
from forerun.storage.codec.exceptions import rebuild
from forerun.storage.log.store import get_blob
from forerun.storage.model.requests import AnyRequest, Outcome, WorkflowRequest
from forerun.workflows.define.retry import Duration, seconds
from forerun.workflows.define.steps import running_step
from forerun.workflows.vm.loop import current_vm
from forerun.workflows.vm.unawaited import must_be_awaited
from forerun.workflows.vm.vm import VM

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S")
_NOT_IN_A_WORKFLOW = "a workflow can't make this call, as a replay would differ. Make it in a step"


class Asking(NamedTuple):
    """Answered with the requests' outcomes, or None at the deadline."""

    client: Client | None  # None in a workflow
    requests: Sequence[AnyRequest]
    deadline: float | None = None


# The other thing to yield is a function that may block.
Operation = Generator[Asking | Callable[[], Any], Any, T]


class Call(Generic[P, T]):
    """Blocks when called. `await call.aio(...)` does the same without blocking.

    In a step that started early, both first wait until the results that the step rests on are committed.
    """

    def __init__(self, begin: Callable[P, Operation[T]]) -> None:
        self._begin = begin

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        if current_vm():
            raise DefinitionError("a workflow can't block. Use `await` and the call's `.aio` form")
        if (step := running_step.get()) and step.ahead:
            step.committed().result()
        operation, answer = self._begin(*args, **kwargs), None
        try:
            while True:
                need = operation.send(answer)
                answer = _block(need) if isinstance(need, Asking) else need()
        except StopIteration as done:
            result: T = done.value
            return result

    @must_be_awaited
    async def aio(self, *args: P.args, **kwargs: P.kwargs) -> T:
        if (step := running_step.get()) and step.ahead:
            await asyncio.wrap_future(step.committed())
        operation, vm = self._begin(*args, **kwargs), current_vm()
        answer: Any = None
        try:
            while True:
                need = operation.send(answer)
                if vm:
                    answer = await _in_workflow(vm, need)
                else:
                    answer = await (_await(need) if isinstance(need, Asking) else asyncio.to_thread(need))
        except StopIteration as done:
            result: T = done.value
            return result


def function(begin: Callable[P, Operation[T]]) -> Call[P, T]:
    update_wrapper(call := Call(begin), begin)
    return call


class Method(Generic[S, P, T]):
    def __init__(self, begin: Callable[Concatenate[S, P], Operation[T]]) -> None:
        self._begin = begin
        self.__doc__ = begin.__doc__

    def __get__(self, instance: S, owner: type | None = None) -> Call[P, T]:
        return Call(partial(self._begin, instance))


def _block(asking: Asking) -> list[Outcome] | None:
    assert asking.client is not None
    transport, waiter = asking.client.transport, Waiter(len(asking.requests))
    tickets = [Ticket(request, waiter) for request in asking.requests]
    try:
        transport.submit(tickets)
        transport.flush()
        waiter.wait(_time_left(asking.deadline))
    finally:
        if waiter.left:
            transport.forget(tickets)
    return None if waiter.left else _outcomes(tickets)


async def _await(asking: Asking) -> list[Outcome] | None:
    assert asking.client is not None
    loop, transport = asyncio.get_running_loop(), asking.client.transport
    doorbell = asking.client.doorbell(loop)
    waiter = LoopWaiter(len(asking.requests), doorbell)
    tickets = [Ticket(request, waiter) for request in asking.requests]
    transport.submit(tickets)
    if not doorbell.flush_scheduled:  # what the loop's other tasks ask for in this turn goes along
        doorbell.flush_scheduled = True
        loop.call_soon(_flush, doorbell, transport.flush)
    try:
        if asking.deadline is None:
            await waiter.future
        else:
            await asyncio.wait([waiter.future], timeout=_time_left(asking.deadline))
    finally:
        if waiter.left:
            transport.forget(tickets)
    return None if waiter.left else _outcomes(tickets)


def _flush(doorbell: Doorbell, flush: Callable[[], None]) -> None:
    doorbell.flush_scheduled = False
    flush()


async def _in_workflow(vm: VM, need: Asking | Callable[[], Any]) -> list[Outcome]:
    requests = [each for each in getattr(need, "requests", ()) if isinstance(each, WorkflowRequest)]
    if not isinstance(need, Asking) or len(requests) != len(need.requests):
        raise DefinitionError(_NOT_IN_A_WORKFLOW)
    waiters = [vm.errands.ask(request) for request in requests]
    return [await waiters[0]] if len(waiters) == 1 else await asyncio.gather(*waiters)


def _time_left(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0.0)


def _outcomes(tickets: list[Ticket]) -> list[Outcome]:
    outcomes = []
    for ticket in tickets:
        if not isinstance(ticket.outcome, Outcome):
            raise ticket.outcome or AssertionError()
        outcomes.append(ticket.outcome)
    return outcomes


# Parts of operations.


def new_run_id() -> str:
    # Ids that rise with time keep new rows together in the store's indexes.
    return f"{time.time_ns() // 1_000_000:011x}{os.urandom(8).hex()}"


def outside_workflow(client: Client | None) -> Client:
    if client is None:
        raise DefinitionError(_NOT_IN_A_WORKFLOW)
    return client


def deadline_after(timeout: Duration | None) -> float | None:
    if timeout is not None and current_vm():
        raise DefinitionError("in a workflow, use asyncio.timeout in place of `timeout=`")
    return None if timeout is None else time.monotonic() + seconds(timeout, "timeout")


def accepted(outcome: Outcome) -> Outcome:
    if outcome.status == "refused" and outcome.failure:
        raise rebuild(outcome.failure)
    return outcome


def ask(client: Client | None, request: AnyRequest) -> Operation[Outcome]:
    (outcome,) = yield Asking(client, (request,))
    return accepted(outcome)


def read(client: Client | None, query: Callable[..., T], *args: object) -> Operation[T]:
    """Calls a function on the store, with no engine involved."""
    result: T = yield partial(outside_workflow(client).access.call, query, *args)
    return result


def read_or(empty: T, client: Client, query: Callable[..., T], *args: object) -> Operation[T]:
    """As `read`, for a listing, which is empty while there is no store."""

    def attempt() -> T:
        try:
            return client.access.call(query, *args)
        except NotFound:
            return empty

    result: T = yield attempt
    return result


def shelve(client: Client | None, data: bytes) -> Operation[bytes]:
    """Stores a large value beside the log, and returns what stands for it."""
    if len(data) <= blobs.INLINE_BYTES:
        return data
    if vm := current_vm():
        return vm.shrink(data)
    assert client is not None
    reference: bytes = yield partial(blobs.shrink, data, client.store_blob)
    return reference


def unshelve(client: Client | None, data: bytes) -> Operation[bytes]:
    return (yield from read(client, get_blob, key)) if (key := blobs.blob_key(data)) else data
