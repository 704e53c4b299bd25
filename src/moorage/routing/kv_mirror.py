"""One server's prefix cache, mirrored from the KV events that vLLM and SGLang publish.

An engine's hashes are opaque, so our keys come from the token ids, each standing for its block and
all before it. The engine's hashes are kept to find a block's parent, and for removals.
"""

from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from moorage.routing.config import Count

_MAX_BLOCKS = 4_000_000
_MAX_TIERS = 16
_RECENT_PROMPTS = 32
_DEVICE = "GPU"
# A hybrid model's other layers keep only a window or a state, and skip blocks in their events.
_WHOLE_PREFIX = None, "full_attention", "mla_attention", "sink_full_attention", "unknown"
# Older versions send each event as an array.
_FIELDS = {
    "BlockStored": (
        *("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"),
        *("lora_name", "extra_keys", "group_idx", "kv_cache_spec_kind"),
    ),
    "BlockRemoved": ("block_hashes", "medium", "group_idx"),
}

Keys = Sequence[int]


class _Stored(msgspec.Struct, tag="BlockStored"):
    block_hashes: list[Any]
    token_ids: list[int | tuple[int, int]]
    """With speculative decoding, SGLang pairs each token with the next."""
    block_size: Count
    parent_block_hash: Any = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[Any] | None = None
    cache_salt: str | None = None
    request_cache_salt: str | msgspec.UnsetType | None = msgspec.UNSET
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None

    @property
    def salt(self) -> str:
        if self.request_cache_salt is not msgspec.UNSET:
            return self.request_cache_salt or ""
        extra = self.extra_keys[0] if self.extra_keys else None
        texts = [each for each in extra or () if type(each) is str][bool(self.lora_name) :]
        return self.cache_salt or (texts[-1] if texts else "")


class _Removed(msgspec.Struct, tag="BlockRemoved"):
    block_hashes: list[Any]
    medium: str | None = None
    group_idx: int | None = None


def root_key(adapter: str, salt: str) -> int:
    return hash((adapter, salt))


def chain(key: int, tokens: Sequence[int], size: int) -> list[int]:
    """The keys of the whole blocks of `tokens`, which follow the block `key`."""
    starts = range(0, len(tokens) - size + 1, size)
    return [key := hash((key, *tokens[at : at + size])) for at in starts]


