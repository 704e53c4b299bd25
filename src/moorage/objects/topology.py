"""NodeResourceTopology: what each NUMA zone of a node has, and has left."""

from moorage.objects.meta import Object, Part
from moorage.objects.quantity import Quantity


class Attribute(Part, frozen=True):
    name: str = ""
    value: str = ""


class ZoneResource(Part, frozen=True):
    name: str = ""
    capacity: Quantity = 0
    allocatable: Quantity = 0
    available: Quantity = 0


class Cost(Part, frozen=True):
    name: str = ""
    value: int = 0


class Zone(Part, frozen=True):
    name: str = ""
    type: str = ""
    costs: tuple[Cost, ...] = ()
    resources: tuple[ZoneResource, ...] = ()


class NodeResourceTopology(Object, frozen=True):
    """Named after its node."""

    API_VERSION = "topology.node.k8s.io/v1alpha2"
    KIND = "NodeResourceTopology"
    PLURAL = "noderesourcetopologies"
    NAMESPACED = False

    zones: tuple[Zone, ...] = ()
    attributes: tuple[Attribute, ...] = ()
    topology_policies: tuple[str, ...] = ()

    def attribute(self, name: str) -> str:
        return next((each.value for each in self.attributes if each.name == name), "")
