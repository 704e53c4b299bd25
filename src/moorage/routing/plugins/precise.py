"""The precise prefix index, which mirrors each server's cache from the KV events it publishes."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import msgspec

from moorage.objects.inference import Port
from moorage.routing.config import Count, Positive, Seconds, Section
from moorage.routing.endpoint import Endpoint
from moorage.routing.plugins.base import Siblings
from moorage.routing.plugins.prefix import Match, PrefixProducer
from moorage.routing.plugins.sources import TokenProducer
from moorage.routing.request import Request

_MAX_BLOCKS = 4_000_000
_FIELDS = {
    "BlockStored": (
        *("block_hashes", "parent_block_hash", "token_ids", "block_size"),
        *("lora_id", "medium", "lora_name", "extra_keys"),
    ),
    "BlockRemoved": ("block_hashes", "medium"),
}


class _Stored(msgspec.Struct, tag="BlockStored"):
    block_hashes: list[Any]
    token_ids: list[int]
    block_size: Positive
    parent_block_hash: Any = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[Any] | None = None


class _Removed(msgspec.Struct, tag="BlockRemoved"):
    block_hashes: list[Any]
    medium: str | None = None


def _chain(key: int, tokens: Sequence[int], size: int) -> list[int]:
    """The keys of the whole blocks of `tokens`, which follow the block `key`."""
    starts = range(0, len(tokens) - size + 1, size)
    return [key := hash((key, *tokens[at : at + size])) for at in starts]


class _Mirror:
    """One endpoint's cache. The engine's hashes are opaque, so keys come from the token ids."""

    def __init__(self, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self.sequence = -1
        self.adapters: set[str] = set()
        self.blocks: dict[Hashable, tuple[int, set[str | None]]] = {}
        """By the engine's hash: our key, and the media that hold the block."""
        self.held: Counter[int] = Counter()
        self.expected: OrderedDict[int, float] = OrderedDict()
        """Blocks of prompts just sent, and until when to count them without an event."""

    def __len__(self) -> int:
        return len(self.held)

    def store(self, event: _Stored) -> None:
        self.block_tokens = event.block_size
        if event.parent_block_hash is None:
            extra = event.extra_keys[0] if event.extra_keys else None
            salts = [each for each in extra or () if type(each) is str and each != event.lora_name]
            parent = hash((event.lora_name or "", salts[-1] if salts else ""))
        elif known := self.blocks.get(event.parent_block_hash):
            parent = known[0]
        else:
            return  # stored before we began to listen
        if event.lora_name:
            self.adapters.add(event.lora_name)
        keys = _chain(parent, event.token_ids, event.block_size)
        for engine_hash, key in zip(event.block_hashes, keys, strict=False):
            if engine_hash in self.blocks:
                self.blocks[engine_hash][1].add(event.medium)
            elif len(self.blocks) < _MAX_BLOCKS:
                self.blocks[engine_hash] = key, {event.medium}
                self.held[key] += 1

    def remove(self, event: _Removed) -> None:
        for engine_hash in event.block_hashes:
            if engine_hash not in self.blocks:
                continue
            key, media = self.blocks[engine_hash]
            media.discard(event.medium)
            if not media or event.medium is None:
                del self.blocks[engine_hash]
                self.held[key] -= 1
                if not self.held[key]:
                    del self.held[key]

    def clear(self) -> None:
        self.blocks.clear()
        self.held.clear()
        self.expected.clear()

    def match(self, keys: list[int], now: float) -> int:
        held, expected = self.held, self.expected
        while expected and next(iter(expected.values())) <= now:
            expected.popitem(last=False)
        missing = (i for i, key in enumerate(keys) if key not in held and key not in expected)
        return next(missing, len(keys))


class _TokenProcessor(Section, frozen=True):
    block_size_tokens: Count = 0
    block_size: Positive = 16
    hash_seed: str | int = ""


class _PodDiscovery(Section, frozen=True):
    socket_port: Port = 5557
    pod_label_selector: str = ""
    pod_namespace: str = ""


class KvEvents(Section, frozen=True):
    zmq_endpoint: str = ""
    topic_filter: str = "kv@"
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
    name = "precise-prefix-cache-producer"
    parameters: _Precise

    def link(self, siblings: Siblings) -> None:
        if not any(each.url for each in siblings.all(TokenProducer)):
            siblings.warn(
                f"{self.name} matches only prompts given as token ids: "
                "add a token-producer with vllm.url"
            )

    def apply(self, endpoint: Endpoint, sequence: int, payload: bytes) -> None:
        """Take in one message of events. Raises ValueError if it is malformed."""
        mirror = self._mirror(endpoint)
        if sequence <= mirror.sequence:  # the server has restarted
            mirror.clear()
        mirror.sequence = sequence
        try:
            for event in msgspec.msgpack.decode(payload)[1]:
                if isinstance(event, list):
                    names = "type", *_FIELDS.get(event[0], ())
                    event = dict(zip(names, event, strict=False))
                if event["type"] == "BlockStored":
                    mirror.store(msgspec.convert(event, _Stored))
                elif event["type"] == "BlockRemoved":
                    mirror.remove(msgspec.convert(event, _Removed))
                elif event["type"] == "AllBlocksCleared":
                    mirror.clear()
        except (LookupError, TypeError, RecursionError) as error:
            raise ValueError(f"not a batch of KV events: {error!r}") from None

    def pre_schedule(self, request: Request, endpoints: Sequence[Endpoint]) -> None:
        lookup, most = _Lookup(request.prompt_tokens, {}, None, {}), 0
        for each in endpoints:
            mirror = self._mirror(each)
            keys = self._keys(request, lookup, mirror)
            blocks = mirror.match(keys, request.time)
            lookup.cached[each] = blocks * mirror.block_tokens
            if blocks > most:
                most, lookup.longest = blocks, keys[blocks - 1]
        self._publish(request, lookup)

    def post_schedule(self, request: Request, endpoint: Endpoint) -> None:
        if not self.parameters.speculative_indexing:
            return
        for each in {endpoint, *request.picks.values()}:
            mirror = self._mirror(each)
            for key in self._keys(request, request.state[self.name], mirror):
                mirror.expected[key] = request.time + self.parameters.speculative_ttl
                mirror.expected.move_to_end(key)

    def fullness(self, endpoint: Endpoint) -> float:
        mirror, size = self._mirror(endpoint), endpoint.cache_tokens
        return min(len(mirror) * mirror.block_tokens / size, 1.0) if size else 0.0

    def _mirror(self, endpoint: Endpoint) -> _Mirror:
        mirror = endpoint.state.get(self.name)
        if not isinstance(mirror, _Mirror):
            sizes = self.parameters.token_processor_config
            mirror = endpoint.state[self.name] = _Mirror(
                sizes.block_size_tokens or sizes.block_size
            )
        return mirror

    @staticmethod
    def _keys(request: Request, lookup: _Lookup, mirror: _Mirror) -> list[int]:
        adapter = request.target_model if request.target_model in mirror.adapters else ""
        size = mirror.block_tokens
        if (size, adapter) not in lookup.chains:
            root = hash((adapter, request.cache_salt))
            lookup.chains[size, adapter] = _chain(root, request.token_ids or (), size)
        return lookup.chains[size, adapter]


class PrecisePrefixScorer(PrecisePrefixProducer):
    """The older plugin that was both index and scorer."""

    name = "precise-prefix-cache-scorer"

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        match = self.match(request)
        return [match.cached[each] / (match.tokens or 1) for each in endpoints]
