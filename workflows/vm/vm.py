"""The VM: one run's code on a deterministic loop. Feed it an event, and it runs to the next boundary.

It reads no clock and writes nothing. What the code decides gathers in `unwritten` and `calls.stirred`.
"""

import asyncio
import hashlib
from collections.abc import Callable
from contextvars import Context
from typing import Any, Protocol

from msgspec.structs import replace

from forerun.errors import Divergence, LimitExceeded, UnstorableValue
from forerun.storage.codec import blobs
from forerun.storage.codec.exceptions import Failure, capture, rebuild
from forerun.storage.codec.values import decode
from forerun.storage.model import events as ev
from forerun.storage.model.requests import Options, Outcome, Start
from forerun.workflows.define.definition import Body, defined
from forerun.workflows.vm.abort import Aborts
from forerun.workflows.vm.agenda import Agenda
from forerun.workflows.vm.calls import Calls, encode_as
from forerun.workflows.vm.causes import Causes
from forerun.workflows.vm.decisions import contrast, describe, differences
from forerun.workflows.vm.hooks import Hooks
from forerun.workflows.vm.kept import Kept
from forerun.workflows.vm.loop import Loop, Task
from forerun.workflows.vm.marks import changed_arguments, digest_of_call
from forerun.workflows.vm.output import muting_repeats
from forerun.workflows.vm.patches import Patches
from forerun.workflows.vm.requests import Errands
from forerun.workflows.vm.suspension import Suspensions
from forerun.workflows.vm.timers import RUN_TIMEOUT, Timer, Timers
from forerun.workflows.vm.unawaited import Unawaited

_NO_OPTIONS = Options()
_NO_LEEWAY = ev.Leeway()


class Shelf(Protocol):
    """Where large values are put and found."""

    def keep(self, key: str, data: bytes) -> None: ...

    def fetch(self, key: str) -> bytes: ...


class ContinueAsNew(BaseException):
    """Carries a run out of its code. Like a cancellation, `except Exception` lets it pass."""


