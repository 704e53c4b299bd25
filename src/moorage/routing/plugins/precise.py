"""The precise prefix index, which mirrors each server's cache from the KV events it publishes."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from moorage.objects.inference import Port
from moorage.routing.config import Count, Positive, Seconds, Section
from moorage.routing.endpoint import Endpoint
from moorage.routing.kv_mirror import KvMirror, chain, root_key
from moorage.routing.plugins.base import Siblings
from moorage.routing.plugins.prefix import (
    ApproxPrefixProducer,
    Match,
    PrefixProducer,
    find_producer,
)
from moorage.routing.plugins.sources import TokenProducer
from moorage.routing.request import Request


class _TokenProcessor(Section, frozen=True):
    block_size_tokens: Count = 0
    block_size: Positive = 16
    hash_seed: str | int = ""


class _PodDiscovery(Section, frozen=True):
    socket_port: Port = 5557
    replay_socket_port: Annotated[int, msgspec.Meta(le=65535)] = 0
    pod_label_selector: str = ""
    pod_namespace: str = ""


class KvEvents(Section, frozen=True):
    zmq_endpoint: str = ""
    topic_filter: str = ""  # as vLLM's topic is by default
    engine_type: str = "vllm"
    concurrency: Count = 0
    discover_pods: bool | None = None
    pod_discovery_config: _PodDiscovery = _PodDiscovery()


class _Precise(Section, frozen=True):
    token_processor_config: _TokenProcessor = _TokenProcessor()
    indexer_config: dict[str, Any] = {}
    kv_events_config: KvEvents = KvEvents()
    speculative_indexing: bool = False
    speculative_ttl: Seconds = msgspec.field(default=Seconds(2), name="speculativeTTL")


class _Lookup(Match):
    chains: dict[tuple[int, str], list[int]]
    """The prompt's keys, for each block size and adapter among the endpoints."""


class PrecisePrefixProducer(PrefixProducer):
    """A request whose true tokens are unknown gets the approximate index's answer."""

    name = "precise-prefix-cache-producer"
    parameters: _Precise

    def link(self, siblings: Siblings) -> None:
        self._estimate = find_producer(siblings, ApproxPrefixProducer.name)
        if not any(each.url for each in siblings.all(TokenProducer)):
            siblings.warn(
                f"{self.name} is precise only for prompts given as token ids: "
                "add a token-producer with vllm.url"
            )

    def mirror(self, endpoint: Endpoint) -> KvMirror:
        mirror = endpoint.state.get(self.name)
        if not isinstance(mirror, KvMirror):
            sizes = self.parameters.token_processor_config
            mirror = endpoint.state[self.name] = KvMirror(
                sizes.block_size_tokens or sizes.block_size
            )
        return mirror

    def pre_schedule(self, request: Request, endpoints: Sequence[Endpoint]) -> None:
        estimate = self._estimate.match(request)
        if not request.token_ids:
            self._publish(request, estimate)
            return
        lookup, most = _Lookup(request.prompt_tokens, {}, None, estimate.novelty, False, {}), 0
        for each in endpoints:
            mirror = self.mirror(each)
            keys = self._keys(request, lookup, mirror)
            blocks = mirror.match(keys, request.time)
            lookup.cached[each] = blocks * mirror.block_tokens
            if blocks > most:
                most, lookup.longest = blocks, keys[blocks - 1]
        self._publish(request, lookup)

    def post_schedule(self, request: Request, endpoint: Endpoint) -> None:
        if not request.token_ids:
            return
        for each in {endpoint, *request.picks.values()}:
            mirror = self.mirror(each)
            mirror.sent(request.token_ids, request.target_model, request.cache_salt)
            if self.parameters.speculative_indexing:
                keys = self._keys(request, request.state[self.name], mirror)
                mirror.expect(keys, request.time + self.parameters.speculative_ttl)

    def fullness(self, endpoint: Endpoint) -> float:
        size = endpoint.cache_tokens
        return min(self.mirror(endpoint).device_tokens / size, 1.0) if size else 0.0

    @staticmethod
    def _keys(request: Request, lookup: _Lookup, mirror: KvMirror) -> list[int]:
        adapter = request.target_model if request.target_model in mirror.adapters else ""
        size = mirror.block_tokens
        if (size, adapter) not in lookup.chains:
            root = root_key(adapter, request.cache_salt)
            lookup.chains[size, adapter] = chain(root, request.token_ids or (), size)
        return lookup.chains[size, adapter]


class PrecisePrefixScorer(PrecisePrefixProducer):
    """The older plugin that was both index and scorer."""

    name = "precise-prefix-cache-scorer"

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        match = self.match(request)
        return [match.cached[each] / (match.tokens or 1) for each in endpoints]
