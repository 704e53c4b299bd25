"""Scoring a node's NUMA zones, with the strategies of the NodeResourceTopologyMatch plugin."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from moorage.cpus.zones import Amounts, Demand, Free, Zones

StrategyName = Literal["LeastNUMANodes", "LeastAllocated", "MostAllocated", "BalancedAllocation"]


@dataclass(frozen=True)
class Strategy:
    name: StrategyName = "LeastNUMANodes"
    weights: Mapping[str, int] = field(default_factory=dict)

    def score(self, zones: Zones, free: Free, demand: Demand, widest: tuple[int, ...]) -> int:
        """From 0 to 100, for a pod that finds `free` and spreads at most over `widest`."""
        if not demand:
            return 100
        if self.name == "LeastNUMANodes":
            step = 100 // zones.max_zones
            return 100 - len(widest) * step + (step // 2 if zones.is_closest(widest) else 0)
        by_zone = [
            dict(zip(zones.resources, each, strict=True)) for each in zip(*free, strict=True)
        ]
        lowest = (
            min(filter(None, (self._of_zone(zone, amounts) for zone in by_zone)), default=0)
            for _, amounts in demand
        )
        return sum(lowest) // len(demand)

    def _of_zone(self, free: Mapping[str, int], amounts: Amounts) -> int:
        if any(amount > free[name] for name, amount in amounts):
            return 0
        if self.name == "BalancedAllocation":
            fractions = [amount / free[name] for name, amount in amounts]
            mean = sum(fractions) / len(fractions)
            variance = sum((each - mean) ** 2 for each in fractions) / max(1, len(fractions) - 1)
            return int(100 * (1 - variance))
        total = weights = 0
        for name, amount in amounts:
            part = amount if self.name == "MostAllocated" else free[name] - amount
            weight = self.weights.get(name) or 1
            total += 100 * part // free[name] * weight
            weights += weight
        return total // weights
