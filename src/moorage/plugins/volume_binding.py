from moorage.framework.pod_plugin import PodPlugin, Reads, Reject
from moorage.objects.pod import Pod
from moorage.objects.volume import Volume


class VolumeBinding(PodPlugin):
    """Makes a pod wait if it has a volume that constrains its placement."""

    reads = Reads(pod=["spec.volumes"])

    def applies_to(self, pod: Pod) -> bool:
        return any(volume != Volume(volume.name) for volume in pod.spec.volumes)

    def pre_filter(self, pod: Pod) -> Reject:
        return Reject(True, "spec.volumes has a persistent volume, which Moorage does not model")
