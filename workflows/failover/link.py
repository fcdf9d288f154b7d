"""A caller's side of its calls to one replica: one message a call, and one for each batch of frames."""

import asyncio
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable
from contextlib import suppress
from typing import Any, TypeVar

from forerun.workflows.failover import wire
from forerun.workflows.failover.errors import ProviderError
from forerun.workflows.vm.output import current_origin

T = TypeVar("T")
_CANCEL_SECONDS = 5.0


class Link(ABC):
    """`args` is the encoded pair of a call's arguments."""

    def __init__(self, label: str, timeout: float | None) -> None:
        self.label = label
        self.timeout = timeout

    @abstractmethod
    async def call(self, method: str, args: bytes) -> Any: ...

    @abstractmethod
    def stream(self, method: str, args: bytes) -> AsyncGenerator[Any, None]: ...

    async def in_time(self, answer: Awaitable[T]) -> T:
        if self.timeout is None:
            return await answer
        try:
            async with asyncio.timeout(self.timeout) as limit:
                return await answer
        except TimeoutError:
            if limit.expired():
                raise TimeoutError(f"{self.label} did not answer in {self.timeout:g} s") from None
            raise


class Refusal(Link):
    """A candidate that can't be used here."""

    async def call(self, method: str, args: bytes) -> Any:
        raise ProviderError(self.label, kind="misconfigured")

    async def stream(self, method: str, args: bytes) -> AsyncGenerator[Any, None]:
        yield await self.call(method, args)


class ServiceLink(Link):
    """A link to a `Service`, wherever that is."""

    def __init__(self, label: str, timeout: float | None) -> None:
        super().__init__(label, timeout)
        self._ids = map(f"{os.urandom(6).hex()}{{:x}}".format, itertools.count())

    @abstractmethod
    def send(self, name: str, message: bytes) -> Awaitable[bytes]:
        """Sends at once, whether or not the reply is awaited. `name` says what the message is for."""

    async def begin(self, name: str, message: bytes) -> bytes:
        """Exchanges a try's first message."""
        return await self.exchange(name, message)

    async def exchange(self, name: str, message: bytes) -> bytes:
        return await self.in_time(self.send(name, message))

    async def call(self, method: str, args: bytes) -> Any:
        id = next(self._ids)
        try:
            data = await self.begin(method, wire.pack(wire.Invoke(id, method, args, self.timeout, _caller())))
        except TimeoutError:
            self._tell("cancel", wire.Cancel(id))
            raise
        except asyncio.CancelledError:
            # What the caller does next, such as a refund, must not overtake the call.
            with suppress(Exception):
                await asyncio.wait_for(self.send("cancel", wire.pack(wire.Cancel(id))), _CANCEL_SECONDS)
            raise
        reply = wire.unpack_reply(data)
        if reply.fault:
            raise reply.fault.error()
        return wire.load(reply.values[0])

    async def stream(self, method: str, args: bytes) -> AsyncGenerator[Any, None]:
        id, cursor, ended = next(self._ids), 0, False
        keeper = asyncio.create_task(self._keep(id))
        try:
            data = await self.begin(method, wire.pack(wire.Open(id, method, args, _caller())))
            while True:
                reply = wire.unpack_reply(data)
                cursor, ended = cursor + len(reply.values), reply.ended
                for frame in reply.values:
                    yield wire.load(frame)
                if reply.fault:
                    raise reply.fault.error()
                if ended:
                    return
                data = await self.exchange(f"{method} (more)", wire.pack(wire.Read(id, cursor)))
        finally:
            keeper.cancel()
            if not ended:
                self._tell("cancel", wire.Cancel(id))

    async def _keep(self, id: str) -> None:
        while True:
            await asyncio.sleep(wire.KEEP_EVERY)
            self._tell("keep", wire.Keep(id))

    def _tell(self, name: str, request: wire.Request) -> None:
        with suppress(Exception):  # A candidate that is gone has nothing left to stop.
            self.send(name, wire.pack(request))


def _caller() -> tuple[str, str]:
    origin = current_origin()
    return origin.run, origin.step
