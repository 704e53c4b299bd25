"""Which NUMA nodes a request should go to, as kubelet's topology manager would choose.

kubelet lists every set of nodes and then picks one. The winner can be built directly, so the cost
here grows with the square of the number of nodes, where kubelet's doubles with each.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from itertools import accumulate, combinations

from moorage.cpus.cpulist import Cpus
from moorage.cpus.request import Nodes
from moorage.cpus.take import MAX_EXHAUSTIVE_NODES
from moorage.cpus.topology import Topology


class TopologyPolicy(StrEnum):
    NONE = "none"
    BEST_EFFORT = "best-effort"
    RESTRICTED = "restricted"
    SINGLE_NUMA_NODE = "single-numa-node"


class TopologyScope(StrEnum):
    CONTAINER = "container"
    POD = "pod"


@dataclass(frozen=True)
class Hint:
    nodes: Nodes
    preferred: bool


def admits(policy: TopologyPolicy, hint: Hint) -> bool:
    if policy is TopologyPolicy.SINGLE_NUMA_NODE:
        return hint.preferred and len(hint.nodes) == 1
    return hint.preferred or policy is not TopologyPolicy.RESTRICTED


def fewest_covering(amounts: Collection[int], wanted: int) -> int | None:
    """How many of `amounts` it takes to reach `wanted`, or None if all of them do not."""
    totals = accumulate(sorted(amounts, reverse=True))
    return next((size for size, total in enumerate(totals, 1) if total >= wanted), None)


class HintSearch:
    """The sets of NUMA nodes that include `required` and have `count` of the `available` CPUs."""

    def __init__(
        self,
        topology: Topology,
        available: Cpus,
        count: int,
        *,
        required: Collection[int] = (),
        by_socket: bool = False,
        closest: bool = False,
    ) -> None:
        self._topology = topology
        self._free = topology.count_by_node(available)
        self._count = count
        self._required = tuple(sorted(required))
        self._by_socket = by_socket
        self._closest = closest
        sizes = [node.bit_count() for node in topology.numa_nodes.values()]
        # Judged on an empty machine, which is why `restricted` can refuse what would fit.
        self.ideal_size = fewest_covering(sizes, count) or len(sizes)
        self._nodes_per_socket = max(1, len(sizes) // len(topology.sockets))
        self.ideal_sockets = -(-self.ideal_size // self._nodes_per_socket)

    def judge(self, nodes: Nodes) -> Hint:
        aligned = self._by_socket and self.sockets_spanned(nodes) == self.ideal_sockets
        return Hint(nodes, aligned or len(nodes) <= self.ideal_size)

    def sockets_spanned(self, nodes: Nodes) -> int:
        return len(self._topology.sockets_of(self._topology.cpus_of_nodes(nodes)))

    def best(self) -> Hint | None:
        """Preferred if possible, then fewest nodes, then lowest ids. None if CPUs are too few."""
        nodes = self._narrowest(self._free)
        if nodes is None:
            return None
        if self._by_socket and len(nodes) > self.ideal_size:
            nodes = self.best_within_ideal_sockets() or nodes
        return self.judge(nodes)

    def best_within_ideal_sockets(self) -> Nodes | None:
        if self._nodes_per_socket == 1:
            nodes = self._narrowest(self._free)
            return nodes if nodes and len(nodes) <= self.ideal_sockets else None
        found = []
        for sockets in combinations(self._topology.sockets.values(), self.ideal_sockets):
            inside = self._topology.count_by_node(sum(sockets))
            if all(node in inside for node in self._required):
                found.append(self._narrowest({n: f for n, f in self._free.items() if n in inside}))
        return min(filter(None, found), key=self.rank, default=None)

    def every(self, largest: int = MAX_EXHAUSTIVE_NODES) -> Iterator[Hint]:
        """All hints, smaller first. On very many nodes: the single nodes and the best hint."""
        everything = sorted(self._topology.numa_nodes)
        largest = min(largest, len(everything)) if len(everything) <= MAX_EXHAUSTIVE_NODES else 1
        for size in range(1, largest + 1):
            yield from map(self.judge, filter(self.holds, combinations(everything, size)))
        if (best := self.best()) and len(best.nodes) > largest:
            yield best

    def holds(self, nodes: Nodes) -> bool:
        enough = sum(self._free.get(node, 0) for node in nodes) >= self._count
        return enough and all(node in nodes for node in self._required)

    def rank(self, nodes: Nodes) -> tuple[int, int, Nodes]:
        # Comparing ids from the highest down is comparing kubelet's bitmasks.
        return len(nodes), self._spread(nodes) if self._closest else 0, nodes[::-1]

    def _spread(self, nodes: Collection[int]) -> int:
        return sum(self._topology.distance(one, other) for one in nodes for other in nodes)

    def _narrowest(self, free: Mapping[int, int]) -> Nodes | None:
        missing = self._count - sum(free.get(node, 0) for node in self._required)
        if missing <= 0:
            return self._required
        others = {node: n for node, n in free.items() if node not in self._required}
        size = fewest_covering(others.values(), missing)
        if size is None:
            return None
        choices = [_lowest_covering(others, size, missing)]
        if self._closest:
            choices += self._close_choices(list(others), size)
        complete = (tuple(sorted((*self._required, *choice))) for choice in choices)
        return min(filter(self.holds, complete), key=self.rank)

    def _close_choices(self, among: list[int], size: int) -> Iterator[Nodes]:
        if len(among) <= MAX_EXHAUSTIVE_NODES:
            yield from combinations(among, size)
            return
        # Finding the tightest set is NP-hard, so try each node with its nearest neighbours.
        for centre in among:
            distances = sorted((self._topology.distance(centre, node), node) for node in among)
            yield tuple(node for _, node in distances[:size])


def _lowest_covering(free: Mapping[int, int], size: int, wanted: int) -> Nodes:
    """From the highest node down, leave out each one that the lower nodes can do without."""
    remaining = sorted(free)
    chosen: list[int] = []
    while len(chosen) < size:
        node = remaining.pop()
        largest = sorted((free[lower] for lower in remaining), reverse=True)
        if sum(largest[: size - len(chosen)]) < wanted:
            chosen.append(node)
            wanted -= free[node]
    return tuple(chosen)
