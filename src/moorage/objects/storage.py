"""Persistent volumes, their claims, and what CSI drivers publish about them."""

from typing import Any

from moorage.objects.meta import Object, Part
from moorage.objects.quantity import Quantity, parse_amount
from moorage.objects.selectors import LabelSelector, NodeSelector, NodeSelectorTerm, Requirement

BIND_COMPLETED = "pv.kubernetes.io/bind-completed"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
_BETA_CLASS = "volume.beta.kubernetes.io/storage-class"


def _bytes(quantity: Quantity | None) -> int:
    return 0 if quantity is None else parse_amount("storage", quantity)


class ObjectReference(Part, frozen=True):
    namespace: str = ""
    name: str = ""
    uid: str = ""


class Phase(Part, frozen=True):
    phase: str = ""


class VolumeResources(Part, frozen=True):
    requests: dict[str, Quantity] = {}


class PersistentVolumeClaimSpec(Part, frozen=True):
    access_modes: tuple[str, ...] = ()
    resources: VolumeResources = VolumeResources()
    selector: LabelSelector | None = None
    storage_class_name: str | None = None
    volume_attributes_class_name: str | None = None
    volume_mode: str = "Filesystem"
    volume_name: str = ""

    def __post_init__(self) -> None:
        _bytes(self.resources.requests.get("storage"))


class PersistentVolumeClaim(Object, frozen=True):
    API_VERSION = "v1"
    KIND = "PersistentVolumeClaim"
    PLURAL = "persistentvolumeclaims"

    spec: PersistentVolumeClaimSpec = PersistentVolumeClaimSpec()
    status: Phase = Phase()

    @property
    def class_name(self) -> str:
        return self.annotations.get(_BETA_CLASS, self.spec.storage_class_name or "")

    @property
    def wants_default_class(self) -> bool:
        return self.spec.storage_class_name is None and _BETA_CLASS not in self.annotations

    @property
    def requested_bytes(self) -> int:
        return _bytes(self.spec.resources.requests.get("storage"))

    @property
    def bound(self) -> bool:
        return bool(self.spec.volume_name) and BIND_COMPLETED in self.annotations


class CSISource(Part, frozen=True):
    driver: str = ""
    volume_handle: str = ""


class VolumeNodeAffinity(Part, frozen=True):
    required: NodeSelector | None = None


class PersistentVolumeSpec(Part, frozen=True):
    access_modes: tuple[str, ...] = ()
    capacity: dict[str, Quantity] = {}
    claim_ref: ObjectReference | None = None
    node_affinity: VolumeNodeAffinity | None = None
    storage_class_name: str = ""
    volume_attributes_class_name: str | None = None
    volume_mode: str = "Filesystem"
    csi: CSISource | None = None
    aws_elastic_block_store: dict[str, Any] | None = None
    azure_disk: dict[str, Any] | None = None
    cinder: dict[str, Any] | None = None
    gce_persistent_disk: dict[str, Any] | None = None
    portworx_volume: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        _bytes(self.capacity.get("storage"))


class PersistentVolume(Object, frozen=True):
    API_VERSION = "v1"
    KIND = "PersistentVolume"
    PLURAL = "persistentvolumes"
    NAMESPACED = False

    spec: PersistentVolumeSpec = PersistentVolumeSpec()
    status: Phase = Phase()

    @property
    def class_name(self) -> str:
        return self.annotations.get(_BETA_CLASS, self.spec.storage_class_name)

    @property
    def capacity_bytes(self) -> int:
        return _bytes(self.spec.capacity.get("storage"))

    @property
    def node_selector(self) -> NodeSelector | None:
        """None if every node can reach it."""
        affinity = self.spec.node_affinity
        return affinity.required if affinity else None

    @property
    def available(self) -> bool:
        return self.spec.claim_ref is None and self.status.phase == "Available"

    def is_kept_for(self, claim: PersistentVolumeClaim) -> bool:
        ref = self.spec.claim_ref
        return (
            ref is not None
            and (ref.namespace, ref.name) == (claim.namespace, claim.name)
            and ref.uid in ("", claim.uid)
        )

    def can_hold(self, claim: PersistentVolumeClaim) -> bool:
        """What even a volume that is kept for the claim must satisfy."""
        ours, theirs = self.spec, claim.spec
        return (
            self.class_name == claim.class_name
            and self.capacity_bytes >= claim.requested_bytes
            and ours.volume_mode == theirs.volume_mode
            and (ours.volume_attributes_class_name or "")
            == (theirs.volume_attributes_class_name or "")
            and self.metadata.deletion_timestamp is None
        )

    def suits(self, claim: PersistentVolumeClaim) -> bool:
        selector = claim.spec.selector
        return (
            self.can_hold(claim)
            and set(claim.spec.access_modes).issubset(self.spec.access_modes)
            and (selector is None or selector.matches(self.labels))
        )


