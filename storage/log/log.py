"""The log's state machine: a batch of mail in, one commit, a batch of mail out.

If `commit` raises, what this object remembers may be untrue. Its driver drops it and ends every session,
and the peers then say again what they hold and what they wait for.

On a cluster, logs also deal with each other: see home_log.py and node_log.py.
"""

from collections.abc import Sequence
from itertools import islice

from forerun.errors import StoreUnavailable
from forerun.storage.db.database import WrongGuess
from forerun.storage.db.guesses import Guesses
from forerun.storage.db.salvage import StandIn
from forerun.storage.db.transaction import Transaction
from forerun.storage.log import (
    appends,
    batches,
    commands,
    latest,
    lifecycle,
    queues,
    schedules,
    streams,
)
from forerun.storage.log.batches import Letter
from forerun.storage.log.commit import Commit
from forerun.storage.log.placement import Placement, Seat
from forerun.storage.log.store import Store
from forerun.storage.log.waits import Waits
from forerun.storage.model import run_states
from forerun.storage.model.messages import (
    Append,
    Ask,
    Capacity,
    Claim,
    Confirm,
    Drain,
    Evict,
    Fenced,
    Forget,
    FromLog,
    Hello,
    Hint,
    LogGrew,
    Look,
    LookAgain,
    Offer,
    Reply,
    Sighting,
    ToLog,
    Vacancies,
)
from forerun.storage.model.notices import Notice
from forerun.storage.model.requests import OK, AwaitChunks, AwaitReply, Outcome
from forerun.storage.model.rows import PARKED, RunRow, Shard

_RUNS_A_SWEEP = 1000
_HINTS = (Vacancies, Offer, Look, LookAgain)
_PAGE_BYTES = 4 << 20
_PAGE_ENTRIES = 2048
# The holder is given as a range, so that only the index of open runs has this order.
_HELD_BY = (
    "ended_at IS NULL AND status = 'running' AND holder BETWEEN ? AND ? AND slot >= ? AND slot < ?"
    " ORDER BY holder, number LIMIT ?"
)


