"""Carries a client's requests to the log actors of an engine on its own Ray."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any
from uuid import uuid4

import uvloop

from forerun.actors.cluster.address import Address, log_name
from forerun.actors.log.channel import Channel
from forerun.client.pending import Pending
from forerun.client.transport.base import PendingOwner
from forerun.errors import StoreError
from forerun.storage.log.store import restore_code
from forerun.storage.model.messages import Ask, Forget, FromLog, Reply, ToLog
from forerun.storage.model.rows import Shard, slot_of

_REQUESTS_A_CALL = 1000
_BYTES_A_CALL = 4 << 20


class RayTransport:
    """Any thread may call it. Its channels live on a thread of their own."""

    def __init__(self, owner: PendingOwner, address: Address) -> None:
        self.address = address
        logs = [address.actor(log_name(index)) for index in range(address.shards)]
        self._shard = Shard(0, address.shards)
        self._loop = uvloop.new_event_loop()
        self._changes: deque[tuple[Pending, bool]] = deque()  # True adds a request, and False forgets it.
        self._links = [_ShardLink(self._loop, owner, log) for log in logs]
        threading.Thread(target=self._run, name="forerun-link", daemon=True).start()

    def add(self, pending: Pending) -> None:
        self._changes.append((pending, True))

    def forget(self, pending: Pending) -> None:
        self._changes.append((pending, False))

    def flush(self) -> None:
        self._loop.call_soon_threadsafe(self._flush)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run(self) -> None:
        self._loop.run_forever()
        for link in self._links:
            link.channel.close()
        self._loop.run_until_complete(asyncio.sleep(0.01))  # This lets sockets close and tasks end.
        self._loop.close()

    def _flush(self) -> None:
        while self._changes:
            pending, added = self._changes.popleft()
            link = self._link_for(pending)
            if added:
                link.pending[pending.number] = pending
                link.unsent.append(pending.ask())
            elif link.pending.pop(pending.number, None):
                link.unsent.append(Forget(pending.number))
        for link in self._links:
            link.channel.flush()

    def _link_for(self, pending: Pending) -> "_ShardLink":
        if len(self._links) == 1:
            return self._links[0]
        request = pending.request
        return self._links[self._shard.owning(slot_of(request.run_id or getattr(request, "token", "")))]


class _ShardLink:
    """The channel to one log actor, with the requests that are pending there."""

    def __init__(self, loop: asyncio.AbstractEventLoop, owner: PendingOwner, log: Any) -> None:
        self._owner = owner
        self.pending: dict[int, Pending] = {}
        self.unsent: deque[Ask | Forget] = deque()
        self._must_check_code = False  # True if the store may have lost or damaged this program's code.
        self.channel = Channel(loop, lambda: log, f"client-{uuid4().hex}", self)

    def hello(self) -> list[ToLog]:
        self._must_check_code = True  # A failover ends every session.
        self.unsent = deque(pending.ask() for pending in self.pending.values())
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
        return bool(self.pending)

    def preparation(self) -> Callable[[], object] | None:
        must_check, self._must_check_code = self._must_check_code, False
        return partial(self._owner.access.call, restore_code) if must_check else None

    def receive(self, mail: list[FromLog]) -> None:
        replies = [each for each in mail if isinstance(each, Reply)]
        self._must_check_code |= any(each.outcome.status == "stalled" for each in replies)
        self._owner.settle(
            [(pending, each.outcome) for each in replies if (pending := self.pending.pop(each.ticket, None))]
        )
        self.channel.flush()

    def failed(self, error: Exception | None) -> None:
        if type(error) is StoreError:  # This fault won't pass, so callers would wait for ever.
            self._owner.settle([(pending, error) for pending in self.pending.values()])
        if error is not None:
            self._owner.unlink()
