"""The faults that need the test network. A partition drops packets silently, as a real one does."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from faults import PATIENCE, Pacers, Scene, pacing
from harness import describe, is_running, run_actors, until
from hosts import Host
from judge import Stale

_LONG_BODY_SECONDS = 25.0  # It is still in flight when its node's other runs move.
_PAST_EVERY_LEASE = 20.0


def _cut(scene: Scene, near: Host, far: list[Host], way: str) -> AbstractContextManager[None]:
    assert scene.network
    outward, inward = [(near, each) for each in far], [(each, near) for each in far]
    return scene.network.cut(*{"both": outward + inward, "out": outward, "in": inward}[way])


def _in_each_way(fault: Callable[[Scene, str], str]) -> list[Callable[[Scene], str]]:
    def one(way: str, suffix: str) -> Callable[[Scene], str]:
        def play(scene: Scene) -> str:
            return fault(scene, way)

        play.__name__ = fault.__name__ + suffix
        return play

    return [one("both", ""), one("out", "_outward"), one("in", "_inward")]


def cut_node_from_head(scene: Scene, way: str) -> str:
    """The node still has the database, so its holders go on until they are fenced."""
    with pacing(scene) as pacers:
        holder = pacers.holder_on_a_worker()
        node, pid = holder["node"], holder["pid"]
        pids = [each["pid"] for each in run_actors(scene.client).values() if each["node"] == node]
        held, began = pacers.on(pid), time.time()
        with _cut(scene, scene.hosts[node], [scene.here], way):
            seconds = pacers.moved(held, *pids) - began
        # Once it can be reached, either Ray ends the node or the supervisor's order ends the actor.
        until(lambda: not is_running(pid), PATIENCE)
        scene.stale += [Stale(each, began, time.time(), may_commit=True) for each in pids]
    return f"its runs moved after {seconds:.2f} s"


def cut_node_from_database(scene: Scene, way: str) -> str:
    slow = Pacers(scene)
    with pacing(scene) as pacers:
        holder = pacers.holder_on_a_worker()
        node, pid = holder["node"], holder["pid"]
        until(lambda: slow.add(3, _LONG_BODY_SECONDS) or slow.on(pid), PATIENCE)
        slow.stop()
        held, busy, began = pacers.on(pid), slow.on(pid), time.time()
        with _cut(scene, scene.hosts[node], [each.host for each in scene.servers], way):
            seconds = pacers.moved(held, pid) - began
            slow.moved(busy, pid)
            until(lambda: not is_running(pid))
            pacers.all_move()
        until(lambda: not describe(scene.actor("supervisor"))["cut_off"])
    for id in busy:
        first, second, *_ = scene.effects.by_run()[id]
        if second.at < first.at + _LONG_BODY_SECONDS:
            scene.faults.append(f"{id} moved while its step was running")
    return f"its runs moved after {seconds:.2f} s, and {len(busy)} more once their steps had ended"


def cut_head_from_database(scene: Scene) -> str:
    """The engine's lease runs out meanwhile."""
    with pacing(scene) as pacers:
        pacers.add(6)
        with _cut(scene, scene.here, [each.host for each in scene.servers], "both"):
            time.sleep(_PAST_EVERY_LEASE)
        healed = time.time()
        pacers.add(1)
        return f"a new run began {time.time() - healed:.2f} s after it healed"


def cut_node_off_briefly(scene: Scene) -> str:
    with pacing(scene) as pacers:
        holder = pacers.holder_on_a_worker()
        near, held = scene.hosts[holder["node"]], pacers.on(holder["pid"])
        others = {*scene.hosts.values(), *(each.host for each in scene.servers)} - {near}
        with _cut(scene, near, [*others], "both"):
            time.sleep(3)
    pacers.check_no_repeats(held, holder["pid"], "its node was cut off for less than the lease")
    return f"its actor {'went on' if is_running(holder['pid']) else 'was replaced'}"


ALL = [
    *_in_each_way(cut_node_from_head),
    *_in_each_way(cut_node_from_database),
    cut_head_from_database,
    cut_node_off_briefly,
]
