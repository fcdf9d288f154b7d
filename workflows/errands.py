"""What a run's code asks of the store through its own pipeline: children, sends and the like."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.msgpack import decode
from msgspec.structs import replace

from forerun.storage import events as ev
from forerun.storage.requests import Start, WorkflowRequest
from forerun.workflows.loop import Waiter

if TYPE_CHECKING:
    from forerun.workflows.vm import VM


@dataclass
class Errand:
    request: WorkflowRequest
    waiter: Waiter
    id_is_derived: bool

    @property
    def is_child(self) -> bool:
        return isinstance(self.request, Start) and self.request.wait


class Errands:
    def __init__(self, vm: "VM") -> None:
        self._vm = vm
        self.open: dict[str, Errand] = {}

    def ask(self, request: WorkflowRequest) -> Waiter:
        """Resolves to the request's `Outcome`, with any large value fetched."""
        vm = self._vm
        request = decode(ev.pack(request), type=type(request))  # as a replay will find it, with no enums
        position = vm.loop.next_position()
        derived = isinstance(request, Start) and not request.run_id and request.wait
        if derived:
            request = replace(request, run_id=vm.derive("child", position))
        waiter = vm.loop.waiter(lambda: self._cancel(position))
        self.open[position] = Errand(request, waiter, derived)
        vm.decide(ev.Requested(vm.wall, position, request))
        return waiter

    def reply(self, event: ev.Replied) -> None:
        if (errand := self.open.get(event.position)) is None:
            return
        if errand.waiter.held_back:
            errand.waiter.release()
        else:
            outcome = replace(event.outcome, value=self._vm.expand(event.outcome.value))
            self._vm.check_readable(outcome)
            errand.waiter.set_result(outcome)
        del self.open[event.position]
        self._vm.tick(event.at)

    def renew_children(self) -> None:
        """After a fork, children that the copied log didn't start are the fork's own."""
        vm = self._vm
        for position, errand in self.open.items():
            if errand.id_is_derived and (ev.Requested, position) in vm.unwritten:
                errand.request = replace(errand.request, run_id=vm.derive("child", position))
                vm.decide(ev.Requested(vm.wall, position, errand.request))

    def _cancel(self, position: str) -> bool:
        vm, errand = self._vm, self.open[position]
        if errand.is_child and not vm.closed:
            # As with a step, the parent goes on only once the child has ended.
            vm.decide(ev.ChildCancelled(vm.wall, position, errand.request.run_id))
            return True
        del self.open[position]
        return False
