"""Carries requests straight to the store, by the transaction code that a log actor uses."""

import threading
import time
from functools import partial
from typing import TypeVar

from forerun.client.pending import Pending
from forerun.client.transport.base import PendingOwner
from forerun.errors import NotFound, StoreUnavailable
from forerun.storage.admin import queries
from forerun.storage.log import commands, verdicts
from forerun.storage.log.store import Store
from forerun.storage.model.requests import (
    OK,
    PENDING,
    AwaitEnd,
    AwaitReply,
    AwaitVerdict,
    Outcome,
    Request,
)
from forerun.storage.model.rows import KeyRow, Row, RunRow

R = TypeVar("R", bound=Row)
_WRITE_PATIENCE = 60.0
_WRITES_A_COMMIT = 1000
_QUICKEST_POLL, _SLOWEST_POLL = 0.0005, 0.1


class StoreTransport:
    """One thread commits the pending writes, and polls for the outcomes of the pending waits."""

    def __init__(self, owner: PendingOwner) -> None:
        self._owner, self._access = owner, owner.access
        self._work = threading.Event()
        self._thread: threading.Thread | None = None
        self._seen_live_at = 0.0
        self._closed = False

    def flush(self) -> None:
        """Has the thread look at the pending requests now. The owner calls it under its lock."""
        self._work.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._carry, name="forerun-client", daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._work.set()

    def join(self) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _carry(self) -> None:
        pause: float | None = None
        while not self._closed:
            if self._work.wait(pause):
                pause = _QUICKEST_POLL
            self._work.clear()
            spent = 0.0
            try:
                spent = self._carry_once()
            except StoreUnavailable as error:
                self._give_up_on_writes(error)
                pause = _SLOWEST_POLL
            except Exception as error:
                self._owner.fail_all(error)
            if not self._owner.pending_for_store():
                pause = None
            else:  # However many requests wait, polling takes a small share of the time.
                pause = max(min((pause or 0) * 1.3, _SLOWEST_POLL), _QUICKEST_POLL, 4 * min(spent, 0.2))

    def _carry_once(self) -> float:
        """Returns how long it took to check on the waits."""
        if not (open := self._owner.pending_for_store()):
            return 0.0
        starts = any(commands.may_start(pending.request) and not pending.stored for pending in open)
        self._owner.announce_if_needed()
        # A look at the engine costs more than a poll does, so a recent look is trusted.
        recent = not starts and time.monotonic() < self._seen_live_at + _SLOWEST_POLL
        live = recent or self._owner.ensure_engine(start=starts)
        if not (open := self._owner.pending_for_store()):
            return 0.0
        self._write([pending for pending in open if not pending.stored and commands.writes(pending.request)])
        waits = [pending for pending in open if commands.waits(pending.request)]
        began = time.monotonic()
        checked = self._access.call(_check_all, [each.wait or each.request for each in waits], live)
        spent = time.monotonic() - began
        done = []
        for pending, (wait, outcome) in zip(waits, checked, strict=True):
            pending.wait = wait
            if outcome:
                done.append((pending, outcome))
        self._owner.settle(done)
        waiting = not set(waits).isdisjoint(self._owner.pending_for_store())
        if waiting and not recent and (live if starts else self._owner.ensure_engine()):
            self._seen_live_at = time.monotonic()
        return spent

    def _write(self, writes: list[Pending]) -> None:
        for start in range(0, len(writes), _WRITES_A_COMMIT):
            batch = writes[start : start + _WRITES_A_COMMIT]
            done = []
            outcomes = self._access.call(Store.perform, [each.request for each in batch])
            for pending, outcome in zip(batch, outcomes, strict=True):
                pending.stored = True
                if outcome != OK or not commands.waits(pending.request):
                    done.append((pending, outcome))
            self._owner.settle(done)

    def _give_up_on_writes(self, error: StoreUnavailable) -> None:
        """A wait outlasts any outage. A plain write fails after a while, so that its caller can react."""
        too_old = time.monotonic() - _WRITE_PATIENCE
        late = [each for each in self._owner.pending_for_store() if each.made_at < too_old]
        self._owner.settle([(each, error) for each in late if not commands.waits(each.request)])


def _check_all(
    store: Store, requests: list[Request], live: bool
) -> list[tuple[Request, Outcome | Exception | None]]:
    """For each request, what to look for from now on, and its answer if it has one."""
    checked: list[tuple[Request, Outcome | Exception | None]] = []
    for request in requests:
        try:
            run = queries.get_run(store, request.run_id)
            checked.append((wait := commands.wait_of(run, request), _check(store, run, wait, live)))
        except NotFound as error:
            checked.append((request, error))
    return checked


def _check(store: Store, run: RunRow, wait: Request, live: bool) -> Outcome | None:
    if isinstance(wait, AwaitVerdict):  # Waiting for a verdict never starts an engine.
        return verdicts.awaited(run, wait.receipt, partial(_row, store, KeyRow)) or (
            None if live else PENDING
        )
    if isinstance(wait, AwaitReply):
        outcome = commands.awaited_reply(run, _row(store, KeyRow, wait.call))
    elif isinstance(wait, AwaitEnd):
        outcome = commands.awaited_end(run, wait, partial(_row, store, RunRow))
    else:
        outcome = commands.awaited(run, wait)
    # A new engine tries stalled runs again, so a run counts as stalled only while an engine is live.
    return None if outcome and outcome.status == "stalled" and not live else outcome


def _row(store: Store, kind: type[R], id: str) -> R | None:
    rows = store.rows(kind, "id = ?", id)
    return rows[0] if rows else None
