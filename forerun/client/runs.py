"""Run handles."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from msgspec.structs import replace

from forerun import checks
from forerun.actors.cluster.address import Address, log_name
from forerun.client import repair, sending, waking
from forerun.client.operations import (
    Exchange,
    GenerationOf,
    Method,
    Operation,
    accepted,
    ask,
    call_store,
    deadline_after,
    function,
    load_if_large,
    outside_workflow,
)
from forerun.client.repair import WorkflowCode
from forerun.client.sending import Verdict
from forerun.client.setup import Client, ClientConfig, Mode, check_count, config_of, current, mode_for
from forerun.client.streams import Chunk, Stream
from forerun.client.transport.in_workflow import InWorkflow
from forerun.errors import (
    EngineError,
    NotFound,
    RunCancelled,
    RunEnded,
    RunFailed,
    RunStalled,
    StoreUnavailable,
    WaitTimeout,
)
from forerun.storage.admin import browse, erasure, queries
from forerun.storage.admin.lease import live_lease
from forerun.storage.codec.exceptions import rebuild
from forerun.storage.codec.registry import register
from forerun.storage.codec.values import decode
from forerun.storage.log import commands, same_start
from forerun.storage.model import requests as rq
from forerun.storage.model.events import AnyEvent
from forerun.storage.model.info import RunInfo, info_of
from forerun.storage.model.rows import Shard, Status, slot_of
from forerun.views.steps import StepRecord, steps_of
from forerun.workflows.define.definition import under_decorators
from forerun.workflows.define.retry import Duration
from forerun.workflows.vm.suspension import Suspension

if TYPE_CHECKING:
    from ray.actor import ActorHandle

R = TypeVar("R")


class Run(Generic[R]):
    """A handle on a run. It can be pickled, stored, and passed to steps, Ray tasks and actors."""

    def __init__(self, id: str, address: Address | None = None) -> None:
        self.id = id
        self._address = address
        self._config: ClientConfig | None = None  # It is set if the handle came from another process.

    def __getstate__(self) -> dict[str, Any]:
        config = self._config or config_of(self._address)
        return {"id": self.id, "_address": config and config.address, "_config": config}

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def _mode(self) -> Mode:
        return mode_for(self._config or self._address)

    @Method
    def status(self) -> Operation[Status]:
        """Its status now, as the store has it. This starts no engine."""
        return (yield from call_store(self._mode, queries.get_run, self.id)).status

    @Method
    def info(self) -> Operation[RunInfo]:
        """Its workflow, version, parent, status and times, as the store has them now."""
        if isinstance(mode := self._mode, InWorkflow):
            return RunInfo(**decode((yield from ask(mode, rq.Describe(self.id))).value))
        return info_of((yield from call_store(mode, queries.get_run, self.id)))

    @Method
    def result(self, timeout: Duration | None = None) -> Operation[R]:
        """The workflow's value. Raises `RunFailed`, `RunCancelled` or `RunStalled` if there is none."""
        mode, deadline = self._mode, deadline_after(timeout)
        request: rq.Wait = rq.AwaitResult(self.id)
        if isinstance(mode, Client):
            request = rq.AwaitEnd(self.id, (yield from _generation(mode, self.id, deadline)))
        outcome = yield from self._wait(request, deadline)
        result: R = yield from result_of(self._mode, self.id, outcome)
        return result

    @Method
    def send(self, name: str, value: Any, key: str | None = None) -> Operation[Verdict]:
        """Sends to the run's hook of that name. It is kept even if the hook doesn't exist yet.

        Raises `InvalidInput` if an open hook's type refuses it. Returns a verdict, as `answer` does.
        """
        return (yield from sending.send(self._mode, sending.addressed(self.id, name), value, key))

    @Method
    def call(
        self, name: str, value: Any, key: str | None = None, timeout: Duration | None = None
    ) -> Operation[Any]:
        """Sends to a hook that has a reply type, and returns the reply. A repeated key returns the same one.

        Raises `RunEnded` if no reply will come.
        """
        mode, to = self._mode, sending.addressed(self.id, name)
        outcome = yield from sending.call(mode, to, value, key, deadline_after(timeout))
        return (yield from result_of(mode, self.id, outcome))

    @Method
    def state(self) -> Operation[Any]:
        """The latest committed value that it gave to `set_state`, or None. This starts no engine."""
        data = yield from call_store(self._mode, queries.state, self.id)
        return None if data is None else decode(data)

    @Method
    def unread(self) -> Operation[list[tuple[str, Any]]]:
        """The hook's name and the value of each message that it has not read, oldest first."""
        found = []
        for message in (yield from call_store(self._mode, queries.unread_messages, self.id)):
            found.append((message.name, decode((yield from load_if_large(self._mode, message.value)))))
        return found

    @Method
    def suspensions(self) -> Operation[list[Suspension]]:
        """Its open suspensions, oldest first. Pass one's id to `answer`."""
        rows = yield from call_store(self._mode, queries.open_suspensions, self.id)
        return [Suspension.of(row.wait) for row in rows]

    @Method
    def next_suspension(self, timeout: Duration | None = None) -> Operation[Suspension]:
        """The oldest open suspension, once there is one."""
        deadline = deadline_after(timeout)
        while True:
            outcome = yield from self._wait(rq.AwaitSuspension(self.id), deadline)
            if outcome.status != "ok":
                yield from result_of(self._mode, self.id, outcome)
                raise RunEnded(f"the run {self.id!r} has completed, so it won't suspend again")
            for row in (yield from call_store(self._mode, queries.open_suspensions, self.id, 1)):
                return Suspension.of(row.wait)

    @Method
    def answer(self, suspension_id: str, value: Any) -> Operation[Verdict]:
        """Raises `AnswerRefused` unless the value fits the suspension's schema or type.

        Returns "accepted", or "pending" if it is stored and awaits a validator that can't run for now.
        """
        return (yield from sending.answer(self._mode, self.id, suspension_id, value))

    @Method
    def wake_up(self, only: str | None = None) -> Operation[None]:
        """Ends its sleeps and retry delays now, and not its timeouts. A stalled run is tried again.

        `only` is the id of the one sleep or step whose wait is to end, or "stall" to end none.
        """
        yield from waking.wake(self._mode, self.id, only)

    @Method
    def cancel(self) -> Operation[None]:
        """Raises `CancelledError` in the workflow, once."""
        yield from ask(self._mode, rq.Cancel(self.id))

    @Method
    def kill(self) -> Operation[None]:
        """Ends it at once, running no more of its code."""
        yield from ask(self._mode, rq.Kill(self.id))

    @Method
    def delete(self) -> Operation[None]:
        """Erases it and its descendants for good. Raises `RunConflict` unless all of them have ended."""
        yield from call_store(self._mode, erasure.delete, self.id)

    @Method
    def set_attributes(self, /, **values: str | None) -> Operation[None]:
        """Sets attributes by which `list_runs` can find it. None removes one."""
        checks.check_attributes(values)
        yield from ask(self._mode, rq.SetAttributes(self.id, values))

    @Method
    def attributes(self) -> Operation[dict[str, str]]:
        """Its searchable attributes."""
        return (yield from call_store(self._mode, queries.attributes, self.id))

    @Method
    def history(self) -> Operation[list[AnyEvent]]:
        """The events of its log, in order. `forerun.testing.replay` can check code against them."""
        return (yield from call_store(self._mode, queries.history, self.id))

    @Method
    def steps(self) -> Operation[list[StepRecord]]:
        """A record of each step that its log has, in the order that they started."""
        return steps_of((yield from call_store(self._mode, queries.history, self.id)))

    @Method
    def retry(self, force: bool = False) -> Operation[None]:
        """A failed or cancelled run goes on under its own id and keys. Any other run stays as it is.

        Only what failed or never ran is run, also in its children. Unless forced, it raises `RepairRefused`
        if completed steps followed from the failure, as a compensation does.
        """
        yield from repair.retry(self._mode, self.id, force)

    @Method
    def fork(
        self,
        from_step: str | None = None,
        *,
        workflow: WorkflowCode | None = None,
        id: str | None = None,
        force: bool = False,
    ) -> Operation["Run[R]"]:
        """A new run that goes on from that step. With none, it keeps and refuses what `retry` does."""
        workflow = under_decorators(workflow)
        return Run(
            (yield from repair.fork(self._mode, self.id, from_step, workflow, id, force)), self._address
        )

    @Method
    def upgrade(self, workflow: WorkflowCode, check_arguments: bool = True) -> Operation[None]:
        """Moves an unfinished run and its unfinished children to that code, or raises `Divergence`.

        Without `check_arguments`, the code may pass other arguments to steps and children that have ended.
        """
        yield from repair.upgrade(self._mode, self.id, under_decorators(workflow), check_arguments)

    @Method
    def actor(self) -> Operation["ActorHandle[Any] | None"]:
        """The Ray actor that holds it, or None if none does."""
        client = outside_workflow(self._mode)
        run = yield from call_store(client, queries.get_run, self.id)
        if not run.held or run.holder is None or not client.transport.uses_ray:
            return None
        address: Address = yield lambda: _engine_address(self._address, start=False)
        try:
            return address.actor(run.holder)  # type: ignore[no-any-return]
        except ValueError:
            return None

    @Method
    def stream(
        self, name: str = "default", start: int | Literal["now"] = 0, timeout: Duration | None = None
    ) -> Operation[Stream[Chunk]]:
        """The stream's chunks, live, until the run ends. `timeout` bounds each wait for the next.

        With `start="now"` it has what is committed after this call, which then reads the store.
        """
        name, resumes = checks.check_name(name, "a stream's name"), start not in (0, "now")
        if start == "now":
            start = (yield from call_store(self._mode, queries.get_run, self.id)).streams.get(name, 0)
        check_count(start, "start", least=0)
        return Stream(self.id, name, start, timeout, lambda: self._mode, self._wait, resumes)

    def _wait(self, request: rq.Wait, deadline: float | None) -> Operation[rq.Outcome]:
        if outcomes := (yield Exchange(self._mode, (request,), deadline)):
            return accepted(outcomes[0])
        run = yield from call_store(self._mode, queries.get_run, self.id)
        if isinstance(request, rq.AwaitEnd):
            run = yield from call_store(self._mode, browse.run_of, self.id, request.generation)
        if outcome := commands.awaited(run, request):
            return outcome
        detail = f" for {run.detail}" if run.status in ("waiting", "suspended") else ""
        raise WaitTimeout(f"the run {self.id!r} is still {run.status}{detail}")


