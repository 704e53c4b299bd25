"""The default policy: go where the request costs the least time, its own and other requests'.

Every term is in seconds, so there is nothing to weigh. The speeds that turn tokens into seconds
are learnt from replies.

What no server has yet has a home, which every router finds alike by hashing it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from xxhash import xxh64_intdigest

from moorage.routing.endpoint import Endpoint
from moorage.routing.plugins.base import BuiltIn, Siblings
from moorage.routing.plugins.prefix import find_producer
from moorage.routing.request import Request, Response

# Even a full hit computes its last block.
_LEAST_TOKENS = 64
_LEAST_USAGE = 1e-6
# Averages span about this many replies.
_MEMORY = 50
# An endpoint's own pace counts as much as the pool's once it has read this many tokens.
_TRUSTED_TOKENS = 20_000
# Load alone makes like servers' paces differ by this much, and steering by that does harm.
_PACE_NOISE = 1.5
# Evidence fades, so that an endpoint which was slow once is tried again.
_HALF_LIFE_SECONDS = 120.0
# A batch that has not grown for this long, while others wait, is as large as it can be.
_GROWTH_SECONDS = 1.0
# A new prompt goes home if its cost there, times something between these, is the least. Its next
# turn may come through another router, which will look there; the more they send, the likelier.
_LEAST_DISCOUNT = 0.97
_MOST_DISCOUNT = 0.5
# Home then wins only narrowly, so that other scorers can still outweigh it.
_HOME_MARGIN = 0.99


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
    unexplained: float = 0.0
    """The share of the servers' load that comes from routers we do not hear from."""
    sharers: dict[int, int] = field(default_factory=dict)
    """How many requests in flight share each cached prefix."""


