import math

import pytest

from moorage.queues import Excess
from tests.queues.harness import GPU, Harness, queue

ON_NODE = {"key": "metadata.name", "operator": "In", "values": ["node"]}
REQUIRED = {"nodeSelectorTerms": [{"matchFields": [ON_NODE]}]}
PINNED = {
    "owners": [{"kind": "DaemonSet"}],
    "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": REQUIRED}},
}


def cores(n):
    return {"vcore": n}


def owner(n=2, **fields):
    return queue("owner", guaranteed=cores(n), **fields)


def occupy(world, path, count, **fields):
    for _ in range(count):
        world.running(f"v{len(world.asks)}", path, **fields)


def take_all(world, claim, lacking=("cpu",)):
    """The names of all the victims that a claim or an excess allows, taken newest first."""
    taken = []
    for ask in reversed(world.asks.values()) if claim else ():
        leaf, size = ask.application.queue, ask.resources
        if isinstance(claim, Excess):
            allowed = ask in claim.candidates(world.now) and claim.may_take([ask])
        else:
            reached = ask.charged and ask.priority <= claim.leaves.get(leaf, -math.inf)
            guards = claim.guards.get(leaf, ())
            allowed = reached and all(claim.can_spare(q, size, size, lacking) for q in guards)
        if allowed and not ask.preempted:
            world.tree.uncharge(ask)
            taken.append(ask)
    for victim in taken:
        world.tree.charge(victim)
    return [victim.pod.name for victim in taken]


def reclaimable(world, path="owner", **fields):
    return take_all(world, world.tree.reclaim([world.add("asker", path, **fields)], {}))


@pytest.mark.parametrize(
    ("asker", "partition", "fields"),
    [
        (queue("owner"), {}, {}),
        (queue("owner", guaranteed={GPU: 1}), {}, {}),
        (owner(), {}, {"cpu": 3}),
        (owner(), {}, {"preemptionPolicy": "Never"}),
        (owner(), {}, PINNED),
        (owner(), {"preemption": {"enabled": False}}, {}),
        (owner(properties={"preemption.policy": "fence"}), {}, {}),
    ],
)
def test_who_may_not_reclaim(asker, partition, fields):
    world = Harness(asker, queue("b"), **partition)
    occupy(world, "b", 4)
    assert reclaimable(world, **fields) == []


def test_victims_stop_at_their_guarantee_counting_those_already_leaving():
    world = Harness(owner(), queue("b", queue("x"), guaranteed=cores(2)))
    occupy(world, "root.b.x", 5)
    world.tree.set_preempted(world.asks["v4"], True)
    claim = world.tree.reclaim([world.add("asker", "owner")], {})
    assert take_all(world, claim) == ["v3", "v2"]


@pytest.mark.parametrize(
    ("guaranteed", "lacking", "taken"),
    [
        ({"vcore": 2, "memory": "100Gi"}, ["cpu"], 2),
        ({"vcore": 2, "memory": "100Gi"}, ["cpu", "memory"], 2),
        ({"vcore": 1, "memory": "3Gi"}, ["cpu"], 3),
        ({"vcore": 2, GPU: 8}, ["cpu"], 2),
        ({"vcore": 2, GPU: 8}, ["cpu", GPU], 0),
        ({"memory": "1Gi"}, ["cpu"], 4),
        ({"example.com/fpga": 1}, ["cpu"], 4),
    ],
)
def test_a_guarantee_shields_only_what_it_covers_and_the_asker_lacks(guaranteed, lacking, taken):
    world = Harness(owner(), queue("b", guaranteed=guaranteed))
    occupy(world, "b", 4, requests={"memory": "1Gi", GPU: 1})
    claim = world.tree.reclaim([world.add("asker", "owner")], {})
    assert len(take_all(world, claim, lacking)) == taken


