"""Where the dynamic policy can put a dedicated pod's CPUs."""

from collections import Counter
from collections.abc import Iterator

from moorage.cpus.cpulist import Cpus, union
from moorage.cpus.hints import Hint, HintSearch, fewest_covering
from moorage.cpus.qos import Cores, Qos
from moorage.cpus.request import Nodes, NumaCounts, Refusal
from moorage.cpus.state import State
from moorage.cpus.take import take_packed
from moorage.cpus.topology import Topology


class DedicatedSearch:
    """For a pod of `count` CPUs and `memory_bytes`, beside the pods in `others`."""

    def __init__(
        self,
        topology: Topology,
        assignable: Cpus,
        others: State,
        qos: Qos,
        count: int,
        memory_bytes: int,
        *,
        closest: bool,
    ) -> None:
        self._topology = topology
        self._qos = qos
        self.count = count
        self.usable = assignable & ~topology.cpus_of_nodes(_closed_nodes(topology, others, qos))
        if qos.cores is Cores.WHOLE:
            self.usable = topology.whole_cores(self.usable)
        self._search = search = HintSearch(topology, self.usable, count, closest=closest)
        if qos.numa_exclusive:
            by_memory = fewest_covering(topology.memory_bytes.values(), memory_bytes)
            search.ideal_size = max(search.ideal_size, by_memory or 1)
        elif qos.numa_binding and search.ideal_size > 1:
            message = f"{count} CPUs do not fit one NUMA node; set numa_exclusive too"
            raise Refusal(Refusal.TOPOLOGY, message)

    @property
    def ideal_size(self) -> int:
        return self._search.ideal_size

    def hints(self) -> list[Hint]:
        """The sets of NUMA nodes that have enough CPUs, best first."""
        single = self._qos.numa_binding and not self._qos.numa_exclusive
        found = self._search.every(largest=1) if single else self._search.every()
        allowed = (hint for hint in found if self._allows(hint.nodes))
        return sorted(allowed, key=lambda hint: self._search.rank(hint.nodes))

    def takes(self, nodes: Nodes, promised: NumaCounts) -> Iterator[Cpus | Refusal]:
        """The CPUs to take from `nodes`.

        Isolated CPUs come second: on those, the kernel leaves a program's threads where they start.
        """
        available = self.usable & self._topology.cpus_of_nodes(nodes)
        isolated = available & self._topology.isolated
        if available.bit_count() < self.count:
            message = f"NUMA nodes {list(nodes)} have fewer than {self.count} CPUs free"
            yield Refusal(Refusal.TOPOLOGY, message)
        elif self._qos.numa_exclusive:
            ordinary = available & ~isolated
            yield ordinary if ordinary.bit_count() >= self.count else available
        else:
            for first in (available & ~isolated, isolated) if isolated else (available,):
                yield self._checked(self._take(first, available, promised))

    def _take(self, first: Cpus, available: Cpus, promised: NumaCounts) -> Cpus:
        free = Counter(self._topology.count_by_node(available))
        parts = [(available, self.count)]
        if sum(promised.values()) == self.count and Counter(promised) <= free:
            parts = [(self._topology.numa_nodes[n] & available, c) for n, c in promised.items()]
        taken = 0
        for cpus, count in parts:
            for source in (cpus & first, cpus & ~first):
                share = min(count, source.bit_count())
                count -= share
                taken |= take_packed(
                    self._topology,
                    self._one_thread_each(source) if self._spreads(source, share) else source,
                    share,
                    large_cores_first=self._qos.cores is Cores.WHOLE,
                )
        return taken

    def _spreads(self, source: Cpus, count: int) -> bool:
        return self._qos.cores is Cores.SPREAD and len(self._topology.cores_in(source)) >= count

    def _one_thread_each(self, cpus: Cpus) -> Cpus:
        threads = (core & cpus for core in self._topology.cores_in(cpus))
        return union(each & -each for each in threads)

    def _checked(self, cpus: Cpus) -> Cpus | Refusal:
        if self._qos.cores is Cores.WHOLE and self._topology.whole_cores(cpus) != cpus:
            problem = f"no free cores add up to exactly {self.count} CPUs"
        elif self._qos.cores is Cores.SPREAD and len(self._topology.cores_in(cpus)) < self.count:
            problem = f"{self.count} CPUs are not free on as many cores"
        else:
            return cpus
        return Refusal(Refusal.WHOLE_CORES, problem)

    def _allows(self, nodes: Nodes) -> bool:
        if not self._qos.numa_exclusive:
            return len(nodes) == 1 or not self._qos.numa_binding
        per_socket = len(self._topology.numa_nodes) // len(self._topology.sockets)
        fits_one_socket = 1 < len(nodes) <= per_socket
        return not fits_one_socket or self._search.sockets_spanned(nodes) == 1


def exclusive_nodes(topology: Topology, state: State) -> set[int]:
    return set(topology.count_by_node(union(e.cpus for e in state if e.numa_exclusive)))


def _closed_nodes(topology: Topology, others: State, qos: Qos) -> set[int]:
    """An exclusive pod shares its NUMA nodes with no other pod that is pinned or bound."""
    if not qos.numa_exclusive:
        return exclusive_nodes(topology, others)
    bound = {node for entry in others for node in entry.numa_nodes}
    return bound.union(topology.count_by_node(others.exclusive))
