"""What the plugins for volumes and devices share."""

from collections import Counter
from collections.abc import Hashable
from typing import TypeVar

from moorage.objects.meta import Object
from moorage.objects.pod import Pod

K = TypeVar("K", bound=Hashable)


def has_volume_claims(pod: Pod) -> bool:
    for volume in pod.spec.volumes:
        if volume.persistent_volume_claim is not None or volume.ephemeral is not None:
            return True
    return False


def named_claims(pod: Pod) -> list[str]:
    sources = (volume.persistent_volume_claim for volume in pod.spec.volumes)
    return [source.claim_name for source in sources if source is not None]


def volume_claims(pod: Pod) -> dict[str, bool]:
    """The names of the pod's PersistentVolumeClaims, and whether each is made for this pod."""
    names: dict[str, bool] = {}
    for volume in pod.spec.volumes:
        if volume.persistent_volume_claim is not None:
            names.setdefault(volume.persistent_volume_claim.claim_name, False)
        elif volume.ephemeral is not None:
            names[f"{pod.name}-{volume.name}"] = True
    return names


def controls(pod: Pod, claim: Object) -> bool:
    owner = claim.controller
    return owner is not None and owner.uid == pod.uid


def tally(counts: Counter[K], key: K, change: int) -> bool:
    """Change a count, dropping it at zero. Return whether the key came or went."""
    before = counts[key]
    counts[key] = before + change
    if not counts[key]:
        del counts[key]
    return not before or key not in counts
