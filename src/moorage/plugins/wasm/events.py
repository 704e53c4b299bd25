"""The cluster events that a guest's `enqueue` names, as a declaration of what it reads."""

import struct

from moorage.framework.pod_plugin import NODE_FIELDS, Reads
from moorage.objects import storage
from moorage.objects.meta import Object
from moorage.objects.resource_claims import ResourceClaim

_POD, _NODE = 0, 1
_KINDS: dict[int, type[Object]] = {
    2: storage.PersistentVolume,
    3: storage.PersistentVolumeClaim,
    5: ResourceClaim,
    6: storage.StorageClass,
    7: storage.CSINode,
    8: storage.CSIDriver,
    9: storage.CSIStorageCapacity,
}
# By the bit of each kind of update. An added node retries every pod anyway.
_NODE_UPDATES = {
    1 << 2: {"allocatable"},
    1 << 3: {"labels"},
    1 << 4: {"taints", "unschedulable"},
    1 << 5: {"taints"},  # conditions, which reach us as taints
}
_NODE_DELETED = 1 << 1
_EVENT = struct.Struct("<II")


def reads_of(events: bytes, *, follows_pods: bool) -> Reads | None:
    """None, which retries on any change, if it names no event, or a wildcard."""
    fields, kinds = {"pods"} if follows_pods else set(), []
    whole = events[: len(events) - len(events) % _EVENT.size]
    for resource, actions in _EVENT.iter_unpack(whole):
        if resource == _POD:
            fields.add("pods")
        elif resource == _NODE and actions & _NODE_DELETED:
            fields |= NODE_FIELDS - {"pods", "requested"}
        elif resource == _NODE:
            fields.update(*(names for bit, names in _NODE_UPDATES.items() if actions & bit))
        elif resource in _KINDS:
            kinds.append(_KINDS[resource])
        else:
            return None
    # It is shown the whole pod, so no two pods share an answer.
    return Reads(pod=["metadata", "spec"], node=sorted(fields), kinds=kinds) if whole else None
