"""Which tenant's request leaves a priority band next, and which of that tenant's."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moorage.routing.catalog import TTFT_TARGET, control_header
from moorage.routing.config import PositiveReal, Real, Section
from moorage.routing.endpoint import Endpoint
from moorage.routing.plugins.base import BuiltIn, Siblings
from moorage.routing.request import BYTES_PER_TOKEN, Request, Response

_MAX_PROGRAMS = 100_000


class Waiter(NamedTuple):
    """A request's place in a queue. Lower goes first."""

    deadline: float
    serial: int
    flow: str
    since: float


class Ordering(BuiltIn):
    def deadline(self, request: Request, now: float) -> float:
        """Requests with equal deadlines leave in order of arrival."""
        return math.inf


class FcfsOrdering(Ordering):
    name = "fcfs-ordering-policy"


class EdfOrdering(Ordering):
    """Every request has the same time to live, so the earliest deadline is the first arrival."""

    name = "edf-ordering-policy"


class SloOrdering(Ordering):
    name = "slo-deadline-ordering-policy"

    def deadline(self, request: Request, now: float) -> float:
        target = control_header(request.headers, TTFT_TARGET)
        try:
            seconds = float(target) / 1000
        except ValueError:
            return math.inf
        return now + seconds if seconds >= 0 else math.inf


class Fairness(BuiltIn):
    def choose(self, first: Waiter, flows: Mapping[str, Sequence[Waiter]], now: float) -> Waiter:
        """`first` is the band's best. `flows` starts with the one whose turn was longest ago."""
        raise NotImplementedError


class GlobalStrictFairness(Fairness):
    name = "global-strict-fairness-policy"

    def choose(self, first: Waiter, flows: Mapping[str, Sequence[Waiter]], now: float) -> Waiter:
        return first


class RoundRobinFairness(Fairness):
    name = "round-robin-fairness-policy"

    def choose(self, first: Waiter, flows: Mapping[str, Sequence[Waiter]], now: float) -> Waiter:
        return next(iter(flows.values()))[0]


class _ProgramAware(Section, frozen=True):
    las_weight_service: Real = 0.8
    las_weight_head_wait: Real = 0.2
    las_half_life_seconds: PositiveReal = 60
    eviction_ttl_seconds: PositiveReal = 3600
    eviction_sweep_seconds: PositiveReal = 300


class ProgramAwareFairness(Fairness):
    """The tenant that has lately had the least service goes first. Output tokens count double."""

    name = "program-aware-fairness"
    parameters: _ProgramAware

    def link(self, siblings: Siblings) -> None:
        self._served: OrderedDict[str, tuple[float, float]] = OrderedDict()  # tokens, and when

    def inherit(self, previous: BuiltIn) -> None:
        if isinstance(previous, ProgramAwareFairness):
            self._served = previous._served

    def choose(self, first: Waiter, flows: Mapping[str, Sequence[Waiter]], now: float) -> Waiter:
        heads = [(self._service(flow, now), waiters[0]) for flow, waiters in flows.items()]
        most = max(service for service, _ in heads) or 1.0
        longest = max(now - head.since for _, head in heads) or 1.0
        by_service = self.parameters.las_weight_service / most
        by_wait = self.parameters.las_weight_head_wait / longest
        return min(heads, key=lambda each: by_service * each[0] - by_wait * (now - each[1].since))[
            1
        ]

    def post_schedule(self, request: Request, endpoint: Endpoint) -> None:
        # Charged at once, or one tenant would take every turn until its first reply ended.
        self._charge(request, request.prompt_tokens or len(request.body) / BYTES_PER_TOKEN)

    def post_response(self, request: Request, endpoint: Endpoint, response: Response) -> None:
        self._charge(request, 2 * (response.completion_tokens or 0))

    def _service(self, flow: str, now: float) -> float:
        tokens, then = self._served.get(flow, (0.0, now))
        return tokens * math.pow(0.5, (now - then) / self.parameters.las_half_life_seconds)

    def _charge(self, request: Request, tokens: float) -> None:
        flow, now, served = request.fairness_id, request.time, self._served
        served[flow] = self._service(flow, now) + tokens, now
        served.move_to_end(flow)
        oldest = now - self.parameters.eviction_ttl_seconds
        while len(served) > _MAX_PROGRAMS or next(iter(served.values()))[1] < oldest:
            served.popitem(last=False)
