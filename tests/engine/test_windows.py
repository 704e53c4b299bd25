"""Nodes that are down, or kept for a queue, between two times."""

import random

import pytest
from msgspec.structs import replace

from moorage.engine import actions
from tests.support.builders import START, in_queue, members, node, pod, pod_group, queues, stamp
from tests.support.world import World, why

INTERRUPTIBLE = {"moorage.dev/interruptible": "true"}
TEAMS = [{"name": "a", "queues": [{"name": "x"}]}, {"name": "b"}]


def annotated(base, **said):
    annotations = {f"moorage.dev/reserved-{key.strip('_')}": text for key, text in said.items()}
    return replace(base, metadata=replace(base.metadata, annotations=annotations))


def booked(name="n", start=1000, end=2000, queue="", **more):
    said = {"from_": stamp(start), "until": stamp(end)} | ({"for_": queue} if queue else {})
    return annotated(node(name, **more), **said)


@pytest.mark.parametrize(
    ("said", "starts"),
    [
        ({}, False),
        ({"activeDeadlineSeconds": 960}, True),
        ({"activeDeadlineSeconds": 961}, False),
        ({"activeDeadlineSeconds": 990, "terminationGracePeriodSeconds": 0}, True),
        ({"annotations": INTERRUPTIBLE}, True),
        ({"owner": "DaemonSet"}, True),
        ({"priority": 10**9, "tolerations": [{"operator": "Exists"}]}, False),
    ],
)
def test_only_what_is_sure_to_be_gone_starts_before_a_window(said, starts):
    assert ("p" in World(booked(), pod("p", **said)).run().placed) == starts


def test_a_pod_is_told_why_and_starts_the_moment_that_the_window_ends():
    world = World(booked(), pod("p")).run(989)
    assert "1 node(s) had a window that begins before the pod is sure to end" in world.why("p")
    assert world.engine.next_time() == START + 1000
    assert "1 node(s) were down for maintenance" in world.run(1).why("p")
    assert world.engine.next_time() == START + 2000 and not world.run(999).placed
    assert world.run(1).placed == {"p": "n"} and world.engine.next_time() is None


@pytest.mark.parametrize("now", [10, 1500])
@pytest.mark.parametrize("queue", ["root.a", "a", "Root.A.x"])
def test_nodes_kept_for_a_queue_take_its_pods_alone(now, queue):
    pods = pod("theirs", labels=in_queue("b")), pod("ours", labels=in_queue("a.x"))
    world = World(booked(queue=queue), *pods, queues=queues(*TEAMS), now=now).run()
    assert list(world.placed) == ["ours"]
    assert ("kept for queue root.a" in world.why("theirs")) == (now == 1500)


def test_taking_the_window_away_or_moving_it_wakes_a_gang():
    for edited in (node("n"), booked(start=9000, end=9999), booked(start=1, end=2)):
        gang = pod_group("g", 2), *members("g", 2, activeDeadlineSeconds=5000)
        world = World(booked(), *gang).run(60)
        assert not world.placed and len(world.add(edited).run(10).placed) == 2


@pytest.mark.parametrize(
    ("said", "named"),
    [
        ({"from_": "tomorrow"}, "reserved-from: tomorrow"),
        ({"until": "2030-01-05T09:00:00"}, "reserved-until: 2030-01-05T09:00:00 is not a time"),
        ({"from_": "", "until": stamp(1)}, "reserved-from"),
        ({"from_": stamp(2), "until": stamp(1)}, "is not after"),
        ({"from_": stamp(1), "until": stamp(2), "for_": "a, b"}, "reserved-for: a, b"),
    ],
)
def test_a_malformed_window_keeps_new_pods_off_its_node_and_evicts_nobody(said, named):
    there = pod("there", on="n", annotations=INTERRUPTIBLE)
    world = World(annotated(node("n"), **said), there, pod("p", activeDeadlineSeconds=1)).run(60)
    (event,) = world.of(actions.Record)
    assert (event.regarding.name, event.reason) == ("n", "InvalidWindow")
    assert named in event.note.replace("'", "")
    assert "malformed window" in world.why("p") and world.evicted == []
    assert "p" in world.add(node("n")).run(10).placed


def test_guests_go_when_it_begins_with_their_whole_gangs_and_others_stay():
    world = World(
        booked(cpu=8),
        node("other", 1),
        pod("old", on="n"),
        pod("daemon", on="n", owner="DaemonSet", annotations=INTERRUPTIBLE),
        pod("guest", annotations=INTERRUPTIBLE, nodeSelector={"kubernetes.io/hostname": "n"}),
        pod_group("g", 2),
        *members("g", 2, on=["n", "other"], annotations=INTERRUPTIBLE),
    )
    assert world.run(989).evicted == []
    assert world.run(1).evicted == ["g-0", "g-1", "guest"]


def test_a_gang_is_a_guest_only_if_all_its_members_are():
    first, second = members("g", 2, annotations=INTERRUPTIBLE)[0], members("g", 2)[1]
    assert not World(booked(), node("other", 1), pod_group("g", 2), first, second).run(60).placed


def test_a_queues_default_limit_lets_a_pod_in_and_holds_it_to_its_word():
    short = {"name": "short", "properties": {"moorage.dev/default-time-limit": "10m"}}
    world = World(booked(), pod("p", labels=in_queue("short")), queues=queues(short)).run(989)
    assert (world.placed, world.evicted) == ({"p": "n"}, [])
    assert world.run(1).evicted == ["p"]


