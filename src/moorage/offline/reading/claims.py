"""Creates the volume and device claims that controllers would make for new pods."""

from collections.abc import Iterable

from msgspec.structs import replace

from moorage.objects.conversion import FieldError
from moorage.objects.meta import ObjectMeta, OwnerReference
from moorage.objects.pod import Pod
from moorage.objects.resource_claims import ResourceClaim
from moorage.objects.storage import PersistentVolume, PersistentVolumeClaim, StorageClass
from moorage.objects.storage_binding import bind_immediately
from moorage.objects.volume import PodResourceClaim
from moorage.offline.dump import Dump
from moorage.offline.reading.decoding import decode
from moorage.offline.reading.kinds import ClaimTemplate, ResourceClaimTemplate


def create_volume_claims(dump: Dump, pod: Pod) -> list[PersistentVolumeClaim]:
    """One for each generic ephemeral volume that has none."""
    created = []
    for index, volume in enumerate(pod.spec.volumes):
        name = f"{pod.name}-{volume.name}"
        if volume.ephemeral is None or f"{pod.namespace}/{name}" in dump.of(PersistentVolumeClaim):
            continue
        try:
            template = decode(volume.ephemeral.get("volumeClaimTemplate") or {}, ClaimTemplate, "")
        except FieldError as error:
            field = f"spec.volumes[{index}].ephemeral.volumeClaimTemplate"
            raise FieldError(field, str(error)) from None
        meta = replace(_owned_by(pod, name, dump), annotations=template.metadata.annotations)
        created.append(PersistentVolumeClaim(meta, template.spec))
        dump.put(created[-1])
    return created


def create_device_claims(dump: Dump, pod: Pod) -> tuple[PodResourceClaim, ...]:
    """One from each template that the pod names. Returns the pod's new claim statuses."""
    statuses = {each.name: each for each in pod.status.resource_claim_statuses}
    for entry in pod.spec.resource_claims:
        key = f"{pod.namespace}/{entry.resource_claim_template_name}"
        template = dump.of(ResourceClaimTemplate).get(key)
        if template is not None and entry.name not in statuses:
            name = f"{pod.name}-{entry.name}"
            dump.put(ResourceClaim(_owned_by(pod, name, dump), template.spec.spec))
            statuses[entry.name] = PodResourceClaim(entry.name, name)
    return tuple(statuses.values())


def bind_volume_claims(dump: Dump, new: Iterable[PersistentVolumeClaim]) -> None:
    volumes, classes = dump.of(PersistentVolume).values(), dump.of(StorageClass).values()
    for changed in list(bind_immediately(new, volumes, classes)):
        dump.put(changed)


def _owned_by(pod: Pod, name: str, dump: Dump) -> ObjectMeta:
    owner = OwnerReference("v1", "Pod", pod.name, pod.uid, True)
    return ObjectMeta(name, pod.namespace, dump.new_uid(), owner_references=(owner,))
