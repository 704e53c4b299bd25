import re

import pytest

from moorage import PodPlugin
from moorage.framework.profile import build_profiles, create_profiles
from moorage.framework.registry import Registry
from moorage.framework.settings import Settings, read_settings
from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError, MoorageError
from moorage.plugins import BUILT_IN

HEAD = "apiVersion: kubescheduler.config.k8s.io/v1\nkind: KubeSchedulerConfiguration\n"


def load(text, **keywords):
    return create_profiles(read_settings(HEAD + text, "c.yaml"), Registry(BUILT_IN), **keywords)


def scorers(plugins):
    profile = load(f"profiles: [{{plugins: {plugins}}}]").default
    short = (re.sub("[a-z]", "", step.name) + str(step.weight) for step in profile.score)
    return " ".join(each for each in short if not each.startswith("NRT"))


@pytest.mark.parametrize(
    ("plugins", "expected"),
    [
        ("{}", "TT3 NA2 NRF1 VB1 PTS2 IPA2 DR2 NRBA1 IL1"),
        (
            "{multiPoint: {enabled: [{name: TaintToleration}]}}",
            "TT1 NA2 NRF1 VB1 PTS2 IPA2 DR2 NRBA1 IL1",
        ),
        (
            (
                "{multiPoint: {disabled: [{name: NodeAffinity}],"
                " enabled: [{name: NodeAffinity, weight: 5}]}}"
            ),
            "TT3 NRF1 VB1 PTS2 IPA2 DR2 NRBA1 IL1 NA5",
        ),
        (
            (
                "{score: {enabled: [{name: ImageLocality, weight: 7}],"
                " disabled: [{name: NodeAffinity}]}}"
            ),
            "IL7 TT3 NRF1 VB1 PTS2 IPA2 DR2 NRBA1",
        ),
        (
            (
                "{score: {disabled: [{name: '*'}], enabled: [{name: NodeResourcesFit, weight: 4}]},"
                " multiPoint: {enabled: [{name: NodeResourcesFit, weight: 9}]}}"
            ),
            "NRF4",
        ),
        (
            (
                "{multiPoint: {disabled: [{name: '*'}],"
                " enabled: [{name: PrioritySort}, {name: DefaultBinder}]}}"
            ),
            "",
        ),
    ],
)
def test_merging(plugins, expected):
    assert scorers(plugins) == expected


def args(name, text):
    return f"profiles: [{{pluginConfig: [{{name: {name}, args: {text}}}]}}]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("percentageOfNodeToScore: 5", "c.yaml: unknown field 'percentageOfNodeToScore'"),
        ("percentageOfNodesToScore: 101", "percentageOfNodesToScore: expected 'int' <= 100"),
        ("parallelism: 1\nparallelism: 2", "parallelism"),
        ("podInitialBackoffSeconds: 11", "at least podInitialBackoffSeconds"),
        ("leaderElection: {leaseDuration: 5s}", "leaseDuration > renewDeadline"),
        ("leaderElection: {retryPeriod: '2'}", "leaderElection.retryPeriod: '2' is not a duration"),
        ("profiles: [{}, {schedulerName: a}]", "profiles[0].schedulerName: is required"),
        (
            "profiles: [{plugins: {score: {enabled: [{name: NodeAfinity}]}}}]",
            "did you mean NodeAffinity?",
        ),
        (
            "profiles: [{plugins: {score: {enabled: [{name: NodeName}]}}}]",
            "does not implement score",
        ),
        ("profiles: [{plugins: {filter: {enabled: [{name: EBSLimits}]}}}]", "no longer exists"),
        ("profiles: [{plugins: {bind: {disabled: [{name: '*'}]}}}]", "enable DefaultBinder"),
        ("profiles: [{plugins: {queueSort: {disabled: [{name: '*'}]}}}]", "exactly one plugin"),
        (
            args("NodeResourcesFit", "{scoringStrategy: {type: Most}}"),
            "scoringStrategy.type: invalid enum",
        ),
        (args("NodeResourcesFit", "{scoringStrategy: {type: RequestedToCapacityRatio}}"), "rising"),
        (args("NodeResourcesFit", "{kind: FitArgs}"), "change it to NodeResourcesFitArgs"),
        (
            args("PodTopologySpread", "{defaultConstraints: [{maxSkew: 1}]}"),
            "set defaultingType to List",
        ),
        (
            args("InterPodAffinity", "{hardPodAffinityWeight: 101}"),
            "plugin InterPodAffinity: hardPod",
        ),
    ],
)
def test_a_bad_configuration_is_refused_with_its_cause(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text)


def test_profiles_never_share_an_instance_and_names_pick_theirs():
    text = "profiles: [{schedulerName: a}, {schedulerName: b, percentageOfNodesToScore: 7}]"
    profiles = load(text, names=["b", "other"])
    assert [each.percentage_of_nodes_to_score for each in profiles.by_name.values()] == [7, 0]
    assert len({id(step.plugin) for step in profiles.steps}) == len(profiles.steps)


POLICY = """
import moorage
class _Base(moorage.PodPlugin):
    def score(self, pod, nodes): return self.args.get("points", 1)
class Mine(_Base):
    weight = 4
"""


def test_a_policy_files_plugins_come_after_the_built_in_ones_and_take_arguments(tmp_path):
    (tmp_path / "policy.py").write_text(POLICY, encoding="utf-8-sig")
    registry = Registry(BUILT_IN, [tmp_path / "policy.py"])
    last = create_profiles(
        read_settings(HEAD + args("Mine", "{points: 9}"), "c"), registry
    ).default.score[-1]
    assert (last.name, last.weight, last.plugin.args) == ("Mine", 4, {"points": 9})


@pytest.mark.parametrize(
    ("source", "message"),
    [("x = 1", "defines no plugin"), ("\n1 / 0", "line 2"), ("def", "SyntaxError")],
)
def test_a_bad_policy_file(tmp_path, source, message):
    (tmp_path / "policy.py").write_text(source)
    with pytest.raises(InputError, match=message):
        Registry(BUILT_IN, [tmp_path / "policy.py"])


def test_an_installed_package_offers_plugins_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "acme_policy.py").write_text(POLICY)
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[moorage.plugins]\nAcme = acme_policy:Mine\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert scorers("{multiPoint: {enabled: [{name: Acme}]}}").endswith("IL1 A4")


@pytest.mark.parametrize(("broken", "closed"), [("start", "CBA"), ("__init__", "CA")])
async def test_a_start_that_fails_half_way_closes_what_was_constructed(broken, closed):
    calls = []

    def close(self):
        calls.append(self.name)

    classes = [type(name, (PodPlugin,), {"close": close}) for name in "ABC"]
    setattr(classes[1], broken, lambda self: 1 / 0)
    with pytest.raises(MoorageError, match=r"plugin B.*ZeroDivisionError"):
        async with Lifetime() as lifetime:
            await build_profiles(lifetime, Settings(), Registry(BUILT_IN, classes=classes))
    assert "".join(calls) == closed
