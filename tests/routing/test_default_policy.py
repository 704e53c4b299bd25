"""The default policy, alone and in replays."""

from dataclasses import replace

import pytest

from bench.routing import shared_prefix_trace
from moorage.objects.errors import InputError, MoorageError
from moorage.offline.simulation.serving.batching import Generation, Hardware, SimulatedServer
from moorage.offline.simulation.serving.replay import replay
from moorage.offline.simulation.serving.traces import (
    Arrival,
    Trace,
    read_trace,
)
from moorage.routing.plugin import RequestPlugin
from moorage.routing.plugins.first_token import FirstTokenScorer
from tests.support.routing import Rig, policy, text


def warm(**columns):
    rig = Rig(count=2, **columns)
    rig.send(text(4000), only="a").finish()
    return rig


def test_a_cached_prefix_is_worth_some_load():
    assert warm(running=[30, 5]).send(text(4000) + text(200, "y")).to == "a"


def test_but_not_a_backlog_longer_than_the_prefill_that_it_saves():
    assert warm(in_flight_tokens=[20_000, 0]).send(text(4000)).to == "b"


def test_nor_a_wait_for_room_in_the_cache_or_the_batch():
    for full in ({"kv_usage": 1.0, "cache_tokens": 8000}, {"waiting": 4, "running": 2}):
        rig = Rig(count=2)
        first = rig.send(text(4000), only="a").begin()
        rig.wait(10)
        first.finish()
        vars(rig["a"]).update(full)
        rig.send("", only="a")
        rig.wait(1)
        assert rig.send(text(4000)).to == "b"


def test_a_batch_that_is_still_growing_is_not_taken_for_full():
    rig = Rig(count=2)
    first = rig.send(text(4000), only="a").begin()
    rig.wait(10)
    first.finish()
    for running in range(1, 6):
        vars(rig["a"]).update(waiting=2, running=running)
        assert rig.send(text(4000)).to == "a"
        rig.wait(0.5)


def test_a_prefix_that_many_share_is_the_sooner_copied():
    def pick(others):
        rig = Rig(count=2)
        rig.send(text(4000), only="a").finish()
        rig.send(text(4000, "y"), only="a").finish()
        sent = [rig.send(others, only="a").begin() for _ in range(20)]
        vars(rig["a"]).update(in_flight_tokens=6000)
        vars(rig["b"]).update(waiting=3)
        last = rig.send(text(4000))
        for each in (*sent, last):
            each.finish()
        assert not rig.dispatcher.policy.roster.one(FirstTokenScorer)._pool.sharers
        return last.to

    assert (pick(text(4000)), pick(text(4000, "y"))) == ("b", "a")


def test_a_slow_endpoint_is_learnt_and_in_time_tried_again():
    rig = Rig(count=4)
    for i in range(10):
        for name, seconds in zip("abcd", (4, 1, 1, 1.2), strict=True):
            sent = rig.send(f"{name}{i}{text(8000)}", only=name)
            rig.wait(seconds)
            sent.finish()
    slow, *others = rig.send(text(8000, "y")).finish().scores
    assert slow < 0.8 and others == pytest.approx([1, 1, 1], abs=0.1)
    rig.wait(3600)
    assert rig.send(text(8000, "z")).scores == pytest.approx([1] * 4, abs=0.1)


def test_the_model_server_takes_the_time_that_its_hardware_says():
    hardware = Hardware(prefill_tokens_per_second=1000, step_seconds=0.01, context_token_seconds=0)
    trace = Trace([Arrival(0, 1025, 11, (1, 2, 3)), Arrival(9000, 1025, 11, (1, 2, 3))])
    result = replay(trace, policy(), [hardware])
    assert result.cache_hit_ratio == 1024 / 2050
    assert result.ttft_p50 == pytest.approx((1.035 + 0.011) / 2)
    assert result.latency_p50 - result.ttft_p50 == pytest.approx(10 * 0.011)


def test_jobs_wait_for_room_and_a_cancelled_one_frees_it():
    server = SimulatedServer(Hardware(cache_tokens=1024))
    first, second = Generation(b"a" * 2400, 100), Generation(b"b" * 2400, 100)
    server.submit(first, 0)
    server.submit(second, 0)
    assert server.step() == ([first], [])
    assert (server.reading().running, server.reading().waiting) == (1, 1)
    server.cancel(first)
    while not second.done:
        server.step(max_stride=1000)
    assert (server.reading().running, server.reading().kv_usage) == (0, 0)


def test_a_replay_repeats_and_affinity_beats_chance():
    trace, servers = shared_prefix_trace(8, 600), [replace(Hardware(), block_tokens=256)] * 8
    ours, chance = (replay(trace, policy(name), servers) for name in ("default", "random"))
    assert ours == replay(trace, policy(), servers)
    assert ours.cache_hit_ratio > 2 * chance.cache_hit_ratio
    assert ours.ttft_p50 < chance.ttft_p50 / 2


def test_one_hot_prefix_is_spread_where_fixed_weights_pile_it_up():
    trace = Trace([Arrival(50 * i, 2048, 300, (1, 2, 3, 4)) for i in range(400)])
    servers = [Hardware(max_running=32)] * 4
    ours, theirs = (replay(trace, policy(name), servers) for name in ("default", "upstream"))
    assert ours.ttft_p90 < 0.2 and theirs.ttft_p90 > 10


def test_a_replay_counts_refusals_and_reports_a_broken_plugin():
    burst = Trace([Arrival(0, 8000, 2000)] * 50 + [Arrival(0, 10**6, 1)])
    queueing = "featureGates: [flowControl]\nflowControl: {defaultRequestTTL: 1s}"
    assert 0 < replay(burst, policy(queueing), [Hardware()]).refused < 51
    assert replay(burst, policy(), [Hardware()]).refused == 1

    class Broken(RequestPlugin):
        def score(self, request, endpoints):
            raise KeyError("oops")

    with pytest.raises(MoorageError, match="Broken failed in score"):
        replay(burst, policy(classes=[Broken]))


def test_a_trace_is_sorted_and_a_bad_line_is_named():
    line = '{"timestamp": %s, "input_length": 600, "output_length": 1, "hash_ids": [1, %s]}\r\n'
    trace = read_trace(("\ufeff" + line % (9, 2) + "\r\n" + line % (3, 5)).encode(), "t")
    assert [each.timestamp for each in trace.arrivals] == [3, 9]
    first, second = trace.prompt(0), trace.prompt(1)
    assert (len(first), first[:2048] == second[:2048], first == second) == (2400, True, False)
    with pytest.raises(InputError, match="t: line 2 is not a request"):
        read_trace(line % (1, 1) + '{"timestamp": 1}', "t")
