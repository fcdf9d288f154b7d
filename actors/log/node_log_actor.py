"""A worker node's log actor. It is all that the rest of the engine hears of that node's run actors."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from forerun.actors.cluster import memory
from forerun.actors.cluster.address import Address, log_name
from forerun.actors.log.channel import Channel
from forerun.actors.log.log_actor import SLOW_TICK_SECONDS, LogDriver
from forerun.storage.log.commit import Commit
from forerun.storage.log.log import Log
from forerun.storage.log.node_log import NodeLog, Outbox
from forerun.storage.log.store import Store
from forerun.storage.model.messages import FromLog, Look, LookAgain, Offer, ToLog


class NodeLogActor(LogDriver):
    """Drives a `NodeLog`, and keeps a channel open to each home log."""

    def __init__(self, address: Address, name: str) -> None:
        super().__init__(address, name)
        self._name = name
        self._tick_seconds = SLOW_TICK_SECONDS  # It has no timers, and a tick doesn't read the store.
        self._uplinks: dict[str, _Uplink] = {}
        self._channels: list[Channel] = []

    def __repr__(self) -> str:
        return "Forerun log of a node"

    async def heartbeats(self, actors: dict[str, Any], patience: float) -> dict[str, Any]:
        """Asks run actors of this node for their heartbeats. It returns early if one has died.

        The supervisor itself asks those that are left out.
        """
        calls = {
            name: asyncio.wrap_future(actor.heartbeat.remote().future()) for name, actor in actors.items()
        }
        done, _ = await asyncio.wait(calls.values(), timeout=patience, return_when=asyncio.FIRST_EXCEPTION)
        for call in calls.values():
            call.add_done_callback(asyncio.Future.exception)  # An unread error would be logged.
        return {name: call.result() for name, call in calls.items() if call in done and not call.exception()}

    async def noted_cause(self, pid: int) -> str:
        return memory.noted_cause(pid)

    def _new_log(self, store: Store, relay_key: bytes) -> Log:
        log = NodeLog(
            store, self._name, [log_name(index) for index in range(self._address.shards)], relay_key
        )
        self._uplinks = {
            home: _Uplink(outbox, partial(self._hear, home)) for home, outbox in log.outboxes.items()
        }
        return log

    def _hear(self, home: str, mail: list[FromLog]) -> None:
        if mail:
            self._letters += [(home, each) for each in mail if isinstance(each, Offer | Look | LookAgain)]
            self._schedule()
        # The next poll leaves after that commit, so that one call also carries its news.
        self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        for channel in self._channels:
            channel.flush()

    def _follow(self, commit: Commit) -> None:
        super()._follow(commit)
        self._flush()

    def _start_over(self, error: Exception) -> None:
        """New sessions wait for the next tick, or a store that is down would be asked nonstop."""
        super()._start_over(error)
        for channel in self._channels:
            channel.close()
        self._channels = []

    def _tick(self) -> None:
        super()._tick()
        if self._log and not self._channels:
            self._channels = [
                Channel(self._loop, partial(self._address.actor, home), self._name, uplink)
                for home, uplink in self._uplinks.items()
            ]
        self._flush()


class _Uplink:
    """An outbox as the peer of a channel."""

    def __init__(self, outbox: Outbox, hear: Callable[[list[FromLog]], None]) -> None:
        self._outbox = outbox
        self._hear = hear

    def hello(self) -> list[ToLog]:
        return self._outbox.hello()

    def take(self) -> list[ToLog]:
        return self._outbox.take()

    def expects_mail(self) -> bool:
        return True

    def preparation(self) -> None:
        return None

    def receive(self, mail: list[FromLog]) -> None:
        self._hear(mail)

    def failed(self, error: Exception | None) -> None:
        self._outbox.end_session()
