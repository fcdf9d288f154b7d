"""One simulation: a storm of faults, then calm, in which every run must end."""

import logging
import math
import random
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from types import SimpleNamespace

from forerun.actors.run import remote_runner, watchdog
from forerun.storage.admin import erasure, queries
from forerun.storage.codec import blobs, revisions
from forerun.storage.db.sqlite import MEMORY, Sqlite
from forerun.storage.log import log as log_module
from forerun.storage.log.store import Store, get_blob, get_value, put_blob
from forerun.storage.model.messages import Drain, Evict
from forerun.storage.model.rows import Shard
from forerun.storage.model.run_states import offers_to
from forerun.workflows.holder import attempts, bodies, body_loop, pipeline, runner
from forerun.workflows.vm import backlog, monkeypatches

from . import program
from .audit import Audit
from .blows import BLOWS, CLUSTER_BLOWS, deal
from .client import Client
from .hosts import Host
from .ledger import Ledger, TappedDatabase, Violation, require
from .network import LogHost, NodeHost
from .providers import Providers
from .talk import Talk
from .upkeep import Upkeep
from .witness import Witness
from .workers import Worker

# A run's `run_ahead` and `all_speculative`. A store of format 1 has a depth without the second.
MODES = ((None, False), (0, True), (None, False), (2, True), (10, False), (1, True), (2, False), (10, True))
_EPOCH = 1_700_000_000.0
_MOVES_TO_HEAL = 20_000
FAULTS = (*BLOWS, "failed commit", "unknown commit", "failed fetch", "repeated reply")
_NO_THREADS = SimpleNamespace(Lock=threading.Lock, Thread=lambda **_: SimpleNamespace(start=bool, ident=None))


class SimulationFailed(AssertionError):
    pass


@dataclass
class Report:
    digest: str  # of every committed event, with its place and time
    happened: Counter


def memory_database():
    return Sqlite(MEMORY)


