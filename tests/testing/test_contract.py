"""`check_plugin` catches each kind of breach, and says where."""

import itertools
import random
import re

import pytest

from moorage import Allocation, NodeCounter, PodPlugin, Reads, Reject, Request, RequestPlugin
from moorage.testing import check_plugin, endpoint, node, pod

OBJECTS = [
    node("a", labels={"disk": "ssd", "zone": "x"}),
    node("b", cpu=4, labels={"zone": "x"}),
    pod("running", on="a", labels={"app": "web"}),
    pod("p", labels={"app": "web"}),
    pod("q", cpu=2),
]
EVERYTHING = Reads(pod=["metadata", "spec"], node=["labels", "allocatable", "pods"])
LOCAL = Reads(pod=["metadata", "spec"], node=["labels", "allocatable", "pods"], node_local=True)
_serials = itertools.count()


def plugin(base=PodPlugin, **members):
    return type("Mine", (base,), members)


def scoring(function, reads=None, **members):
    return plugin(score=function, reads=reads, **members)


class Counting(PodPlugin):
    reads = LOCAL

    def __init__(self):
        self.count, self.calls, self.total, self.serial = NodeCounter(), 0, 0, next(_serials) % 100

    def score(self, pod, nodes):
        return nodes.counts(self.count)

    def pod_added(self, pod, node):
        self.count.add(node)
        self.total += 1

    def pod_removed(self, pod, node):
        self.count.add(node, -1)
        self.total -= 1


def counts_calls(self, pod, nodes):
    self.calls += 1
    return self.calls


def relabels(self, pod, nodes):
    pod.labels["seen"] = "yes"


def counts_allocations(self, pod, node):
    self.calls += 1
    return Allocation({"seat": str(self.calls)})


def evictable_once(self, pod, *nodes):
    self.calls += 1
    return Reject(True, "no", evictable=self.calls == 1)


BREACHES = {
    "a score that counts calls": (plugin(Counting, score=counts_calls), "keep hooks pure"),
    "a random score": (scoring(lambda *args: 100 * random.random()), "keep hooks pure"),
    "an allocation that counts": (plugin(Counting, allocate=counts_allocations), "keep hooks pure"),
    "a verdict that hardens": (plugin(Counting, filter=evictable_once), "keep hooks pure"),
    "a normaliser that counts": (plugin(Counting, normalize_score=counts_calls), "keep hooks pure"),
    "a post_filter that counts": (
        plugin(Counting, post_filter=lambda self, pod: str(counts_calls(self, pod, ()))),
        "keep hooks pure",
    ),
    "a changed pod": (scoring(relabels), "changed a pod or node"),
    "state from outside": (plugin(Counting, score=lambda self, *_: self.serial), "after a restart"),
    "too high": (scoring(lambda *args: [0, 101]), r"gave p \[0, 101\]; scores go from 0 to 100"),
    "negative": (plugin(score_node=lambda *args: -1), "scores go from 0 to 100"),
    "NaN": (scoring(lambda *args: float("nan")), "scores go from 0 to 100"),
    "normalised too high": (
        scoring(lambda *args: 1, normalize_score=lambda self, pod, scores: 500 * scores),
        r"Mine\.normalize_score",
    ),
    "an exception": (scoring(lambda self, pod, nodes: pod.labels["app"] and 1), "KeyError: 'app'"),
    "no undo": (plugin(Counting, pod_removed=lambda *args: None), "must undo pod_added exactly"),
    "too much undone": (
        plugin(
            Counting, pod_removed=lambda self, pod, node: self.count.add(node, -self.count[node])
        ),
        "must undo pod_added exactly",
    ),
    "an undo that raises": (plugin(Counting, pod_removed=lambda *args: 1 / 0), "ZeroDivisionError"),
    "pod labels": (
        scoring(lambda s, pod, n: len(pod.labels), Reads()),
        "add 'labels' to reads.pod",
    ),
    "pod spec": (
        scoring(lambda s, pod, n: len(pod.spec.tolerations), Reads(pod=["spec.priority"])),
        "add 'spec.tolerations' to reads.pod",
    ),
    "pod labels, to normalise": (
        scoring(lambda *args: 1, Reads(), normalize_score=lambda s, pod, n: len(pod.labels)),
        "add 'labels' to reads.pod",
    ),
    "node labels": (
        scoring(lambda s, p, nodes: nodes.has_label("disk"), Reads()),
        "add 'labels' to reads.node",
    ),
    "node taints": (
        plugin(reads=Reads(), score_node=lambda s, p, node: len(node.node.spec.taints)),
        "add 'taints' to reads.node",
    ),
    "free room": (
        scoring(lambda s, p, nodes: nodes.free("cpu") > 0, Reads(node=["allocatable"])),
        "add 'requested' to reads.node",
    ),
    "other kinds": (
        scoring(lambda self, p, n: len(list(self.cluster.list("Service"))), EVERYTHING),
        "add that to reads.kinds",
    ),
    "pods, through state": (
        plugin(Counting, reads=Reads(), score=lambda self, *_: self.total),
        "add 'pods' to reads.node",
    ),
    "local, but relative": (
        scoring(lambda s, p, n: 100 * n.allocatable("cpu") / n.allocatable("cpu").max(), LOCAL),
        "node_local must be False",
    ),
    "local, but by zone": (
        scoring(lambda s, p, nodes: nodes.sum_by_label("zone", nodes.requested("pods")), LOCAL),
        "node_local must be False",
    ),
    "local, but with a total": (
        plugin(Counting, score=lambda self, *_: self.total),
        "node_local must be False",
    ),
}


