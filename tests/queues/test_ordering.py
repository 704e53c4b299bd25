import pytest

from tests.queues.harness import GPU, Harness, queue

FAIR = {"application.sort.policy": "fair"}
BY_SHARE = {"application.sort.priority": "disabled"}
STRICT = {"moorage.dev/strict-fifo": True}


def fill(world, name, count, **fields):
    for n in range(count):
        world.add(f"{name}{n}", fields.get("in_queue", name), app=name)


def initials(names):
    return "".join(name[0] for name in names)


def test_fifo_is_by_priority_then_the_applications_age_then_the_pods():
    world = Harness(queue("q"))
    world.add("old-1", "q", app="old")
    world.add("new-1", "q", app="new")
    world.add("old-2", "q", app="old")
    world.add("old-urgent", "q", app="old", priority=1)
    world.add("late-urgent", "q", priority=2)
    assert world.run() == ["late-urgent", "old-urgent", "old-1", "old-2", "new-1"]


def test_with_priority_sorting_off_age_comes_first():
    world = Harness(queue("q", properties=BY_SHARE))
    world.add("old", "q")
    world.add("urgent", "q", priority=9)
    assert world.run() == ["old", "urgent"]


def test_fair_applications_take_turns_by_dominant_share():
    world = Harness(queue("q", queue("leaf"), properties=FAIR))
    for n in range(2):
        world.add(f"gpu{n}", "root.q.leaf", app="gpu", requests={GPU: 1})
    for n in range(5):
        world.add(f"cpu{n}", "root.q.leaf", app="cpu", cpu=3, requests={"memory": "1Gi"})
    assert initials(world.run()) == "gcccgcc"


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({"guaranteed": {"vcore": 30}}, {"guaranteed": {"vcore": 10}}),
        ({"most": {"vcore": 90}}, {"most": {"vcore": 30}}),
        ({"properties": {"moorage.dev/weight": 3}}, {}),
    ],
)
def test_queues_share_by_guarantee_or_maximum_or_weight(a, b):
    world = Harness(queue("a", **a), queue("b", **b))
    fill(world, "a", 20)
    fill(world, "b", 20)
    assert initials(world.run(16)).count("a") == 12


def test_between_equal_queues_the_one_with_more_pending_goes_first():
    world = Harness(queue("a"), queue("b"))
    fill(world, "a", 1)
    fill(world, "b", 2)
    assert initials(world.run()) == "bab"


def test_a_pod_that_ends_moves_its_queue_up():
    world = Harness(queue("a"), queue("b"))
    world.running("big", "a", cpu=10)
    fill(world, "a", 2)
    fill(world, "b", 4)
    assert initials(world.run(2)) == "bb"
    world.remove("big")
    assert initials(world.run(2)) == "aa"


@pytest.mark.parametrize(
    ("properties", "root", "first"),
    [
        ({}, {}, "high"),
        ({"priority.offset": -6}, {}, "low"),
        ({"priority.policy": "fence"}, {}, "low"),
        ({"priority.policy": "fence", "priority.offset": 6}, {}, "high"),
        ({"priority.offset": 2**31 - 1}, {}, "high"),
        ({"priority.offset": "lots"}, {}, "high"),
        ({}, BY_SHARE, "low"),
    ],
)
def test_priorities_between_queues(properties, root, first):
    tenant = queue("a", queue("x"), properties=properties)
    world = Harness(tenant, queue("b"), root={"properties": root})
    world.running("busy", "root.a.x")
    world.add("low", "b", priority=5)
    world.add("high", "root.a.x", priority=10)
    assert world.run(1) == [first]


def test_a_withdrawn_ask_is_not_given():
    world = Harness(queue("q"))
    world.tree.withdraw(world.add("p", "q"))
    assert not world.tree.ready
    assert world.run() == []


def behind_a_big_pod(properties, cpu=4, **fields):
    world = Harness(queue("q", most={"vcore": 4}, properties=properties, **fields))
    world.running("busy", "q", user="sue")
    world.add("big", "q", cpu=cpu, user="sue")
    world.add("small", "q")
    return world


def test_plain_fifo_skips_what_does_not_fit():
    assert behind_a_big_pod({}).run() == ["small"]


def test_strict_fifo_waits_for_it():
    world = behind_a_big_pod(STRICT)
    assert world.run() == []
    assert world.blocked["small"].message == (
        "queue root.q is strict FIFO, and application big goes first"
    )
    world.remove("busy")
    assert world.run() == ["big"]
    world.remove("big")
    assert world.run() == ["small"]


def test_strict_fifo_does_not_wait_for_what_can_never_fit_or_for_one_users_limit():
    assert behind_a_big_pod(STRICT, cpu=5).run() == ["small"]
    limits = [{"users": ["sue"], "maxresources": {"vcore": 2}}]
    assert behind_a_big_pod(STRICT, cpu=2, limits=limits).run() == ["small"]


def test_strict_fifo_waits_for_an_ask_without_a_node_until_it_is_hopeless():
    world = behind_a_big_pod(STRICT, cpu=2)
    parked = world.tree.next()
    assert world.run() == []
    world.tree.set_hopeless([parked], True)
    assert world.run() == ["small"]
