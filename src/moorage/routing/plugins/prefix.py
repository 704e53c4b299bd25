"""Prefix-cache affinity: the approximate index, and the plugins that use any index."""

from collections import deque
from collections.abc import Sequence
from typing import Literal

import msgspec
from xxhash import xxh64_intdigest

from moorage.routing.config import Count, Positive, PositiveReal, Real, Section, Share
from moorage.routing.endpoint import Endpoint
from moorage.routing.plugins.base import BuiltIn, Siblings
from moorage.routing.prefix_index import PrefixIndex, Run, block_keys
from moorage.routing.request import BYTES_PER_TOKEN, Request, Response

_MIN_BLOCK_TOKENS = 64
# Estimated tokens are rough, so a server must miss this much before the index is doubted.
_MIN_SURPRISE_TOKENS = 256
# A prefix is common to all if most of this many recent prompts, and at least three, left it there.
_RECENT_PROMPTS = 16


class Match(msgspec.Struct):
    tokens: int
    """The part of the prompt that was looked up."""
    cached: dict[Endpoint, int]
    longest: int | None
    """Stands for the longest beginning of the prompt that any endpoint has cached."""
    novelty: int | None
    """Stands for what follows that, the same in every router and for later turns; if anything."""
    common: bool
    """Whether nearly all prompts begin so, as with a system prompt."""


class PrefixProducer(BuiltIn):
    """Works out how much of the prompt each endpoint has cached."""

    primary = False
    """Whether `request.cached_tokens` is this producer's."""

    def match(self, request: Request) -> Match:
        match: Match = request.state[self.name]
        return match

    def size(self, endpoint: Endpoint) -> int:
        """How many blocks are indexed for the endpoint."""
        return len(endpoint.state.get(self.name, ()))

    def fullness(self, endpoint: Endpoint) -> float:
        """The share of the endpoint's cache that is believed to hold prompts."""
        raise NotImplementedError

    def _publish(self, request: Request, match: Match) -> None:
        request.state[self.name] = match
        if self.primary:
            request.cached_tokens = match.cached


def find_producer(siblings: Siblings, name: str = "") -> PrefixProducer:
    """The one named; else the precise one; else the approximate one, declared or not."""
    producers = siblings.all(PrefixProducer)
    if name and (name != ApproxPrefixProducer.name or any(p.name == name for p in producers)):
        return siblings.named(name, PrefixProducer, "prefix-cache producer")
    producers = [each for each in producers if not name or isinstance(each, ApproxPrefixProducer)]
    precise = [each for each in producers if not isinstance(each, ApproxPrefixProducer)]
    return (precise or producers or [siblings.add(ApproxPrefixProducer)])[0]


class _Approximate(Section, frozen=True):
    auto_tune: bool = True
    block_size_tokens: Count = 16
    max_prefix_tokens_to_match: Count | None = None
    max_prefix_blocks_to_match: Count | None = None
    lru_capacity_per_server: Positive = 31_250
    hash_block_size: Count = 0  # these two are older, and count characters
    block_size: Count = 0


class Lookup(Match):
    keys: list[int]
    block_tokens: int
    relied_on: Run | None = None
    added: Run | None = None


