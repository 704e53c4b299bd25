"""The default policy: go where the request costs the least time, its own and other requests'.

Every term is in seconds, so there is nothing to weigh. The speeds that turn tokens into seconds
are learnt from replies.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from moorage.routing.endpoint import Endpoint
from moorage.routing.plugins.base import BuiltIn, Siblings
from moorage.routing.plugins.prefix import find_producer
from moorage.routing.request import Request, Response

# Even a full hit computes its last block.
_LEAST_TOKENS = 64
# Averages span about this many replies.
_MEMORY = 50
# An endpoint's own pace counts as much as the pool's once it has read this many tokens.
_TRUSTED_TOKENS = 20_000
# Load alone makes like servers' paces differ by this much, and steering by that does harm.
_PACE_NOISE = 1.5
# Evidence fades, so that an endpoint which was slow once is tried again.
_HALF_LIFE_SECONDS = 120.0


@dataclass(slots=True)
class _Pace:
    """Recent prompt tokens, and the seconds that they took."""

    tokens: float = 0.0
    seconds: float = 0.0

    def add(self, tokens: float, seconds: float) -> None:
        self.tokens += tokens - self.tokens / _MEMORY
        self.seconds += seconds - self.seconds / _MEMORY


@dataclass(slots=True)
class _Experience(_Pace):
    """What the pool's replies have been like. The first values stand until there are any."""

    tokens: float = 100.0
    seconds: float = 0.01
    run_seconds: float = 10.0
    output_tokens: float = 256.0
    replies: int = 0


@dataclass(slots=True)
class _Record(_Pace):
    """What one endpoint has been like."""

    time: float = -math.inf
    slowness: float = 1.0
    """Its seconds for each token, over the pool's."""
    most_running: int = 0

    def review(self, now: float, usual_token_seconds: float) -> None:
        fading = math.pow(0.5, (now - self.time) / _HALF_LIFE_SECONDS)
        self.tokens, self.seconds, self.time = self.tokens * fading, self.seconds * fading, now
        taken = self.seconds / usual_token_seconds
        ratio = (taken + _TRUSTED_TOKENS) / (self.tokens + _TRUSTED_TOKENS)
        self.slowness = ratio / min(max(ratio, 1 / _PACE_NOISE), _PACE_NOISE)


class FirstTokenScorer(BuiltIn):
    """Scores each endpoint with the lowest cost over its own."""

    name = "time-to-first-token-scorer"

    def link(self, siblings: Siblings) -> None:
        self._pool = _Experience()
        self._prefixes = find_producer(siblings)

    def inherit(self, previous: BuiltIn) -> None:
        if isinstance(previous, FirstTokenScorer):
            self._pool = previous._pool

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        token_seconds = self._pool.seconds / self._pool.tokens
        usual_batch = 1 + sum([each.running for each in endpoints]) / len(endpoints)
        costs, measurable = [], {}
        for each in endpoints:
            record = self._record(each)
            if request.time - record.time > 1:
                record.review(request.time, token_seconds)
            uncached = max(request.prompt_tokens - request.cached_tokens[each], _LEAST_TOKENS)
            # Its prefill comes after the prompts that the endpoint has yet to read.
            tokens: float = each.in_flight_tokens + uncached
            # While it lasts, it holds up those waiting, and this endpoint's share of decoding.
            tokens += uncached * (each.waiting + each.running / usual_batch)
            # In a full cache it evicts as much as it adds, and reading that again stalls a batch.
            tokens += uncached * self._prefixes.fullness(each) * usual_batch
            wait = self._wait_for_room(each, record, uncached)
            seconds = tokens * token_seconds * record.slowness
            costs.append(seconds + wait + self._crowding(each, uncached))
            if not wait and not each.in_flight_tokens:
                measurable[each] = uncached
        request.state[self.name] = measurable
        best = min(costs)
        return [best / cost for cost in costs]

    def post_response(self, request: Request, endpoint: Endpoint, response: Response) -> None:
        if response.status != 200 or not response.complete:
            return
        pool, seconds = self._pool, response.seconds
        if response.streamed and response.first_token_seconds:
            seconds -= response.first_token_seconds
            if tokens := request.state.get(self.name, {}).get(endpoint):
                pool.add(tokens, response.first_token_seconds)
                self._record(endpoint).add(tokens, response.first_token_seconds)
        pool.replies = min(pool.replies + 1, _MEMORY)
        pool.run_seconds += (seconds - pool.run_seconds) / pool.replies
        if response.completion_tokens is not None:
            pool.output_tokens += (response.completion_tokens - pool.output_tokens) / pool.replies

    def _record(self, endpoint: Endpoint) -> _Record:
        record = endpoint.state.get(self.name)
        if not isinstance(record, _Record):
            record = endpoint.state[self.name] = _Record()
        return record

    def _wait_for_room(self, endpoint: Endpoint, record: _Record, uncached: int) -> float:
        """What is running turns over once in `run_seconds`; see what share of it must go first."""
        share, queued = 0.0, endpoint.waiting + 1
        if endpoint.running >= record.most_running:
            record.most_running = endpoint.running
            if endpoint.waiting and endpoint.running:  # the batch has never been any larger
                share = queued / endpoint.running
        if size := endpoint.cache_tokens:
            needed = endpoint.in_flight_tokens + uncached + queued * self._pool.output_tokens
            share = max(share, endpoint.kv_usage + needed / size - 1)
            if share:  # and the room that it takes is denied to those waiting
                share += endpoint.waiting * uncached / size
        return share * self._pool.run_seconds

    def _crowding(self, endpoint: Endpoint, uncached: int) -> float:
        """The waiting that its room in a nearly full KV cache will cause to later arrivals.

        With c places in use at a share u, about u ** sqrt(2c + 2) / (1 - u) requests wait
        (Sakasegawa's formula for the M/M/c queue). The cost is how fast that grows with u.
        """
        if not (endpoint.kv_usage and endpoint.running and endpoint.cache_tokens):
            return 0.0
        power = math.sqrt(2 * endpoint.running / endpoint.kv_usage + 2)
        usage = min(endpoint.kv_usage, 1 - 1 / power)  # beyond which `_wait_for_room` takes over
        growth = math.pow(usage, power) / (1 - usage) * (power / usage + 1 / (1 - usage))
        room = (uncached + self._pool.output_tokens) / endpoint.cache_tokens
        return growth * room * self._pool.run_seconds
