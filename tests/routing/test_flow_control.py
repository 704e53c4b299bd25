import pytest

from tests.support.routing import Rig, policy, text

POLICIES = (
    *("round-robin-fairness-policy", "program-aware-fairness", "slo-deadline-ordering-policy"),
    "soft-reflective-ceiling-policy",
)


def config(settings="", places=1):
    """One endpoint that takes `places` requests at a time."""
    return f"""
    featureGates: [flowControl]
    plugins: [{", ".join(f"{{type: {each}}}" for each in POLICIES)},
      {{type: priority-holdback-policy, parameters: {{minCeiling: 0.5}}}},
      {{type: concurrency-detector, name: full, parameters: {{maxConcurrency: {places}}}}}]
    schedulingProfiles: [{{name: p}}]
    flowControl: {{saturationDetector: {{pluginRef: full}}, {settings}}}
    """


def busy(settings=""):
    rig = Rig(config(settings), count=1)
    rig.send()
    return rig


def served_order(rig, waiting):
    while rig.dispatcher.queue:
        rig.order[-1].finish()
        rig.wait()
    return [waiting.index(each) for each in rig.order[1:]]


def tenant(name):
    return {"x-llm-d-inference-fairness-id": name}


def test_higher_bands_go_first_and_each_in_order_of_arrival():
    rig = busy()
    waiting = [rig.send(priority=priority) for priority in (-1, 0, 5, 0, 5)]
    assert not any(each.outcome for each in waiting)
    assert served_order(rig, waiting) == [2, 4, 1, 3, 0]


def test_tenants_take_turns():
    rig = busy("defaultPriorityBand: {fairnessPolicyRef: round-robin-fairness-policy}")
    waiting = [rig.send(headers=tenant(name)) for name in "xxxyyz"]
    assert served_order(rig, waiting) == [0, 3, 5, 1, 4, 2]


def test_the_least_served_tenant_goes_first():
    rig = busy("defaultPriorityBand: {fairnessPolicyRef: program-aware-fairness}")
    waiting = [rig.send(text(1000), headers=tenant("big")) for _ in range(2)]
    waiting += [rig.send(text(300), headers=tenant("small")) for _ in range(5)]
    assert served_order(rig, waiting) == [0, 2, 3, 4, 5, 1, 6]


def test_the_nearest_deadline_goes_first_and_those_without_one_last():
    rig = busy("priorityBands: [{priority: 0, orderingPolicyRef: slo-deadline-ordering-policy}]")
    waiting = [rig.send(headers={"x-slo-ttft-ms": ms}) for ms in ("", "900", "nan", "100")]
    assert served_order(rig, waiting) == [3, 1, 0, 2]


@pytest.mark.parametrize(
    "limit",
    [
        "maxRequests: 2",
        "maxBytes: 1Ki",
        "defaultPriorityBand: {maxRequests: '2'}",
        "defaultPriorityBand: {maxBytes: 1k}",
    ],
)
def test_a_full_queue_refuses_at_once_and_a_leaver_makes_room(limit):
    rig = busy(limit)
    first, _, third = [rig.send(text(100)) for _ in range(3)]
    assert (first.outcome, third.outcome) == (None, (429, "rejected-saturated"))
    rig.dispatcher.end(first.ticket, 0, error="Cancelled")
    assert rig.send(text(100)).outcome is None


def test_a_wait_runs_out():
    rig = busy("defaultRequestTTL: 2s")
    sent = rig.send()
    rig.wait(1.9)
    assert sent.outcome is None
    rig.wait(0.2)
    assert sent.outcome == (429, "rejected-ttl-expired")


def test_a_band_may_have_a_wait_of_its_own():
    config = """
    apiVersion: llm-d.ai/v1
    featureGates: [flowControl]
    flowControl: {defaultRequestTTL: 60s, priorityBands: [{priority: 1, defaultRequestTTL: 1s}]}
    """
    rig = Rig(config, waiting=[9])
    patient, hasty = rig.send(), rig.send(priority=1)
    rig.wait(2)
    assert (patient.outcome, hasty.outcome) == (None, (429, "rejected-ttl-expired"))


