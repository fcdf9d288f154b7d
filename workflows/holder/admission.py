"""Gets a slot for each attempt of a step that has a queue, and gives it back."""

from forerun.errors import DefinitionError
from forerun.storage.model import events as ev
from forerun.storage.model.requests import QueueLimits
from forerun.workflows.holder.pipeline import Pipeline
from forerun.workflows.vm.calls import StepCall
from forerun.workflows.vm.vm import VM


def is_admitted(vm: VM, pipeline: Pipeline, call: StepCall, queue: QueueLimits) -> bool:
    """Whether the call's next attempt has its slot. If it has no ticket yet, this asks for one.

    Raises `DefinitionError` for a slot that might never come.
    """
    if ticket := vm.slots.tickets.get(call.position):
        return ticket.is_admitted
    own = vm.options.queue
    if own and own.name == queue.name and any(each.concurrency or each.per_key for each in (own, queue)):
        raise DefinitionError(
            f"the step {call.step.name} and its run are both in the queue {queue.name!r}, so the step could "
            "wait for ever for the slot that its run has. Give one of them another queue"
        )
    pipeline.write(event := ev.StepQueued(vm.core.wall, call.position, queue, call.key_hash))
    pipeline.asked_through = pipeline.written
    vm.slots.queued(event)
    return False


def release(vm: VM, pipeline: Pipeline, position: str, now: float) -> None:
    """Gives up the step's slot, or its place in the queue, if it has one."""
    if position in vm.slots.tickets:
        pipeline.write(event := ev.SlotReleased(now, position))
        vm.slots.released(event)


def release_unwanted(vm: VM, pipeline: Pipeline) -> None:
    """After an upgrade, a step that waited may be gone from the code, or be in another queue."""
    for position, ticket in list(vm.slots.tickets.items()):
        call = vm.calls.open_calls.get(position)
        if not (call and call.step.queue and call.step.queue.name == ticket.queue):
            release(vm, pipeline, position, vm.core.wall)
