"""A remote step, inside its Ray task.

The body runs as it would inline: on a loop that lasts as long as the process, or on a thread. The main thread
keeps in touch with the run actor, and a quick body that only returns a value never has to call it.
"""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from functools import cache, lru_cache, partial
from queue import Empty, SimpleQueue
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError

from forerun.actors.cluster import memory, worker
from forerun.actors.cluster.address import Address
from forerun.actors.run import code, parcels
from forerun.actors.run.step_mail import (
    AbortedHere,
    Checkpointed,
    Emitted,
    Ending,
    News,
    Order,
    StepFailed,
    Write,
)
from forerun.actors.telemetry import notices, switch
from forerun.checks import attribute_names_after
from forerun.errors import EngineError, FatalError
from forerun.storage.codec.exceptions import Failure, capture
from forerun.storage.codec.values import decode
from forerun.storage.model.notices import Notice
from forerun.workflows.code import snapshot
from forerun.workflows.define.definition import under_decorators
from forerun.workflows.define.steps import Step, StepInfo, running_step
from forerun.workflows.failover.classify import asked_delay, is_terminal
from forerun.workflows.holder.bodies import Body, BodyExecutor
from forerun.workflows.holder.body_loop import BodyLoop
from forerun.workflows.vm import monkeypatches
from forerun.workflows.vm.abort import Abort

QUIET_SECONDS = 0.1  # a body that lasts longer is reported as begun
_TICK_SECONDS = 0.05  # Ray's interrupt doesn't wake a thread that waits
_OUTBOX_BYTES = 1 << 20
_WRITE_OVERHEAD = 64
_FLUSH_SECONDS = 1.0
_last_args: list[bytes] = []  # The next task may have the same large values, and then needn't fetch them.

SpanContext = tuple[dict[str, str], dict[str, str] | None]  # the `OTEL_*` variables, and the step's span


def run_step(order: Order, args: bytes | parcels.Parcel, trace: SpanContext | None) -> Ending:
    memory.expose()
    worker.become(order.address, order.environment)
    tracing = switch.start(trace[0]) if trace else None
    body = _RemoteBody(order, args)
    if tracing and trace:
        body.context.run(tracing.attach, trace[1])
    # The run actor withdraws a task that it hasn't heard from. If that has begun, Ray interrupts it.
    before = signal.signal(signal.SIGINT, lambda *_: body.interrupt())
    try:
        ending = body.run()
    finally:
        if tracing:  # Ray may end this process as soon as it is idle
            tracing.flush(_FLUSH_SECONDS)
        signal.signal(signal.SIGINT, before)
    if isinstance(ending.result, Failure):
        info = order.info
        notice = Notice(info.run_id, f"{order.name} failed", failure=ending.result, step_id=info.step_id)
        raise StepFailed(notices.as_task_error(notice, encrypted=bool(order.address.keys)), ending)
    return ending


def run_gpu_step(order: Order, args: bytes | parcels.Parcel, trace: SpanContext | None) -> Ending:
    """Apart from `run_step`, since Ray keeps `max_calls` by function."""
    return run_step(order, args, trace)


@cache
def _executor() -> BodyExecutor:
    return BodyExecutor(BodyLoop())


@lru_cache(maxsize=1)
def _install(version: str) -> None:
    me = worker.current()
    assert me is not None
    monkeypatches.apply_for_good()
    try:
        code.install(me, version)
    finally:
        me.access.close()  # Few steps use the store, and a cluster can have very many such workers.


@lru_cache(maxsize=256)
def _holder(address: Address, name: str) -> Any:
    return address.actor(name)


