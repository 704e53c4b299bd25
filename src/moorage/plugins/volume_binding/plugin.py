"""Deciding on which nodes a pod's claims have, or can get, their volumes."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta

from moorage.cluster.columns import Ints, Mask
from moorage.cluster.nodes import NodeInfo, Nodes
from moorage.framework.args import Strict
from moorage.framework.pod_plugin import Allocation, PodPlugin, Reads, Reject
from moorage.objects.conversion import convert
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.selectors import NodeSelector
from moorage.objects.storage import (
    SELECTED_NODE,
    CSIDriver,
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
)
from moorage.plugins._claims import controls, has_volume_claims, volume_claims
from moorage.plugins._scaling import Point, curve_of
from moorage.plugins.volume_binding.scoring import score_capacity
from moorage.plugins.volume_binding.stock import Choice, Stock
from moorage.plugins.volume_binding.writing import Binder

_NO_MATCH = "node(s) didn't find available persistent volumes to bind"
_NO_SPACE = "node(s) did not have enough free storage"
_NO_VOLUME = "node(s) unavailable due to one or more pvc(s) bound to non-existent pv(s)"
_WRONG_PLACE = "node(s) didn't match PersistentVolume's node affinity"
_MANY_NODES = frozenset(("ReadWriteMany", "ReadOnlyMany"))


class Args(Strict, frozen=True):
    bind_timeout_seconds: Annotated[int, Meta(ge=0)] = 600
    shape: tuple[Point, ...] = ()


class _Unbound(NamedTuple):
    """A pod's claims that wait for their first consumer."""

    decided: list[Choice]
    """A node has been selected for the claim, or something chosen for another pod that has it."""
    kept: list[tuple[PersistentVolumeClaim, PersistentVolume]]
    """A volume's claimRef names the claim."""
    open: list[PersistentVolumeClaim]
    """Smallest first."""