register(Run, "Run", lambda run: run.id, Run)


def ask_to_start(mode: Mode, request: rq.Start) -> Operation[rq.Outcome]:
    """A start that repeats a run's own, with its dicts in another order, is made again as the run's was."""
    (outcome,) = yield Exchange(mode, (request,))
    if outcome.status == "refused" and same_start.is_reordering(outcome.value, request.args):
        outcome = yield from ask(mode, replace(request, args=outcome.value))
    return accepted(outcome)


def ask_to_join(client: Client, request: rq.Start) -> Operation[rq.Outcome]:
    """Starts and waits, where start-or-send may have made the same start, and passed the id on since."""
    generation = 0
    with suppress(NotFound):
        generation = yield from _generation(client, request.run_id, None)
    if not generation:
        return (yield from ask_to_start(client, request))
    yield from ask_to_start(client, replace(request, wait=False))
    return (yield from ask(client, rq.AwaitEnd(request.run_id, generation)))


def _generation(client: Client, run_id: str, deadline: float | None) -> Operation[int]:
    """Which run has the id now. Like the wait that follows, this outlasts an outage of the store."""
    checks.check_name(run_id, "a run's id")  # A bad one would fail the read for all the waits that share it.
    while True:
        try:
            generation: int = yield GenerationOf(client, run_id)
            return generation
        except StoreUnavailable:
            if deadline is not None and time.monotonic() >= deadline:
                raise


