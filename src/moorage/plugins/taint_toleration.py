from moorage.cluster.columns import Ints, Mask
from moorage.cluster.nodes import Nodes
from moorage.framework.pod_plugin import PodPlugin, Reads, Reject
from moorage.objects.pod import Pod
from moorage.plugins._scaling import scale


def repelled(pod: Pod, nodes: Nodes) -> Mask:
    """The nodes with a hard taint that the pod does not tolerate."""
    return nodes.map_taints(
        lambda taints: any(
            taint.effect in ("NoSchedule", "NoExecute") and not pod.tolerates(taint)
            for taint in taints
        )
    )


class TaintToleration(PodPlugin):
    """Honours hard taints, and prefers nodes with fewer soft ones."""

    weight = 3
    reads = Reads(pod=["spec.tolerations"], node=["taints"], node_local=True)

    def filter(self, pod: Pod, nodes: Nodes) -> Reject:
        return Reject(repelled(pod, nodes), "node(s) had untolerated taint(s)")

    def score(self, pod: Pod, nodes: Nodes) -> Ints:
        return nodes.map_taints(
            lambda taints: sum(
                taint.effect == "PreferNoSchedule" and not pod.tolerates(taint) for taint in taints
            )
        )

    def normalize_score(self, pod: Pod, scores: Ints) -> Ints:
        return 100 - scale(scores)
