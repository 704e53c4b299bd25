"""What admission, the PV controller and provisioners do to a new claim before any pod is placed."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from moorage.objects.meta import ObjectMeta
from moorage.objects.storage import (
    BIND_COMPLETED,
    CSISource,
    ObjectReference,
    PersistentVolume,
    PersistentVolumeClaim,
    PersistentVolumeSpec,
    Phase,
    StorageClass,
    VolumeNodeAffinity,
)

_DEFAULT_CLASS_ANNOTATIONS = (
    "storageclass.kubernetes.io/is-default-class",
    "storageclass.beta.kubernetes.io/is-default-class",
)


class _Volumes:
    """Filed so that a claim need not look at the volumes of other claims and classes."""

    def __init__(self) -> None:
        self.by_name: dict[str, PersistentVolume] = {}
        self._files: dict[tuple[str, ...], dict[str, PersistentVolume]] = {}

    def _file_of(self, volume: PersistentVolume) -> dict[str, PersistentVolume]:
        ref = volume.spec.claim_ref
        return self._files.setdefault(
            (ref.namespace, ref.name) if ref else (volume.class_name,), {}
        )

    def add(self, volume: PersistentVolume) -> None:
        self.by_name[volume.name] = self._file_of(volume)[volume.name] = volume

    def remove(self, volume: PersistentVolume) -> None:
        if self.by_name.pop(volume.name, None):
            del self._file_of(volume)[volume.name]

    def first_for(self, claim: PersistentVolumeClaim) -> PersistentVolume | None:
        named = self._files.get((claim.namespace, claim.name), {}).values()
        kept = (each for each in named if each.is_kept_for(claim) and each.can_hold(claim))
        free = self._files.get((claim.class_name,), {}).values()
        return next(kept, None) or next((each for each in free if each.suits(claim)), None)


def bind_immediately(
    claims: Iterable[PersistentVolumeClaim],
    volumes: Iterable[PersistentVolume],
    classes: Iterable[StorageClass],
) -> Iterator[PersistentVolumeClaim | PersistentVolume]:
    """Yield the claims as a cluster would soon hold them, and the volumes changed or created.

    `claims` are new ones, with UIDs. Those that wait for their first consumer stay unbound.
    """
    by_name = {each.name: each for each in classes}
    default = _default_class(by_name.values())
    unbound = _Volumes()
    for volume in sorted(volumes, key=lambda each: each.capacity_bytes):
        if not volume.status.phase:
            yield (volume := replace(volume, status=Phase("Available")))
        if volume.status.phase == "Available" or volume.spec.claim_ref:
            unbound.add(volume)
    for claim in sorted(claims, key=lambda each: not each.spec.volume_name):
        if default and claim.wants_default_class and not claim.spec.volume_name:
            claim = replace(claim, spec=replace(claim.spec, storage_class_name=default.name))
        found = _volume_for(claim, unbound, by_name.get(claim.class_name))
        if found is None:
            yield claim
        else:
            unbound.remove(found)
            yield from _bind(claim, found)


def _default_class(classes: Iterable[StorageClass]) -> StorageClass | None:
    defaults = [
        each
        for each in classes
        if any(each.annotations.get(key) == "true" for key in _DEFAULT_CLASS_ANNOTATIONS)
    ]
    return min(defaults, key=lambda each: (-each.created, each.name), default=None)


def _volume_for(
    claim: PersistentVolumeClaim, volumes: _Volumes, class_: StorageClass | None
) -> PersistentVolume | None:
    if claim.spec.volume_name:
        named = volumes.by_name.get(claim.spec.volume_name)
        return named if named and (named.available or named.is_kept_for(claim)) else None
    if class_ and class_.delays_binding:
        return None
    found = volumes.first_for(claim)
    if found or not (class_ and class_.provisions):
        return found
    # We cannot know which zone the provisioner would choose, so any that the class allows will do.
    name = f"pvc-{claim.uid}"
    spec = PersistentVolumeSpec(
        access_modes=claim.spec.access_modes,
        capacity=claim.spec.resources.requests,
        node_affinity=VolumeNodeAffinity(class_.node_selector),
        storage_class_name=class_.name,
        volume_mode=claim.spec.volume_mode,
        csi=CSISource(class_.provisioner, name),
    )
    return PersistentVolume(ObjectMeta(name, uid=name), spec)


def _bind(
    claim: PersistentVolumeClaim, volume: PersistentVolume
) -> tuple[PersistentVolume, PersistentVolumeClaim]:
    reference = ObjectReference(claim.namespace, claim.name, claim.uid)
    metadata = replace(claim.metadata, annotations=claim.annotations | {BIND_COMPLETED: "yes"})
    return (
        PersistentVolume(
            volume.metadata, replace(volume.spec, claim_ref=reference), Phase("Bound")
        ),
        PersistentVolumeClaim(
            metadata, replace(claim.spec, volume_name=volume.name), Phase("Bound")
        ),
    )
