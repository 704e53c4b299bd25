"""What the agent and the scheduler need from a CPU policy."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from moorage.cpus.cpulist import Cpus, format_cpus
from moorage.cpus.hints import Hint, TopologyPolicy, TopologyScope, admits
from moorage.cpus.request import ContainerRequest, PodRequest, Refusal
from moorage.cpus.state import Entry, State
from moorage.cpus.topology import Topology


@dataclass(frozen=True)
class Alignment:
    """The settings of kubelet's topology manager."""

    policy: TopologyPolicy = TopologyPolicy.NONE
    scope: TopologyScope = TopologyScope.CONTAINER
    prefer_closest: bool = False


class Policy(ABC):
    """Rules only: every method takes the state that it is to judge."""

    NAME: ClassVar[str]

    def __init__(self, topology: Topology, reserved: Cpus, alignment: Alignment) -> None:
        if offline := reserved & ~topology.cpus:
            raise ValueError(
                f"cannot reserve CPUs {format_cpus(offline)}: "
                f"the online CPUs are {format_cpus(topology.cpus)}"
            )
        self.topology = topology
        self.reserved = reserved
        self.alignment = alignment
        self.allocatable = topology.cpus & ~reserved

    def assignable(self, state: State) -> Cpus:
        return self.allocatable & ~state.exclusive

    @abstractmethod
    def admit(self, state: State, pod: PodRequest, now: float = 0.0) -> State:
        """Give every container of `pod` an entry, or raise Refusal. Sufficient entries stay."""

    @abstractmethod
    def adopt(self, state: State, pod: PodRequest, cpus: Cpus) -> State:
        """Let the one container of `pod` keep the `cpus` it runs on, if it could be given them."""

    @abstractmethod
    def hints(self, state: State, pod: PodRequest) -> list[Hint] | None:
        """Where the one container of `pod` could go, or None if it has no preference."""

    @abstractmethod
    def pools(self, state: State) -> dict[str, Cpus]:
        """The CPUs of each pool, by name."""

    @abstractmethod
    def cpus_of(self, state: State, entry: Entry | None) -> Cpus:
        """Where a container should run now; None stands for one that was refused. Never empty."""

    @abstractmethod
    def wants_exclusive(self, pod: PodRequest) -> bool:
        """Whether admitting `pod` would take CPUs away from everybody else."""

    def _require(self, hint: Hint | None, count: int, available: Cpus) -> None:
        policy = self.alignment.policy
        if not admits(policy, hint or Hint((), preferred=False)):
            free = self.topology.count_by_node(available)
            counts = ", ".join(str(free.get(node, 0)) for node in sorted(self.topology.numa_nodes))
            raise Refusal(
                Refusal.TOPOLOGY,
                f"the {policy} policy cannot align {count} CPUs; the NUMA nodes have {counts} free",
            )


def new_entry(pod: PodRequest, container: ContainerRequest, cpus: Cpus = 0) -> Entry:
    return Entry(
        pod.uid, container.name, container.kind, container.cpu_milli, cpus, pod.namespace, pod.name
    )


def check_reservable(topology: Topology, count: int) -> None:
    if not 0 <= count <= topology.cpus.bit_count():
        raise ValueError(f"cannot reserve {count} of {topology.cpus.bit_count()} CPUs")
