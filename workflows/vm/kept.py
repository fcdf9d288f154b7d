"""The results that a repair (a retry or a fork) keeps from the part of the log that it sets aside.

After a retry the code may ask for things in another order than before: a step that runs again holds its
semaphore for longer. So these results aren't fed to it in the log's order. Each waits until the code makes a
call like the one that it answered. That depends on the log alone, so a replay hands them out the same way.
"""

import heapq
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from msgspec.structs import replace

from forerun.errors import Divergence
from forerun.storage.model import events as ev
from forerun.storage.model.requests import PENDING, Start, WorkflowRequest
from forerun.workflows.vm.calls import Calls, StepCall
from forerun.workflows.vm.core import Core, Earlier
from forerun.workflows.vm.digests import overall_hash
from forerun.workflows.vm.divergence import divergence
from forerun.workflows.vm.hooks import Hooks
from forerun.workflows.vm.map_items import MapItems
from forerun.workflows.vm.receivers import Receivers, task_of
from forerun.workflows.vm.requests import PendingRequest, Requests
from forerun.workflows.vm.suspension import Suspensions
from forerun.workflows.vm.timers import Timer, Timers

_ADVICE = (
    ". Running it again might repeat its effect. To allow that, fork with force, or kill and retry with force"
)
_WHOSE = (
    "at position {position} the step {step} has a kept result, but that may be another object's, since its "
    "`self` can't be stored"
)


@dataclass(eq=False, slots=True)
class _Entry:
    order: int
    keep: ev.Keep
    event: Any  # The event with the outcome.
    asked: Any  # The event that says what was asked for.
    name: str
    content: Hashable
    key: str = ""  # what a step's idempotency key derives from


