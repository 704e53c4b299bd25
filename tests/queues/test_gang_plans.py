"""Where a gang goes, and who makes way for it."""

import random
from itertools import combinations

import pytest

from moorage.engine import actions
from moorage.jobs.conventions.kai import KaiPodGroup, KaiTopology
from moorage.jobs.conventions.volcano import VolcanoPodGroup
from moorage.objects.kinds import PodDisruptionBudget
from tests.support.builders import in_queue, make, members, node, pod, pod_group, queues
from tests.support.world import World

MEMBER = {"scheduling.x-k8s.io/pod-group": "g"}


def racks(**sizes):
    return [
        node(f"{rack}{i}", labels={"rack": rack}) for rack, n in sizes.items() for i in range(n)
    ]


def gang(size, how="", minimum=None, **keywords):
    annotations = {f"moorage.dev/{how}-topology": "rack"} if how else {}
    return pod_group("g", minimum or size, annotations), *members("g", size, cpu=4, **keywords)


def fillers(*names, **keywords):
    return [pod(name, 4, on=name, **keywords) for name in names]


def racks_used(world):
    return "".join(sorted(on[0] for name, on in world.placed.items() if name.startswith("g-")))


@pytest.mark.parametrize("how", ["required", "preferred"])
@pytest.mark.parametrize(("dear", "cheap"), ["ab", "ba"])
@pytest.mark.parametrize("protection", [{"priority": 5}, {"labels": {"app": "db"}}])
def test_preemption_clears_the_domain_with_the_cheapest_victims(how, dear, cheap, protection):
    budget = make(PodDisruptionBudget, "db", spec={"selector": {"matchLabels": {"app": "db"}}})
    running = *fillers(f"{dear}0", f"{dear}1", **protection), *fillers(f"{cheap}0", f"{cheap}1")
    world = World(*racks(a=2, b=2), budget, *running, *gang(2, how, priority=9)).run()
    assert world.evicted == [f"{cheap}0", f"{cheap}1"]


def test_a_preferred_domain_decides_between_equal_victims_and_is_worth_no_more():
    running = [pod(name, 4, on=name, at=at) for at, name in enumerate(["a0", "b0", "a1", "b1"])]
    world = World(*racks(a=2, b=2), *running, *gang(2, "preferred", priority=9)).run()
    assert world.evicted in (["a0", "a1"], ["b0", "b1"])
    world = World(*racks(a=2, b=2, c=1), *running, *gang(2, "preferred", priority=9)).run()
    assert len(world.evicted) == 1


def test_the_one_domain_that_a_gang_may_use_is_found_among_many_emptier_ones():
    others = [node(f"n{i}", labels={"rack": f"r{i // 2}"}) for i in range(100)]
    wanted = gang(2, "required", priority=9, nodeSelector={"rack": "a"})
    world = World(*others, *racks(a=2), *fillers("a0", "a1"), *wanted).run()
    assert world.evicted == ["a0", "a1"]


def test_a_gang_that_no_preferred_domain_holds_spans_as_few_as_it_can():
    world = World(*racks(a=1, b=4, c=3, d=2, e=1), *gang(6, "preferred")).run()
    assert racks_used(world) == "bbbbdd"


def test_an_elastic_gang_takes_a_domain_with_room_for_all_its_pods():
    assert racks_used(World(*racks(a=2, b=5, c=3), *gang(3, "required", 2)).run()) == "ccc"
    assert racks_used(World(*racks(a=2, c=3), *gang(4, "required", 2)).run()) == "ccc"


@pytest.mark.parametrize("busy", [(), ("b0",)])
def test_members_that_must_be_near_each_other_start_where_all_of_them_fit(busy):
    term = {"labelSelector": {"matchLabels": MEMBER}, "topologyKey": "rack"}
    near = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    tempting = node("a0", cpu=11, labels={"rack": "a"})
    world = World(tempting, *racks(b=3), *fillers(*busy), *gang(3, affinity=near, priority=1)).run()
    assert world.evicted == list(busy)
    assert racks_used(world.finish(*busy).run(15)) == "bbb"


def test_min_resources_keep_a_driver_waiting_until_its_executors_would_fit():
    group = make(VolcanoPodGroup, "spark", spec={"minMember": 1, "minResources": {"cpu": "7"}})
    driver = pod("driver", annotations={"scheduling.k8s.io/group-name": "spark"})
    world = World(*racks(a=2), *fillers("a0"), group, driver).run(30)
    assert world.why("driver") == "gang default/spark waits until its minResources of 7 cpu is free"
    assert world.of(actions.SetCondition)[-1].reason == "Unschedulable"  # as autoscalers require
    assert "small" in world.add(pod("small")).run().placed
    assert "driver" in world.finish("a0").run(15).placed


