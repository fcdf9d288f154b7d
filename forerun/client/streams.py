"""Reading a run's streams."""

import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from forerun.client.operations import Method, Operation, call_store, deadline_after, load_if_large
from forerun.client.setup import Mode
from forerun.errors import RunStalled, WaitTimeout
from forerun.storage.admin import queries
from forerun.storage.codec.values import decode
from forerun.storage.model.requests import AwaitChunks, Outcome
from forerun.workflows.define.retry import Duration

T = TypeVar("T")


@dataclass(frozen=True)
class Chunk:
    """One value that a step passed to `emit`. `index` is its position in the stream, from 0."""

    index: int
    value: Any
    step_id: str
    execution: str  # Each time that a step's body runs, it has a new one.
    # True if, when the chunk was read, its execution had ended without a result.
    abandoned: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Retraction:
    """An execution has failed, crashed or been cancelled, after some of its chunks were read."""

    execution: str


@dataclass(frozen=True)
class Stream(Generic[T]):
    """Read it with `for` or `async for`. It is read by cursor, so a slow reader holds nothing up."""

    run_id: str
    name: str
    start: int
    timeout: Duration | None
    mode: Callable[[], Mode] = field(repr=False)
    wait: Callable[[AwaitChunks, float | None], Operation[Outcome]] = field(repr=False)
    resumes: bool  # The reader may hold chunks from before `start`.
    retracts: bool = False

    def with_retractions(self) -> "Stream[Chunk | Retraction]":
        """The same stream, which also says when chunks that it has given turn out to be abandoned."""
        return replace(self, retracts=True)  # type: ignore[return-value]

    def __iter__(self) -> Iterator[T]:
        cursor = Cursor(self)
        while items := cursor.read():
            yield from items

    async def __aiter__(self) -> AsyncIterator[T]:
        cursor = Cursor(self)
        while items := await cursor.read.aio():
            for item in items:
                yield item


class Cursor:
    """One reader's place in a stream. It can be read again after a timeout."""

    def __init__(self, stream: Stream[Any]) -> None:
        self._stream = stream
        self._index = stream.start
        # The running executions that may need a retraction. None stands for all that the run has had.
        self._running: set[str] | None = None if stream.retracts and stream.resumes else set()
        self._log_length = 0

    @Method
    def read(self) -> Operation[list[Any]]:
        """The next chunks and retractions, once there are some. Empty when the run has ended."""
        stream, deadline = self._stream, deadline_after(self._stream.timeout)
        while True:
            # An execution's end shows in the log, also when nothing more is emitted.
            log_length = None if self._running == set() else self._log_length
            request = AwaitChunks(stream.run_id, stream.name, self._index, log_length)
            outcome = yield from stream.wait(request, deadline)
            if items := (yield from self.fetch()):
                return items
            if outcome.status == "stalled":
                raise RunStalled(f"the run {stream.run_id!r} is stalled: {outcome.reason}")
            if outcome.status != "ok":
                return []
            if deadline is not None and time.monotonic() >= deadline:  # A busy run's log ends every wait.
                raise WaitTimeout(f"the stream {stream.name!r} of {stream.run_id!r} has no new chunk")

    def fetch(self) -> Operation[list[Any]]:
        """The next chunks and retractions of those that are stored now, if any."""
        stream, mode = self._stream, self._stream.mode()
        batch = yield from call_store(
            mode, queries.stream_batch, stream.run_id, stream.name, self._index, self._running
        )
        seen = batch.abandoned if self._running is None else batch.abandoned & self._running
        chunks: list[Chunk] = []
        for index, each in enumerate(batch.chunks, self._index):
            data = yield from load_if_large(mode, each.value)
            abandoned = each.execution in batch.abandoned
            chunks.append(Chunk(index, decode(data), each.step_id, each.execution, abandoned))
            if data is not each.value:
                break  # Only one large value is held in memory at a time.
        self._index += len(chunks)
        if stream.retracts:
            self._running, self._log_length = batch.running, batch.log_length
        return [*map(Retraction, sorted(seen)), *chunks]
