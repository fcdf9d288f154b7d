"""Log actors and the lines to them, with the sessions that `channel.py` and `log_actor.py` keep."""

from collections import deque

from forerun.errors import StoreUnavailable
from forerun.storage.log import relay
from forerun.storage.log.commit import Commit
from forerun.storage.log.home_log import HomeLog
from forerun.storage.log.node_log import NodeLog
from forerun.storage.model.messages import Claim, Evict, Offer, Reply
from forerun.storage.model.rows import Pool, RunRow
from forerun.storage.model.run_states import offers_to

SUPERVISOR = "supervisor"
_HUNG_UP = None


class Line:
    """Calls may overtake each other, and returns come in order. Any failure ends the session."""

    def __init__(self, name, peer, log):
        self.name, self.peer, self.log = name, peer, log
        self.session = 0
        self.closed = False
        self.returns = deque()
        self.break_session()

    def break_session(self):
        """What the log has sent is lost. What the peer has sent may still arrive."""
        self.session += 1
        self.calls = 0
        self.greeted = False
        self.returns.clear()

    def can_flush(self):
        return self.peer.has_mail() if self.greeted else not self.calls

    def flush(self):
        if self.can_flush():
            mail = self.peer.take() if self.calls else self.peer.hello()
            if mail or not self.calls:
                self.log.calls.append((self, self.session, self.calls, mail))
                self.calls += 1

    def deliver(self):
        mail = self.returns.popleft()
        if mail is _HUNG_UP:
            self.break_session()
            return
        self.greeted = True
        world = self.log.world
        self.peer.receive(mail)
        if world.strikes("repeated reply", 10):
            self.peer.receive([each for each in mail if not isinstance(each, Claim)])

    def answer(self, session, mail):
        if session == self.session and not self.closed:
            self.returns.append(mail)

    def close(self):
        self.closed = True
        self.returns.clear()


class LogHost:
    def __init__(self, world, shard):
        self.world, self.shard = world, shard
        self.relay_key = relay.new_key() if world.relays else b""
        self.relayed = []  # Each may arrive at any later time, even at the next log.
        self.log = self._new_log()
        self.calls = []
        self.orders = []  # the supervisor repeats each until it is committed
        self.sessions = {}
        self.due = None
        self.slow_until = 0.0  # as when the store is locked

    def _new_log(self):
        return HomeLog(self.world.store, self.shard, self.relay_key)

    def is_due(self):
        if self.slow_until > self.world.now:
            return False
        return (
            self.calls or self.orders or self.relayed or (self.due is not None and self.due <= self.world.now)
        )

    def look_at_store(self):
        self.due = self.log.next_due()

    def work(self):
        world = self.world
        letters, greeted = self._accept_calls()
        if self.relayed and not (letters and world.rng.random() < world.slow_relays):
            world.happened["hints relayed"] += 1
            hint = self.relayed.pop(world.rng.randrange(len(self.relayed)))
            letters.insert(world.rng.randint(0, len(letters)), (relay.PEER, hint))
        # An order takes a call of its own, which the peers' mail can overtake again and again.
        orders = [] if letters and world.rng.random() < world.slow_orders else self.orders
        sweep = self.due is not None and self.due <= world.now
        letters += [(SUPERVISOR, order) for order in orders]
        try:
            with world.shaky_store():
                heard, letters = self.log.hear(letters)
                if heard:
                    self._follow(heard, (), is_heard=True)
                commit = (
                    self.log.commit(letters, sweep) if letters or sweep or self.log.has_work() else Commit()
                )
        except StoreUnavailable:
            self.restart()
            return
        if orders:
            self.orders = []
        if sweep:
            self.look_at_store()
        self._follow(commit, greeted)
        if any(isinstance(order, Evict) for order in orders):
            world.supervisor_due = True

    def hear_notification(self, channel, payload):
        if self.relay_key and channel == relay.channel_of(self.relay_key):
            self.relayed.append(relay.read(self.relay_key, payload))

    def restart(self):
        for line, session in self.sessions.values():
            if self.world.rng.random() < 0.5 and session == line.session:
                line.returns.clear()
            line.answer(session, _HUNG_UP)
        self.sessions = {}
        self.log = self._new_log()
        for log in self.world.logs:
            log.look_at_store()
        self.world.supervisor_due = True

    def _accept_calls(self):
        rng, letters, greeted = self.world.rng, [], []
        rng.shuffle(self.calls)
        taken = len(self.calls) if rng.random() < 0.7 else 1
        calls, self.calls = self.calls[:taken], self.calls[taken:]
        for line, session, number, mail in calls:
            _, current = self.sessions.get(line.name, (None, 0))
            if session != current:
                if number or current > session:
                    line.answer(session, _HUNG_UP)
                    continue
                letters = [letter for letter in letters if letter[0] != line.name]
                self.log.disconnect(line.name)
                self.sessions[line.name] = line, session
                greeted.append(line.name)
            if not any(isinstance(each, Evict) for each in mail):  # which the log actor writes to itself
                self.log.placement.set_responsive(line.name, True)
            letters += [(line.name, each) for each in mail]
        return letters, greeted

    def _follow(self, commit, greeted, is_heard=False):
        world = self.world
        for name in dict.fromkeys([*commit.mail, *greeted]):
            mail = commit.mail[name]
            for each in mail:
                if isinstance(each, Offer) and each.grant:
                    world.happened["grants"] += 1
                    self._note_claim(each.grant.claim, each.grant.holder)
                elif isinstance(each, Claim) and not is_heard:
                    world.happened["claims by nodes"] += isinstance(self, NodeHost)
                    self._note_claim(each, name)
                elif isinstance(each, Claim):
                    self._check_grant(each, name)
                elif world.tell and not isinstance(each, Reply):
                    world.tell(f"    to {name}: {each!r:.120}")
            if name in self.sessions:
                line, session = self.sessions[name]
                line.answer(session, mail)
        if commit.next_due is not None:
            self.due = commit.next_due if self.due is None else min(self.due, commit.next_due)
        for index in commit.other_shards:
            world.logs[index].due = world.now
        world.supervisor_due = world.supervisor_due or bool(commit.short_pools)

    def _check_grant(self, claim, holder):
        """A holder starts a step at once, so only one that takes no more may get a run that has moved on."""
        world = self.world
        run, row = world.ledger.runs[claim.run_id], world.store.rows(RunRow, "id = ?", claim.run_id)
        has_moved = row and row[0].epoch != claim.epoch and not run.ending and run.taken_at < claim.epoch
        is_working = any(host.name == holder and host.takes_runs for host in world.hosts)
        world.ledger.expect(not (has_moved and is_working), f"{run.id} had moved on when {holder} got it")
        world.ledger.expect(claim.epoch not in run.granted, f"{run.id} was granted twice")
        run.granted.add(claim.epoch)
        if claim.epoch not in run.holders:  # Its home has failed after the commit, and it was relayed.
            self._note_claim(claim, holder)

    def _note_claim(self, claim, holder):
        world = self.world
        world.ledger.claimed(claim, holder, Pool.named(self.log.placement.seats[holder].pool).version)
        world.witness.claimed(world.ledger.runs[claim.run_id])


