"""A deterministic asyncio event loop. It has real tasks and futures, no I/O, and no clock of its own."""

import asyncio
import hashlib
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context
from types import FrameType, NoneType
from typing import Any, NoReturn, Protocol

from msgspec import Struct

from forerun.errors import DefinitionError
from forerun.workflows.vm.cancel_scopes import CancelRounds, is_next_round
from forerun.workflows.vm.unawaited import Unawaited

logger = logging.getLogger("forerun")
running_loop = asyncio._get_running_loop

_LONGEST_PATH = 100
_UNWIND_ROUNDS = 100
_FEW = 8  # So many tasks and generators may stay listed once they have ended.
# Collecting a task that won't end would run its `finally` blocks inside whatever is running at the time.
_abandoned: list[object] = []
_OUTSIDER = (
    "A step, a thread or another run woke this workflow through an Event, Future, Queue or lock that they "
    "share. A replay can't repeat that. Return the value from the step, or use `fr.Abort` or a hook"
)

Draws = tuple[str, dict[Any, Any]] | None  # a position, and what `draws.py` keeps of the draws made there


class _ThisThread(threading.local):
    # The VM's loop that is running here. Before Python 3.12, asking asyncio costs a system call.
    loop: "Loop | None" = None


this_thread = _ThisThread()


class Future(asyncio.Future[Any]):
    """Hashes by when it was made and not by address, so that sets of them iterate the same way each time."""

    __slots__ = ("__hash__",)  # Each is given a built-in by `Loop.number`, which is quicker than a method.
    _loop: "Loop"

    def set_result(self, result: Any, /) -> None:
        self._loop.check_caller()
        super().set_result(result)

    def set_exception(self, exception: Any, /) -> None:
        self._loop.check_caller()
        super().set_exception(exception)


class Task(asyncio.Task[Any]):
    """A task that hashes by creation order, and counts its operations to give each a position."""

    __slots__ = ("__hash__",)
    _loop: "Loop"
    path: str
    operations = 0
    draws: Draws = None
    parent: "Task | None" = None
    spawn_site = 0  # a hash of the calls that led to its creation, in its parent and further up

    def cancel(self, msg: Any = None) -> bool:
        if not self.done():
            self._loop.check_caller()
            self._loop.unawaited.excuse_held_by(self)
        return super().cancel(msg)


class Waiter(Future):
    """The future that a durable operation awaits.

    Its owner is told of a cancellation at once, and can defer it (`held_back`) until the work has stopped.
    """

    on_cancel: Callable[[], bool]  # returns True to keep the awaiting task waiting until `release`
    held_back = False
    message: Any = None
    # Only the VM settles it, so the caller needs no check.
    set_result, set_exception = asyncio.Future.set_result, asyncio.Future.set_exception

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        if self.held_back or self.on_cancel():
            self.held_back, self.message = True, msg
            return True
        return super().cancel(msg)

    def release(self) -> None:
        """Lets the cancellation reach the awaiting task."""
        super().cancel(self.message)


class Handle(Struct, eq=False, weakref=True):
    """A scheduled callback. It is a lighter form of `asyncio.Handle`."""

    callback: Callable[..., object] | None
    args: tuple[Any, ...]
    context: Context

    def cancel(self) -> None:
        self.callback = None

    def cancelled(self) -> bool:
        return self.callback is None


def refusal(what: str) -> DefinitionError:
    return DefinitionError(f"A workflow can't use {what}, as a replay would differ. Do that in a step.")


def _refuse(what: str) -> Any:
    def refused(*args: object, **kwargs: object) -> NoReturn:
        raise refusal(what)

    return refused


class LoopOwner(Protocol):
    """What a loop needs of the VM that it belongs to."""

    run_id: str
    now: float
    replaying: bool


class _NoOwner:
    """Owns a closed loop, so that errors which are reported as its tasks are collected stay silent."""

    run_id, now, replaying = "", 0.0, True


