"""Says what a run with nothing to do is waiting for."""

import math
from collections.abc import Iterator
from itertools import islice

from forerun.storage.model.messages import Park
from forerun.storage.model.requests import Answer, Send
from forerun.workflows.vm.vm import VM

_WAITS_NAMED = 10


def reason_to_park(vm: VM, keep_until: float) -> Park | None:
    """How to park the run. None if it should stay held, because a timer is due by `keep_until`."""
    due = vm.next_due()
    if due <= keep_until:
        return None
    wake_at = due if due < math.inf else None
    if stopped := vm.suspensions.stopped:
        return Park("stalled", next(iter(stopped.values())), wake_at)
    waits = list(islice(_waits(vm), _WAITS_NAMED + 1))
    if not waits:
        return Park("stalled", "its code waits for something that no event can bring, such as a lock")
    if len(waits) > _WAITS_NAMED:
        waits[-1] = "more"
    return Park("suspended" if vm.suspensions.open else "waiting", ", ".join(dict.fromkeys(waits)), wake_at)


def _waits(vm: VM) -> Iterator[str]:
    for id in vm.suspensions.open:
        yield f"an answer to {id}"
    for hook in vm.hooks.observed.values():
        yield f"the hook {hook.name!r}"
    for hook in vm.hooks.claims.values():
        yield f"the token of the hook {hook.name!r}"
    for pending in vm.requests.open.values():
        whose = (
            f"the run {pending.request.run_id!r}" if pending.request.run_id else "the run that holds a token"
        )
        if isinstance(pending.request, Send) and pending.request.wait:
            yield f"a reply from {whose}"
        else:
            yield f"a verdict from {whose}" if isinstance(pending.request, Send | Answer) else whose
    for call in vm.calls.open_calls.values():
        ticket = vm.slots.tickets.get(call.position)
        what = f"room in the queue {ticket.queue!r} for" if ticket else "a retry of"
        yield f"{what} the step {call.step.name}"
    for timer in vm.timers.open.values():
        yield f"a {timer.kind}"