class Kept:
    """Matches the results that a retry or fork has kept with the operations that the code begins."""

    def __init__(self, vm: Core) -> None:
        self._vm = vm
        self.stretch: list[ev.Event] = []
        self.awaited = 0  # how many events of the stretch are still to come
        self.deliverable: list[tuple[int, int, Callable[[], object]]] = []  # a heap
        self.replaced: set[str] = set()  # children that the code now starts with other arguments
        self._by_content: dict[Hashable, dict[_Entry, None]] = {}
        self._by_position: dict[str, list[_Entry]] = {}
        self._numbers = count()
        self._receivers = Receivers()
        # The tasks that have kept entries with each content. Most have one, and a set takes 200 bytes.
        self._first_task: dict[Hashable, str] = {}
        self._other_tasks: dict[Hashable, set[str]] = {}
        self._items = MapItems()
        self._by_item: dict[Hashable, dict[str, list[_Entry]]] = {}  # filled for a content when it is needed

    def expect(self, marker: ev.SetAside) -> None:
        """The next events are set aside, so the VM collects them in `stretch` and doesn't deliver them."""
        self.awaited = marker.count

    def load(self, repair: ev.Retried | ev.Forked) -> None:
        """Indexes the set-aside results that the repair keeps, and offers them to the open operations."""
        vm, stretch, self.stretch = self._vm, self.stretch, []
        if not repair.kept:
            return
        earlier = Earlier(vm.run_id, vm.nonce, repair.clock, {})
        vm.earlier.append(earlier)
        vm.match_kept = self._meet
        self._items.load(stretch, (task.path for task in vm.loop.live_tasks()))
        self._by_item.clear()
        older = {each.content for some in self._by_position.values() for each in some if each.key}
        for keep in repair.kept:
            event, order = stretch[keep.index], next(self._numbers)
            if isinstance(event, ev.Message):
                self._offer(order, partial(vm.part(Hooks).buffer, replace(event, receipt=0)))
                continue
            asked = stretch[keep.asked]
            entry = _Entry(order, keep, event, asked, *_identity(asked))
            if keep.role == "again":
                if entry.content in older:  # The step keeps its idempotency key from an earlier retry.
                    continue
                entry.key = self._key_at(keep.position, entry.content)
            self._by_content.setdefault(entry.content, {})[entry] = None
            self._by_position.setdefault(keep.position, []).append(entry)
            task = task_of(keep.position)
            if self._first_task.setdefault(entry.content, task) != task:
                self._other_tasks.setdefault(entry.content, set()).add(task)
            vm.reused_positions.add(keep.position)
            if keep.role != "follower":
                _note_operation(earlier.last_operations, keep.position)
        for call in list(vm.part(Calls).open_calls.values()):
            self.meet_call(call, is_new=False)
        for position in list(vm.part(Requests).open):
            if (ev.Requested, position) in vm.unwritten:
                self.meet_request(position)
        for timer in list(vm.part(Timers).open.values()):
            self.meet_timer(timer.position, timer.kind)
        for wait in list(vm.part(Suspensions).open.values()):
            self.meet_suspension(wait.event)
        while vm.ending and self.deliverable:  # If it continues as new, the next log gets the messages.
            self.deliver_oldest()

    def deliver_oldest(self) -> None:
        heapq.heappop(self.deliverable)[2]()

    def _meet(self, operation: object) -> None:
        """Looks for a kept result for an operation that the code has just begun."""
        match operation:
            case StepCall():
                self.meet_call(operation)
            case PendingRequest():
                self.meet_request(operation.position)
            case Timer():
                self.meet_timer(operation.position, operation.kind)
            case ev.Suspended():
                self.meet_suspension(operation)

    def meet_call(self, call: StepCall, is_new: bool = True) -> None:
        calls, position = self._vm.part(Calls), call.position
        content = call.step.name, call.overall_hash
        if call.args.receiver is not None and self._is_in_doubt(call, content):
            entry = None
        else:
            entry = self._take(position, content) or self._take_changed(position, call.step.name)
        if entry and not entry.key:
            calls.changed.pop(position, None)
            self._offer(entry.order, partial(calls.settle, entry.event, call))
        elif is_new or (not entry and self._replaces_another(position, content)):
            self._vm.step_keys[position] = entry.key if entry else self._key_at(position, content)

    def meet_request(self, position: str) -> None:
        requests = self._vm.part(Requests)
        while True:  # After several repairs, each may have sent the wait on to another run.
            pending = requests.open[position]
            name, content = _identity_of_request(request := pending.request)
            entry = self._take(position, content, "" if pending.id_is_derived else request.run_id)
            if not (entry := entry or self._take_changed(position, name)):
                return
            if not entry.keep.run_id:
                self._offer(entry.order, partial(self._reply, position, entry.event))
                return
            requests.adopt(position, entry.keep.run_id)

    def meet_timer(self, position: str, kind: str) -> None:
        if entry := self._take(position, (kind, position)):
            self._offer(entry.order, partial(self._fire, position, entry.event.at))

    def meet_suspension(self, wait: ev.Suspended) -> None:
        if entry := self._take(wait.position, (wait.suspension_id, wait.fingerprint)):
            self._offer(entry.order, partial(self._answer, wait.position, entry.event))

    def _replaces_another(self, position: str, content: Hashable) -> bool:
        """Whether an upgrade has changed a retried call, which then gets no old key or checkpoint."""
        others = self._by_position.get(position, ())
        return bool(others) and all(each.content != content for each in others)

    def _is_in_doubt(self, call: StepCall, content: Hashable) -> bool:
        """Whether the entry that fits may be another object's. Without force, the run then stalls."""
        name, position, receiver = call.step.name, call.position, call.args.receiver
        self._receivers.note(name, position, receiver)
        if not (entry := self._find(position, content)):
            return False
        kept = entry.keep.position
        # Tasks that share their work, as a pool's do, may deal it out differently after a repair.
        is_in_place = kept == position and content not in self._other_tasks
        if is_in_place or self._receivers.is_only(name, kept, receiver):
            return False
        if not self._vm.leeway.forced:
            error = Divergence(_WHOSE.format(step=name, position=position) + _ADVICE)
            self._offer(-1, partial(_throw, error))
        return True

    def _take(self, position: str, content: Hashable, run_id: str = "") -> _Entry | None:
        if entry := self._find(position, content, run_id):
            self._remove(entry)
        return entry

    def _find(self, position: str, content: Hashable, run_id: str = "") -> _Entry | None:
        """The entry that was at this position, or else the oldest, among those for the same call."""

        def fits(entry: _Entry) -> bool:
            return entry.content == content and (not run_id or entry.asked.request.run_id == run_id)

        here = sorted(filter(fits, self._by_position.get(position, ())), key=lambda each: bool(each.key))
        if here:
            return here[0]
        if self._by_position.get(position):
            self._items.differs_at(position)
        return next(filter(fits, self._open_to(position, content)), None)

    def _open_to(self, position: str, content: Hashable) -> Iterable[_Entry]:
        """The entries that a call may take from other positions.

        If several items of a map made this call, then each makes its own, and the others will come for
        theirs. A call that only one made may be for whichever item gets there first, and must not repeat.
        """
        entries, item_at = self._by_content.get(content, {}), self._items.item_at
        if not entries or not self._items.is_as_before(position) or content not in self._other_tasks:
            return entries
        if (by_item := self._by_item.get(content)) is None:
            tasks = self._first_task[content], *self._other_tasks[content]
            by_item = self._by_item[content] = {item_at(f"{task}."): [] for task in tasks}
            for entry in entries:
                by_item[item_at(entry.keep.position)].append(entry)
            by_item.pop("", None)
        if len(by_item) < 2:
            return entries
        return (entry for entry in by_item.get(item_at(position), ()) if entry in entries)

    def _take_changed(self, position: str, name: str) -> _Entry | None:
        """Deals with a call that differs from a kept one only in its arguments."""
        vm = self._vm
        for entry in self._by_position.get(position, ()) if name else ():
            if entry.name != name or entry.keep.role != "result":
                continue
            if entry.event.at <= vm.leeway.other_arguments_until:
                self._remove(entry)
                return entry
            if not vm.leeway.forced:
                error = divergence(vm, position, entry.asked, _ADVICE)
                self._offer(-1, partial(_throw, error))  # Deferred, so that the code can't catch it.
            elif entry.keep.run_id:
                self.replaced.add(entry.keep.run_id)
        return None

    def _remove(self, entry: _Entry) -> None:
        (here := self._by_position[entry.keep.position]).remove(entry)
        del (alike := self._by_content[entry.content])[entry]
        if not here:
            del self._by_position[entry.keep.position]
        if not alike:
            del self._by_content[entry.content]

    def _key_at(self, position: str, content: Hashable) -> str:
        """What a call's idempotency key derives from. It must differ from that of any earlier call here."""
        return f"{position}/{content}" if position in self._vm.reused_positions else position

    def _offer(self, order: int, deliver: Callable[[], object]) -> None:
        heapq.heappush(self.deliverable, (order, next(self._numbers), deliver))

    # What is handed over here has happened already, so the code's decision is not logged again.

    def _reply(self, position: str, event: ev.Replied | ev.Requested) -> None:
        vm = self._vm
        vm.unwritten.pop((ev.Requested, position), None)
        vm.unwritten.pop((ev.ChildCancelled, position), None)
        reply = event if isinstance(event, ev.Replied) else ev.Replied(event.at, event.position, PENDING)
        vm.part(Requests).reply(reply, position)

    def _fire(self, position: str, at: float) -> None:
        self._vm.unwritten.pop((ev.TimerSet, position), None)
        self._vm.part(Timers).fire(position, at)

    def _answer(self, position: str, event: ev.Answered) -> None:
        if event.suspension_id in self._vm.part(Suspensions).open:
            self._vm.unwritten.pop((ev.Suspended, position), None)
            self._vm.part(Suspensions).answer(replace(event, receipt=0))


def _identity(asked: ev.Event) -> tuple[str, Hashable]:
    """A call's name, if it has arguments that may change, and all that makes two calls the same."""
    if isinstance(asked, ev.StepEvent):
        return asked.name, (asked.name, overall_hash(asked.digest))
    if isinstance(asked, ev.Requested):
        return _identity_of_request(asked.request)
    if isinstance(asked, ev.TimerSet):
        return "", (asked.kind, asked.position)
    assert isinstance(asked, ev.Answered)
    return "", (asked.suspension_id, asked.fingerprint)


def _identity_of_request(request: WorkflowRequest) -> tuple[str, Hashable]:
    if isinstance(request, Start):
        name = f":{request.workflow.partition(':')[2]}"
        return name, (name, request.wait, request.args)
    return "", ev.pack(request)


def _note_operation(last_operations: dict[str, int], position: str) -> None:
    """Records a position in its own task, and in each ancestor the operation that started that task."""
    while position:
        position, _, number = position.rpartition(".")
        if number.isdecimal():
            last_operations[position] = max(last_operations.get(position, 0), int(number))


def _throw(error: Exception) -> None:
    raise error
