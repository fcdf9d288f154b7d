"""The VM: one run's code on a deterministic event loop. Events go in, and commands come out.

It reads no clock and writes nothing. Its driver feeds it events inside `with vm`, and then takes the
commands: decisions to log, step calls to start or cancel, timers that are due, and at last the run's ending.
"""

import asyncio
import hashlib
from collections.abc import Callable, Iterable
from contextvars import Context
from enum import Enum, auto
from typing import Any

from msgspec.structs import replace

from forerun.checks import attribute_names_after
from forerun.errors import DefinitionError, Divergence, LimitExceeded, UnstorableValue
from forerun.storage.codec.exceptions import Failure, capture
from forerun.storage.model import events as ev
from forerun.storage.model.requests import Options
from forerun.workflows.define.definition import Body
from forerun.workflows.vm import monkeypatches
from forerun.workflows.vm.abort import Aborts
from forerun.workflows.vm.calls import Calls, StepCall, encode_as
from forerun.workflows.vm.core import BlobStore, Core, VMPhase
from forerun.workflows.vm.decisions import contrast, describe, differences
from forerun.workflows.vm.divergence import divergence, excuse_arguments
from forerun.workflows.vm.hooks import Hooks
from forerun.workflows.vm.kept import Kept
from forerun.workflows.vm.loop import Task
from forerun.workflows.vm.patches import Patches
from forerun.workflows.vm.requests import Requests
from forerun.workflows.vm.slots import Slots
from forerun.workflows.vm.state import State
from forerun.workflows.vm.suspension import Suspensions
from forerun.workflows.vm.timers import RUN_TIMEOUT, Timer, Timers

_NO_OPTIONS = Options()


class ContinueAsNew(BaseException):
    """Carries a run out of its code. Like a cancellation, `except Exception` lets it pass."""


class _Interruption(Enum):
    """Why the workflow function was cancelled."""

    CANCEL = auto()
    TIMEOUT = auto()


