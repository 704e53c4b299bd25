import json
from collections import Counter

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.objects.inference import InferenceModel, InferenceModelRewrite, InferenceObjective
from moorage.routing import hooks, tally
from moorage.routing.catalog import Catalog
from moorage.routing.gauges import Reading
from moorage.routing.plugin import RequestPlugin
from tests.support.routing import Rig, policy, text


def recorder(calls):
    class Recorder(RequestPlugin):
        def pre_schedule(self, request, endpoints):
            calls.append("pre_schedule")

        def filter(self, request, endpoints):
            calls.append("filter")
            return endpoints[1:]

        def score(self, request, endpoints):
            calls.append("score")
            return np.linspace(-1, 5, len(endpoints))

        def pick(self, request, endpoints, scores):
            calls.append(("pick", scores))
            return endpoints[:1]

        def post_schedule(self, request, endpoint):
            calls.append(("post_schedule", endpoint.name, endpoint.in_flight))

        def post_response(self, request, endpoint, response):
            calls.append(
                ("post_response", endpoint.name, response.complete, response.prompt_tokens)
            )

    return Recorder


def test_a_users_hooks_run_in_order_after_the_built_in_ones():
    calls = []
    Rig(["queue-scorer", "random-picker"], classes=[recorder(calls)]).send().finish(prompt_tokens=7)
    assert calls == [
        *("pre_schedule", "filter", "score"),
        ("pick", [1.0, 2.0]),
        ("post_schedule", "b", 1),
        ("post_response", "b", True, 7),
    ]


def test_a_configuration_can_give_a_users_plugin_arguments_and_a_weight():
    class Fixed(RequestPlugin):
        def score(self, request, endpoints):
            return [self.args["value"]] * len(endpoints)

    config = """
    plugins: [{type: Fixed, parameters: {value: 0.5}}]
    schedulingProfiles: [{name: p, plugins: [{pluginRef: Fixed, weight: 4}]}]
    """
    assert Rig(config, count=1, classes=[Fixed]).send().scores == [2]


def spin(*_):
    while True:
        pass


async def later(*_):
    pass


@pytest.mark.parametrize(
    ("hook", "function", "problem"),
    [
        ("filter", lambda *_: 1 / 0, "ZeroDivisionError: division by zero (test_dispatching.py"),
        ("filter", lambda *_: None, "some of the endpoints"),
        ("pick", lambda *_: ["10.9.9.9:80"], "some of the endpoints"),
        ("score", lambda *_: [1], "one score for each of the 3"),
        ("score", lambda *_: [float("nan")] * 3, "NaN"),
        ("pre_schedule", spin, "did not return"),
        ("pre_schedule", later, "may be async"),
        ("post_schedule", lambda *_: exit(1), "SystemExit"),
    ],
)
def test_a_broken_plugin_fails_that_request_alone(hook, function, problem, monkeypatch):
    monkeypatch.setattr(hooks, "_TIMEOUT_SECONDS", 0.2)
    rig = Rig(classes=[type("Broken", (RequestPlugin,), {hook: function})])
    refusal = rig.send().refusal
    assert refusal.status == 500
    assert refusal.message.startswith(f"plugin Broken failed in {hook}")
    assert problem in refusal.message
    assert rig.idle


def test_a_plugin_cannot_empty_the_pool():
    class Careless(RequestPlugin):
        def pre_schedule(self, request, endpoints):
            endpoints.clear()

    assert Rig(classes=[Careless]).send().to


@pytest.mark.parametrize("config", ["default", "upstream", "original", "least-load"])
def test_a_burst_spreads_out_between_scrapes(config):
    rig = Rig(config, count=4)
    counts = Counter(rig.send(f"{i} {text(500)}").to for i in range(40))
    assert sorted(counts.values()) == [10] * 4


def test_load_is_the_last_report_corrected_by_what_has_happened_since():
    rig = Rig(waiting=[2], running=[5])
    a = rig["a"]
    sent = rig.send(text(100))
    assert (a.waiting, a.running, a.in_flight_tokens) == (3, 5, 100)
    sent.begin()
    assert (a.waiting, a.running, a.in_flight_tokens) == (2, 6, 0)
    a.observe(Reading(waiting=0, running=9), 0)
    sent.finish()
    assert (a.waiting, a.running, a.in_flight) == (0, 8, 0)


def test_without_metrics_local_counts_keep_even_sheddable_traffic_flowing():
    rig = Rig(waiting=[50], kv_usage=[1.0])
    rig["a"].miss_report(1, staleness=2)
    assert rig.send(priority=-1).outcome == (429, "rejected-saturated")
    assert rig.send(priority=0).begin().to == "a"
    rig["a"].miss_report(3, staleness=2)
    assert rig.send(priority=-1).to == "a"
    assert (rig["a"].waiting, rig["a"].running) == (1, 1)


