"""Pods."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from moorage.objects.affinity import NodeAffinity
from moorage.objects.container import Container
from moorage.objects.meta import Object
from moorage.objects.node import Taint
from moorage.objects.pod_parts import PodCondition, PodSpec, PodStatus
from moorage.objects.size import Size, size_of

_NOTHING: Mapping[str, Any] = MappingProxyType({})
_SYSTEM_CRITICAL_PRIORITY = 2_000_000_000


class _ComputedOnce:
    """functools.cached_property takes a lock on Python 3.11, which costs more than our lookup."""

    def __get__(self, pod: "Pod | None", owner: type) -> Any:
        if pod is None:
            return self
        size = pod.__dict__["size"] = size_of(pod.spec, pod.status)
        return size


class Pod(Object, frozen=True, dict=True):
    """A pod, with the fields that scheduling reads, under their Kubernetes names in snake_case."""

    API_VERSION = "v1"
    KIND = "Pod"
    PLURAL = "pods"

    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    if TYPE_CHECKING:

        @property
        def size(self) -> Size: ...

    else:
        # Raises ValueError if a quantity is malformed.
        size = _ComputedOnce()

    @property
    def requests(self) -> Mapping[str, int]:
        """What the pod holds on a node: millicores of cpu, and whole units of everything else."""
        return self.size.requests

    @property
    def priority(self) -> int:
        return self.spec.priority or 0

    @property
    def critical(self) -> bool:
        """Whether it has one of the two priorities that Kubernetes keeps for the system."""
        return self.priority >= _SYSTEM_CRITICAL_PRIORITY

    @property
    def terminating(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def node_affinity(self) -> NodeAffinity | None:
        affinity = self.spec.affinity
        return affinity.node_affinity if affinity else None

    @property
    def images(self) -> list[str]:
        spec = self.spec
        return [container.image for container in spec.init_containers + spec.containers]

    @property
    def host_ports(self) -> list[tuple[str, int, str]]:
        """The protocol, number and address of each host port held while the pod runs."""
        spec = self.spec
        if len(spec.containers) == 1 and not (spec.containers[0].ports or spec.init_containers):
            return []
        return [
            (port.protocol or "TCP", port.host_port, port.host_ip or "0.0.0.0")
            for container in (
                self.running_containers() if spec.init_containers else spec.containers
            )
            for port in container.ports
            if port.host_port > 0
        ]

    @property
    def claimant(self) -> str:
        """What tells it from its copies, if it names ResourceClaims, which may be its alone."""
        return self.metadata.uid if self.spec.resource_claims else ""

    @property
    def allocations(self) -> Mapping[str, Any]:
        """By plugin name, the `detail` of what that plugin's `allocate` hook gave this pod."""
        found: Mapping[str, Any] = self.__dict__.get("allocations", _NOTHING)
        return found

    def running_containers(self) -> Iterator[Container]:
        """The containers and sidecars."""
        yield from self.spec.containers
        yield from (each for each in self.spec.init_containers if each.is_sidecar)

    def tolerates(self, taint: Taint) -> bool:
        return any(toleration.tolerates(taint) for toleration in self.spec.tolerations)

    @property
    def belongs_to_its_node(self) -> bool:
        """DaemonSet pods and static pods come with a node, and stay on it through a drain."""
        return any(owner.kind in ("DaemonSet", "Node") for owner in self.metadata.owner_references)

    def condition(self, type_: str) -> PodCondition | None:
        return next((each for each in self.status.conditions if each.type == type_), None)


def with_allocations(pod: Pod, annotations: Mapping[str, str], details: Mapping[str, Any]) -> Pod:
    """A copy of `pod` that carries what plugins allocated to it."""
    copy = replace(
        pod, metadata=replace(pod.metadata, annotations=pod.annotations | {**annotations})
    )
    copy.__dict__.update(pod.__dict__, allocations=details)
    return copy
