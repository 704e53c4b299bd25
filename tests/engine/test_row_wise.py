"""The resource plugins answer for one row exactly as they do for arrays."""

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.cluster.nodes import Nodes
from moorage.cluster.placed import Placed
from moorage.cluster.state import Cluster
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.plugins.node_resources_balanced_allocation import NodeResourcesBalancedAllocation
from moorage.plugins.node_resources_fit import NodeResourcesFit
from tests.support.builders import node, pod
from tests.support.world import World

NAMES = ("cpu", "memory", "ephemeral-storage", "example.com/card")
AMOUNTS = st.integers(0, 12) | st.integers(0, 10**4) | st.integers(2**52, 2**58)
RESOURCES = st.dictionaries(st.sampled_from(NAMES), AMOUNTS.map(str))
CHOSEN = st.lists(st.sampled_from(NAMES), unique=True)


def requesting(name, requests):
    spec = {"containers": [{"resources": {"requests": requests}}]}
    return msgspec.convert({"metadata": {"name": name, "uid": name}, "spec": spec}, Pod)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    nodes=st.lists(st.tuples(RESOURCES, st.lists(RESOURCES, max_size=3)), min_size=1, max_size=4),
    requests=RESOURCES,
    strategy=st.sampled_from(["LeastAllocated", "MostAllocated"]),
    weights=st.dictionaries(st.sampled_from(NAMES), st.integers(0, 100)),
    balanced=CHOSEN,
    ignored=CHOSEN,
)
def test_rows_and_arrays_agree(nodes, requests, strategy, weights, balanced, ignored):
    cluster = Cluster()
    for row, (amounts, running) in enumerate(nodes):
        status = {"allocatable": amounts | {"pods": "3"}}
        cluster.put_node(msgspec.convert({"metadata": {"name": f"n{row}"}, "status": status}, Node))
        for index, each in enumerate(running):
            cluster.add(Placed(requesting(f"p{row}-{index}", each), f"n{row}"))
    new, view, rows = requesting("new", requests), Nodes(cluster), range(len(nodes))
    resources = [{"name": name, "weight": weight} for name, weight in weights.items()]
    fit = NodeResourcesFit(
        ignoredResources=ignored, scoringStrategy={"type": strategy, "resources": resources}
    )
    balance = NodeResourcesBalancedAllocation(resources=[{"name": name} for name in balanced])

    rejects = fit.one_node(new, cluster.table.cells)[0]
    assert [rejects(row) for row in rows] == [
        any(each.mask[row] for each in fit.filter(new, view)) for row in rows
    ]
    for plugin in (fit, balance):
        if score := (plugin.one_node(new, cluster.table.cells) or (None, None))[1]:
            assert (
                [score(row) for row in rows] == plugin.score(new, view) + 0 * view.free("")
            ).all()


def test_a_resource_that_appears_later_is_seen_by_cached_shapes():
    world = World(*(node(f"n{n}") for n in range(8)), pod("first", gpu=1)).run()
    world.add(node("n0", cpu=5), pod("second", gpu=1)).run()
    world.add(node("n1", gpu=1)).run(seconds=20)
    assert list(world.placed.values()) == ["n1"]
