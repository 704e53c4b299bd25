"""The default policy: go where the request costs the least time.

Three delays are added up. All are in seconds, so there is nothing to weigh:

- its own prefill, behind the prompts that the endpoint has yet to read;
- the same prefill once more for each other request there, all of which stall while it runs;
- the wait for running requests to end, if the KV cache or the batch has no room for it.

The speeds that turn tokens into seconds are learnt from replies.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from moorage.routing.endpoint import Endpoint
from moorage.routing.plugins.base import BuiltIn, Siblings
from moorage.routing.request import Request, Response

# Even a full hit computes its last block.
_LEAST_TOKENS = 64
# Guesses that stand until the first replies.
_FIRST_TOKEN_SECONDS = 1e-4
_FIRST_RUN_SECONDS = 10.0
_FIRST_OUTPUT_TOKENS = 256.0
# Averages span about this many replies.
_MEMORY = 50
# An endpoint's own pace counts as much as the pool's once it has read this many tokens.
_TRUSTED_TOKENS = 20_000
# Evidence fades, so that an endpoint which was slow once is tried again.
_HALF_LIFE_SECONDS = 120.0


@dataclass(slots=True)
class _Pace:
    """Recent prompt tokens, and the seconds that they took."""

    tokens: float = 0.0
    seconds: float = 0.0
    time: float = 0.0
    most_running: int = 0

    def fade(self, now: float) -> None:
        factor = math.pow(0.5, (now - self.time) / _HALF_LIFE_SECONDS)
        self.tokens, self.seconds, self.time = self.tokens * factor, self.seconds * factor, now

    def add(self, tokens: float, seconds: float) -> None:
        self.tokens += tokens - self.tokens / _MEMORY
        self.seconds += seconds - self.seconds / _MEMORY


@dataclass(slots=True)
class _Experience:
    """The whole pool's."""

    pace: _Pace
    run_seconds: float = _FIRST_RUN_SECONDS
    output_tokens: float = _FIRST_OUTPUT_TOKENS
    replies: int = 0


class FirstTokenScorer(BuiltIn):
    """Scores each endpoint with the lowest cost over its own."""

    name = "time-to-first-token-scorer"

    def link(self, siblings: Siblings) -> None:
        self._pool = _Experience(_Pace(_LEAST_TOKENS, _LEAST_TOKENS * _FIRST_TOKEN_SECONDS))

    def inherit(self, previous: BuiltIn) -> None:
        if isinstance(previous, FirstTokenScorer):
            self._pool = previous._pool

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        usual_seconds = _TRUSTED_TOKENS * self._pool.pace.seconds / self._pool.pace.tokens
        costs, samples = [], {}
        for each in endpoints:
            pace = self._pace(each, request.time)
            uncached = max(request.prompt_tokens - request.cached_tokens[each], _LEAST_TOKENS)
            own = each.in_flight_tokens + uncached
            stalls = uncached * (each.waiting + each.running)
            wait = self._wait_for_room(each, pace, own)
            token_seconds = (pace.seconds + usual_seconds) / (pace.tokens + _TRUSTED_TOKENS)
            costs.append((own + stalls) * token_seconds + wait)
            if not wait:
                samples[each] = own
        request.state[self.name] = samples
        best = min(costs)
        return [best / cost for cost in costs]

    def post_response(self, request: Request, endpoint: Endpoint, response: Response) -> None:
        if response.status != 200 or not response.complete:
            return
        pool, seconds = self._pool, response.seconds
        if response.streamed and response.first_token_seconds is not None:
            seconds -= response.first_token_seconds
            if tokens := request.state.get(self.name, {}).get(endpoint):
                pool.pace.add(tokens, max(response.first_token_seconds, 1e-6))
                self._pace(endpoint, request.time).add(tokens, response.first_token_seconds)
        pool.replies = min(pool.replies + 1, _MEMORY)
        pool.run_seconds += (seconds - pool.run_seconds) / pool.replies
        if response.completion_tokens is not None:
            pool.output_tokens += (response.completion_tokens - pool.output_tokens) / pool.replies

    def _pace(self, endpoint: Endpoint, now: float) -> _Pace:
        pace: _Pace | None = endpoint.state.get(self.name)
        if pace is None:
            pace = endpoint.state[self.name] = _Pace(time=now)
        elif now - pace.time > 1:
            pace.fade(now)
        return pace

    def _wait_for_room(self, endpoint: Endpoint, pace: _Pace, unread_tokens: int) -> float:
        """What is running turns over once in `run_seconds`; see what share of it must go first."""
        share, queued = 0.0, endpoint.waiting + 1
        if endpoint.running >= pace.most_running:
            pace.most_running = endpoint.running
            if endpoint.waiting and endpoint.running:  # the batch has never been any larger
                share = queued / endpoint.running
        if endpoint.cache_tokens:
            needed = unread_tokens + queued * self._pool.output_tokens
            share = max(share, endpoint.kv_usage + needed / endpoint.cache_tokens - 1)
        return share * self._pool.run_seconds
