"""What a workflow's code uses in place of the real clock, real randomness and the like."""

import asyncio
import math
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from numbers import Real
from random import Random
from typing import Any, NoReturn
from uuid import UUID

from forerun import checks
from forerun.checks import plain_text
from forerun.errors import InvalidInput
from forerun.storage.model.events import AttributesSet
from forerun.workflows.define.definition import parameters_of
from forerun.workflows.define.retry import Duration
from forerun.workflows.define.steps import require_step, running_step
from forerun.workflows.vm.calls import encode_as
from forerun.workflows.vm.core import current_vm, require_vm
from forerun.workflows.vm.loop import resolve
from forerun.workflows.vm.must_await import must_be_awaited
from forerun.workflows.vm.timers import Timer, Timers
from forerun.workflows.vm.vm import ContinueAsNew


def now() -> datetime:
    """The workflow's clock: the time of the latest event that its code has been given."""
    return datetime.fromtimestamp(require_vm("now()").read_clock(), UTC)


def random() -> Random:
    """A new generator, which gives the same numbers on every replay."""
    vm = require_vm("random()")
    return Random(vm.derive("random", vm.loop.next_position()))


def uuid() -> UUID:
    """A new version 4 UUID, which is the same on every replay."""
    vm = require_vm("uuid()")
    return UUID(vm.derive("uuid", vm.loop.next_position()), version=4)


def run_id() -> str:
    """The id of the run that this workflow code or step belongs to."""
    if running := running_step.get():
        return running.info().run_id
    vm = require_vm("run_id()")
    earlier = vm.earlier_at(vm.loop.coming_position()) if vm.earlier else None
    return earlier.run_id if earlier else vm.run_id


def scheduled_time() -> datetime | None:
    """The tick that a schedule started this run for, or the time of its trigger. None for any other run."""
    running = running_step.get()
    tick = running.info().tick if running else require_vm("scheduled_time()").scheduled_for
    return datetime.fromisoformat(tick) if tick else None


@must_be_awaited
async def sleep(until: Duration | datetime) -> None:
    """Sleeps for a duration, or until an aware datetime. In a workflow, that holds no process."""
    if not isinstance(until, datetime):
        delay = until.total_seconds() if isinstance(until, timedelta) else until
        if not isinstance(delay, int | float | Real) or math.isnan(delay):
            raise InvalidInput(f"sleep() takes seconds, a timedelta or a datetime: got {until!r}")
        await asyncio.sleep(delay)
        return
    if until.utcoffset() is None:
        raise InvalidInput("sleep() needs a datetime with a time zone")
    vm = require_vm("sleep() until a datetime")
    woken = vm.loop.create_future()
    timer = Timer(resolve, (woken,), copy_context())
    vm.part(Timers).set(timer, vm.loop.next_position(), "sleep", until.timestamp())
    try:
        await woken
    finally:
        timer.cancel()


def set_attributes(**values: str | None) -> None:
    """Sets searchable strings on the run, from the workflow or a step. `None` removes one."""
    values = {
        plain_text(name): plain_text(text) if isinstance(text, str) else text for name, text in values.items()
    }
    if vm := current_vm():
        vm.attribute_names = checks.attribute_names_after(vm.attribute_names, values)
        vm.decide(AttributesSet(vm.wall, vm.loop.next_position(), values))
    else:
        require_step("set_attributes() outside a workflow").set_attributes(values)


def continue_as_new(*args: Any, **kwargs: Any) -> NoReturn:
    """Ends this log and starts the workflow again, as the same run, with these arguments."""
    vm = require_vm("continue_as_new()")
    arguments = parameters_of(vm.fn).check(args, kwargs)
    vm.continuation = encode_as(arguments, "the arguments of the workflow", vm.fn.__qualname__, vm.outlines)
    raise ContinueAsNew