class _RemoteBody(Body):
    """The body of a remote attempt, and its `RunningStep`."""

    outlines = True

    def __init__(self, order: Order, args: bytes | parcels.Parcel) -> None:
        self._args = parcels.opened(args)
        _last_args[:] = [self._args]
        load = partial(decode, self._args, importing=True)
        # The function is known only once the run's code is installed.
        super().__init__(f"the step {order.name}", NotImplemented, order.is_async, load, Context())
        self.context.run(running_step.set, self)
        self.trace: Any = None
        self.ahead, self.in_handler = order.ahead, order.in_handler
        self.inherited = order.checkpoint
        self._order = order
        self._main_thread_calls: SimpleQueue[Callable[[], object]] = SimpleQueue()  # for the main thread
        self._result: bytes | parcels.Parcel | Failure | None = None
        self._wait: float | None = None
        self._over = False
        self._listening = False
        self._signals: dict[str, Abort] = {}
        self._attribute_names: set[str] = set()
        self._lock = threading.Lock()  # It guards the next four fields.
        self._outbox: list[Write] = []
        self._outbox_bytes = 0
        self._on_room: list[Future[None]] = []
        self._on_commit: list[Future[None]] = []
        self._batches = 0
        self._sending = False

    # For the body, on any thread.

    def info(self) -> StepInfo:
        return self._order.info

    async def emit(self, stream: str, value: bytes) -> None:
        if room := self._write(Emitted(stream, value), len(value)):
            await asyncio.wrap_future(room)
        else:
            await asyncio.sleep(0)  # This lets a cancellation in.

    def set_attributes(self, values: dict[str, str | None]) -> None:
        self._attribute_names = attribute_names_after(self._attribute_names, values)
        self._write(values, 0)

    def checkpoint(self, value: bytes) -> Future[None]:
        if (committed := self._write(Checkpointed(value), len(value))) is None:
            raise EngineError(f"this attempt of {self.label} is over, so it can't save a checkpoint")
        return committed

    def committed(self) -> Future[None]:
        def hear(stored: bool | None) -> None:
            done.set_result(None) if stored else _give_up()

        done = Future[None]()
        done.set_running_or_notify_cancel()
        self._ask(hear, "step_committed")
        return done

    def signal(self, position: str) -> Abort:
        if position not in self._signals:
            view = self._signals[position] = Abort.view(position, partial(self._announce, position), None)
            answer: Future[bytes | None] = Future()
            self._ask(answer.set_result, "step_signal", position)
            if (reason := answer.result()) is not None:
                view.trip(reason)
        return self._signals[position]

    def _announce(self, position: str, reason: bytes) -> None:
        self._write(AbortedHere(position, reason), len(reason))

    def _write(self, write: Write, size: int) -> Future[None] | None:
        """Returns what the body must wait for: a checkpoint's commit, or room in a full outbox."""
        with self._lock:
            outbox = self._outbox
            if self._over:
                return None
            if not outbox:
                self._main_thread_calls.put(self._send)
            elif isinstance(write, dict) and isinstance(outbox[-1], dict):
                outbox[-1] = outbox[-1] | write
                return None
            outbox.append(write)
            self._outbox_bytes += size + _WRITE_OVERHEAD
            if isinstance(write, Checkpointed):
                self._on_commit.append(committed := Future[None]())
                committed.set_running_or_notify_cancel()
                return committed
            if self._outbox_bytes <= _OUTBOX_BYTES or not isinstance(write, Emitted):
                return None
            self._on_room.append(room := Future[None]())
            return room

    def ended(self, outcome: bytes | BaseException) -> None:
        if isinstance(outcome, bytes):
            self._result = parcels.from_task(outcome, self._args)
        elif isinstance(outcome, Exception):
            self.final = self.final or isinstance(outcome, FatalError) or is_terminal(outcome)
            self._result, self._wait = capture(outcome), asked_delay(outcome, time.time())
        self._over = True
        self._main_thread_calls.put(lambda: None)

    # On the main thread.

    def run(self) -> Ending:
        order = self._order
        try:
            _install(order.version)
            found = under_decorators(snapshot.resolve(order.reference), Step)
        except Exception as error:
            self.ended(error)
        else:
            if order.reports_at_once:
                self._listen()
            self.fn = found.fn if isinstance(found, Step) else found
            _executor().start(self)
        began = time.monotonic()
        while not self._over or self._sending:
            with suppress(Empty):
                self._main_thread_calls.get(timeout=_TICK_SECONDS)()
            if not self._listening and not self._over and time.monotonic() - began > QUIET_SECONDS:
                self._listen()
        return Ending(self._result, self.final, self._wait, self.trace, self._take()[0])

    def interrupt(self) -> None:
        # A signal handler calls this, and so it may take no lock.
        self._main_thread_calls.put(partial(_executor().cancel, self))

    def _listen(self, known: News | None = None) -> None:
        self._listening = True
        node = ray.get_runtime_context().get_node_id()
        self._ask(self._hear, "step_news", known or News(False, {}), node, os.getpid())

    def _hear(self, news: News | None) -> None:
        if news is None:
            _give_up()
            return
        for position, reason in news.reasons.items():
            _executor().inbox.post(self._signals[position].trip, reason)
        if news.cancelling:
            self.interrupt()
        self._listen(news)

    def _send(self) -> None:
        """One batch is under way at a time, which keeps the order and makes the next one larger."""
        if not self._sending and not self._over and self._outbox:
            batch, on_commit = self._take()
            self._sending = True
            self._batches += 1
            self._ask(partial(self._sent, on_commit), "step_writes", self._batches, batch)

    def _sent(self, on_commit: list[Future[None]], stored: bool | None) -> None:
        for committed in on_commit:
            committed.set_result(None) if stored else _give_up()
        self._sending = False
        self._send()

    def _take(self) -> tuple[list[Write], list[Future[None]]]:
        with self._lock:
            batch, waiting, on_commit = self._outbox, self._on_room, self._on_commit
            self._outbox, self._outbox_bytes, self._on_room, self._on_commit = [], 0, [], []
        for room in waiting:
            if room.set_running_or_notify_cancel():
                room.set_result(None)
        return batch, on_commit

    def _ask(self, then: Callable[[Any], object], method: str, *args: object) -> None:
        """Calls the run actor until it answers, and gives the answer to `then` on the main thread."""

        def answered(answer: Future[Any]) -> None:
            try:
                value = answer.result()
            except ActorUnavailableError:  # The actor is unreachable, but not known to be dead.
                time.sleep(_TICK_SECONDS)
                self._ask(then, method, *args)
            except RayError:
                _give_up()
            else:
                then(value)

        order = self._order
        try:
            call = getattr(_holder(order.address, order.holder), method).remote(order.number, *args)
        except ValueError:
            _give_up()
        call.future().add_done_callback(lambda answer: self._main_thread_calls.put(partial(answered, answer)))


def _give_up() -> None:
    """Nobody waits for this attempt, and the run's next holder may be repeating it."""
    os._exit(1)


_REMOTE = ray.remote(max_retries=0)(run_step)
_REMOTE_ONCE = ray.remote(max_retries=0, max_calls=1)(run_gpu_step)


def remote_function(needs: dict[str, float]) -> Any:
    """A process keeps its GPU memory and its first choice of device, so it serves only one such step."""
    return _REMOTE_ONCE if needs.get("GPU") else _REMOTE
