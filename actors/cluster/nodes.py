"""The cluster's nodes: which one gets an actor, and when to ask the autoscaler for more.

Ray counts a node as busy while any actor lives on it, even one that reserves nothing. So a node with a run
actor is never removed, and actors that never end belong on the head.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from forerun.actors.cluster import ray_settings

_HEAD = "node:__internal_head__"
_SLIVER = {"CPU": 0.001}


@dataclass(frozen=True)
class Node:
    """A live node of the Ray cluster."""

    id: str
    host: str
    resources: dict[str, float]
    draining: bool = False  # Ray is about to remove it, as when a spot instance is taken back.

    @property
    def cpus(self) -> float:
        return self.resources.get("CPU", 0)


def alive() -> list[Node]:
    """The head is first."""
    everyone = ray.nodes()  # type: ignore[no-untyped-call]
    draining = ray_settings.draining_nodes() if len(everyone) > 1 else set()
    nodes = sorted(everyone, key=lambda node: (_HEAD not in node["Resources"], node["NodeID"]))
    return [
        Node(node["NodeID"], node["NodeManagerHostname"], node["Resources"], node["NodeID"] in draining)
        for node in nodes
        if node["Alive"]
    ]


def any_fits(nodes: list[Node], needs: dict[str, float]) -> bool:
    return any(all(node.resources.get(name, 0) >= amount for name, amount in needs.items()) for node in nodes)


def on(node: str, *, soft: bool) -> dict[str, Any]:
    """Ray's options for that node. With `soft`, another serves once it is dead or draining."""
    # An actor that asks for nothing at all goes to a random node, whatever its soft preference.
    return {
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=soft),
        "memory": int(soft) or None,
    }


def emptiest(nodes: list[Node], taken: Iterable[str]) -> str:
    """Ray's own spreading goes by reserved CPUs, so it would not fill a new node first."""
    count = Counter(taken)
    workers = [node for node in nodes if node.cpus and not node.draining]
    return min(workers, key=lambda node: count[node.id] / node.cpus).id if workers else nodes[0].id


class Growth:
    """Asks for half as many nodes again while the run actors keep the cluster's CPUs busy.

    A request is a placement group with a sliver of a CPU on more nodes than there are. Unlike
    `request_resources`, it doesn't replace other programs' requests, and it ends with the actor that made it.

    The autoscaler launches nothing for a group that would pass the cluster's maximum, which only it knows. So
    there are also groups for half the missing nodes, a quarter, and so on down to one. They share their
    nodes, so the cluster grows to the largest that is allowed.
    """

    def __init__(self, busy_share: float, seconds: float) -> None:
        self._busy_share, self._seconds = busy_share, seconds
        self._since: float | None = None
        self._used = 0.0
        self._groups: dict[int, Any] = {}  # by size
        self.wanted = 0  # nodes with CPUs, or 0 while it asks for nothing

    def observe(self, now: float, cpu_seconds: float, nodes: list[Node]) -> None:
        """`cpu_seconds` is what the run actors have used since the last call."""
        workers = [node for node in nodes if node.cpus and not node.draining]
        count = len(workers)
        most = count + max(count // 2, 1)
        self._used += cpu_seconds
        if self._since is None or 0 < self.wanted <= count:
            self.wanted, self._since, self._used = 0, now, 0.0
        elif (elapsed := now - self._since) >= self._seconds:
            busy = self._used / elapsed > self._busy_share * (sum(node.cpus for node in workers) or 1)
            self.wanted, self._since, self._used = min(self.wanted or most, most) if busy else 0, now, 0.0
        missing = max(self.wanted - count, 0)
        self._ask({count + (missing >> halvings) for halvings in range(missing.bit_length())})

    def _ask(self, sizes: set[int]) -> None:
        """A group that has got its nodes goes too, since its slivers would keep whole CPUs from tasks."""
        for size in self._groups.keys() - sizes:
            ray.util.remove_placement_group(self._groups.pop(size))
        for size in sorted(sizes - self._groups.keys(), reverse=True):
            self._groups[size] = ray.util.placement_group([_SLIVER] * size, "STRICT_SPREAD")