class TopologyRequirement(Part, frozen=True):
    key: str = ""
    values: tuple[str, ...] = ()


class TopologyTerm(Part, frozen=True):
    match_label_expressions: tuple[TopologyRequirement, ...] = ()

    @property
    def node_term(self) -> NodeSelectorTerm:
        expressions = self.match_label_expressions
        return NodeSelectorTerm(tuple(Requirement(e.key, "In", e.values) for e in expressions))


class StorageClass(Object, frozen=True):
    API_VERSION = "storage.k8s.io/v1"
    KIND = "StorageClass"
    PLURAL = "storageclasses"
    NAMESPACED = False

    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[TopologyTerm, ...] = ()

    @property
    def delays_binding(self) -> bool:
        return self.volume_binding_mode == "WaitForFirstConsumer"

    @property
    def provisions(self) -> bool:
        return self.provisioner not in ("", "kubernetes.io/no-provisioner")

    @property
    def node_selector(self) -> NodeSelector | None:
        """Where it may provision. None is anywhere."""
        terms = tuple(each.node_term for each in self.allowed_topologies)
        return NodeSelector(terms) if terms else None


class CSIDriverSpec(Part, frozen=True):
    storage_capacity: bool = False
    prevent_pod_scheduling_if_missing: bool = False


class CSIDriver(Object, frozen=True):
    API_VERSION = "storage.k8s.io/v1"
    KIND = "CSIDriver"
    PLURAL = "csidrivers"
    NAMESPACED = False

    spec: CSIDriverSpec = CSIDriverSpec()


class CSIStorageCapacity(Object, frozen=True):
    API_VERSION = "storage.k8s.io/v1"
    KIND = "CSIStorageCapacity"
    PLURAL = "csistoragecapacities"

    storage_class_name: str = ""
    node_topology: LabelSelector | None = None
    capacity: Quantity | None = None
    maximum_volume_size: Quantity | None = None

    def __post_init__(self) -> None:
        _bytes(self.capacity)
        _bytes(self.maximum_volume_size)

    def has_room_for(self, claim: PersistentVolumeClaim) -> bool:
        limit = self.capacity if self.maximum_volume_size is None else self.maximum_volume_size
        return (
            self.storage_class_name == claim.class_name
            and limit is not None
            and _bytes(limit) >= claim.requested_bytes
        )


class VolumeCount(Part, frozen=True):
    count: int | None = None


class CSINodeDriver(Part, frozen=True):
    name: str = ""
    allocatable: VolumeCount | None = None


class CSINodeSpec(Part, frozen=True):
    drivers: tuple[CSINodeDriver, ...] | None = None


class CSINode(Object, frozen=True):
    API_VERSION = "storage.k8s.io/v1"
    KIND = "CSINode"
    PLURAL = "csinodes"
    NAMESPACED = False

    spec: CSINodeSpec = CSINodeSpec()

    @property
    def limits(self) -> dict[str, int]:
        """By driver, how many volumes the node can attach, where that is limited."""
        return {
            driver.name: driver.allocatable.count
            for driver in self.spec.drivers or ()
            if driver.allocatable and driver.allocatable.count is not None
        }


class AttachmentSource(Part, frozen=True):
    persistent_volume_name: str = ""


class VolumeAttachmentSpec(Part, frozen=True):
    attacher: str = ""
    node_name: str = ""
    source: AttachmentSource = AttachmentSource()


class VolumeAttachment(Object, frozen=True):
    API_VERSION = "storage.k8s.io/v1"
    KIND = "VolumeAttachment"
    PLURAL = "volumeattachments"
    NAMESPACED = False

    spec: VolumeAttachmentSpec = VolumeAttachmentSpec()
