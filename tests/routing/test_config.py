import json
import re
from pathlib import Path

import pytest

from moorage.objects.errors import InputError
from moorage.routing.plugins import BUILT_IN, UNSUPPORTED
from moorage.routing.policy import check_config
from tests.support.routing import Rig, policy, text

PLUGIN_DOCS = Path(__file__).parents[2] / "docs/routing-plugins.md"


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ("kind: Pod", "kind is 'Pod'"),
        ("apiVersion: v1", "use llm-d.ai/v1 or"),
        ("plugin: []", "unknown field 'plugin'"),
        ("plugins: []\nplugins: []", "repeated"),
        ("plugins: [{name: x}]", "plugins[0]: lacks the required field 'type'"),
        ("featureGates: [flowcontrol]", "'flowcontrol' is unknown"),
        ("plugins: [{type: queue-scorrer}]", "did you mean queue-scorer?"),
        ("plugins: [{type: latency-scorer}]", "latency-scorer is not supported"),
        ("plugins: [{type: multicluster-x}]", "multicluster-x is not supported"),
        ("plugins: [{type: queue-scorer, parameters: {x: 1}}]", "queue-scorer: unknown field 'x'"),
        ("plugins: [{type: load-aware-scorer, parameters: {threshold: 0}}]", "threshold: expected"),
        ("plugins: [{type: queue-scorer}, {type: queue-scorer}]", "two plugins are named"),
        ("schedulingProfiles: [{name: p, plugins: [{pluginRef: q}]}]", "no plugin is named 'q'"),
        ("schedulingProfiles: [{name: p}, {name: p}]", "two profiles have this name"),
        ("schedulingProfiles: [{name: p}, {name: q}]", "it runs one profile and there are 2"),
        ("plugins: [{type: random-picker}, {type: max-score-picker}]", "several pickers"),
        ("plugins: [{type: disagg-profile-handler}]", "needs a scheduling profile named 'decode'"),
        ("flowControl: {defaultRequestTTL: 5}", "defaultRequestTTL: '5' is not a duration"),
        ("flowControl: {maxBytes: -1}", "is negative"),
        ("flowControl: {priorityBands: [{priority: 1}, {priority: 1}]}", "same priority"),
        (
            "plugins: [{type: queue-scorer}]\nsaturationDetector: {pluginRef: queue-scorer}",
            "'queue-scorer' is not a saturation detector",
        ),
        (
            (
                "plugins:\n"
                "- {type: decision-tree-filter, name: t, parameters: {current: {pluginRef: t}}}"
            ),
            "refers to itself",
        ),
        ("plugins: [{type: token-producer, parameters: {vllm: {url: x}}}]", "is not a URL"),
        ("dataLayer: {crossReplica: {syncerPluginRef: s}}", "share state through --state"),
        ("", "found 0 documents"),
        ("[1]", "must be a map, not a list"),
    ],
)
def test_a_mistake_is_named(config, problem):
    with pytest.raises(InputError, match=f"^epp.yaml: .*{re.escape(problem)}"):
        check_config(config, "epp.yaml")


def test_every_unknown_type_is_reported_at_once():
    with pytest.raises(InputError) as raised:
        check_config("plugins: [{type: dcgm-extractor}, {type: zzz}]", "epp.yaml")
    assert len(raised.value.problems) == 2


def test_a_file_saved_on_windows_with_empty_fields_loads():
    config = "kind: EndpointPickerConfig\r\nplugins:\r\n- type: queue-scorer\r\n  parameters:\r\n"
    assert check_config(config.encode("utf-16"), "epp.yaml") == []


def test_scores_are_weighted_and_plugins_may_be_named_before_they_are_declared():
    config = """
    schedulingProfiles:
    - name: p
      plugins: [{pluginRef: tree}, {pluginRef: q, weight: 2.5}, {pluginRef: kv-cache-scorer}]
    plugins:
    - {type: decision-tree-filter, name: tree, parameters: {current: {pluginRef: low-queue-filter}}}
    - {type: low-queue-filter}
    - {type: queue-scorer, name: q}
    - {type: kv-cache-scorer}
    """
    sent = Rig(config, waiting=[0, 4, 500], kv_usage=[0.5, 0.25, 0]).send()
    assert (sent.scores, sent.to) == ([3.0, 0.75], "a")


def test_the_older_places_of_parameters_still_count():
    config = """
    apiVersion: inference.networking.x-k8s.io/v1alpha1
    plugins:
    - type: no-hit-lru-scorer
    - {type: prefix-cache-scorer, parameters: {hashBlockSize: 512, maxPrefixBlocksToMatch: 2}}
    saturationDetector: {queueDepthThreshold: 2, metricsStalenessThreshold: 1s}
    """
    rig = Rig(config, waiting=[1])
    assert rig.dispatcher.saturation(0) == 0.5
    rig.send(text(1000))
    assert rig.send(text(1000)).request.cached_tokens[rig["a"]] == 256


def test_llm_ds_first_stable_version():
    config = """
    apiVersion: llm-d.ai/v1
    plugins:
    - {type: file-discovery, name: files, parameters: {path: endpoints.yaml}}
    - type: precise-prefix-cache-producer
      parameters: {kvEventsConfig: {podDiscoveryConfig: {replaySocketPort: 5559}}}
    dataLayer: {discovery: {endpoints: {pluginRef: files}}}
    requestHandler: {propagatePriority: true}
    """
    rig = Rig(config, engine=["vllm", "sglang"])
    assert rig.dispatcher.policy.discovery.name == "files"
    bodies = [rig.send(priority=7, only=name).ticket.body_to_send() for name in "ab"]
    assert [json.loads(each)["priority"] for each in bodies] == [-7, 7]


def test_gates_take_a_value():
    assert policy("featureGates: [flowControl]").config.flow_control_on
    assert not policy("featureGates: [flowControl=false]").config.flow_control_on


def test_the_manual_lists_every_type():
    supported, _, unsupported = PLUGIN_DOCS.read_text().partition("## Unsupported types")
    assert [name for name in BUILT_IN if f"`{name}`" not in supported] == []
    assert [name for name in UNSUPPORTED if f"`{name}`" not in unsupported] == []


def test_published_configurations_load_or_name_an_unsupported_type(shared_data):
    loaded = 0
    for path in sorted(shared_data.glob("routing/configs/*/*.yaml")):
        try:
            rig = Rig(path.read_text())
        except InputError as error:
            types = [re.search(r"type (\S+) is not supported", each) for each in error.problems]
            assert all(match and match[1] in UNSUPPORTED for match in types), path.name
        else:
            assert rig.send(text(200)).finish().to, path.name
            loaded += 1
    assert loaded >= 18
