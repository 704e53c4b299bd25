"""Keep each rack within its power supply. A rule across nodes, with state of its own."""

import moorage

WATTS = "example.com/watts"
RACK = "example.com/rack"


class PowerBudget(moorage.PodPlugin):
    reads = moorage.Reads(pod=["annotations"], node=["labels", "pods"])

    def __init__(self, watts_per_rack=10_000):
        self.limit = watts_per_rack
        self.drawn = moorage.NodeCounter()

    def filter(self, pod, nodes):
        everywhere = nodes.all  # the rack's other nodes count, even if they are ruled out
        in_rack = nodes.pick(everywhere.sum_by_label(RACK, everywhere.counts(self.drawn)))
        over = in_rack + watts(pod) > self.limit
        return moorage.Reject(over, "node(s) were in a rack short of power", evictable=True)

    def applies_to(self, pod):
        return watts(pod) > 0

    def pod_added(self, pod, node):
        self.drawn.add(node, watts(pod))

    def pod_removed(self, pod, node):
        self.drawn.add(node, -watts(pod))


def watts(pod):
    text = pod.annotations.get(WATTS, "0")
    return int(text) if text.isdecimal() else 0  # anyone can write anything there
