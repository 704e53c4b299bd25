"""The builders, `judge`, `place`, and loading a policy file."""

import pytest

import moorage.testing
from moorage import PodPlugin, Reject, RequestPlugin
from moorage.framework import loading
from moorage.framework.loading import load_file
from moorage.framework.registry import Registry
from moorage.objects.errors import InputError
from moorage.plugins import BUILT_IN
from moorage.testing import endpoint, judge, node, place, pod


class Likes(PodPlugin):
    weight = 50
    closed = 0

    def filter_node(self, pod, node):
        return "node(s) were disliked" if node.name == self.args.get("not") else None

    def score(self, pod, nodes):
        return 80 * nodes.has_name([self.args["name"]])

    def close(self):
        Likes.closed += 1


def test_the_public_names():
    assert moorage.testing.__all__ == ["check_plugin", "endpoint", "judge", "node", "place", "pod"]


def test_builders_take_quantities_and_fields_as_manifests_do():
    taint = {"key": "k", "effect": "NoSchedule"}
    built = node("n", cpu="1500m", gpu=2, resources={"example.com/x": 3}, spec={"taints": [taint]})
    assert {
        "cpu": 1500,
        "nvidia.com/gpu": 2,
        "example.com/x": 3,
    }.items() < built.allocatable.items()
    asking = pod("p", cpu=0.5, memory="1Ki", on="n", spec={"tolerations": [{"key": "k"}]})
    assert (asking.requests, asking.spec.node_name) == ({"cpu": 500, "memory": 1024}, "n")
    assert asking.tolerates(built.spec.taints[0])
    assert endpoint("e", kv_usage=0.5).kv_usage == 0.5


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pod("p", memory="lots"), "lots"),
        (lambda: node("n", cpu="many"), "many"),
        (lambda: endpoint("e", wating=1), "no 'wating'"),
        (lambda: pod("p", spec={"node_selector": {"a": "b"}}), "spelt nodeSelector"),
        (lambda: node("n", status={"imagse": []}), "'imagse'"),
    ],
)
def test_a_slip_in_a_builder_is_an_error(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_judge_gives_unweighted_scores_and_reasons():
    objects = [node("a"), node("b"), node("c"), node("d"), pod("big", cpu=8, on="d")]
    assert judge(Likes, pod("p"), objects, args={"name": "a", "not": "c"}) == {
        "a": 80,
        "b": 0,
        "c": "node(s) were disliked",
        "d": "Insufficient cpu",
    }


def test_place_schedules_preempts_and_closes():
    before = Likes.closed
    objects = [node("a"), node("b"), pod("low", cpu=8, on="a"), pod("high", priority=9)]
    objects.append(pod("huge", cpu=9))
    placed = place(Likes, objects, args={"name": "a", "not": "b"})
    assert placed == {"low": None, "high": "a", "huge": None}
    assert Likes.closed == before + 1


async def test_the_kit_works_inside_an_async_test():
    assert place(Likes, [node("a"), node("b"), pod("p")], args={"name": "b"}) == {"p": "b"}


@pytest.mark.parametrize("hook", ["filter", "pod_added", "reserve"])
def test_an_error_in_a_hook_fails_the_test_at_the_authors_line(hook):
    def fails(*args):
        return Reject(1 / 0, "never")

    line = fails.__code__.co_firstlineno + 1
    with pytest.raises(AssertionError, match=rf"division by zero \(test_kit.py, line {line}\)"):
        place(type("Mine", (PodPlugin,), {hook: fails}), [node("a"), pod("p")])


def test_a_file_gives_its_own_public_classes_in_order(tmp_path):
    path = tmp_path / "policy.py"
    path.write_text(
        "from moorage import PodPlugin, RequestPlugin\r\n"
        "class _Helper(PodPlugin): ...\r\n"
        "class Z(_Helper): ...\r\n"
        "class R(RequestPlugin): ...\r\n"
        "class A(PodPlugin): name = 'é'\r\n"
        "Alias = Z\r\n",
        "utf-8-sig",
    )
    assert [each.name for each in load_file(path, PodPlugin)] == ["Z", "é"]
    assert [each.name for each in load_file(path, RequestPlugin)] == ["R"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef f(:\n", r"SyntaxError: .*line 2\)"),
        ("import json\n\njson.loads('')", r"JSONDecodeError: .*\(policy.py, line 3\)"),
        ("raise SystemExit(0)", "SystemExit"),
        ("class Mine: ...", "defines no plugin"),
        ("import moorage\nclass NodePorts(moorage.PodPlugin): ...", "two plugins are called"),
    ],
)
def test_a_wrong_file_is_refused_with_the_line(tmp_path, source, message):
    (tmp_path / "policy.py").write_text(source)
    with pytest.raises(InputError, match=message):
        Registry(BUILT_IN, [tmp_path / "policy.py"])


def test_a_misspelt_hook_is_pointed_out_but_a_helper_is_not(tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(loading.log, "warning", lambda text, *args: said.append(text % args))
    (tmp_path / "policy.py").write_text(
        "import moorage\n"
        "class Mine(moorage.PodPlugin):\n"
        "    def socre(self, pod, nodes): return self.filters()\n"
        "    def PreFilter(self, pod): ...\n"
        "    def filters(self): ...\n"
    )
    load_file(tmp_path / "policy.py", PodPlugin)
    assert said == [
        "Mine.socre (policy.py, line 3) is never called; did you mean score?",
        "Mine.PreFilter (policy.py, line 4) is never called; did you mean pre_filter?",
    ]
