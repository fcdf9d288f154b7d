"""Run handles, and finding runs."""

from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_args

from msgspec.structs import replace

from forerun import checks
from forerun.actors.cluster.address import Address, log_name
from forerun.client import repair, sending
from forerun.client.operations import (
    Asking,
    Call,
    Method,
    Operation,
    accepted,
    ask,
    deadline_after,
    function,
    outside_workflow,
    read,
    read_or,
    unshelve,
)
from forerun.client.sending import Verdict
from forerun.client.setup import Client, Origin, check_count, client_for, current, origin_of
from forerun.client.steps import StepRecord, steps_of
from forerun.client.unread import unread_messages
from forerun.errors import (
    EngineError,
    InvalidInput,
    RunCancelled,
    RunEnded,
    RunFailed,
    RunStalled,
    WaitTimeout,
)
from forerun.storage.admin import by_workflow, erasure, queries
from forerun.storage.codec.exceptions import rebuild
from forerun.storage.codec.values import decode, register
from forerun.storage.log import commands, same_start
from forerun.storage.model import requests as rq
from forerun.storage.model.events import AnyEvent
from forerun.storage.model.rows import RunRow, Shard, Status, slot_of
from forerun.workflows.define.definition import Definition, under_decorators
from forerun.workflows.define.retry import Duration
from forerun.workflows.vm.loop import current_vm
from forerun.workflows.vm.suspension import Suspension

if TYPE_CHECKING:
    from ray.actor import ActorHandle

    from forerun.client.workflow import Workflow

R = TypeVar("R")


