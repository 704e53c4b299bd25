from moorage.cluster.nodes import Nodes
from moorage.framework.pod_plugin import PodPlugin, Reads, Reject
from moorage.objects import features
from moorage.objects.pod import Pod


class NodeDeclaredFeatures(PodPlugin):
    """Keeps a pod off the nodes whose kubelets do not know a field that it uses."""

    reads = Reads(pod=["spec.features"], node=["labels"], node_local=True)

    def applies_to(self, pod: Pod) -> bool:
        return bool(pod.spec.features)

    def filter(self, pod: Pod, nodes: Nodes) -> Reject:
        has_all = nodes.matches(features.as_labels(pod.spec.features))
        return Reject(~has_all, "node(s) didn't match Pod's required features")