def test_estimated_output_is_held_until_the_end():
    rig = Rig([("inflight-load-producer", {"addEstimatedOutputTokens": True})], count=1)
    sent = rig.send(text(100), max_tokens=120)
    assert rig["a"].in_flight_tokens == 220
    sent.begin()
    assert rig["a"].in_flight_tokens == 120


STEPS = "send", "begin", "finish", "cancel", "retry", "move", "scrape", "miss", "reload", "wait"
QUEUEING = """
featureGates: [flowControl]
flowControl: {defaultRequestTTL: 1s, enableEviction: true}
saturationDetector: {queueDepthThreshold: 1}
"""


@given(st.lists(st.tuples(st.sampled_from(("send", *STEPS)), st.integers(0, 99)), max_size=60))
def test_whatever_happens_counts_return_to_zero_and_hooks_pair_up(steps):
    calls, sent = [], []
    classes = [recorder(calls)]
    rig = Rig(QUEUEING, classes=classes)
    dispatcher = rig.dispatcher
    for step, n in steps:
        member, flying = rig.pool.servers[n % 3], [e for e in sent if e.ticket.shares]
        if step == "send":
            sent.append(rig.send(text(n * 9), priority=n % 3 - 1))
        elif step == "scrape":
            member.observe(Reading(waiting=n % 4, running=n % 5), rig.now)
        elif step == "miss":
            member.miss_report(rig.now + 9, 1)
        elif step == "reload":
            dispatcher.configure(
                policy(QUEUEING if n % 2 else "default", classes, dispatcher.tally)
            )
        elif step == "wait":
            rig.wait(n / 100)
        elif step == "cancel" and sent:
            dispatcher.end(sent[n % len(sent)].ticket, rig.now, error="Cancelled")
        elif flying and step == "retry":
            flying[0].fail(503)
        elif flying and step == "move":
            dispatcher.move(flying[0].ticket, member.address, rig.now)
        elif flying:
            getattr(flying[n % len(flying)], "begin" if step == "begin" else "finish")()
        assert all(min(e.waiting, e.running, e.in_flight_tokens) >= 0 for e in rig.pool.servers)
    for each in sent:
        dispatcher.end(each.ticket, rig.now, error="Cancelled")
    assert rig.idle and not dispatcher.queue
    assert not any(each.running for each in dispatcher.tally.requests.values())
    counts = Counter(call[:2] for call in calls if call[0] != "pick")
    assert all(counts["post_schedule", name] == counts["post_response", name] for name in "abc")


def test_an_empty_pool_or_subset_is_unavailable():
    assert Rig(count=0).send(priority=-1).outcome == (503, "rejected-no-endpoints")
    assert Rig().send(only="").outcome == (503, "rejected-no-endpoints")


def test_if_available_needs_a_cached_prefix():
    rig, headers = Rig(count=1), {"prefer": "if-available"}
    assert rig.send(text(99), headers=headers).refusal.status == 412
    rig.send(text(99))
    assert rig.send(text(99), headers=headers).to == "a"


def test_a_decision_is_explained():
    rig = Rig(["low-queue-filter", "queue-scorer"], waiting=[4, 0, 200])
    rig.send()
    (record,) = rig.dispatcher.explain("r0")
    assert record["decision"] == {
        "candidates": ["a", "b", "c"],
        "cached_tokens": {"a": 0, "b": 0, "c": 0},
        "profiles": [
            {
                "name": "default",
                "filters": [{"plugin": "low-queue-filter", "dropped": ["c"]}],
                "scores": {"a": {"queue-scorer": 0}, "b": {"queue-scorer": 1}},
                "picked": ["b"],
            }
        ],
        "endpoint": "b",
        "refusal": None,
    }


def test_clients_cannot_make_labels_without_end():
    rig = Rig(count=1)
    for i in range(2500):
        headers = {"x-llm-d-inference-fairness-id": f"t{i % 1201}"}
        rig.send(model=f"{i % 1100}" + "m" * 500, headers=headers).finish()
    labels = rig.dispatcher.tally.requests
    assert len({each[0] for each in labels}) == tally.MAX_LABEL_VALUES + 1
    assert len({each[2] for each in labels}) == tally.MAX_LABEL_VALUES + 1
    assert len(labels) <= 2001 and max(len(each[0]) for each in labels) == 200
    assert sum(each.total for each in labels.values()) == 2500