def test_requests_wait_for_a_pool_that_is_scaling_from_zero():
    rig = Rig(config("defaultRequestTTL: 1s, noEndpointRequestTTL: 1m"), count=0)
    early = rig.send()
    rig.wait(59.5)
    late = rig.send()
    assert early.outcome is None
    rig.wait(0.6)
    assert early.outcome == (503, "rejected-no-endpoints")
    rig.pool.servers = Rig().pool.servers[:1]
    rig.wait()
    assert late.outcome == "a"


def test_a_long_wait_for_an_empty_pool_is_not_held_against_a_request():
    rig = Rig(config("defaultRequestTTL: 1s, noEndpointRequestTTL: 1m"), count=0)
    sent = rig.send()
    rig.wait(30)
    rig.pool.servers = Rig().pool.servers[:1]
    rig.wait()
    assert sent.outcome == "a"


def test_lower_bands_are_held_back_first():
    rig = Rig(config("usageLimitPolicyPluginRef: priority-holdback-policy", places=10), count=1)
    assert sum(bool(rig.send(priority=-1).to) for _ in range(10)) == 5
    assert sum(bool(rig.send(priority=0).to) for _ in range(10)) == 5


def test_a_soft_ceiling_lets_a_share_of_the_turns_through():
    limit = policy(config("usageLimitPolicyPluginRef: soft-reflective-ceiling-policy")).usage_limit
    turns = {s: sum(limit.is_open(1, [1, 0], s) for _ in range(12)) for s in (0.4, 0.8, 1)}
    assert turns == {0.4: 12, 0.8: 3, 1: 0}
    assert limit.is_open(0, [1, 0], 0.99)


@pytest.mark.parametrize("enabled", [True, False])
def test_the_lowest_and_newest_sheddable_request_is_evicted_for_a_higher_one(enabled):
    rig = Rig(config(f"enableEviction: {enabled}", places=4), count=1)
    running = [rig.send(priority=priority) for priority in (-2, -2, -1, 0)]
    urgent = rig.send(priority=1)
    rig.wait(1)
    rig.wait(1)
    evicted = (429, "evicted") if enabled else "a"
    assert [each.outcome for each in running] == ["a", evicted, "a", "a"]
    assert urgent.outcome == ("a" if enabled else None)


def test_a_reload_keeps_the_queue_or_lets_it_go():
    rig = busy()
    waiting = [rig.send() for _ in range(3)]
    rig.dispatcher.configure(policy(config("maxRequests: 1", places=2)))
    rig.wait()
    assert [each.outcome for each in waiting] == ["a", None, None]
    rig.dispatcher.configure(policy("default"))
    rig.wait()
    assert [each.outcome for each in waiting] == ["a"] * 3


def test_saturation_is_that_of_the_fuller_stage():
    roles = [{"llm-d.ai/role": role} for role in ("prefill", "decode", "decode")]
    assert Rig(waiting=[10, 0, 0], kv_usage=[0, 0.4, 0]).dispatcher.saturation(0) == 2.5 / 3
    assert Rig(waiting=[10, 0, 0], labels=roles).dispatcher.saturation(0) == 2


def test_the_probabilistic_admitter_sheds_more_as_the_pool_fills():
    def shed(usage, priority=-1):
        rig = Rig(["probabilistic-admitter"], kv_usage=[usage])
        sent = (rig.send(priority=priority) for _ in range(1000))
        return sum(bool(each.refusal or each.finish().refusal) for each in sent) / 1000

    assert (shed(0), shed(0.4), shed(0.4, priority=0)) == (0, 1, 0)
    assert shed(0.2) == pytest.approx(300 * 0.25**5, abs=0.05)