def result_of(mode: Mode, run_id: str, outcome: rq.Outcome) -> Operation[Any]:
    """The value of a run that has ended or stalled with this outcome. Raises if it has none."""
    in_workflow = isinstance(mode, InWorkflow)
    if isinstance(mode, Client):
        mode.before_result()
    if outcome.status == "completed":
        return decode((yield from load_if_large(mode, outcome.value)), importing=in_workflow)
    if outcome.status == "stalled":
        raise RunStalled(f"the run {run_id!r} is stalled: {outcome.reason}")
    if (failure := outcome.failure) is None:
        raise _explained(
            mode, outcome, RunCancelled(f"the run {run_id!r} was {outcome.reason or 'cancelled'}")
        )
    error = RunFailed(f"the run {run_id!r} failed: {failure.kind}: {failure.message}")
    error.cause, error.traceback = rebuild(failure, importing=in_workflow), failure.traceback
    error.add_note(failure.traceback.rstrip())
    raise _explained(mode, outcome, error, error.cause) from error.cause


def _explained(mode: Mode, outcome: rq.Outcome, error: Exception, *others: BaseException) -> Exception:
    """If a workflow ends with one of these errors, a retry must know which of its calls to make again."""
    if isinstance(mode, InWorkflow):
        mode.vm.causes.explain(outcome, error, *others)
    return error


@function
def send(token: str, value: Any, key: str | None = None) -> Operation[Verdict]:
    """Sends to the hook that holds `token`, and gives a verdict as `Run.send` does."""
    to = rq.Send("", "", checks.check_name(token, "a hook's token"), b"", "")
    return (yield from sending.send(mode_for(), to, value, key))


@function
def get_run(id: str) -> Operation[Run[Any]]:
    """A handle on the run with this id. Outside a workflow, it raises `NotFound` if there is none."""
    checks.check_name(id, "a run's id")
    if isinstance(mode := mode_for(), Client):
        yield from call_store(mode, queries.get_run, id)
    return Run(id, mode.address)


@function
def log_actor(run_id: str) -> Operation["ActorHandle[Any]"]:
    """The log actor that looks after this run."""
    checks.check_name(run_id, "a run's id")
    address: Address = yield lambda: _engine_address(None, start=True)
    return address.actor(log_name(Shard(0, address.shards).owning(slot_of(run_id))))  # type: ignore[no-any-return]


def _engine_address(address: Address | None, start: bool) -> Address:
    transport = (client := current(address)).transport
    if transport.ensure_engine(start=False) or start:
        transport.ensure_engine()
    if (address := transport.address).engine:
        return address
    # The client has no link while a log actor restarts, but Ray still knows the engine's actors.
    lease = client.access.call(live_lease)
    if lease and (found := address.with_engine(lease.engine, lease.shards)):
        return found
    raise EngineError("the engine's actors are not on a Ray that this program has joined")