class ApproxPrefixProducer(PrefixProducer):
    """Assumes that an endpoint caches what it is sent, and learns otherwise from its replies."""

    name = "approx-prefix-cache-producer"
    parameters: _Approximate

    def link(self, siblings: Siblings) -> None:
        given = self.parameters
        characters = given.hash_block_size or given.block_size
        configured = characters // BYTES_PER_TOKEN or given.block_size_tokens or 16
        self._block_tokens = max(configured, _MIN_BLOCK_TOKENS)
        self._capacity_tokens = given.lru_capacity_per_server * configured
        tokens, blocks = given.max_prefix_tokens_to_match, given.max_prefix_blocks_to_match
        self._limit_tokens = 131_072 if tokens is None and blocks is None else tokens
        self._limit_blocks = 2048 if blocks is None else blocks
        self._recent: deque[int | None] = deque(maxlen=_RECENT_PROMPTS)

    def pre_schedule(self, request: Request, endpoints: Sequence[Endpoint]) -> None:
        name, prompt, block_tokens = self.name, request.prompt, self._block_tokens
        if self.parameters.auto_tune:
            for each in endpoints:
                if each.block_tokens > block_tokens:
                    block_tokens = each.block_tokens
        block_bytes, tokens = block_tokens * BYTES_PER_TOKEN, request.prompt_tokens
        # True tokens, where a tokenizer gave them, are spread evenly over the prompt's bytes.
        scale = block_bytes * tokens / (len(prompt) or 1)
        if limit := self._limit_tokens or self._limit_blocks * block_tokens:
            prompt, tokens = prompt[: limit * BYTES_PER_TOKEN], min(tokens, limit)
        seed = f"{len(request.cache_salt)} {request.cache_salt}{request.target_model}"
        keys = block_keys(prompt, block_bytes, seed)
        cached, most = {}, 0
        for each in endpoints:
            blocks = each.state[name].match(keys) if name in each.state else 0
            cached[each] = blocks and (
                tokens if blocks == len(keys) else min(round(blocks * scale), tokens)
            )
            if blocks > most:
                most = blocks
        longest, novelty, common = keys[most - 1] if most else None, None, False
        if most < len(keys):
            novelty, start = keys[most], most * block_bytes
            # A next turn would fill up the block in which the first question ends.
            if start < request.opening_bytes < start + block_bytes:
                novelty = xxh64_intdigest(prompt[start : request.opening_bytes], longest or 0)
            if most + 1 < len(keys):
                self._recent.append(longest)
                common = most > 0 and self._recent.count(longest) > max(len(self._recent) / 2, 2)
        self._publish(request, Lookup(tokens, cached, longest, novelty, common, keys, block_tokens))

    def post_schedule(self, request: Request, endpoint: Endpoint) -> None:
        lookup: Lookup = request.state[self.name]
        for each in {endpoint, *request.picks.values()}:
            added, oldest = self.add(each, lookup.keys, lookup.block_tokens)
            if each is endpoint:
                lookup.added = added
                lookup.relied_on = oldest if oldest and oldest.answered else None

    def add(self, endpoint: Endpoint, keys: list[int], block_tokens: int) -> tuple[Run, Run | None]:
        """A prompt has gone to the endpoint, from this router or another."""
        index: PrefixIndex | None = endpoint.state.get(self.name)
        if index is None:
            index = endpoint.state[self.name] = PrefixIndex()
        # In tokens, since the index's blocks may be larger than the engine's.
        capacity = (self.parameters.auto_tune and endpoint.cache_tokens) or self._capacity_tokens
        return index.add(keys, capacity // block_tokens)

    def post_response(self, request: Request, endpoint: Endpoint, response: Response) -> None:
        lookup: Lookup = request.state[self.name]
        index: PrefixIndex | None = endpoint.state.get(self.name)
        if index is None or lookup.added is None:
            return
        # Or a conversation would follow its prefix back to the server that failed it.
        if not 200 <= response.status < 300:
            index.withdraw(lookup.added)
            return
        lookup.added.answered = True
        if lookup.relied_on is None or response.cached_tokens is None or not response.prompt_tokens:
            return
        expected = lookup.cached.get(endpoint, 0)
        scaled = expected * response.prompt_tokens / request.prompt_tokens
        missed = (
            expected >= _MIN_SURPRISE_TOKENS and response.cached_tokens < min(expected, scaled) / 2
        )
        if missed:
            index.forget_through(lookup.relied_on)

    def fullness(self, endpoint: Endpoint) -> float:
        index: PrefixIndex | None = endpoint.state.get(self.name)
        return 0.0 if index is None else index.fullness


class _PrefixScore(_Approximate, frozen=True):
    match_length_weight: Share = 0
    match_length_scale_tokens: Positive = 8192
    prefix_match_info_producer_name: str = ""


class PrefixCacheScorer(BuiltIn):
    name = "prefix-cache-scorer"
    parameters: _PrefixScore

    def link(self, siblings: Siblings) -> None:
        # The index's parameters used to be given here.
        fields = [field.encode_name for field in msgspec.structs.fields(_Approximate)]
        older = {name: value for name, value in self.args.items() if name in fields}
        name = self.parameters.prefix_match_info_producer_name
        if not name and not siblings.all(ApproxPrefixProducer):
            siblings.add(ApproxPrefixProducer, **older)
        elif older:
            siblings.warn(f"{', '.join(older)} of {self.name} is ignored: set it on the producer")
        self._producer = (
            find_producer(siblings, name) if name else siblings.all(ApproxPrefixProducer)[0]
        )

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        given, match = self.parameters, self._producer.match(request)
        weight, scale = given.match_length_weight, given.match_length_scale_tokens
        return [
            (1 - weight) * cached / match.tokens + weight * min(1, cached / scale) ** 2
            if (cached := match.cached[each])
            else 0.0
            for each in endpoints
        ]


class _PrefixAffinity(Section, frozen=True):
    affinity_threshold: Share = 0.8
    exploration_probability: Share = 0
    max_penalty_ms: Real = msgspec.field(default=18_000, name="maxTTFTPenaltyMs")
    ttft_source: Literal["prefillThroughput"] = "prefillThroughput"
    peak_prefill_throughput: PositiveReal = 15_928
    prefix_match_info_producer_name: str = ""


class PrefixAffinityFilter(BuiltIn):
    """Keeps those that hold most of the prompt, unless their queues are much the longer."""

    name = "prefix-cache-affinity-filter"
    parameters: _PrefixAffinity

    def link(self, siblings: Siblings) -> None:
        self._producer = find_producer(siblings, self.parameters.prefix_match_info_producer_name)

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        given, match = self.parameters, self._producer.match(request)
        enough = given.affinity_threshold * (match.tokens or 1)
        sticky = [each for each in endpoints if match.cached[each] >= enough]
        others = [each.in_flight_tokens for each in endpoints if match.cached[each] < enough]
        if not sticky or not others or request.random.random() < given.exploration_probability:
            return endpoints
        extra_tokens = min(each.in_flight_tokens for each in sticky) - min(others)
        penalty_ms = 1000 * extra_tokens / given.peak_prefill_throughput
        return endpoints if 0 < given.max_penalty_ms < penalty_ms else sticky


class _NoHitLru(Section, frozen=True):
    lru_size: Positive = 1024  # each endpoint remembers its own turn, so there is no table to size
    prefix_plugin_type: str = ""
    prefix_plugin_name: str = ""
    prefix_match_info_producer_name: str = ""


class NoHitLruScorer(BuiltIn):
    """Sends prompts that nobody has cached to each endpoint in turn, so that caches fill evenly."""

    name = "no-hit-lru-scorer"
    parameters: _NoHitLru

    def link(self, siblings: Siblings) -> None:
        self._producer = find_producer(siblings, self.parameters.prefix_match_info_producer_name)
        self._turn = 0

    def inherit(self, previous: BuiltIn) -> None:
        if isinstance(previous, NoHitLruScorer):
            self._turn = previous._turn

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        cached = self._producer.match(request).cached
        cold = request.state[self.name] = not any(cached[each] for each in endpoints)
        if not cold:
            return [0.5] * len(endpoints)
        order = sorted(endpoints, key=lambda each: each.state.get(self.name, 0))
        ranks = {each: rank for rank, each in enumerate(order)}
        return [1 - ranks[each] / max(len(order) - 1, 1) for each in endpoints]

    def post_schedule(self, request: Request, endpoint: Endpoint) -> None:
        if request.state.get(self.name):
            self._turn += 1
            for each in (endpoint, *request.picks.values()):
                each.state[self.name] = self._turn
