"""The engine's run actors stay within their bound, and every pool gets its turn."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from forerun.actors.cluster.nodes import Node, emptiest
from forerun.actors.supervisor.nodeless import NODE_START_SECONDS, Nodeless
from forerun.actors.supervisor.pools import TURN_SECONDS, Pools

CPUS, BOUND = 2, 6
NODES = {"head": CPUS}


@dataclass(eq=False)
class Actor:
    pool: str
    load: int = 0
    serving_since: float | None = 0.0
    draining: bool = False
    is_blocked: bool = False
    is_idle: bool = False
    awaits_resources: bool = False
    node: str = "head"
    has_connected: bool = True


def plan(actors, demand, now=0.0, pool_size=None):
    return Pools(pool_size).plan(actors, demand, set(), NODES, now)


def test_each_pool_gets_one_actor_before_any_gets_two():
    assert plan([], dict.fromkeys("abcdefgh", 9)).start == list("abcdef")
    assert Counter(plan([], dict.fromkeys("abcde", 9)).start).keys() == set("abcde")
    assert plan([], {"a": 9}).start == ["a", "a"]
    assert plan([], {"a": 9}, pool_size=8).start == ["a"] * 8


def test_an_empty_actor_makes_way_at_once_and_a_busy_one_after_its_turn():
    actors = [Actor(pool, load=1) for pool in "abcdef"]
    demand = dict.fromkeys("abcdefg", 1)
    assert plan(actors, demand).retire == []
    assert plan(actors, demand, TURN_SECONDS).retire == actors[:1]
    actors[3].load = demand["d"] = 0
    assert plan(actors, demand, TURN_SECONDS).retire == [actors[3]]


def test_a_blocked_actor_is_replaced_and_the_spare_ends_afterwards():
    blocked, spare = Actor("a", load=1, is_blocked=True), Actor("a")
    assert plan([blocked], {"a": 1}, pool_size=1).start == ["a"]
    blocked.is_blocked = False
    assert plan([blocked, spare], {"a": 1}, pool_size=1).retire == [spare]


@pytest.mark.parametrize("runs", [2, 3, 500])
def test_long_runs_on_one_actor_neither_keep_an_idle_one_nor_bring_it_back(runs):
    busy, idle = Actor("a", load=runs), Actor("a", is_idle=True)
    assert plan([busy, idle], {"a": runs}).retire == [idle]
    assert plan([busy], {"a": runs}).start == []
    assert plan([busy], {"a": runs + 1}).start == ["a"]
    assert Pools(None).plan([busy], {"a": runs}, {"a"}, NODES, 0.0).start == ["a"]


def test_held_runs_spread_once_to_a_node_that_joins():
    pools, old = Pools(None), [Actor("a", load=50), Actor("a", load=10)]
    grown = {**NODES, "new": 1}
    assert pools.plan(old, {"a": 60}, set(), NODES, 0.0).relieve == {}
    assert pools.plan(old, {"a": 60}, set(), grown, 1.0).start == ["a"]
    actors = [*old, new := Actor("a", node="new", has_connected=False)]
    assert pools.plan(actors, {"a": 60}, set(), grown, 2.0).relieve == {}
    new.has_connected = True
    assert pools.plan(actors, {"a": 60}, set(), grown, 3.0).relieve == {old[0]: 20}
    assert pools.plan(actors, {"a": 60}, set(), grown, 4.0).relieve == {}
    assert pools.plan(old, {"a": 60}, set(), grown, 5.0).start == []


def settle(places, nodes, pool_size=None, place=None, seconds=120):
    """Plays the supervisor for busy actors on these nodes. Returns the actors, and how many it started."""
    pools, actors, starts = Pools(pool_size), [Actor("a", load=10, node=node) for node in places], 0
    runs, cluster = 10 * len(actors), [Node(id, id, {"CPU": cpus}) for id, cpus in nodes.items()]
    for now in range(seconds):
        decided = pools.plan(actors, {"a": runs}, set(), nodes, now)
        staying = [each for each in actors if each not in decided.retire]
        assert len(staying) >= len(actors) / 2
        staying[0].load += sum(each.load for each in decided.retire)
        actors = staying
        for actor, share in decided.relieve.items():
            for _ in range(actor.load - share):
                actor.load -= 1
                min(actors, key=lambda each: each.load).load += 1
        for pool in decided.start:
            node = place or decided.take_target(pool) or emptiest(cluster, (each.node for each in actors))
            actors.append(Actor(pool, serving_since=now, node=node))
            starts += 1
    return actors, starts


@pytest.mark.parametrize(
    ("before", "nodes", "pool_size", "after", "starts"),
    [
        ("hhh", {"h": 1, "a": 1, "b": 1}, None, "abh", 2),
        ("hhh", {"h": 1, "a": 1}, None, "ah", 1),
        ("hh", {"h": 0, "a": 2}, None, "aa", 2),
        ("hhhhhh", {"h": 1, "a": 2}, 6, "aaaahh", 4),
        ("hhh", {"h": 1}, 3, "hhh", 0),
        ("hha", {"h": 1, "a": 1}, 3, "ahh", 0),
        ("hhaaaa", {"h": 1, "a": 4}, 6, "aaaaah", 1),  # Without the one that moves, both are equally full.
        ("hh", {"h": 2, "a": 8}, None, "hh", 0),  # The autoscaler may remove the idle node.
    ],
)
def test_actors_that_outnumber_their_node_s_cpus_move_to_a_node_with_room(
    before, nodes, pool_size, after, starts
):
    actors, started = settle(before, nodes, pool_size)
    assert ("".join(sorted(each.node for each in actors)), started) == (after, starts)
    assert all(each.load for each in actors)


def test_no_actor_moves_while_another_of_its_pool_can_take_no_runs():
    actors, nodes = [Actor("a", load=1), Actor("a", has_connected=False)], {"head": 1, "new": 1}
    assert Pools(None).plan(actors, {"a": 1}, set(), nodes, TURN_SECONDS).retire == []
    actors[1].has_connected = True
    assert Pools(None).plan(actors, {"a": 1}, set(), nodes, TURN_SECONDS).retire == actors[1:]


def test_actors_that_ray_keeps_putting_on_one_node_are_replaced_only_once_a_turn():
    assert settle("hh", {"h": 1, "a": 1}, place="h", seconds=35)[1] == 35 // TURN_SECONDS


@pytest.mark.parametrize("seed", range(20))
def test_moves_between_nodes_come_to_an_end(seed):
    dice = random.Random(seed)
    nodes = {name: dice.choice([0, 1, 2, 3, 8]) for name in "habc"} | {"d": 1}
    places, pool_size = dice.choices("habd", k=dice.randrange(2, 20)), dice.choice([None, 20])
    actors, starts = settle(places, nodes, pool_size)
    assert starts == settle(places, nodes, pool_size, seconds=240)[1] <= len(places)
    count = Counter(each.node for each in actors)
    if len(actors) > 1 and any(count[node] > cpus for node, cpus in nodes.items()):
        assert all(count[node] >= cpus for node, cpus in nodes.items())


def test_dedicated_actors_are_bounded_unless_they_wait_for_resources():
    demand = {f"a/run/{number}": 1 for number in range(100)}
    assert len(plan([], demand).start) == 16 * CPUS
    pending = [Actor(pool, serving_since=None, awaits_resources=True) for pool in list(demand)[:50]]
    assert len(plan(pending, demand).start) == 16 * CPUS


@pytest.mark.parametrize("seed", range(20))
def test_endless_pools_take_turns_within_the_bound(seed):
    dice, pools, actors, served = random.Random(seed), Pools(None), [], set()
    demand = {f"v{number}": dice.randrange(1, 5) for number in range(dice.randrange(1, 40))}
    for now in range(600):
        actors = [each for each in actors if not each.draining or dice.random() < 0.7]
        for actor in actors:
            if actor.serving_since is None:
                actor.serving_since, actor.load = now, 1
                served.add(actor.pool)
        decided = pools.plan(actors, demand, set(), NODES, now)
        for actor in decided.retire:
            actor.draining = True
        actors += [Actor(pool, serving_since=None) for pool in decided.start]
        assert len(actors) <= BOUND
    assert served == demand.keys()


def test_a_run_that_fits_no_node_yields_at_once_and_in_a_later_wait_only_after_a_node_could_start():
    must_yield = Nodeless().must_yield
    assert [must_yield(["a"], now) for now in (0, 1, 1e6)] == [["a"], [], []]
    assert must_yield([], 2e6) == [] and must_yield(["a", "b"], 3e6) == ["b"]
    assert must_yield(["a", "b"], 3e6 + NODE_START_SECONDS - 1) == []
    assert must_yield(["a", "b"], 3e6 + NODE_START_SECONDS) == ["a"]
