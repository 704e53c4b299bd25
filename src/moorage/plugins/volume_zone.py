import numpy as np

from moorage.cluster.nodes import Nodes
from moorage.framework.pod_plugin import PodPlugin, Reads, Reject
from moorage.objects.node import ZONE
from moorage.objects.pod import Pod
from moorage.objects.storage import PersistentVolume, PersistentVolumeClaim, StorageClass
from moorage.plugins._claims import has_volume_claims, named_claims

_REGION = "topology.kubernetes.io/region"
# Each label, and the one to read on a node that lacks it.
_LABELS = {
    "failure-domain.beta.kubernetes.io/zone": ZONE,
    "failure-domain.beta.kubernetes.io/region": _REGION,
    ZONE: ZONE,
    _REGION: _REGION,
}


class VolumeZone(PodPlugin):
    """Keeps a pod in the zones and regions that its volumes are labelled with."""

    reads = Reads(
        pod=["namespace", "spec.volumes"],
        node=["labels"],
        kinds=[StorageClass, PersistentVolume, PersistentVolumeClaim],
    )

    applies_to = staticmethod(has_volume_claims)

    def pre_filter(self, pod: Pod) -> Reject | None:
        for name in named_claims(pod):
            if isinstance(problem := self._volume(name, pod.namespace), str):
                return Reject(True, problem)
        return None

    def filter(self, pod: Pod, nodes: Nodes) -> Reject | None:
        volumes = (self._volume(name, pod.namespace) for name in named_claims(pod))
        wanted = [
            (key, values)
            for volume in volumes
            if isinstance(volume, PersistentVolume)
            for key in _LABELS.keys() & volume.labels.keys()
            if all(values := [each.strip() for each in volume.labels[key].split("__")])
        ]
        if not wanted:
            return None
        fits = np.ones(len(nodes), bool)
        for key, values in wanted:
            instead = ~nodes.has_label(key) & nodes.has_label(_LABELS[key], *values)
            fits &= nodes.has_label(key, *values) | instead
        # A node with none of the labels is taken to be in a cluster of one zone.
        labelled = np.logical_or.reduce([nodes.has_label(key) for key in _LABELS])
        return Reject(labelled & ~fits, "node(s) had no available volume zone")

    def _volume(self, name: str, namespace: str) -> PersistentVolume | str | None:
        """The claim's volume, None if that waits for the pod, or else what is wrong."""
        claim = self.cluster.get(PersistentVolumeClaim, name, namespace)
        if claim is None:
            return f'persistentvolumeclaim "{name}" not found'
        if volume := claim.spec.volume_name:
            found = self.cluster.get(PersistentVolume, volume)
            return found or f'persistentvolume "{volume}" not found'
        class_ = self.cluster.get(StorageClass, claim.class_name)
        return None if class_ and class_.delays_binding else "PersistentVolume had no name"