@pytest.mark.parametrize("priority", [0, 100])
@pytest.mark.parametrize(("gangs_guarantee", "passes"), [(4, True), (8, False)])
def test_a_guarantee_passes_the_reservation_of_a_borrower(priority, gangs_guarantee, passes):
    config = queues(
        {"name": "owner", "resources": {"guaranteed": {"vcore": 2}}},
        {"name": "big", "resources": {"guaranteed": {"vcore": gangs_guarantee}}},
        {"name": "other"},
    )
    running = pod("job", 4, on="a0", priority=1000, labels=in_queue("other"))
    waiting = gang(2, priority=priority, labels=in_queue("big"))
    world = World(*racks(a=2), running, *waiting, queues=config).run()
    world.add(*(pod(f"own{n}", 2, at=20 + n, labels=in_queue("owner")) for n in range(2))).run(60)
    world.add(pod("late", labels=in_queue("other"))).run(60)
    assert sorted(world.placed) == (["job", "own0"] if passes else ["job"])


def fits(free, sizes):
    if not sizes:
        return True
    (cpu, gpu), *rest = sizes
    return any(
        fits({**free, name: (cpus - cpu, gpus - gpu)}, rest)
        for name, (cpus, gpus) in free.items()
        if cpu <= cpus and gpu <= gpus
    )


def test_a_gang_is_packed_exactly_before_anyone_is_evicted():
    machines = node("a", 16, gpu=4), node("b", 8, gpu=8), node("c", 8, gpu=4)
    wanted = [pod(f"g-{n}", 3, gpu=1 + n // 3 * 3, labels=MEMBER, priority=1) for n in range(6)]
    world = World(*machines, pod("low", 1, on="b"), pod_group("g", 6), *wanted).run()
    assert (len(world.placed), world.evicted) == (7, [])


def test_against_trying_every_way_no_victim_is_needless():
    evictions = 0
    for seed in range(120):
        rng = random.Random(seed)
        free = {f"n{i}": (rng.choice([8, 12, 16]), rng.choice([4, 8])) for i in range(3)}
        objects = [node(name, cpu, gpu=gpu) for name, (cpu, gpu) in free.items()]
        running = {}
        for name, on in zip("abcde", ["n0", "n0", "n1", "n1", "n2"], strict=True):
            cpu, gpu = rng.choice([1, 2, 4]), rng.choice([0, 1, 2])
            running[name], free[on] = (on, cpu, gpu), (free[on][0] - cpu, free[on][1] - gpu)
            objects.append(pod(name, cpu, gpu=gpu, on=on))
        kinds = [(rng.choice([2, 3, 4, 6]), rng.randint(1, 4)) for _ in range(2)]
        sizes = [rng.choice(kinds) for _ in range(5)]
        for n, (cpu, gpu) in enumerate(sizes):
            objects.append(pod(f"g-{n}", cpu, gpu=gpu, labels=MEMBER, priority=1))
        world = World(*objects, pod_group("g", 5)).run()
        victims = world.evicted
        evictions += len(victims)
        for fewer in combinations(victims, max(len(victims) - 1, 0)):
            room = dict(free)
            for on, cpu, gpu in map(running.get, fewer):
                room[on] = room[on][0] + cpu, room[on][1] + gpu
            assert fits(room, sizes) == (not victims and "g-0" in world.placed), seed
        assert not victims or "g-0" in world.finish(*victims).run(15).placed, seed
        assert world.evicted == victims, seed
    assert evictions > 30


def test_a_topology_that_comes_later_gives_an_alias_its_meaning():
    levels = {"topology": "hall", "requiredTopologyLevel": "shelf"}
    group = make(KaiPodGroup, "g", spec={"minMember": 1, "topologyConstraint": levels})
    world = World(*racks(a=1), group, pod("p", annotations={"pod-group-name": "g"})).run()
    assert not world.placed
    hall = make(KaiTopology, "hall", spec={"levels": [{"nodeLabel": "rack", "alias": "shelf"}]})
    assert world.add(hall).run(1).placed == {"p": "a0"}


def test_sub_groups_each_take_a_domain_inside_the_jobs():
    cluster = [
        node(f"{zone}{rack}{n}", labels={"zone": zone, "rack": zone + rack})
        for zone, sizes in {"a": (3, 1), "b": (2, 2)}.items()
        for rack, size in zip("xy", sizes, strict=True)
        for n in range(size)
    ]
    parts = [
        {"name": n, "minMember": 2, "topologyConstraint": {"requiredTopologyLevel": "rack"}}
        for n in "pq"
    ]
    spec = {"subGroups": parts, "topologyConstraint": {"requiredTopologyLevel": "zone"}}
    pods = [
        pod(
            f"{part}{n}",
            4,
            priority=1,
            annotations={"pod-group-name": "g"},
            labels={"kai.scheduler/subgroup-name": part},
        )
        for part in "pq"
        for n in range(2)
    ]
    world = World(*cluster, *fillers("bx0", "ax0"), make(KaiPodGroup, "g", spec=spec), *pods).run()
    assert world.evicted == ["bx0"]
    placed = world.finish("bx0").run().placed
    assert {placed[f"{part}0"][:2] for part in "pq"} == {"bx", "by"}
    assert all(placed[f"{part}0"][:2] == placed[f"{part}1"][:2] for part in "pq")
