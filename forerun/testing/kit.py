"""`local` and `replay`."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ContextDecorator, closing, contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.client.operations import Method, Operation
from forerun.client.setup import Client, chosen_depth, current, using
from forerun.client.workflow import Workflow
from forerun.errors import InvalidInput
from forerun.routes.backends import choice
from forerun.storage.admin.retention import Retention
from forerun.storage.codec.revisions import Revision
from forerun.storage.log.store import get_value
from forerun.storage.model.events import Event, Forked, Started
from forerun.views import export
from forerun.workflows.code.snapshot import Snapshot
from forerun.workflows.define.definition import under_decorators
from forerun.workflows.define.retry import Duration, seconds
from forerun.workflows.vm import monkeypatches
from forerun.workflows.vm.replay import check_replay

if TYPE_CHECKING:
    from forerun.testing.engine import LocalEngine
    from forerun.testing.mocks import Mocks


class Local(Client):
    """The client inside `local()`."""

    def __init__(self, engine: "LocalEngine", run_ahead: int | None, retention: Retention | None) -> None:
        super().__init__(engine.access, engine, run_ahead)
        self._engine, self._retention = engine, retention

    def now(self) -> datetime:
        """The time on the test's clock, which includes all that has been skipped."""
        return datetime.fromtimestamp(self._engine.now(), UTC)

    @Method
    def skip(self, duration: Duration = 0) -> Operation[None]:
        """Lets this much time pass, and returns once every run is idle."""
        yield partial(self._engine.skip, seconds(duration))
        while self._retention and (yield partial(self.access.call, self._retention.run_pass)):
            pass

    def code_of(self, fn: Callable[..., Any]) -> Snapshot:
        """A version that stands for the function itself, so that a test needs no snapshot."""
        return self._engine.versions.capture(fn)


class LocalBlock(ContextDecorator):
    """What `local` returns. It is for `with`, for `async with`, or to decorate a plain function."""

    def __init__(self, make: Callable[[], AbstractContextManager[Local]]) -> None:
        self._make = make
        self._open: list[AbstractContextManager[Local]] = []

    def __enter__(self) -> Local:
        client = (block := self._make()).__enter__()
        self._open.append(block)
        return client

    def __exit__(self, *exception: Any) -> None:
        self._open.pop().__exit__(*exception)

    async def __aenter__(self) -> Local:
        return self.__enter__()

    async def __aexit__(self, *exception: Any) -> None:
        self.__exit__(*exception)


def local(
    mocks: "Mocks | None" = None, *, run_ahead: int | None = None, retain: Duration | None = None
) -> LocalBlock:
    """Runs workflows in this process, skipping time. `mocks` maps steps to functions that replace them.

    Every run is replayed too. One that decides otherwise raises `Divergence`, from `result` or at the end.
    With `retain`, each `skip` deletes the runs that ended longer ago than that.
    """
    return LocalBlock(partial(_local, mocks, run_ahead, retain))


@contextmanager
def _local(mocks: "Mocks | None", run_ahead: int | None, retain: Duration | None) -> Iterator[Local]:
    from forerun.testing.engine import LocalEngine
    from forerun.testing.mocks import checked, outside_workflows, waking_across_threads
    from forerun.testing.routes import LocalBackend

    run_ahead = chosen_depth(run_ahead)
    retention = None if retain is None else Retention(seconds(retain, "retain"))
    engine = LocalEngine(checked(mocks))
    client = Local(engine, run_ahead, retention)
    choice.assign(client, LocalBackend(engine))
    # Closing the client replays unfinished runs, so the patches must outlast it.
    with (
        monkeypatches.applied(),
        waking_across_threads(),
        closing(client),
        using(client),
        outside_workflows(engine.mocks),
    ):
        yield client
    for divergence in engine.divergences.values():
        raise divergence


def replay(
    workflow: Workflow[Any, Any],
    history: Sequence[Event] | Mapping[str, Any] | str | bytes | os.PathLike[str],
) -> None:
    """Raises `Divergence` if that code would not make that log.

    `history` is `run.history()`, or what `forerun history --json` printed: parsed, as text, or a file's path.
    """
    if not isinstance(under_decorators(workflow), Workflow):
        raise InvalidInput(f"{workflow!r} is not a workflow")
    if isinstance(history, os.PathLike) or (isinstance(history, str) and "{" not in history):
        try:
            history = Path(history).read_bytes()
        except OSError as error:
            raise InvalidInput(f"the history can't be read: {error}") from None
    if isinstance(history, str | bytes):
        try:
            history = json.loads(history)
        except ValueError as error:
            raise InvalidInput(f"the history is not JSON: {error}") from None
    values: dict[str, bytes] = {}
    events: Sequence[object]
    events, values = export.parse(history) if isinstance(history, Mapping) else (history, {})
    if not isinstance(events, Sequence) or not events or not isinstance(events[0], Started):
        raise InvalidInput("a history comes from `run.history()` or `forerun history --json`")
    run_id = next(each.run_id for each in reversed(events) if isinstance(each, Started | Forked))

    def fetch(key: str | Revision) -> bytes:
        return values.get(export.name_of(key)) or current().access.call(get_value, run_id, key)

    check_replay(workflow.fn, events, fetch)  # type: ignore[arg-type]
