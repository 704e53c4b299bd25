from collections.abc import Callable
from typing import Any

import numpy as np

from moorage.cluster.columns import Ints, NodeTable
from moorage.cluster.nodes import Nodes
from moorage.framework.args import Strict
from moorage.framework.pod_plugin import PodPlugin, Reads
from moorage.objects.conversion import convert
from moorage.objects.errors import InputError
from moorage.objects.pod import Pod
from moorage.plugins._resources import DEFAULT_RESOURCES, ResourceSpec, RowWise, scored


class Args(Strict, frozen=True):
    resources: tuple[ResourceSpec, ...] = ()


class NodeResourcesBalancedAllocation(PodPlugin, RowWise):
    """Prefers nodes whose resources would be used in equal proportion."""

    reads = Reads(pod=["requests"], node=["allocatable", "requested"], node_local=True)

    def __init__(self, **args: Any) -> None:
        self._resources = convert(args, Args).resources or DEFAULT_RESOURCES
        if any(each.weight > 1 for each in self._resources):
            raise InputError("resources: every weight must be 1")
        if len({each.name for each in self._resources}) < len(self._resources):
            raise InputError("resources: one is listed twice")

    def applies_to(self, pod: Pod) -> bool:
        return any(each.name in pod.requests for each in self._resources)

    def score(self, pod: Pod, nodes: Nodes) -> Ints:
        names = [each.name for each in scored(self._resources, pod.requests)]
        allocatable = [nodes.allocatable(name) for name in names]
        used = [nodes.requested(name) + pod.requests.get(name, 0) for name in names]
        if len(names) == 2 and all(np.count_nonzero(each) == len(each) for each in allocatable):
            first = np.minimum(used[0], allocatable[0]) / allocatable[0]
            second = np.minimum(used[1], allocatable[1]) / allocatable[1]
            deviation = np.abs(first - second) * 0.5
        else:
            deviation = _deviation(np.array(used), np.array(allocatable))
        score: Ints = ((1.0 - deviation) * 100.0).astype(np.int64)
        return score

    def row_score(self, pod: Pod, table: NodeTable) -> Callable[[int], int] | None:
        names = [each.name for each in scored(self._resources, pod.requests)]
        if len(names) != 2:
            return None
        (has_first, used_first), (has_second, used_second) = map(table.cells, names)
        own_first, own_second = (pod.requests.get(name, 0) for name in names)

        def score(row: int) -> int:
            if not (has_first[row] and has_second[row]):
                return 100
            first = (used_first[row] + own_first) / (has_first[row] + 0.0)
            second = (used_second[row] + own_second) / (has_second[row] + 0.0)
            gap = (first if first < 1.0 else 1.0) - (second if second < 1.0 else 1.0)
            return int((1.0 - abs(gap) * 0.5) * 100.0)

        return score


def _deviation(used: Ints, allocatable: Ints) -> Any:
    """Over the resources that each node has. The order of operations decides the last digit."""
    has = allocatable > 0
    count = np.maximum(has.sum(axis=0), 1)
    fractions = np.minimum(used, allocatable) / np.maximum(allocatable, 1)
    mean = sum(fractions) / count
    spread = np.sqrt(sum(has * (fractions - mean) ** 2) / count)
    pair = (fractions.max(axis=0) - np.where(has, fractions, 1).min(axis=0)) / 2
    return np.where(count == 2, pair, spread)
