"""The steps that a run's code has called and that have no outcome yet."""

from collections import deque
from contextvars import copy_context
from functools import partial
from typing import Any

from forerun import checks
from forerun.errors import LimitExceeded, UnstorableValue
from forerun.storage.codec.exceptions import Failure, rebuild
from forerun.storage.codec.outlines import PART_BYTES, Outline
from forerun.storage.codec.values import encode, encode_flat_call
from forerun.storage.model import events as ev
from forerun.workflows.define.queueing import key_hash
from forerun.workflows.define.steps import Step
from forerun.workflows.vm.arguments import Arguments
from forerun.workflows.vm.core import Core
from forerun.workflows.vm.digests import argument_checksums, differs_harmlessly, digest, overall_hash
from forerun.workflows.vm.divergence import divergence, excuse_arguments
from forerun.workflows.vm.loop import Waiter
from forerun.workflows.vm.shared_arguments import SharedArguments


def encode_as(value: Any, what: str, name: str, outline: bool = False) -> bytes:
    """Encodes a value. An error's message begins with `what` and `name`, to say whose value it was."""
    try:
        return encode(value, outline)
    except (UnstorableValue, LimitExceeded) as error:
        raise type(error)(f"{what} {name}: {error}") from None


class StepCall:
    """One call of a step by a workflow, from the `await` until the code gets its outcome."""

    __slots__ = (
        "_checksums",
        "args",
        "calls",
        "context",
        "failed",
        "key_hash",
        "overall_hash",
        "position",
        "resting",
        "started",
        "step",
        "waiter",
    )

    def __init__(
        self, calls: "Calls", position: str, step: Step[Any, Any], args: bytes, receiver: object
    ) -> None:
        self.calls = calls
        self.position = position
        self.step = step
        self.args = Arguments(args, receiver)
        self.context = copy_context()  # Each inline attempt starts with a copy of the caller's variables.
        self.overall_hash = digest(args)
        # Only new events need these, and most replayed calls get none.
        self._checksums = None if calls.vm.replaying else argument_checksums(args)
        self.failed = 0
        self.started = False  # Whether the log says that the current attempt has started.
        self.resting = False  # Whether it is waiting out the delay before a retry.
        self.waiter: Waiter
        self.key_hash: str  # It is set only if the step has a queue.

    @property
    def digest(self) -> bytes:
        """What the call's events hold in place of its arguments."""
        if self._checksums is None:
            self._checksums = argument_checksums(self.args.encoded())
        return self.overall_hash + self._checksums

    def mark_changed(self) -> bool:
        """Puts the call among those that the driver takes next.

        This also handles a cancellation, where True keeps the awaiting task waiting until the body has ended.
        """
        self.calls.changed[self.position] = self
        return not self.calls.vm.closed