def after_close(*args: object) -> NoReturn:
    """Takes the place of a callback into a VM once that VM is closed."""
    raise DefinitionError("this belongs to a workflow run that is no longer in memory")


class Loop(asyncio.AbstractEventLoop):
    """Runs a workflow's tasks in a repeatable order, and gives each operation its position."""

    def __init__(self, owner: LoopOwner) -> None:
        self.owner = owner
        self.add_timer: Callable[..., Handle] = after_close  # The VM connects this to its timers.
        self.unawaited = Unawaited()
        self.made = 0
        self.ready: deque[Handle] = deque()
        self.path, self.operations = "c.", 0  # These give positions to callbacks that run in no task.
        self.draws: Draws = None
        self._tasks: list[Task] = []
        self.generators: list[Any] = []
        self._tidy_at = _FEW
        self._rounds: CancelRounds | None = None
        self.fault = ""  # Why the code's state can no longer be trusted to match its log.

    def run_until_idle(self) -> None:
        ready = self.ready
        while ready:
            handle = ready.popleft()
            if handle.callback is not None:
                try:
                    handle.context.run(handle.callback, *handle.args)
                except SystemExit:
                    pass  # The task has already stored it as its exception.
                except KeyboardInterrupt:
                    if threading.current_thread() is threading.main_thread():
                        raise  # On other threads it can't be a Ctrl-C, and is treated like SystemExit.
                except BaseException as error:  # It must not stop the thread that other runs share.
                    self.call_exception_handler({"message": "a callback raised", "exception": error})
                if self._rounds and self._rounds.put_off:
                    self._rounds.resume_after(handle.callback, ready)
        if self._rounds:
            self._rounds.waits.clear()
        if len(self._tasks) + len(self.generators) > self._tidy_at:
            self._tidy()

    def check_caller(self) -> None:
        """Refuses a change to the code's tasks or futures that doesn't come from the code or its VM."""
        if (caller := this_thread.loop) is not self and not isinstance(self.owner, _NoOwner):
            self.note_outsider()
            if caller is None:  # One run's mistake must not change another's outcome.
                raise DefinitionError(_OUTSIDER)

    def note_outsider(self) -> None:
        self.fault = _OUTSIDER

    def scope(self) -> "Task | Loop":
        """What counts the running code's operations."""
        task = asyncio.current_task(self)
        return task if isinstance(task, Task) else self

    def coming_position(self) -> str:
        """What `next_position` will give."""
        scope = self.scope()
        return f"{scope.path}{scope.operations + 1}"

    def next_position(self) -> str:
        """The identity of a new operation: its task's path in the spawn tree, and that task's count."""
        return _next_position(self.scope())

    def number(self, made: Any) -> None:
        """Gives a new task or future its hash."""
        self.made = order = self.made + 1
        made.__hash__ = order.__index__

    def spawn(self, coro: Any, path: str, **options: Any) -> Task:
        task = Task.__new__(Task)
        self.number(task)
        task.path = path
        # A step may have replaced `asyncio.Task` since, as nest_asyncio does.
        Task.__init__(task, coro, loop=self, **options)
        self._tasks.append(task)
        return task

    def waiter(self, on_cancel: Callable[[], bool]) -> Waiter:
        waiter = Waiter(loop=self)
        self.number(waiter)
        waiter.on_cancel = on_cancel
        return waiter

    def live_tasks(self) -> list[Task]:
        return [task for task in self._tasks if not task.done()]

    def has_leftovers(self) -> bool:
        return bool(self.generators or self.live_tasks())

    def unwind(self) -> None:
        """Cancels every task and closes every async generator. Meanwhile no durable operation completes."""
        for _ in range(_UNWIND_ROUNDS):
            self._tidy()
            if not self._tasks:
                if not (idle := [each for each in self.generators if not each.ag_running]):
                    break
                for generator in idle:
                    self.spawn(_close(generator), "")
                self.run_until_idle()
            for task in self._tasks:
                task.cancel()
            self.run_until_idle()
        self._tidy()
        _abandoned.extend(self._tasks + self.generators)

    def detach(self) -> None:
        """Drops the references that form cycles, so that the VM is freed without the garbage collector."""
        self.unawaited.close()
        self.owner, self.add_timer = _NoOwner(), after_close
        self._tasks.clear()
        self.ready.clear()
        self._rounds = None

    def _tidy(self) -> None:
        self._tasks = self.live_tasks()
        self.generators[:] = [each for each in self.generators if each.ag_frame is not None]
        self._tidy_at = _FEW + 2 * (len(self._tasks) + len(self.generators))

    # What asyncio asks of a loop.

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        if this_thread.loop is not self:
            self.check_caller()
        handle = Handle(callback, args, copy_context() if context is None else context)
        if context is None and is_next_round(callback):
            self._rounds = self._rounds or CancelRounds()
            self._rounds.add(handle)
        else:
            self.ready.append(handle)
        return handle

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        """Libraries call this from the loop's own thread too, when they can't tell where they are."""
        return self.call_soon(callback, *args, context=context)

    def call_later(self, delay: float, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        return self.add_timer(delay, callback, args, context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        return self.call_later(when - self.owner.now, callback, *args, context=context)

    def time(self) -> float:
        return self.owner.now

    def create_future(self) -> Future:
        future = Future(loop=self)
        self.number(future)
        return future

    def create_task(self, coro: Any, *, name: Any = None, context: Any = None, **unused: Any) -> Task:
        if (site := _site_within(scope := self.scope())) is None:
            coro.close()
            raise RuntimeError("a finalizer can't start a task in a workflow, as a replay may not run it")
        position = _next_position(scope)
        if len(position) > _LONGEST_PATH:
            position = "h" + hashlib.blake2b(position.encode(), digest_size=8).hexdigest()
        task = self.spawn(coro, position + ".", name=name or position, context=context)
        if isinstance(scope, Task):
            task.parent, task.spawn_site = scope, site
        return task

    # Every task or future asks, and these answer without a frame.
    get_task_factory, get_debug = NoneType, bool

    def is_running(self) -> bool:
        return this_thread.loop is self

    def is_closed(self) -> bool:
        return False

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self.owner.replaying:
            logger.error(
                "run %s: %s", self.owner.run_id, context["message"], exc_info=context.get("exception")
            )

    run_in_executor = _refuse("threads (an HTTP client does, and so an agent that isn't durable)")
    getaddrinfo = getnameinfo = create_connection = create_server = _refuse("the network")
    create_unix_connection = create_datagram_endpoint = sock_connect = _refuse("the network")
    add_reader = add_writer = connect_read_pipe = connect_write_pipe = _refuse("sockets or pipes")
    subprocess_exec = subprocess_shell = _refuse("processes")
    add_signal_handler = _refuse("signals")


def _next_position(scope: Task | Loop) -> str:
    scope.operations += 1
    return f"{scope.path}{scope.operations}"


def _site_within(scope: Task | Loop) -> int | None:
    """Tells one place in the running task's code from another. `causes.py` recognises loops by it.

    None within a `__del__`, which may run here only because a step has let go of its object by now.
    """
    site, outermost = [0], None
    if isinstance(scope, Task):
        site, outermost = [scope.spawn_site], getattr(scope.get_coro(), "cr_frame", None)
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if (code := frame.f_code).co_name == "__del__":
            return None
        site.append(id(code))
        site.append(frame.f_lasti)
        frame = None if frame is outermost else frame.f_back
    return hash(tuple(site))


async def _close(generator: Any) -> None:
    await generator.aclose()


def resolve(future: asyncio.Future[Any], value: Any = None) -> None:
    """Sets a result, unless whoever waited for it has given up."""
    if not future.done():
        future.set_result(value)
