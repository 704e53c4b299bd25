"""Weighted scores of the default plugins, worked out from kube-scheduler's formulas."""

import pytest

from moorage.objects.node import HOSTNAME, ZONE
from tests.support.builders import GPU, node, pod
from tests.support.world import World

WEB = {"app": "web"}
MIB = 2**20


def scores(plugin, objects, candidate, args=None):
    config = [{"name": plugin, "args": args}] if args else []
    judgement = World(*objects, profile={"pluginConfig": config}).engine.view.judge(candidate)
    return [judgement.scores[name].get(plugin) for name in sorted(judgement.scores)]


# The pod takes `a` to 75% of its cpu and 25% of its memory, and `b` to 12.5% of both.
TWO = [node("a", 4, "16Gi", 4), node("b", 8, "16Gi", 8), pod("q", 2, "2Gi", on="a")]
RISING = {"shape": [{"utilization": 0, "score": 0}, {"utilization": 100, "score": 10}]}


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ({"type": "LeastAllocated"}, [50, 87]),
        ({"type": "MostAllocated"}, [50, 12]),
        (
            {
                "type": "MostAllocated",
                "resources": [{"name": "cpu", "weight": 3}, {"name": GPU, "weight": 1}],
            },
            [(75 * 3 + 50) // 4, (12 * 3 + 25) // 4],
        ),
        ({"type": "RequestedToCapacityRatio", "requestedToCapacityRatio": RISING}, [50, 12]),
    ],
)
def test_resource_strategies(strategy, expected):
    args = {"scoringStrategy": strategy}
    assert scores("NodeResourcesFit", TWO, pod("p", 1, "2Gi", 2), args) == expected


def test_a_pod_that_asks_for_nothing_counts_as_100m_and_200_mib():
    small = [node("a", 1, "1000Mi"), node("b", 2, "400Mi")]
    assert scores("NodeResourcesFit", small, pod("p", None)) == [(90 + 80) // 2, (95 + 50) // 2]


def test_balance_is_half_the_gap_between_two_resources():
    assert scores("NodeResourcesBalancedAllocation", TWO, pod("p", 1, "2Gi")) == [75, 100]
    assert scores("NodeResourcesBalancedAllocation", TWO, pod("p", None)) == [None, None]


def test_soft_taints_count_against_the_worst_node():
    def taints(*keys):
        return [{"key": key, "effect": "PreferNoSchedule"} for key in keys]

    nodes = node("a"), node("b", taints=taints("x", "ok")), node("c", taints=taints(*"xyz"))
    candidate = pod("p", tolerations=[{"key": "ok", "operator": "Exists"}])
    assert scores("TaintToleration", nodes, candidate) == [300, 3 * (100 - 33), 0]


def test_preferred_node_affinity_is_scaled_to_the_best_node():
    terms = [
        {"weight": weight, "preference": {"matchExpressions": [{"key": key, "operator": "Exists"}]}}
        for key, weight in (("x", 10), ("y", 30))
    ]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}
    nodes = node("a"), node("b", labels={"x": ""}), node("c", labels={"x": "", "y": ""})
    assert scores("NodeAffinity", nodes, pod("p", affinity=affinity)) == [0, 50, 200]


def test_an_image_counts_by_its_size_and_how_widespread_it_is():
    nodes = node("a", images=[{"names": ["model:latest"], "sizeBytes": 1000 * MIB}]), node("b")
    candidate = pod("p", containers=[{"image": "model"}])
    assert scores("ImageLocality", nodes, candidate) == [100 * (500 - 23) // (1000 - 23), 0]


def test_soft_spread_prefers_the_emptier_zone_and_shuns_nodes_with_none():
    """Two pods weigh round(2 ln 4) = 3, and none weigh 0."""
    nodes = node("a", labels={ZONE: "x"}), node("b", labels={ZONE: "y"}), node("c")
    placed = [pod(name, on="a", labels=WEB) for name in "qr"]
    rule = {"maxSkew": 2, "topologyKey": ZONE, "whenUnsatisfiable": "ScheduleAnyway"}
    rule["labelSelector"] = {"matchLabels": WEB}
    candidate = pod("p", labels=WEB, topologySpreadConstraints=[rule])
    assert scores("PodTopologySpread", [*nodes, *placed], candidate) == [2 * 25, 200, 0]


@pytest.mark.parametrize(
    ("args", "expected"),
    [(None, [0, 2 * 90, 200]), ({"hardPodAffinityWeight": 10}, [0, 2 * 50, 200])],
)
def test_pod_affinity_counts_both_ways(args, expected):
    def term(labels):
        return {"labelSelector": {"matchLabels": labels}, "topologyKey": HOSTNAME}

    shun = [{"weight": 10, "podAffinityTerm": term({"app": "noisy"})}]
    away = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": shun}}
    toward = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term(WEB)]}}
    placed = pod("q", on="a", labels={"app": "noisy"}), pod("r", on="c", affinity=toward)
    objects = *map(node, "abc"), *placed
    assert (
        scores("InterPodAffinity", objects, pod("p", labels=WEB, affinity=away), args) == expected
    )