class VM:
    def __init__(self, find_body: Callable[[], Body], shelf: Shelf) -> None:
        self._find_body = find_body
        self.fn: Body
        self.shelf = shelf
        self.loop = Loop(self)  # type: ignore[abstract]  # it lacks what a workflow may not use
        self.agenda = Agenda()  # timers and retries, by position
        self.calls = Calls(self)
        self.timers = Timers(self)
        self.hooks = Hooks(self)
        self.suspensions = Suspensions()
        self.errands = Errands(self)
        self.aborts = Aborts(self)
        self.unawaited = Unawaited()
        self.causes = Causes(self.loop)
        self.kept = Kept(self)
        self.patches = Patches()

        self.run_id = ""
        self.nonce = b""
        self.options = _NO_OPTIONS
        self.started: ev.Started | None = None
        self.log_format = 1  # a log that began under an older format keeps that format's rules
        self.leeway = _NO_LEEWAY
        self.now = 0.0  # the code's clock, which moves when an event is delivered to it
        self.wall = 0.0  # the holder's clock, which only stamps decisions
        self.replaying = False
        self.closed = False
        self.loaded_bytes = 0  # a rough measure of the memory that the code may hold

        self.unwritten: dict[tuple[type, str], ev.Decision] = {}
        self.excused: dict[str, ev.Event] = {}  # logged calls whose arguments the leeway lets differ
        self.blob_keys: list[str] = []
        # Counted apart: the code can't know what a step has set, since a replay may meet that elsewhere.
        self.attribute_names: set[str] = set()
        self.step_attribute_names: set[str] = set()
        self.cancel_requested = False
        self.wake_requested = False
        self.continuation: bytes | None = None
        self.ending: ev.Ending | None = None

        self._root: Task | None = None
        self._queued = False
        self._interrupted = False
        self._timed_out = False
        self._leftovers_cancelled = False

    def feed(self, event: ev.Event) -> None:
        """Call inside `with vm.loop`. After any exception, the VM is good only for `close`."""
        kept = self.kept
        if kept.awaited:
            kept.awaited -= 1
            kept.stretch.append(event)
            return
        _HANDLERS.get(type(event), VM._check_decision)(self, event)
        loop, hooks = self.loop, self.hooks
        while self.ending is None:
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

    def close(self) -> None:
        """Unwinds the code. Nothing that it does from here on is logged or run."""
        if self.closed:
            return
        self.closed = self.replaying = True
        self.causes.close()
        if self.loop.has_leftovers():
            with muting_repeats(), self.loop:
                for waiter in [call.waiter for call in self.calls.open_calls.values()]:
                    waiter.release()
                for errand in list(self.errands.open.values()):
                    errand.waiter.release()
                self.loop.unwind()
        self.unawaited.close()
        # Each part refers back to the VM. Without those cycles, its memory is free at once.
        self.loop.forget_tasks()
        del self.loop, self.calls, self.timers, self.hooks, self.errands, self.aborts, self._root
        del self.causes, self.kept

    # For the durable operations.

    def decide(self, decision: ev.Decision) -> None:
        self.unwritten[type(decision), decision.position] = decision

    def tick(self, at: float) -> None:
        if at > self.now:
            self.now = at

    def derive(self, purpose: str, position: str) -> str:
        """32 hex digits that belong to this position of this log, and that nobody can guess."""
        nonce, kept = self.nonce, self.kept
        if kept.earlier and purpose == "step":
            position = kept.keys.get(position, position)
        elif kept.earlier and purpose != "child" and (earlier := kept.earlier_at(position)):
            nonce = earlier.nonce
        return hashlib.blake2b(f"{purpose}/{position}".encode(), key=nonce, digest_size=16).hexdigest()

    def shrink(self, data: bytes) -> bytes:
        return blobs.shrink(data, self._keep)

    def expand(self, data: bytes) -> bytes:
        data = blobs.expand(data, self.shelf.fetch)
        self.loaded_bytes += len(data)
        return data

    def load(self, data: bytes) -> Any:
        return decode(self.expand(data), importing=True)

    def check_readable(self, outcome: Outcome) -> None:
        """Raises here, where it stalls the run, what would else be raised in the code."""
        if outcome.status == "completed":
            decode(outcome.value, importing=True)
        elif outcome.failure:
            rebuild(outcome.failure, importing=True)

    def excuse_arguments(self, logged: ev.StepEvent | ev.Decision) -> None:
        """Raises, unless an upgrade has let the code make this call with other arguments."""
        if logged.at > self.leeway.other_arguments_until:
            raise self.divergence(logged.position, logged)
        self.excused[logged.position] = logged

    def divergence(self, position: str, logged: ev.Event | str, more: str = "") -> Divergence:
        made: list[ev.Event] = [each for each in self.unwritten.values() if each.position == position]
        if call := self.calls.open_calls.get(position):
            made.append(ev.StepEvent(self.wall, position, call.step.name, call.digest, call.failed + 1))
        made.sort(key=lambda each: type(each) is not type(logged))
        if made and not isinstance(logged, str):
            sides = contrast(logged, made[0], self.log_format, self._changed_arguments(logged, made[0]))
        else:
            ended = f"ended already, with {describe(self.ending)}" if self.ending else "nothing"
            in_log = logged if isinstance(logged, str) else describe(logged)
            sides = f"{in_log}, but the code has {describe(made[0]) if made else ended}"
        return Divergence(f"at position {position} the log has {sides}{more}")

    def _changed_arguments(self, logged: ev.Event, made: ev.Event) -> str:
        match logged, made:
            case ev.StepEvent(digest=digest), ev.StepEvent(position=position):
                call = self.calls.open_calls[position]
                return changed_arguments(digest, call.args.encoded(), call.step.fn)
            case ev.Requested(request=Start() as old), ev.Requested(request=Start() as new):
                return changed_arguments(digest_of_call(old.args), new.args, defined.get(new.workflow))
        return ""

    def time_left(self) -> float | None:
        due = self.agenda.times.get(RUN_TIMEOUT)
        return None if self.options.timeout is None else max(due[0] - self.wall if due else 0.0, 0.0)

    def _keep(self, key: str, data: bytes) -> None:
        if not self.closed:
            self.blob_keys.append(key)
            self.shelf.keep(key, data)

    # Events.

    def _start(self, event: ev.Started) -> None:
        self.fn = self._find_body()
        self.started, self.run_id, self.nonce, self.options = event, event.run_id, event.nonce, event.options
        self.log_format = event.format
        # asyncio keeps all tasks in one set, so hashes must differ between runs too.
        self.loop.made = int.from_bytes(hashlib.blake2b(event.nonce, digest_size=6).digest())
        self._queued = event.queued
        if not event.queued:
            self._begin(event)

    def _begin(self, event: ev.Event) -> None:
        self._queued = False
        if self._root is not None:  # a fork or a retry, which has waited in its queue again
            self.tick(event.at)
            return
        assert self.started is not None
        args, kwargs = self.load(self.started.args)
        self.tick(event.at)
        self._root = self.loop.spawn(self._main(args, kwargs), "", name="workflow", context=Context())
        if self.options.timeout is not None:
            timer = Timer(self._time_out, (), Context())
            self.timers.set(timer, RUN_TIMEOUT, "timeout", self.wall + self.options.timeout)

    async def _main(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return await self.fn(*args, **kwargs)

    def _go_on(self, event: ev.Forked | ev.Retried) -> None:
        self.kept.load(event)
        self.run_id, self.nonce = event.run_id, event.nonce
        self._queued = self.options.queue is not None
        if isinstance(event, ev.Forked):
            self.errands.renew_children()

    def _reply(self, event: ev.Replied) -> None:
        if event.position in self.hooks.claims:
            self.hooks.judge(event)
        else:
            self.errands.reply(event)

    def _cancel(self, event: ev.CancelDelivered) -> None:
        self.cancel_requested = False
        self.causes.interrupted(("", event.at))
        self.tick(event.at)
        self._interrupt()

    def _time_out(self) -> None:
        self._timed_out = not self._interrupted
        self._interrupt()

    def _interrupt(self) -> None:
        # Only once, so that nothing interrupts the compensation.
        if self._root is not None and not self._interrupted:
            self._interrupted = True
            self._root.cancel()

    def _wake(self, event: ev.Woken) -> None:
        self.wake_requested = False
        self.timers.end_sleeps(event.at)
        for call in self.calls.open_calls.values():
            self.calls.end_rest(call)

    def _count_step_attributes(self, event: ev.StepAttributesSet) -> None:
        names = self.step_attribute_names | event.values.keys()
        self.step_attribute_names = {name for name in names if event.values.get(name, "") is not None}

    def _check_decision(self, event: Any) -> None:
        key = type(event), event.position
        made = self.unwritten.get(key)
        differing = ["kind"] if made is None else differences(event, made, self.log_format)
        if differing == ["arguments"]:
            self.excuse_arguments(event)
        elif differing:
            raise self.divergence(event.position, event)
        del self.unwritten[key]
        if isinstance(event, ev.TimerSet):
            self.timers.restore(event)

    def _skip_if_logged(self, event: ev.MessagesRead) -> None:
        """A replay may meet messages earlier than the live run did, and so have read more by now."""
        made = self.unwritten.get(key := (type(event), event.position))
        if isinstance(made, ev.MessagesRead) and made.count == event.count:
            del self.unwritten[key]

    def _check_ending(self, event: ev.Ending) -> None:
        if isinstance(event, ev.Cancelled) and self._queued:
            return  # the store ends a queued run, without its code
        if self.ending is None:
            raise Divergence(f"the log ends with {describe(event)}, but the code has not ended")
        if differences(event, self.ending, self.log_format):
            raise Divergence(f"the log ends with {contrast(event, self.ending, self.log_format)}")

    # Ending.

    def _wind_up(self, root: Task) -> bool:
        """Cancels tasks that outlive the workflow, and ends once their steps and children have ended."""
        if not self._leftovers_cancelled:
            self._leftovers_cancelled = True
            for task in self.loop.live_tasks():
                task.cancel()
        elif not self.calls.open_calls and not self.errands.open and not self.kept.deliverable:
            self.ending = self._ending_of(root)
        else:
            return False
        return True

    def _ending_of(self, root: Task) -> ev.Ending:
        if root.cancelled():
            blame = self.causes.blame(None)
            if not self._timed_out:
                return ev.Cancelled(self.wall, blame)
            return ev.Failed(self.wall, capture(TimeoutError("the run took longer than its timeout")), blame)
        error = root.exception()
        continues = error is not None and self.continuation is not None and _only_continues(error)
        if (error is None or continues) and self.log_format > 1 and (forgotten := self.unawaited.error()):
            return ev.Failed(self.wall, capture(forgotten))
        if error is None:
            try:
                data = encode_as(root.result(), "the result of the workflow", self.fn.__qualname__)
            except (UnstorableValue, LimitExceeded) as unstorable:
                return ev.Failed(self.wall, capture(unstorable))
            return ev.Completed(self.wall, self.shrink(data))
        if continues and self.continuation is not None:
            return ev.Continued(self.wall, self.shrink(self.continuation), None, [])
        return ev.Failed(self.wall, self._failure_of(error), self.causes.blame(error))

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
    """The event is there for those who read the log."""


_HANDLERS: dict[type, Callable[[VM, Any], object]] = {
    ev.Started: VM._start,
    ev.Admitted: VM._begin,
    ev.Forked: VM._go_on,
    ev.Retried: VM._go_on,
    ev.SetAside: lambda vm, event: setattr(vm.kept, "awaited", event.count),
    ev.Patched: lambda vm, event: vm.unwritten.pop((ev.Patched, event.position), None),
    ev.Replied: VM._reply,
    ev.CancelDelivered: VM._cancel,
    ev.Woken: VM._wake,
    ev.MessagesRead: VM._skip_if_logged,
    ev.StepAttributesSet: VM._count_step_attributes,
    ev.CancelRequested: lambda vm, event: setattr(vm, "cancel_requested", True),
    ev.WakeRequested: lambda vm, event: setattr(vm, "wake_requested", True),
    ev.StepStarted: lambda vm, event: vm.calls.started(event),
    ev.StepRetrying: lambda vm, event: vm.calls.retrying(event),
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
