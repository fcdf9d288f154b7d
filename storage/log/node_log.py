"""The log of one node of a cluster. It commits what that node's holders write, so a step stays on its node.

It owns no runs. Timers, queues, backlogs and callers' waits stay with each run's home log, which offers it
runs. The two tell each other only what the store has. Those hints are lost only with a session, and at the
start of the next one each side reads again all that it might have missed.

An offer may bring a grant, which goes to its holder with no look at the store. That is safe since only this
log takes a run from a working holder here, and it begins a new term if the grant may still be on its way.
"""

from collections.abc import Sequence

from forerun.storage.db.transaction import Transaction
from forerun.storage.log import relay
from forerun.storage.log.batches import Letter
from forerun.storage.log.commit import Commit
from forerun.storage.log.log import Log
from forerun.storage.log.placement import Placement
from forerun.storage.log.store import Store
from forerun.storage.model import run_states
from forerun.storage.model.messages import (
    CARRIED_BYTES,
    Append,
    Hint,
    LogGrew,
    Look,
    Offer,
    Sighting,
    ToLog,
    Vacancies,
)
from forerun.storage.model.rows import PARKED, RunRow, Shard, slot_of

_REPORT_SECONDS = 0.25  # A home that has not heard of an ending by then finds it in the store.
_HELD_BY = "SELECT id FROM runs WHERE ended_at IS NULL AND status = 'running' AND holder = ?"


class Outbox:
    """What a node's log has to tell one home."""

    def __init__(self, placement: Placement, term: int, relay_key: bytes) -> None:
        self._placement, self._relay_key = placement, relay_key
        self.invitation = b""  # the home's relay key, while it may be used
        self._looks: dict[str, Look] | None = None  # None between sessions
        self._reports = self._last_offer = 0
        self._reported: object = None
        self.term = self._first_term = term

    def hello(self) -> list[ToLog]:
        self._looks, self._reported, self._last_offer = {}, None, 0
        self.term = self._first_term = self.term + 1
        return self.take()

    def count(self, offer: Offer) -> bool:
        """False for an offer that was counted before, or that is of an earlier session."""
        if is_new := offer.term >= self._first_term and offer.number > self._last_offer:
            self._last_offer, self.invitation = offer.number, offer.relay_key
        return is_new

    def is_next(self, offer: Offer) -> bool:
        return offer.number == self._last_offer + 1

    def add(self, look: Look) -> None:
        if self._looks is not None:
            self._looks[look.run_id] = look

    def has_mail(self) -> bool:
        return bool(self._looks) or self._reported != self._gist()

    def take(self) -> list[ToLog]:
        mail: list[ToLog] = []
        if self._reported != (gist := self._gist()):
            self._reported = gist
            self._reports += 1
            holders = self._placement.vacancies()
            mail.append(Vacancies(self._reports, self._last_offer, holders, self.term, self._relay_key))
        looks, self._looks = self._looks or {}, {}
        return [*mail, *looks.values()]

    def end_session(self) -> None:
        self._looks = None

    def _gist(self) -> object:
        """A holder's room changes a little at each run's first append, which is not worth a call."""
        holders = self._placement.vacancies()
        loads = [(each.holder, each.load, each.room.bit_length()) for each in holders]
        return self._last_offer, self.term, loads