def simulate(seed, database=memory_database, tell=None, cluster=False):
    """`database` opens an empty `Database`. `tell` is given a line for each thing that happens.

    With `cluster`, there are worker nodes, each with a log of its own.
    """
    with ExitStack() as stack:
        # A step's default backoff draws from the global generator.
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        stack.enter_context(monkeypatches.applied())
        world = World(seed, database(), tell, cluster)
        stack.callback(world.close)
        for owner, name, value in (
            # Limits that real runs seldom reach, brought within reach.
            (log_module, "_PAGE_ENTRIES", world.rng.choice((1, 3, 2048, 2048))),
            (blobs, "INLINE_BYTES", 100 if world.rng.random() < 0.2 else 1 << 18),
            (blobs, "SMALL_BYTES", 70),
            (revisions, "cache", world.blob_cache),
            (backlog, "_COPIED_MESSAGES", world.rng.choice((0, 0, 16))),
            (backlog, "_PAGE_MESSAGES", 2),
            (pipeline, "_BACKLOG_BYTES", world.rng.choice((0, 2 << 20))),
            (attempts, "LARGE_BYTES", 1),
            (attempts, "COPIED_BYTES", 1 if world.rng.random() < 0.1 else 1 << 28),
            (bodies, "THREADS", world.rng.choice((1, 1024))),
            (runner, "THREADS", world.rng.choice((4, 1024))),  # A quarter of it clogs an actor.
            # What would need a thread, a thread's stack, or Ray.
            (body_loop, "threading", _NO_THREADS),
            (erasure, "sleep", lambda seconds: None),
            (watchdog, "_place", lambda stack: "some line"),
            (remote_runner, "ray", SimpleNamespace(cancel=Worker.cancel)),
            (program, "world", world),
            (logging.getLogger("forerun"), "disabled", not tell),
            (logging.getLogger("forerun.failover"), "disabled", not tell),
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        try:
            world.run()
        except Exception as error:
            what = error if isinstance(error, Violation) else repr(error)
            again = f"python tests/simulation --seed {seed} --verbose" + " --cluster" * cluster
            raise SimulationFailed(
                f"seed {seed}, depth {world.depth}: {what}\n  Repeat it: {again}"
            ) from error
        finally:
            world.stop_hosts()
            for worker in list(world.workers):
                worker.die()
    return Report(world.ledger.digest.hexdigest(), +world.happened)


class Shelf:
    def __init__(self, store):
        self._store = store
        self.kept = {}

    def keep(self, key, data):
        put_blob(self._store, key, data)
        self.kept[key] = data

    def fetch(self, key):
        return get_blob(self._store, key)

    def fetch_revision(self, run_id, revision):
        return get_value(self._store, run_id, revision)

    def get(self, digest):
        """As the cache of revisions it has nothing, so each is read from the store."""

    def put(self, digest, data):
        self.kept[digest] = data

    def expand(self, data):
        """For the checks, which also run inside a commit."""
        return blobs.expand(data, lambda key: self.kept[getattr(key, "digest", key)])


class World:
    def __init__(self, seed, db, tell, cluster):
        rng = self.rng = random.Random(seed)
        self.tell = tell
        self.depth, self.all_speculative = MODES[seed % len(MODES)]
        self.now = _EPOCH
        self.moves = 0
        self.happened = Counter()
        self.db = TappedDatabase(db, is_remote=cluster)
        self.db.on_wrong_guess = lambda: self.happened.update(["wrong guesses"])
        self.store = Store(self.db, lambda: self.now, lambda: rng.randbytes(16))
        self.blob_cache = Shelf(self.store)
        self.ledger = Ledger(self.blob_cache.expand, self.happened, tell)
        self.db.on_commit = self.ledger.record
        self.witness = Witness(self)
        self.ledger.on_event = self.witness.committed
        self.providers = Providers(self)
        self.audit = Audit(self)
        shards = rng.choice((1, 1, 2))
        self.relays = cluster and seed % 4 > 0
        self.slow_relays = (0, 0, 0.5, 0.95)[seed % 4]
        self.db.on_notification = self._notify
        self.logs = [LogHost(self, Shard(index, shards)) for index in range(shards)]
        self._node_numbers = count()
        self.nodes = [self._new_node() for _ in range(rng.choice((1, 2, 3)) if cluster else 0)]
        self._head_holds_runs = not cluster or rng.random() < 0.5
        self.hosts, self.workers = [], []
        self.talks = seed % 5 == 4
        self.client = Client(self)
        self.talk = Talk(self)
        self.upkeep = Upkeep(self)
        self.supervisor_due = self.store_changed = False
        self.slow_orders = rng.choice((0, 0, 0.9))
        self._host_numbers = count()
        self._storm_ends = rng.choice((50, 150, 150, 300, 600))
        self._faults = rng.sample(FAULTS, rng.choice((0, 3, 6, 9)))
        self._blows = [fault for fault in self._faults if fault in BLOWS]
        if cluster:
            self._blows += rng.sample(CLUSTER_BLOWS, rng.randrange(len(CLUSTER_BLOWS) + 1))
        self._fault_rate = rng.choice((0.005, 0.015, 0.04))
        self._meddling = rng.choice((0.02, 0.06, 0.15))
        # Slow logs and quick steps fill the pipeline. The reverse finds other things.
        self._pace = {kind: rng.choice((1, 3, 10)) for kind in ("log", "line", "desk")}
        self._pace["body"] = rng.choice((1, 10, 50))

    @property
    def stormy(self):
        return self.moves < self._storm_ends

    @property
    def all_logs(self):
        return [*self.logs, *self.nodes]

    @property
    def uplinks(self):
        return [uplink for node in self.nodes for uplink in node.uplinks]

    def strikes(self, fault, times=1):
        struck = fault in self._faults and self.stormy and self.rng.random() < self._fault_rate * times
        if struck:
            self._announce(fault)
        return struck

    @contextmanager
    def shaky_store(self):
        if self.strikes("failed commit", 3):
            self.db.writes_left = self.rng.randrange(4)
        else:
            self.db.lose_receipt = self.strikes("unknown commit", 3)
        try:
            yield
        finally:
            self.db.writes_left, self.db.lose_receipt = None, False

    def run(self):
        self.client.start()
        while self._move():
            if self.db.streaming:
                self.audit.look_at_chunks()
            if self.db.has_new_state:
                self.talk.look_at_state()
            require(not self.ledger.faults, "; ".join(self.ledger.faults))
            require(self.moves < self._storm_ends + _MOVES_TO_HEAL, "the runs don't end, though faults have")
        self.audit.at_end()
        self.talk.check_reads()
        require(not self.ledger.faults, "; ".join(self.ledger.faults))

    def stop_hosts(self):
        for host in list(self.hosts):
            self.ledger.lost_hosts.add(host.name)
            self._remove(host)

    def crash(self, host, eviction):
        self.ledger.lost_hosts.add(host.name)
        self._remove(host)
        self.order(eviction)

    def lose_node(self, node):
        """It goes with its log and its hosts, and another joins."""
        node.close()
        self.nodes[self.nodes.index(node)] = self._new_node()
        for host in [host for host in self.hosts if host.node is node]:
            self.crash(host, Evict(host.name, strikes=1))
        self.order(Evict(offers_to(node.name)))

    def order(self, order):
        if self.tell:
            self.tell(f"    supervisor: {order!r}")
        for node in self.nodes:
            node.drain(order.holder)
        for log in self.logs:
            log.orders.append(order)

    def close(self):
        self.store.close()

    def _move(self):
        """Does one thing. False once nothing is left to do."""
        rng = self.rng
        self.moves += 1
        self.now += rng.random() * 0.002
        if self.stormy:
            # Most can go wrong while code is ahead of its log.
            danger, self.witness.ran_ahead = 4 if self.witness.ran_ahead else 1, False
            if rng.random() < self._meddling * danger:
                self.client.meddle()
            if self.talks and rng.random() < self._meddling * danger:
                self.talk.say()
            if rng.random() < 0.02 * danger:
                self.upkeep.do_chore()
            busy = bool(self.witness.running)
            if self._blows and rng.random() < self._fault_rate * (danger + 2 * busy):
                self._announce(blow := rng.choice(self._blows))
                deal(self, blow)
        actions, weights = self._possible()
        if not actions:
            return self._at_rest()
        rng.choices(actions, weights)[0]()
        return True

    def _possible(self):
        pace = self._pace
        found = [(log.work, pace["log"]) for log in self.all_logs if log.is_due()]
        for peer in (*self.client.counters, *self.uplinks):
            if peer.line.returns:
                found.append((peer.line.deliver, pace["line"]))
            elif peer.line.can_flush():
                found.append((peer.line.flush, pace["line"]))
        for host in self.hosts:
            if host.frozen_until > self.moves:
                continue
            for loop in host.loops:
                if loop.is_due():
                    found.append((partial(host.turn, loop), pace["body"]))
            if host.watch.due <= self.now:
                found.append((host.watch.pulse, 3))
            for desk in () if host.is_stuck else host.desks:
                if desk.line.returns:
                    found.append((desk.line.deliver, pace["line"]))
                if desk.is_due() or desk.line.can_flush():
                    found.append((desk.work, pace["desk"]))
        for worker in self.workers:
            if worker.loop.is_due():
                found.append((worker.turn, pace["body"]))
            if worker.is_doomed:
                found.append((worker.die, 1))
        if self.supervisor_due:
            found.append((self._supervise, 3))
        if self.store_changed:
            found.append((self._look_at_store, 1))
        return tuple(zip(*found, strict=True)) or ((), ())

    def _look_at_store(self):
        self.store_changed = False
        for log in self.logs:
            log.look_at_store()

    def _at_rest(self):
        """Nothing is on its way. Thaws a host, gives a run what it waits for, or lets time pass."""
        if frozen := [host for host in self.hosts if host.frozen_until > self.moves]:
            frozen[0].frozen_until = 0
            return True
        if self.nodes and self._hear_from_silent_nodes():
            return True
        self._look_at_store()
        self._supervise()
        if self._possible()[0]:
            return True
        if slow := [log.slow_until for log in self.all_logs if log.slow_until > self.now]:
            self.now = max(self.now, min(*slow, self._next_due_in_actors()))
            return True
        if self.client.unstarted:
            self.client.start()
            return True
        self.upkeep.at_rest()
        self.talk.at_rest()
        self.audit.check_capacities()
        self.audit.check_waits()
        unfinished = [run for run in self.ledger.runs.values() if not run.ending]
        favours = [favour for run in unfinished for favour in self._favours(run)]
        if self.upkeep.resume_a_queue():
            return True
        due = min([self._next_due_in_actors(), *(log.due for log in self.logs if log.due is not None)])
        if not unfinished and not self.upkeep.scheduled and not self.witness.running:
            return self.upkeep.do_chore() or self.talk.revive()
        left = [run.id for run in unfinished] or list(map(str, self.witness.running))
        require(favours or due < math.inf, f"nothing can end {left}")
        if favours and (due == math.inf or self.rng.random() < 0.6):
            favour, *args = self.rng.choice(favours)
            favour(*args)
        else:
            self.now = max(self.now, due)
        return True

    def _hear_from_silent_nodes(self):
        silent = [uplink for uplink in self.uplinks if uplink.is_silent()]
        for uplink in silent:
            uplink.poll()
        return bool(silent)

    def _next_due_in_actors(self):
        timers = (*self.hosts, *(worker.loop for worker in self.workers))
        return min((each.next_due() for each in timers), default=math.inf)

    def _favours(self, run):
        row, client = self.audit.at_rest(run), self.client
        if row.status == "stalled":
            return [(client.wake, run.id)]
        if row.status in ("queued", "running"):
            return []
        found = self.audit.replay(run.log)
        sends = [(client.send, run.id, name) for name in found.hooks]
        return sends + [(client.answer, run.id, id) for id in found.suspensions]

    def _supervise(self):
        """As the supervisor does: takes runs from hosts that are gone, and starts hosts for backlogs."""
        self.supervisor_due = False
        loads = queries.loads(self.store)
        for host in list(self.hosts):
            if host.watch.member.draining and host.name not in loads.held and not host.evicted:
                self._remove(host)
                self.order(Drain(host.name))
            else:
                host.watch.drain_if_retired()
        for pool in sorted(loads.backlogged):
            if sum(host.pool == pool and host.takes_runs for host in self.hosts) < 2:
                self._add_host(pool)
        known = {host.name for host in self.hosts} | {offers_to(node.name) for node in self.nodes}
        for holder in sorted(loads.held.keys() - known):
            self.order(Evict(holder))

    def _notify(self, channel, payload):
        for log in self.all_logs:
            log.hear_notification(channel, payload)

    def _new_node(self):
        return NodeHost(self, f"node{next(self._node_numbers)}")

    def _add_host(self, pool):
        starting = any(
            not desk.line.greeted
            for host in self.hosts
            if host.pool == pool and host.takes_runs and not host.is_stuck
            for desk in host.desks
        )
        if not starting:
            node = self.rng.choice([None] * self._head_holds_runs + self.nodes) if self.nodes else None
            self.hosts.append(Host(self, f"host{next(self._host_numbers)}", pool, node))

    def _remove(self, host):
        host.close()
        self.hosts.remove(host)

    def _announce(self, fault):
        self.happened[fault] += 1
        if self.tell:
            self.tell(f"move {self.moves}: {fault}")
