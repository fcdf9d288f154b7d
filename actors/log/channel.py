"""A peer's line to one log actor.

A call carries mail to the log and stays open until the log has mail to send back, or a newer call
arrives. So a call is also the peer's long poll, and at most two are open at once.
Any failure ends the session. The next one begins with the peer saying again all that is still open.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from forerun.actors.log import transports
from forerun.errors import EngineError, StoreError, StoreUnavailable
from forerun.storage.model.events import pack
from forerun.storage.model.messages import FromLog, ToLog

POLL_SECONDS = 5.0
_CALL_SECONDS = 30.0
_OPEN_CALLS = 2


class Batch(Struct, array_like=True):
    """One call to a log actor: the messages that a peer has gathered."""

    peer: str
    session: int
    number: int
    mail: list[ToLog]


class BatchReply(Struct, array_like=True):
    """The answer to a call: the messages that the log has gathered for the peer."""

    number: int  # -1 ends the session
    mail: list[FromLog] = []
    error: str = ""
    lasting: bool = False  # True if trying again won't help.


unpack_batch = msgspec.msgpack.Decoder(Batch).decode
_unpack_reply = msgspec.msgpack.Decoder(BatchReply).decode


class Peer(Protocol):
    """The holder, client or node's log that uses a channel."""

    def hello(self) -> list[ToLog]: ...

    def take(self) -> list[ToLog]: ...

    def expects_mail(self) -> bool: ...

    def preparation(self) -> Callable[[], object] | None:
        """Slow work that must be done before any mail leaves."""

    def receive(self, mail: list[FromLog]) -> None:
        """Must lead to a call of `flush`. With no mail, it says that a session is ready."""

    def failed(self, error: Exception | None) -> None:
        """The session has ended, and another is on its way."""


class Channel:
    """Keeps one peer connected to one log actor. All calls, in both directions, happen on `loop`."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, find_log: Callable[[], Any], name: str, peer: Peer
    ) -> None:
        """`find_log` is called for each session, and may raise while there is no such actor."""
        self._loop = loop
        self._find_log = find_log
        self._name = name
        self._peer = peer
        self._session = (
            time.time_ns()
        )  # A peer that restarts keeps its name, and must outrank its old session.
        self._failures = 0
        self._transport: transports.LogTransport | None = None
        self._closed = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._preparer = ThreadPoolExecutor(1, "forerun-upload")
        self._end_session()
        loop.call_soon_threadsafe(self._begin_session)
        loop.call_soon_threadsafe(self._check_progress, None)

    def flush(self) -> None:
        """Sends what the peer has, if there is room for a call."""
        # The call that opens a session goes alone, since Ray may start calls in any order.
        if self._transport is None or self._open >= (_OPEN_CALLS if self._next_return else 1):
            return
        mail = self._peer.take() if self._calls else self._peer.hello()
        if not mail and (self._open or not self._peer.expects_mail()):
            return
        try:
            data = pack(Batch(self._name, self._session, self._calls, mail))
            self._calls += 1
            self._open += 1
            if prepare := self._peer.preparation():
                self._start(self._send_after(prepare, self._transport, data))
            else:
                self._transport.send(data)
        except Exception as error:
            self._fail(self._session, error)

    def close(self) -> None:
        self._closed = True
        self._end_session()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        """Work that belongs to this session, and fails it if it raises."""

        def done(task: asyncio.Task[None], session: int = self._session) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._fail(session, error)

        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(done)

    async def _send_after(
        self, prepare: Callable[[], object], transport: transports.LogTransport, data: bytes
    ) -> None:
        await self._loop.run_in_executor(self._preparer, prepare)
        transport.send(data)

    def _begin_session(self) -> None:
        if not self._closed:
            self._start(self._connect())

    async def _connect(self) -> None:
        await asyncio.sleep(min(0.01 * (2**self._failures - 2), 0.5))
        ends = partial(self._returned, self._session), partial(self._fail, self._session)
        async with asyncio.timeout(_CALL_SECONDS):
            self._transport = await transports.connect(self._find_log(), *ends)
        self._peer.receive([])

    def _end_session(self) -> None:
        self._session += 1
        self._calls = self._open = self._next_return = 0
        self._early: dict[int, list[FromLog]] = {}
        for task in self._tasks:
            task.cancel()
        if self._transport:
            self._transport.close()
        self._transport = None

    def _check_progress(self, stuck_at: tuple[int, int] | None) -> None:
        """A log actor returns every call within its poll time, so one that stays open is lost."""
        waiting_at = (self._session, self._next_return) if self._open and not self._tasks else None
        if waiting_at and waiting_at == stuck_at:
            self._fail(self._session, TimeoutError())
        if not self._closed:
            self._loop.call_later(_CALL_SECONDS / 2, self._check_progress, waiting_at)

    def _returned(self, session: int, data: bytes) -> None:
        if session != self._session:
            return
        returned = _unpack_reply(data)
        if returned.number < 0:
            kind = StoreError if returned.lasting else StoreUnavailable
            self._fail(session, kind(returned.error) if returned.error else None)
            return
        self._open -= 1
        self._failures = 0
        self._early[returned.number] = returned.mail
        mail = []
        while self._next_return in self._early:
            mail += self._early.pop(self._next_return)
            self._next_return += 1
        self._peer.receive(mail)

    def _fail(self, session: int, error: Exception | None) -> None:
        if session != self._session:
            return
        self._end_session()
        self._failures = min(self._failures + 1, 10)
        if error is not None and not isinstance(error, StoreError):
            error = EngineError(f"the log actor can't be reached: {type(error).__name__}")
        self._peer.failed(error)
        self._begin_session()