class NodeLog(Log):
    """Commits for the holders of one node, whichever shard their runs are in."""

    def __init__(self, store: Store, name: str, homes: Sequence[str], relay_key: bytes = b"") -> None:
        """`homes` are the home logs' names as peers, in the order of their shards."""
        super().__init__(store)
        self.node = name
        self.outboxes = {home: Outbox(self.placement, self._first_epoch, relay_key) for home in homes}
        self._homes = homes
        self._declined: dict[str, int] = {}  # the epochs of the grants that it has yet to take back

    def next_due(self) -> float | None:
        return 0.0 if self._unread else None

    def commit(self, letters: Sequence[Letter], sweep: bool = False) -> Commit:
        commit = super().commit(letters)
        commit.next_due = self.next_due()
        if not self._unread:
            self._declined.clear()
        for run_id, look in commit.looks.items():
            (outbox := self._outbox_for(run_id)).add(look)
            if look.sighting:
                outbox.invitation = b""
        return commit

    def _complete_hints(self, tx: Transaction, commit: Commit, seen: dict[str, Sighting]) -> None:
        """A held run has soon moved on, unless it is a conversation that has just replied."""
        for run_id, look in commit.looks.items():
            run, sighting = tx.runs.loaded.get(run_id), seen.get(run_id)
            if run and sighting and run.outcome:  # The home needs only the result, and keeps nothing.
                look.sighting = Sighting(run.length, sighting.state, {}, {})
            elif run and sighting and (not run.held or run.has_calls):
                look.sighting = self._guesses.to_pass_on(run_id, sighting)
            if look.sighting and len(look.sighting.state) > CARRIED_BYTES:
                look.sighting = None
        for id, call in tx.keys.loaded.items():
            if call and call.reply and len(call.reply.value) <= CARRIED_BYTES and call.run_id in commit.looks:
                commit.looks[call.run_id].replies[id] = call.reply
        if len(commit.looks) == 1:
            ((run_id, look),) = commit.looks.items()
            if look.sighting and (key := self._outbox_for(run_id).invitation):
                look.freed = self.placement.released_from(run_id)
                relay.send(tx.db, key, look)

    def _is_next_writer(self, run: RunRow) -> bool:
        return run.id in self.placement.holds or run.parked_by in self.placement.seats

    def _home_of(self, run_id: str) -> Shard:
        count = len(self._homes)
        return Shard(Shard(0, count).owning(slot_of(run_id)), count)

    def _outbox_for(self, run_id: str) -> Outbox:
        return self.outboxes[self._homes[self._home_of(run_id).index]]

    def _note(self, peer: str, hint: Hint, heard: Commit) -> None:
        if isinstance(hint, Offer) and peer == relay.PEER:  # Unless all is plain, it waits for the copy.
            outbox = self._outbox_for(hint.run_id)
            if outbox.is_next(hint) and self._pass_on_grant(outbox, hint, heard):
                outbox.count(hint)
        elif isinstance(hint, Offer):
            if self.outboxes[peer].count(hint) and not self._pass_on_grant(self.outboxes[peer], hint, heard):
                self._look_later(hint)
                if hint.grant:
                    self._declined[hint.run_id] = hint.grant.claim.epoch
        elif isinstance(hint, Look):
            self._look_later(hint)
        else:
            holders = run_states.offers_to(self.node), *self.placement.seats
            stored = [id for holder in holders for (id,) in self.store.query(_HELD_BY, (holder,))]
            self._unread |= dict.fromkeys([*self.placement.holds, *stored])

    def _pass_on_grant(self, outbox: Outbox, offer: Offer, heard: Commit) -> bool:
        if not offer.grant or offer.term != outbox.term or offer.run_id in self.placement.holds:
            return False
        if not ((seat := self.placement.seats.get(offer.grant.holder)) and self.placement.takes_runs(seat)):
            return False
        self._guesses.hear(offer.run_id, offer.sighting)
        self._hand_over(offer.grant.claim, seat, heard)
        return True

    def _take_back(self, tx: Transaction, run: RunRow) -> None:
        if self._declined.get(run.id) != run.epoch:  # A grant for it may be on its way.
            for outbox in self.outboxes.values():
                outbox.term += 1
        super()._take_back(tx, run)

    def _confirm(
        self, tx: Transaction, peer: str, append: Append, run: RunRow | None, commit: Commit
    ) -> None:
        super()._confirm(tx, peer, append, run, commit)
        if run:
            self._let_go(tx, run)

    def _let_go(self, tx: Transaction, run: RunRow) -> None:
        """Spares the home from reporting the end of a hold that has ended here."""
        if run.node == self.node and not run.held and run.id not in self.placement.holds:
            run.node = ""
            tx.runs.put(run)

    def _read_again(self, tx: Transaction, run: RunRow, commit: Commit) -> None:
        self._release_if_lost(run, commit)
        if run.holder in self.placement.seats and run.id not in self.placement.holds:
            self._take_back(tx, run)
        if run.holder != run_states.offers_to(self.node):
            self._tell_holder(run, commit)
            return
        tx.runs.put(run)
        if seat := self.placement.choose(pool := run.pool(self._home_of(run.id)), run):
            self._claim(tx, run, seat, commit)
        else:
            run_states.backlog(run, pool)
            tx.mark_due(run)

    def _tell_holder(self, run: RunRow, commit: Commit) -> None:
        if run.holder in self.placement.seats:
            commit.mail[run.holder].append(LogGrew(run.id, run.length))

    def _serve_backlogs(self, tx: Transaction, commit: Commit) -> None:
        """Only the homes read a backlog, so that nodes never compete for its first rows."""
        self._backlogs.clear()

    def _look_at(self, tx: Transaction, run: RunRow, commit: Commit) -> None:
        """Sees to a run that concerns only this node. Any other stays due, for its home."""
        self._let_go(tx, run)
        if run.held and run.node == self.node:
            self._tell_holder(run, commit)
        elif not self._claim_at_once(tx, run, commit):
            commit.looks[run.id] = Look(run.id)
            if run.outcome:
                run.due_at = tx.now + _REPORT_SECONDS
                tx.runs.put(run)
            return
        run.due_at = None
        tx.runs.put(run)
        self._end_waits(tx, run, commit)

    def _claim_at_once(self, tx: Transaction, run: RunRow, commit: Commit) -> bool:
        """A new child, or a run that has parked here, needs no word from its home to take an idle holder."""
        is_ours = run.parked_by in self.placement.seats or (run.created_at == tx.now and not run.generation)
        if not is_ours or run.node or run_states.state_of(run) != "runnable":
            return False
        seat = self.placement.choose(run.pool(self._home_of(run.id)), run)
        if seat is None or seat.load:
            return False
        self._claim(tx, run, seat, commit)
        return True

    def _end_waits(self, tx: Transaction, run: RunRow, commit: Commit) -> None:
        """The waits are at the run's home, which also has a parked run's timer and takes its messages."""
        if run.followed or run.outcome or run.status in PARKED:
            commit.looks[run.id] = Look(run.id)
