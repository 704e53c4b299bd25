from collections import Counter

import pytest

from tests.support.routing import Rig, text

M, NONE, TWO = frozenset("m"), frozenset(), frozenset("xy")
ROLES = [{"llm-d.ai/role": role} for role in ("prefill", "decode", "both", "encode-prefill")] + [{}]
RANGES = [{"llm-d.ai/context-length-range": span} for span in ("0-10000", "100-100", "1100-2000")]
GPU = [{"gpu": 0.2}, {"gpu": 0.7}, {}]


@pytest.mark.parametrize(
    ("plugin", "parameters", "columns", "expected"),
    [
        ("queue-scorer", {}, {"waiting": [0, 5, 20]}, [1, 0.75, 0]),
        ("queue-scorer", {}, {"waiting": [3, 3]}, [1, 1]),
        ("running-requests-size-scorer", {}, {"running": [10, 2, 4]}, [0, 1, 0.75]),
        ("kv-cache-scorer", {}, {"kv_usage": [0.25, 1]}, [0.75, 0]),
        ("load-aware-scorer", {"threshold": 10}, {"waiting": [0, 5, 99]}, [0.5, 0.25, 0]),
        (
            "lora-affinity-scorer",
            {},
            {
                "active_adapters": [M, NONE, TWO, TWO],
                "waiting_adapters": [NONE, M, M, NONE],
                "max_adapters": [1, 2, 2, 2],
            },
            [1, 0.8, 0.6, 0],
        ),
        (
            "active-request-scorer",
            {"idleThreshold": 1, "maxBusyScore": 0.5},
            {"in_flight": [1, 2, 4]},
            [1, 0.25, 0],
        ),
        (
            "token-load-scorer",
            {"queueThresholdTokens": 1000},
            {"in_flight_tokens": [0, 400, 5000]},
            [0.9, 0.5, 0],
        ),
        ("context-length-aware", {}, {"labels": [*RANGES, {}]}, [0.7529, 1, 0.15, 0.5]),
        (
            "header-label-affinity-scorer",
            {"headerName": "X-Zone", "labelKey": "zone"},
            {"labels": [{"zone": "west"}, {"zone": "east"}, {}]},
            [0, 1, 0],
        ),
        (
            "endpoint-attribute-scorer",
            {"attributeKey": "gpu", "algorithm": {"type": "linear_lower_is_better"}},
            {"attributes": GPU},
            [1, 0, 0],
        ),
        (
            "endpoint-attribute-scorer",
            {
                "attributeKey": "gpu",
                "algorithm": {
                    "type": "linear_higher_is_better",
                    "normalization": {"fixedRange": {"min": 0, "max": 0.5}},
                },
            },
            {"attributes": GPU},
            [0.4, 1, 0],
        ),
    ],
)
def test_scores(plugin, parameters, columns, expected):
    sent = Rig([(plugin, parameters)], **columns).send(text(100), headers={"x-zone": "east"})
    assert sent.scores == pytest.approx(expected)


CAPS = {"conditions": [{"metric": "waiting-queue", "maxValue": 2}]}
BUSY = {"type": "threshold", "threshold": {"operator": "LessThan", "value": 0.5}}


@pytest.mark.parametrize(
    ("plugin", "parameters", "columns", "expected"),
    [
        ("low-queue-filter", {}, {"waiting": [128, 129]}, "a"),
        ("least-queue-filter", {}, {"waiting": [0, 2, 3, 10]}, "ab"),
        ("least-kv-cache-filter", {}, {"kv_usage": [0.1, 0.35, 0.45, 1.0]}, "a"),
        ("least-kv-cache-filter", {}, {"kv_usage": [0.3, 0.3, 0.3]}, "abc"),
        ("lora-affinity-filter", {}, {"active_adapters": [M, NONE], "max_adapters": [2, 2]}, "a"),
        ("lora-affinity-filter", {}, {"active_adapters": [TWO, NONE], "max_adapters": [2, 2]}, "b"),
        (
            "lora-affinity-filter",
            {"threshold": 0},
            {"waiting_adapters": [M, NONE], "max_adapters": [2, 2]},
            "b",
        ),
        ("sheddable-capacity-filter", {}, {"waiting": [50, 60]}, "ab"),
        ("decode-filter", {}, {"labels": ROLES}, "bce"),
        ("prefill-filter", {}, {"labels": ROLES}, "acd"),
        ("encode-filter", {}, {"labels": ROLES}, "d"),
        ("by-label-selector", {"matchLabels": ROLES[1]}, {"labels": ROLES}, "b"),
        (
            "label-selector-filter",
            {"matchExpressions": [{"key": "llm-d.ai/role", "operator": "DoesNotExist"}]},
            {"labels": ROLES},
            "e",
        ),
        (
            "by-label",
            {"label": "llm-d.ai/role", "validValues": ["both"], "allowsNoLabel": True},
            {"labels": ROLES},
            "ce",
        ),
        ("utilization-filter", CAPS, {"waiting": [2, 3]}, "a"),
        ("utilization-filter", CAPS, {"waiting": [4, 3]}, ""),
        ("utilization-filter", CAPS | {"fallbackOnEmpty": True}, {"waiting": [4, 3]}, "ab"),
        ("utilization-detector", {"headroom": 0.2}, {"waiting": [6, 7]}, "a"),
        ("utilization-detector", {}, {"kv_usage": [0.9, 0.95]}, "ab"),
        ("concurrency-detector", {"maxConcurrency": 2}, {"in_flight": [1, 2]}, "a"),
        ("context-length-aware", {"enableFiltering": True}, {"labels": [*RANGES, {}]}, "abd"),
        (
            "endpoint-attribute-filter",
            {"attribute": "gpu", "algorithm": BUSY},
            {"attributes": GPU},
            "ac",
        ),
        ("header-based-testing-filter", {}, {"waiting": [0, 0, 0]}, "ac"),
    ],
)
def test_filters(plugin, parameters, columns, expected):
    headers = {"test-epp-endpoint-selection": "10.0.0.1, 10.0.0.2:9,10.0.0.3:8000"}
    sent = Rig([(plugin, parameters)], **columns).send(text(100), headers=headers)
    assert sent.survivors == expected
    assert sent.to in expected if expected else sent.outcome == (429, "rejected-saturated")


