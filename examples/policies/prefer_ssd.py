"""Databases need a node with an SSD. Other pods would like one."""

import moorage


class PreferSsd(moorage.PodPlugin):
    reads = moorage.Reads(pod=["labels"], node=["labels"], node_local=True)

    def filter(self, pod, nodes):
        if pod.labels.get("tier") == "database":
            return moorage.Reject(~nodes.has_label("disk", "ssd"), "node(s) had no SSD")
        return None

    def score(self, pod, nodes):
        return 100 * nodes.has_label("disk", "ssd")
