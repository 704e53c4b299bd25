"""What a pod asks of a CPU policy."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Protocol

from msgspec import Struct

from moorage.objects.container import Container, exact
from moorage.objects.pod import Pod
from moorage.objects.quantity import MAX_REQUEST, Quantity, ResourceList, parse_amount

RECLAIMED_MILLICPU = "resource.katalyst.kubewharf.io/reclaimed_millicpu"
RECLAIMED_MEMORY = "resource.katalyst.kubewharf.io/reclaimed_memory"
BATCH_CPU = "kubernetes.io/batch-cpu"
BATCH_MEMORY = "kubernetes.io/batch-memory"
BORROWED = {"cpu": (RECLAIMED_MILLICPU, BATCH_CPU), "memory": (RECLAIMED_MEMORY, BATCH_MEMORY)}
"""Katalyst's name and Koordinator's for what reclaimed pods request, in millicores and bytes."""
_BORROWED_NAMES = frozenset(name for names in BORROWED.values() for name in names)
_MIRROR_OF = "kubernetes.io/config.mirror"
# No real container can have this name.
_REST_OF_POD = "(pod)"

NumaCounts = Mapping[int, int]
"""How many CPUs on each NUMA node."""
Nodes = tuple[int, ...]
"""The ids of some NUMA nodes, in ascending order."""


class Refusal(Exception):
    """A pod cannot have what it asks for. `reason` is kubelet's word for the kind of refusal."""

    TOPOLOGY = "TopologyAffinityError"
    WHOLE_CORES = "SMTAlignmentError"
    SHORTAGE = "OutOfcpu"
    OTHER = "UnexpectedAdmissionError"

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(f"{reason}: {message}")
        self.reason = reason
        self.message = message


class Kind(StrEnum):
    INIT = "init"
    SIDECAR = "sidecar"
    APP = "app"


class ContainerRequest(Struct, frozen=True):
    name: str
    cpu_milli: int
    kind: Kind = Kind.APP
    memory_bytes: int = 0

    @property
    def whole_cpus(self) -> int:
        return whole_cpus(self.cpu_milli)


class PodRequest(Struct, frozen=True):
    uid: str
    containers: tuple[ContainerRequest, ...]
    """In starting order. Those that have finished are left out; those not yet known may be."""
    guaranteed: bool = True
    namespace: str = ""
    name: str = ""
    annotations: Mapping[str, str] = {}
    labels: Mapping[str, str] = {}
    borrows: bool = False
    """Whether it requests reclaimed resources."""
    partial: bool = False
    """Whether the pod may have containers that are not listed yet."""
    promised: Mapping[str, NumaCounts] = {}
    """By container, where the scheduler expects its CPUs to be. Followed if the policy allows."""
    hinted_nodes: Nodes | None = None
    """The choice of a topology manager outside, which replaces ours. Empty for "anywhere"."""
    device_nodes: Mapping[str, Nodes] = {}
    """By container, where its GPUs and NICs are."""

    def exclusive_count(self, container: ContainerRequest) -> int:
        """How many CPUs of its own kubelet's static policy would give `container`."""
        return container.whole_cpus if self.guaranteed and container.cpu_milli % 1000 == 0 else 0

    @property
    def all_device_nodes(self) -> Nodes:
        return tuple(sorted({node for nodes in self.device_nodes.values() for node in nodes}))


class _Sized(Protocol):
    @property
    def kind(self) -> Kind: ...
    @property
    def cpu_milli(self) -> int: ...


def peak_milli(containers: Iterable[_Sized]) -> int:
    """The most that one pod needs at once. An init container runs beside the sidecars before it."""
    sidecars = apps = starting = 0
    for container in containers:
        if container.kind is Kind.APP:
            apps += container.cpu_milli
        elif container.kind is Kind.SIDECAR:
            sidecars += container.cpu_milli
        else:
            starting = max(starting, sidecars + container.cpu_milli)
    return max(starting, sidecars + apps)


def whole_cpus(cpu_milli: int) -> int:
    return -(-cpu_milli // 1000)


def bounded_amount(resource: str, quantity: Quantity) -> int:
    return max(0, min(parse_amount(resource, quantity), MAX_REQUEST))


def borrowed_amount(resource: str, amounts: ResourceList) -> int:
    """How much reclaimed `cpu` or `memory` is among `amounts`, under either name."""
    return sum(bounded_amount(n, amounts[n]) for n in BORROWED[resource] if n in amounts)


def runtime_uid(pod: Pod) -> str:
    """The UID that the node knows `pod` by, which for a static pod is not the API server's."""
    return pod.annotations.get(_MIRROR_OF) or pod.uid or pod.key


def is_guaranteed(pod: Pod) -> bool:
    """Whether each container is Guaranteed. kubelet pins no pod that has pod-level resources."""
    if pod.spec.resources and (pod.spec.resources.requests or pod.spec.resources.limits):
        return False
    if pod.status.qos_class:
        return pod.status.qos_class == "Guaranteed"
    for container in pod.spec.init_containers + pod.spec.containers:
        limits = exact(container.resources.limits)
        requests = limits | exact(container.resources.requests)
        if not all(0 < limits.get(name, 0) == requests[name] for name in ("cpu", "memory")):
            return False
    return True


def containers_of(pod: Pod) -> list[tuple[Container, Kind]]:
    """In starting order."""
    first = [(c, Kind.SIDECAR if c.is_sidecar else Kind.INIT) for c in pod.spec.init_containers]
    return first + [(container, Kind.APP) for container in pod.spec.containers]


def request_of(pod: Pod) -> PodRequest:
    """Raises ValueError if a quantity is malformed."""
    containers, borrows = [], False
    for index, (container, kind) in enumerate(containers_of(pod)):
        amounts = container.resources.limits | container.resources.requests
        borrows |= not _BORROWED_NAMES.isdisjoint(amounts)
        cpu, memory = _cpu_and_memory(amounts)
        containers.append(ContainerRequest(container.name or str(index), cpu, kind, memory))
    if pod.spec.resources:
        running = [each for each in containers if each.kind is not Kind.INIT]
        cpu, memory = _cpu_and_memory(pod.spec.resources.requests)
        cpu = max(0, cpu - sum(each.cpu_milli for each in running))
        memory = max(0, memory - sum(each.memory_bytes for each in running))
        if cpu or memory:
            containers.append(ContainerRequest(_REST_OF_POD, cpu, Kind.APP, memory))
    return PodRequest(
        uid=runtime_uid(pod),
        containers=tuple(containers),
        guaranteed=is_guaranteed(pod),
        namespace=pod.namespace,
        name=pod.name,
        annotations=pod.annotations,
        labels=pod.labels,
        borrows=borrows,
    )


def _cpu_and_memory(amounts: ResourceList) -> tuple[int, int]:
    """Reclaimed resources are left out: they are no promise."""
    cpu, memory = amounts.get("cpu", 0), amounts.get("memory", 0)
    return bounded_amount("cpu", cpu), bounded_amount("memory", memory)
