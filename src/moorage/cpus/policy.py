"""What the agent and the scheduler need from a CPU policy, and the rule that every policy keeps:
no admitted service gets fewer CPUs than it requested.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from moorage.cpus.cpulist import Cpus, format_cpus
from moorage.cpus.hints import Hint, TopologyPolicy, TopologyScope, admits
from moorage.cpus.request import ContainerRequest, Kind, Nodes, PodRequest, Refusal
from moorage.cpus.state import Entry, State, bound_nodes, running_memory
from moorage.cpus.topology import Topology
from moorage.objects.quantity import format_amount

SHARE = "share"


@dataclass(frozen=True)
class Alignment:
    """The settings of kubelet's topology manager."""

    policy: TopologyPolicy = TopologyPolicy.NONE
    scope: TopologyScope = TopologyScope.CONTAINER
    prefer_closest: bool = False

    @property
    def strict(self) -> bool:
        return self.policy in (TopologyPolicy.RESTRICTED, TopologyPolicy.SINGLE_NUMA_NODE)


class Pool(NamedTuple):
    """Services that share CPUs."""

    name: str
    node: int | None = None
    """The NUMA node that they are bound to."""

    def __str__(self) -> str:
        return self.name if self.node is None else f"{self.name}/numa{self.node}"


class Supply(NamedTuple):
    """The shared CPUs of a machine or of one NUMA node, and what services request of them."""

    cpus: int
    requested_milli: int

    @property
    def room_milli(self) -> int:
        return 1000 * self.cpus - self.requested_milli

    def __str__(self) -> str:
        return f"{self.cpus} shared CPUs for requests of {self.requested_milli / 1000:g}"


