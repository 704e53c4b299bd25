"""Choosing a number of CPUs from those available: packed, distributed or balanced.

The first two give kubelet's answers. Callers check that enough CPUs are available.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, cycle

from moorage.cpus.cpulist import Cpus, members
from moorage.cpus.topology import Topology, Units

# kubelet's own default limit. Up to here every choice of NUMA nodes is tried, as kubelet does.
MAX_EXHAUSTIVE_NODES = 8


class _Taking:
    """One choice in progress. Units are ordered fullest first, so that empty ones stay whole."""

    def __init__(self, topology: Topology, available: Cpus, count: int) -> None:
        if count > available.bit_count():
            raise ValueError(f"cannot take {count} of {available.bit_count()} CPUs")
        self.topology = topology
        self.available = available
        self.needed = count
        self.taken = 0
        self._sockets_outermost = len(topology.numa_nodes) > len(topology.sockets)

    def take(self, cpus: Cpus) -> None:
        self.taken |= cpus
        self.available &= ~cpus
        self.needed -= cpus.bit_count()

    def take_whole(self, units: Iterable[Cpus]) -> None:
        for unit in units:
            if not self.needed:
                return
            if unit & self.available == unit and unit.bit_count() <= self.needed:
                self.take(unit)

    def take_singly(self, units: Iterable[Cpus]) -> None:
        for unit in units:
            if not self.needed:
                return
            for cpu in members(unit & self.available)[: self.needed]:
                self.take(1 << cpu)

    def take_across_cores(self, unit: Cpus) -> None:
        """One thread of each core, and only then a second, however the threads are numbered."""
        while self.needed and unit & self.available:
            cores = self.topology.cores_in(unit & self.available)
            # First threads go first, so that cores which others use already come last.
            threads = (
                next((n, cpu) for n, cpu in enumerate(members(core)) if self.available >> cpu & 1)
                for core in cores
            )
            self.take_singly(1 << cpu for _, cpu in sorted(threads))

    def free(self, unit: Cpus) -> int:
        return (unit & self.available).bit_count()

    def within(self, parents: Iterable[Cpus], units: Units) -> list[Cpus]:
        by_id = [units[number] for number in sorted(units)]
        ordered = (
            unit
            for parent in parents
            for unit in sorted((u for u in by_id if u & parent & self.available), key=self.free)
        )
        return list(dict.fromkeys(ordered))

    def outer(self) -> list[Cpus]:
        units = self.topology.sockets if self._sockets_outermost else self.topology.numa_nodes
        return self.within([self.available], units)

    def middle(self) -> list[Cpus]:
        units = self.topology.numa_nodes if self._sockets_outermost else self.topology.sockets
        return self.within(self.outer(), units)

    def sockets(self) -> list[Cpus]:
        return self.outer() if self._sockets_outermost else self.middle()

    def numa_nodes(self) -> list[Cpus]:
        return self.middle() if self._sockets_outermost else self.outer()

    def caches(self) -> list[Cpus]:
        return self.within(self.numa_nodes(), self.topology.caches)

    def cores(self) -> Iterator[Cpus]:
        for unit in self.middle() if self.needed else ():
            yield from sorted(self.topology.cores_in(unit & self.available), key=self.free)

    def take_by_cache(self) -> None:
        threads = self.topology.threads_per_core
        for cache in self.caches():
            self.take_whole(self.caches())
            cores = self.topology.cores_in(cache & self.available)[: -(-self.needed // threads)]
            cpus = sum(cores) & self.available
            if threads > 1 and self.needed % 2 and cpus.bit_count() > self.needed:
                cpus &= ~(1 << cpus.bit_length() - 1)
            if cpus.bit_count() == self.needed:
                self.take(cpus)
                return


def take_packed(
    topology: Topology,
    available: Cpus,
    count: int,
    *,
    by_cache: bool = False,
    across_cores: bool = False,
    large_cores_first: bool = False,
) -> Cpus:
    """Whole sockets and NUMA nodes, then whole cores, then single CPUs.

    `large_cores_first` matters on hybrid parts: it keeps the small cores for making up odd counts.
    """
    taking = _Taking(topology, available, count)
    taking.take_whole(taking.outer())
    taking.take_whole(taking.middle())
    if by_cache:
        taking.take_by_cache()
    if across_cores:
        for socket in taking.sockets():
            taking.take_across_cores(socket)
        return taking.taken
    cores: Iterable[Cpus] = taking.cores()
    if large_cores_first:
        cores = sorted(cores, key=lambda core: -core.bit_count())
    taking.take_whole(cores)
    taking.take_singly(taking.cores())
    return taking.taken


def take_distributed(topology: Topology, available: Cpus, count: int, group: int = 1) -> Cpus:
    """Evenly, `group` CPUs at a time, over the fewest NUMA nodes that can share the load."""
    taking = _Taking(topology, available, count)
    nodes = taking.numa_nodes()
    free = [taking.free(node) for node in nodes]
    groups_per_node = -(-topology.cpus.bit_count() // (group * len(topology.numa_nodes)))
    fewest = -(-count // (group * groups_per_node))
    most = min(count // group, len(nodes)) if count and count % group == 0 else -1
    for size in range(fewest, most + 1):
        # The CPUs left over sum to the same in every plan, so this orders by standard deviation.
        best = min(
            _plans(free, size, count, group),
            key=lambda plan: _sum_of_squares_left(free, plan),
            default=None,
        )
        if best is not None:
            for index, share in best:
                taking.take(take_packed(topology, nodes[index] & taking.available, share))
            return taking.taken
    return take_packed(topology, available, count)


_Plan = list[tuple[int, int]]
"""Steps in order: a node's position in the list, and how many CPUs to take from it."""