class KvMirror:
    def __init__(self, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self.next_sequence = 0
        self.adapters: set[str] = set()
        self._whole = True
        """Whether every event since the cache was empty has been heard."""
        self._group: int | None = None
        self._shape = False, 0
        """Of the layers that are followed: whether they keep whole prefixes, and their block."""
        self._tiers: dict[str, dict[Hashable, Keys]] = {}
        """For each medium, our keys by the engine's hash."""
        self._held: Counter[int] = Counter()
        self._expected: OrderedDict[int, float] = OrderedDict()
        self._sent: deque[tuple[bytes, str, str]] = deque(maxlen=_RECENT_PROMPTS)

    def __len__(self) -> int:
        return len(self._held)

    @property
    def device_tokens(self) -> int:
        return len(self._tiers.get(_DEVICE, ())) * self.block_tokens

    def apply(self, sequence: int, payload: bytes) -> None:
        """Take in one message of events. Raises ValueError if it is malformed."""
        if sequence != self.next_sequence:
            # The server has restarted, or messages were lost, and with them perhaps removals.
            self._clear(whole=sequence == 0)
        self.next_sequence = sequence + 1
        try:
            for event in msgspec.msgpack.decode(payload)[1]:
                if isinstance(event, list):
                    names = "type", *_FIELDS.get(event[0], ())
                    event = dict(zip(names, event, strict=False))
                if event["type"] == "BlockStored":
                    self._store(msgspec.convert(event, _Stored))
                elif event["type"] == "BlockRemoved":
                    self._remove(msgspec.convert(event, _Removed))
                elif event["type"] == "AllBlocksCleared":
                    self._clear(whole=True)
                    self._expected.clear()
        except (LookupError, TypeError, RecursionError, OverflowError) as error:
            raise ValueError(f"not a batch of KV events: {error!r}") from None

    def match(self, keys: Keys, now: float) -> int:
        """How many of the leading blocks are held, in any medium."""
        held, expected = self._held, self._expected
        while expected and next(iter(expected.values())) <= now:
            expected.popitem(last=False)
        missing = (i for i, key in enumerate(keys) if key not in held and key not in expected)
        return next(missing, len(keys))

    def expect(self, keys: Keys, until: float) -> None:
        """Count the blocks of a prompt just sent for a while, without an event."""
        for key in keys:
            self._expected[key] = until
            self._expected.move_to_end(key)

    def sent(self, tokens: Sequence[int], model: str, salt: str) -> None:
        """While some of the cache is unknown, recent prompts are kept, to place its events by."""
        if not self._whole or not self.next_sequence:
            with suppress(OverflowError):
                self._sent.append((array("I", tokens).tobytes(), model, salt))

    def _store(self, event: _Stored) -> None:
        medium, size, hashes = event.medium or _DEVICE, event.block_size, event.block_hashes
        if not self._follows(event, medium):
            return
        if not event.token_ids:  # an offloaded copy, named by its hash alone
            for engine_hash in hashes:
                self._add(medium, engine_hash, self._find(engine_hash)[-1:])
            return
        tokens = [each if isinstance(each, int) else each[0] for each in event.token_ids]
        if not size or size % self.block_tokens or len(tokens) < size * len(hashes):
            return  # part of a block
        if event.lora_name:
            self.adapters.add(event.lora_name)
        if event.parent_block_hash is None:
            parent: Keys = [root_key(event.lora_name or "", event.salt)]
        else:
            parent = self._find(event.parent_block_hash) or self._infer_parent(
                event, tokens, medium
            )
        if parent:
            keys, step = chain(parent[-1], tokens, self.block_tokens), size // self.block_tokens
            # Blocks that a sliding window has passed are among the tokens, but have no hash.
            at = len(keys) - step * len(hashes)
            for engine_hash in hashes:
                self._add(medium, engine_hash, keys[at : (at := at + step)])

    def _follows(self, event: _Stored, medium: str) -> bool:
        """Of a hybrid model's groups of layers we follow one, by its largest block."""
        shape = event.kv_cache_spec_kind in _WHOLE_PREFIX, event.block_size
        same = event.group_idx in (None, self._group)
        better = shape > self._shape if same or not self._shape[1] else shape[0] > self._shape[0]
        if medium == _DEVICE and event.token_ids and event.block_size and better:
            self._clear(whole=self._whole and not self._held)
            self._group, self._shape, self.block_tokens = event.group_idx, shape, event.block_size
            return True
        return same

    def _infer_parent(self, event: _Stored, tokens: list[int], medium: str) -> Keys:
        """Blocks stored before we listened: if these continue a prompt, its beginning is cached.

        The parent's hash then stands for all of that beginning, of which it is evicted first.
        """
        wanted, block_bytes = array("I", tokens).tobytes(), 4 * self.block_tokens
        for prompt, model, salt in reversed(self._sent):
            at = prompt.rfind(wanted)
            while at > 0 and at % block_bytes:
                at = prompt.rfind(wanted, 0, at - at % block_bytes + len(wanted))
            if at > 0:
                root = root_key(model if model in self.adapters else "", salt)
                keys = chain(root, array("I", prompt[:at]), self.block_tokens)
                self._add(medium, event.parent_block_hash, keys)
                return keys
        return ()

    def _find(self, engine_hash: Hashable) -> Keys:
        return next((tier[engine_hash] for tier in self._tiers.values() if engine_hash in tier), ())

    def _add(self, medium: str, engine_hash: Hashable, keys: Keys) -> None:
        if medium not in self._tiers and len(self._tiers) >= _MAX_TIERS:
            return
        tier = self._tiers.setdefault(medium, {})
        if keys and engine_hash not in tier and len(tier) < _MAX_BLOCKS:
            tier[engine_hash] = tuple(keys)
            for key in keys:
                self._held[key] += 1

    def _remove(self, event: _Removed) -> None:
        if event.group_idx not in (None, self._group):
            return
        tiers = [self._tiers.get(event.medium, {})] if event.medium else self._tiers.values()
        for tier in tiers:
            for engine_hash in event.block_hashes:
                for key in tier.pop(engine_hash, ()):
                    self._held[key] -= 1
                    if not self._held[key]:
                        del self._held[key]

    def _clear(self, *, whole: bool) -> None:
        self._whole = whole
        self._tiers.clear()
        self._held.clear()
