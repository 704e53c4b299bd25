from moorage.framework.pod_plugin import PodPlugin, Reads
from moorage.objects.pod import Pod


class DefaultBinder(PodPlugin):
    """Marks the place among the binders at which the driver posts the Binding itself.

    Only the driver can tell a failed request from one whose answer was lost.
    """

    reads = Reads()

    def bind(self, pod: Pod, node: str) -> bool:
        return False