def _plans(free: list[int], size: int, count: int, group: int) -> Iterator[_Plan]:
    share = count // size // group * group
    extra_groups = (count - share * size) // group
    for chosen in _choices(free, [i for i, n in enumerate(free) if n >= share], size):
        base = [(index, share) for index in chosen]
        if not extra_groups:
            yield base
            continue
        spare = {index: (free[index] - share) // group for index in chosen}
        candidates = [index for index in chosen if spare[index]]
        # A longer subset deals to its first members only, which a subset of this length repeats.
        for length in range(min(len(candidates), extra_groups), 0, -1):
            for subset in _choices(free, candidates, length):
                dealt = [i for turn in range(extra_groups) for i in subset if spare[i] > turn]
                if len(dealt) >= extra_groups:
                    yield base + [(index, group) for index in dealt[:extra_groups]]


def _choices(free: list[int], among: list[int], size: int) -> Iterable[Sequence[int]]:
    if len(free) <= MAX_EXHAUSTIVE_NODES or len(among) <= size:
        return combinations(among, size)
    # Taking from the emptiest nodes leaves the best balance in all but contrived cases.
    return [sorted(sorted(among, key=lambda index: -free[index])[:size])]


def _sum_of_squares_left(free: list[int], plan: _Plan) -> int:
    left = free.copy()
    for index, share in plan:
        left[index] -= share
    return sum(count * count for count in left)


def take_balanced(
    topology: Topology, available: Cpus, count: int, *, cores: bool = True, from_end: bool = False
) -> Cpus:
    """Visit the NUMA nodes in turn, taking a core from each, or with `cores` off, one CPU.

    Single CPUs have the lowest ids, or with `from_end` the highest.
    """
    taking = _Taking(topology, available, count)
    nodes = [topology.numa_nodes[node] for node in sorted(topology.numa_nodes)]
    whole = topology.whole_cores(available) if cores else 0
    queues = [topology.cores_in(node & whole)[::-1] for node in nodes]
    for node, queue in cycle(zip(nodes, queues, strict=True)):
        if not taking.needed:
            break
        if queue and queue[-1].bit_count() <= taking.needed:
            taking.take(queue.pop())
        elif queue or taking.needed < topology.threads_per_core or not any(queues):
            on_node = topology.cores_in(node & taking.available)
            if on_node:
                core = min(on_node[::-1] if from_end else on_node, key=taking.free)
                taking.take(1 << members(core & taking.available)[-1 if from_end else 0])
                queue[:] = [each for each in queue if not each & core]
    return taking.taken