def rule(kind, name, day=1, **spec):
    metadata = {"name": name, "creationTimestamp": f"2026-01-0{day}T00:00:00Z"}
    return msgspec.convert({"metadata": metadata, "spec": spec}, kind)


def rewrite(name, day, model, *targets):
    matches = [{"model": {"value": model}}] if model else []
    targets = [{"modelRewrite": target, "weight": weight} for target, weight in targets]
    return rule(InferenceModelRewrite, name, day, rules=[{"matches": matches, "targets": targets}])


def test_an_exact_rewrite_beats_a_catch_all_and_then_the_oldest_wins():
    rig = Rig()
    rig.dispatcher.catalog = Catalog(
        [
            rewrite("new", 3, "m", ("newer", None)),
            rewrite("all", 1, None, ("anything", None)),
            rewrite("old", 2, "m", ("v1", 3), ("v2", 1)),
        ]
    )
    headers = {"x-llm-d-model-name-rewrite": "mine"}
    targets = Counter(rig.send(headers=headers).finish().request.target_model for _ in range(1000))
    assert targets == pytest.approx({"v1": 750, "v2": 250}, abs=50)
    body = json.loads(rig.send(model="other", unknown={"kept": 1.50}).request.body)
    assert body == {"model": "anything", "prompt": "hi", "unknown": {"kept": 1.5}}


def test_priority_comes_from_the_objective_or_the_models_criticality():
    rig = Rig()
    rig.dispatcher.catalog = Catalog(
        [
            rule(InferenceObjective, "high", priority=10),
            rule(InferenceObjective, "low", priority=-5),
            rule(InferenceModel, "a", modelName="vital", criticality="Critical"),
            rule(InferenceModel, "b", modelName="usual", targetModels=[{"name": "usual-v2"}]),
        ]
    )
    both = {"x-llm-d-inference-objective": "high", "x-gateway-inference-objective": "low"}
    assert rig.send(headers=both).request.priority == 10
    assert rig.send(headers={"x-gateway-inference-objective": "low"}).request.priority == -5
    assert rig.send(headers={"x-llm-d-inference-objective": "unknown"}).request.priority == 0
    assert rig.send(model="vital").request.priority == 1
    usual = rig.send(model="usual").request
    assert (usual.priority, usual.target_model) == (-1, "usual-v2")


STAGES = """
plugins:
- {type: prefill-filter}
- {type: decode-filter}
- {type: encode-filter}
- {type: always-disagg-multimodal-decider, name: media}
- {type: prefix-based-pd-decider, parameters: {nonCachedTokens: 100}}
- %s
schedulingProfiles:
- {name: prefill, plugins: [{pluginRef: prefill-filter}]}
- {name: decode, plugins: [{pluginRef: decode-filter}]}
- {name: encode, plugins: [{pluginRef: encode-filter}]}
"""
DECIDERS = "deciders: {prefill: prefix-based-pd-decider, encode: media}"
DISAGG = f"{{type: disagg-profile-handler, parameters: {{{DECIDERS}}}}}"
ROLES = [{"llm-d.ai/role": role} for role in ("prefill", "decode", "encode")]


@pytest.mark.parametrize("handler", [DISAGG, "{type: pd-profile-handler}"])
def test_only_a_long_uncached_prompt_is_prefilled_elsewhere(handler):
    rig = Rig(STAGES % handler, labels=ROLES)
    assert rig.send(text(99, "y")).finish().request.added_headers == {}
    sent = rig.send(text(500))
    assert (sent.to, sent.request.added_headers) == (
        "b",
        {"x-prefiller-host-port": "10.0.0.1:8000"},
    )
    assert (rig["a"].in_flight_tokens, rig["b"].in_flight_tokens) == (500, 0)
    sent.begin()
    assert (rig["a"].in_flight, rig["b"].in_flight) == (0, 1)
    assert rig.send(text(500)).request.added_headers == {}


def test_an_optional_stage_with_no_endpoint_is_skipped_but_decode_is_not():
    rig = Rig(STAGES % DISAGG, labels=ROLES)
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "u"}}]}]
    sent = rig.send(messages=picture, only="bc")
    assert sent.request.added_headers == {"x-encoder-hosts-ports": "10.0.0.3:8000"}
    assert rig.send(only="ac").outcome == (429, "rejected-saturated")


def test_a_header_can_choose_the_profile():
    rig = Rig(STAGES % "{type: header-profile-handler}", labels=ROLES)
    assert (rig.send(headers={"epp-profile": "prefill"}).to, rig.send().to) == ("a", "b")
