"""The default policy: go where the request costs the least time."""

from collections.abc import Sequence

from moorage.routing.endpoint import Endpoint
from moorage.routing.plugins.base import BuiltIn
from moorage.routing.request import Request


class FirstTokenScorer(BuiltIn):
    name = "time-to-first-token-scorer"

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        costs = []
        for each in endpoints:
            uncached = max(request.prompt_tokens - request.cached_tokens[each], 64)
            costs.append(each.in_flight_tokens + uncached * (1 + each.waiting + each.running))
        best = min(costs)
        return [best / cost for cost in costs]
