"""Scorers and filters that look at load."""

import operator
from collections.abc import Callable, Sequence
from typing import Literal

from moorage.routing.config import Count, Positive, Real, Section, Share
from moorage.routing.endpoint import Endpoint
from moorage.routing.plugins.base import BuiltIn, lower_is_better
from moorage.routing.plugins.original import has_room_for_adapter
from moorage.routing.request import Request


class QueueScorer(BuiltIn):
    name = "queue-scorer"

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        return lower_is_better([each.waiting for each in endpoints])


class RunningRequestsScorer(BuiltIn):
    name = "running-requests-size-scorer"

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        return lower_is_better([each.running for each in endpoints])


class KvCacheScorer(BuiltIn):
    name = "kv-cache-utilization-scorer"

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        return [1 - each.kv_usage for each in endpoints]


class LoraAffinityScorer(BuiltIn):
    name = "lora-affinity-scorer"

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        return [self._score(request.target_model, each) for each in endpoints]

    @staticmethod
    def _score(adapter: str, endpoint: Endpoint) -> float:
        if adapter in endpoint.active_adapters:
            return 1.0
        if has_room_for_adapter(endpoint):
            return 0.8
        return 0.6 if adapter in endpoint.waiting_adapters else 0.0


class _LoadAware(Section, frozen=True):
    threshold: Positive = 128


class LoadAwareScorer(BuiltIn):
    name = "load-aware-scorer"
    parameters: _LoadAware

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        limit = self.parameters.threshold
        return [0.5 * (1 - min(each.waiting, limit) / limit) for each in endpoints]


class _ActiveRequest(Section, frozen=True):
    idle_threshold: Count = 0
    max_busy_score: Share = 1.0
    request_timeout: str = ""  # a request counts for as long as it lasts


class ActiveRequestScorer(BuiltIn):
    name = "active-request-scorer"
    parameters: _ActiveRequest

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        idle, busy = self.parameters.idle_threshold, self.parameters.max_busy_score
        most = max(each.in_flight for each in endpoints)
        return [
            1.0 if each.in_flight <= idle else busy * (most - each.in_flight) / most
            for each in endpoints
        ]


class _TokenLoad(Section, frozen=True):
    queue_threshold_tokens: Positive = 4_194_304


class TokenLoadScorer(BuiltIn):
    name = "token-load-scorer"
    parameters: _TokenLoad

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        limit, cached = self.parameters.queue_threshold_tokens, request.cached_tokens
        return [
            1 - min(1.0, (each.in_flight_tokens + request.prompt_tokens - cached[each]) / limit)
            for each in endpoints
        ]


class _InflightLoad(Section, frozen=True):
    add_estimated_output_tokens: bool = False
    output_ratio: Real = 1.5
    max_estimated_output_tokens: Count | None = None
    prefix_match_info_producer_name: str = ""


class InflightLoadProducer(BuiltIn):
    """Load in flight is always counted. This says whether the expected output counts too."""

    name = "inflight-load-producer"
    parameters: _InflightLoad

    def output_tokens(self, request: Request) -> int:
        if not self.parameters.add_estimated_output_tokens:
            return 0
        estimate = round(request.prompt_tokens * self.parameters.output_ratio)
        limits = estimate, request.max_tokens, self.parameters.max_estimated_output_tokens
        return min(limit for limit in limits if limit is not None)


_METRICS: dict[str, Callable[[Endpoint], float]] = {
    "active-requests": operator.attrgetter("in_flight"),
    "running-requests": operator.attrgetter("running"),
    "waiting-queue": operator.attrgetter("waiting"),
    "kv-cache-utilization": operator.attrgetter("kv_usage"),
}


class _Condition(Section, frozen=True):
    metric: str
    max_value: Real

    def __post_init__(self) -> None:
        if self.metric not in _METRICS:
            raise ValueError(f"{self.metric!r} is not a metric; use one of {', '.join(_METRICS)}")


class _Utilization(Section, frozen=True):
    conditions: tuple[_Condition, ...]
    fallback_on_empty: bool = False


class UtilizationFilter(BuiltIn):
    name = "utilization-filter"
    parameters: _Utilization

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        kept = endpoints
        for condition in self.parameters.conditions:
            read = _METRICS[condition.metric]
            kept = [each for each in kept if read(each) <= condition.max_value]
        return endpoints if not kept and self.parameters.fallback_on_empty else kept


class _Range(Section, frozen=True):
    min: float
    max: float

    def __post_init__(self) -> None:
        if not self.min < self.max:
            raise ValueError("min must be below max")


class _Normalization(Section, frozen=True):
    adaptive_range: Section | None = None
    fixed_range: _Range | None = None


class _Linear(Section, frozen=True):
    type: Literal["linear_lower_is_better", "linear_higher_is_better"]
    normalization: _Normalization = _Normalization()


class _AttributeScore(Section, frozen=True):
    attribute_key: str
    algorithm: _Linear
    producer: str = ""


class AttributeScorer(BuiltIn):
    name = "endpoint-attribute-scorer"
    parameters: _AttributeScore

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        algorithm = self.parameters.algorithm
        values = [each.attributes.get(self.parameters.attribute_key) for each in endpoints]
        known = [value for value in values if value is not None] or [0.0]
        fixed = algorithm.normalization.fixed_range
        low, high = (fixed.min, fixed.max) if fixed else (min(known), max(known))

        def scale(value: float) -> float:
            if high == low:
                return 1.0
            share = min(max((value - low) / (high - low), 0.0), 1.0)
            return 1 - share if algorithm.type == "linear_lower_is_better" else share

        return [0.0 if value is None else scale(value) for value in values]


_OPERATORS = {
    "LessThan": operator.lt,
    "LessThanOrEqual": operator.le,
    "GreaterThan": operator.gt,
    "GreaterThanOrEqual": operator.ge,
    "Equal": operator.eq,
    "NotEqual": operator.ne,
}


class _Threshold(Section, frozen=True):
    operator: str
    value: float

    def __post_init__(self) -> None:
        if self.operator not in _OPERATORS:
            raise ValueError(f"{self.operator!r} is not one of {', '.join(_OPERATORS)}")


class _ByThreshold(Section, frozen=True):
    type: Literal["threshold"]
    threshold: _Threshold


class _AttributeFilter(Section, frozen=True):
    attribute: str
    algorithm: _ByThreshold
    producer: str = ""
    on_missing: Literal["Pass", "Fail"] = "Pass"
    fallback_on_empty: bool = False


class AttributeFilter(BuiltIn):
    name = "endpoint-attribute-filter"
    parameters: _AttributeFilter

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        kept = [each for each in endpoints if self._passes(each)]
        return endpoints if not kept and self.parameters.fallback_on_empty else kept

    def _passes(self, endpoint: Endpoint) -> bool:
        value = endpoint.attributes.get(self.parameters.attribute)
        if value is None:
            return self.parameters.on_missing == "Pass"
        threshold = self.parameters.algorithm.threshold
        return bool(_OPERATORS[threshold.operator](value, threshold.value))
