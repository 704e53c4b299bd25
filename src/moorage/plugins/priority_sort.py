from moorage.framework.pod_plugin import PodPlugin, Reads
from moorage.objects.pod import Pod


class PrioritySort(PodPlugin):
    """Higher priority first."""

    reads = Reads(pod=["priority"])

    def sort_key(self, pod: Pod) -> int:
        return -pod.priority
