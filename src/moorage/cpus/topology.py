"""How a machine's CPUs are grouped."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from moorage.cpus.cpulist import Cpus, format_cpus, lowest, members, union

Units = Mapping[int, Cpus]
"""The CPUs of each socket, NUMA node, cache or core, by its id."""

LOCAL_DISTANCE = 10
REMOTE_DISTANCE = 20


@dataclass(frozen=True)
class Topology:
    """Online CPUs only. Each kind of unit divides the same CPUs; no unit is empty."""

    sockets: Units
    numa_nodes: Units
    caches: Units
    cores: Units
    """By the id of the core's lowest CPU."""
    distances: Mapping[int, Mapping[int, int]] = field(default_factory=dict)
    memory_bytes: Mapping[int, int] = field(default_factory=dict)
    """By NUMA node, those without CPUs included."""
    isolated: Cpus = 0
    """Those that the kernel keeps out of load balancing, as `isolcpus` tells it to."""

    def __post_init__(self) -> None:
        if not self.cpus:
            raise ValueError("there are no CPUs")
        kinds = {"socket": self.sockets, "NUMA node": self.numa_nodes, "cache": self.caches}
        for kind, units in (kinds | {"core": self.cores}).items():
            _check_division(kind, units, self.cpus)
        for kind in ("socket", "NUMA node"):
            for unit in kinds[kind].values():
                if split := unit & ~self.whole_cores(unit):
                    raise ValueError(f"the core of CPU {lowest(split)} lies in two {kind}s")

    @cached_property
    def cpus(self) -> Cpus:
        return union(self.cores.values())

    @cached_property
    def threads_per_core(self) -> int:
        """On a hybrid part, the smaller number."""
        return min(core.bit_count() for core in self.cores.values())

    @cached_property
    def _core_of(self) -> dict[int, Cpus]:
        return {cpu: core for core in self.cores.values() for cpu in members(core)}

    def cores_in(self, cpus: Cpus) -> list[Cpus]:
        """The whole of each core that has one of `cpus`, by ascending id."""
        cores = []
        while cpus:
            cores.append(self._core_of[lowest(cpus)])
            cpus &= ~cores[-1]
        return sorted(cores, key=lowest)

    def whole_cores(self, cpus: Cpus) -> Cpus:
        """Those of `cpus` whose siblings are all among them."""
        return cpus & ~union(self.cores_in(self.cpus & ~cpus))

    def cpus_of_nodes(self, nodes: Iterable[int]) -> Cpus:
        return union(self.numa_nodes.get(node, 0) for node in nodes)

    def count_by_node(self, cpus: Cpus) -> dict[int, int]:
        """How many of `cpus` each NUMA node has, for the nodes that have any."""
        nodes = sorted(self.numa_nodes.items())
        return {node: (own & cpus).bit_count() for node, own in nodes if own & cpus}

    def sockets_of(self, cpus: Cpus) -> list[Cpus]:
        return [socket for socket in self.sockets.values() if socket & cpus]

    def distance(self, one: int, other: int) -> int:
        default = LOCAL_DISTANCE if one == other else REMOTE_DISTANCE
        return self.distances.get(one, {}).get(other, default)


def _check_division(kind: str, units: Units, cpus: Cpus) -> None:
    seen = 0
    for number, unit in units.items():
        if not unit or unit & ~cpus:
            raise ValueError(f"{kind} {number} has no CPUs, or some that are in no core")
        if seen & unit:
            raise ValueError(f"CPUs {format_cpus(seen & unit)} are in two {kind}s")
        seen |= unit
    if seen != cpus:
        raise ValueError(f"CPUs {format_cpus(cpus & ~seen)} are in no {kind}")
