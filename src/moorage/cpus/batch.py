"""Keeping reclaimed pods from hurting services: their limits, and which must go first."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from moorage.cpus.request import borrowed_amount
from moorage.objects.container import Container
from moorage.objects.quantity import format_amount

CPU_PERIOD_MICROS = 100_000
# The kernel's bounds, and the runtime's for memory.
FEWEST_SHARES, MOST_SHARES = 2, 262144
_LEAST_QUOTA_MICROS, _MOST_QUOTA_MICROS = 1000, 2**44 - 1
_LEAST_MEMORY_BYTES = 6 << 20
# Memory is short below this fraction of a node's, within these bounds.
_SHORT_FRACTION, _SHORT_BOUNDS = 0.025, (256 << 20, 4 << 30)
# Evicting a pod that holds less than this fraction of a node's memory gains nothing.
_WORTH_EVICTING = 0.001


class Limits(NamedTuple):
    """A container's cgroup settings. Zero leaves one as it is."""

    shares: int = 0
    quota_micros: int = 0
    memory_bytes: int = 0


def shares_of(cpu_milli: int) -> int:
    return max(FEWEST_SHARES, min(cpu_milli * 1024 // 1000, MOST_SHARES))


def limits_of(container: Container) -> Limits:
    """What kubelet would set, if it knew the reclaimed resources. A limit that it has set stays."""
    limits, requests = container.resources.limits, container.resources.requests
    cpu_limit, cpu_request = borrowed_amount("cpu", limits), borrowed_amount("cpu", requests)
    quota = 0 if "cpu" in limits else cpu_limit * CPU_PERIOD_MICROS // 1000
    memory = 0 if "memory" in limits else borrowed_amount("memory", requests | limits)
    return Limits(
        (cpu_request or cpu_limit) and shares_of(cpu_request or cpu_limit),
        quota and max(_LEAST_QUOTA_MICROS, min(quota, _MOST_QUOTA_MICROS)),
        memory and max(_LEAST_MEMORY_BYTES, memory),
    )


@dataclass(frozen=True)
class Borrower:
    """A reclaimed pod."""

    uid: str
    requests: Mapping[str, int]
    """Reclaimed millicores of `cpu` and bytes of `memory`."""
    priority: int = 0
    created: float = 0.0
    leaving: bool = False
    evictable: bool = True


class Eviction(NamedTuple):
    """One of `candidates` should go: the first whose disruption budget allows it."""

    rule: str
    reason: str
    candidates: list[str]


@dataclass(frozen=True)
class OfferSettings:
    """By resource: how many times the offer may be requested, and for how long more may be."""

    thresholds: Mapping[str, float] = field(default_factory=dict)
    # Too little CPU hurts only the reclaimed pods, so a burst or a new service is waited out.
    tolerance_seconds: Mapping[str, float] = field(default_factory=lambda: {"cpu": 120.0})


class OfferRule:
    """Finds that reclaimed pods request more than the node now offers."""

    def __init__(self, settings: OfferSettings) -> None:
        self._settings = settings
        self._over_since: dict[str, float] = {}

    def judge(
        self, pods: Sequence[Borrower], offer: Mapping[str, int], now: float
    ) -> Eviction | None:
        earlier, self._over_since = self._over_since, {}
        staying = [pod for pod in pods if not pod.leaving]
        found = None
        for resource in ("cpu", "memory"):
            requested = sum(pod.requests[resource] for pod in staying)
            excess = requested - self._settings.thresholds.get(resource, 1) * offer[resource]
            if excess <= 0:
                continue
            since = self._over_since[resource] = min(now, earlier.get(resource, now))
            candidates = _cheapest_first(staying, resource, excess)
            if candidates and now - since >= self._settings.tolerance_seconds.get(resource, 0):
                asked, offered = (format_amount(resource, n) for n in (requested, offer[resource]))
                reason = f"reclaimed pods request {asked} of {resource}, and the offer is {offered}"
                found = Eviction("offer", reason, candidates)
        return found


def _cheapest_first(pods: Sequence[Borrower], resource: str, excess: float) -> list[str]:
    """Lowest priority; then the smallest that is enough alone, or else the largest; then newest.

    A pod is spared if those of higher priority that must go anyway would free enough without it.
    """

    def rank(pod: Borrower) -> tuple[int, bool, float, float, str]:
        amount = pod.requests[resource]
        return pod.priority, amount < excess, abs(amount - excess), -pod.created, pod.uid

    ranked = sorted((pod for pod in pods if pod.evictable and pod.requests[resource]), key=rank)
    needed, freed = [], 0
    for pod in ranked:
        if freed < excess:
            needed.append(pod)
            freed += pod.requests[resource]
    for pod in needed[::-1]:
        if freed - pod.requests[resource] >= excess:
            needed.remove(pod)
            freed -= pod.requests[resource]
    return list(dict.fromkeys(pod.uid for pod in (*needed, *ranked)))


class Memory(NamedTuple):
    """Of the machine, or of one NUMA node."""

    total_bytes: int
    available_bytes: int

    @property
    def missing_bytes(self) -> int:
        least, most = _SHORT_BOUNDS
        wanted = min(max(least, _SHORT_FRACTION * self.total_bytes), most, self.total_bytes / 10)
        return max(0, math.ceil(wanted) - self.available_bytes)


def relieve_memory(
    node: int | None, memory: Memory, pods: Sequence[Borrower], held: Mapping[str, int]
) -> Eviction | None:
    """`held` is the bytes that each pod has on this NUMA `node`, or with None, on the machine."""
    if memory.missing_bytes <= sum(held.get(pod.uid, 0) for pod in pods if pod.leaving):
        return None
    least = _WORTH_EVICTING * memory.total_bytes
    able = [p for p in pods if p.evictable and not p.leaving and held.get(p.uid, 0) >= least]
    able.sort(key=lambda pod: (pod.priority, -held[pod.uid], pod.uid))
    where = "the node" if node is None else f"NUMA node {node}"
    reason = (
        f"{where} has {memory.available_bytes >> 20}Mi of {memory.total_bytes >> 20}Mi available"
    )
    rule = "memory" if node is None else "numa-memory"
    return Eviction(rule, reason, [pod.uid for pod in able]) if able else None