class VolumeBinding(PodPlugin):
    """Places a pod where its volumes are, and binds the claims that wait for a consumer."""

    reads = Reads(
        pod=["namespace", "name", "spec.volumes"],
        node=["labels", "requested"],
        kinds=[
            StorageClass,
            PersistentVolume,
            PersistentVolumeClaim,
            CSIDriver,
            CSIStorageCapacity,
            Node,
        ],
    )

    applies_to = staticmethod(has_volume_claims)

    def __init__(self, **args: Any) -> None:
        settings = convert(args, Args)
        self._curve = curve_of(settings.shape, "shape") if settings.shape else None
        self._stock = Stock()
        self._binder = Binder(settings.bind_timeout_seconds)

    def pre_filter(self, pod: Pod) -> Reject | None:
        for name, ephemeral in volume_claims(pod).items():
            claim = self.cluster.get(PersistentVolumeClaim, name, pod.namespace)
            if problem := _unusable(pod, name, ephemeral, claim):
                return Reject(True, problem)
        if not all(claim.bound or self._is_delayed(claim) for claim in self._claims(pod)):
            return Reject(True, "pod has unbound immediate PersistentVolumeClaims")
        return None

    def filter(self, pod: Pod, nodes: Nodes) -> list[Reject]:
        claims = self._claims(pod)
        rejects = self._check_bound([claim for claim in claims if claim.bound], nodes)
        if not all(claim.bound for claim in claims):
            rejects += self._check_unbound(self._unbound(claims), nodes)
        return rejects

    def score(self, pod: Pod, nodes: Nodes) -> Ints | None:
        if self._curve is None or not (claims := self._unbound(self._claims(pod)).open):
            return None
        return score_capacity(self._stock, claims, nodes, self._curve)

    def allocate(self, pod: Pod, node: NodeInfo) -> Allocation | None:
        unbound = self._unbound(self._claims(pod))
        choices = unbound.decided
        for claim, volume in unbound.kept:
            selector = volume.node_selector
            near = selector is None or selector.matches(node.name, node.labels)
            choices.append(Choice(claim, volume if near else None, node.name))
        if unbound.open:
            found = self._stock.match_on(unbound.open, node)
            choices += [Choice(*pair, node.name) for pair in zip(unbound.open, found, strict=True)]
        return Allocation(detail=choices) if choices else None

    async def pre_bind(self, pod: Pod, node: str) -> None:
        if choices := pod.allocations.get(self.name):
            await self._binder.bind(self.cluster, choices, node)

    def pod_added(self, pod: Pod, node: str) -> None:
        if has_volume_claims(pod):
            for choice in pod.allocations.get(self.name, ()):
                self._stock.promise(pod.uid, choice)

    def pod_removed(self, pod: Pod, node: str) -> None:
        if has_volume_claims(pod):
            for choice in pod.allocations.get(self.name, ()):
                self._stock.release(pod.uid, choice)

    def object_changed(self, old: Any, new: Any) -> None:
        match new or old:
            case PersistentVolume():
                self._stock.volume_changed(old, new)
            case CSIStorageCapacity():
                self._stock.capacity_changed(old, new)
            case Node():
                self._stock.node_changed(old, new)
            case PersistentVolumeClaim() as claim:
                self._binder.claim_changed(claim)

    def _claims(self, pod: Pod) -> list[PersistentVolumeClaim]:
        get, namespace = self.cluster.get, pod.namespace
        found = (get(PersistentVolumeClaim, name, namespace) for name in volume_claims(pod))
        return [claim for claim in found if claim is not None]

    def _is_delayed(self, claim: PersistentVolumeClaim) -> bool:
        class_ = self.cluster.get(StorageClass, claim.class_name)
        return not claim.spec.volume_name and class_ is not None and class_.delays_binding

    def _unbound(self, claims: Sequence[PersistentVolumeClaim]) -> _Unbound:
        unbound = _Unbound([], [], [])
        for claim in sorted(filter(self._is_delayed, claims), key=lambda c: c.requested_bytes):
            if SELECTED_NODE in claim.annotations:
                unbound.decided.append(Choice(claim, None, claim.annotations[SELECTED_NODE]))
            elif choice := self._stock.choice_for(claim):
                unbound.decided.append(choice._replace(claim=claim))
            elif volume := self._stock.kept_for(claim):
                unbound.kept.append((claim, volume))
            else:
                unbound.open.append(claim)
        return unbound

    def _check_bound(self, claims: Sequence[PersistentVolumeClaim], nodes: Nodes) -> list[Reject]:
        fine = np.ones(len(nodes), bool)
        for claim in claims:
            volume = self.cluster.get(PersistentVolume, claim.spec.volume_name)
            if volume is None:
                return [Reject(~fine, _WRONG_PLACE), Reject(fine, _NO_VOLUME)]
            fine &= _within(volume.node_selector, nodes)
        return [Reject(~fine, _WRONG_PLACE)]

    def _check_unbound(self, unbound: _Unbound, nodes: Nodes) -> list[Reject]:
        """A node is blamed only for the first claim that fails there."""
        fine, short = np.ones(len(nodes), bool), np.zeros(len(nodes), bool)
        matches = []
        for claim, volume, node in unbound.decided:
            if volume is not None:
                fine &= _within(volume.node_selector, nodes)
                continue
            # A gang that shares a new volume for many nodes need not fit on one. Nothing is
            # bound before the volume exists and is seen to reach each member's node.
            if SELECTED_NODE in claim.annotations or _MANY_NODES.isdisjoint(
                claim.spec.access_modes
            ):
                fine &= nodes.has_name([node])
            matches.append((claim, np.zeros(len(nodes), bool)))
        others = [(claim, _within(volume.node_selector, nodes)) for claim, volume in unbound.kept]
        others += zip(unbound.open, self._stock.matched(unbound.open, nodes), strict=True)
        for claim, matched in matches + sorted(others, key=lambda each: each[0].requested_bytes):
            class_ = self.cluster.get(StorageClass, claim.class_name)
            if class_ is None or not class_.provisions:
                fine &= matched
                continue
            fine &= matched | _within(class_.node_selector, nodes)
            driver = self.cluster.get(CSIDriver, class_.provisioner)
            if driver is not None and driver.spec.storage_capacity:
                short |= fine & ~matched & ~self._stock.has_capacity(claim, nodes)
        return [Reject(~fine & ~short, _NO_MATCH), Reject(short, _NO_SPACE)]


def _within(selector: NodeSelector | None, nodes: Nodes) -> Mask:
    return np.ones(len(nodes), bool) if selector is None else nodes.matches(selector)


def _unusable(pod: Pod, name: str, ephemeral: bool, claim: PersistentVolumeClaim | None) -> str:
    subject = f'persistentvolumeclaim "{name}"'
    if claim is None and ephemeral:
        return f"waiting for ephemeral volume controller to create the {subject}"
    if claim is None:
        return f"{subject} not found"
    if claim.status.phase == "Lost":
        return f'{subject} bound to non-existent persistentvolume "{claim.spec.volume_name}"'
    if claim.metadata.deletion_timestamp is not None:
        return f"{subject} is being deleted"
    if ephemeral and not controls(pod, claim):
        return f"PVC {claim.key} was not created for pod {pod.key} (pod is not owner)"
    return ""
