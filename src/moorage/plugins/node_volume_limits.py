from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from moorage.cluster.counter import NodeCounter
from moorage.cluster.nodes import Nodes
from moorage.framework.pod_plugin import PodPlugin, Reads, Reject
from moorage.objects.meta import Object
from moorage.objects.pod import Pod
from moorage.objects.storage import (
    CSIDriver,
    CSINode,
    PersistentVolume,
    PersistentVolumeClaim,
    PersistentVolumeSpec,
    StorageClass,
    VolumeAttachment,
)
from moorage.objects.volume import Volume
from moorage.plugins._claims import tally, volume_claims


class _InTree(NamedTuple):
    """A volume plugin that was built into Kubernetes, and the CSI driver that took over."""

    source: str
    identifier: str
    provisioner: str
    driver: str


_IN_TREE = (
    _InTree("aws_elastic_block_store", "volumeID", "kubernetes.io/aws-ebs", "ebs.csi.aws.com"),
    _InTree("azure_disk", "diskURI", "kubernetes.io/azure-disk", "disk.csi.azure.com"),
    _InTree("cinder", "volumeID", "kubernetes.io/cinder", "cinder.csi.openstack.org"),
    _InTree("gce_persistent_disk", "pdName", "kubernetes.io/gce-pd", "pd.csi.storage.gke.io"),
    _InTree("portworx_volume", "volumeID", "kubernetes.io/portworx-volume", "pxd.portworx.com"),
)
_DRIVER_OF_PROVISIONER = {each.provisioner: each.driver for each in _IN_TREE}


class _Disk(NamedTuple):
    driver: str
    handle: str


class _Claim(NamedTuple):
    namespace: str
    name: str


def _may_attach(pod: Pod) -> bool:
    for each in pod.spec.volumes:
        if (
            each.persistent_volume_claim
            or each.ephemeral
            or each.aws_elastic_block_store
            or each.azure_disk
            or each.cinder
            or each.gce_persistent_disk
            or each.portworx_volume
        ):
            return True
    return False


def _migrated(sources: Volume | PersistentVolumeSpec) -> _Disk | None:
    for each in _IN_TREE:
        if source := getattr(sources, each.source):
            return _Disk(each.driver, str(source.get(each.identifier)))
    return None


def _inline_disks(pod: Pod) -> Iterator[_Disk]:
    return filter(None, map(_migrated, pod.spec.volumes))


class _Attached:
    """How many different disks of each driver each node has."""

    def __init__(self) -> None:
        self.totals: defaultdict[str, NodeCounter] = defaultdict(NodeCounter)
        self.users: dict[_Disk, NodeCounter] = {}
        """How many pods use the disk on each node."""
        self._reasons: Counter[tuple[_Disk, str]] = Counter()

    def count(self, disk: _Disk | None, node: str, change: int, *, by_pod: bool) -> None:
        if disk is None:
            return
        if tally(self._reasons, (disk, node), change):
            self.totals[disk.driver].add(node, 1 if change > 0 else -1)
        if by_pod:
            users = self.users.setdefault(disk, NodeCounter())
            users.add(node, change)
            if not users:
                del self.users[disk]


