"""Checks by fresh replay: whenever the engine is at rest, and once every run has ended."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial

from forerun.errors import Divergence
from forerun.storage.admin import queries
from forerun.storage.codec.values import decode
from forerun.storage.db.checksums import unseal
from forerun.storage.db.transaction import read_row
from forerun.storage.log import commands
from forerun.storage.model import events as ev
from forerun.storage.model.requests import AwaitReply
from forerun.storage.model.rows import QueueRow
from forerun.storage.model.run_states import backlog_of
from forerun.storage.model.stretches import in_force
from forerun.workflows.holder.reviser import RunBlobs
from forerun.workflows.vm.vm import VM

from .hosts import CRASH_LOOP, FAILED_FETCH
from .ledger import Violation, require
from .plans import CHAT
from .program import program
from .witness import TIMEOUT_SLACK, runs_at_most_once


@dataclass
class Replay:
    sights: list
    undone: list  # what a holder would have to do at once
    hooks: list  # the names that the code waits on
    suspensions: list
    due: float
    open_steps: list  # the position, name and digest of each


class _Blobs(RunBlobs):
    def fetch(self, key):
        """An earlier run of the chat has taken its revisions to another id."""
        return (
            self._store.kept[key.digest]
            if self._run_id == CHAT and not isinstance(key, str)
            else super().fetch(key)
        )


def replay(world, log):
    vm = VM(lambda: program.fn, _Blobs(world.blob_cache, log.run.id))
    vm.allow(ev.Leeway(forced=True))
    try:
        with vm:
            for event in log.events:
                vm.feed(event, replaying=True)
        undone = [
            *vm.take_decisions(),
            *(f"the step at {call.position}" for call in vm.calls.open_calls.values() if _is_ready(vm, call)),
            *sorted(kind.__name__ for kind in vm.owed_events),
            *(["ending"] if vm.ending else []),
        ]
        hooks = [hook.name for hook in vm.hooks.observed.values()]
        sights = world.witness.view_of(vm.core).sights
        open_steps = [(call.position, call.step.name, call.digest) for call in vm.calls.open_calls.values()]
        return Replay(sights, undone, hooks, list(vm.suspensions.open), vm.next_due(), open_steps)
    except Divergence as error:
        raise Violation(f"the log of {log.run.id} doesn't replay: {error}") from None
    finally:
        vm.close()
        world.witness.views.pop(vm.core, None)


def _is_ready(vm, call):
    ticket = vm.slots.tickets.get(call.position)
    return not (call.resting or (ticket and not ticket.is_admitted)) or call.waiter.held_back


class Audit:
    def __init__(self, world):
        self.world, self.ledger, self.store = world, world.ledger, world.store
        self._replays = {}

    def replay(self, log):
        key = log, len(log.events)
        return self._replays.get(key) or self._replays.setdefault(key, replay(self.world, log))

    def at_rest(self, run):
        """Nothing is on its way, so the run must be waiting for something that hasn't happened."""
        row = queries.get_run(self.store, run.id)
        self.ledger.slots.check_at_rest(run, row.status)
        if row.status == "stalled":
            require(CRASH_LOOP in row.detail, f"{run.id} stalled: {row.detail}")
        elif row.status == "queued":
            has_room = self.ledger.slots.has_room(run.options.queue, run.options.key_hash)
            require(not has_room, f"{run.id} is queued, and its queue has room")
        elif row.status == "running" and not row.held:
            hosts = [
                host for host in self.world.hosts if row.holder == backlog_of(host.pool) and host.takes_runs
            ]
            full = [
                host.is_stuck or any(len(holder.holds) >= host.capacity for holder in host.holders)
                for host in hosts
            ]
            require(full and all(full), f"{run.id} is stranded in the backlog {row.holder}")
        elif row.status == "running":
            self._check_held(run, row)
        elif row.detail == FAILED_FETCH:
            require(row.due_at, f"{run.id} will never try again to read a large value")
        else:
            found = self.replay(run.log)
            require(row.detail, f"{run.id} is {row.status} for nothing that it names")
            require(not found.undone, f"{run.id} is parked, and has this to do: {found.undone}")
            wakes = row.due_at is not None and row.due_at <= found.due
            require(wakes or found.due == float("inf"), f"{run.id} would sleep through {found.due}")
        return row

    def _check_held(self, run, row):
        world = self.world
        host = next((host for host in world.hosts if host.name == row.holder), None)
        if host and host.is_stuck:
            return
        hold = host and host.hold_of(run.id)
        require(hold, f"{run.id} is stranded with {row.holder}")
        attempts = hold.attempts.live.values()
        running = [body for body in world.witness.running if body.execution.attempt in attempts]
        if host.paused or host.retired:
            # The start of an at-most-once step is in the log, so no other holder could run it.
            pinned = any(runs_at_most_once(each.call.step) for each in attempts)
            require(running or pinned, f"{run.id} has no body in flight, and stays on a blocked actor")
        # A body that hasn't begun waits for the loop, or for a thread that another has.
        queued = attempts and any(body.loop in host.loops for body in world.witness.running)
        waits = running or queued or hold.next_due() < world.now + 1
        require(waits, f"{run.id} is stranded with {row.holder}")
        for body in running:
            if body.step.timeout and not body.step.remote:
                in_time = body.own_time(world.now) < body.step.timeout + TIMEOUT_SLACK
                require(in_time or body.execution.timed_out, f"{body} runs on past its timeout")

    def check_capacities(self):
        """At rest, each log knows whether each actor takes runs."""
        for host in self.world.hosts:
            for desk in () if host.is_stuck else host.desks:
                known = desk.line.log.log.placement.seats[host.name].capacity
                room = 0 if host.paused or host.retired else host.capacity
                require(known == room, f"{host.name} has room for {room} runs, and its log thinks {known}")
        for uplink in self.world.uplinks:
            home = uplink.line.log.log.placement
            known = {
                each.holder for each in home.vacancies() if home.seats[each.holder].node == uplink.line.name
            }
            actual = {each.holder for each in uplink.vacancies()} - home._drained.keys()
            require(known == actual, f"{uplink.line.name} has room on {actual}, and its home thinks {known}")

    def check_waits(self):
        """At rest, no caller waits for what the store has."""

        def overdue(tx, wait):
            run = tx.run(wait.run_id)
            if isinstance(wait, AwaitReply):
                tx.keys.get(wait.call)
            return commands.end_of_wait(tx, run, wait)

        for log in self.world.logs if self.world.nodes else ():
            for waits in log.log._waits.by_run.values():
                for wait in waits.values():
                    outcome = self.store.transact(partial(overdue, wait=wait))
                    require(not outcome, f"{wait!r} was never told of {outcome!r:.100}")

    def look_at_chunks(self):
        """Reads each new chunk as soon as anyone could."""
        streaming, witness = self.world.db.streaming, self.world.witness
        for run in (self.ledger.runs[run_id] for run_id in sorted(streaming)):
            while chunks := queries.chunks(self.store, run.id, "default", run.chunks_seen):
                run.chunks_seen += len(chunks)
                for chunk in chunks:
                    witness.published(witness.bodies[decode(chunk.value)[0]], "a chunk")
        streaming.clear()

    def at_end(self):
        for run in self.ledger.runs.values():
            if not run.pruned:
                self.check_run(run)
        for id, state in self.store.query("SELECT id, state FROM queues"):
            queue = read_row(QueueRow, id, state)
            require(queue is not None, f"the row of the queue {id} is damaged")
            require((queue.running, queue.waiting) == (0, 0), f"a slot has leaked: {queue}")
        for table in ("tokens", "suspensions WHERE status = 'open'", "runs WHERE ended_at IS NULL"):
            require(not self.store.query(f"SELECT id FROM {table}"), f"rows are left in {table}")
        for table in ("lanes", "tickets"):
            require(not self.store.query(f"SELECT id FROM {table}"), f"a slot has leaked in {table}")
        for counter in self.world.client.counters:
            require(not counter.open, f"the client never got a reply to {counter.open}")

    def check_run(self, run):
        sql = "SELECT token, data FROM log WHERE run_id = ? OR run_id LIKE ? ORDER BY seq"
        stored = self.store.query(sql, (run.id, f"{run.id}~%"))
        first = len(run.entries) - len(stored)  # pruning may take the logs before the current one
        whole = (
            0 <= first <= max(run.logs)
            and [(token, unseal(data)) for token, data in stored] == run.entries[first:]
        )
        require(whole, f"the store has lost part of the log of {run.id}")
        for log in run.logs.values():
            sights = self.replay(log).sights
            for view in log.views:
                for index, live in enumerate(view.sights[: view.firm]):
                    again = sights[index] if index < len(sights) else "nothing"
                    require(live == again, f"{run.id} saw {live} live, and {again} on replay")
            self._check_messages(log, sights)
            self._check_effects(log)
        self._check_stream(run)

    def _check_effects(self, log):
        """Each has its step in the log. After a kill, that step may be one that the code still waits for."""
        steps = {
            (each.position, each.name, each.digest) for each in log.events if isinstance(each, ev.StepEvent)
        }
        if type(log.ending) is ev.Killed or not isinstance(log.events[-1], ev.Ending):
            steps.update(self.replay(log).open_steps)
        for body in self.world.witness.effects.values():
            if body.log is log:
                found = (body.position, body.step.name, body.digest) in steps
                require(found, f"{body} had an effect that its log doesn't account for")

    def _check_messages(self, log, sights):
        """Each is received at most once, in the order of its mailbox, and continuing loses none."""
        received = [sight[1] for sight in sights if sight[0] == "message"]
        mailboxes = defaultdict(list)
        for event in self._messages_in(in_force(log.events)):
            value = decode(self.world.blob_cache.expand(event.value))
            if event.name != "number" or isinstance(value, int):
                mailboxes[event.token or event.name].append(value)
        unread = []
        for values in mailboxes.values():
            read = [value for value in received if value in values]
            require(read == values[: len(read)], f"{log.run.id} was sent {values}, and received {read}")
            unread += values[len(read) :]
        if type(last := log.events[-1]) is ev.Continued:
            carried = [
                decode(self.world.blob_cache.expand(each.value)) for each in self._messages_in(last.unread)
            ]
            require(not Counter(unread) - Counter(carried), f"{log.run.id} lost some of {unread}")
            twice = Counter(value for value in carried if value in received) - Counter(unread)
            require(not twice, f"{log.run.id} carried over what it had read")

    def _messages_in(self, events):
        for event in events:
            if type(event) is ev.Backlog:
                yield from (message for _, message in event.messages(self.world.blob_cache.fetch))
            elif type(event) is ev.Message:
                yield event

    def _check_stream(self, run):
        """Every execution's chunks are in order, and all there if its result is."""
        executions, index = defaultdict(list), 0
        while chunks := queries.chunks(self.store, run.id, "default", index):
            index += len(chunks)
            for chunk in chunks:
                serial, number = decode(chunk.value)
                executions[serial].append(number)
        for serial, numbers in executions.items():
            require(numbers == list(range(len(numbers))), f"execution {serial} has the chunks {numbers}")
        for serial in run.results:
            whole = len(executions[serial]) == self.world.witness.bodies[serial].chunks
            require(whole, f"execution {serial} of {run.id} has a result, and lost chunks")
