"""Carries a client's requests to the log actors of an engine on its own Ray."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from forerun.actors.channel import Channel
from forerun.actors.home import Home, log_name
from forerun.client.tickets import Ticket
from forerun.storage.protocol import Ask, Forget, FromLog, Reply, ToLog
from forerun.storage.rows import Shard, slot_of

if TYPE_CHECKING:
    from forerun.client.connection import Connection

_REQUESTS_A_CALL = 1000
_BYTES_A_CALL = 4 << 20


class RayLink:
    """Use it only under the connection's lock."""

    def __init__(self, connection: "Connection", home: Home) -> None:
        self.home = home
        self._shard = Shard(0, home.shards)
        self._lines = [_Line(connection, home.actor(log_name(index))) for index in range(home.shards)]

    def add(self, ticket: Ticket) -> None:
        line = self._line(ticket)
        line.tickets[ticket.number] = ticket
        line.unsent.append(Ask(ticket.number, ticket.request))

    def forget(self, ticket: Ticket) -> None:
        line = self._line(ticket)
        if line.tickets.pop(ticket.number, None):
            line.unsent.append(Forget(ticket.number))

    def flush(self) -> None:
        for line in self._lines:
            line.channel.flush()

    def close(self) -> None:
        for line in self._lines:
            line.channel.close()

    def _line(self, ticket: Ticket) -> "_Line":
        if len(self._lines) == 1:
            return self._lines[0]
        request = ticket.request
        return self._lines[self._shard.owning(slot_of(request.run_id or getattr(request, "token", "")))]


class _Line:
    def __init__(self, connection: "Connection", log: Any) -> None:
        self._connection = connection
        self.tickets: dict[int, Ticket] = {}
        self.unsent: deque[Ask | Forget] = deque()
        self.channel = Channel(log, f"client-{uuid4().hex}", self)

    def post(self, fn: Callable[..., object], *args: Any) -> None:
        with self._connection.lock:
            fn(*args)

    def hello(self) -> list[ToLog]:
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

    def preparation(self) -> None:
        return None

    def receive(self, mail: list[FromLog]) -> None:
        replies = [each for each in mail if isinstance(each, Reply)]
        self._connection.settle(
            [(ticket, each.outcome) for each in replies if (ticket := self.tickets.pop(each.ticket, None))]
        )
        self.channel.flush()

    def failed(self, error: Exception | None) -> None:
        if error is not None:
            self._connection.unlink()
