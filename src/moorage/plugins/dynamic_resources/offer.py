"""A device, with what its slice and pool say about it."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from moorage.objects.resource_claims import Device, DeviceId, ResourceSliceSpec, SubRequest
from moorage.objects.selectors import NodeSelector
from moorage.plugins._supply import only_node

V = TypeVar("V")

UNMODELLED_FIELDS = (
    "allowMultipleAllocations",
    "bindingConditions",
    "nodeAllocatableResources",
    "skipNodeOperations",
    "lists as attributes",
)


@dataclass(eq=False)
class Pool:
    complete: bool
    """Whether all its slices are there."""
    offers: list["Offer"] = field(default_factory=list)
    counters: list[int] = field(default_factory=list)
    """The size of each counter that its partitions share, in billionths."""

    def left(self, taken: Container[DeviceId]) -> list[int]:
        """Of each counter."""
        left = self.counters.copy()
        for offer in self.offers if left else ():
            if offer.id in taken:
                for counter, amount in offer.draws or ():
                    left[counter] -= amount
        return left


class Offer:
    __slots__ = (
        *("device", "draws", "driver", "id", "local", "node"),
        *("pool", "reach", "taints", "unmodelled"),
    )

    def __init__(self, device: Device, slice_: ResourceSliceSpec, pool: Pool) -> None:
        place = device if slice_.per_device_node_selection else slice_
        self.device = device
        self.driver = slice_.driver
        self.id: DeviceId = slice_.driver, slice_.pool.name, device.name
        self.pool = pool
        self.taints = device.taints
        """Its own, and those of DeviceTaintRules."""
        self.draws: tuple[tuple[int, int], ...] | None = ()
        """Which of the pool's counters it takes from, and how much. None if one is missing."""
        self.node = place.node_name
        self.local = bool(place.node_name) or device.binds_to_node
        """Whether a claim that has it is tied to one node."""
        self.reach: NodeSelector | None = None
        """None is every node."""
        if place.node_name:
            self.reach = only_node(place.node_name)
        elif not place.all_nodes:
            self.reach = place.node_selector or NodeSelector()
        used = (
            device.allow_multiple_allocations,
            device.binding_conditions,
            device.node_allocatable_resources,
            slice_.skip_node_operations,
            not all(each.is_single for each in device.attributes.values()),
        )
        self.unmodelled = [name for name, on in zip(UNMODELLED_FIELDS, used, strict=True) if on]

    def look_up(self, values: Mapping[str, V], qualified_name: str) -> V | None:
        """In its attributes or capacity, where a name without a domain has the driver's."""
        found = values.get(qualified_name)
        if found is None:
            domain, _, name = qualified_name.partition("/")
            return values.get(name) if domain == self.driver else None
        return found

    def is_tolerated_by(self, request: SubRequest) -> bool:
        return all(
            taint.effect not in ("NoSchedule", "NoExecute")
            or any(each.tolerates(taint) for each in request.tolerations)
            for taint in self.taints
        )
