from moorage.cluster.nodes import Nodes
from moorage.framework.pod_plugin import PodPlugin, Reads, Reject
from moorage.objects.node import Taint
from moorage.objects.pod import Pod

_CORDON = Taint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")


class NodeUnschedulable(PodPlugin):
    """Keeps pods off cordoned nodes."""

    reads = Reads(pod=["spec.tolerations"], node=["unschedulable"], node_local=True)

    def filter(self, pod: Pod, nodes: Nodes) -> Reject | None:
        if pod.tolerates(_CORDON):
            return None
        return Reject(nodes.unschedulable, "node(s) were unschedulable")
