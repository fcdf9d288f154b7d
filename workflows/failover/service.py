"""A candidate's side of its calls. The candidate actor is a shell around `Service`."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from contextvars import copy_context
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from typing import Any

from forerun.errors import StepError
from forerun.storage.codec.values import Record
from forerun.workflows.failover import wire
from forerun.workflows.failover.classify import Classifier, classify
from forerun.workflows.failover.errors import ProviderError
from forerun.workflows.failover.health import Clock
from forerun.workflows.failover.trace import describe
from forerun.workflows.failover.verdicts import Classification
from forerun.workflows.failover.wire import CandidateReply, Fault
from forerun.workflows.holder.bodies import BodyExecutor
from forerun.workflows.vm.calls import encode_as
from forerun.workflows.vm.output import Origin, served_origin

ABANDONED_AFTER = 6 * wire.KEEP_EVERY
BUFFER_FRAMES, _BUFFER_BYTES = 1024, 1 << 20
_REBUILD_AFTER = 5.0
_SHORTEST_SECRET = 6
_END = object()


class Service:
    """For one event loop. `build` gives the user's object and the route's classifier.

    `secrets` are texts that a constructor's error must not repeat.
    """

    def __init__(
        self,
        label: str,
        build: Callable[[], tuple[object, Classifier | None]],
        now: Clock,
        secrets: list[str],
    ) -> None:
        self._label = label
        self._build = build
        self._now = now
        self._secrets = sorted((each for each in secrets if len(each) >= _SHORTEST_SECRET), key=len)[::-1]
        self._instance: object = None
        self._classifier: Classifier | None = None
        self._broken, self._rebuild_at = "", -math.inf
        self._tasks: dict[str, asyncio.Task[Any]] = {}
        self._stopping: set[str] = set()
        self._streams: dict[str, _Buffer] = {}
        self._cancelled: deque[str] = deque(maxlen=256)  # A cancellation can overtake its call.
        self._active_at = now()

    @cached_property
    def _executor(self) -> BodyExecutor:
        return BodyExecutor(asyncio.get_running_loop(), "forerun-candidate")

    def prepare(self) -> None:
        """Constructs the object, unless that is done or has only just failed."""
        if self._instance is not None or self._now() < self._rebuild_at:
            return
        try:
            self._instance, self._classifier = self._build()
            self._active_at = self._now()
        except (Exception, SystemExit) as error:
            text = f"{type(error).__name__}: {error}"
            for secret in self._secrets:
                text = text.replace(secret, "***")
            self._broken, self._rebuild_at = text, self._now() + _REBUILD_AFTER

    def idle_for(self) -> float:
        """Also closes the streams whose readers have gone silent."""
        now = self._now()
        for id in [id for id, buffer in self._streams.items() if now - buffer.heard_at > ABANDONED_AFTER]:
            self._stop(id)
        return 0.0 if self._tasks or self._streams else now - self._active_at

    async def serve(self, message: bytes) -> bytes:
        request = wire.unpack_request(message)
        try:
            reply = await (self._invoke(request) if type(request) is wire.Invoke else self._other(request))
        except BaseException as error:
            reply = CandidateReply(fault=self._fault(error))
        if self._instance is not None:
            self._active_at = self._now()
        return wire.pack(reply)

    async def _invoke(self, request: wire.Invoke) -> CandidateReply:
        method = self._method(request)
        id, timeout = request.id, request.timeout
        self._tasks[id] = asyncio.current_task()  # type: ignore[assignment]
        # The caller keeps time too, but it may die.
        timer = None if timeout is None else asyncio.get_running_loop().call_later(timeout, self._stop, id)
        try:
            value = await self._executor.call(self._label, method, partial(wire.load, request.args))
        except asyncio.CancelledError:
            if id in self._stopping:  # A caller that still listens is one whose time ran out.
                raise TimeoutError(f"{self._label} did not answer in time") from None
            raise
        finally:
            self._ended(id)
            if timer:
                timer.cancel()
        return CandidateReply([value])

    async def _other(self, request: wire.Request) -> CandidateReply:
        id = request.id
        if isinstance(request, wire.Cancel):
            if task := self._stop(id):
                await asyncio.wait([task])
            else:
                self._cancelled.append(id)
            return CandidateReply()
        if isinstance(request, wire.Open):
            frames = self._frames(self._method(request), *wire.load(request.args))
            opened = self._streams[id] = _Buffer()
            self._tasks[id] = task = asyncio.create_task(self._pump(frames, opened, request.method))
            task.add_done_callback(lambda _: self._ended(id))
            task.add_done_callback(lambda _: opened.end())
        if (buffer := self._streams.get(id)) is None:
            raise ProviderError(f"{self._label} no longer has this stream", kind="transport")
        buffer.heard_at = self._now()
        if isinstance(request, wire.Keep):
            return CandidateReply()
        reply = await buffer.read(request.cursor if isinstance(request, wire.Read) else 0)
        if reply.ended:
            self._streams.pop(id, None)
        return reply

    def _method(self, request: wire.Invoke | wire.Open) -> Any:
        if request.id in self._cancelled:
            raise asyncio.CancelledError
        self.prepare()
        served_origin.set(Origin(*request.caller, self._label))  # Each request has a task of its own.
        if self._instance is None:
            raise ProviderError(f"{self._label} can't be constructed: {self._broken}", kind="misconfigured")
        if (method := getattr(self._instance, request.method, None)) is None:
            raise ProviderError(f"{self._label} has no method {request.method}", kind="unsupported")
        return method

    def _stop(self, id: str) -> asyncio.Task[Any] | None:
        if buffer := self._streams.pop(id, None):
            # A read that is still open must not take this for a clean end.
            error = ProviderError(f"{self._label} closed a stream that nobody read", kind="transport")
            buffer.fault = self._fault(error)
        # A second cancel would cut its clean-up short.
        if (task := self._tasks.get(id)) and id not in self._stopping:
            self._stopping.add(id)
            task.cancel()
        return task

    def _ended(self, id: str) -> None:
        del self._tasks[id]
        self._stopping.discard(id)

    async def _pump(self, frames: AsyncGenerator[Any, None], buffer: "_Buffer", method: str) -> None:
        try:
            async with aclosing(frames):
                async for frame in frames:
                    await buffer.put(encode_as(frame, "a frame of", method))
        except BaseException as error:
            buffer.fault = buffer.fault or self._fault(error)

    async def _frames(
        self, method: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> AsyncGenerator[Any, None]:
        source = method(*args, **kwargs)
        if not isinstance(source, Generator):
            async with aclosing(source):
                async for frame in source:
                    yield frame
            return
        # With one thread, closing waits for a running `next`.
        thread = ThreadPoolExecutor(1, "forerun-stream")
        run: Callable[..., Any] = copy_context().run
        try:
            while (frame := await asyncio.wrap_future(thread.submit(run, next, source, _END))) is not _END:
                yield frame
        finally:
            thread.submit(run, source.close)
            thread.shutdown(wait=False)

    def _fault(self, error: BaseException) -> Fault:
        if not isinstance(error, Exception):  # In the caller it would not read as a call that failed.
            error = StepError(f"{self._label} raised {error!r}")
        try:
            return Fault.of(error, classify(error, self._now(), self._classifier))
        except Exception as fault:
            error.add_note(f"The route's classify function raised {describe(fault)}")
            return Fault.of(error, Classification.of("unclassified"))


class _Buffer:
    """The frames that a reader has yet to confirm. The stream pauses while it is full."""

    def __init__(self) -> None:
        self.heard_at = math.inf
        self.fault: Fault | None = None
        self._frames: list[bytes] = []
        self._first = self._size = 0
        self._ended = False
        self._news, self._room = asyncio.Event(), asyncio.Event()

    async def put(self, frame: bytes) -> None:
        self._frames.append(frame)
        self._size += len(frame)
        self._news.set()
        while len(self._frames) >= BUFFER_FRAMES or self._size >= _BUFFER_BYTES:
            self._room.clear()
            await self._room.wait()
        await asyncio.sleep(0)  # A stream that never awaits must not hold back its first frames.

    def end(self) -> None:
        self._ended = True
        self._news.set()

    async def read(self, cursor: int) -> CandidateReply:
        del self._frames[: cursor - self._first]
        self._first, self._size = cursor, sum(map(len, self._frames))
        self._room.set()
        while not self._frames and not self._ended:
            self._news.clear()
            await self._news.wait()
        return CandidateReply(self._frames.copy(), self._ended, self.fault if self._ended else None)


def texts_in(value: object) -> list[str]:
    """The strings among a constructor's arguments, at any depth."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    elif isinstance(value, Record):
        value = [part for _, part in value]
    elif is_dataclass(value):
        value = [getattr(value, each.name, None) for each in fields(value)]
    elif hasattr(value, "__pydantic_fields_set__"):
        value = list(getattr(value, "__dict__", {}).values())
    if not isinstance(value, list | tuple | set | frozenset):
        return []
    return [text for item in value for text in texts_in(item)]
