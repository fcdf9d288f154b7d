"""The requests that a run's code makes of the store, such as to start a child or send a message."""

from collections.abc import Hashable
from dataclasses import dataclass

from msgspec.msgpack import decode
from msgspec.structs import replace

from forerun.storage.codec import values
from forerun.storage.codec.exceptions import rebuild
from forerun.storage.model import events as ev
from forerun.storage.model.requests import AwaitResult, Describe, Outcome, Start, WorkflowRequest
from forerun.workflows.vm.core import Core
from forerun.workflows.vm.loop import Waiter

_UNSUCCESSFUL = ("refused", "failed", "cancelled", "stalled")


@dataclass
class PendingRequest:
    """A request that the store has not answered yet."""

    position: str
    request: WorkflowRequest
    waiter: Waiter
    id_is_derived: bool
    is_child: bool
    workflow: str  # The workflow's reference if the request starts a run, or else empty.
    args: Hashable = None  # those of that run


class Requests:
    """One run's open requests to the store. Each is logged, and so is its reply."""

    def __init__(self, vm: Core) -> None:
        self._vm = vm
        self.open: dict[str, PendingRequest] = {}
        # Only a check asks for this: the workflow of each run that the code has started, by its id.
        self.started: dict[str, str] | None = None

    def ask(self, request: WorkflowRequest) -> Waiter:
        """Resolves to the request's `Outcome`, with any large value fetched."""
        vm = self._vm
        request = decode(ev.pack(request), type=type(request))  # A replay will see this form, without enums.
        position = vm.loop.next_position()
        workflow, is_child = (request.workflow, request.wait) if isinstance(request, Start) else ("", False)
        waiter = vm.loop.waiter(lambda: self._cancel(position))
        pending = self.open[position] = PendingRequest(
            position, request, waiter, is_child and not request.run_id, is_child, workflow
        )
        if isinstance(request, Start):
            pending.args = request.args
        self._decide(position, self._with_own_id(position) if pending.id_is_derived else request)
        if vm.causes.is_tracing:
            vm.causes.opened(position)
        if vm.earlier:
            vm.match_kept(pending)
        return waiter

    def adopt(self, position: str, run_id: str) -> None:
        """Waits for a run that a repair has retried or forked, in place of the one asked for."""
        vm = self._vm
        self.open[position].id_is_derived = False
        self._decide(position, AwaitResult(run_id))
        if (ev.ChildCancelled, position) in vm.unwritten:
            vm.decide(ev.ChildCancelled(vm.wall, position, run_id))

    def reply(self, event: ev.Replied, position: str = "") -> None:
        """Gives the code a reply. A kept one names its request's `position`, which may have moved."""
        vm, position, mark = self._vm, position or event.position, (event.position, event.at)
        if (pending := self.open.get(position)) is None:
            return
        name = pending.workflow or type(pending.request).__name__
        has_failed = event.outcome.status in _UNSUCCESSFUL
        if vm.causes.is_tracing:
            only_reads = not pending.workflow and isinstance(pending.request, AwaitResult | Describe)
            vm.causes.ended(position, mark, name, only_reads, pending.args)
            if pending.waiter.held_back and has_failed:
                vm.causes.cut_short(position, mark)
        if pending.waiter.held_back:
            pending.waiter.release()
        else:
            outcome = replace(event.outcome, value=vm.expand(event.outcome.value))
            _check_readable(outcome)
            # A start that is refused with a value is made again, so the code hasn't failed.
            if has_failed and not outcome.value:
                vm.causes.failed(position, mark, name, outcome, pending.args)
            pending.waiter.set_result(outcome)
        del self.open[position]
        vm.tick(event.at)

    def renew_children(self) -> None:
        """After a fork, children that the copied log didn't start are the fork's own."""
        vm = self._vm
        for position, pending in self.open.items():
            if pending.id_is_derived and (ev.Requested, position) in vm.unwritten:
                self._decide(position, self._with_own_id(position))

    def _with_own_id(self, position: str) -> WorkflowRequest:
        """The request with a derived child id, which differs from that of any child before a repair."""
        vm, request = self._vm, self.open[position].request
        place = f"{position}/{len(vm.earlier)}" if position in vm.reused_positions else position
        return replace(request, run_id=vm.derive("child", place))

    def _decide(self, position: str, request: WorkflowRequest) -> None:
        pending = self.open[position]
        pending.request = request
        if pending.workflow and self.started is not None:
            self.started[request.run_id] = pending.workflow
        self._vm.decide(ev.Requested(self._vm.wall, position, request))

    def _cancel(self, position: str) -> bool:
        vm, pending = self._vm, self.open[position]
        if pending.is_child and not vm.closed:
            # As with a step, the parent goes on only once the child has ended.
            vm.decide(ev.ChildCancelled(vm.wall, position, pending.request.run_id))
            return True
        del self.open[position]
        return False


def _check_readable(outcome: Outcome) -> None:
    """Decodes it outside the workflow's code, so that an error stalls the run and can't be caught."""
    if outcome.status == "completed":
        values.decode(outcome.value, importing=True)
    elif outcome.failure:
        rebuild(outcome.failure, importing=True)
