"""The whole engine in this process, on a memory store and a clock that can jump."""

import asyncio
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from forerun.actors.cluster.address import Address
from forerun.actors.cluster.store_access import StoreAccess
from forerun.actors.run.blob_cache import BlobCache
from forerun.actors.telemetry import notices
from forerun.client.pending import LoopWaiter, Pending, settle
from forerun.errors import DefinitionError, Divergence, EngineError
from forerun.storage.admin import browse, queries
from forerun.storage.db.sqlite import MEMORY, Sqlite
from forerun.storage.log import commands
from forerun.storage.log.batches import Letter
from forerun.storage.log.commit import Commit
from forerun.storage.log.log import Log
from forerun.storage.log.store import Store
from forerun.storage.log.succession import earlier_id
from forerun.storage.model.events import StepRetrying
from forerun.storage.model.messages import Forget, Reply
from forerun.storage.model.requests import AnyRequest, Outcome, Send, Start
from forerun.storage.model.rows import Pool, RunRow
from forerun.testing.code import Versions
from forerun.testing.mocks import MockingRunner, Mocks
from forerun.workflows.define.definition import Body
from forerun.workflows.define.steps import RunningStep, running_step
from forerun.workflows.holder.hold import Hold
from forerun.workflows.holder.holder import Holder, Observer
from forerun.workflows.holder.reviser import RunBlobs
from forerun.workflows.vm.replay import check_replay

_CLIENT = "client"
_QUIET_SECONDS = 1.0
_BLOCKS = (
    "an `async` step can't block while it waits for a run, since async steps share one event loop. "
    "Await the call's `.aio` form, or write the step as a plain `def`"
)