class Policy(ABC):
    """Rules only: every method takes the state that it is to judge."""

    NAME: ClassVar[str]

    def __init__(
        self, topology: Topology, reserved: Cpus, alignment: Alignment, *, shares_reserved: bool
    ) -> None:
        """Reserved CPUs are never pinned. With `shares_reserved`, containers in pools use them."""
        if offline := reserved & ~topology.cpus:
            raise ValueError(
                f"cannot reserve CPUs {format_cpus(offline)}: "
                f"the online CPUs are {format_cpus(topology.cpus)}"
            )
        self.topology = topology
        self.reserved = reserved
        self.alignment = alignment
        self.shares_reserved = shares_reserved
        self.allocatable = topology.cpus & ~reserved

    def assignable(self, state: State) -> Cpus:
        """The CPUs that can still be pinned."""
        return self.allocatable & ~state.exclusive

    def shared(self, state: State) -> Cpus:
        """The CPUs of all pools. The kernel balances no load on isolated CPUs, so none is here."""
        cpus = self.topology.cpus if self.shares_reserved else self.allocatable
        return cpus & ~self.topology.isolated & ~state.exclusive

    def admit(self, state: State, pod: PodRequest) -> State:
        """Give every container of `pod` an entry, or raise Refusal. Sufficient entries stay."""
        first = None
        for after in self._placements(state, pod):
            refusal = after if isinstance(after, Refusal) else self._shortage(state, after, pod)
            if refusal is None:
                assert isinstance(after, State)
                return after
            # That services would be short is the harder cause to guess, so it is the one reported.
            if first is None or first.reason != Refusal.SHORTAGE == refusal.reason:
                first = refusal
        assert first is not None
        raise first

    @abstractmethod
    def _placements(self, state: State, pod: PodRequest) -> Iterator[State | Refusal]:
        """Each way of admitting `pod`, best first, or why that way is closed. At least one."""

    @abstractmethod
    def adopt(self, state: State, pod: PodRequest, name: str, cpus: Cpus) -> State:
        """Let container `name` keep the `cpus` that it runs on, if they can be its own."""

    @abstractmethod
    def hints(self, state: State, pod: PodRequest) -> list[Hint] | None:
        """Where the one container of `pod` could go, or None if it has no preference."""

    @abstractmethod
    def pools(self, state: State, lent: Cpus | None = None) -> dict[str, Cpus]:
        """The CPUs of each pool, by name. `lent` is what services lend, if their use is known."""

    @abstractmethod
    def cpus_of(self, state: State, entry: Entry | None, lent: Cpus | None = None) -> Cpus:
        """Where a container should run now; None stands for one that is unknown. Never empty."""

    @abstractmethod
    def pins(self, pod: PodRequest) -> bool:
        """Whether `pod` gets CPUs or a NUMA node of its own. May raise Refusal."""

    @abstractmethod
    def claims(self, entries: Mapping[str, Entry]) -> Mapping[Pool, int]:
        """The millicores that one pod needs of each pool that it runs in."""

    @abstractmethod
    def pooled(self, pod: PodRequest) -> list[Entry]:
        """The entries of a pod that pins nothing. May raise Refusal."""

    def relieve(self, state: State) -> State:
        """Take back what pods hold beyond their requests, for as long as services are short."""
        return state

    def requests_by_pool(self, state: State) -> dict[Pool, dict[str, int]]:
        """For each pool that has members, the millicores of each, by pod UID."""
        requests: dict[Pool, dict[str, int]] = {}
        for uid, entries in state.pods.items():
            for pool, milli in self.claims(entries).items():
                requests.setdefault(pool, {})[uid] = milli
        return requests

    def supplies(self, state: State) -> dict[int | None, Supply]:
        """For each NUMA node that has bound services, and under None for the whole machine."""
        requested: dict[int | None, int] = {None: 0}
        for pool, members in self.requests_by_pool(state).items():
            for node in {pool.node, None}:
                requested[node] = requested.get(node, 0) + sum(members.values())
        shared, topology = self.shared(state), self.topology
        return {
            node: Supply(
                (shared if node is None else shared & topology.cpus_of_nodes([node])).bit_count(),
                milli,
            )
            for node, milli in requested.items()
        }

    def _shortage(self, before: State, after: State, pod: PodRequest) -> Refusal | None:
        """A node can be short already, as pods start while we are away. It must not get worse."""
        old = before.of_pod(pod.uid)
        changed = [
            each for each in after.of_pod(pod.uid).values() if old.get(each.container) != each
        ]
        # An admitted pod's init containers run again in a new sandbox, and must not strand it.
        again = old and all(each.kind is Kind.INIT for each in changed)
        if again and not after.exclusive & ~before.exclusive:
            return None
        for node, supply in self.supplies(after).items():
            if supply.room_milli < 0:
                earlier = self.supplies(before).get(node, Supply(0, 0))
                if supply.room_milli < earlier.room_milli:
                    where = "the node" if node is None else f"NUMA node {node}"
                    return Refusal(Refusal.SHORTAGE, f"it would leave {where} with {supply}")
        return self._homeless(before, after, changed)

    def _homeless(self, before: State, after: State, changed: list[Entry]) -> Refusal | None:
        """A container needs one CPU to run on, even if it requests none."""
        if not self.shared(after) and any(not entry.cpus for entry in changed):
            return Refusal(Refusal.SHORTAGE, "the shared pool has no CPUs left")
        return None

    def free_memory(self, state: State) -> dict[int, int]:
        """By NUMA node, what bound pods have not requested. Empty if the sizes are unknown."""
        free = dict(self.topology.memory_bytes)
        for entries in state.pods.values():
            whole = any(entry.numa_exclusive for entry in entries.values())
            for node in free.keys() & bound_nodes(entries):
                free[node] -= free[node] if whole else running_memory(entries)
        return free

    def _lacks_memory(self, others: State, nodes: Nodes, wanted: int) -> Refusal | None:
        """A bound pod is killed when its NUMA nodes are full, however much the others have."""
        by_node = self.free_memory(others)
        free = max(0, sum(by_node.get(node, 0) for node in nodes))
        if not by_node or max(1, wanted) <= free:
            return None
        has, needs = (format_amount("memory", amount) for amount in (free, wanted))
        message = f"NUMA nodes {list(nodes)} have {has} of memory left, and it requests {needs}"
        return Refusal(Refusal.TOPOLOGY, message)

    def _misaligned(self, hint: Hint | None, count: int, available: Cpus) -> Refusal | None:
        policy = self.alignment.policy
        if admits(policy, hint or Hint((), preferred=False)):
            return None
        message = f"the {policy} policy cannot align {count} CPUs; {self._free(available)}"
        return Refusal(Refusal.TOPOLOGY, message)

    def _free(self, available: Cpus) -> str:
        free = self.topology.count_by_node(available)
        counts = ", ".join(str(free.get(node, 0)) for node in sorted(self.topology.numa_nodes))
        return f"the NUMA nodes have {counts} free"

    def _far_from_devices(self, nodes: Nodes, count: int, available: Cpus) -> Refusal:
        message = f"{count} CPUs do not fit beside its devices, on NUMA nodes {list(nodes)}"
        return Refusal(Refusal.TOPOLOGY, f"{message}; {self._free(available)}")


def new_entry(pod: PodRequest, container: ContainerRequest, cpus: Cpus = 0) -> Entry:
    return Entry(
        *(pod.uid, container.name, container.kind, container.cpu_milli, cpus),
        *(pod.namespace, pod.name),
        memory_bytes=container.memory_bytes,
    )


def check_reservable(topology: Topology, count: int) -> None:
    if not 0 <= count <= topology.cpus.bit_count():
        raise ValueError(f"cannot reserve {count} of {topology.cpus.bit_count()} CPUs")
