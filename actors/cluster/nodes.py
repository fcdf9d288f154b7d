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

    The request is a placement group with a sliver of a CPU on more nodes than there are. Unlike
    `request_resources`, it doesn't replace other programs' requests, and it ends with the actor that made it.
    """

    def __init__(self, busy_share: float, seconds: float) -> None:
        self._busy_share, self._seconds = busy_share, seconds
        self._since: float | None = None
        self._used = 0.0
        self._group: Any = None
        self.wanted = 0  # nodes with CPUs, or 0 while it asks for nothing

    def observe(self, now: float, cpu_seconds: float, nodes: list[Node]) -> None:
        """`cpu_seconds` is what the run actors have used since the last call."""
        workers = [node for node in nodes if node.cpus]
        if self._since is None or 0 < self.wanted <= len(workers):
            self._ask(0)
            self._since, self._used = now, 0.0
            return
        self._used += cpu_seconds
        if (elapsed := now - self._since) >= self._seconds:
            busy = self._used / elapsed > self._busy_share * (sum(node.cpus for node in workers) or 1)
            self._ask((self.wanted or len(workers) + max(len(workers) // 2, 1)) if busy else 0)
            self._since, self._used = now, 0.0

    def _ask(self, wanted: int) -> None:
        if wanted == self.wanted:
            return
        if self._group is not None:
            ray.util.remove_placement_group(self._group)
        self._group = ray.util.placement_group([_SLIVER] * wanted, "STRICT_SPREAD") if wanted else None
        self.wanted = wanted
