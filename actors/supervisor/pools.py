"""Decides which run actors to start and to retire. It does no I/O.

A process holds one code version, so each version has a pool of its own. The pools of one kind share a
bound. When that is reached, they take turns: the pool that has waited longest gets the next free place.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from forerun.storage.model.rows import Pool

_ACTORS_A_CPU = {"shared": 3, "alone": 4, "run": 16}
_STARTING_AT_ONCE = 8  # This is for each pool.
TURN_SECONDS = 10.0  # A busy actor keeps its place for at least this long.


class Actor(Protocol):
    """What the plan needs to know of a run actor."""

    pool: str
    node: str
    load: int  # how many runs it holds
    draining: bool
    serving_since: float | None  # None until it has answered

    @property
    def has_connected(self) -> bool:
        """Whether a log can give it runs."""

    @property
    def is_blocked(self) -> bool: ...

    @property
    def is_idle(self) -> bool:
        """Whether it has had no run for as long as an idle actor is kept."""

    @property
    def awaits_resources(self) -> bool:
        """If so, it has no process yet, and Ray bounds its kind."""


A = TypeVar("A", bound=Actor)


@dataclass
class Plan(Generic[A]):
    """What the supervisor should do now."""

    start: list[str] = field(default_factory=list)  # a pool's name for each new actor
    targets: dict[str, list[str]] = field(default_factory=dict)  # by pool, the nodes that its actors move to
    retire: list[A] = field(default_factory=list)
    relieve: dict[A, int] = field(default_factory=dict)  # how many of its runs each is to keep
    short_kinds: set[str] = field(default_factory=set)  # those with a pool that still has no actor

    def take_target(self, pool: str) -> str:
        """The node for the pool's next new actor, if that replaces one that is moving."""
        return targets.pop(0) if (targets := self.targets.get(pool)) else ""