class LocalEngine(Observer):
    """A client's transport. All but the transport's methods run on the engine's own thread."""

    uses_ray = False

    def __init__(self, mocks: Mocks) -> None:
        self.mocks = mocks
        self.environment = ""  # Its steps run in the test's own process.
        self.skipped = 0.0
        self.divergences: dict[str, Divergence] = {}
        self.address = Address(f"local:{id(self)}")  # It only tells this store's handles from others.
        self.store = Store(Sqlite(MEMORY), self.now)
        self.access = StoreAccess(self.address, self.store)
        self._loop = asyncio.new_event_loop()
        self._log = Log(self.store)
        self._blobs = BlobCache(self.access)
        self._runner = MockingRunner(self._loop, mocks)
        self.loop = self._runner.body_loop  # Async steps and candidates run here.
        self.versions = Versions()
        self._holders: dict[str, Holder] = {}
        self._mail: list[Letter] = []
        self._pending: dict[int, Pending] = {}
        self._waiting_steps: dict[int, RunningStep] = {}  # The steps that are waiting, by request number.
        # Each call of `skip` returns when `skipped` has reached its number.
        self._skips: list[tuple[float, Future[None]]] = []
        self._asked_at = time.monotonic()
        self._scheduled = self._closed = False
        self._alarm: asyncio.TimerHandle | None = None
        self._thread = threading.Thread(target=self._loop.run_forever, name="forerun-local", daemon=True)
        self._thread.start()

    def now(self) -> float:
        return time.time() + self.skipped

    def submit(self, new: Sequence[Pending]) -> None:
        if self._closed:
            raise EngineError("this run belongs to a testing.local() block that has ended")
        on_body_loop = threading.current_thread() is self.loop.thread
        if on_body_loop and not isinstance(new[0].waiter, LoopWaiter):
            self._check_wont_block([pending.request for pending in new])
        self._loop.call_soon_threadsafe(self._accept, new, running_step.get())

    def flush(self) -> None:
        self._loop.call_soon_threadsafe(self._schedule)

    def forget(self, abandoned: Sequence[Pending]) -> None:
        if not self._closed:
            self._loop.call_soon_threadsafe(self._forget, abandoned)

    def ensure_engine(self, start: bool = True) -> bool:
        return True

    def announce(self) -> str:
        return self.environment

    def stop_engine(self, grace: float) -> None:
        raise EngineError("the local engine ends with its `with` block")

    def wind_down(self, grace: float, exiting: bool) -> None:
        """A test's steps end with its `with` block."""

    def skip(self, seconds: float) -> None:
        """Returns once that much time has passed, and every run is idle."""
        if self._closed or running_step.get():
            raise EngineError("only the test can skip time, inside its `with` block")
        # Real time doesn't count towards it, or a sleep of just that length would end only sometimes.
        done: Future[None] = Future()
        self._loop.call_soon_threadsafe(self._skips.append, (self.skipped + seconds, done))
        self.flush()
        done.result()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            asyncio.run_coroutine_threadsafe(self._wind_down(), self._loop).result()
            self._runner.close()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def retrying(self, hold: Hold, event: StepRetrying) -> None:
        notices.log(notices.of_retry(hold.run_id, event), encrypted=False)

    def ended(self, hold: Hold, fenced: bool) -> None:
        if hold.vm.ending and not fenced:
            self._check(self._id_now(hold), hold.vm.core.fn, hold.claim.base)

    def _id_now(self, hold: Hold) -> str:
        """An ended run has another id if its own has gone on to the next run."""
        for run in self.store.rows(RunRow, "id = ?", hold.run_id):
            for ended in (
                self.store.rows(RunRow, "id = ?", earlier_id(run.id, run.generation))
                if run.generation
                else ()
            ):
                if ended.base == hold.claim.base:
                    return ended.id
        return hold.run_id

    def _check(self, run_id: str, fn: Body, base: int) -> None:
        try:
            check_replay(
                fn,
                queries.events_between(self.store, run_id, base, 1 << 62),
                RunBlobs(self._blobs, run_id).fetch,
            )
        except Divergence as error:
            self.divergences[run_id] = Divergence(
                f"the run {run_id!r} of {fn.__qualname__} doesn't replay: {error}"
            )

    async def _wind_down(self) -> None:
        self._fail_all(EngineError("the testing.local() block has ended"))
        for holder in self._holders.values():
            holder.close()
        self._blobs.save()
        for status in ("running", "waiting", "suspended"):
            for run in browse.find_runs(self.store, status, limit=1 << 30):
                self._check(run.id, self.versions.body(run.version, run.workflow), run.base)

    def _check_wont_block(self, requests: list[AnyRequest]) -> None:
        """The run that an `async` step would wait for may need the loop that the step is blocking."""
        for request in filter(commands.waits, requests):
            if isinstance(request, Start | Send) or not commands.awaited(
                queries.get_run(self.store, request.run_id), request
            ):
                raise DefinitionError(_BLOCKS)

    def _accept(self, new: Sequence[Pending], step: RunningStep | None) -> None:
        self._asked_at = time.monotonic()
        for pending in new:
            self._pending[pending.number] = pending
            if step:
                self._waiting_steps[pending.number] = step
            self._mail.append((_CLIENT, pending.ask()))

    def _forget(self, abandoned: Sequence[Pending]) -> None:
        for pending in abandoned:
            self._pending.pop(pending.number, None)
            self._waiting_steps.pop(pending.number, None)
            self._mail.append((_CLIENT, Forget(pending.number)))

    def _fail_all(self, error: Exception) -> None:
        failed, self._pending = self._pending, {}
        settle((pending, error) for pending in failed.values())
        self._waiting_steps.clear()
        while self._skips:
            self._skips.pop()[1].set_exception(error)

    def _schedule(self) -> None:
        if not self._scheduled and not self._closed:
            self._scheduled = True
            self._loop.call_soon(self._round)

    def _round(self) -> None:
        self._scheduled = False
        if self._closed:
            return
        try:
            for name, holder in self._holders.items():
                if holder.advance():
                    self._schedule()
                self._mail += [(name, append) for append in holder.take()]
            due = self._log.next_due()
            if self._mail or (due is not None and due <= self.now()):
                commit = self._commit()
                replies = [each for each in commit.mail.pop(_CLIENT, ()) if isinstance(each, Reply)]
                self._deliver(commit)  # This comes before the replies, since it checks ended runs by replay.
                self._close_dedicated_holders()
                self._reply(replies)
            elif not self._scheduled:
                self._pass_time(math.inf if due is None else due)
        except Exception as error:
            self._fail_all(error)
            raise

    def _commit(self) -> Commit:
        self._blobs.save()
        letters, self._mail = self._mail, []
        commit = self._log.commit(letters, sweep=True)
        for notice in commit.notices:
            notices.log(notice, encrypted=False)
        self._schedule()
        return commit

    def _deliver(self, commit: Commit) -> None:
        for pool in commit.short_pools - self._holders.keys():
            holder = self._holders[pool] = Holder(
                self._runner,
                self._blobs,
                self.now,
                self._schedule,
                linger=0,
                slow_seconds=math.inf,  # The commit shares this thread, so nothing could overlap with it.
                observer=self,
                body_of=partial(self.versions.body, Pool.named(pool).version),
            )
            self._mail += [(pool, mail) for mail in holder.hello(pool, 1 << 30)]
        for name, mail in commit.mail.items():
            self._holders[name].receive(mail)

    def _close_dedicated_holders(self) -> None:
        writing = {name for name, _ in self._mail}
        for pool, holder in list(self._holders.items()):
            if Pool.named(pool).kind == "run" and not holder.holds and pool not in writing:
                self._log.disconnect(pool)
                self._holders.pop(pool).close()

    def _reply(self, replies: list[Reply]) -> None:
        outcomes: list[tuple[Pending, Outcome | Exception]] = []
        for reply in replies:
            self._waiting_steps.pop(reply.ticket, None)
            if pending := self._pending.pop(reply.ticket, None):
                request = pending.request
                fault = self.divergences.pop(request.run_id, None) if commands.waits(request) else None
                outcomes.append((pending, fault or reply.outcome))
        settle(outcomes)

    def _pass_time(self, due: float) -> None:
        """Jumps at once for a caller who waits. Else the test gets a moment to send something first."""
        due = min([due, *(holder.next_due() for holder in self._holders.values())])
        # A step that waits for a run doesn't keep the clock from jumping.
        waiting = set(self._waiting_steps.values())
        idle = all(each in waiting for each in self._runner.executions())
        asked = len(self._pending) > len(self._waiting_steps)
        quiet_for = time.monotonic() - self._asked_at
        if idle and (self._skips or (due < math.inf and (asked or quiet_for >= _QUIET_SECONDS))):
            self._jump(max(due - self.now(), 0.0))
        elif due < math.inf or self._skips:
            if self._alarm:
                self._alarm.cancel()
            self._alarm = self._loop.call_later(min(max(due - self.now(), 0.001), 0.1), self._schedule)

    def _jump(self, seconds: float) -> None:
        """Goes forward to the next timer, but not past the end of a `skip`."""
        reached = [skip for skip in self._skips if skip[0] <= self.skipped] if seconds else []
        for skip in reached:
            self._skips.remove(skip)
            skip[1].set_result(None)
        if seconds and not reached:
            self.skipped = min([self.skipped + seconds, *(end for end, _ in self._skips)])
        self._asked_at = time.monotonic()
        self._schedule()