class NodeHost(LogHost):
    """A worker node's log actor."""

    def __init__(self, world, name):
        self.name = name
        self.hints = []
        super().__init__(world, None)
        self.uplinks = [Uplink(self, f"home{index}", log) for index, log in enumerate(world.logs)]

    def _new_log(self):
        homes = [f"home{index}" for index in range(len(self.world.logs))]
        return NodeLog(self.world.store, self.name, homes, self.relay_key)

    def is_due(self):
        return super().is_due() or (self.hints and self.slow_until <= self.world.now)

    def restart(self):
        super().restart()
        self.hints, self.due = [], None
        for uplink in self.uplinks:
            uplink.line.break_session()

    def drain(self, holder):
        """The supervisor waits for this before it gives the homes their order."""
        self.log.placement.drain(holder)

    def fall_silent(self):
        """Its homes take back what they have offered it. Its next call ends that."""
        for uplink in self.uplinks:
            home = uplink.line.log
            if home.log.placement.set_responsive(self.name, False):
                _, session = home.sessions[self.name]
                home.calls.append((uplink.line, session, 1, [Evict(offers_to(self.name))]))

    def close(self):
        for uplink in self.uplinks:
            uplink.line.close()

    def _accept_calls(self):
        letters, greeted = super()._accept_calls()
        hints, self.hints = self.hints, []
        return (letters + hints if self.world.rng.random() < 0.5 else hints + letters), greeted


class Uplink:
    """A node's log as the peer of a line to one home."""

    def __init__(self, node, home, log):
        self._node, self._home = node, home
        self.line = Line(node.name, self, log)

    def hello(self):
        return self._node.log.outboxes[self._home].hello()

    def take(self):
        return self._node.log.outboxes[self._home].take()

    def has_mail(self):
        return self._node.log.outboxes[self._home].has_mail()

    def vacancies(self):
        return self._node.log.placement.vacancies()

    def is_silent(self):
        home = self.line.log
        known = home.log.placement.nodes.get(self._node.name)
        return known and not known.responsive and home.slow_until <= home.world.now

    def poll(self):
        self.line.log.log.placement.set_responsive(self._node.name, True)

    def receive(self, mail):
        self._node.hints += [(self._home, each) for each in mail]
