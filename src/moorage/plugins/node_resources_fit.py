from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from moorage.cluster.columns import Ints
from moorage.cluster.nodes import Nodes
from moorage.framework.args import Strict
from moorage.framework.pod_plugin import Amounts, OneNode, PodPlugin, Reads, Reject
from moorage.framework.settings import NodeSort
from moorage.objects.conversion import convert
from moorage.objects.errors import InputError
from moorage.objects.pod import Pod
from moorage.objects.size import is_extended
from moorage.plugins._resources import DEFAULT_RESOURCES, ResourceSpec, scored
from moorage.plugins._scaling import Point, curve_of

_SHAPE = "scoringStrategy.requestedToCapacityRatio.shape"


class Ratio(Strict, frozen=True):
    shape: tuple[Point, ...] = ()


class ScoringStrategy(Strict, frozen=True):
    type: Literal["LeastAllocated", "MostAllocated", "RequestedToCapacityRatio"] = "LeastAllocated"
    resources: tuple[ResourceSpec, ...] = ()
    requested_to_capacity_ratio: Ratio = Ratio()


class Args(Strict, frozen=True):
    ignored_resources: frozenset[str] = frozenset()
    ignored_resource_groups: frozenset[str] = frozenset()
    scoring_strategy: ScoringStrategy = ScoringStrategy()


class NodeResourcesFit(PodPlugin):
    """Keeps nodes from being overfilled, and scores them by how full they would be."""

    reads = Reads(pod=["requests"], node=["allocatable", "requested"], node_local=True)

    def __init__(self, **args: Any) -> None:
        self._args = convert(args, Args)
        if any("/" in group for group in self._args.ignored_resource_groups):
            raise InputError("ignoredResourceGroups: a group is a domain, with no '/' in it")
        self.sort_nodes(None)

    def sort_nodes(self, policy: NodeSort | None) -> None:
        """Score as a queue configuration's node sort policy says, or with None as configured."""
        strategy = _strategy_for(policy) if policy else self._args.scoring_strategy
        self._resources = strategy.resources or DEFAULT_RESOURCES
        self._most = strategy.type == "MostAllocated"
        self._curve = None
        if strategy.type == "RequestedToCapacityRatio":
            self._curve = curve_of(strategy.requested_to_capacity_ratio.shape, _SHAPE)

    def ignores(self, resource: str) -> bool:
        args = self._args
        return is_extended(resource) and (
            resource in args.ignored_resources
            or resource.partition("/")[0] in args.ignored_resource_groups
        )

    def room_needed(self, pod: Pod) -> dict[str, int]:
        return {"pods": 1} | {name: n for name, n in pod.requests.items() if not self.ignores(name)}

    def filter(self, pod: Pod, nodes: Nodes) -> list[Reject]:
        rejects = [
            Reject(nodes.requested("pods") >= nodes.allocatable("pods"), "Too many pods", True)
        ]
        for name, amount in pod.requests.items():
            if "/" not in name or not self.ignores(name):
                spare = nodes.allocatable(name) - amount
                short = nodes.requested(name) > spare
                if np.count_nonzero(short):
                    rejects.append(Reject(short, f"Insufficient {name}", spare >= 0))
        return rejects

    def score(self, pod: Pod, nodes: Nodes) -> Ints | int:
        requests = pod.size.scored
        total: Any = 0
        weights: Any = 0
        for resource in scored(self._resources, requests):
            name, weight = resource.name, resource.weight or 1
            own = requests.get(name, 0)
            allocatable = nodes.allocatable(name)
            used = np.minimum(nodes.requested(name, non_zero=True) + own, allocatable)
            part = used if self._most or self._curve is not None else allocatable - used
            counted: Any = True
            if np.count_nonzero(allocatable) < len(allocatable):
                counted, allocatable = allocatable > 0, np.maximum(allocatable, 1)
            score = part * 100 // allocatable
            if self._curve is not None:
                score = self._curve[score] * counted
                counted = score > 0
            total += score if weight == 1 else score * weight
            weights += counted * weight
        weights = weights or 1 if isinstance(weights, int) else np.maximum(weights, 1)
        if self._curve is not None:  # this strategy rounds, where the others truncate
            total, weights = 2 * total + weights, 2 * weights
        return total // weights  # type: ignore[no-any-return]

    def one_node(self, pod: Pod, amounts: Amounts) -> OneNode:
        return self._row_filter(pod, amounts), self._row_score(pod, amounts)

    def _row_filter(self, pod: Pod, amounts: Amounts) -> Callable[[int], bool]:
        needs = [(*amounts(name), amount) for name, amount in self.room_needed(pod).items()]

        def rejects(row: int) -> bool:
            for allocatable, requested, amount in needs:
                if requested[row] + amount > allocatable[row]:
                    return True
            return False

        return rejects

    def _row_score(self, pod: Pod, amounts: Amounts) -> Callable[[int], int] | None:
        requests, most = pod.size.scored, self._most
        parts = [
            (*amounts(each.name, non_zero=True), requests.get(each.name, 0), each.weight or 1)
            for each in scored(self._resources, requests)
        ]

        def score(row: int) -> int:
            total = weights = 0
            for allocatable, requested, own, weight in parts:
                if whole := allocatable[row]:
                    left = whole - requested[row] - own
                    left = left if left > 0 else 0
                    total += (whole - left if most else left) * 100 // whole * weight
                    weights += weight
            return total // (weights or 1)

        return score if self._curve is None else None


def _strategy_for(policy: NodeSort) -> ScoringStrategy:
    heaviest = max(policy.weights.values(), default=0)
    resources = tuple(
        ResourceSpec(name, max(1, round(100 * weight / heaviest)))
        for name, weight in policy.weights.items()
        if weight > 0
    )
    packing = policy.type == "binpacking"
    return ScoringStrategy("MostAllocated" if packing else "LeastAllocated", resources)
