"""Measuring how full the pool is, and how full it may be for each priority."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from moorage.routing.config import Positive, PositiveReal, Real, Seconds, Section, Share
from moorage.routing.endpoint import Endpoint
from moorage.routing.plugins.base import BuiltIn, Siblings
from moorage.routing.plugins.labels import ROLE_LABEL, serves_stage
from moorage.routing.request import Request

_Usage = Annotated[float, msgspec.Meta(gt=0, le=1)]


class Detector(BuiltIn):
    def fullness(self, endpoints: Sequence[Endpoint]) -> float:
        """1 at capacity, and possibly more. There is at least one endpoint."""
        raise NotImplementedError

    def saturation(self, endpoints: Sequence[Endpoint]) -> float:
        """1 for an empty pool; with prefill and decode roles, that of the fuller stage."""
        if not endpoints:
            return 1.0
        stages: list[Sequence[Endpoint]] = []
        if any(ROLE_LABEL in each.labels for each in endpoints):
            for stage in ("prefill", "decode"):
                stages.append([each for each in endpoints if serves_stage(each, stage)])
        return max(map(self.fullness, list(filter(None, stages)) or [endpoints]))


class _Thresholds(Section, frozen=True):
    queue_depth_threshold: Positive = 5
    kv_cache_util_threshold: _Usage = 0.8

    def fullness(self, endpoints: Sequence[Endpoint]) -> float:
        queue, usage = self.queue_depth_threshold, self.kv_cache_util_threshold
        ratios = [max(each.waiting / queue, each.kv_usage / usage) for each in endpoints]
        return sum(ratios) / len(ratios)


class _Utilization(_Thresholds, frozen=True):
    metrics_staleness_threshold: Seconds | None = None
    headroom: Real = 0


class UtilizationDetector(Detector):
    """An endpoint without fresh metrics is judged by local counts, not taken to be full."""

    name = "utilization-detector"
    parameters: _Utilization

    def fullness(self, endpoints: Sequence[Endpoint]) -> float:
        return self.parameters.fullness(endpoints)

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        given = self.parameters
        queue = given.queue_depth_threshold * (1 + given.headroom)
        usage = given.kv_cache_util_threshold * (1 + given.headroom)
        kept = [each for each in endpoints if each.waiting <= queue and each.kv_usage <= usage]
        return kept or endpoints


class _Concurrency(Section, frozen=True):
    concurrency_mode: Literal["requests", "tokens", "hybrid"] = "requests"
    max_concurrency: Positive = 100
    max_token_concurrency: Positive = 1_000_000
    headroom: Real = 0


class ConcurrencyDetector(Detector):
    name = "concurrency-detector"
    parameters: _Concurrency

    def fullness(self, endpoints: Sequence[Endpoint]) -> float:
        return sum(map(self._ratio, endpoints)) / len(endpoints)

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        return [each for each in endpoints if self._ratio(each) < 1 + self.parameters.headroom]

    def _ratio(self, endpoint: Endpoint) -> float:
        given = self.parameters
        requests = endpoint.in_flight / given.max_concurrency
        tokens = endpoint.in_flight_tokens / given.max_token_concurrency
        if given.concurrency_mode == "hybrid":
            return max(requests, tokens)
        return tokens if given.concurrency_mode == "tokens" else requests


class _Probabilistic(_Thresholds, frozen=True):
    k: PositiveReal = 300
    power: Annotated[float, msgspec.Meta(gt=0, le=20)] = 5


class ProbabilisticAdmitter(BuiltIn):
    """Sheds a growing share of the sheddable requests as the pool fills."""

    name = "probabilistic-admitter"
    parameters: _Probabilistic

    def admits(self, request: Request, endpoints: Sequence[Endpoint]) -> bool:
        if request.priority >= 0:
            return True
        given = self.parameters
        return request.random.random() >= given.k * math.pow(given.fullness(endpoints), given.power)


class UsageLimit(BuiltIn):
    def is_open(self, rank: int, priorities: Sequence[int], saturation: float) -> bool:
        """Whether the band `priorities[rank]` may send a request. The highest comes first."""
        raise NotImplementedError


class _Static(Section, frozen=True):
    threshold: PositiveReal = 1


class StaticUsageLimit(UsageLimit):
    name = "static-usage-limit-policy"
    parameters: _Static

    def is_open(self, rank: int, priorities: Sequence[int], saturation: float) -> bool:
        return saturation < self.parameters.threshold


class _Holdback(Section, frozen=True):
    min_ceiling: Share
    max_ceiling: Share = 1
    shape: Literal["linear"] = "linear"
    domain: Literal["rank", "value"] = "rank"

    def __post_init__(self) -> None:
        if self.min_ceiling > self.max_ceiling:
            raise ValueError("minCeiling is above maxCeiling")


class PriorityHoldback(UsageLimit):
    """The lower the band, the lower its ceiling."""

    name = "priority-holdback-policy"
    parameters: _Holdback

    def is_open(self, rank: int, priorities: Sequence[int], saturation: float) -> bool:
        given = self.parameters
        depth = 0.0
        if rank and given.domain == "rank":
            depth = rank / (len(priorities) - 1)
        elif rank:
            depth = (priorities[0] - priorities[rank]) / (priorities[0] - priorities[-1])
        return saturation < given.max_ceiling - depth * (given.max_ceiling - given.min_ceiling)


class SoftReflectiveCeiling(UsageLimit):
    """Above its ceiling, which falls as the pool fills, a band still gets a share of the turns."""

    name = "soft-reflective-ceiling-policy"

    def link(self, siblings: Siblings) -> None:
        self._calls: Counter[int] = Counter()

    def is_open(self, rank: int, priorities: Sequence[int], saturation: float) -> bool:
        if saturation >= 1:
            return False
        if not rank or saturation < 1 - rank * saturation / (len(priorities) - 1):
            return True
        self._calls[rank] += 1
        return self._calls[rank] % max(round(saturation / (1 - saturation)), 1) == 0


class SheddableEviction(BuiltIn):
    """Accepted for files that name it: only sheddable requests are ever evicted."""

    name = "sheddable-eviction-filter"


class EvictionOrder(BuiltIn):
    """Accepted for files that name it: the lowest priority goes first, and of those the newest."""

    name = "priority-then-time-eviction-order-policy"
