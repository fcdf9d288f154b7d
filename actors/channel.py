"""A peer's line to one log actor.

There is one Ray method. A call carries mail to the log and stays open until the log has mail to send back,
or a newer call arrives. So a call is also the peer's long poll, and at most two are open at once.
Any failure ends the session. The next one begins with the peer saying again all that is still open.
"""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from forerun.actors.home import check_joined
from forerun.storage.errors import EngineError, StoreError, StoreUnavailable
from forerun.storage.events import pack
from forerun.storage.protocol import FromLog, ToLog

POLL_SECONDS = 5.0
_CALL_SECONDS = 30.0
_OPEN_CALLS = 2


class Call(Struct, array_like=True):
    peer: str
    session: int
    number: int
    mail: list[ToLog]


class Return(Struct, array_like=True):
    number: int  # -1 ends the session
    mail: list[FromLog] = []
    error: str = ""
    lasting: bool = False  # trying again won't help


unpack_call = msgspec.msgpack.Decoder(Call).decode
_unpack_return = msgspec.msgpack.Decoder(Return).decode


class Peer(Protocol):
    """The channel calls these only through `post`, or from `flush`."""

    def post(self, fn: Callable[..., object], *args: Any) -> None:
        """Runs `fn` where the peer's state may be touched."""

    def hello(self) -> list[ToLog]: ...

    def take(self) -> list[ToLog]: ...

    def expects_mail(self) -> bool: ...

    def preparation(self) -> Callable[[], object] | None:
        """Slow work that must be done before any mail leaves."""

    def receive(self, mail: list[FromLog]) -> None:
        """Must lead to a call of `flush`."""

    def failed(self, error: Exception | None) -> None:
        """The session has ended. A `receive` follows when it is time to try again."""


class Channel:
    def __init__(self, log: Any, name: str, peer: Peer) -> None:
        self._log = log
        self._name = name
        self._peer = peer
        self._session = 0
        self._failures = 0
        self._paused = self._closed = False
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        self._begin_session()
        for _ in range(_OPEN_CALLS + 1):  # one may still be stuck in an earlier session
            threading.Thread(target=self._lane, name="forerun-channel", daemon=True).start()

    def flush(self) -> None:
        """Sends what the peer has, if there is room for a call."""
        # The call that opens a session goes alone, since calls may start in any order.
        if self._paused or self._open >= (_OPEN_CALLS if self._next_return else 1):
            return
        mail = self._peer.take() if self._calls else self._peer.hello()
        if not mail and (self._open or not self._peer.expects_mail()):
            return
        try:
            data = pack(Call(self._name, self._session, self._calls, mail))
            self._calls += 1
            self._open += 1
            prepare = self._peer.preparation()
            self._jobs.put((self._session, prepare, data if prepare else self._call(data)))
        except Exception as error:
            self._fail(self._session, error)
        except BaseException:  # Ctrl-C: the call may never return, and its mail has been taken
            self._fail(self._session, None)
            raise

    def close(self) -> None:
        self._paused = self._closed = True
        self._session += 1
        for _ in range(_OPEN_CALLS + 1):
            self._jobs.put(None)

    def _call(self, data: bytes) -> Any:
        check_joined()
        return self._log.exchange.remote(data)

    def _begin_session(self) -> None:
        self._session += 1
        self._calls = self._open = self._next_return = 0
        self._early: dict[int, list[FromLog]] = {}

    def _lane(self) -> None:
        while job := self._jobs.get():
            session, prepare, call = job
            try:
                if prepare:
                    prepare()
                    call = self._call(call)
                if self._closed:
                    continue
                returned = _unpack_return(call.future().result(_CALL_SECONDS))
            except Exception as error:
                self._peer.post(self._fail, session, error)
            else:
                self._peer.post(self._returned, session, returned)
            del job, call

    def _returned(self, session: int, returned: Return) -> None:
        if session != self._session:
            return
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
        self._begin_session()
        self._paused = True
        if error is not None and not isinstance(error, StoreError):
            error = EngineError(f"the log actor can't be reached: {type(error).__name__}")
        pause = min(0.02 * (2**self._failures - 1), 0.5)
        self._failures = min(self._failures + 1, 10)
        self._peer.failed(error)
        if not self._closed:
            threading.Thread(target=self._resume_after, args=(pause,), daemon=True).start()

    def _resume_after(self, pause: float) -> None:
        time.sleep(pause)
        self._peer.post(self._resume)

    def _resume(self) -> None:
        if not self._closed:
            self._paused = False
            self._peer.receive([])