class NodeVolumeLimits(PodPlugin):
    """Keeps a node within the number of volumes that each of its CSI drivers can attach."""

    reads = Reads(
        pod=["namespace", "name", "spec.volumes"],
        node=["requested"],
        kinds=[
            *(StorageClass, PersistentVolume, PersistentVolumeClaim),
            *(CSIDriver, CSINode, VolumeAttachment),
        ],
    )

    applies_to = staticmethod(_may_attach)

    def __init__(self, **args: Any) -> None:
        self._attached = _Attached()
        # By driver, one more than each node's limit, since a limit of zero is not the same as none.
        self._ceilings: defaultdict[str, NodeCounter] = defaultdict(NodeCounter)
        self._installed: defaultdict[str, NodeCounter] = defaultdict(NodeCounter)
        # What a claim or attachment stands for changes with other objects, so each remembers the
        # disk that it is counted as.
        self._claims: dict[_Claim, tuple[_Disk | None, Counter[str]]] = {}
        self._attachments: dict[str, tuple[_Disk | None, str]] = {}
        self._dependents: dict[str, dict[tuple[type[Object], str, str], None]] = {}
        """By the name of a PersistentVolume, the claims and attachments that name it."""

    def filter(self, pod: Pod, nodes: Nodes) -> list[Reject]:
        claimed = (self._disk_of(_Claim(pod.namespace, name)) for name in volume_claims(pod))
        new: dict[str, Any] = {}
        disks = {*filter(None, claimed), *_inline_disks(pod)}
        rejects, missing = [], np.zeros(len(nodes), bool)
        for name in sorted({disk.driver for disk in disks}):
            csi = self.cluster.get(CSIDriver, name)
            if csi and csi.spec.prevent_pod_scheduling_if_missing:
                lacks = ~missing & (nodes.counts(self._installed[name]) == 0)
                rejects.append(Reject(lacks, f"{name} CSI driver is not installed on the node"))
                missing |= lacks
        for disk in disks:
            if self._ceilings.get(disk.driver):
                users = self._attached.users.get(disk)
                absent = 1 if users is None else nodes.counts(users) == 0
                new[disk.driver] = new.get(disk.driver, 0) + absent
        over = np.zeros(len(nodes), bool)
        for driver, more in new.items():
            ceiling = nodes.counts(self._ceilings[driver])
            wanted = nodes.counts(self._attached.totals[driver]) + more
            over |= (more > 0) & (ceiling > 0) & (wanted >= ceiling)
        return [*rejects, Reject(over & ~missing, "node(s) exceed max volume count", True)]

    def pod_added(self, pod: Pod, node: str) -> None:
        if _may_attach(pod):
            self._count(pod, node, 1)

    def pod_removed(self, pod: Pod, node: str) -> None:
        if _may_attach(pod):
            self._count(pod, node, -1)

    def object_changed(self, old: Any, new: Any) -> None:
        changed = new or old
        if isinstance(changed, CSINode):
            for each, sign in ((old, -1), (new, 1)):
                for driver, limit in each.limits.items() if each else ():
                    self._ceilings[driver].add(each.name, sign * (min(max(limit, 0), 2**31) + 1))
                for installed in each.spec.drivers if each else ():
                    self._installed[installed.name].add(each.name, sign)
        elif isinstance(changed, StorageClass):
            for claim in self._claims:
                self._recount_claim(claim)
        elif isinstance(changed, PersistentVolume):
            for dependent in self._dependents.get(changed.name, ()):
                self._recount(*dependent)
        elif not isinstance(changed, CSIDriver):
            dependent = type(changed), changed.namespace, changed.name
            if volume := _volume_name(old):
                del self._dependents[volume][dependent]
                if not self._dependents[volume]:
                    del self._dependents[volume]
            if volume := _volume_name(new):
                self._dependents.setdefault(volume, {})[dependent] = None
            self._recount(*dependent)

    def _count(self, pod: Pod, node: str, change: int) -> None:
        for inline in _inline_disks(pod):
            self._attached.count(inline, node, change, by_pod=True)
        for name in volume_claims(pod):
            claim = _Claim(pod.namespace, name)
            if claim not in self._claims:
                self._claims[claim] = self._disk_of(claim), Counter()
            disk, nodes = self._claims[claim]
            self._attached.count(disk, node, change, by_pod=True)
            tally(nodes, node, change)
            if not nodes:
                del self._claims[claim]

    def _recount(self, kind: type[Object], namespace: str, name: str) -> None:
        if kind is PersistentVolumeClaim:
            self._recount_claim(_Claim(namespace, name))
            return
        if name in self._attachments:
            self._attached.count(*self._attachments.pop(name), -1, by_pod=False)
        if attachment := self.cluster.get(VolumeAttachment, name):
            spec = attachment.spec
            volume = self.cluster.get(PersistentVolume, spec.source.persistent_volume_name)
            csi = volume.spec.csi if volume else None
            disk = _Disk(spec.attacher, csi.volume_handle) if csi else None
            self._attachments[name] = disk, spec.node_name
            self._attached.count(disk, spec.node_name, 1, by_pod=False)

    def _recount_claim(self, claim: _Claim) -> None:
        if claim not in self._claims:
            return
        before, nodes = self._claims[claim]
        after = self._disk_of(claim)
        if after != before:
            self._claims[claim] = after, nodes
            for node, pods in nodes.items():
                self._attached.count(before, node, -pods, by_pod=True)
                self._attached.count(after, node, pods, by_pod=True)

    def _disk_of(self, key: _Claim) -> _Disk | None:
        claim = self.cluster.get(PersistentVolumeClaim, key.name, key.namespace)
        if claim is None:
            return None
        if volume := self.cluster.get(PersistentVolume, claim.spec.volume_name):
            csi = volume.spec.csi
            return _Disk(csi.driver, csi.volume_handle) if csi else _migrated(volume.spec)
        if class_ := self.cluster.get(StorageClass, claim.class_name):
            driver = _DRIVER_OF_PROVISIONER.get(class_.provisioner, class_.provisioner)
            return _Disk(driver, f"claim {claim.key}")
        return None


def _volume_name(obj: PersistentVolumeClaim | VolumeAttachment | None) -> str:
    if isinstance(obj, VolumeAttachment):
        return obj.spec.source.persistent_volume_name
    return obj.spec.volume_name if obj else ""