class VM:
    """A driver may read the attributes and parts of a VM, but changes it only through its methods."""

    def __init__(self, find_body: Callable[[], Body], blob_store: BlobStore) -> None:
        self.core = core = Core(blob_store)
        self.calls = Calls(core)
        self.timers = Timers(core)
        self.hooks = Hooks(core)
        self.suspensions = Suspensions(core)
        self.requests = Requests(core)
        self.aborts = Aborts(core)
        self.patches = Patches()
        self.state = State()
        core.parts = {
            Calls: self.calls,
            Timers: self.timers,
            Hooks: self.hooks,
            Suspensions: self.suspensions,
            Requests: self.requests,
            Aborts: self.aborts,
            Patches: self.patches,
            State: self.state,
        }
        self.kept = Kept(core)
        self.slots = Slots(core)
        core.open_step, core.loop.add_timer = self.calls.open, self.timers.add

        self.started: ev.Started | None = None
        self.options = _NO_OPTIONS
        # A cancel or a wake-up has been requested, and reaches the code once the driver logs this event.
        self.owed_events: set[type[ev.CancelDelivered | ev.Woken]] = set()

        self._find_body = find_body
        self._root: Task | None = None
        self._interruption: _Interruption | None = None
        self._is_queued = False  # Not a phase, since a retry or a fork queues a run again in any phase.
        # Counted apart from the code's own, since a replay may meet a step's attributes at another point.
        self._step_attribute_names: set[str] = set()
        self._thread: monkeypatches.ThreadState | None = None

    @property
    def phase(self) -> VMPhase:
        return self.core.phase

    @property
    def ending(self) -> ev.Ending | None:
        """The last event of the run's log, once the code has ended."""
        return self.core.ending

    @property
    def is_interrupted(self) -> bool:
        """Whether the code has been told that the run was cancelled or has timed out."""
        return self._interruption is not None

    @property
    def loaded_bytes(self) -> int:
        """The size of all the values that the code was given: a rough measure of the memory that it holds."""
        return self.core.loaded_bytes + self.core.recent_blobs.size

    # What goes in.

    def __enter__(self) -> None:
        """Makes the VM's loop the running loop of this thread."""
        self._thread = monkeypatches.enter_loop(self.core.loop)

    def __exit__(self, *exception: object) -> None:
        thread, self._thread = self._thread, None
        assert thread is not None
        monkeypatches.leave_loop(thread)

    def set_clock(self, now: float) -> None:
        """Sets the time that stamps the next decisions, and from which new timers count."""
        self.core.wall = now

    def allow(self, leeway: ev.Leeway) -> None:
        """Sets how far the code may differ from its log after an upgrade or a repair."""
        self.core.leeway = leeway

    def set_old_stretch(self, is_old: bool) -> None:
        """For a check: says whether older code wrote the next events, so that `patched` is false there."""
        self.patches.is_in_old_stretch = is_old

    def feed(self, event: ev.Event, replaying: bool = False) -> None:
        """Gives the code an event, and runs it until it is idle. Call it inside `with vm`.

        `replaying` says that the code has had this event before, so that its output is a repeat.
        After any exception, the VM can only be closed.
        """
        core, kept = self.core, self.kept
        core.replaying = replaying
        if kept.awaited:
            kept.awaited -= 1
            kept.stretch.append(event)
            return
        _HANDLERS.get(type(event), VM._check_decision)(self, event)
        loop, hooks = core.loop, self.hooks
        while core.ending is None:
            if loop.ready:
                loop.run_until_idle()
            if self._root is not None and self._root.done() and self._wind_up(self._root):
                continue
            if hooks.deliverable:
                hooks.deliver_oldest()
            elif kept.deliverable:
                kept.deliver_oldest()
            else:
                break
        if loop.fault:
            raise DefinitionError(loop.fault)

    def schedule_retry(self, event: ev.StepRetrying) -> None:
        """Starts a step's wait for its next attempt. The code sees nothing, so this needs no commit."""
        self.calls.retrying(event)

    def admit_step_attributes(self, values: dict[str, str | None]) -> None:
        """Counts attributes that a step is about to set, and raises if the run would have too many."""
        self._step_attribute_names = attribute_names_after(self._step_attribute_names, values)

    def close(self) -> None:
        """Unwinds the code. Nothing that it does from here on is logged or run."""
        core = self.core
        if core.phase is VMPhase.CLOSED:
            return
        core.phase, core.replaying = VMPhase.CLOSED, True
        core.causes.close()
        if core.loop.has_leftovers():
            with monkeypatches.muting_repeats(), self:
                for waiter in [call.waiter for call in self.calls.open_calls.values()]:
                    waiter.release()
                for pending in list(self.requests.open.values()):
                    pending.waiter.release()
                core.loop.unwind()
        # Open operations refer back to their parts. Without those cycles, the memory is free at once.
        core.detach()
        self.hooks.forget()
        self.timers.open.clear()
        self.calls.changed.clear()
        self._root = None

    # What comes out.

    def take_decisions(self) -> Iterable[ev.Decision]:
        """The events that the code has decided on and that the log lacks, for the driver to write."""
        core = self.core
        if not (decisions := core.unwritten):
            return ()
        core.unwritten = {}
        return decisions.values()

    def take_changed_calls(self) -> Iterable[StepCall]:
        """The step calls that are new, cancelled or due for a retry, for the driver to start or cancel."""
        calls = self.calls
        if not (changed := calls.changed):
            return ()
        calls.changed = {}
        return changed.values()

    def take_due_timers(self) -> Iterable[ev.TimerFired]:
        """The events to write for timers that are due. Retries that are due join the changed calls."""
        core = self.core
        if not core.agenda.times:
            return ()
        fired = []
        for position in core.agenda.pop_due(core.wall):
            if call := self.calls.open_calls.get(position):
                self.calls.end_rest(call)
            else:
                fired.append(ev.TimerFired(core.wall, position))
        return fired

    def take_blob_keys(self) -> list[str]:
        """The keys of new large values, which must be stored with the next append."""
        keys, self.core.blob_keys = self.core.blob_keys, []
        return keys

    def next_due(self) -> float:
        """When the next timer or retry is due, or infinity."""
        return self.core.agenda.first()

    def hand_over(self, ending: ev.Continued) -> ev.Continued:
        """Adds what the next log inherits: the rest of the run's timeout, and its unread messages."""
        due, left = self.core.agenda.times.get(RUN_TIMEOUT), None
        if self.options.timeout is not None:
            left = max(due[0] - self.core.wall if due else 0.0, 0.0)
        return replace(ending, timeout=left, unread=self.hooks.unread())

    def idempotency_key(self, position: str) -> str:
        """The key that every attempt of the step call at this position shares."""
        return self.core.derive("step", position)

    # One handler for each kind of event.

    def _start(self, event: ev.Started) -> None:
        self.core.fn = self._find_body()
        self.started, self.options = event, event.options
        self.core.run_id, self.core.nonce = event.run_id, event.nonce
        self.core.log_format = event.format
        self.core.scheduled_for = event.options.tick
        # asyncio keeps all tasks in one set, so hashes must differ between runs too.
        self.core.loop.made = int.from_bytes(hashlib.blake2b(event.nonce, digest_size=6).digest())
        self._is_queued = event.queued
        if not event.queued:
            self._begin(event)

    def _begin(self, event: ev.Event) -> None:
        self._is_queued = False
        if self._root is not None:  # A fork or a retry has been admitted from its queue again.
            self.core.tick(event.at)
            return
        assert self.started is not None
        self.core.tick(event.at)
        args, kwargs = self.core.load(self.started.args)
        self.core.phase = VMPhase.RUNNING
        self._root = self.core.loop.spawn(self._main(args, kwargs), "", name="workflow", context=Context())
        if self.options.timeout is not None:
            timer = Timer(self._time_out, (), Context())
            self.timers.set(timer, RUN_TIMEOUT, "timeout", self.core.wall + self.options.timeout)

    async def _main(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return await self.core.fn(*args, **kwargs)

    def _go_on(self, event: ev.Forked | ev.Retried) -> None:
        self.slots.revoke()
        self.kept.load(event)
        self.core.run_id, self.core.nonce = event.run_id, event.nonce
        self._is_queued = self.options.queue is not None
        if isinstance(event, ev.Forked):
            self.requests.renew_children()

    def _reply(self, event: ev.Replied) -> None:
        if event.position in self.hooks.claims:
            self.hooks.settle_claim(event)
        else:
            self.requests.reply(event)

    def _cancel(self, event: ev.CancelDelivered) -> None:
        self.owed_events.discard(ev.CancelDelivered)
        self.core.causes.interrupted(("", event.at))
        self.core.tick(event.at)
        self._interrupt(_Interruption.CANCEL)

    def _time_out(self) -> None:
        self._interrupt(_Interruption.TIMEOUT)

    def _interrupt(self, why: _Interruption) -> None:
        # The code is cancelled only once, so that nothing interrupts its cleanup.
        if self._root is not None and self._interruption is None:
            self._interruption = why
            self._root.cancel()

    def _request_wake(self, event: ev.WakeRequested) -> None:
        timer = self.timers.open.get(event.only)
        if not event.only:
            self.owed_events.add(ev.Woken)
        elif event.only in self.core.agenda.times and (timer is None or timer.kind == "sleep"):
            self.core.agenda.set(event.only, 0.0)  # The driver ends it as it does any wait that is due.

    def _wake(self, event: ev.Woken) -> None:
        self.owed_events.discard(ev.Woken)
        self.timers.end_sleeps(event.at)
        for call in self.calls.open_calls.values():
            self.calls.end_rest(call)

    def _count_step_attributes(self, event: ev.StepAttributesSet) -> None:
        names = self._step_attribute_names | event.values.keys()
        self._step_attribute_names = {name for name in names if event.values.get(name, "") is not None}

    def _check_decision(self, event: Any) -> None:
        key = type(event), event.position
        made = self.core.unwritten.get(key)
        differing = ["kind"] if made is None else differences(event, made, self.core.log_format)
        if differing == ["arguments"]:
            excuse_arguments(self.core, event)
        elif differing:
            raise divergence(self.core, event.position, event)
        del self.core.unwritten[key]
        if isinstance(event, ev.TimerSet):
            self.timers.restore(event)

    def _skip_if_logged(self, event: ev.MessagesRead | ev.MapProgress) -> None:
        """A replay may meet other events earlier than the live run did, and so have counted more by now."""
        made = self.core.unwritten.get(key := (type(event), event.position))
        if made is not None and replace(made, at=event.at) == event:
            del self.core.unwritten[key]

    def _check_ending(self, event: ev.Ending) -> None:
        if isinstance(event, ev.Cancelled) and self._is_queued:
            return  # The store cancels a queued run without running its code.
        if self.core.ending is None:
            raise Divergence(f"the log ends with {describe(event)}, but the code has not ended")
        if differences(event, self.core.ending, self.core.log_format):
            raise Divergence(f"the log ends with {contrast(event, self.core.ending, self.core.log_format)}")

    # Ending.

    def _wind_up(self, root: Task) -> bool:
        """Cancels tasks that outlive the workflow, and ends once their steps and children have ended."""
        if self.core.phase is VMPhase.RUNNING:
            self.core.phase = VMPhase.WINDING_UP
            for task in self.core.loop.live_tasks():
                task.cancel()
        elif not self.calls.open_calls and not self.requests.open and not self.kept.deliverable:
            self.core.ending = self._ending_of(root)
            self.core.phase = VMPhase.ENDED
        else:
            return False
        return True

    def _ending_of(self, root: Task) -> ev.Ending:
        if root.cancelled():
            blame = self.core.causes.blame(None)
            if self._interruption is not _Interruption.TIMEOUT:
                return ev.Cancelled(self.core.wall, blame)
            return ev.Failed(
                self.core.wall, capture(TimeoutError("the run took longer than its timeout")), blame
            )
        error = root.exception()
        continues = error is not None and self.core.continuation is not None and _only_continues(error)
        if (
            (error is None or continues)
            and self.core.log_format > 1
            and (forgotten := self.core.loop.unawaited.error())
        ):
            return ev.Failed(self.core.wall, capture(forgotten))
        if error is None:
            try:
                data = encode_as(
                    root.result(), "the result of the workflow", self.core.fn.__qualname__, self.core.outlines
                )
            except (UnstorableValue, LimitExceeded) as unstorable:
                return ev.Failed(self.core.wall, capture(unstorable))
            return ev.Completed(self.core.wall, self.core.shrink(data))
        if continues and self.core.continuation is not None:
            return ev.Continued(self.core.wall, self.core.continuation, None, [])
        return ev.Failed(self.core.wall, self._failure_of(error), self.core.causes.blame(error))

    def _failure_of(self, error: BaseException) -> Failure:
        """A rebuilt exception has no frames of the step that raised it, so those are put in front."""
        failure = capture(error)
        related = [error, error.__cause__, error.__context__, *getattr(error, "exceptions", ())]
        for raised, origin in reversed(self.calls.raised):
            if any(raised is each for each in related):
                joined = f"{origin.traceback}\nThe workflow got that error here:\n\n{failure.traceback}"
                return replace(failure, traceback=joined)
        return failure


def _only_continues(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split((ContinueAsNew, asyncio.CancelledError))[1] is None
    return isinstance(error, ContinueAsNew)


def _ignore(vm: VM, event: ev.Event) -> None:
    """Handles an event that only informs people who read the log."""


_HANDLERS: dict[type, Callable[[VM, Any], object]] = {
    ev.Started: VM._start,
    ev.Admitted: VM._begin,
    ev.Forked: VM._go_on,
    ev.Retried: VM._go_on,
    ev.SetAside: lambda vm, event: vm.kept.expect(event),
    ev.Patched: lambda vm, event: vm.core.unwritten.pop((ev.Patched, event.position), None),
    ev.Replied: VM._reply,
    ev.CancelDelivered: VM._cancel,
    ev.Woken: VM._wake,
    ev.MessagesRead: VM._skip_if_logged,
    ev.MapProgress: VM._skip_if_logged,
    ev.StepAttributesSet: VM._count_step_attributes,
    ev.CancelRequested: lambda vm, event: vm.owed_events.add(ev.CancelDelivered),
    ev.WakeRequested: VM._request_wake,
    ev.StepStarted: lambda vm, event: vm.calls.started(event),
    ev.StepRetrying: lambda vm, event: vm.calls.retrying(event),
    ev.StepQueued: lambda vm, event: vm.slots.queued(event),
    ev.StepAdmitted: lambda vm, event: vm.slots.admitted(event),
    ev.SlotReleased: lambda vm, event: vm.slots.released(event),
    ev.SlotsRevoked: lambda vm, event: vm.slots.revoke(),
    ev.TimerFired: lambda vm, event: vm.timers.fire(event.position, event.at),
    ev.Answered: lambda vm, event: vm.suspensions.answer(event),
    ev.Aborted: lambda vm, event: vm.aborts.raised_by_step(event),
    **dict.fromkeys(
        (ev.StepCompleted, ev.StepFailed, ev.StepCancelled), lambda vm, event: vm.calls.settle(event)
    ),
    **dict.fromkeys((ev.Message, ev.Backlog, ev.HookTaken), lambda vm, event: vm.hooks.buffer(event)),
    **dict.fromkeys((ev.Completed, ev.Failed, ev.Cancelled, ev.Continued), VM._check_ending),
    **dict.fromkeys((ev.AnswerUnused, ev.Killed, ev.Upgraded), _ignore),
}
