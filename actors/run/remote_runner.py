"""Runs the steps that ask for resources as Ray tasks, and the rest inline."""

import asyncio
import itertools
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import ray
from ray.exceptions import (
    RayError,
    RayTaskError,
    RuntimeEnvSetupError,
    TaskCancelledError,
    TaskUnschedulableError,
)

from forerun.actors.cluster import memory, nodes
from forerun.actors.cluster.address import Address
from forerun.actors.cluster.environment import Environment, merged
from forerun.actors.cluster.spawn import resource_options
from forerun.actors.run import parcels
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
from forerun.actors.run.step_worker import remote_function
from forerun.actors.telemetry import markers
from forerun.actors.telemetry.callers import trace_headers
from forerun.actors.telemetry.monitor import Monitor
from forerun.errors import (
    DefinitionError,
    EngineError,
    LimitExceeded,
    StepCrashed,
    StepError,
    UnreadableValue,
)
from forerun.storage.codec.exceptions import Failure, rebuild
from forerun.storage.model import events as ev
from forerun.workflows.code import snapshot
from forerun.workflows.define.steps import Step, not_importable
from forerun.workflows.holder.attempts import Attempt
from forerun.workflows.holder.bodies import Phase
from forerun.workflows.holder.body_loop import BodyLoop
from forerun.workflows.holder.runner import GRACE_SECONDS, Execution, InlineRunner
from forerun.workflows.vm.loop import resolve

_LOOK_SECONDS = 1.0


class RemoteTraceback(Exception):
    """Carries the task's own traceback into the one that is logged."""


class RemoteTask:
    """The run actor's side of one attempt's task."""

    def __init__(self, execution: Execution) -> None:
        self.execution = execution
        self.attempt = execution.attempt
        self.ref: Any = None
        self.driver: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._reasons: dict[str, bytes] = {}  # of the `Abort`s that its body has, by position
        self.begun = False  # False also for a body that has only just begun
        self.process = "", 0  # Its node and id are known once it has begun.
        self.ended = False
        self.unmet = False  # the log says that no node fits
        self.refusal: LimitExceeded | None = None
        self._changed = asyncio.Event()
        self._batches = 0
        self._writing: asyncio.Task[None] | None = None
        self._timers: list[asyncio.TimerHandle] = []

    async def news(self, known: News, node: str, pid: int) -> News | None:
        """The task's long poll. The first tells that the body has begun."""
        if not self.begun:
            self.begun, self.process = True, (node, pid)
            if (timeout := self.attempt.call.step.timeout) is not None:
                self._timers.append(self._loop.call_later(timeout, self._time_out))
        while not self.ended:
            cancelling = self.execution.cancelling or self.execution.timed_out
            if (news := News(cancelling, dict(self._reasons))) != known:
                return news
            self._changed.clear()
            await self._changed.wait()
        return None

    async def signal(self, position: str) -> bytes | None:
        def on_abort(reason: bytes) -> None:
            self._reasons[position] = reason
            self._changed.set()

        self.attempt.listen(position, on_abort)
        return self._reasons.get(position)

    async def committed(self) -> bool:
        verdict: asyncio.Future[bool] = self._loop.create_future()
        self.attempt.when_committed(lambda stored: resolve(verdict, stored))
        return await verdict

    async def writes(self, batch: int, writes: list[Write]) -> bool:
        """Returns once there is room for more, and any checkpoint is committed. A batch may come twice.

        False says that the attempt has been replaced.
        """
        if batch > self._batches:
            self._batches, self._writing = batch, asyncio.create_task(self.write(writes))
        assert self._writing is not None
        try:
            await self._writing
        except EngineError:
            return False
        return True

    async def write(self, writes: list[Write]) -> None:
        for write in writes:
            if isinstance(write, Emitted):
                await self.execution.emit(*write)
            elif isinstance(write, Checkpointed):
                await asyncio.wrap_future(self.execution.checkpoint(write.value))
            elif isinstance(write, AbortedHere):
                self.execution.announce_abort(*write)
            else:
                try:
                    self.execution.set_attributes(write)
                except LimitExceeded as error:  # The task can't count what other steps have set.
                    self.refusal = error

    def cancel(self) -> None:
        self.execution.cancelling = True
        if self.ended:
            return
        if not self.attempt.live:  # The hold is gone, so nobody waits for the body.
            self._stop()
        elif not self.begun:
            self._cancel_in_ray(force=False)
        self._changed.set()

    def end(self) -> None:
        self.ended = True
        self._changed.set()
        for timer in self._timers:
            timer.cancel()

    def note_unmet(self, unmet: bool) -> None:
        attempt = self.attempt
        if unmet != self.unmet and attempt.live:
            self.unmet = unmet
            attempt.attempts.log_start(attempt)  # Otherwise the plain start could be logged after this one.
            attempt.hold.write(ev.StepStarted(*attempt.head(), _needs(attempt.call.step) if unmet else None))

    def _time_out(self) -> None:
        self.execution.timed_out = True
        self._stop()
        self._changed.set()

    def _stop(self) -> None:
        """Ends the task's process, once an async body has had time to unwind."""
        if self.begun and self.attempt.call.step.is_async:
            self._timers.append(self._loop.call_later(GRACE_SECONDS, self._kill))
        else:
            self._kill()

    def _kill(self) -> None:
        self._cancel_in_ray(force=True)
        # Ray drops a cancel while an earlier one is under way.
        self._timers.append(self._loop.call_later(_LOOK_SECONDS, self._kill))

    def _cancel_in_ray(self, force: bool) -> None:
        if self.ref is not None:
            ray.cancel(self.ref, force=force, recursive=False)


