"""`Abort`: a signal that a workflow and its steps share."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any

from forerun.errors import InvalidInput, LimitExceeded, UnstorableValue
from forerun.storage.codec.blobs import INLINE_BYTES
from forerun.storage.codec.registry import register
from forerun.storage.codec.values import decode, encode
from forerun.storage.model import events as ev
from forerun.workflows.define.steps import running_step
from forerun.workflows.vm.calls import Calls
from forerun.workflows.vm.core import Core, current_vm
from forerun.workflows.vm.divergence import divergence
from forerun.workflows.vm.loop import Loop, logger, resolve


class Abort:
    """Made in a workflow, and passed to steps as an argument. Either side can abort it, once."""

    _announce: Callable[[bytes], object]

    def __init__(self) -> None:
        self._prepare()
        if vm := current_vm():
            self.position = vm.loop.next_position()
            self._announce = partial(vm.part(Aborts).raised, self.position)
            vm.part(Aborts).add(self)

    @classmethod
    def view(cls, position: str, announce: Callable[[bytes], object], reason: bytes | None) -> "Abort":
        """A step's side of the signal. `announce` hears when the step aborts it."""
        abort = cls.__new__(cls)
        abort._prepare()
        abort.position, abort._announce = position, announce
        if reason is not None:
            abort.trip(reason)
        return abort

    def _prepare(self) -> None:
        self.aborted = False
        self.reason: Any = None
        self.position = ""
        self._announce = lambda reason: None
        self._callbacks: list[Callable[[Any], object]] = []
        self._lock = threading.Lock()

    def abort(self, reason: Any = None) -> None:
        """Aborts the signal for the workflow and all its steps. Only the first reason counts."""
        if not self.aborted:
            data = encode(reason)
            if len(data) > INLINE_BYTES:
                raise LimitExceeded(
                    f"an abort's reason is {len(data)} bytes, and the limit is {INLINE_BYTES}"
                )
            self._announce(data)
            self.trip(data)

    def on_abort(self, callback: Callable[[Any], object]) -> None:
        """Calls `callback(reason)` when it is aborted, or now if it has been."""
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise InvalidInput(f"on_abort takes a plain `def`: got {callback!r}. A task can await `.wait()`")
        with self._lock:
            if not self.aborted:
                self._callbacks.append(callback)
                return
        callback(self.reason)

    async def wait(self) -> Any:
        """Returns the reason, once it is aborted."""
        loop = asyncio.get_running_loop()
        aborted = loop.create_future()
        schedule: Callable[..., object] = (
            loop.call_soon if isinstance(loop, Loop) else loop.call_soon_threadsafe
        )

        def wake(reason: Any) -> None:
            schedule(resolve, aborted, reason)

        self.on_abort(wake)
        try:
            return await aborted
        finally:
            with self._lock:
                if wake in self._callbacks:
                    self._callbacks.remove(wake)

    def trip(self, reason: bytes) -> None:
        """Applies an abort on this side only: sets the reason and calls the callbacks."""
        value = decode(reason, importing=True)
        with self._lock:
            if self.aborted:
                return
            self.aborted, self.reason = True, value
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            try:
                callback(value)
            except Exception:
                logger.exception("a callback of an Abort raised")


class Aborts:
    """The `Abort`s that one run's code has made, and the reasons of those that are aborted."""

    def __init__(self, vm: Core) -> None:
        self._vm = vm
        self.made: dict[str, Abort] = {}
        self.reasons: dict[str, bytes] = {}

    @property
    def open(self) -> int:
        """How many have not been aborted."""
        return len(self.made) - len(self.reasons)

    def add(self, abort: Abort) -> None:
        self.made[abort.position] = abort

    def raised(self, position: str, reason: bytes) -> None:
        self.reasons[position] = reason
        self._vm.decide(ev.AbortRaised(self._vm.wall, position, reason))

    def raised_by_step(self, event: ev.Aborted) -> None:
        if event.position not in self.made:
            raise divergence(self._vm, event.position, "an Abort")
        if event.position not in self.reasons:
            self.reasons[event.position] = event.reason
            self._vm.tick(event.at)
            self._vm.loop.call_soon(self.made[event.position].trip, event.reason, context=Context())


def _dump(abort: Abort) -> list[str]:
    # An Abort is stored as its position, which in another run would mean nothing, or another Abort.
    vm = current_vm()
    if not abort.position or not (vm.part(Calls).encoding if vm else running_step.get()):
        raise UnstorableValue(
            "only an Abort that was made in a workflow can be passed on, and only to its steps"
        )
    return [abort.position]


def _load(stored: list[str]) -> Abort:
    (position,) = stored
    if (vm := current_vm()) and position in vm.part(Aborts).made:
        return vm.part(Aborts).made[position]
    if running := running_step.get():
        view: Abort = running.signal(position)
        return view
    return Abort.view("", lambda reason: None, None)


register(Abort, "Abort", _dump, _load)
