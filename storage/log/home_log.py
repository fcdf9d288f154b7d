"""A home log: it looks after a shard of the runs, wherever they are held.

This file has its dealings with the logs of a cluster's nodes, whose side is in node_log.py.
"""

from collections import deque
from collections.abc import Sequence

from forerun.storage.db.transaction import Transaction, read_row
from forerun.storage.log import relay
from forerun.storage.log.batches import Letter
from forerun.storage.log.commit import Commit
from forerun.storage.log.log import Log, first_entry
from forerun.storage.log.placement import Seat
from forerun.storage.log.store import Store
from forerun.storage.model import run_states
from forerun.storage.model.messages import (
    CARRIED_BYTES,
    Evict,
    Grant,
    Hint,
    Look,
    LookAgain,
    Offer,
    Reply,
    Sighting,
    Vacancies,
)
from forerun.storage.model.requests import AwaitEnd
from forerun.storage.model.rows import PARKED, RunRow, Shard

_MOST_SETTLED = 1000
_SETTLE_AHEAD_SECONDS = 0.15
_RELAYED_REMEMBERED = 8


class HomeLog(Log):
    """A log that also gives runs to nodes, and answers waits from what those report."""

    def __init__(self, store: Store, shard: Shard = Shard(), relay_key: bytes = b"") -> None:  # noqa: B008
        """With `relay_key`, its driver brings it the hints that are relayed under that key."""
        super().__init__(store, shard)
        self._relay_key = relay_key
        self._relayed: deque[Look] = deque(maxlen=_RELAYED_REMEMBERED)  # Their copies are on their way.
        # Runs that have ended on a node, and whose callers are answered, each with the `due_at` to clear.
        self._settled: dict[str, float] = {}
        self._is_clearing = False  # whether the commit that is under way clears those

    def disconnect(self, peer: str) -> None:
        if peer in self.placement.nodes:
            self._doubt_waits()
        super().disconnect(peer)

    def commit(self, letters: Sequence[Letter], sweep: bool = False) -> Commit:
        commit = super().commit(letters, sweep)
        if self._is_clearing:
            self._settled, self._is_clearing = {}, False
        return commit

    def _work(
        self,
        tx: Transaction,
        letters: list[Letter],
        unread: list[str],
        sweep: bool,
        bulk: bool,
        commit: Commit,
    ) -> None:
        self._is_clearing = bool(self._settled) and (sweep or self._must_clear_settled(tx.now))
        if self._is_clearing:
            tx.db.clear(RunRow.TABLE, "due_at", [(due, id) for id, due in self._settled.items()])
        super()._work(tx, letters, unread, sweep, bulk, commit)

    def _must_clear_settled(self, now: float) -> bool:
        """They go in batches, but before the first is due and brings a sweep about."""
        is_near = next(iter(self._settled.values())) < now + _SETTLE_AHEAD_SECONDS
        return is_near or len(self._settled) * 2 > _MOST_SETTLED

    def _note(self, peer: str, hint: Hint, heard: Commit) -> None:
        if isinstance(hint, Look):
            if peer == relay.PEER:
                self._relayed.append(hint)
                self.placement.relieve(hint.freed)
            elif self._relayed and hint in self._relayed:
                self._relayed.remove(hint)
                return
            self._hear_of(hint, heard)
        elif isinstance(hint, Vacancies):
            is_new = peer not in self.placement.nodes
            self._backlogs |= dict.fromkeys(sorted(self.placement.report(peer, hint, self.shard.count)))
            if is_new:
                self._doubt_waits()
                heard.mail[peer].append(LookAgain())

    def _hear_of(self, look: Look, heard: Commit) -> None:
        """A node reports only what it has committed, so what it has seen needs no second reading."""
        run = look.sighting and read_row(RunRow, look.run_id, self.store.db.reveal(look.sighting.state))
        if not run:
            self._look_later(look)
            return
        answers, must_read = self._waits.answer_from(run, look.replies)
        for (peer, ticket), outcome in answers.items():
            heard.mail[peer].append(Reply(ticket, outcome))
        if must_read or run.id in self.placement.holds or (run.node and not run.held):
            self._look_later(look)
        elif run.outcome and run.due_at is not None and len(self._settled) < _MOST_SETTLED:
            self._settled[run.id] = run.due_at
            self._guesses.forget(run.id)
        elif run.status in PARKED or (run.held and answers):
            heard.due(run.due_at)
            self._guesses.hear(run.id, look.sighting)
        else:
            self._look_later(look)

    def _doubt_waits(self) -> None:
        """A node's hints may have been lost, so every awaited run is read again."""
        self._unread |= dict.fromkeys(self._waits.by_run)

    def _evict(self, tx: Transaction, peer: str, evict: Evict) -> None:
        super()._evict(tx, peer, evict)
        # The supervisor says so of a node's log that is gone, perhaps with hints that it never sent.
        if run_states.is_offer(evict.holder) and peer not in self.placement.nodes:
            self._doubt_waits()

    def _claim(self, tx: Transaction, run: RunRow, seat: Seat, commit: Commit) -> None:
        if seat.node:
            self._offer(tx, run, seat, commit)
        else:
            super()._claim(tx, run, seat, commit)

    def _offer(self, tx: Transaction, run: RunRow, seat: Seat, commit: Commit) -> None:
        """A claim that is made here spares the node a commit, but unlike an offer it can't be taken back.

        So a node gets none once it is slow to answer. It also reads for itself whatever a claim must carry.
        """
        node, grant = self.placement.nodes[seat.node], None
        size = tx.size_at_hand(run, first_entry(run, seat))
        is_light = size is not None and size <= CARRIED_BYTES and not (run.has_checkpoints or run.strikes)
        if is_light and node.is_prompt(tx.now):
            grant = Grant(seat.name, self._new_claim(tx, run, seat, commit))
        else:
            run_states.offer(run, seat.node)
        commit.mail[seat.node].append(
            Offer(run.id, self.placement.offer(seat, tx.now), node.term, None, grant)
        )

    def _complete_hints(self, tx: Transaction, commit: Commit, seen: dict[str, Sighting]) -> None:
        """Adds the sightings. A lone offer is also relayed, since nothing then shares the wait for it."""
        nodes, offers = self.placement.nodes, []
        for peer, letters in commit.mail.items():
            for mail in letters if peer in nodes else ():
                if isinstance(mail, Offer | Look) and (sighting := seen.get(mail.run_id)):
                    if isinstance(mail, Offer):
                        offers.append((nodes[peer].relay_key, mail))
                        if mail.grant:  # Its claim has the entries.
                            sighting = Sighting(sighting.length, sighting.state, {}, sighting.others)
                    mail.sighting = self._guesses.to_pass_on(mail.run_id, sighting)
        if len(offers) == 1 and len(nodes) <= relay.MOST_NODES:
            ((key, offer),) = offers
            offer.relay_key = self._relay_key
            if key and offer.grant:
                relay.send(tx.db, key, offer)

    def _note_followers(self, tx: Transaction, run: RunRow) -> None:
        """A node's log reports a run's end or stall unasked. For any other wait, the row has to ask."""
        if self.placement.nodes or run.followed:
            waits = () if run.id in self.placement.holds else self._waits.by_run.get(run.id, {}).values()
            if run.followed != any(type(wait) is not AwaitEnd for wait in waits):
                run.followed = not run.followed
                tx.runs.put(run)
