"""Log actors and the lines to them, with the sessions that `channel.py` and `log_actor.py` keep."""

from collections import deque

from forerun.errors import StoreUnavailable
from forerun.storage.log.log import Log
from forerun.storage.model.messages import Claim, Evict, Reply
from forerun.storage.model.rows import Pool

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
        self.log = Log(world.store, shard)
        self.calls = []
        self.orders = []  # the supervisor repeats each until it is committed
        self.sessions = {}
        self.due = None
        self.slow_until = 0.0  # as when the store is locked

    def is_due(self):
        if self.slow_until > self.world.now:
            return False
        return self.calls or self.orders or (self.due is not None and self.due <= self.world.now)

    def look_at_store(self):
        self.due = self.log.next_due()

    def work(self):
        world = self.world
        letters, greeted = self._accept_calls()
        # An order takes a call of its own, which the peers' mail can overtake again and again.
        orders = [] if letters and world.rng.random() < world.slow_orders else self.orders
        sweep = self.due is not None and self.due <= world.now
        letters += [(SUPERVISOR, order) for order in orders]
        try:
            with world.shaky_store():
                commit = self.log.commit(letters, sweep)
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

    def restart(self):
        for line, session in self.sessions.values():
            if self.world.rng.random() < 0.5 and session == line.session:
                line.returns.clear()
            line.answer(session, _HUNG_UP)
        self.sessions = {}
        self.log = Log(self.world.store, self.shard)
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
            letters += [(line.name, each) for each in mail]
        return letters, greeted

    def _follow(self, commit, greeted):
        world = self.world
        for name in dict.fromkeys([*commit.mail, *greeted]):
            mail = commit.mail[name]
            for each in mail:
                if isinstance(each, Claim):
                    version = Pool.named(self.log.placement.seats[name].pool).version
                    world.ledger.claimed(each, name, version)
                    world.witness.claimed(world.ledger.runs[each.run_id])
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
