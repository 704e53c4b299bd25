"""Teams do not share nodes. Written one node at a time, without arrays."""

import moorage


class OneTeamPerNode(moorage.PodPlugin):
    reads = moorage.Reads(pod=["labels"], node=["pods"], node_local=True)

    def applies_to(self, pod):
        return "team" in pod.labels

    def filter_node(self, pod, node):
        if teams_on(node) - {pod.labels["team"]}:
            return moorage.Reject(True, "node(s) belonged to another team", evictable=True)
        return None

    def score_node(self, pod, node):
        return 100 if teams_on(node) else 0  # leave empty nodes for other teams


def teams_on(node):
    return {each.labels["team"] for each in node.pods if "team" in each.labels}