class Log:
    """Commits the mail for one shard of the runs, and gives its runnable runs to holders."""

    node = ""  # Only a node's log has a name in the store.

    def __init__(self, store: Store, shard: Shard = Shard()) -> None:  # noqa: B008
        self.store = store
        self.shard = shard
        self.placement = Placement()
        self._waits = Waits()
        # Pools for which runs may be waiting. One that has no holder is left out until a holder joins.
        self._backlogs: dict[str, None] = {}
        self._unread: dict[str, None] = {}  # runs whose rows another log may have changed
        self._incarnation: object = None
        self._guesses = Guesses()  # It stays empty unless the database is remote.
        # A failover can take back claims. Their epochs, which holders and cached VMs still carry, are all
        # below the time at which this log began, so none of them is given out again.
        self._first_epoch = int(store.clock() * 1e6)

    def next_due(self) -> float | None:
        """When a sweep is next needed. Other writers can change this at any time."""
        if self.has_work():
            return 0.0
        due = _earliest_due(self.store, self.shard.slots)
        self._check_incarnation()
        return due

    def disconnect(self, peer: str) -> None:
        """Forgets a peer whose session has ended. Its runs stay its own in the store until they are
        evicted.
        """
        self.placement.leave(peer)
        self._waits.remove_peer(peer)

    def commit(self, letters: Sequence[Letter], sweep: bool = False) -> Commit:
        """Applies the letters in one transaction, and returns the mail to send now that it is committed.

        With `sweep`, it also takes up what is due: timers, queues, schedules and other programs' writes.
        """
        heard, writes = self.hear(letters)
        if heard and not (writes or sweep or self.has_work()):
            return heard
        replies: list[tuple[str, FromLog]] = []
        bulk = True
        backlogs, unread = self._backlogs, list(islice(self._unread, _RUNS_A_SWEEP))
        self.placement.mark()
        self._waits.mark()
        is_remote, has_run = self.store.db.is_remote, False
        seen: dict[str, Sighting] = {}
        guessing = is_remote and self._guesses.are_worth_trying()

        def work(tx: Transaction) -> tuple[Transaction, Commit]:
            nonlocal has_run, seen
            if has_run:  # A transaction that has lost a race or guessed wrong is run again.
                self.placement.undo()
                self._waits.undo()
            has_run, self._backlogs = True, dict(backlogs)
            if guessing:
                tx.start_from(self._guesses)
            commit = _with_mail(Commit(notices=tx.notices), replies)
            self._work(tx, writes, unread, sweep, bulk, commit)
            if is_remote:
                tx.flush()
                for table, id in tx.missing_rows():
                    self._guesses.forget_row(table, id)
                self._complete_hints(tx, commit, seen := tx.sightings(self._guesses))
            self._check_incarnation()
            return tx, commit

        while True:
            try:
                tx, commit = self.store.transact(work)
                break
            except Exception as error:
                if guessing and (isinstance(error, WrongGuess) or not isinstance(error, StoreUnavailable)):
                    guessing = False
                    self._guesses.score(were_right=False)
                elif not isinstance(error, batches.Poisoned):
                    raise
                elif error.index < 0:
                    bulk = False
                else:
                    replies.append(batches.set_aside(writes, error.index, error.error))
        if is_remote:
            self._learn(tx, seen)
        if heard:
            commit.begin_with(heard)
        for run_id in unread:
            del self._unread[run_id]
        if self._unread:
            commit.due(0.0)
        return commit

    def hear(self, letters: Sequence[Letter]) -> tuple[Commit | None, list[Letter]]:
        """Takes in other logs' hints, and returns what follows from any, and the letters to commit."""
        heard, writes = None, []
        for letter in letters:
            if isinstance(mail := letter[1], _HINTS):
                self._note(letter[0], mail, heard := heard or Commit())
            else:
                writes.append(letter)
        return heard, writes

    def _learn(self, tx: Transaction, seen: dict[str, Sighting]) -> None:
        """Leaves what is known of each run with the log that is likely to write to it next."""
        guesses = self._guesses
        if tx.has_guessed:
            guesses.score(were_right=True)
        for id, run in tx.runs.loaded.items():
            if run and id in seen and self._is_next_writer(run):
                guesses.keep(id, seen[id])
            else:
                guesses.forget(id)

    def _complete_hints(self, tx: Transaction, commit: Commit, seen: dict[str, Sighting]) -> None:
        """Adds what this commit has seen to its mail for other logs."""

    def _is_next_writer(self, run: RunRow) -> bool:
        is_on_a_node = run.node or run_states.is_offer(run.holder or "")
        return not (run.outcome or is_on_a_node) and self.shard.owning(run.slot) == self.shard.index

    def has_work(self) -> bool:
        """Whether a commit would have something to do with no letters."""
        return bool(self._unread) or any(self.placement.room(pool) for pool in self._backlogs)

    def _note(self, peer: str, hint: Hint, heard: Commit) -> None:
        """Takes in another log's hint."""
        raise NotImplementedError

    def _look_later(self, hint: Offer | Look) -> None:
        self._unread[hint.run_id] = None
        self._guesses.hear(hint.run_id, hint.sighting)

    def _check_incarnation(self) -> None:
        """Raises if the connection has silently moved to another server, so that the peers start over."""
        now = self.store.db.incarnation
        if self._incarnation not in (None, now):
            raise StoreUnavailable(f"the store at {self.store.db.label} has restarted or failed over")
        self._incarnation = now

    def _work(
        self,
        tx: Transaction,
        letters: list[Letter],
        unread: list[str],
        sweep: bool,
        bulk: bool,
        commit: Commit,
    ) -> None:
        results = batches.write(tx, letters, bulk)
        if sweep:
            self._sweep(tx, commit)
        if tx.changed_queues or tx.runs.damaged:
            commit.due(queues.admit(tx))
        for (peer, mail), result in zip(letters, results, strict=True):
            self._answer(tx, peer, mail, result, commit)
        if tx.changed_queues:  # A run that was taken from its holder has freed its steps' slots.
            commit.due(queues.admit(tx))
        if unread:
            tx.runs.load(unread)
            for run in filter(None, map(tx.runs.get, unread)):
                self._read_again(tx, run, commit)
        for run in list(tx.due_runs.values()):
            self._release_if_lost(run, commit)
            if isinstance(run, StandIn):
                lifecycle.release_senders(tx, run)
                if not run.outcome:
                    lifecycle.start_handler(tx, run)
        if self._backlogs:
            self._serve_backlogs(tx, commit)
        for run in tx.due_runs.values():
            self._look_at(tx, run, commit)
        self._fill(tx, commit)

    def _sweep(self, tx: Transaction, commit: Commit) -> None:
        due = "due_at <= ? AND slot >= ? AND slot < ? ORDER BY due_at LIMIT ?"
        for run in tx.runs.where(due, tx.now, *self.shard.slots, _RUNS_A_SWEEP):
            if run.due_at is not None and run.due_at <= tx.now:
                tx.wake(run)
            else:  # If the column itself is damaged, every sweep would find it again.
                tx.runs.rewrite(run)
        if len(tx.due_runs) >= _RUNS_A_SWEEP:
            commit.due(tx.now)
        queues.mark_due(tx)
        schedules.fire_due(tx)

    def _answer(
        self, tx: Transaction, peer: str, mail: ToLog, result: Outcome | RunRow | None, commit: Commit
    ) -> None:
        match mail:
            case Append():
                assert not isinstance(result, Outcome)
                self._confirm(tx, peer, mail, result, commit)
            case Ask():
                assert isinstance(result, Outcome)
                outcome: Outcome | None = result
                if result is OK and commands.waits(mail.request):
                    wait = commands.wait_of(awaited := tx.run(mail.request.run_id), mail.request)
                    outcome = commands.end_of_wait(tx, awaited, wait)
                if outcome:
                    commit.mail[peer].append(Reply(mail.ticket, outcome))
                else:
                    self._waits.add((peer, mail.ticket), wait, awaited)
                    self._note_followers(tx, awaited)
            case Forget():
                self._waits.remove((peer, mail.ticket))
            case Hello():
                self.placement.join(peer, mail.pool, mail.capacity, mail.holds)
                self._backlogs[mail.pool] = None
                for run in self._held_by(tx, peer):
                    if mail.holds.get(run.id) != run.epoch:
                        self._take_back(tx, run)
            case Capacity() if seat := self.placement.seats.get(peer):
                seat.change_capacity(mail.runs, mail.number)
            case Drain():
                self.placement.drain(mail.holder)
            case Evict():
                self._evict(tx, peer, mail)

    def _take_back(self, tx: Transaction, run: RunRow) -> None:
        """For a run whose claim has not reached its holder."""
        lifecycle.fence(tx, run)

    def _confirm(
        self, tx: Transaction, peer: str, append: Append, run: RunRow | None, commit: Commit
    ) -> None:
        released = run is None or run.holder != peer or run.epoch != append.epoch
        held = self.placement.holds.get(append.run_id)
        if held and held[0].name == peer and held[1] == append.epoch:
            held[0].unheard.discard(append.run_id)
            if released:
                self.placement.release(append.run_id)
        if run is None or appends.is_fenced(run, append):
            if (row := tx.runs.get(append.run_id)) and (row.holder, row.epoch) == (peer, append.epoch):
                lifecycle.fence(tx, row)  # The hold rests on writes that a failover has lost.
            commit.mail[peer].append(Fenced(append.run_id, append.epoch))
            return
        confirm = Confirm(run.id, append.epoch, append.number, [], run.length, released)
        commit.mail[peer].append(confirm)
        if released:
            commit.due(run.due_at if run.status in PARKED else None)
        elif not append.events:
            commit.unfilled.append((confirm, _page(run, append.known)))
        elif run.length == append.known + 1:
            confirm.entries = [None]
        else:
            commit.unfilled.append((confirm, (run.id, append.known, run.length)))
        self._end_waits(tx, run, commit)

    def _held_by(self, tx: Transaction, holder: str, limit: int = 1 << 30) -> list[RunRow]:
        return tx.runs.where(_HELD_BY, holder, holder, *self.shard.slots, limit)

    def _evict(self, tx: Transaction, peer: str, evict: Evict) -> None:
        self.placement.drain(evict.holder)
        for run in self._held_by(tx, evict.holder):
            lifecycle.evict(tx, run, evict)

    def _read_again(self, tx: Transaction, run: RunRow, commit: Commit) -> None:
        """Follows up what a node's log has written to the run."""
        self._load_awaited(tx, run)
        self._end_waits(tx, run, commit)
        if run.status in PARKED:
            commit.due(run.due_at)
        elif run.due_at is not None:
            tx.due_runs[run.id] = run

    def _release_if_lost(self, run: RunRow, commit: Commit) -> None:
        held = self.placement.holds.get(run.id)
        if held and (held[1] != run.epoch or held[0].name != run.holder):
            self.placement.release(run.id)
            commit.mail[held[0].name].append(Fenced(run.id, held[1]))

    def _serve_backlogs(self, tx: Transaction, commit: Commit) -> None:
        for pool in list(self._backlogs):
            if not self.placement.has_seats(pool):
                del self._backlogs[pool]
            elif room := min(self.placement.room(pool), _RUNS_A_SWEEP):
                runs = self._held_by(tx, run_states.backlog_of(pool), room)
                if len(runs) < room:
                    del self._backlogs[pool]
                elif room == _RUNS_A_SWEEP:
                    commit.due(tx.now)
                for run in runs:
                    tx.due_runs.pop(run.id, None)
                    self._look_at(tx, run, commit)

    def _look_at(self, tx: Transaction, run: RunRow, commit: Commit) -> None:
        """Answers those who wait for the run, and finds it a holder if it needs one."""
        if self.shard.count > 1 and (owner := self.shard.owning(run.slot)) != self.shard.index:
            commit.other_shards.add(owner)
            return
        if run.node:
            commit.mail[run.node].append(Look(run.id))
            if not run.held:
                run.node = ""
                tx.runs.put(run)
        self._end_waits(tx, run, commit)
        if run.status in PARKED and not isinstance(run, StandIn):
            return
        run.due_at = None
        tx.runs.put(run)
        if run.status != "running":
            return
        if run.held:
            if not run.node and run.holder in self.placement.seats:
                commit.mail[run.holder].append(LogGrew(run.id, run.length))
        elif seat := self.placement.choose(pool := run.pool(self.shard), run):
            if seat.load:
                commit.short_pools.add(pool)
            self._claim(tx, run, seat, commit)
        else:
            run_states.backlog(run, pool)
            if self.placement.has_seats(pool):
                self._backlogs[pool] = None
            commit.short_pools.add(pool)

    def _claim(self, tx: Transaction, run: RunRow, seat: Seat, commit: Commit) -> None:
        self._hand_over(self._new_claim(tx, run, seat, commit), seat, commit)

    def _hand_over(self, claim: Claim, seat: Seat, commit: Commit) -> None:
        self.placement.hold(seat, claim.run_id, claim.epoch)
        seat.unheard.add(claim.run_id)
        commit.mail[seat.name].append(claim)

    def _new_claim(self, tx: Transaction, run: RunRow, seat: Seat, commit: Commit) -> Claim:
        start = first_entry(run, seat)
        loss = run_states.cause_of_loss(run)
        crashed = run_states.claim(run, seat.name, self._first_epoch)
        run.node = seat.node or self.node
        if run.news:
            commit.notices.append(Notice(run.id, f"{run.name} {run.news}, and goes on at {seat.name}"))
            run.news = ""
        claim = Claim(
            run.id, run.epoch, run.workflow, run.seen, run.base, start, [], run.length, run.alone, crashed
        )
        claim.leeway, claim.revisions, claim.sources = run.leeway, run.revisions, run.sources
        claim.loss = loss
        if run.has_checkpoints:
            claim.checkpoints = latest.checkpoints(tx, run)
        commit.unfilled.append((claim, _page(run, start)))
        return claim

    def _fill(self, tx: Transaction, commit: Commit) -> None:
        """Reads the log entries that the outgoing claims and confirmations carry."""
        if commit.unfilled:
            pages = tx.read_logs([bounds for _, bounds in commit.unfilled])
            for (mail, (_, start, _)), page in zip(commit.unfilled, pages, strict=True):
                mail.entries = [None if epoch == mail.epoch else data for epoch, data in page]
                if b"" in mail.entries:
                    self._stall_damaged(tx, mail, start + mail.entries.index(b""), commit)

    def _stall_damaged(self, tx: Transaction, mail: Claim | Confirm, seq: int, commit: Commit) -> None:
        """Takes back the mail that would have carried a damaged entry, and the hold with it."""
        run = tx.run(mail.run_id)
        for letters in commit.mail.values():
            letters[:] = [Fenced(run.id, mail.epoch) if each is mail else each for each in letters]
        if run.epoch == mail.epoch and not run.outcome:
            self.placement.release(run.id)
            lifecycle.stall(tx, run, f"entry {seq} of its log is damaged or missing in the store")
            self._end_waits(tx, run, commit)
            commit.due(tx.now)  # The holder has room for another run again.

    def _end_waits(self, tx: Transaction, run: RunRow, commit: Commit) -> None:
        if waits := self._waits.by_run.get(run.id):
            if run.followed or run.outcome or run.status == "stalled":
                self._load_awaited(tx, run)
            for key, request in list(waits.items()):
                if outcome := commands.end_of_wait(tx, run, request):
                    commit.mail[key[0]].append(Reply(key[1], outcome))
                    self._waits.remove(key)
        self._note_followers(tx, run)

    def _load_awaited(self, tx: Transaction, run: RunRow) -> None:
        """Reads the other rows that the run's waits depend on, since a node's log may have written them."""
        waits = self._waits.by_run.get(run.id, {}).values()
        if calls := [wait.call for wait in waits if type(wait) is AwaitReply]:
            tx.keys.load(calls)
        if names := [wait.stream for wait in waits if type(wait) is AwaitChunks]:
            streams.load(tx, run, names)

    def _note_followers(self, tx: Transaction, run: RunRow) -> None:
        """Is told whenever the run's waits may have changed."""


def _with_mail(commit: Commit, mail: list[tuple[str, FromLog]]) -> Commit:
    for peer, each in mail:
        commit.mail[peer].append(each)
    return commit


def first_entry(run: RunRow, seat: Seat) -> int:
    """Where a claim's entries begin. The holder that parked the run may still have its VM."""
    return run.seen if run.parked_by == seat.name else run.base


def _page(run: RunRow, start: int) -> tuple[str, int, int]:
    entries = min(_PAGE_ENTRIES, 1 + _PAGE_BYTES * run.length // run.size)
    return run.id, start, min(run.length, start + entries)


def _earliest_due(store: Store, slots: tuple[int, int]) -> float | None:
    """The earliest time at which something in this shard needs attention."""
    (times,) = store.query(
        "SELECT (SELECT due_at FROM runs WHERE due_at IS NOT NULL AND slot >= ? AND slot < ?"
        " ORDER BY due_at LIMIT 1), (SELECT min(due_at) FROM queues WHERE due_at IS NOT NULL),"
        " (SELECT min(due_at) FROM schedules WHERE due_at IS NOT NULL)",
        slots,
    )
    return min((time for time in times if time is not None), default=None)
