"""A log actor gathers its peers' mail, commits it in one transaction, and sends what follows."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from forerun.actors.alarm import Alarm
from forerun.actors.cluster import memory, spawn
from forerun.actors.cluster.address import SUPERVISOR, Address, log_name
from forerun.actors.cluster.settings import Settings
from forerun.actors.cluster.store_access import StoreAccess
from forerun.actors.log.channel import BatchReply, unpack_batch
from forerun.actors.log.relay_listener import RelayListener
from forerun.actors.log.sessions import Session
from forerun.actors.log.transports import Send, SocketTransport, listen_once, this_node
from forerun.actors.supervisor.liveness import restart_when_frozen
from forerun.actors.telemetry import notices
from forerun.actors.telemetry.metrics import LogMetrics
from forerun.actors.tuning import calm_collector
from forerun.errors import StoreError, StoreUnavailable
from forerun.storage.db import doorbell
from forerun.storage.log.batches import Letter
from forerun.storage.log.commit import Commit
from forerun.storage.log.home_log import HomeLog
from forerun.storage.log.log import Log
from forerun.storage.log.store import Store, sqlite_path
from forerun.storage.model.events import pack
from forerun.storage.model.messages import Drain, Evict
from forerun.storage.model.rows import Shard
from forerun.storage.model.run_states import offers_to
from forerun.workflows.vm.loop import resolve

logger = logging.getLogger("forerun")

_TICK_SECONDS = 0.05  # how long a write that went straight to the store may go unnoticed
SLOW_TICK_SECONDS = 0.25
_UNRESPONSIVE_SECONDS = 1.0
_FORGOTTEN_SECONDS = 120.0
_ASK_FOR_GROWTH_EVERY = 0.25
_WARNING_SECONDS = 30.0


class LogDriver:
    """What both kinds of log actor do. All that arrives during a commit goes into the next one."""

    def __init__(self, address: Address, name: str) -> None:
        calm_collector()
        memory.shield()
        self._address = address
        self._sockets = os.environ.get("FORERUN_SOCKETS") != "0"
        self._loop = asyncio.get_running_loop()
        self._store: Store | None = None
        self._log: Log | None = None
        self._listener: RelayListener | None = None
        self._access = StoreAccess(address)
        self._sessions: dict[str, Session] = {}
        self._letters: list[Letter] = []
        self._callers: set[str] = set()
        self._orders: list[asyncio.Future[bool]] = []
        self._scheduled = self._sweep = False
        self._alarm = Alarm(self._loop, partial(self._schedule, sweep=True))
        self._tick_seconds = _TICK_SECONDS
        self._trouble = ""
        self._quiet_until = 0.0
        self._commits = self._letters_committed = 0
        self._metrics = LogMetrics(self._access, name)
        self._loop.call_soon(self._tick)

    async def exchange(self, data: bytes) -> bytes:
        returned: asyncio.Future[bytes] = self._loop.create_future()
        self._accept(data, partial(resolve, returned))
        return await returned

    async def offer_socket(self, node: str) -> str | None:
        """A quicker way to `exchange`, for a peer on this node."""

        def make_end() -> SocketTransport:
            end: SocketTransport = SocketTransport(
                lambda data: self._accept(data, end.send), lambda error: None
            )
            return end

        return await listen_once(make_end) if self._sockets and node == this_node() else None

    async def order(self, mail: Drain | Evict) -> bool:
        """For the supervisor. Returns whether it was committed."""
        self._letters.append((SUPERVISOR, mail))
        self._orders.append(done := self._loop.create_future())
        self._schedule()
        return bool(await done)

    async def marker(self, number: int) -> None:
        """Shows the counts of the store's runs in the dashboard, as a task's name."""
        await self._metrics.markers.serve(number)

    async def describe(self) -> dict[str, Any]:
        seats = self._log.placement.seats if self._log else {}
        return {
            "pid": os.getpid(),
            "commits": self._commits,
            "writes": self._letters_committed,
            "holders": {name: len(seat.runs) for name, seat in seats.items() if not seat.node},
            "open_calls": sum(len(session.calls) for session in self._sessions.values()),
            "trouble": self._trouble,
        }

    def _accept(self, data: bytes, reply: Send) -> None:
        call, now = unpack_batch(data), time.monotonic()
        session = self._sessions.get(call.peer)
        if session is None or session.id != call.session:
            if call.number or (session and session.id > call.session):
                reply(pack(BatchReply(-1)))
                return
            self._disconnect(call.peer)
            session = self._sessions[call.peer] = Session(call.session, now)
        session.calls.append(reply)
        session.active_at = now
        if self._log:
            self._log.placement.set_responsive(call.peer, True)
        if call.mail:
            self._letters += [(call.peer, mail) for mail in call.mail]
            self._callers.add(call.peer)
            self._schedule()
        else:
            session.answer(now)

    def _schedule(self, sweep: bool = False) -> None:
        self._sweep = self._sweep or sweep
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._commit)

    def _open_log(self) -> Log:
        if self._log is None:
            self._store = self._store or self._open_store()
            # A node that can't reach the store must open no session. The homes take back their offers only
            # from a silent node, and they read every awaited run again for each new session.
            self._store.query("SELECT 1")
            if self._store.db.is_remote and not self._listener:
                self._listener = RelayListener(self._store.db, self._post)
            self._log = self._new_log(self._store, self._listener.key if self._listener else b"")
        return self._log

    def _post(self, letter: Letter) -> None:
        self._letters.append(letter)
        self._schedule()

    def _new_log(self, store: Store, relay_key: bytes) -> Log:
        raise NotImplementedError

    def _open_store(self) -> Store:
        store = self._address.open(create=False)
        store.rings = False
        return store

    def _commit(self) -> None:
        letters, callers, orders, sweep = self._letters, self._callers, self._orders, self._sweep
        self._letters, self._callers, self._orders, self._scheduled, self._sweep = [], set(), [], False, False
        committed = True
        if letters or sweep:
            began = time.monotonic()
            try:
                heard, writes = (log := self._open_log()).hear(letters)
                if heard:  # What needs no commit doesn't wait for one.
                    self._send(heard)
                commit = log.commit(writes, sweep) if writes or sweep or log.has_work() else None
                if commit and sweep:
                    commit.due(log.next_due())
            except Exception as error:
                self._start_over(error)
                committed = False
            else:
                spent = time.monotonic() - began
                if commit:
                    self._follow(commit)  # The replies leave first, since their callers are waiting.
                self._metrics.seconds.add(spent)
                if letters:
                    self._metrics.sizes.add(len(letters))
                self._commits += 1
                self._letters_committed += len(letters)
                self._trouble = ""
                log.store.db.tidy()
        now = time.monotonic()
        for peer in callers:
            if session := self._sessions.get(peer):
                session.answer(now)
        for done in orders:
            resolve(done, committed)

    def _follow(self, commit: Commit) -> None:
        self._send(commit)

    def _send(self, commit: Commit) -> None:
        now = time.monotonic()
        # Holders are answered first, since they have work to do, and their mail tends to be made last.
        for peer, mail in reversed(commit.mail.items()):
            if session := self._sessions.get(peer):
                session.add(mail)
                session.answer(now)
        self._set_alarm(commit.next_due)
        for notice in commit.notices:
            notices.log(notice, encrypted=bool(self._address.keys))

    def _start_over(self, error: Exception) -> None:
        self._trouble = str(error)
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_SECONDS
            logger.warning("%s", error, exc_info=not isinstance(error, StoreError))
        lasting = isinstance(error, StoreError) and not isinstance(error, StoreUnavailable)
        for session in self._sessions.values():
            session.end(BatchReply(-1, error=str(error) or repr(error), lasting=lasting))
        self._sessions.clear()
        self._letters = [letter for letter in self._letters if letter[0] == SUPERVISOR]
        self._log = None

    def _disconnect(self, peer: str) -> None:
        if session := self._sessions.pop(peer, None):
            session.end(BatchReply(-1))
            self._letters = [letter for letter in self._letters if letter[0] != peer]
            if self._log:
                self._log.disconnect(peer)

    def _set_alarm(self, due: float | None) -> None:
        if due is not None and due - time.time() < self._tick_seconds:  # Later ticks see to the rest.
            self._alarm.set(due)

    def _tick(self) -> None:
        self._loop.call_later(self._tick_seconds, self._tick)
        try:
            log = self._open_log()
            self._set_alarm(log.next_due())
        except StoreError as error:
            self._start_over(error)
            return
        now = time.monotonic()
        for peer, session in list(self._sessions.items()):
            session.stop_deferring()
            session.answer(now)
            silence = 0.0 if session.calls else now - session.active_at
            if log.placement.set_responsive(peer, silence < _UNRESPONSIVE_SECONDS):
                # It has not claimed these runs, so they need not wait until Ray gives up on its node.
                self._post((peer, Evict(offers_to(peer))))
            if silence > _FORGOTTEN_SECONDS:
                self._disconnect(peer)


class LogActor(LogDriver):
    """The home of one shard of the runs."""

    def __init__(self, address: Address, settings: Settings, index: int) -> None:
        super().__init__(address, log_name(index))
        self._shard = Shard(index, address.shards)
        self._growth_asked_until: dict[str, float] = {}
        self._actors: dict[str, Any] = {}
        if index == 0:
            self._watching = self._loop.create_task(self._watch_supervisor(settings.silence_limit))

    def __repr__(self) -> str:
        return f"Forerun log {self._shard.index + 1} of {self._shard.count}"

    async def notify(self) -> None:
        """Another log actor has made something in this shard due."""
        self._schedule(sweep=True)

    async def call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Uses the store for a process that can't open its file."""
        return await asyncio.to_thread(self._access.call, fn, *args, **kwargs)

    async def describe(self) -> dict[str, Any]:
        return {"shard": self._shard.index, **await super().describe()}

    async def _watch_supervisor(self, silence_limit: float) -> None:
        while True:
            with suppress(ValueError):  # The supervisor is made after the log actors.
                await restart_when_frozen(self._address.actor(SUPERVISOR), silence_limit)
            await asyncio.sleep(silence_limit / 4)

    def _new_log(self, store: Store, relay_key: bytes) -> Log:
        return HomeLog(store, self._shard, relay_key)

    def _open_store(self) -> Store:
        store = super()._open_store()
        if self._shard.count == 1 and (bell := doorbell.install(store.id)):
            self._loop.add_reader(bell, self._answer_bell, bell)
            # Every writer is then on this machine, and can wake this actor.
            if sqlite_path(self._address.url):
                self._tick_seconds = SLOW_TICK_SECONDS
        return store

    def _answer_bell(self, bell: socket.socket) -> None:
        """Any local user can ring, so a ring leads to a write only if something is due."""
        with suppress(BlockingIOError):
            bell.recv(1)
        with suppress(StoreError):  # The next tick meets the same error, and reports it.
            if self._log:
                self._set_alarm(self._log.next_due())

    def _follow(self, commit: Commit) -> None:
        super()._follow(commit)
        for index in commit.other_shards:
            self._signal(log_name(index), "notify")
        now = time.monotonic()
        if pools := [pool for pool in commit.short_pools if now > self._growth_asked_until.get(pool, 0.0)]:
            self._growth_asked_until = {
                pool: until for pool, until in self._growth_asked_until.items() if until > now
            }
            self._growth_asked_until.update(dict.fromkeys(pools, now + _ASK_FOR_GROWTH_EVERY))
            self._signal(SUPERVISOR, "grow", pools)

    def _signal(self, name: str, method: str, *args: object) -> None:
        """Passes a commit's news to other actors. Losing it only delays them: the store has it too."""
        with suppress(ValueError):
            actor = self._actors.get(name) or self._actors.setdefault(name, self._address.actor(name))
            getattr(actor, method).remote(*args)


def start_log_actors(address: Address, settings: Settings, node: str = "") -> list[Any]:
    """They stay with the supervisor. On a worker node, a partition would stop all the runs of a shard."""
    place = spawn.near_store(address, node)
    return [
        spawn.spawn(address, log_name(index), LogActor, address, settings, index, **place)
        for index in range(address.shards)
    ]
