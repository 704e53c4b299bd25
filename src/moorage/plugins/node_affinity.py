from typing import Any

import numpy as np

from moorage.cluster.columns import Ints, Mask
from moorage.cluster.nodes import Nodes
from moorage.framework.args import Strict
from moorage.framework.pod_plugin import PodPlugin, Reads, Reject
from moorage.objects import affinity
from moorage.objects.conversion import convert
from moorage.objects.errors import InputError
from moorage.objects.pod import Pod
from moorage.plugins._scaling import scale


class Args(Strict, frozen=True):
    added_affinity: affinity.NodeAffinity = affinity.NodeAffinity()


def selected(pod: Pod, nodes: Nodes) -> Mask:
    """The nodes that meet the pod's nodeSelector and required node affinity."""
    mask = nodes.matches(pod.spec.node_selector)
    if pod.node_affinity and pod.node_affinity.required:
        mask &= nodes.matches(pod.node_affinity.required)
    return mask


class NodeAffinity(PodPlugin):
    """Honours nodeSelector and node affinity, the pod's and the profile's."""

    weight = 2
    reads = Reads(pod=["spec.node_selector", "node_affinity"], node=["labels"], node_local=True)

    def __init__(self, **args: Any) -> None:
        added = self._added = convert(args, Args).added_affinity
        terms = [each.preference for each in added.preferred]
        terms += added.required.node_selector_terms if added.required else ()
        if any((t.match_expressions or t.match_fields) and not t.well_formed for t in terms):
            raise InputError("addedAffinity: a term has a wrong operator or number of values")

    def pre_filter(self, pod: Pod) -> Reject | set[str] | None:
        required = pod.node_affinity and pod.node_affinity.required
        if not required or not required.node_selector_terms:
            return None
        names: set[str] = set()
        for term in required.node_selector_terms:
            named = [
                set(field.values)
                for field in term.match_fields
                if field.key == "metadata.name" and field.operator == "In"
            ]
            if not named:
                return None
            names |= set.intersection(*named)
        return names or Reject(True, "pod affinity terms conflict")

    def filter(self, pod: Pod, nodes: Nodes) -> Reject | list[Reject]:
        reason = "node(s) didn't match Pod's node affinity/selector"
        if self._added.required is None:
            return Reject(~selected(pod, nodes), reason)
        allowed = nodes.matches(self._added.required)
        return [
            Reject(~allowed, "node(s) didn't match scheduler-enforced node affinity"),
            Reject(allowed & ~selected(pod, nodes), reason),
        ]

    def score(self, pod: Pod, nodes: Nodes) -> Ints | None:
        terms = self._added.preferred + (pod.node_affinity.preferred if pod.node_affinity else ())
        if not terms:
            return None
        total = np.zeros(len(nodes), np.int64)
        for term in terms:
            total += max(term.weight, 0) * nodes.matches(term.preference)
        return total

    def normalize_score(self, pod: Pod, scores: Ints) -> Ints:
        return scale(scores)
