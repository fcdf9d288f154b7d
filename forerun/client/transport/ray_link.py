"""Carries a client's requests to the log actors of an engine on its own Ray."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from forerun.actors.cluster.address import Address, log_name
from forerun.actors.log.channel import Channel
from forerun.client.pending import Ticket
from forerun.errors import StoreError
from forerun.storage.log.store import restore_code
from forerun.storage.model.messages import Ask, Forget, FromLog, Reply, ToLog
from forerun.storage.model.rows import Shard, slot_of

if TYPE_CHECKING:
    from forerun.client.transport.connection import Connection

_REQUESTS_A_CALL = 1000
_BYTES_A_CALL = 4 << 20


class RayLink:
    """Any thread may call it. Its channels live on a thread of their own."""

    def __init__(self, connection: "Connection", address: Address) -> None:
        self.address = address
        logs = [address.actor(log_name(index)) for index in range(address.shards)]
        self._shard = Shard(0, address.shards)
        self._loop = asyncio.new_event_loop()
        self._changes: deque[tuple[Ticket, bool]] = deque()  # each is added, or forgotten
        self._lines = [_Line(self._loop, connection, log) for log in logs]
        threading.Thread(target=self._run, name="forerun-link", daemon=True).start()

    def add(self, ticket: Ticket) -> None:
        self._changes.append((ticket, True))

    def forget(self, ticket: Ticket) -> None:
        self._changes.append((ticket, False))

    def flush(self) -> None:
        self._loop.call_soon_threadsafe(self._flush)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run(self) -> None:
        self._loop.run_forever()
        for line in self._lines:
            line.channel.close()
        self._loop.run_until_complete(asyncio.sleep(0.01))  # lets sockets close and tasks end
        self._loop.close()

    def _flush(self) -> None:
        while self._changes:
            ticket, added = self._changes.popleft()
            line = self._line(ticket)
            if added:
                line.tickets[ticket.number] = ticket
                line.unsent.append(Ask(ticket.number, ticket.request))
            elif line.tickets.pop(ticket.number, None):
                line.unsent.append(Forget(ticket.number))
        for line in self._lines:
            line.channel.flush()

    def _line(self, ticket: Ticket) -> "_Line":
        if len(self._lines) == 1:
            return self._lines[0]
        request = ticket.request
        return self._lines[self._shard.owning(slot_of(request.run_id or getattr(request, "token", "")))]


class _Line:
    def __init__(self, loop: asyncio.AbstractEventLoop, connection: "Connection", log: Any) -> None:
        self._connection = connection
        self.tickets: dict[int, Ticket] = {}
        self.unsent: deque[Ask | Forget] = deque()
        self._doubts_code = False  # whether the store may have lost or damaged this program's code
        self.channel = Channel(loop, log, f"client-{uuid4().hex}", self)

    def hello(self) -> list[ToLog]:
        self._doubts_code = True  # A failover ends every session.
        self.unsent = deque(Ask(number, ticket.request) for number, ticket in self.tickets.items())
        return self.take()

    def take(self) -> list[ToLog]:
        mail: list[ToLog] = []
        size = 0
        while self.unsent and len(mail) < _REQUESTS_A_CALL and size < _BYTES_A_CALL:
            mail.append(each := self.unsent.popleft())
            if isinstance(each, Ask):
                size += len(getattr(each.request, "args", None) or getattr(each.request, "value", b""))
        return mail

    def expects_mail(self) -> bool:
        return bool(self.tickets)

    def preparation(self) -> Callable[[], object] | None:
        doubts, self._doubts_code = self._doubts_code, False
        return partial(self._connection.access.call, restore_code) if doubts else None

    def receive(self, mail: list[FromLog]) -> None:
        replies = [each for each in mail if isinstance(each, Reply)]
        self._doubts_code |= any(each.outcome.status == "stalled" for each in replies)
        self._connection.settle(
            [(ticket, each.outcome) for each in replies if (ticket := self.tickets.pop(each.ticket, None))]
        )
        self.channel.flush()

    def failed(self, error: Exception | None) -> None:
        if type(error) is StoreError:  # a lasting fault: waiting on would be for ever
            self._connection.settle([(ticket, error) for ticket in self.tickets.values()])
        if error is not None:
            self._connection.unlink()
