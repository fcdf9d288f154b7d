"""Watches the steps' bodies and what the workflows' code sees, and judges both by the ledger."""

import asyncio
from collections import Counter, defaultdict
from contextvars import ContextVar
from dataclasses import dataclass, field

from forerun.storage.codec.values import decode
from forerun.storage.model import events as ev

from .slots import is_within

DEFAULT_DEPTH = 2
# `BodyLoop` takes no notice of a block until it has lasted 0.05 s.
TIMEOUT_SLACK = 0.06
_USUAL_FAILURES = ("Flaky", "StepTimeout", "ProviderError", "TimeoutError", "UnavailableError")

current_body = ContextVar("simulation.body")


def depth_of(vm):
    return DEFAULT_DEPTH if vm.options.run_ahead is None else vm.options.run_ahead


def runs_at_most_once(step):
    return step.retry.attempts == 1 and not step.speculative


@dataclass(eq=False)
class View:
    """What the code in one VM has seen."""

    vm: object  # the VM's core, which is what the code can reach
    machine: object = None  # the whole VM, if a hold has it
    log: object = None  # None in a replay for a check
    sights: list = field(default_factory=list)
    firm: int = 0  # so many of the sights rest on committed events only
    uncommitted: list = field(default_factory=list)
    rests_on: dict = field(default_factory=dict)  # what was uncommitted when each step was called


class BodyRecord:
    """One execution of a step's body."""

    def __init__(self, serial, execution, view, label, now):
        attempt = execution.attempt
        self.serial, self.execution, self.view, self.label = serial, execution, view, label
        self.log, self.hold, self.info = view.log, attempt.hold, attempt.info()
        self.step, self.position, self.digest = attempt.call.step, attempt.call.position, attempt.call.digest
        self.rests_on = view.rests_on[label]
        self.loop = asyncio.get_running_loop()
        self.began, self.ended = now, None
        self.chunks = 0
        self.candidates = []  # the key of each call that it made through a route
        self.was_refused = False  # A candidate found its request wrong.

    def __str__(self):
        return f"the step at {self.position} of {self.info.run_id}"

    def is_overdue(self, now):
        """If so, the engine may have left it behind."""
        return self.step.timeout is not None and self.own_time(now) > self.step.timeout - TIMEOUT_SLACK

    def own_time(self, now):
        """For how long it has run, without the time in which others blocked its loop."""
        end = self.ended or now
        return (end - self.began) - sum(
            max(min(stop, end) - max(start, self.began), 0)
            for owner, start, stop in getattr(self.loop, "blocks", ())
            if owner is not self.execution
        )


