"""What a run's code asks of the store through its own pipeline: children, sends and the like."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.msgpack import decode
from msgspec.structs import replace

from forerun.storage.model import events as ev
from forerun.storage.model.requests import AwaitResult, Start, WorkflowRequest
from forerun.workflows.vm.loop import Waiter

if TYPE_CHECKING:
    from forerun.workflows.vm.vm import VM

_UNSUCCESSFUL = ("refused", "failed", "cancelled", "stalled")


@dataclass
class Errand:
    request: WorkflowRequest
    waiter: Waiter
    id_is_derived: bool
    is_child: bool
    workflow: str  # if it starts a run


class Errands:
    def __init__(self, vm: "VM") -> None:
        self._vm = vm
        self.open: dict[str, Errand] = {}
        self.started: dict[str, str] = {}  # the workflow of each run that the code has started, by its id

    def ask(self, request: WorkflowRequest) -> Waiter:
        """Resolves to the request's `Outcome`, with any large value fetched."""
        vm = self._vm
        request = decode(ev.pack(request), type=type(request))  # as a replay will find it, with no enums
        position = vm.loop.next_position()
        workflow, is_child = (request.workflow, request.wait) if isinstance(request, Start) else ("", False)
        waiter = vm.loop.waiter(lambda: self._cancel(position))
        errand = self.open[position] = Errand(
            request, waiter, is_child and not request.run_id, is_child, workflow
        )
        self._decide(position, self._with_own_id(position) if errand.id_is_derived else request)
        if vm.causes.is_tracing:
            vm.causes.opened(position)
        if vm.kept.earlier:
            vm.kept.meet_errand(position)
        return waiter

    def adopt(self, position: str, run_id: str) -> None:
        """Waits for a run that a repair has retried or forked, in place of the one asked for."""
        vm = self._vm
        self.open[position].id_is_derived = False
        self._decide(position, AwaitResult(run_id))
        if (ev.ChildCancelled, position) in vm.unwritten:
            vm.decide(ev.ChildCancelled(vm.wall, position, run_id))

    def reply(self, event: ev.Replied, position: str = "") -> None:
        """A reply that a repair has kept comes with its errand's `position`, which may differ."""
        vm, position, mark = self._vm, position or event.position, (event.position, event.at)
        if (errand := self.open.get(position)) is None:
            return
        name = errand.workflow or type(errand.request).__name__
        has_failed = event.outcome.status in _UNSUCCESSFUL
        if vm.causes.is_tracing:
            only_reads = not errand.workflow and isinstance(errand.request, AwaitResult)
            vm.causes.ended(position, mark, name, only_reads)
            if errand.waiter.held_back and has_failed:
                vm.causes.cut_short(position, mark)
        if errand.waiter.held_back:
            errand.waiter.release()
        else:
            outcome = replace(event.outcome, value=vm.expand(event.outcome.value))
            vm.check_readable(outcome)
            # A start that is refused with a value is made again, so the code hasn't failed.
            if has_failed and not outcome.value:
                vm.causes.failed(position, mark, name, outcome)
            errand.waiter.set_result(outcome)
        del self.open[position]
        vm.tick(event.at)

    def renew_children(self) -> None:
        """After a fork, children that the copied log didn't start are the fork's own."""
        vm = self._vm
        for position, errand in self.open.items():
            if errand.id_is_derived and (ev.Requested, position) in vm.unwritten:
                self._decide(position, self._with_own_id(position))

    def _with_own_id(self, position: str) -> WorkflowRequest:
        """Before a repair, another child may have had this position."""
        vm, request = self._vm, self.open[position].request
        place = f"{position}/{len(vm.kept.earlier)}" if vm.kept.is_reused(position) else position
        return replace(request, run_id=vm.derive("child", place))

    def _decide(self, position: str, request: WorkflowRequest) -> None:
        errand = self.open[position]
        errand.request = request
        if errand.workflow:
            self.started[request.run_id] = errand.workflow
        self._vm.decide(ev.Requested(self._vm.wall, position, request))

    def _cancel(self, position: str) -> bool:
        vm, errand = self._vm, self.open[position]
        if errand.is_child and not vm.closed:
            # As with a step, the parent goes on only once the child has ended.
            vm.decide(ev.ChildCancelled(vm.wall, position, errand.request.run_id))
            return True
        del self.open[position]
        return False
