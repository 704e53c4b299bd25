"""Room and quota that are kept for a job that waits, and who may use them meanwhile."""

import pytest

from moorage.engine.making_room.reserve import PLACES
from tests.support.builders import in_queue, members, node, pod, pod_group, queues
from tests.support.world import World

INTERRUPTIBLE = {"moorage.dev/interruptible": "true"}


def gang(name, size, **keywords):
    return pod_group(name, size), *members(name, size, **keywords)


def half_cleared(**keywords):
    """A gang needs both nodes, and one is idle."""
    return World(
        node("a"), node("b"), pod("busy", 4, on="a", **keywords), *gang("g", 2, cpu=4)
    ).run()


def test_a_pod_kept_out_of_reserved_room_is_told_so():
    world = half_cleared().add(pod("small", at=5)).run(60)
    assert world.why("small") == "there is room for it, but that is reserved for gang default/g."
    assert "small" in world.finish("g-0", "g-1").run().placed


@pytest.mark.parametrize(("limit", "starts"), [(900, True), (1100, False)])
def test_a_pod_that_will_have_ended_in_time_may_use_it(limit, starts):
    world = half_cleared(activeDeadlineSeconds=1000)
    assert (
        "small" in world.add(pod("small", activeDeadlineSeconds=limit, at=5)).run().placed
    ) == starts


def test_an_interruptible_pod_uses_it_and_goes_when_only_it_is_in_the_way():
    world = half_cleared().add(pod("guest", annotations=INTERRUPTIBLE, at=5)).run(60)
    assert (world.placed["guest"], world.evicted) == ("b", [])
    assert world.finish("busy").run().evicted == ["guest"]
    assert sorted(world.finish("guest").run().placed) == ["g-0", "g-1"]


def test_an_interruptible_pod_that_was_there_first_is_waited_for():
    assert half_cleared(annotations=INTERRUPTIBLE).run(60).evicted == []


def test_only_the_first_few_jobs_reserve_and_the_rest_of_the_room_stays_in_use():
    cluster = [node(f"n{n}", 9, gpu=8) for n in range(60)]
    running = [pod(f"r{n}", 1, gpu=4, on=f"n{n}") for n in range(60)]
    waiting = [each for n in range(50) for each in gang(f"g{n}", 2, cpu=8, gpu=8, at=n / 10)]
    world = World(*cluster, *running, *waiting).run()
    assert list(world.reserved) == [f"gang default/g{n}" for n in range(PLACES)]
    world.add(*(pod(f"small{n}", gpu=4, at=9) for n in range(60))).run()
    assert sum(name.startswith("small") for name in world.placed) == 60 - 2 * PLACES
    first = [f"r{name[1:]}" for name in world.reserved["gang default/g0"]]
    assert "g0-0" in world.finish(*first).run().placed
    assert list(world.reserved) == [f"gang default/g{n + 1}" for n in range(PLACES)]


def test_a_reservation_leaves_free_what_its_job_will_not_need():
    running = pod("busy", 8, gpu=4, on="a"), *gang("g", 1, cpu=10, gpu=8)
    world = World(node("a", 16, gpu=8), *running).run()
    world.add(pod("cpus", 6, at=5), pod("gpu", 0, gpu=1, at=5), pod("more", 1, at=6)).run()
    assert sorted(world.placed) == ["busy", "cpus"]
    assert "g-0" in world.finish("busy").run().placed


def test_smaller_pods_cannot_keep_taking_the_quota_that_a_gang_waits_for():
    config = queues({"name": "q", "resources": {"max": {"vcore": 4}}})
    running = [pod(f"r{n}", on="a", labels=in_queue("q", f"r{n}")) for n in range(4)]
    world = World(
        node("a", 64), *running, *gang("g", 3, labels=in_queue("q", "g")), queues=config
    ).run()
    for n in range(3):
        world.add(pod(f"s{n}", at=20, labels=in_queue("q", f"s{n}"))).finish(f"r{n}").run(15)
        assert n == 2 or world.why("s0") == "the quota that it needs is reserved for gang default/g"
    assert sorted(world.placed) == ["g-0", "g-1", "g-2", "r3"]


def test_quota_that_servers_hold_is_not_waited_for():
    config = queues({"name": "q", "resources": {"max": {"vcore": 4}}})
    server = pod("server", 2, on="a", owner="ReplicaSet", labels=in_queue("q", "s"))
    world = World(
        node("a", 64), server, *gang("g", 3, labels=in_queue("q", "g")), queues=config
    ).run()
    assert "small" in world.add(pod("small", at=20, labels=in_queue("q"))).run().placed


@pytest.mark.parametrize("size", [1, 3], ids=["a pod", "a gang"])
def test_no_borrower_starts_in_room_that_is_about_to_be_reclaimed(size):
    config = queues({"name": "owner", "resources": {"guaranteed": {"vcore": 4}}}, {"name": "b"})
    running = [pod(f"r{n}", on="a", labels=in_queue("b")) for n in range(4)]
    asked = {"at": 10, "labels": in_queue("owner")}
    asker = gang("g", 3, **asked) if size > 1 else [pod("g-0", 3, **asked)]
    world = World(node("a"), *running, *asker, queues=config).run(1)
    world.finish("r0").add(pod("late", at=11, labels=in_queue("b"))).run(28)
    assert "late" not in world.placed and world.evicted == []
    assert len(world.run(2).evicted) == 2
    assert "g-0" in world.finish(*world.evicted).run().placed
