"""The precise prefix index, fed with events in the forms that vLLM and SGLang give them."""

import msgspec
import pytest

from tests.support.routing import Rig, text


class Precise:
    def __init__(self, **parameters):
        self.rig = Rig([("precise-prefix-cache-producer", parameters)])
        self.sequence = 0

    def publish(self, *events):
        mirror = self.rig.dispatcher.policy.prefixes.mirror(self.rig["a"])
        mirror.apply(self.sequence, msgspec.msgpack.encode([0.0, events, 0]))
        self.sequence += 1

    def cached(self, *tokens, **fields):
        prompt = fields.pop("prompt", list(tokens))
        return (
            self.rig.send(prompt, only="a", **fields).finish().request.cached_tokens[self.rig["a"]]
        )


def stored(hashes, parent, tokens, size=2, **more):
    fields = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": tokens}
    return {"type": "BlockStored", **fields, "block_size": size, "medium": "GPU", **more}


def removed(*hashes, **more):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU", **more}


def test_events_keep_the_index_in_step_with_the_server():
    index = Precise()
    assert index.cached(1, 2, 3, 4, 5, 6) == index.cached(1, 2, 3, 4, 5, 6) == 0
    index.publish(["BlockStored", [11, 12], None, [1, 2, 3, 4], 2, None, "GPU"])
    index.publish(stored([b"h"], 12, [5, 6]), ["SomethingNewer", 1])
    assert index.cached(1, 2, 3, 4, 5, 6, 7) == 6
    assert index.cached(3, 4, 5, 6) == 0
    index.publish(["BlockStored", [12], 11, [3, 4], 2, None, "CPU"], ["BlockRemoved", [12], "GPU"])
    assert index.cached(1, 2, 3, 4, 5, 6) == 6
    index.publish(["BlockRemoved", [12], "CPU"])
    assert index.cached(1, 2, 3, 4, 5, 6) == 2
    index.publish(["AllBlocksCleared"])
    assert index.cached(1, 2) == 0


FULL = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}
WINDOW = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window"}
BOTH = stored([11, 12], None, [1, 2, 3, 4])
CASES = {
    "a hybrid model's window moves on": [
        stored([11, 12], None, [1, 2, 3, 4], **WINDOW),
        stored([11, 12], None, [1, 2, 3, 4], **FULL),
        removed(11, group_idx=0),
    ],
    "its state has larger blocks": [
        stored([11, 12], None, [1, 2, 3, 4], **FULL),
        stored([12], None, [1, 2, 3, 4], 4, group_idx=0, kv_cache_spec_kind="mamba"),
    ],
    "a model has only a window": [stored([11, 12], None, [1, 2, 3, 4], **WINDOW)],
    "an offloaded copy has no tokens": [
        BOTH,
        *(stored([each], None, [], 0, medium="CPU") for each in (11, 12)),
        removed(11, 12),
    ],
    "an offloaded chunk spans blocks": [
        BOTH,
        stored([99], None, [1, 2, 3, 4], 4, medium="cpu"),
        removed(11, 12),
    ],
    "part of a block comes last": [BOTH, stored([13], 12, [5], 1)],
    "part of a block comes first": [stored([10], None, [1], 1), BOTH],
    "SGLang pairs its tokens": [stored([11, 12], None, [(1, 2), (2, 3), (3, 4), (4, 5)])],
}


@pytest.mark.parametrize("events", CASES.values(), ids=CASES)
def test_two_blocks_are_held_when(events):
    index = Precise()
    index.publish(*events)
    assert index.cached(1, 2, 3, 4, 5, 6) == 4


@pytest.mark.parametrize(
    "salted",
    [
        {"extra_keys": [["s"]]},
        {"cache_salt": "s"},
        {"cache_salt": "derived", "request_cache_salt": "s"},
    ],
)
def test_a_salt_keeps_caches_apart(salted):
    index = Precise()
    index.publish(stored([1], None, [1, 2], **salted))
    assert (index.cached(1, 2, cache_salt="s"), index.cached(1, 2)) == (2, 0)


def test_adapters_have_caches_of_their_own():
    index = Precise()
    index.publish(stored([1], None, [1, 2], lora_name="sql", extra_keys=[["sql"]]))
    assert (index.cached(1, 2, model="sql"), index.cached(1, 2)) == (2, 0)


@pytest.mark.parametrize("sequence", [0, 5], ids=["restart", "gap"])
def test_what_may_have_been_removed_unheard_is_forgotten(sequence):
    index = Precise()
    index.publish(BOTH)
    index.sequence = sequence
    index.publish()
    assert index.cached(1, 2, 3, 4) == 0


def test_blocks_stored_before_we_listened_are_learnt_from_those_that_follow_them():
    index, system = Precise(), (1, 2, 1, 2, 3, 4)
    index.sequence = 70
    assert index.cached(*system, 5, 6, 7) == 0
    index.publish(stored([14], 13, [5, 6]), stored([24], 23, [8, 9]))
    assert (index.cached(*system, 5, 6), index.cached(*system, 8, 9)) == (8, 6)
    index.publish(removed(14, 13))
    assert index.cached(*system, 5, 6) == 0


def test_a_prompt_just_sent_counts_until_its_events_are_overdue():
    index = Precise(speculativeIndexing=True, tokenProcessorConfig={"blockSize": 2})
    assert (index.cached(1, 2, 3), index.cached(1, 2, 3)) == (0, 2)
    index.rig.wait(2.1)
    assert index.cached(1, 2, 3) == 0


def test_without_true_tokens_affinity_is_estimated():
    index = Precise()
    assert [index.cached(prompt=text(640)) for _ in range(2)] == [0, 640]


@pytest.mark.parametrize(
    "event", [[], 5, ["BlockStored"], ["BlockStored", [[1]], None, [1], 1], ["BlockRemoved", 3]]
)
def test_a_malformed_event_is_refused(event):
    with pytest.raises(ValueError, match=r"."):
        Precise().publish(event)