@pytest.mark.parametrize(
    ("columns", "priority", "expected"),
    [
        # Short queues: affinity comes before the least queue.
        ({"waiting": [0, 100, 0], "active_adapters": [NONE, M, NONE]}, 0, "b"),
        # Long queues: the least queue comes before affinity.
        ({"waiting": [200, 900, 210], "active_adapters": [NONE, M, M]}, 0, "c"),
        # With no room for the adapter anywhere, that filter fails and the rest go on.
        ({"active_adapters": [TWO] * 3, "kv_usage": [0.9, 0.1, 0.9]}, 0, "b"),
        ({"waiting": [6, 5, 0], "kv_usage": [0, 0.1, 0.81]}, -1, "b"),
        ({"waiting": [6, 0, 0], "kv_usage": [0, 0.81, 0.81]}, -1, ""),
    ],
)
def test_the_original_decision_tree(columns, priority, expected):
    rig = Rig("original", max_adapters=[2] * 3, **columns)
    rig.dispatcher.policy.detector.saturation = lambda _: 0
    assert rig.send(priority=priority).survivors == expected


def picks(plugins, count=2000, **columns):
    rig, chosen = Rig(plugins, **columns), Counter()
    for _ in range(count):
        chosen[rig.send().finish().to] += 1
    return {name: times / count for name, times in chosen.items()}


def test_max_score_breaks_ties_at_random():
    shares = picks(["kv-cache-scorer"], kv_usage=[0.1, 0.1, 0.2])
    assert shares == pytest.approx({"a": 0.5, "b": 0.5}, abs=0.04)


def test_random_ignores_scores():
    shares = picks(["kv-cache-scorer", "random-picker"], kv_usage=[0, 1])
    assert shares == pytest.approx({"a": 0.5, "b": 0.5}, abs=0.04)


def test_weighted_random_follows_scores():
    plugins = ["kv-cache-scorer", "weighted-random-picker"]
    shares = picks(plugins, kv_usage=[0.25, 0.75, 1])
    assert shares == pytest.approx({"a": 0.75, "b": 0.25}, abs=0.04)
    assert picks(plugins, 50, kv_usage=[1, 1]).keys() == {"a", "b"}


def test_fallbacks_come_in_order_of_score():
    picker = "max-score-picker", {"maxNumOfEndpoints": 2}
    sent = Rig(["kv-cache-scorer", picker], kv_usage=[0.5, 0.9, 0.1]).send()
    assert [each.name for each in sent.ticket.decision.picked] == ["c", "a"]


@pytest.mark.parametrize("plugin", ["session-affinity-scorer", "session-affinity-filter"])
def test_a_session_token_brings_a_client_back(plugin):
    rig = Rig([plugin], count=8)
    first = rig.send()
    headers = first.request.response_headers
    assert {rig.send(headers=dict(headers)).to for _ in range(10)} == {first.to}
    assert rig.send(headers={"x-session-token": "not base64"}).to


def test_a_session_id_is_rebound_when_its_endpoint_goes_and_forgotten_in_time():
    ids = {"sources": [{"attribute": "session"}], "evictionTtlSeconds": 60}
    rig = Rig(
        [
            ("session-affinity-filter", {"strategy": "session_id", "sessionIdConfig": ids}),
            ("session-id-producer", {"cookieName": "sid"}),
        ]
    )
    headers = {"cookie": "theme=dark; sid=7"}
    rig.send(headers=headers, only="b")
    assert rig.send(headers=headers).survivors == "b"
    rig.send(headers=headers, only="c")
    assert rig.send(headers=headers).survivors == "c"
    rig.wait(61)
    assert rig.send(headers=headers).survivors == "abc"
