"""NUMA zones known only by their amounts, as other exporters publish them.

This predicts kubelet's topology manager over CPUs, memory and devices together.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from operator import sub

from moorage.cpus.hints import TopologyPolicy, TopologyScope, fewest_covering
from moorage.cpus.request import Kind, containers_of, is_guaranteed
from moorage.cpus.take import MAX_EXHAUSTIVE_NODES
from moorage.objects.container import peak
from moorage.objects.pod import Pod
from moorage.objects.quantity import parse_amount
from moorage.objects.topology import NodeResourceTopology, Zone

Amounts = tuple[tuple[str, int], ...]
"""Resources in order of name: millicores of cpu, and whole units of the rest."""
Demand = tuple[tuple[Kind, Amounts], ...]
"""What each container of a pod needs aligned, in starting order."""
Free = tuple[tuple[int, ...], ...]
"""For each of `Zones.resources`, the amount in each zone."""

_MAX_ZONES = 64
_MAX_SETS_TRIED = 2**MAX_EXHAUSTIVE_NODES
_MAX_ORDERS_TRIED = 500
_OLD_POLICY_NAMES = {
    "SingleNUMANode": TopologyPolicy.SINGLE_NUMA_NODE,
    "Restricted": TopologyPolicy.RESTRICTED,
    "BestEffort": TopologyPolicy.BEST_EFFORT,
}


def demand_of(pod: Pod) -> Demand:
    """kubelet aligns devices for any pod, but whole CPUs and memory only for a Guaranteed one."""
    guaranteed = is_guaranteed(pod)
    demand = []
    for container, kind in containers_of(pod):
        quantities = container.resources.limits | container.resources.requests
        amounts = {name: parse_amount(name, quantities[name]) for name in sorted(quantities)}
        if amounts.get("cpu", 0) % 1000:
            del amounts["cpu"]
        aligned = ((name, n) for name, n in amounts.items() if n and (guaranteed or "/" in name))
        demand.append((kind, tuple(aligned)))
    return tuple(demand)


def whole_pod(demand: Demand) -> Amounts:
    total = peak(
        (dict(amounts) for kind, amounts in demand if kind is Kind.APP),
        ((dict(amounts), kind is Kind.SIDECAR) for kind, amounts in demand if kind is not Kind.APP),
    )
    return tuple(sorted(total.items()))


@dataclass(frozen=True)
class Placement:
    free: Free
    """What is left afterwards."""
    widest: tuple[int, ...]
    """The largest set of zones that any container needed."""


@dataclass(frozen=True)
class Zones:
    policy: TopologyPolicy
    scope: TopologyScope
    resources: tuple[str, ...]
    capacity: Free
    available: Free
    distances: tuple[tuple[int, ...], ...]
    max_zones: int = MAX_EXHAUSTIVE_NODES

    @property
    def strict(self) -> bool:
        return self.policy in (TopologyPolicy.RESTRICTED, TopologyPolicy.SINGLE_NUMA_NODE)

    def listed(self, demand: Demand) -> Demand:
        """`demand` as this node judges it: by its scope, and only what some zone has."""
        if self.scope is TopologyScope.POD:
            demand = ((Kind.APP, whole_pod(demand)),)
        listed = ((k, tuple(e for e in amounts if e[0] in self.resources)) for k, amounts in demand)
        return tuple((kind, amounts) for kind, amounts in listed if amounts)

    def place(self, free: Free, demand: Demand) -> Placement | None:
        """Each container of a `listed` demand takes the first set of zones that fits it.

        kubelet keeps an init container's CPUs and devices for the pod. A later container that
        wants any must be where those are, even if it then does not fit.
        """
        widest: tuple[int, ...] = ()
        kept = {r: (0,) * len(row) for r, row in enumerate(free) if _is_kept(self.resources[r])}
        for kind, amounts in demand:
            wanted = {self.resources.index(name): amount for name, amount in amounts}
            tied = {z for r in wanted if r in kept for z, amount in enumerate(kept[r]) if amount}
            zones = next((each for each in self._fitting(free, wanted) if tied <= set(each)), None)
            if zones is None:
                return None
            widest = max(widest, zones, key=len)
            after = tuple(_less(row, zones, wanted.get(r, 0)) for r, row in enumerate(free))
            for r, row in kept.items():
                taken = map(sub, free[r], after[r])
                kept[r] = tuple(map(max if kind is Kind.INIT else _left, row, taken))
            free = free if kind is Kind.INIT else after
        for r, row in kept.items():
            free = (*free[:r], tuple(map(sub, free[r], row)), *free[r + 1 :])
        return Placement(free, widest)

    def fits_in_any_order(self, demands: Sequence[Demand]) -> bool:
        """Whether kubelet admits all these pods, whichever it sees first. False if in doubt."""
        if self._fit_despite_each_other(demands):
            return True
        start = (self.available, tuple(sorted(demands)))
        seen, unexplored = {start}, [start]
        while unexplored:
            free, waiting = unexplored.pop()
            for demand in set(waiting):
                placement = self.place(free, demand)
                if placement is None or len(seen) > _MAX_ORDERS_TRIED:
                    return False
                index = waiting.index(demand)
                after = (placement.free, waiting[:index] + waiting[index + 1 :])
                if after not in seen:
                    seen.add(after)
                    unexplored.append(after)
        return True

    def _fit_despite_each_other(self, demands: Sequence[Demand]) -> bool:
        """Whether each pod fits even with all the others taken out of every zone."""
        # Where a pod's first container lands decides where the others may, so fewer free CPUs
        # can be better for it. Such a pod is safe only if every order has been tried.
        if any(kind is Kind.INIT for demand in demands for kind, _ in demand):
            return False
        sizes = [dict(whole_pod(demand)) for demand in demands]
        totals = [sum(size.get(name, 0) for size in sizes) for name in self.resources]
        for demand, size in zip(demands, sizes, strict=True):
            rows = zip(self.resources, totals, self.available, strict=True)
            free = tuple(
                tuple(max(0, amount - total + size.get(name, 0)) for amount in row)
                for name, total, row in rows
            )
            if self.place(free, demand) is None:
                return False
        return True

    def _fitting(self, free: Free, wanted: Mapping[int, int]) -> Iterator[tuple[int, ...]]:
        count = len(self.distances)
        sizes: Sequence[int] = range(1, count + 1)
        if self.policy is TopologyPolicy.SINGLE_NUMA_NODE:
            sizes = [1]
        elif self.policy is TopologyPolicy.RESTRICTED:
            # A merged hint is preferred only if every resource prefers the very same set.
            ideal = {fewest_covering(self.capacity[r], amount) for r, amount in wanted.items()}
            sizes = [size for size in ideal if size and len(ideal) == 1]
        for size in sizes:
            sets = islice(combinations(range(count), size), _MAX_SETS_TRIED)
            for zones in sorted(sets, key=lambda zones: zones[::-1]):
                if all(sum(free[r][z] for z in zones) >= amount for r, amount in wanted.items()):
                    yield zones

    def is_closest(self, zones: tuple[int, ...]) -> bool:
        def spread(among: tuple[int, ...]) -> int:
            return sum(self.distances[one][other] for one in among for other in among)

        others = islice(combinations(range(len(self.distances)), len(zones)), _MAX_SETS_TRIED)
        return len(zones) < 2 or spread(zones) <= min(map(spread, others))


def _is_kept(resource: str) -> bool:
    return resource == "cpu" or "/" in resource


def _left(kept: int, taken: int) -> int:
    return max(0, kept - taken)


def _less(row: tuple[int, ...], zones: tuple[int, ...], amount: int) -> tuple[int, ...]:
    left = list(row)
    for zone in zones:
        taken = min(left[zone], amount)
        left[zone] -= taken
        amount -= taken
    return tuple(left)


def read_zones(published: NodeResourceTopology) -> Zones:
    """Raises ValueError if a quantity or a setting is malformed."""
    zones = sorted((zone for zone in published.zones if zone.type == "Node"), key=_number)
    if len(zones) > _MAX_ZONES:
        raise ValueError(f"it has {len(zones)} NUMA zones, and the limit is {_MAX_ZONES}")
    listed = [{each.name: each for each in zone.resources} for zone in zones]
    resources = tuple(sorted({name for zone in listed for name in zone}))

    def table(field: str) -> Free:
        return tuple(
            tuple(max(0, parse_amount(name, getattr(zone.get(name), field, 0))) for zone in listed)
            for name in resources
        )

    costs = [{cost.name: cost.value for cost in zone.costs} for zone in zones]
    old = next(iter(published.topology_policies), "")
    policy = next((p for name, p in _OLD_POLICY_NAMES.items() if old.startswith(name)), "none")
    scope = "pod" if old.endswith("PodLevel") else "container"
    most = published.attribute("topologyManagerMaxNUMANodes")
    return Zones(
        TopologyPolicy(published.attribute("topologyManagerPolicy") or policy),
        TopologyScope(published.attribute("topologyManagerScope") or scope),
        resources,
        table("capacity"),
        table("available"),
        tuple(tuple(row.get(zone.name, 0) for zone in zones) for row in costs),
        max(len(zones), 1, int(most) if re.fullmatch("[0-9]{1,3}", most) else MAX_EXHAUSTIVE_NODES),
    )


def memory_by_node(published: NodeResourceTopology) -> dict[int, int]:
    """The capacity of the zones that are named as our agent names them. Raises ValueError."""
    return {
        int(match[1]): parse_amount("memory", resource.capacity)
        for zone in published.zones
        if (match := re.fullmatch("node-([0-9]{1,9})", zone.name))
        for resource in zone.resources
        if resource.name == "memory"
    }


def _number(zone: Zone) -> tuple[int, str]:
    """`node-2` comes before `node-10`."""
    return len(zone.name), zone.name
