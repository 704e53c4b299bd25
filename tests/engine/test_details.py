"""The details of a condition that random clusters do not give."""

import pytest

from moorage.engine import actions
from moorage.jobs.conventions.coscheduling import CoschedulingPodGroup
from tests.support.builders import in_queue, make, members, node, pod, queues, stamp
from tests.support.world import World, why

OWED = {"guaranteed": {"vcore": 4}}
PORT = {"containers": [{"ports": [{"hostPort": 80}], "resources": {"requests": {"cpu": "1"}}}]}
BUSY, WAITING = pod("busy", 4, on="n", labels=in_queue("b")), pod("p", 4, labels=in_queue("a"))


def tree(properties=None, **partition):
    own = {"name": "a", "resources": OWED, "properties": properties or {}}
    return queues(own, {"name": "b"}, **partition)


# The queues, the objects beside one node, the detail, and what is said of the pod `busy`.
SITUATIONS = {
    "preemption_delay": (tree(), [BUSY, WAITING], "may be evicted after the delay"),
    "fenced": (tree({"preemption.policy": "fence"}), [BUSY, WAITING], "outside the fence"),
    "preemption_off": (tree(preemption={"enabled": False}), [BUSY, WAITING], ""),
    "not_preemptible": (
        tree({"preemption.delay": "1s"}),
        [
            pod("busy", 4, on="n", labels=in_queue("b") | {"volcano.sh/preemptable": "false"}),
            WAITING,
        ],
        "marked as not preemptible",
    ),
    "stuck_terminating": (
        tree(),
        [pod("busy", 4, on="n", meta={"deletionTimestamp": stamp(-900)}), WAITING],
        "stuck terminating",
    ),
    "no_victims_will_do": (
        tree({"preemption.delay": "1s"}),
        [pod("busy", on="n", labels=in_queue("a"), **PORT), pod("p", labels=in_queue("a"), **PORT)],
        "in the same queue",
    ),
    "total_too_large": (
        None,
        [
            make(CoschedulingPodGroup, "g", spec={"minMember": 1, "minResources": {"cpu": "9"}}),
            *members("g", 1),
        ],
        None,
    ),
}


@pytest.mark.parametrize("code", SITUATIONS)
def test_a_condition_and_an_explanation_have_the_same_detail(code):
    config, objects, of_holder = SITUATIONS[code]
    world = World(node("n"), *objects, queues=config).run(5)
    condition = world.of(actions.SetCondition)[-1]
    found = why(world.engine, condition.pod.uid)
    assert (found.cause.details, found.cause.message) == ((code,), condition.message)
    assert [each.why for each in found.holders] == ([] if of_holder is None else [of_holder])
