"""The router's own measurements.

A request makes some twenty observations, so these are bare numbers without locks, and become
Prometheus series only when they are scraped.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from moorage.routing.replies import ReplyReader
from moorage.routing.request import Request

MAX_LABEL_VALUES = 1000
_MAX_LABEL_LENGTH = 200
_MAX_SERIES = 2000
OTHER = "other"

_SECONDS = (0.005, 0.025, 0.05, 0.1, 0.2, 0.4, 0.6, 1, 1.5, 2, 3, 5, 10, 20, 30, 60, 120, 300, 1200)
_TOKEN_SECONDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)
_HOOK_SECONDS = (1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1)
_BYTES = tuple(4**power for power in range(3, 15))
_TOKENS = (1, *(2**power for power in range(3, 21)))
_RATIOS = tuple(tenth / 10 for tenth in range(11))

RequestLabels = tuple[str, str, str, str]
"""The model, the target model, the fairness id and the priority."""


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class RequestTally:
    """The requests that share their labels."""

    def __init__(self, labels: RequestLabels) -> None:
        self.labels = labels
        self.total = 0
        self.running = 0
        self.errors: Counter[str] = Counter()
        self.queue_outcomes: defaultdict[str, Histogram] = defaultdict(partial(Histogram, _SECONDS))
        self.duration = Histogram(_SECONDS)
        self.request_size = Histogram(_BYTES)
        self.response_size = Histogram(_BYTES)
        self.input_tokens = Histogram(_TOKENS)
        self.output_tokens = Histogram(_TOKENS)
        self.cached_tokens = Histogram(_TOKENS)
        self.ttft = Histogram(_SECONDS)
        self.ntpot = Histogram(_TOKEN_SECONDS)
        self.tpot = Histogram(_TOKEN_SECONDS)
        self.itl = Histogram(_TOKEN_SECONDS)

    def complete(self, reply: ReplyReader, seconds: float) -> None:
        """Record a whole reply that ended `seconds` after its request arrived."""
        response = reply.response
        self.duration.observe(seconds)
        self.response_size.observe(reply.size)
        if response.prompt_tokens is not None:
            self.input_tokens.observe(response.prompt_tokens)
        if response.cached_tokens is not None:
            self.cached_tokens.observe(response.cached_tokens)
        if tokens := response.completion_tokens:
            self.output_tokens.observe(tokens)
            self.ntpot.observe(seconds / tokens)
            if response.streamed and tokens > 1 and response.first_token_seconds is not None:
                self.tpot.observe((response.seconds - response.first_token_seconds) / (tokens - 1))


class Tally:
    def __init__(self) -> None:
        self.requests: dict[RequestLabels, RequestTally] = {}
        self.hooks: defaultdict[tuple[str, str, str], Histogram] = defaultdict(
            partial(Histogram, _HOOK_SECONDS)
        )
        """By extension point, plugin type and plugin name."""
        self.scheduling = Histogram(_HOOK_SECONDS)
        self.hit_ratio = Histogram(_RATIOS)
        self.hit_bytes = Histogram(_BYTES)
        self.attempts: Counter[tuple[str, str, str, str, str]] = Counter()
        """By status, target model, endpoint name, namespace and port."""
        self.rewrites: Counter[tuple[str, str, str]] = Counter()
        self.stages: Counter[tuple[str, str]] = Counter()
        self.poll_errors = 0
        self.retries = 0
        self.reloads: Counter[str] = Counter()
        self._models: set[str] = set()
        self._flows: set[str] = set()

    def of(self, request: Request) -> RequestTally:
        """Clients choose these labels, so only so many values and combinations are kept."""
        labels = request.model, request.target_model, request.fairness_id, str(request.priority)
        if (known := self.requests.get(labels)) is not None:
            return known
        models = _capped(labels[0], self._models), _capped(labels[1], self._models)
        labels = *models, _capped(labels[2], self._flows), labels[3]
        if labels not in self.requests and len(self.requests) >= _MAX_SERIES:
            labels = OTHER, OTHER, OTHER, labels[3]
        if labels not in self.requests:
            self.requests[labels] = RequestTally(labels)
        return self.requests[labels]

    def keep_endpoints(self, names: set[str]) -> None:
        """Drop the series of endpoints that have left the pool."""
        for labels in [each for each in self.attempts if each[2] and each[2] not in names]:
            del self.attempts[labels]


def _capped(value: str, seen: set[str]) -> str:
    value = value[:_MAX_LABEL_LENGTH]
    if value not in seen and len(seen) >= MAX_LABEL_VALUES:
        return OTHER
    seen.add(value)
    return value