class Run(Generic[R]):
    """A handle on a run. It can be pickled, stored, and passed to steps, Ray tasks and actors."""

    def __init__(self, id: str, address: Address | None = None) -> None:
        self.id = id
        self._address = address
        self._origin: Origin | None = None  # set if it came from another process

    def __getstate__(self) -> dict[str, Any]:
        origin = self._origin or origin_of(self._address)
        return {"id": self.id, "_address": origin and origin.address, "_origin": origin}

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def _client(self) -> Client | None:
        return client_for(self._origin or self._address)

    @Method
    def status(self) -> Operation[Status]:
        return (yield from read(self._client, queries.get_run, self.id)).status

    @Method
    def result(self, timeout: Duration | None = None) -> Operation[R]:
        """The workflow's value. Raises `RunFailed`, `RunCancelled` or `RunStalled` if there is none."""
        outcome = yield from self._wait(rq.AwaitResult(self.id), deadline_after(timeout))
        result: R = yield from result_of(self._client, self.id, outcome)
        return result

    @Method
    def send(self, name: str, value: Any, key: str | None = None) -> Operation[Verdict]:
        """Sends to the run's hook of that name. It is kept even if the hook doesn't exist yet.

        Raises `InvalidInput` if an open hook's type refuses it. Returns a verdict, as `answer` does.
        """
        name = checks.check_name(name, "a hook's name")
        return (yield from sending.send(self._client, self.id, name, "", value, key))

    @Method
    def unread(self) -> Operation[list[tuple[str, Any]]]:
        """The hook's name and the value of each message that it has not read, oldest first."""
        found = []
        for message in (yield from read(self._client, unread_messages, self.id)):
            found.append((message.name, decode((yield from unshelve(self._client, message.value)))))
        return found

    @Method
    def suspensions(self) -> Operation[list[Suspension]]:
        rows = yield from read(self._client, queries.open_suspensions, self.id)
        return [Suspension.of(row.wait) for row in rows]

    @Method
    def next_suspension(self, timeout: Duration | None = None) -> Operation[Suspension]:
        """The oldest open suspension, once there is one."""
        deadline = deadline_after(timeout)
        while True:
            outcome = yield from self._wait(rq.AwaitSuspension(self.id), deadline)
            if outcome.status != "ok":
                yield from result_of(self._client, self.id, outcome)
                raise RunEnded(f"the run {self.id!r} has completed, so it won't suspend again")
            for row in (yield from read(self._client, queries.open_suspensions, self.id, 1)):
                return Suspension.of(row.wait)

    @Method
    def answer(self, suspension_id: str, value: Any) -> Operation[Verdict]:
        """Raises `AnswerRefused` unless the value fits the suspension's schema or type.

        Returns "accepted", or "pending" if it is stored and awaits a validator that can't run for now.
        """
        return (yield from sending.answer(self._client, self.id, suspension_id, value))

    @Method
    def wake_up(self) -> Operation[None]:
        """Ends its sleeps and retry delays now, and not its timeouts. A stalled run is tried again."""
        yield from ask(self._client, rq.Wake(self.id, sending.fresh_key()))

    @Method
    def cancel(self) -> Operation[None]:
        """Raises `CancelledError` in the workflow, once."""
        yield from ask(self._client, rq.Cancel(self.id))

    @Method
    def kill(self) -> Operation[None]:
        """Ends it at once, running no more of its code."""
        yield from ask(self._client, rq.Kill(self.id))

    @Method
    def delete(self) -> Operation[None]:
        """Erases it and its descendants for good. Raises `RunConflict` unless all of them have ended."""
        yield from read(self._client, erasure.delete, self.id)

    @Method
    def set_attributes(self, /, **values: str | None) -> Operation[None]:
        checks.check_attributes(values)
        yield from ask(self._client, rq.SetAttributes(self.id, values))

    @Method
    def attributes(self) -> Operation[dict[str, str]]:
        return (yield from read(self._client, queries.attributes, self.id))

    @Method
    def history(self) -> Operation[list[AnyEvent]]:
        return (yield from read(self._client, queries.history, self.id))

    @Method
    def steps(self) -> Operation[list[StepRecord]]:
        return steps_of((yield from read(self._client, queries.history, self.id)))

    @Method
    def retry(self, force: bool = False) -> Operation[None]:
        """A failed or cancelled run goes on under its own id and keys. Any other run stays as it is.

        Only what failed or never ran is run, also in its children. Unless forced, it raises `RepairRefused`
        if completed steps followed from the failure, as a compensation does.
        """
        yield from repair.retry(self._client, self.id, force)

    @Method
    def fork(
        self,
        from_step: str | None = None,
        *,
        workflow: "Workflow[..., Any] | None" = None,
        id: str | None = None,
        force: bool = False,
    ) -> Operation["Run[R]"]:
        """A new run that goes on from that step. With none, it keeps and refuses what `retry` does."""
        workflow = under_decorators(workflow)
        return Run(
            (yield from repair.fork(self._client, self.id, from_step, workflow, id, force)), self._address
        )

    @Method
    def upgrade(self, workflow: "Workflow[..., Any]", check_arguments: bool = True) -> Operation[None]:
        """Moves an unfinished run and its unfinished children to that code, or raises `Divergence`.

        Without `check_arguments`, the code may pass other arguments to steps and children that have ended.
        """
        yield from repair.upgrade(self._client, self.id, under_decorators(workflow), check_arguments)

    @Method
    def actor(self) -> Operation["ActorHandle[Any] | None"]:
        """The Ray actor that holds it, or None if none does."""
        client = outside_workflow(self._client)
        run = yield from read(client, queries.get_run, self.id)
        if not run.held or run.holder is None or client.access.address.url.startswith("memory:"):
            return None
        address: Address = yield lambda: _engine_address(self._address, start=False)
        try:
            return address.actor(run.holder)  # type: ignore[no-any-return]
        except ValueError:
            return None

    def stream(self, name: str = "default", start: int = 0, timeout: Duration | None = None) -> "Stream":
        """The stream's chunks, live, until the run ends. `timeout` bounds each wait for the next."""
        check_count(start, "start", least=0)
        return Stream(self, checks.check_name(name, "a stream's name"), start, timeout)

    def _wait(self, request: rq.Wait, deadline: float | None) -> Operation[rq.Outcome]:
        if outcomes := (yield Asking(self._client, (request,), deadline)):
            return accepted(outcomes[0])
        run = yield from read(self._client, queries.get_run, self.id)
        if outcome := commands.awaited(run, request):
            return outcome
        detail = f" for {run.detail}" if run.status in ("waiting", "suspended") else ""
        raise WaitTimeout(f"the run {self.id!r} is still {run.status}{detail}")


register(Run, "Run", lambda run: run.id, Run)


@dataclass(frozen=True)
class Chunk:
    index: int
    value: Any
    step_id: str
    execution: str  # differs after a retry or a crash, so that a reader can drop an abandoned attempt


