"""What an operator does, straight on the store and beside the engine: repair, schedule and prune."""

from contextlib import suppress
from datetime import datetime
from types import SimpleNamespace

from msgspec.structs import replace

from forerun.actors.cluster.address import Address
from forerun.actors.cluster.store_access import StoreAccess
from forerun.client import repair as planning
from forerun.errors import NotFound, RepairRefused, StoreUnavailable
from forerun.storage.admin import pruning, queries, repair
from forerun.storage.log import schedules
from forerun.storage.log.store import Store
from forerun.storage.model import events as ev
from forerun.storage.model.requests import Cancel, Kill, PauseQueue

from .client import VERSIONS
from .ledger import require
from .plans import CHAT, RUN_IDS
from .program import QUEUES, program

_CHORES = ("retry", "fork", "upgrade", "schedule", "prune", "pause")
_SCHEDULE = "tick"
_RESTS_A_SCHEDULE = 8


class Upkeep:
    def __init__(self, world):
        self.world, self.ledger, self.store, self.rng = world, world.ledger, world.store, world.rng
        self.chores = self.rng.sample(_CHORES, self.rng.choice((0, 0, 0, 1, 1, 2)))
        self.scheduled = False
        self._left = self.rng.choice((1, 2, 4))
        self._rests = 0
        self._client = SimpleNamespace(access=StoreAccess(Address("memory:"), self.store))
        self._checked = {}  # each run's row, as it was when its log was checked for an upgrade
        self._overlap = self.rng.choice(("skip", "allow"))

    def do_chore(self):
        """False if none is left to do."""
        runs = [run for run in self.ledger.runs.values() if not run.pruned]
        if self.chores and self._left and runs:
            chore, run = self.rng.choice(self.chores), self.rng.choice(runs)
            if run.id == CHAT and chore in ("fork", "upgrade"):
                chore = "retry"
            if chore == "retry":
                run = self.rng.choice([run for run in runs if _is_unhappy(run)] or runs)
                if not _is_unhappy(run) and self.world.stormy and not all(run.ending for run in runs):
                    self.world.client.ask(self.rng.choice((Cancel, Kill))(run.id))  # to retry later
                    return True
            if self.world.tell:
                self.world.tell(f"    operator: {chore} {run.id}")
            self._left -= 1
            self.world.store_changed = True
            getattr(self, "_" + chore)(run)
            return True
        return False

    def at_rest(self):
        """Checks the schedule, and deletes it after a while so that the simulation can end."""
        if not self.scheduled:
            return
        row = schedules.get(self.store, _SCHEDULE)
        require(row.paused or row.due_at > self.world.now - 0.01, f"the schedule missed {row.due_at}")
        ticks = [run for run in self.ledger.runs.values() if run.id.startswith(_SCHEDULE + "@")]
        began = [run.logs[0].events[0].at for run in ticks]
        for run, at in zip(ticks, began, strict=True):
            tick = datetime.fromisoformat(run.id.partition("@")[2]).timestamp()
            require(0 <= at - tick < 60, f"{run.id} began at {at}, when it wasn't the latest tick")
        for run, next_began in zip(ticks, began[1:], strict=False) if self._overlap == "skip" else ():
            require(run.ending and run.ending.at < next_began + 0.01, f"a tick overlapped {run.id}")
        self._rests += 1
        if self._rests >= _RESTS_A_SCHEDULE or len(ticks) >= 3 or row.paused:
            schedules.delete(self.store, _SCHEDULE)
            self.world.happened["ticks"] += len(ticks)
            self.scheduled = False

    def _insist(self, write, *args):
        """Repeats a write whose outcome is unknown, as its caller would."""
        while True:
            with suppress(StoreUnavailable), self.world.shaky_store():
                return write(self.store, *args)

    # Every step's arguments depend on all that the code has seen, so few repairs would do without force.

    def _retry(self, run):
        with suppress(RepairRefused):  # A child is still being cancelled.
            restarts = planning.check_retry(self._client, run.id, force=True)
            logs = [len(self.ledger.runs[each.run_id].logs) for each in restarts]
            for _ in range(self.rng.choice((1, 2))):  # a double click
                self._insist(repair.retry, restarts, True)
            for each, before in zip(restarts, logs, strict=True):
                retried = self.ledger.runs[each.run_id]
                require(len(retried.logs) == before + 1, f"{retried.id} was not retried just once")
            self.world.happened["children retried"] += len(restarts) > 1

    def _fork(self, source):
        history = queries.history(self.store, source.id)
        steps = [each.position for each in history if isinstance(each, ev.StepEvent)]
        run_id, step = f"fork{next(self.world.client.numbers)}", self.rng.choice([None, None, *steps[-4:]])
        code = self.rng.choice((None, repair.Code(program.reference, VERSIONS[1], "")))
        with suppress(RepairRefused):
            restarts = planning.plan_fork(self._client, source.id, run_id, step, None, force=True)
            for each in restarts:
                each.code = code
                self.ledger.versions[each.run_id] = code.version if code else each.source.version
            self._insist(repair.fork, restarts, True)
            require(self.ledger.runs[run_id].copied, f"{run_id} was not stored")

    def _upgrade(self, run):
        now = queries.get_run(self.store, run.id)
        row = self._checked.pop(run, now)
        if row.outcome:
            return
        stale = (row.length, row.forked_to) != (now.length, now.forked_to)
        code = repair.Code(program.reference, self.rng.choice(VERSIONS), "", row.leeway)
        with suppress(StoreUnavailable), self.world.shaky_store():
            moved = repair.upgrade(self.store, [(row, code)])
            require(
                moved != stale, f"{run.id} was checked at {row.length} of {now.length}, and moved: {moved}"
            )
        if self.rng.random() < 0.3:
            self._checked[run] = now

    def _schedule(self, run):
        if self.scheduled:
            self._insist(schedules.set_paused, _SCHEDULE, self.rng.random() < 0.3)
        elif not self._rests:
            client = self.world.client
            start = replace(client.new_start("", client.planner.plans()[:1]), wait=False)
            self.ledger.versions[_SCHEDULE] = start.version
            self._insist(
                schedules.put, schedules.ScheduleRow(_SCHEDULE, "* * * * *", "UTC", self._overlap, start)
            )
            self.scheduled = True

    def _pause(self, run):
        paused = self.ledger.slots.paused
        queue = self.rng.choice(list(self.ledger.slots.admissions) or [QUEUES["s0"].limits()])
        self._insist(Store.perform, [PauseQueue("", queue, True)])
        paused[queue.name] = queue

    def resume_a_queue(self):
        """False if none is paused."""
        if not (paused := self.ledger.slots.paused):
            return False
        self.world.store_changed = True
        self._insist(Store.perform, [PauseQueue("", paused.popitem()[1], False)])
        return True

    def _prune(self, run):
        world = self.world
        # Pruning forgets idempotency keys, so a request that is still being resent could count twice.
        if CHAT in self.ledger.runs:  # It would take the chat's unread messages, and its earlier runs.
            return
        if world.client.is_asking():
            self._left += 1
            return
        age = self.rng.choice((0, 0, 10))
        runs = [run for run in self.ledger.runs.values() if not run.pruned]
        for ended in (run for run in runs if run.ending):
            world.audit.check_run(ended)
        self._insist(pruning.prune, age)
        for run in runs:
            try:
                row = queries.get_run(self.store, run.id)
                require(not row.ended_at or row.ended_at > world.now - age, f"{run.id} was not pruned")
            except NotFound:
                require(
                    run.ending and run.ending.at < world.now - age + 0.01, f"{run.id} was pruned too soon"
                )
                run.pruned = True
                world.happened["pruned runs"] += 1
                if run.id in RUN_IDS:
                    world.client.unstarted.append(run.id)  # its id is free again


def _is_unhappy(run):
    return isinstance(run.ending, ev.Failed | ev.Cancelled | ev.Killed)