@pytest.mark.parametrize("name", BREACHES)
def test_each_breach_is_caught(name):
    kind, message = BREACHES[name]
    objects = [*OBJECTS[:3], pod("p", labels={"app": "web"}), pod("q", cpu=2)]
    with pytest.raises(AssertionError, match=message) as caught:
        check_plugin(kind, objects)
    assert re.search(r"\(test_contract\.py, line \d+\)", str(caught.value))


@pytest.mark.parametrize(
    "kind",
    [
        Counting,
        plugin(Counting, reads=None),
        plugin(Counting, reads=EVERYTHING, score=lambda self, *_: self.total),
        plugin(
            Counting,
            score=lambda s, p, nodes: nodes.allocatable("cpu"),
            normalize_score=lambda s, p, scores: 100 * scores / scores.max(),
        ),
        scoring(lambda s, pod, n: pod.requests["cpu"] // 100, Reads(pod=["requests"])),
        scoring(lambda s, pod, n: len(pod.key), Reads(pod=["name", "namespace"])),
        plugin(reads=LOCAL, filter=lambda s, p, n: Reject(n.count_pods({"app": "web"}) > 0, "x")),
    ],
)
def test_a_plugin_that_keeps_its_contract_passes(kind):
    assert check_plugin(kind, OBJECTS) is None


@pytest.mark.parametrize(
    ("kind", "objects", "message"),
    [
        (Counting, OBJECTS[:3], "at least one node and one pending pod"),
        (plugin(applies_to=lambda *args: False), OBJECTS, "nothing is checked"),
        (plugin(RequestPlugin), [Request()], "at least one endpoint"),
    ],
)
def test_examples_that_would_check_nothing_are_refused(kind, objects, message):
    with pytest.raises(ValueError, match=message):
        check_plugin(kind, objects)


def overwrites(self, request, endpoints):
    endpoints[0].waiting = 9


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"score": lambda s, r, endpoints: [50, 0]}, "scores go from 0 to 1"),
        ({"score": lambda s, r, endpoints: [1]}, "one score for each"),
        ({"score": lambda s, r, e: [random.random() for _ in e]}, "in a second run"),
        ({"filter": lambda s, r, e: [endpoint("stranger")]}, "endpoints that were given"),
        ({"pre_schedule": overwrites}, "changed waiting of endpoint a"),
        ({"pre_schedule": lambda s, r, e: r.headers.update(x="y")}, "changed headers of request"),
        ({"post_response": lambda s, r, e, reply: 1 / reply.status}, "failed in post_response"),
    ],
)
def test_each_breach_of_a_request_plugin_is_caught(hooks, message):
    with pytest.raises(AssertionError, match=message):
        check_plugin(plugin(RequestPlugin, **hooks), [endpoint("a"), endpoint("b"), Request()])


def test_a_request_plugin_may_draw_from_the_requests_randomness():
    kind = plugin(RequestPlugin, score=lambda s, request, e: [request.random.random() for _ in e])
    assert check_plugin(kind, [endpoint("a"), endpoint("b", waiting=2)]) is None