class RemoteRunner(InlineRunner):
    """An `InlineRunner` that submits a Ray task for each step with resources or a runtime_env."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        body_loop: BodyLoop,
        address: Address,
        environment: Environment,
        holder: str,
        version: str,
        monitor: Monitor,
    ) -> None:
        super().__init__(loop, body_loop)
        self._monitor, self._tracing = monitor, monitor.tracing
        self._address, self._environment, self._holder, self._version = address, environment, holder, version
        self.remote: dict[int, RemoteTask] = {}
        self._by_attempt: dict[Attempt, RemoteTask] = {}
        self._numbers = itertools.count()
        self._names = markers.ration_of_names()
        self._looking: asyncio.Task[None] | None = None

    def launch(self, execution: Execution) -> None:
        if self._tracing:
            self._tracing.step_began(execution.attempt, execution.context)
        if execution.attempt.call.step.remote is None:
            super().launch(execution)
            return
        execution.phase = Phase.ON_THREAD  # Ray may begin it at any moment, so it can't be withdrawn.
        number = next(self._numbers)
        task = self.remote[number] = self._by_attempt[execution.attempt] = RemoteTask(execution)
        task.driver = self.loop.create_task(self._run_task(task, number), context=execution.context)
        if self._looking is None or self._looking.done():
            self._looking = self.loop.create_task(self._look_for_nodes())

    def cancel(self, attempt: Attempt) -> None:
        if task := self._by_attempt.get(attempt):
            task.cancel()
        else:
            super().cancel(attempt)

    def release(self, execution: Execution, outcome: bytes | BaseException) -> None:
        super().release(execution, outcome)
        self._monitor.attempt_ended(execution.attempt)
        if self._tracing:
            self._tracing.step_ended(execution.attempt, None if isinstance(outcome, bytes) else outcome)

    async def _run_task(self, task: RemoteTask, number: int) -> None:
        execution = task.execution
        outcome: bytes | BaseException
        try:
            try:
                ending = await self._ending(task, number, task.attempt.call.step)
            finally:
                task.end()
            execution.trace, execution.final, execution.wait = ending.trace, ending.final, ending.wait
            await task.write(ending.writes)
            if isinstance(ending.result, bytes | parcels.Parcel):
                outcome = task.refusal or parcels.opened(ending.result)
            elif ending.result is not None:
                outcome = _rebuilt(ending.result)
            elif execution.cancelling or execution.timed_out:
                outcome = asyncio.CancelledError()
            else:
                outcome = StepError(f"{execution.label} was cancelled through Ray")
        except (Exception, asyncio.CancelledError) as error:
            outcome = error
        del self.remote[number], self._by_attempt[task.attempt]
        execution.ended(outcome)  # This queues behind the writes.

    async def _ending(self, task: RemoteTask, number: int, step: Step[Any, Any]) -> Ending:
        while not task.execution.cancelling:
            task.ref = self._submit(task.execution, number, step)
            try:
                ending: Ending = await asyncio.wrap_future(task.ref.future())
            except TaskUnschedulableError:  # The autoscaler knows no such node, until it is told of one.
                await asyncio.sleep(_LOOK_SECONDS)
            except RuntimeEnvSetupError as error:
                raise EngineError(
                    f"the runtime_env of the step {step.name} can't be set up: {error}"
                ) from None
            except RayError as error:
                if isinstance(error, RayTaskError) and isinstance(error.cause, StepFailed):
                    return error.cause.ending
                if isinstance(error, TaskCancelledError) and task.execution.cancelling:
                    break
                was_ended = task.execution.timed_out or task.execution.cancelling
                cause = "" if was_ended else await memory.cause_of_death(error, *task.process)
                raise StepCrashed(
                    f"the process that ran the step {step.name} died: {cause or error}"
                ) from None
            else:
                return ending
        raise asyncio.CancelledError

    def _submit(self, execution: Execution, number: int, step: Step[Any, Any]) -> Any:
        address, version, attempt = self._address, self._version, execution.attempt
        try:
            workers = f"{address.engine} {version} {self._environment.id}"
            reference, function, configure = _prepared(step, workers)
            # The last attempt's error is the step's, and can say why its process died only if that is known.
            reports_at_once = step.timeout is not None or attempt.number >= step.retry.attempts
            what = reference, step.name, step.is_async, reports_at_once
            order = Order(
                address,
                self._environment,
                self._holder,
                number,
                version,
                *what,
                attempt.ahead,
                attempt.info(),
                execution.inherited,
                execution.in_handler,
            )
            trace = (self._tracing.settings, trace_headers()) if self._tracing else None
            if self._names.take():
                where = attempt.hold.run_id, attempt.call.position, f"try {attempt.number}"
                function = configure(name=markers.step_task_name(step.name, *where))
            return function.remote(order, parcels.for_task(attempt.call.args.encoded()), trace)
        except DefinitionError:
            execution.final = True
            raise
        except (ValueError, TypeError) as error:
            execution.final = True
            raise DefinitionError(
                f"Ray refuses the resources or the runtime_env of the step {step.name}: {error}"
            ) from None

    async def _look_for_nodes(self) -> None:
        """Logs which tasks fit no node, for readers of the store."""
        while self.remote:
            await asyncio.sleep(_LOOK_SECONDS)
            if all(task.begun and not task.unmet for task in self.remote.values()):
                continue
            alive = await asyncio.to_thread(nodes.alive)
            steps = {task.attempt.call.step for task in self.remote.values()}
            unmet = {step for step in steps if not nodes.any_fits(alive, _needs(step))}
            for task in self.remote.values():
                task.note_unmet(not task.begun and not task.ended and task.attempt.call.step in unmet)


def _needs(step: Step[Any, Any]) -> dict[str, float]:
    return (step.remote or {}).get("needs") or {}


@lru_cache(maxsize=1024)
def _prepared(step: Step[Any, Any], workers: str) -> tuple[str, Any, Callable[..., Any]]:
    """The step's reference, its task with all options set, and what makes that task under another name."""
    reference = snapshot.reference(step.fn)
    try:
        found = snapshot.resolve(reference)
    except (DefinitionError, ImportError):
        found = None
    if (found.fn if isinstance(found, Step) else found) is not step.fn:
        raise not_importable(step.name)
    # Ray reuses a process only for the same runtime_env, so this keeps versions and environments apart.
    environment = merged((step.remote or {})["runtime_env"] or {}, {"env_vars": {"FORERUN_WORKER": workers}})
    needs = _needs(step) or {"CPU": 1}  # Otherwise every concurrent call would start a process.
    options = {"runtime_env": environment, "enable_task_events": True}
    configure = partial(remote_function(needs).options, **options, **resource_options(needs))
    return reference, configure(name=step.name), configure


def _rebuilt(failure: Failure) -> BaseException:
    try:
        error = rebuild(failure, importing=True)
    except UnreadableValue:  # Its class may exist only in the step's runtime_env.
        error = StepError(f"{failure.kind}: {failure.message}")
    innermost = error
    while innermost.__cause__:
        innermost = innermost.__cause__
    # A context is printed in the traceback and, unlike a cause, is not passed on to the workflow.
    innermost.__context__ = RemoteTraceback(f"in the step's Ray task\n{failure.traceback}")
    return error