class Pools:
    """Between plans it remembers only how long each pool has waited, and what is new in the cluster."""

    def __init__(self, pool_size: int | None) -> None:
        self._pool_size = pool_size
        self._unserved: dict[str, None] = {}  # pools that have runs and no actor, longest wait first
        self._cpus: int | None = None
        self._is_filling_new_nodes = False
        self._connected: set[Actor] = set()

    def plan(
        self,
        actors: Iterable[A],
        demand: Mapping[str, int],
        crowded: Set[str],
        nodes: Mapping[str, float],
        now: float,
    ) -> Plan[A]:
        """`demand` counts each pool's runs. `crowded` pools have lately had no idle actor for a run.

        `nodes` has the CPUs of each node that may get actors.
        """
        cpus = max(int(sum(nodes.values())), 1)
        by_kind, serving = defaultdict[str, list[A]](list), defaultdict[str, list[A]](list)
        for actor in actors:
            if not actor.awaits_resources:
                by_kind[Pool.named(actor.pool).kind].append(actor)
            if not actor.draining and not actor.is_blocked:
                serving[actor.pool].append(actor)
        unserved = {pool: None for pool, runs in demand.items() if runs and not serving[pool]}
        self._unserved = {pool: None for pool in self._unserved if pool in unserved} | unserved
        plan = Plan[A]()
        self._is_filling_new_nodes |= cpus > (self._cpus or cpus)
        self._cpus = cpus
        shared = {pool: some for pool, some in serving.items() if Pool.named(pool).kind == "shared"}
        if self._is_filling_new_nodes:
            crowded = crowded | {pool for pool, some in shared.items() if demand.get(pool, 0) > len(some)}
        for kind, per_cpu in _ACTORS_A_CPU.items():
            bound = per_cpu * (max(cpus, self._pool_size or 0) if kind == "shared" else cpus)
            room = bound - len(by_kind[kind])
            waiting = [pool for pool in self._unserved if Pool.named(pool).kind == kind]
            first = waiting[: max(room, 0)]
            plan.start += first
            if len(first) < len(waiting):
                plan.short_kinds.add(kind)
                plan.retire += _making_way(by_kind[kind], len(waiting) - len(first), kind, now)
                continue
            room -= len(first)
            for pool in {*demand, *crowded}:
                if Pool.named(pool).kind == kind:
                    wanted = self._growth(pool, serving[pool], demand.get(pool, 0), pool in crowded, cpus)
                    more = max(min(wanted - (pool in self._unserved), room), 0)
                    if kind == "shared" and not more and demand.get(pool):
                        leaving = dict(_moves(serving[pool], nodes, now)[: max(room, 0)])
                        serving[pool] = [each for each in serving[pool] if each not in leaving]
                        more = max(min(len(leaving), self._limit(pool, cpus) - len(serving[pool])), 0)
                        plan.retire += leaving
                        plan.targets[pool] = list(leaving.values())
                    plan.start += [pool] * more
                    room -= more
        for pool, actors in serving.items():
            if pool and pool not in plan.start:
                spare = self._spare(pool, actors, demand.get(pool, 0), cpus)
                plan.retire += [each for each in spare if each not in plan.retire]
        if not plan.start and all(
            each.serving_since is not None for some in shared.values() for each in some
        ):
            self._is_filling_new_nodes = False
        connected = [[each for each in some if each.has_connected] for some in shared.values()]
        for some in connected:
            if not self._connected.issuperset(some) and len(nodes) > 1:
                share = -(-sum(each.load for each in some) // len(some))
                plan.relieve |= {each: share for each in some if each.load > share}
        self._connected = {each for some in connected for each in some}
        return plan

    def _limit(self, pool: str, cpus: int) -> int:
        kind = Pool.named(pool).kind
        if kind == "shared":
            return self._pool_size or cpus
        return 1 if kind == "run" else _ACTORS_A_CPU[kind] * cpus

    def _growth(self, pool: str, actors: list[A], runs: int, crowded: bool, cpus: int) -> int:
        if not crowded and runs <= sum(each.load for each in actors):
            return 0  # A run that is held stays where it is, so another actor would stand idle.
        starting = sum(each.serving_since is None for each in actors)
        if crowded and Pool.named(pool).kind == "shared" and not starting:
            runs = max(runs, len(actors) + 1)
        return min(min(runs, self._limit(pool, cpus)) - len(actors), _STARTING_AT_ONCE - starting)

    def _spare(self, pool: str, actors: list[A], runs: int, cpus: int) -> list[A]:
        """A pool is over its limit when an actor that was replaced for blocking has come back."""
        empty = [each for each in actors if not each.load]
        if not runs and Pool.named(pool).kind == "run":
            return [each for each in empty if each.is_idle or each.serving_since is None]
        if (surplus := len(actors) - self._limit(pool, cpus)) > 0:
            return empty[:surplus]
        is_served = runs <= max(len(actors), sum(each.load for each in actors))
        return [each for each in empty if each.is_idle] if is_served else []


def _moves(actors: list[A], nodes: Mapping[str, float], now: float) -> list[tuple[A, str]]:
    """The actors of one pool that outnumber their nodes' CPUs, each with a node where it gets more of one.

    Those that replace a lost node's can end up so. Half of the pool keeps serving, and its newest actor
    first has a turn, in case Ray goes on putting them where they weren't sent.
    """
    count = Counter(each.node for each in actors)
    overfull = [each for each in actors if count[each.node] > nodes.get(each.node, math.inf)]
    if not overfull or not all(each.has_connected and _has_had_its_turn(each, now) for each in actors):
        return []
    chosen: list[tuple[A, str]] = []
    for actor in sorted(overfull, key=lambda each: each.load):
        best = max(nodes, key=lambda node: nodes[node] / (count[node] + 1))
        cpus, neighbours = nodes[actor.node], count[actor.node]
        if neighbours > cpus and nodes[best] / (count[best] + 1) > cpus / neighbours:
            count.update({actor.node: -1, best: 1})
            chosen.append((actor, best))
    return chosen[: min(len(actors) // 2, _STARTING_AT_ONCE)]


def _has_had_its_turn(actor: Actor, now: float) -> bool:
    return actor.serving_since is not None and now - actor.serving_since >= TURN_SECONDS


def _making_way(actors: list[A], places: int, kind: str, now: float) -> list[A]:
    """Empty actors go first. A busy one can take long to drain, so half of all keep serving."""
    leaving = sum(each.draining for each in actors)
    places -= sum(each.draining and not each.load for each in actors)
    chosen: list[A] = []
    for actor in sorted(actors, key=lambda each: (each.load > 0, each.serving_since or 0.0)):
        if actor.draining or actor.serving_since is None or len(chosen) >= places:
            continue
        has_had_its_turn = kind == "shared" and _has_had_its_turn(actor, now)
        if not actor.load or (has_had_its_turn and leaving + len(chosen) < min(places, len(actors) // 2)):
            chosen.append(actor)
    return chosen