@dataclass(slots=True)
class _Record(_Pace):
    """What one endpoint has been like."""

    time: float = -math.inf
    slowness: float = 1.0
    """Its seconds for each token, over the pool's."""
    most_running: int = 0
    most_running_since: float = 0.0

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
        pool, match, now = self._pool, self._prefixes.match(request), request.time
        token_seconds = pool.seconds / pool.tokens
        running, usage, best, load, known = 0, 0.0, 0, 0, 0
        for each in endpoints:
            running, usage = running + each.running, usage + each.kv_usage
            load, known = load + each.running + each.waiting, known + each.in_flight
            best = max(best, match.cached[each])
        if load:
            pool.unexplained += (max(1 - known / load, 0) - pool.unexplained) / _MEMORY
        batch = 1 + running / len(endpoints)
        pool_crowding = _crowding(usage / len(endpoints), batch)
        sharers = 1 if match.longest is None else 1 + pool.sharers.get(match.longest, 0)
        home = self._home(match.novelty, endpoints)
        costs, measurable = [], {}
        for each in endpoints:
            record = self._record(each)
            if now - record.time > 1:
                record.review(now, token_seconds)
            cached = match.cached[each]
            if each is home and match.common:  # every server will need a copy of that anyway
                cached = best
            uncached = max(request.prompt_tokens - cached, _LEAST_TOKENS)
            # A second copy of a prefix serves all who share it, so each bears a part of its cost.
            added = max(uncached - (best - cached) * (1 - 1 / sharers), _LEAST_TOKENS)
            # In a full cache it evicts as much as it adds, and reading that again stalls a batch.
            displaced = self._prefixes.fullness(each) * batch
            # Its prefill follows the backlog, and holds up those waiting and those decoding.
            held_up = each.waiting + each.running / batch + displaced
            tokens = each.in_flight_tokens + uncached + added * held_up
            # These count turns of the batch, each of which takes `run_seconds`.
            turns = wait = self._wait_for_room(each, record, uncached, now)
            if size := each.cache_tokens:
                # The room that it takes is denied to others, here and, as load moves, elsewhere.
                turns += added / size * (displaced + pool_crowding + (each.waiting if wait else 0))
                turns += (
                    (added + pool.output_tokens) / size * _crowding(each.kv_usage, each.running)
                )
            costs.append(tokens * token_seconds * record.slowness + turns * pool.run_seconds)
            if not wait and not each.in_flight_tokens and cached == match.cached[each]:
                measurable[each] = uncached
        request.state[self.name] = measurable
        least = min(costs)
        if home is not None and (match.common or match.cached[home] == best):
            at = endpoints.index(home)
            if costs[at] * self._discount(home) <= least:
                least = costs[at] = least * _HOME_MARGIN
        return [least / cost for cost in costs]

    def post_schedule(self, request: Request, endpoint: Endpoint) -> None:
        if (prefix := self._prefixes.match(request).longest) is not None:
            self._pool.sharers[prefix] = self._pool.sharers.get(prefix, 0) + 1

    def post_response(self, request: Request, endpoint: Endpoint, response: Response) -> None:
        pool, prefix = self._pool, self._prefixes.match(request).longest
        if prefix is not None and (others := pool.sharers.pop(prefix) - 1):
            pool.sharers[prefix] = others
        if response.status != 200 or not response.complete:
            return
        seconds = response.seconds
        if response.streamed and response.first_token_seconds:
            seconds -= response.first_token_seconds
            if tokens := request.state.get(self.name, {}).get(endpoint):
                pool.add(tokens, response.first_token_seconds)
                self._record(endpoint).add(tokens, response.first_token_seconds)
        pool.replies = min(pool.replies + 1, _MEMORY)
        pool.run_seconds += (seconds - pool.run_seconds) / pool.replies
        if response.completion_tokens is not None:
            pool.output_tokens += (response.completion_tokens - pool.output_tokens) / pool.replies

    def _home(self, novelty: int | None, endpoints: Sequence[Endpoint]) -> Endpoint | None:
        """By rendezvous hashing, so that a server that comes or goes moves only its own share."""
        if novelty is None:
            return None
        draws = [xxh64_intdigest(each.address.encode(), novelty) for each in endpoints]
        return endpoints[draws.index(max(draws))]

    def _discount(self, home: Endpoint) -> float:
        if self._record(home).slowness > 1:
            return 1.0
        if not home.waiting and not home.running:
            return _MOST_DISCOUNT
        return max(_LEAST_DISCOUNT - self._pool.unexplained, _MOST_DISCOUNT)

    def _record(self, endpoint: Endpoint) -> _Record:
        record = endpoint.state.get(self.name)
        if not isinstance(record, _Record):
            record = endpoint.state[self.name] = _Record()
        return record

    def _wait_for_room(self, endpoint: Endpoint, record: _Record, tokens: int, now: float) -> float:
        """The share of what is running that must end before the request can start."""
        share, queued = 0.0, endpoint.waiting + 1
        if endpoint.running > record.most_running:
            record.most_running, record.most_running_since = endpoint.running, now
        elif (
            endpoint.waiting
            and endpoint.running == record.most_running > 0
            and now - record.most_running_since >= _GROWTH_SECONDS
        ):
            share = queued / endpoint.running
        if size := endpoint.cache_tokens:
            needed = endpoint.in_flight_tokens + tokens + queued * self._pool.output_tokens
            share = max(share, endpoint.kv_usage + needed / size - 1)
        return share


def _crowding(usage: float, running: float) -> float:
    """How many more requests will wait for room in a KV cache, for each added share of its use.

    With c places in use at a share u, about u ** sqrt(2c + 2) / (1 - u) requests wait
    (Sakasegawa's formula for the M/M/c queue). This is that formula's slope.
    """
    if usage < _LEAST_USAGE or not running:
        return 0.0
    power = math.sqrt(2 * running / usage + 2)
    usage = min(usage, 1 - 1 / power)  # beyond which `_wait_for_room` takes over
    return math.pow(usage, power) / (1 - usage) * (power / usage + 1 / (1 - usage))
