"""What has been committed, as seen from under the store: the yardstick for every other check."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from forerun.errors import StoreUnavailable
from forerun.storage.codec.values import decode
from forerun.storage.db.checksums import unseal
from forerun.storage.db.database import WrongGuess
from forerun.storage.model import events as ev
from forerun.storage.model.requests import Send, Start

from .plans import CHAT
from .slots import SlotBook


class Violation(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise Violation(complaint)


class TappedDatabase:
    """Tells the ledger of each commit, and fails where it is told to."""

    def __init__(self, db, is_remote):
        self._db, self.raw, self.is_remote = db, self, is_remote
        self.on_wrong_guess = lambda: None
        self._has_guessed_wrong = False
        self.on_commit = lambda entries: None
        self.writes_left = None  # a crash comes after this many writes
        self.lose_receipt = False  # the commit succeeds, and its caller hears that it failed
        self.streaming = set()  # the runs that may have new chunks
        self.has_new_state = False
        self._entries = []
        self._notifications = []
        self.on_notification = lambda channel, payload: None

    def __getattr__(self, name):
        setattr(self, name, found := getattr(self._db, name))
        return found

    def expect(self, table, states):
        """As on PostgreSQL, the log goes on with a wrong guess until it next reads or commits."""
        stored = dict(self._db.lock(table, list(states)))
        self._has_guessed_wrong |= any(stored.get(id) != state for id, state in states.items())
        self._write(self._db.expect, table, states)

    def execute(self, *statement):
        self._write(self._db.execute, *statement)

    def query(self, *args):
        return self._read(self._db.query, *args)

    def lock(self, *args):
        return self._read(self._db.lock, *args)

    def lock_where(self, *args):
        return self._read(self._db.lock_where, *args)

    def read_ranges(self, *args):
        return self._read(self._db.read_ranges, *args)

    def insert(self, table, columns, rows, ignore=False):
        self._count_write()
        self._write(self._db.insert, table, columns, rows, ignore)
        if table == "log":
            self._entries += [(*row[:3], unseal(row[3])) for row in rows]
        elif table == "chunks":
            self.streaming.update(row[0] for row in rows)
        elif table == "latest":
            self.has_new_state = True

    def update(self, table, columns, rows):
        self._count_write()
        self._write(self._db.update, table, columns, rows)

    def delete(self, table, columns, rows):
        self._count_write()
        self._write(self._db.delete, table, columns, rows)

    def notify(self, channel, payload):
        self._notifications.append((channel, payload.encode()))

    def commit(self):
        self._count_write()
        self._read(self._db.commit)
        entries, self._entries = self._entries, []
        self.on_commit(entries)
        while self._notifications:
            self.on_notification(*self._notifications.pop())
        if self.lose_receipt:
            raise StoreUnavailable("the connection was lost during the commit")

    def rollback(self):
        self._entries, self._notifications, self._has_guessed_wrong = [], [], False
        self._db.rollback()

    def _write(self, write, *args):
        if not self._has_guessed_wrong:
            write(*args)

    def _read(self, read, *args):
        if self._has_guessed_wrong:
            self.on_wrong_guess()
            raise WrongGuess("a row has changed")
        return read(*args)

    def _count_write(self):
        if self.writes_left is not None:
            self.writes_left -= 1
            if self.writes_left < 0:
                raise StoreUnavailable("the connection was lost before the commit")


@dataclass(eq=False)
class LogRecord:
    """One log of a run: from a start to an ending, or to `continue_as_new`. A retry begins another."""

    run: "RunRecord"
    events: list = field(default_factory=list)
    started: dict = field(default_factory=dict)  # the epoch that wrote each position's latest start
    settled: dict = field(default_factory=dict)  # the epoch that wrote each position's outcome
    views: list = field(default_factory=list)  # of the VMs that have run it
    cancel_requested: bool = False
    cancel_delivered_by: int | None = None
    ending: ev.Event | None = None
    is_retried: bool = False  # The next log begins with a copy of it.
    aside: int = 0  # how many events of a stretch that a repair set aside are still to come
    kept: set = field(default_factory=set)  # the name and digest of each completed step in those stretches


@dataclass(eq=False)
class RunRecord:
    id: str
    version: str | None = None  # once it has been upgraded
    entries: list = field(default_factory=list)
    logs: dict = field(default_factory=dict)  # by their first entry
    results: list = field(default_factory=list)
    epoch: int = 0  # no holder with a lower one may write
    holders: dict = field(default_factory=dict)  # each claim's host, by its epoch
    granted: set = field(default_factory=set)  # the epochs whose grants a node has passed on
    taken_at: int = 0  # the latest epoch that a retry has fenced
    ending: ev.Event | None = None
    options: object = None
    admitted: bool = False
    copied: int = 0  # up to which entry a fork or a retry has copied an earlier log
    unjudged: dict = field(default_factory=dict)  # the value that was stored with each receipt
    accepted: set = field(default_factory=set)  # receipts
    chunks_seen: int = 0
    pruned: bool = False

    @property
    def log(self):
        return next(reversed(self.logs.values()))

    def events(self):
        return [event for log in self.logs.values() for event in log.events]


class Ledger:
    def __init__(self, expand, happened, tell):
        self.runs = {}
        self.versions = {}  # the version on which each run was asked for
        self.results = set()  # the serial numbers of the executions whose results are committed
        self.messages = Counter()
        self.said = []  # the values that start-or-send has stored, in order
        self.answers = defaultdict(list)
        self.earlier_answers = set()
        self.tokens = []
        self.suspensions = []
        self.faults = []  # raising in a commit or in a workflow would be taken for the engine's own trouble
        self.digest = hashlib.blake2b(digest_size=8)
        self.authors = {}  # the epoch of the hold that sent each entry
        self.claims = {}  # the log that each was for, by its run and epoch
        self.lost_hosts = set()  # those that died, or were taken for dead
        self.on_event = lambda log, epoch, event: None  # hears of what holders write
        self.slots = SlotBook(self.expect, happened)
        self._sends = Counter()
        self._arrived = []
        self._expand, self._happened, self._tell = expand, happened, tell

    def expect(self, condition, complaint):
        if not condition:
            self.faults.append(complaint)

    def record(self, entries):
        unpacked = [(*entry, ev.unpack_events(entry[3])) for entry in entries]
        copied = {
            run_id: seq + 1
            for run_id, seq, *_, events in unpacked
            if isinstance(events[-1], ev.Forked | ev.Retried)
        }
        for run_id, seq, epoch, data, events in unpacked:
            if run_id not in self.runs or (self.runs[run_id].pruned and not seq):
                self.runs[run_id] = RunRecord(run_id)
            run = self.runs[run_id]
            self.expect(seq == len(run.entries), f"the log of {run_id} has a gap before entry {seq}")
            run.copied = copied.get(run_id, run.copied)
            if epoch and seq >= run.copied:
                sent = ev.pack(events[:-1]) if type(events[-1]) is ev.Continued else data
                author = self.authors[run_id, sent]  # the entry's own epoch is only the store's word
                self.expect(author == epoch >= run.epoch, f"a stale holder wrote to {run_id}")
                self.expect(not run.ending, f"a holder wrote to {run_id} after its end")
                run.epoch = epoch
            run.entries.append((epoch, data))
            for event in events:
                self.digest.update(f"{run_id} {seq} {epoch} {type(event).__name__} {event.at}".encode())
                if self._tell:
                    self._tell(f"    {run_id}[{seq}] epoch {epoch}: {event!r:.200}")
                self._note(run, seq, epoch, event)
        for run_id, seq, _, _, events in unpacked:
            if seq >= self.runs[run_id].copied:
                self._check_children(run_id, events)
        while self._arrived:
            value = self._arrived.pop()
            self.expect(self.messages[value] <= max(self._sends[value], 1), f"{value} was stored twice")
        self.slots.check_limits()

    def version_of(self, run):
        return run.version or self.versions[run.id.partition("@")[0]]  # a tick has its schedule's

    def was_lost(self, run, epoch):
        """Whether that hold or a later one has ended in a crash, or by an operator's hand."""
        hosts = [host for each, host in run.holders.items() if each >= epoch]
        return epoch <= run.taken_at or not self.lost_hosts.isdisjoint(hosts)

    def claimed(self, claim, host, version):
        run_id, epoch = claim.run_id, claim.epoch
        run = self.runs[run_id]
        self.claims[run_id, epoch] = run.logs[claim.base]
        self.expect(epoch > run.epoch, f"{run_id} was claimed twice with epoch {epoch}")
        run.epoch, run.holders[epoch] = epoch, host
        if run_id != CHAT:  # Each of its runs has the code of the sender who started it.
            self.expect(
                self.version_of(run) == version, f"{run_id} was given to a holder with the code {version}"
            )

    def _note(self, run, seq, epoch, event):
        kind, own = type(event), seq >= run.copied
        self._happened[kind.__name__] += 1
        if kind is ev.Started:
            if run.logs and not own:
                self.expect(run.ending and type(run.ending) is not ev.Completed, f"{run.id} needed no retry")
                run.ending, run.admitted, run.taken_at = None, False, run.epoch
                run.log.is_retried = True
            elif run.ending and run.id == CHAT:
                self._happened["runs that an id went on to"] += 1
                run.taken_at = run.epoch if type(run.ending) is ev.Killed else run.taken_at
                run.ending, run.admitted = None, False
            elif run.logs:
                self.expect(type(run.log.events[-1]) is ev.Continued, f"{run.id} started twice")
            run.logs[seq], run.options = LogRecord(run), event.options
        log = run.log
        log.events.append(event)
        if log.aside:
            log.aside -= 1
            if kind is ev.StepCompleted:
                log.kept.add((event.name, event.digest))
            return
        if kind is ev.SetAside:
            log.aside = event.count
        if own:
            self.slots.note(run, event)
        if own and epoch:
            self.on_event(log, epoch, event)
        if kind is ev.StepStarted:
            log.started[event.position] = epoch if own else 0
        elif isinstance(event, ev.StepOutcome):
            self.expect(event.position not in log.settled, f"{run.id} has two outcomes at {event.position}")
            log.settled[event.position] = epoch if own else 0
            if kind is ev.StepCompleted:
                self.results.add(serial := decode(self._expand(event.value))[0])
                run.results += [serial] if own else []
        elif kind is ev.CancelRequested:
            log.cancel_requested = True
        elif kind is ev.CancelDelivered:
            log.cancel_delivered_by = epoch if own else 0
        elif kind is ev.HookOpened:
            self.tokens.append(event.token)
        elif kind is ev.Suspended:
            self.suspensions.append((run, event.suspension_id))
            if own:  # A retry may have given up an answer that followed from the failure.
                self.earlier_answers.update(self.answers.pop((run.id, event.suspension_id), ()))
        elif own:
            self._note_own(run, seq, event)

    def _note_own(self, run, seq, event):
        match event:
            case ev.Message() if seq not in run.logs:  # else it is carried over from the log before
                self.messages[value := decode(self._expand(event.value))] += 1
                self._arrived.append(value)
                if event.starts:
                    self.said.append(value)
                if event.receipt:
                    run.unjudged[event.receipt] = value
            case ev.Answered() if event.receipt:
                run.unjudged[event.receipt] = event.value
            case ev.Answered():
                self.answers[run.id, event.suspension_id].append(event.value)
            case ev.Judged() if (receipt := int(event.position)) in run.unjudged:
                value = run.unjudged.pop(receipt)
                if not event.refusal:
                    run.accepted.add(receipt)
                if event.suspension_id and not event.refusal:
                    self.expect(value.isdigit(), f"{run.id} accepted the answer {value}")
                    self.answers[run.id, event.suspension_id].append(value)
                elif not event.suspension_id:
                    self.expect(isinstance(value, int) != bool(event.refusal), f"{value} was misjudged")
                    self.messages[value] -= bool(event.refusal)
            case ev.Requested(request=Start() as start):
                if start.run_id not in self.versions or self.runs.get(start.run_id, run).pruned:
                    self.versions[start.run_id] = self.version_of(run)
            case ev.Requested(request=Send() as send):
                self._sends[decode(send.value)] += 1  # a fork may repeat its source's
            case ev.Upgraded():
                run.version = event.version
            case ev.Admitted():
                self.expect(not run.admitted, f"{run.id} was admitted twice")
                run.admitted = True
            case ev.Completed() | ev.Failed() | ev.Cancelled() | ev.Killed():
                self.expect(not run.ending, f"{run.id} ended twice")
                run.ending = run.log.ending = event
                for receipt, value in run.unjudged.items():
                    if value in self.said:
                        run.accepted.add(receipt)
                    else:
                        self.messages[value] -= 1  # Its sender is refused.
                run.unjudged.clear()

    def _check_children(self, run_id, events):
        """A child is started, and cancelled, in the commit that has its parent's decision."""
        for event in events:
            if type(event) is ev.Requested and isinstance(event.request, Start):
                self.expect(event.request.run_id in self.runs, f"a child of {run_id} never began")
            elif type(event) is ev.ChildCancelled and not self.runs[run_id].copied:
                child = self.runs[event.child_id]
                # A child that was retried alone is no longer awaited, as the parent has its earlier outcome.
                is_let_go = len(child.logs) > 1 and any(
                    type(each) is ev.Replied and each.position == event.position
                    for each in self.runs[run_id].log.events
                )
                is_stopped = child.ending or child.log.cancel_requested
                self.expect(is_stopped or is_let_go, f"{child.id} wasn't cancelled")
