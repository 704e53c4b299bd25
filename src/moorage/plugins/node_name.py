from moorage.cluster.nodes import Nodes
from moorage.framework.pod_plugin import PodPlugin, Reads, Reject
from moorage.objects.pod import Pod


class NodeName(PodPlugin):
    """Confines a pod to the node that it names."""

    reads = Reads(pod=["spec.node_name"], node_local=True)

    def filter(self, pod: Pod, nodes: Nodes) -> Reject | None:
        if not pod.spec.node_name:
            return None
        named = nodes.has_name([pod.spec.node_name])
        return Reject(~named, "node(s) didn't match the requested node name")