@pytest.mark.parametrize(
    ("tenant", "taken"),
    [
        ({}, ["v1", "v0"]),
        ({"guaranteed": cores(2)}, ["v1", "v0"]),
        ({"properties": {"preemption.policy": "fence"}}, ["v0"]),
        ({"most": cores(2)}, ["v0"]),
        ({"properties": {"preemption.policy": "disabled"}}, ["v1"]),
        ({"properties": {"priority.offset": -1}}, ["v0"]),
    ],
)
def test_how_far_the_search_goes(tenant, taken):
    world = Harness(queue("t", owner(), queue("sibling"), **tenant), queue("outside"))
    occupy(world, "root.t.sibling", 1, cpu=2)
    occupy(world, "outside", 1)
    assert reclaimable(world, "root.t.owner") == taken


def test_siblings_under_one_guarantee_reclaim_only_from_outside_it():
    world = Harness(queue("t", queue("a"), queue("b"), guaranteed=cores(2)), queue("outside"))
    occupy(world, "root.t.b", 1)
    occupy(world, "outside", 1)
    assert reclaimable(world, "root.t.a") == ["v1"]


@pytest.mark.parametrize(
    ("ours", "theirs", "priorities"),
    [
        ({}, {}, [0, 5]),
        ({"priority.offset": 5}, {}, [0, 5, 10]),
        ({}, {"priority.offset": 1}, [0]),
        ({"priority.policy": "fence"}, {}, [0]),
        ({}, {"priority.policy": "fence", "priority.offset": 5}, [0, 5, 10, 15]),
        ({}, {"priority.policy": "fence", "priority.offset": 6}, []),
        ({}, {"preemption.policy": "fence"}, [0, 5]),
    ],
)
def test_effective_priority(ours, theirs, priorities):
    world = Harness(owner(properties=ours), queue("b", properties=theirs))
    for priority in (15, 10, 5, 0):
        world.running(str(priority), "b", priority=priority)
    assert reclaimable(world, priority=5) == list(map(str, priorities))


@pytest.mark.parametrize(("opted_in", "taken"), [(True, ["lower"]), (False, [])])
def test_priority_preemption_inside_a_leaf(opted_in, taken):
    world = Harness(
        queue("q", properties={"moorage.dev/priority-preemption": opted_in}), queue("b")
    )
    world.running("lower", "q", priority=1)
    world.running("equal", "q", priority=2)
    world.running("elsewhere", "b")
    assert take_all(world, world.tree.outrank([world.add("asker", "q", priority=2)])) == taken


def shrink(world, most, delay="60s", enabled=True):
    children = queue("a", guaranteed=cores(2)), queue("b")
    top = queue("top", *children, most=cores(most), properties={"quota.preemption.delay": delay})
    world.reconfigure(top, preemption={"quotapreemptionenabled": enabled})


@pytest.fixture
def crowded():
    world = Harness()
    shrink(world, 8)
    occupy(world, "root.top.a", 6)
    occupy(world, "root.top.b", 2)
    return world


def test_an_excess_is_divided_by_use_above_guarantee(crowded):
    shrink(crowded, 5)
    assert crowded.tree.quota_preemptions(59) == []
    a, b = crowded.tree.quota_preemptions(60)
    assert (a.amounts, b.amounts) == ({"cpu": 2000}, {"cpu": 1000})
    assert (take_all(crowded, a), take_all(crowded, b)) == (["v5", "v4"], ["v7"])
    assert a.reason == "queue root.top is over its maximum of 5 cpu"
    assert crowded.tree.next_time() == 120


def test_an_excess_smaller_than_each_leafs_pods_is_still_freed_and_no_more(crowded):
    shrink(crowded, 7)
    freed = []
    for excess in crowded.tree.quota_preemptions(60):
        for name in take_all(crowded, excess):
            crowded.tree.set_preempted(crowded.asks[name], True)
            freed.append(name)
    assert freed == ["v5"]


def test_the_clock_of_quota_preemption(crowded):
    shrink(crowded, 6)
    crowded.wait(10)
    shrink(crowded, 7, delay="20s")
    assert crowded.tree.next_time() == 20
    crowded.remove("v0")
    assert crowded.tree.quota_preemptions(1000) == []
    shrink(crowded, 2, enabled=False)
    assert crowded.tree.quota_preemptions(1000) == []
