from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from moorage.cluster.counter import NodeCounter
from moorage.cluster.nodes import Nodes
from moorage.framework.pod_plugin import PodPlugin, Reads, Reject
from moorage.objects.pod import Pod
from moorage.objects.storage import PersistentVolumeClaim
from moorage.plugins._claims import named_claims, tally, volume_claims

_Disk = tuple[str, ...]
_IN_USE = (
    "node(s) unavailable due to PersistentVolumeClaim with ReadWriteOncePod access mode "
    "already in-use by another pod"
)


def _is_restricted(pod: Pod) -> bool:
    for each in pod.spec.volumes:
        if (
            each.persistent_volume_claim
            or each.ephemeral
            or each.aws_elastic_block_store
            or each.gce_persistent_disk
            or each.iscsi
            or each.rbd
        ):
            return True
    return False


def _disks(pod: Pod) -> Iterator[tuple[_Disk, bool]]:
    """Each inline disk, and whether the pod can share it with others that only read."""
    for each in pod.spec.volumes:
        if source := each.aws_elastic_block_store:
            yield ("aws", str(source.get("volumeID"))), False
        if source := each.gce_persistent_disk:
            yield ("gce", str(source.get("pdName"))), bool(source.get("readOnly"))
        if source := each.iscsi:
            yield ("iscsi", str(source.get("iqn"))), bool(source.get("readOnly"))
        if source := each.rbd:
            image = str(source.get("pool") or "rbd"), str(source.get("image"))
            monitors = source.get("monitors")
            for monitor in monitors if isinstance(monitors, list) else ():
                yield ("rbd", *image, str(monitor)), bool(source.get("readOnly"))


class VolumeRestrictions(PodPlugin):
    """Keeps pods from sharing a ReadWriteOncePod claim, or an inline disk on one node."""

    reads = Reads(
        pod=["namespace", "name", "spec.volumes"], node=["requested"], kinds=[PersistentVolumeClaim]
    )

    applies_to = staticmethod(_is_restricted)

    def __init__(self, **args: Any) -> None:
        self._disk_users: dict[tuple[_Disk, bool], NodeCounter] = {}
        self._claim_users: Counter[tuple[str, str]] = Counter()

    def pre_filter(self, pod: Pod) -> Reject | None:
        for name in named_claims(pod):
            if self.cluster.get(PersistentVolumeClaim, name, pod.namespace) is None:
                return Reject(True, f'persistentvolumeclaim "{name}" not found')
        return None

    def filter(self, pod: Pod, nodes: Nodes) -> list[Reject]:
        clash = np.zeros(len(nodes), bool)
        for disk, shares in _disks(pod):
            for theirs in (False,) if shares else (False, True):
                if users := self._disk_users.get((disk, theirs)):
                    clash |= nodes.counts(users) > 0
        rejects = [Reject(clash, "node(s) had no available disk", evictable=True)]
        if any(self._is_taken(name, pod.namespace) for name in volume_claims(pod)):
            rejects.append(Reject(~clash, _IN_USE, evictable=True))
        return rejects

    def pod_added(self, pod: Pod, node: str) -> None:
        if _is_restricted(pod):
            self._count(pod, node, 1)

    def pod_removed(self, pod: Pod, node: str) -> None:
        if _is_restricted(pod):
            self._count(pod, node, -1)

    def _is_taken(self, name: str, namespace: str) -> bool:
        if (namespace, name) not in self._claim_users:
            return False
        claim = self.cluster.get(PersistentVolumeClaim, name, namespace)
        return claim is not None and "ReadWriteOncePod" in claim.spec.access_modes

    def _count(self, pod: Pod, node: str, change: int) -> None:
        for name in volume_claims(pod):
            tally(self._claim_users, (pod.namespace, name), change)
        for use in _disks(pod):
            users = self._disk_users.setdefault(use, NodeCounter())
            users.add(node, change)
            if not users:
                del self._disk_users[use]