class Calls:
    """One run's open step calls. It applies the log's step events to them."""

    def __init__(self, vm: Core) -> None:
        self.vm = vm
        self.open_calls: dict[str, StepCall] = vm.open_calls
        self.changed: dict[str, StepCall] = {}
        self.count = 0
        self.encoding = False  # True while a step's arguments are encoded. Only they may hold an `Abort`.
        self.raised: deque[tuple[BaseException, Failure]] = deque(maxlen=16)
        self._shared: SharedArguments | None = None  # Only a run that has passed a large argument has one.

    def open(self, step: Step[Any, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Waiter:
        """Begins a call, and returns the future of its outcome."""
        vm = self.vm
        self.count += 1
        if self.count > checks.STEPS:
            raise LimitExceeded(f"a run can have {checks.STEPS:,} steps. Call continue_as_new before that")
        if step.queue:
            key = step.queue_key(*args, **kwargs) if step.queue_key else None
            hashed = key_hash(key, f"the queue_key of the step {step.name}")
        data, receiver = encode_flat_call(args, kwargs), None
        if data is None:
            data, receiver = self._encode(step, args, kwargs)
        position = vm.loop.next_position()
        call = StepCall(self, position, step, data, receiver)
        self.open_calls[position] = self.changed[position] = call
        waiter = call.waiter = vm.loop.waiter(call.mark_changed)
        if step.queue:
            call.key_hash = hashed
        if vm.causes.is_tracing:
            vm.causes.opened(position)
        if vm.earlier:
            vm.match_kept(call)
        return waiter

    def _encode(
        self, step: Step[Any, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[bytes, object]:
        """A call's encoded arguments, and its `self` if that is left out of them."""
        vm, self.encoding, receiver = self.vm, True, None
        try:
            data = self._encode_arguments(step, list(args), kwargs)
        except UnstorableValue:
            if step.remote or not (args and step.is_method_of(args[0])):
                raise
            # A `self` that holds a client can't be copied, so the body gets the object itself.
            receiver = args[0]
            data = self._encode_arguments(step, [None, *args[1:]], kwargs)
        finally:
            self.encoding = False
        if type(data) is Outline:
            vm.recent_blobs.add(data)
        return data, receiver

    def _encode_arguments(self, step: Step[Any, Any], args: list[Any], kwargs: dict[str, Any]) -> bytes:
        what, outlines = "the arguments of the step", self.vm.outlines
        if self._shared:
            self._shared.begin_call(self.vm.loop, step)
            return self._shared.encode(
                partial(encode_as, what=what, name=step.name, outline=True), args, kwargs
            )
        data = encode_as([args, kwargs], what, step.name, outlines)
        if len(data) < PART_BYTES or not outlines:
            return data
        self._shared = SharedArguments()
        self._shared.begin_call(self.vm.loop, step)
        return self._shared.set_apart(data, args, kwargs)

    def any_started(self) -> bool:
        return any(call.started for call in self.open_calls.values())

    def started(self, event: ev.StepStarted) -> None:
        call = self._find(event)
        call.started, call.resting = True, False
        self.vm.agenda.discard(call.position)

    def retrying(self, event: ev.StepRetrying) -> None:
        call = self._find(event)
        call.failed, call.started, call.resting = event.attempt, False, True
        self.vm.agenda.set(call.position, event.retry_at)

    def end_rest(self, call: StepCall) -> None:
        """Ends a call's wait between attempts, so that the driver starts the next one."""
        if call.resting:
            call.resting = False
            self.vm.agenda.discard(call.position)
            call.mark_changed()

    def settle(self, event: ev.StepOutcome, call: StepCall | None = None) -> None:
        """Gives the code a step's outcome. A kept result names its `call`, which may have moved."""
        vm, call = self.vm, call or self._find(event)
        waiter, causes = call.waiter, vm.causes
        if causes.is_tracing:
            mark = event.position, event.at
            causes.ended(call.position, mark, event.name, call.step.speculative, call.overall_hash)
            if waiter.held_back and type(event) is not ev.StepCompleted:
                causes.cut_short(call.position, mark)
        if waiter.held_back:
            # The code cancelled the call, so it gets the cancellation even if the step has just succeeded.
            waiter.release()
        elif type(event) is ev.StepCompleted:
            waiter.set_result(vm.load(event.value))
        elif type(event) is ev.StepFailed:
            error = self.raise_again(event.failure)
            causes.failed(call.position, (event.position, event.at), event.name, error, call.overall_hash)
            waiter.set_exception(error)
        else:
            raise divergence(vm, event.position, f"a cancellation of the step {event.name}")
        del self.open_calls[call.position], call.waiter
        self.changed.pop(call.position, None)
        if call.resting:
            vm.agenda.discard(call.position)
        vm.tick(event.at)

    def raise_again(self, failure: Failure) -> BaseException:
        """Rebuilds a step's exception, and remembers its traceback in case it ends the run."""
        error = rebuild(failure, importing=True)
        self.raised.append((error, failure))
        return error

    def _find(self, event: ev.StepEvent) -> StepCall:
        call = self.open_calls.get(event.position)
        if call is None or call.step.name != event.name:
            raise divergence(self.vm, event.position, event)
        is_same = call.overall_hash == overall_hash(event.digest)
        if not (is_same or differs_harmlessly(event.digest, call.args.encoded(), call.step.fn)):
            excuse_arguments(self.vm, event)
        return call