class Stream:
    """Read it with `for` or `async for`. It is read by cursor, so a slow reader holds nothing up."""

    def __init__(self, run: Run[Any], name: str, start: int, timeout: Duration | None) -> None:
        self._run, self._name, self._start, self._timeout = run, name, start, timeout

    def __iter__(self) -> Iterator[Chunk]:
        index = self._start
        while chunks := Call(self._read)(index):
            yield from chunks
            index += len(chunks)

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        index = self._start
        while chunks := await Call(self._read).aio(index):
            for chunk in chunks:
                yield chunk
            index += len(chunks)

    def _read(self, start: int) -> Operation[list[Chunk]]:
        run, client = self._run, self._run._client
        outcome = yield from run._wait(
            rq.AwaitChunks(run.id, self._name, start), deadline_after(self._timeout)
        )
        if outcome.status == "stalled":
            yield from result_of(client, run.id, outcome)
        chunks: list[Chunk] = []
        for each in (yield from read(client, queries.chunks, run.id, self._name, start)):
            data = yield from unshelve(client, each.value)
            chunks.append(Chunk(start + len(chunks), decode(data), each.step_id, each.execution))
            if data is not each.value:
                break  # one large value at a time
        return chunks


def ask_to_start(client: Client | None, request: rq.Start) -> Operation[rq.Outcome]:
    """A start that repeats a run's own, with its dicts in another order, is made again as the run's was."""
    (outcome,) = yield Asking(client, (request,))
    if outcome.status == "refused" and same_start.is_reordering(outcome.value, request.args):
        return (yield from ask(client, replace(request, args=outcome.value)))
    return accepted(outcome)


def result_of(client: Client | None, run_id: str, outcome: rq.Outcome) -> Operation[Any]:
    if client:
        client.before_result()
    if outcome.status == "completed":
        return decode((yield from unshelve(client, outcome.value)), importing=client is None)
    if outcome.status == "stalled":
        raise RunStalled(f"the run {run_id!r} is stalled: {outcome.reason}")
    if (failure := outcome.failure) is None:
        raise _explained(outcome, RunCancelled(f"the run {run_id!r} was {outcome.reason or 'cancelled'}"))
    error = RunFailed(f"the run {run_id!r} failed: {failure.kind}: {failure.message}")
    error.cause, error.traceback = rebuild(failure, importing=client is None), failure.traceback
    error.add_note(failure.traceback.rstrip())
    raise _explained(outcome, error, error.cause) from error.cause


def _explained(outcome: rq.Outcome, error: Exception, *others: BaseException) -> Exception:
    """If a workflow ends with one of these errors, a retry must know which of its calls to make again."""
    if vm := current_vm():
        vm.causes.explain(outcome, error, *others)
    return error


@function
def send(token: str, value: Any, key: str | None = None) -> Operation[Verdict]:
    """Sends to the hook that holds `token`, and gives a verdict as `Run.send` does."""
    return (
        yield from sending.send(client_for(), "", "", checks.check_name(token, "a hook's token"), value, key)
    )


@function
def get_run(id: str) -> Operation[Run[Any]]:
    checks.check_name(id, "a run's id")
    if (client := client_for()) is None:
        return Run(id)
    yield from read(client, queries.get_run, id)
    return Run(id, client.transport.address)


@function
def list_runs(
    status: Status | None = None,
    workflow: Any = None,
    attributes: Mapping[str, str] | None = None,
    limit: int | None = 100,
    before: str | None = None,
) -> Operation[list[Run[Any]]]:
    """Newest first. `workflow` is a workflow or its name, and `before` the previous page's last id."""
    if status is not None and status not in get_args(Status):
        raise InvalidInput(f"a status is one of {', '.join(get_args(Status))}: got {status!r}")
    check_count(limit := 2**31 - 1 if limit is None else limit, "limit", least=0)
    if not isinstance(under_decorators(workflow), str | Definition | None):
        raise InvalidInput(f"workflow must be a workflow or its name: got {workflow!r}")
    before = None if before is None else checks.check_name(before, "before, a run's id,")
    checks.check_attributes(attributes or {})
    if None in (attributes or {}).values():
        raise InvalidInput("an attribute to search for must be a string, not None")
    client, name = outside_workflow(client_for()), getattr(workflow, "references", workflow)
    none = list[RunRow]()
    rows = yield from read_or(none, client, by_workflow.find_runs, status, name, attributes, limit, before)
    return [Run(row.id, client.transport.address) for row in rows]


@function
def log_actor(run_id: str) -> Operation["ActorHandle[Any]"]:
    """The log actor that looks after this run."""
    checks.check_name(run_id, "a run's id")
    address: Address = yield lambda: _engine_address(None, start=True)
    return address.actor(log_name(Shard(0, address.shards).owning(slot_of(run_id))))  # type: ignore[no-any-return]


def _engine_address(address: Address | None, start: bool) -> Address:
    transport = current(address).transport
    if transport.ensure_engine(start=False) or start:
        transport.ensure_engine()
    if not transport.address.engine:
        raise EngineError("the engine's actors are not on a Ray that this program has joined")
    return transport.address
