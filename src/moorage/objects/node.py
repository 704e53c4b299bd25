"""Nodes."""

from msgspec.structs import force_setattr, replace

from moorage.objects import features
from moorage.objects.meta import Object, Part
from moorage.objects.quantity import MAX_CAPACITY, Quantity, parse_amount

HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"


class Taint(Part, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""


class ContainerImage(Part, frozen=True):
    names: tuple[str, ...] = ()
    size_bytes: int = 0


class NodeSpec(Part, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeCondition(Part, frozen=True):
    """Without its times, so that a heartbeat changes nothing."""

    type: str = ""
    status: str = ""


class NodeStatus(Part, frozen=True):
    capacity: dict[str, Quantity] = {}
    allocatable: dict[str, Quantity] = {}
    images: tuple[ContainerImage, ...] = ()
    declared_features: tuple[str, ...] = ()
    conditions: tuple[NodeCondition, ...] = ()


class Node(Object, frozen=True):
    """A node, with the fields that scheduling reads."""

    API_VERSION = "v1"
    KIND = "Node"
    PLURAL = "nodes"
    NAMESPACED = False

    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()

    def __post_init__(self) -> None:
        """As labels, declared features get columns and wake pods, and a node's copies have them."""
        if declared := self.status.declared_features:
            labels = self.metadata.labels | features.as_labels(declared)
            force_setattr(self, "metadata", replace(self.metadata, labels=labels))

    @property
    def ready(self) -> bool:
        """For people. Scheduling goes by the taints that the node controller makes of this."""
        return all(each.status == "True" for each in self.status.conditions if each.type == "Ready")

    @property
    def allocatable(self) -> dict[str, int]:
        """Millicores of cpu, and whole units of everything else."""
        return {
            name: max(0, min(parse_amount(name, quantity), MAX_CAPACITY))
            for name, quantity in self.status.allocatable.items()
        }
