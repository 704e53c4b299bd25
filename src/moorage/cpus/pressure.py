"""The dynamic policy's two rules for evicting pods under CPU pressure."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class LoadSettings:
    period_seconds: float = 30.0
    ring_size: int = 10
    cool_down_seconds: float = 300.0
    upper_bound_ratio: float = 1.8
    met_fraction: float = 0.8
    lower_bound_ratio: float = 1.0
    skipped_pools: Collection[str] = ()


@dataclass(frozen=True)
class PoolLoad:
    size: int
    loads: Mapping[str, float]
    """The one-minute load of each member pod, by UID."""


@dataclass(frozen=True)
class LoadVerdict:
    overloaded_pools: list[str]
    evictions: dict[str, str]
    """The reason, by pod UID."""


class LoadRule:
    """Finds shared pools whose load has stayed above their size."""

    def __init__(self, settings: LoadSettings) -> None:
        self.settings = settings
        self._rings: dict[str, deque[PoolLoad]] = {}
        self._quiet_until = -math.inf

    def sample(
        self, pools: Mapping[str, PoolLoad], evictable: Collection[str], now: float
    ) -> LoadVerdict:
        settings = self.settings
        self._rings = {n: self._rings.get(n, deque(maxlen=settings.ring_size)) for n in pools}
        for name, pool in pools.items():
            self._rings[name].append(pool)
        evictions: dict[str, str] = {}
        for name in sorted(pools) if now >= self._quiet_until else ():
            if self._met(name, settings.upper_bound_ratio):
                evictions |= self._victims(name, evictable)
        if evictions:
            self._quiet_until = now + settings.cool_down_seconds
        soft = min(settings.lower_bound_ratio, settings.upper_bound_ratio)
        return LoadVerdict([name for name in sorted(pools) if self._met(name, soft)], evictions)

    def _met(self, name: str, ratio: float) -> bool:
        over = sum(sum(each.loads.values()) > ratio * each.size for each in self._rings[name])
        return over / self.settings.ring_size >= self.settings.met_fraction

    def _victims(self, name: str, evictable: Collection[str]) -> dict[str, str]:
        """The heaviest pods, as many as bring the pool under its bound; none if none would."""
        latest = self._rings[name][-1]
        history: dict[str, float] = defaultdict(float)
        for sample in self._rings[name]:
            for uid, load in sample.loads.items():
                history[uid] += load
        total = sum(latest.loads.values())
        reason = f"the load of pool {name} is {total:.1f} on {latest.size} CPUs"
        bound = self.settings.upper_bound_ratio * latest.size
        victims = {}
        for uid in sorted(latest.loads, key=lambda uid: (-history[uid], uid)):
            if total > bound and uid in evictable:
                victims[uid] = reason
                total -= latest.loads[uid]
        return victims if total <= bound else {}


@dataclass(frozen=True)
class SuppressionSettings:
    max_tolerance_rate: float = 5.0
    min_tolerance_seconds: float = 300.0


@dataclass(frozen=True)
class ReclaimedPod:
    uid: str
    cpu_milli: int
    priority: int
    tolerance: str
    """Its `suppression_tolerance_rate`."""


class SuppressionRule:
    """Finds reclaimed pods that have been squeezed for longer than they tolerate."""

    def __init__(self, settings: SuppressionSettings) -> None:
        self._settings = settings
        self._suppressed_since: dict[str, float] = {}

    def judge(self, pods: Sequence[ReclaimedPod], pool_size: int, now: float) -> dict[str, str]:
        """The reason for each eviction, by pod UID."""
        earlier, self._suppressed_since = self._suppressed_since, {}
        total_milli = sum(pod.cpu_milli for pod in pods)
        evictions = {}
        for pod in (
            sorted(pods, key=lambda p: (-p.cpu_milli, p.priority, p.uid)) if pool_size else ()
        ):
            rate, tolerance = total_milli / 1000 / pool_size, self._tolerance(pod)
            if rate <= tolerance:
                continue
            since = self._suppressed_since[pod.uid] = earlier.get(pod.uid, now)
            if now - since > self._settings.min_tolerance_seconds:
                evictions[pod.uid] = (
                    f"reclaimed pods request {rate:.1f} times their pool, "
                    f"and this one tolerates {tolerance:g}"
                )
                total_milli -= pod.cpu_milli
        return evictions

    def _tolerance(self, pod: ReclaimedPod) -> float:
        most = self._settings.max_tolerance_rate
        try:
            rate = float(pod.tolerance)
        except ValueError:
            return most
        return rate if 0 < rate < most else most
