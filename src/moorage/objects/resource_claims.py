"""Devices, and claims for them (resource.k8s.io/v1)."""

from collections import Counter
from typing import Any

from msgspec import field

from moorage.objects.affinity import Toleration
from moorage.objects.meta import Object, Part
from moorage.objects.node import Taint
from moorage.objects.quantity import Quantity, parse_nanos
from moorage.objects.selectors import NodeSelector

_API_VERSION = "resource.k8s.io/v1"

FINALIZER = "resource.kubernetes.io/delete-protection"
EXTENDED_CLAIM = "resource.kubernetes.io/extended-resource-claim"
CLASS_RESOURCE_PREFIX = "deviceclass.resource.kubernetes.io/"
CLASS_QUOTA_SUFFIX = ".deviceclass.resource.k8s.io/devices"
_MOST_DEVICES = 32  # in one claim, and so what a ResourceQuota charges for `All`

DeviceId = tuple[str, str, str]
"""Its driver, pool and name."""


class DeviceAttribute(Part, frozen=True):
    """Exactly one field is set, or none of these if it holds a list."""

    integer: int | None = field(default=None, name="int")
    boolean: bool | None = field(default=None, name="bool")
    string: str | None = None
    version: str | None = None

    @property
    def is_single(self) -> bool:
        return (self.integer, self.boolean, self.string, self.version) != (None,) * 4


class DeviceCapacity(Part, frozen=True):
    value: Quantity = 0

    def __post_init__(self) -> None:
        parse_nanos(self.value)


class CounterSet(Part, frozen=True):
    name: str = ""
    counters: dict[str, DeviceCapacity] = {}


class CounterConsumption(Part, frozen=True):
    counter_set: str = ""
    counters: dict[str, DeviceCapacity] = {}


class Device(Part, frozen=True):
    name: str = ""
    attributes: dict[str, DeviceAttribute] = {}
    capacity: dict[str, DeviceCapacity] = {}
    taints: tuple[Taint, ...] = ()
    # These three count only if the slice has perDeviceNodeSelection.
    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False
    binds_to_node: bool = False
    consumes_counters: tuple[CounterConsumption, ...] = ()
    binding_conditions: tuple[str, ...] = ()
    allow_multiple_allocations: bool = False
    node_allocatable_resources: dict[str, Part] = {}


class ResourcePool(Part, frozen=True):
    name: str = ""
    generation: int = 0
    resource_slice_count: int = 1


class ResourceSliceSpec(Part, frozen=True):
    driver: str = ""
    pool: ResourcePool = ResourcePool()
    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False
    per_device_node_selection: bool = False
    devices: tuple[Device, ...] = ()
    shared_counters: tuple[CounterSet, ...] = ()
    skip_node_operations: tuple[str, ...] = ()


class ResourceSlice(Object, frozen=True):
    API_VERSION = _API_VERSION
    KIND = "ResourceSlice"
    PLURAL = "resourceslices"
    NAMESPACED = False

    spec: ResourceSliceSpec = ResourceSliceSpec()


class CelSelector(Part, frozen=True):
    expression: str = ""


class DeviceSelector(Part, frozen=True):
    cel: CelSelector = CelSelector()


class DeviceClassSpec(Part, frozen=True):
    selectors: tuple[DeviceSelector, ...] = ()
    config: tuple[dict[str, Any], ...] = ()
    extended_resource_name: str = ""


class DeviceClass(Object, frozen=True):
    API_VERSION = _API_VERSION
    KIND = "DeviceClass"
    PLURAL = "deviceclasses"
    NAMESPACED = False

    spec: DeviceClassSpec = DeviceClassSpec()

    @property
    def quota_names(self) -> tuple[str, ...]:
        """What a quota may call its devices. By custom, `gpu.nvidia.com` is `nvidia.com/gpu`."""
        kind, _, vendor = self.name.partition(".")
        extended = self.spec.extended_resource_name or ("." in vendor and f"{vendor}/{kind}")
        names = CLASS_RESOURCE_PREFIX + self.name, self.name + CLASS_QUOTA_SUFFIX
        return (extended, *names) if extended else names


class DeviceTaintSelector(Part, frozen=True):
    driver: str = ""
    pool: str = ""
    device: str = ""
    # These two went after Kubernetes 1.34.
    device_class_name: str = ""
    selectors: tuple[DeviceSelector, ...] = ()


