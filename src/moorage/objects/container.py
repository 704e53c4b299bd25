"""Containers, and what a pod's containers request together."""

from collections.abc import Iterable, Mapping

from msgspec import field

from moorage.objects.meta import Int32, Part, Time
from moorage.objects.quantity import Quantity, ResourceList, parse_nanos

Nanos = dict[str, int]


class ResourceRequirements(Part, frozen=True):
    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}


class ContainerPort(Part, frozen=True):
    container_port: Int32 = 0
    host_port: Int32 = 0
    protocol: str = "TCP"
    host_ip: str = field(default="", name="hostIP")


class RestartRule(Part, frozen=True):
    action: str = ""


class VolumeMount(Part, frozen=True):
    bind_mount_options: tuple[str, ...] = ()


class Container(Part, frozen=True):
    name: str = ""
    image: str = ""
    resources: ResourceRequirements = ResourceRequirements()
    ports: tuple[ContainerPort, ...] = ()
    restart_policy: str = ""
    restart_policy_rules: tuple[RestartRule, ...] = ()
    volume_mounts: tuple[VolumeMount, ...] = ()

    @property
    def is_sidecar(self) -> bool:
        """Meaningful for init containers only."""
        return self.restart_policy == "Always"


class Terminated(Part, frozen=True):
    finished_at: Time | None = None


class ContainerState(Part, frozen=True):
    terminated: Terminated | None = None


class ContainerStatus(Part, frozen=True):
    name: str = ""
    state: ContainerState = ContainerState()
    resources: ResourceRequirements | None = None
    allocated_resources: dict[str, Quantity] = {}


def exact(resources: ResourceList) -> Nanos:
    amounts = {name: parse_nanos(quantity) for name, quantity in resources.items()}
    for name, nanos in amounts.items():
        if nanos < 0:
            raise ValueError(f"{name} is {resources[name]}; a quantity here cannot be negative")
    return amounts


def add_to(total: Nanos, more: Mapping[str, int]) -> None:
    for name, nanos in more.items():
        total[name] = total.get(name, 0) + nanos


def raise_to(total: Nanos, floor: Mapping[str, int]) -> None:
    for name, nanos in floor.items():
        total[name] = max(total.get(name, 0), nanos)


def peak(containers: Iterable[Nanos], init_containers: Iterable[tuple[Nanos, bool]]) -> Nanos:
    """The most that is needed at once, given each init container's request and if it is a sidecar.

    Init containers run one at a time, each beside the sidecars that started before it.
    """
    sidecars: Nanos = {}
    starting: Nanos = {}
    for request, is_sidecar in init_containers:
        if is_sidecar:
            add_to(sidecars, request)
        else:
            demand = dict(sidecars)
            add_to(demand, request)
            raise_to(starting, demand)
    running = sidecars
    for request in containers:
        add_to(running, request)
    raise_to(running, starting)
    return running
