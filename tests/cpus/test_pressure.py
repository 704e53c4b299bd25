from moorage.cpus.pressure import (
    LoadRule,
    LoadSettings,
    PoolLoad,
    ReclaimedPod,
    SuppressionRule,
    SuppressionSettings,
)


def sampled(loads, times, evictable="abc"):
    rule = LoadRule(LoadSettings())
    return [rule.sample({"share": PoolLoad(4, loads)}, evictable, 30 * n) for n in range(times)]


def test_a_soft_overload_raises_pressure_at_the_eighth_sample_and_evicts_nobody():
    verdicts = sampled({"a": 7}, 12)
    assert [each.overloaded_pools for each in verdicts] == 7 * [[]] + 5 * [["share"]]
    assert not any(each.evictions for each in verdicts)


def test_a_hard_overload_evicts_as_few_as_help_and_then_cools_down():
    verdicts = sampled({"a": 3, "b": 5, "c": 2}, 19)
    evictions = {n: list(each.evictions) for n, each in enumerate(verdicts) if each.evictions}
    assert evictions == {7: ["b"], 17: ["b"]}


def test_nobody_is_evicted_for_load_that_would_stay():
    assert not sampled({"a": 1, "daemon": 20}, 10)[-1].evictions


def test_suppression():
    def pod(uid, cpus, tolerance, priority=0):
        return ReclaimedPod(uid, 1000 * cpus, priority, tolerance)

    pods = [pod("hardy", 6, "junk"), pod("high", 3, "2.5", 9), pod("low", 3, "2.5")]
    rule = SuppressionRule(SuppressionSettings())
    assert rule.judge(pods, 4, 0) == rule.judge(pods, 4, 300) == {}
    # Once `low` is gone the rate is 2.25, which `high` tolerates.
    assert list(rule.judge(pods, 4, 301)) == ["low"]
    assert rule.judge(pods, 8, 302) == rule.judge(pods, 4, 303) == {}
    assert rule.judge(pods, 0, 9999) == {}
