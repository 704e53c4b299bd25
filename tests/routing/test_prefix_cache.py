import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.routing.gauges import Reading
from moorage.routing.prefix_index import PrefixIndex, block_keys
from tests.support.routing import Rig, policy, text


@given(st.lists(st.text("ab", max_size=9), max_size=30), st.integers(0, 20))
def test_the_index_is_an_lru_of_blocks_that_evicts_tails_first(prompts, capacity):
    index, plain = PrefixIndex(), []
    for prompt in prompts:
        keys = block_keys(prompt.encode(), 1, "m")
        assert index.match(keys) == sum(key in plain for key in keys)
        index.add(keys, capacity)
        plain = (keys + [key for key in plain if key not in keys])[:capacity]
        assert len(index) == len(plain)


def cached(rig, prompt, **fields):
    return rig.send(prompt, only="a", **fields).finish().request.cached_tokens[rig["a"]]


def test_whole_blocks_match_and_so_does_a_short_last_one():
    rig = Rig()
    assert cached(rig, text(200)) == 0
    assert cached(rig, text(200)) == 200
    assert cached(rig, text(150) + text(150, "y")) == 128
    assert cached(rig, text(200), model="other") == 0
    assert cached(rig, text(200), cache_salt="tenant") == 0


def test_a_batch_of_token_lists_is_found_again():
    rig, batch = Rig(), [list(range(4000)), list(range(9, 4000))]
    assert (cached(rig, batch), cached(rig, batch)) == (0, 7991)


def test_a_server_that_refused_a_prompt_holds_only_what_it_held_before():
    rig = Rig()
    cached(rig, text(128))
    rig.send(text(128) + text(128, "y"), only="a").fail(400)
    assert cached(rig, text(128) + text(128, "y")) == 128


def test_the_score_is_the_share_matched_blended_with_the_length():
    blend = {"matchLengthWeight": 0.5, "matchLengthScaleTokens": 256}
    rig = Rig([("prefix-cache-scorer", blend)], count=2)
    rig.send(text(128), only="a")
    assert rig.send(text(512)).scores == [0.5 * 0.25 + 0.5 * 0.25, 0]


def test_the_index_is_as_large_as_the_servers_cache():
    rig = Rig()
    rig["a"].observe(Reading(block_tokens=16, blocks=40), 0)
    cached(rig, text(512))
    cached(rig, text(512, "y"))
    assert cached(rig, text(512)) == 128


def test_a_restart_is_forgotten_but_a_reload_is_not():
    rig = Rig()
    rig["a"].observe(Reading(started=100), 0)
    cached(rig, text(64))
    rig.dispatcher.configure(policy("upstream"))
    rig["a"].observe(Reading(started=100), 0)
    assert cached(rig, text(64)) == 64
    rig["a"].observe(Reading(started=200), 0)
    assert cached(rig, text(64)) == 0


@pytest.mark.parametrize(("reported", "remembered"), [(0, 0), (1000, 1024)])
def test_a_miss_that_the_server_reports_clears_all_that_is_older(reported, remembered):
    rig = Rig(count=1)
    for letter in "xyz":
        cached(rig, text(1024, letter))
    rig.send(text(1024, "y")).finish(prompt_tokens=1100, cached_tokens=reported)
    assert [cached(rig, text(1024, letter)) for letter in "xyz"] == [remembered, 1024, 1024]


def test_a_miss_on_a_prompt_still_being_read_proves_nothing():
    rig = Rig(count=1)
    cached(rig, text(1024))
    rig.send(text(1024, "y"))
    rig.send(text(1024, "y")).finish(prompt_tokens=1024, cached_tokens=0)
    assert cached(rig, text(1024)) == 1024


def test_cold_prompts_go_to_each_endpoint_in_turn():
    rig = Rig(["no-hit-lru-scorer"])
    assert [rig.send(text(64, letter)).to for letter in "uvwxy"] == list("abcab")
    assert rig.send(text(64, "u")).scores == [0.5] * 3


@pytest.mark.parametrize(("backlog", "survivors"), [(0, "a"), (300_000, "abc")])
def test_affinity_yields_to_a_long_backlog(backlog, survivors):
    rig = Rig(["prefix-cache-affinity-filter"])
    cached(rig, text(640))
    rig["a"].in_flight_tokens += backlog
    assert rig.send(text(640) + text(100, "y")).survivors == survivors
    assert rig.send(text(320) + text(400, "z")).survivors == "abc"
