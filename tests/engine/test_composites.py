import random

import pytest

from moorage.engine.actions import SetStatus
from tests.support.builders import node, pod
from tests.support.composites import composite, members, pod_group
from tests.support.world import World


def serving(**fields):
    """A router, and either of two groups of workers, all in one zone."""
    return [
        composite("top", 2, topology="zone"),
        pod_group("router", 1, "top"),
        composite("decode", 1, "top"),
        *(pod_group(name, 2, "decode") for name in "ab"),
        *members("router", 1, **fields),
        *members("a", 2, **fields),
        *members("b", 2, **fields),
    ]


def zone(name, cpu):
    return node(name, cpu, labels={"zone": name})


def conditions(world):
    writes = world.of(SetStatus)
    return {each.target.name: each.status["conditions"][0]["status"] for each in writes}


@pytest.mark.parametrize("seed", range(30))
def test_it_starts_with_enough_whole_groups_in_whatever_order_its_objects_come(seed):
    objects, world = serving(), World(zone("x", 2), zone("y", 2))
    random.Random(seed).shuffle(objects)
    for each in objects:
        assert not world.add(each).run(5).placed
    assert conditions(world)["top"] == "False"
    world.add(zone("z", 4)).run(20)
    started = "a" if "a-0" in world.placed else "b"
    assert world.placed == dict.fromkeys(["router-0", f"{started}-0", f"{started}-1"], "z")
    true = {name for name, status in conditions(world).items() if status == "True"}
    assert true == {"top", "router", "decode", started}
    assert len(world.add(zone("z", 5)).run(20).placed) == 5


def test_the_groups_of_a_basic_composite_wait_for_it_and_not_for_each_other():
    world = World(zone("x", 2), *(pod_group(n, 2, "top") for n in "ab"))
    world.add(*members("a", 2, cpu=2), *members("b", 2)).run(5)
    assert world.why("b-0").endswith("waiting for CompositePodGroup default/top to exist")
    assert set(world.add(composite("top")).run(5).placed) == {"b-0", "b-1"}


@pytest.mark.parametrize("order", [1, -1], ids=["groups first", "pods first"])
def test_after_a_restart_one_spare_group_is_evicted_whole(order):
    world = World(zone("x", 5), *serving(on="x")[::order]).run(5)
    world.add(pod("urgent", 1, priority=10)).run(5)
    assert world.evicted in (["a-0", "a-1"], ["b-0", "b-1"])


def test_members_wait_again_when_their_pod_group_is_deleted():
    objects = [composite("top", 1), pod_group("a", 2, "top")]
    world = World(zone("x", 1), *objects, *members("a", 2)).run(5)
    world.engine.delete(objects[1])
    assert not world.add(zone("x", 2)).run(20).placed
    assert "waiting for PodGroup default/a" in world.why("a-0")
    assert len(world.add(objects[1]).run(5).placed) == 2


def test_a_pod_group_that_does_not_fit_says_so():
    world = World(zone("x", 1), pod_group("a", 2, ""), *members("a", 2)).run(5)
    assert conditions(world) == {"a": "False"}