class DeviceTaintRuleSpec(Part, frozen=True):
    # Without one it taints every device, as in kube-scheduler, though the API's text says none.
    device_selector: DeviceTaintSelector = DeviceTaintSelector()
    taint: Taint = Taint()


class DeviceTaintRule(Object, frozen=True):
    API_VERSION = _API_VERSION
    OTHER_VERSIONS = "resource.k8s.io/v1beta2", "resource.k8s.io/v1alpha3"
    KIND = "DeviceTaintRule"
    PLURAL = "devicetaintrules"
    NAMESPACED = False

    spec: DeviceTaintRuleSpec = DeviceTaintRuleSpec()

    @property
    def selector(self) -> DeviceTaintSelector:
        return self.spec.device_selector


class SubRequest(Part, frozen=True):
    """A request's `exactly`, which has no name, or one of its `firstAvailable`."""

    name: str = ""
    device_class_name: str = ""
    selectors: tuple[DeviceSelector, ...] = ()
    allocation_mode: str = "ExactCount"
    count: int = 1
    admin_access: bool = False
    tolerations: tuple[Toleration, ...] = ()
    capacity: dict[str, Any] | None = None


class DeviceRequest(Part, frozen=True):
    name: str = ""
    exactly: SubRequest | None = None
    first_available: tuple[SubRequest, ...] = ()

    @property
    def alternatives(self) -> dict[str, SubRequest]:
        """In order of preference, under the names that results and constraints use."""
        if self.exactly is not None:
            return {self.name: self.exactly}
        return {f"{self.name}/{each.name}": each for each in self.first_available}


class DeviceConstraint(Part, frozen=True):
    requests: tuple[str, ...] = ()
    match_attribute: str = ""
    distinct_attribute: str = ""


class DeviceClaim(Part, frozen=True):
    requests: tuple[DeviceRequest, ...] = ()
    constraints: tuple[DeviceConstraint, ...] = ()
    config: tuple[dict[str, Any], ...] = ()


class ResourceClaimSpec(Part, frozen=True):
    devices: DeviceClaim = DeviceClaim()


class DeviceResult(Part, frozen=True):
    request: str = ""
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool = False
    tolerations: tuple[Toleration, ...] = ()


class DeviceAllocation(Part, frozen=True):
    results: tuple[DeviceResult, ...] = ()
    config: tuple[dict[str, Any], ...] = ()


class AllocationResult(Part, frozen=True):
    devices: DeviceAllocation = DeviceAllocation()
    node_selector: NodeSelector | None = None

    @property
    def exclusive(self) -> list[DeviceId]:
        """The devices that no other claim may have."""
        return [(r.driver, r.pool, r.device) for r in self.devices.results if not r.admin_access]


class Consumer(Part, frozen=True):
    api_group: str = ""
    resource: str = ""
    name: str = ""
    uid: str = ""


class ResourceClaimStatus(Part, frozen=True):
    allocation: AllocationResult | None = None
    reserved_for: tuple[Consumer, ...] = ()


class ResourceClaim(Object, frozen=True):
    API_VERSION = _API_VERSION
    KIND = "ResourceClaim"
    PLURAL = "resourceclaims"

    spec: ResourceClaimSpec = ResourceClaimSpec()
    status: ResourceClaimStatus = ResourceClaimStatus()

    @property
    def made_for(self) -> str:
        """The UID of the pod whose extended resources it holds, if it is such a claim.

        A tenant can edit a claim's owners, but not whom it is reserved for.
        """
        users = self.status.reserved_for
        alone = len(users) == 1 and users[0].resource == "pods"
        return users[0].uid if alone and self.annotations.get(EXTENDED_CLAIM) == "true" else ""

    def devices_by_class(self) -> Counter[str]:
        """How many devices it has, or until it is allocated the most that it could get."""
        allocation, found = self.status.allocation, Counter[str]()
        given = Counter(each.request for each in allocation.devices.results) if allocation else None
        for request in self.spec.devices.requests:
            most = Counter[str]()
            for name, each in request.alternatives.items():
                asked = _MOST_DEVICES if each.allocation_mode == "All" else each.count
                if not each.admin_access:
                    most |= Counter({each.device_class_name: given[name] if given else asked})
            found += most
        return found

    def is_reserved_for(self, uid: str) -> bool:
        return any(each.uid == uid for each in self.status.reserved_for)