class Witness:
    def __init__(self, world):
        self.world, self.ledger = world, world.ledger
        self.views = {}
        self.ran_ahead = False  # in the latest move
        self.bodies = []  # by serial number
        self.running = []
        self.effects = {}  # The outside world keeps the first one for each idempotency key.
        self.lost_workers = set()  # the log and position of each
        self._happened = world.happened
        self._executions = defaultdict(list)
        self._keys = {}
        self._late = defaultdict(dict)

    def view_of(self, vm):
        return self.views.get(vm) or self.views.setdefault(vm, View(vm))

    def hold_began(self, hold):
        view, log = self.view_of(hold.vm.core), self.ledger.claims[hold.run_id, hold.epoch]
        self.ledger.expect(view.log in (None, log), f"{hold.run_id} went on in the VM of another log")
        if view.log is None:
            view.log, view.machine = log, hold.vm
            log.views.append(view)

    def settle(self, hold):
        view = self.views[hold.vm.core]
        view.firm = len(view.sights)

    # What the code sees.

    def call_began(self, view, label):
        view.rests_on[label] = list(view.uncommitted)

    def call_ended(self, view, label):
        if view.log and not view.vm.closed:
            for body in self.running:
                if (body.view, body.label) == (view, label):
                    self.ledger.expect(body.is_overdue(self.world.now), f"the code went on while {body} ran")
                    self._happened["bodies left behind"] += 1

    def result_seen(self, view, serial, barrier):
        if view.log and serial not in self.ledger.results:
            view.uncommitted = [
                each for each in (*view.uncommitted, serial) if each not in self.ledger.results
            ]
            ahead, depth = len(view.uncommitted), 0 if barrier else depth_of(view.machine)
            self.ledger.expect(ahead <= depth, f"{view.vm.run_id} saw {ahead} uncommitted results")
            self._happened["results seen ahead"] += 1
            self.ran_ahead = True
            self._happened["results seen 10 ahead"] += ahead == 10

    # What bodies do.

    async def watch_body(self, execution, label, *args):
        """Stands in for the step's function, wherever that runs."""
        view = self.views[execution.attempt.hold.vm.core]
        body = BodyRecord(len(self.bodies), execution, view, label, self.world.now)
        self.bodies.append(body)
        if self.world.tell:
            self.world.tell(f"    body {body.serial}: {body}, {body.step.name}, epoch {body.hold.epoch}")
        self._check_start(body)
        self._check_repeat(body)
        self._check_lateness(body)
        if body.step.queue:
            self._check_slot(body)
        self._have_effect(body)
        self.running.append(body)
        current_body.set(body)
        try:
            return await body.step.fn(label, *args)
        finally:
            self.running.remove(body)
            body.ended = self.world.now

    def published(self, body, what):
        """Something that the body did through Forerun can now be seen from outside."""
        self.ledger.expect(self._is_firm(body), f"{what} of {body} was seen before the results it rests on")
        self._happened[f"{what} of a step that ran ahead"] += body.execution.ahead

    def _is_firm(self, body):
        return self.ledger.results.issuperset(body.rests_on)

    def _check_start(self, body):
        expect, log, position, epoch = self.ledger.expect, body.log, body.position, body.hold.epoch
        # A stale holder can't know what its successor has committed. `_check_lateness` bounds it.
        expect(log.settled.get(position, epoch + 1) > epoch, f"{body} ran after its outcome")
        expect(body.info.attempt <= body.step.retry.attempts, f"{body} had too many attempts")
        if body.step.barrier:
            expect(position in log.started, f"{body} is a barrier, and ran before its start was stored")
            expect(self._is_firm(body), f"{body} is a barrier, and ran on uncommitted results")

    def _check_slot(self, body):
        """Counts the bodies themselves, but for those that nothing can stop: lost and timed-out ones."""

        def counts(each):
            is_lost = each.log.ending or self.ledger.was_lost(each.log.run, each.hold.epoch)
            return each.step.queue == queue and not is_lost and not each.is_overdue(self.world.now)

        expect, queue = self.ledger.expect, body.step.queue
        expect(self.ledger.slots.use_admission(body.log, body.position), f"{body} ran with no slot")
        keys = Counter(each.label % 3 for each in (*self.running, body) if counts(each))
        expect(is_within(queue, keys), f"{body} is one body too many for {queue.name}")

    def _check_repeat(self, body):
        expect, place, key = self.ledger.expect, (body.log, body.position), body.info.idempotency_key
        first = self._keys.setdefault(key, body)
        is_retry = first.log is not body.log and first.log.run is body.log.run and first.label == body.label
        expect((first.log, first.position) == place or is_retry, f"{body} has another step's key")
        expect((body.step.name, body.digest) not in body.log.kept, f"{body} had completed before a repair")
        for earlier in self._executions[place]:
            expect(earlier.info.idempotency_key == key, f"{body} changed its key")
            if runs_at_most_once(body.step):
                expect(earlier.step is not body.step, f"{body} ran more than once")
            if earlier.info.attempt == body.info.attempt:
                self._happened["repeated executions"] += 1
                lost = self.ledger.was_lost(body.log.run, min(earlier.hold.epoch, body.hold.epoch))
                interrupted = earlier.hold.broken and earlier.execution.cancelling
                expect(lost or interrupted, f"{body} ran twice with no crash")
        self._executions[place].append(body)

    def _check_lateness(self, body):
        """After a cancel, kill or takeover, a chain starts at most depth + 1 steps, or one ordinary one."""
        hold, log = body.hold, body.log
        delivered_by = log.cancel_delivered_by
        unheard = log.cancel_requested and (delivered_by is None or hold.epoch < delivered_by)
        if unheard or log.ending or hold.epoch < log.run.epoch:
            late = self._late[hold, body.position.rpartition(".")[0]]
            late[body.position] = self._is_ordinary(body)
            self._happened["steps started too late"] += 1
            self.ledger.expect(
                len(late) <= depth_of(hold.vm) + 1 and sum(late.values()) <= 1,
                f"{hold.run_id} started {len(late)} steps of a chain after it was cancelled or taken away",
            )

    def _is_ordinary(self, body):
        """Whether the user has vouched neither for this step nor for its whole run."""
        return body.step.barrier or not (body.step.speculative or self.world.all_speculative)

    def _have_effect(self, body):
        if not self._is_ordinary(body):
            self._happened["steps started ahead"] += not self._is_firm(body)
            return
        self.check_grounds(body)
        first = self.effects.setdefault(body.info.idempotency_key, body)
        same = (first.step, first.digest) == (body.step, body.digest)
        self.ledger.expect(same, f"{body} was repeated with other arguments under the same key")
        self._happened["effects repeated"] += first is not body

    def check_grounds(self, body):
        self.ledger.expect(self._is_firm(body), f"{body} had an effect that rests on uncommitted results")

    # What the log does.

    def claimed(self, run):
        for body in self.running:
            if body.log.run is run and not body.is_overdue(self.world.now):
                lost = self.ledger.was_lost(run, body.hold.epoch)
                self.ledger.expect(lost, f"{run.id} moved while {body} was in flight")
                self._happened["bodies that outlived their hold"] += 1

    def isolated(self, hold):
        blocks = hold.holder.runner.body_loop.blocks
        guilty = any(owner.attempt.hold is hold for owner, _, _ in blocks)
        self.ledger.expect(guilty, f"{hold.run_id} was isolated, and had blocked nobody")

    def committed(self, log, epoch, event):
        """Judges one of a holder's events."""
        if type(event) is ev.StepAttributesSet:
            self.published(self.bodies[int(event.values["body"])], "an attribute")
        elif isinstance(event, ev.StepCompleted | ev.StepFailed | ev.StepRetrying):
            executions = self._executions[log, event.position]
            found = [
                each for each in executions if (each.hold.epoch, each.info.attempt) == (epoch, event.attempt)
            ]
            body = found[-1] if found else None
            if type(event) is ev.StepCompleted:
                own = body and decode(self.world.blob_cache.expand(event.value))[0] == body.serial
                self.ledger.expect(own, f"{log.run.id} has another attempt's result at {event.position}")
            else:
                self._check_failure(log, event, body)
            if body and (body.candidates or event.trace):
                self._check_route(event, body)

    def _check_failure(self, log, event, body):
        expect, kind = self.ledger.expect, event.failure.kind.rpartition(".")[2].rpartition(":")[2]
        self._happened[kind] += 1
        if kind == "StepCrashed":
            lost = self.ledger.was_lost(log.run, log.started.get(event.position, 0))
            lost = lost or (log, event.position) in self.lost_workers
            expect(lost, f"the step at {event.position} of {log.run.id} got StepCrashed with no crash")
        elif kind == "StepTimeout" and "remote" not in event.name:  # A remote one is timed from afar.
            spent = body.own_time(self.world.now) if body else 0.0
            due = body and spent > body.step.timeout - TIMEOUT_SLACK
            expect(due, f"the step at {event.position} of {log.run.id} timed out after {spent} s of its own")
        elif kind == "UnavailableError" and type(event) is ev.StepRetrying:
            back_at = min(entry["until"] for entry in event.trace)
            expect(event.retry_at > back_at - 0.01, f"{body} is to be retried before any candidate is back")
        else:
            expect(kind in _USUAL_FAILURES, f"{body} failed with {event.failure}")

    def _check_route(self, event, body):
        tries = +Counter({entry["key"]: entry["tries"] for entry in event.trace or ()})
        self.ledger.expect(tries == Counter(body.candidates), f"{body} called {body.candidates}: {tries}")
        retried = body.was_refused and type(event) is ev.StepRetrying
        self.ledger.expect(not retried, f"{body} is to be retried with a request that is wrong")
        self._happened["failovers"] += len(tries) > 1
