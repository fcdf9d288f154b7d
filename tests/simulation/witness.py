"""Watches the steps' side effects and what the workflows' code sees, and judges both by the ledger."""

from collections import defaultdict
from dataclasses import dataclass, field

from forerun.storage import events as ev


@dataclass(eq=False)
class View:
    """What the code in one VM has seen."""

    vm: object
    log: object = None  # None in a replay for a check
    sights: list = field(default_factory=list)
    firm: int = 0  # so many of the sights rest on committed events only
    uncommitted: list = field(default_factory=list)
    rests_on: dict = field(default_factory=dict)  # what was uncommitted when each step was called
    running: set = field(default_factory=set)  # the labels of its steps' bodies


class Witness:
    def __init__(self, ledger, happened):
        self.ledger = ledger
        self.views = {}
        self.body = None  # the one that is running now
        self.ran_ahead = False  # in the latest move
        self.chunks = []  # how many each execution emits, by its serial number
        self._happened = happened
        self._executions = defaultdict(list)
        self._keys = {}
        self._late = defaultdict(set)

    def view_of(self, vm):
        return self.views.get(vm) or self.views.setdefault(vm, View(vm))

    def hold_began(self, hold):
        view, (_, log) = self.view_of(hold.vm), self.ledger.claims[id(hold.claim)]
        self.ledger.expect(view.log in (None, log), f"{hold.run_id} went on in the VM of another log")
        if view.log is None:
            view.log = log
            log.views.append(view)

    def settle(self, hold):
        view = self.views[hold.vm]
        view.firm = len(view.sights)

    def body_began(self, info, label, checksum, chunks):
        """Returns the execution's serial number."""
        attempt, expect = self.body.attempt, self.ledger.expect
        hold, step, position = attempt.hold, attempt.call.step, info.step_id
        view = self.body.view = self.views[hold.vm]
        self.body.label = label
        view.running.add(label)
        log, where = view.log, f"the step at {position} of {info.run_id}"
        earlier = self._executions[log, position]
        # A stale holder can't know what its successor has committed. `_check_lateness` bounds it.
        expect(log.settled.get(position, hold.token + 1) > hold.token, f"{where} ran after its outcome")
        expect(info.attempt <= step.retry.attempts, f"{where} had too many attempts")
        expect(all(key == info.idempotency_key for key, _ in earlier), f"{where} changed its key")
        owner = self._keys.setdefault(info.idempotency_key, (log, position))
        expect(owner == (log, position), f"{where} has another step's key")
        if step.barrier:
            expect(position in log.started, f"{where} is a barrier, and ran before its start was stored")
            firm = self.ledger.results.issuperset(view.rests_on[label])
            expect(firm, f"{where} is a barrier, and ran on uncommitted results")
            logged = [
                each for each in log.events if type(each) is ev.StepStarted and each.position == position
            ]
            expect(all(each.digest == attempt.call.digest for each in logged), f"{where} changed arguments")
        if step.retry.attempts == 1:
            expect(not any(name == step.name for _, name in earlier), f"{where} ran more than once")
        self._happened["repeated executions"] += bool(earlier) and info.attempt == 1
        earlier.append((info.idempotency_key, step.name))
        self._check_lateness(hold, log, position)
        self.chunks.append(chunks)
        return len(self.chunks) - 1

    def call_began(self, view, label):
        view.rests_on[label] = list(view.uncommitted)

    def call_ended(self, view, label):
        if view.log and not view.vm.closed:
            self.ledger.expect(label not in view.running, f"{view.vm.run_id} went on while a body ran")

    def result_seen(self, view, serial, barrier):
        if view.log and serial not in self.ledger.results:
            view.uncommitted = [
                each for each in (*view.uncommitted, serial) if each not in self.ledger.results
            ]
            ahead, depth = len(view.uncommitted), 0 if barrier else view.vm.options.run_ahead
            self.ledger.expect(ahead <= depth, f"{view.vm.run_id} saw {ahead} uncommitted results")
            self._happened["results seen ahead"] += 1
            self.ran_ahead = True
            self._happened["results seen 10 ahead"] += ahead == 10

    def _check_lateness(self, hold, log, position):
        """After a cancel, a kill or a takeover, a hold starts at most depth + 1 more steps of a chain."""
        delivered_by = log.cancel_delivered_by
        unheard = log.cancel_requested and (delivered_by is None or hold.token < delivered_by)
        if unheard or log.run.ending or hold.token < log.run.token:
            late = self._late[hold, position.rpartition(".")[0]]
            late.add(position)
            self._happened["steps started too late"] += 1
            self.ledger.expect(
                len(late) <= hold.vm.options.run_ahead + 1,
                f"{hold.run_id} started {len(late)} steps of a chain after it was cancelled or taken away",
            )