@pytest.mark.parametrize("asker", [[pod("p", 4, priority=9)], members("g", 1, cpu=4, priority=9)])
def test_nobody_is_evicted_from_a_node_that_is_closed_to_the_asker(asker):
    assert World(booked(), pod("low", 4, on="n"), pod_group("g", 1), *asker).run(60).evicted == []


def test_a_reservation_is_given_up_when_its_job_could_no_longer_end_in_time():
    gang = pod_group("g", 2), *members("g", 2, cpu=4, activeDeadlineSeconds=570)
    world = World(booked(), node("m"), pod("busy", 4, on="m"), *gang).run()
    world.add(pod("short", at=5, activeDeadlineSeconds=100)).run(380)
    assert list(world.reserved) == ["gang default/g"] and "short" not in world.placed
    assert world.run(20).reserved == {} and world.placed["short"] == "n"


def test_a_plan_does_not_wait_for_a_window_to_end():
    assert World(booked(), pod("p"), planning=True, now=1500).run().engine.next_time() is None


@pytest.mark.parametrize("seed", range(8))
def test_no_pod_runs_into_a_window_and_none_is_left_behind(seed):
    rng, windows, ends, jobs = random.Random(seed), {}, {}, []
    for number in range(6):
        start = rng.randrange(100, 3000, 100)
        windows[f"n{number}"] = start, start + rng.randint(1, 2000), rng.choice(["", "root.b"])
    for number in range(25):
        size, labels = rng.randint(1, 4), in_queue(rng.choice(["a.x", "b"]), f"g{number}")
        limit = {"activeDeadlineSeconds": rng.randrange(100, 1500, 100)}
        jobs += pod_group(f"g{number}", size), *members(f"g{number}", size, labels, cpu=2, **limit)
    nodes = [booked(name, *window) for name, window in windows.items()]
    world = World(*nodes, *jobs, queues=queues(*TEAMS), now=0, cached=bool(seed % 2)).run()
    while world.pods:
        now = world.engine.now - START
        assert now < 40_000
        for name in world.placed.keys() - ends.keys():
            each = world.pods[name]
            began = each.status.start_time.timestamp() - START
            ends[name] = began + each.spec.active_deadline_seconds
            start, end, queue = windows[world.placed[name]]
            assert ends[name] + 30 <= start or began >= end or each.labels["queue"] == queue
        world.finish(*[name for name in world.placed if ends[name] <= now]).run(100)


def _asker(kind, **said):
    if kind == "gang":
        return pod_group("p", 1), *members("p", 1, cpu=4, priority=9, **said)
    return (pod("p-0", 4, priority=9, **said),)


@pytest.mark.parametrize("kind", ["pod", "gang"])
@pytest.mark.parametrize(("grace", "evicts"), [(30, True), (300, False)])
def test_nobody_is_evicted_from_a_node_that_closes_before_they_have_gone(kind, grace, evicts):
    low = pod("low", 4, on="n", terminationGracePeriodSeconds=grace)
    world = World(booked(), low, *_asker(kind, activeDeadlineSeconds=800)).run(grace)
    assert world.evicted == ["low"] * evicts
    assert ("p-0" in world.finish("low").run(5).placed) == evicts


@pytest.mark.parametrize("kind", ["pod", "gang"])
def test_a_dearer_victim_goes_instead_if_its_node_stays_open(kind):
    low = pod("low", 4, on="n", terminationGracePeriodSeconds=300)
    others = node("m"), pod("dearer", 4, on="m", priority=1)
    world = World(booked(), low, *others, *_asker(kind, activeDeadlineSeconds=800)).run(5)
    assert world.evicted == ["dearer"] and world.finish("dearer").run(5).placed["p-0"] == "m"


@pytest.mark.parametrize(
    ("start", "said", "evicts"),
    [(1000, {}, False), (1000, {"activeDeadlineSeconds": 500}, True), (5000, {}, True)],
)
def test_a_guest_evicts_only_for_its_whole_run_or_an_hour(start, said, evicts):
    asker = _asker("pod", annotations=INTERRUPTIBLE, **said)
    world = World(booked(start=start, end=9000), pod("low", 4, on="n"), *asker).run(60)
    assert world.evicted == ["low"] * evicts


def test_no_pod_is_moved_to_a_node_whose_window_is_about_to_evict_it():
    for start, moved in ((500, []), (5000, ["small"])):
        small = pod("small", 2, on="m", owner="Job", annotations=INTERRUPTIBLE)
        nodes = booked(start=start, end=9000, cpu=2), node("m")
        assert World(*nodes, small, pod("p", 4)).run(60).evicted == moved


@pytest.mark.parametrize("kind", ["pod", "gang"])
def test_the_remedy_for_a_window_is_a_limit_that_ends_before_it(kind):
    world = World(booked(start=10_000, end=20_000), *_asker(kind)).run(5)
    remedy = why(world.engine, world.pods["p-0"].uid).remedies[0]
    assert remedy.description == "give its pods a time limit, with activeDeadlineSeconds: 9600"
    assert (
        World(booked(start=10_000, end=20_000), *_asker(kind, activeDeadlineSeconds=9600), now=300)
        .run()
        .placed
    )
