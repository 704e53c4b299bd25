"""Whom a job evicts: the least work, counting all that dies with each victim."""

import random
from collections import Counter

import pytest

from moorage.engine import actions
from moorage.engine.making_room.victims import choosing
from moorage.jobs.conventions.kai import KaiPodGroup
from moorage.jobs.conventions.volcano import VolcanoPodGroup
from moorage.jobs.model import GOES_WHOLE
from tests.engine.oracle import verdict
from tests.support.builders import (
    GPU,
    in_queue,
    make,
    members,
    node,
    pod,
    pod_group,
    queues,
    stamp,
    task_group_member,
)
from tests.support.world import World

OPTED_OUT = {"yunikorn.apache.org/allow-preemption": "false"}
SINGLE = {"moorage.dev/disruption": "single"}


def test_against_every_way_on_a_thousand_clusters():
    found = Counter(map(verdict, range(1000)))
    assert min(found["stays"], found["starts"]) > 50
    assert found["cheapest"] >= 99 * max(found["dearer"], 7)


def test_the_oracle_sees_dearer_and_needless_victims(monkeypatch):
    monkeypatch.setattr(choosing, "exactly", lambda *args: [])
    assert "dearer" in map(verdict, range(300))
    monkeypatch.setattr(choosing, "trimmed", lambda site, nodes, choice, before: choice)
    with pytest.raises(AssertionError, match="needless"):
        list(map(verdict, range(300)))


def test_the_manuals_example():
    running = [
        *(pod_group("train", 2), *members("train", 2, on="ab", gpu=8, priority=10)),
        *(pod_group("tune", 1), *members("tune", 2, on="cc", gpu=4, priority=10)),
        pod("notebook", on="d", gpu=2, priority=50),
        pod("scratch", on="d", gpu=4),
    ]
    new = pod_group("new", 2), *members("new", 2, gpu=4, priority=100)
    world = World(*(node(name, gpu=8) for name in "abcd"), *running, *new).run()
    assert world.evicted == ["scratch", "tune-1"]


def two_queues(guaranteed=8, **properties):
    owner = {"name": "owner", "resources": {"guaranteed": {"vcore": guaranteed}}}
    return queues(owner, {"name": "b", "properties": properties})


def borrower(name, app="job", **keywords):
    return pod(name, on="a", labels=in_queue("b", app), **keywords)


def test_the_order_of_victims_and_who_is_never_one():
    running = [
        borrower("driver", at=3),
        borrower("opted-out", at=9, priority=-5, annotations=OPTED_OUT),
        borrower("lowest", at=1, priority=-1),
        borrower("old", at=3),
        borrower("new", at=4),
        borrower("higher", at=9, priority=1),
        pod("own-leaf", on="a", labels=in_queue("owner")),
    ]
    world = World(node("a", 7), *running, queues=two_queues(), now=100)
    for number in range(6):
        world.add(pod(f"asker{number}", labels=in_queue("owner"))).run()
        world.finish(*(name for name, each in world.pods.items() if each.terminating)).run()
    taken = [each.pod.name for each in world.of(actions.Evict)]
    assert taken == ["lowest", "new", "old", "driver", "opted-out"]


def test_a_minimum_run_time_shields_a_pod_until_it_is_up():
    config = two_queues(**{"moorage.dev/min-run-time": "10m"})
    asker = pod("asker", labels=in_queue("owner"))
    world = World(node("a", 1), borrower("v"), asker, queues=config, now=100)
    assert world.run(499).evicted == []
    assert world.run(2).evicted == ["v"]


@pytest.mark.parametrize(
    ("minimum", "annotations", "lost"),
    [(4, {}, 4), (3, {}, 1), (4, SINGLE, 1)],
    ids=["rigid", "elastic", "single"],
)
def test_how_much_of_a_gang_goes(minimum, annotations, lost):
    running = pod_group("g", minimum, annotations), *members("g", 4, on="aaaa")
    world = World(node("a"), *running).run().add(pod("urgent", priority=1)).run()
    assert len(world.evicted) == lost
    assert {each.together for each in world.of(actions.Evict)} == {"default/g" * (lost > 1)}


def test_a_disruption_that_is_misspelt_is_named():
    group = pod_group("g", 1, {"moorage.dev/disruption": "some"})
    assert "some is neither all nor single" in World(node("a"), group, *members("g", 1)).run().why(
        "g-0"
    )


def test_a_pods_dependents_count_with_it():
    owned = {"ownerReferences": [{"kind": "Pod", "name": "driver", "uid": "uid-driver"}]}
    running = (
        pod("driver", 2, on="a"),
        pod("executor", 4, on="b", meta=owned),
        pod("other", 3, on="c"),
    )
    cluster = node("a", 2), node("b", 4, unschedulable=True), node("c", 3)
    world = World(*cluster, *running, pod_group("g", 1), *members("g", 1, cpu=2, priority=1))
    assert world.run().evicted == ["other"]


def test_a_sub_group_that_it_can_do_without_goes_whole_and_alone():
    groups = [{"name": name, "minMember": 2} for name in "xy"]
    group = make(KaiPodGroup, "g", spec={"minSubGroup": 1, "subGroups": groups})
    running = [
        pod(
            f"{name}{n}",
            on="a",
            at=at,
            annotations={"pod-group-name": "g"},
            labels={"kai.scheduler/subgroup-name": name},
        )
        for at, name in enumerate("xy")
        for n in range(2)
    ]
    world = World(node("a"), group, *running).run().add(pod("urgent", priority=1)).run()
    assert world.evicted == ["y0", "y1"]


def test_a_lowered_maximum_takes_one_of_sparks_executors():
    def config(most):
        queue = {"name": "q", "resources": {"max": {"vcore": most}}}
        queue["properties"] = {"quota.preemption.delay": "5s"}
        return queues(queue, preemption={"quotapreemptionenabled": True})

    groups = {"driver": (1, 1), "executor": (3, 1)}
    running = [
        task_group_member(
            f"{role}{at}",
            "spark",
            role,
            groups,
            on="a",
            at=at,
            labels={"queue": "root.q", "spark-role": role, "spark-app-selector": "s"},
        )
        for at, role in enumerate(["driver", "executor", "executor", "executor"])
    ]
    world = World(node("a"), *running, queues=config(4)).run()
    world.engine.configure(world.engine.profiles, config(3))
    assert world.run(10).evicted == ["executor3"]


def test_a_declared_total_is_evicted_for_and_then_held():
    group = make(VolcanoPodGroup, "spark", spec={"minMember": 1, "minResources": {"cpu": "4"}})
    member = {"annotations": {"scheduling.k8s.io/group-name": "spark"}, "priority": 5}
    world = World(node("a"), pod("filler", 2, on="a"), group, pod("driver", **member)).run()
    assert world.evicted == ["filler"]
    world.add(pod("early", 2)).run(5).finish("filler").run(60)
    assert list(world.placed) == ["driver"]
    assert "reserved for gang default/spark" in world.why("early")
    assert "executor" in world.add(pod("executor", **member)).run().placed
    assert "early" not in world.run(800).placed
    assert "early" in world.run(100).placed  # the rest never came


@pytest.mark.parametrize(
    ("marked", "left", "finished"), [(True, 2, True), (True, 4, False), (False, 2, False)]
)
def test_an_eviction_that_a_crash_interrupted_is_finished(marked, left, finished):
    status = {"conditions": [{"type": GOES_WHOLE, "status": "True"}] * marked}
    rest = members("g", left, on="aaaa", status=status)
    assert len(World(node("a"), pod_group("g", 4), *rest).run().evicted) == left * finished


def test_a_second_run_does_not_start_in_another_rack_until_the_first_is_being_deleted():
    marked = {"conditions": [{"type": GOES_WHOLE, "status": "True"}]}
    world = World(
        *(node(name, cpu, labels={"rack": name}) for name, cpu in [("a", 1), ("b", 2)]),
        pod_group("g", 2, {"moorage.dev/required-topology": "rack"}),
        *members("g", 1, on="a", status=marked),
        *members("g", 3)[1:],
    )
    world.answering = False
    assert world.run(5).evicted == ["g-0"] and not world.of(actions.Bind)
    world.answering = True
    world.carry_out(*world.of(actions.Evict))
    assert world.run().placed == {"g-0": "a", "g-1": "b", "g-2": "b"}


@pytest.mark.parametrize("size", [40, 300])
def test_no_victim_of_a_large_gang_can_be_given_back(size):
    rng, free = random.Random(size), {f"n{number}": 8 for number in range(400)}
    running, units = [], []
    for number in range(1200):
        gpus, count = rng.choice([1, 2, 4]), rng.choice([1, 1, 1, 2, 6])
        roomy = [name for name, left in free.items() if left >= gpus]
        if len(roomy) >= count:
            on = rng.sample(roomy, count)
            free.update((name, free[name] - gpus) for name in on)
            units.append(members(f"j{number}", count, on=on, gpu=gpus, priority=rng.randrange(3)))
            running += [pod_group(f"j{number}", count), *units[-1]]
    gang = pod_group("g", size), *members("g", size, gpu=4, priority=9)
    world = World(*(node(name, 64, gpu=8) for name in free), *running, *gang).run()
    evicted = set(world.evicted)
    taken = [unit for unit in units if unit[0].name in evicted]
    assert {each.name for unit in taken for each in unit} == evicted

    def slots(gone):
        room = Counter(free)
        for each in (each for unit in gone for each in unit):
            room[each.spec.node_name] += each.requests[GPU]
        return sum(left // 4 for left in room.values())

    assert slots(taken) >= size
    assert all(slots([unit for unit in taken if unit is not spared]) < size for spared in taken)


def keeps_from(app, key):
    term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key}
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def test_a_gang_evicts_what_keeps_it_out_of_a_rack_from_other_nodes():
    cluster = [node(name, labels={"rack": "r"}) for name in "ab"]
    running = [pod(f"x{on}", on=on, labels={"app": "x"}) for on in "ab"] + [pod("y", on="a")]
    gang = members("g", 2, priority=1, affinity=keeps_from("x", "rack"))
    world = World(*cluster, *running, pod_group("g", 2), *gang).run()
    assert world.evicted == ["xa", "xb"]
    assert sorted(world.finish("xa", "xb").run().placed) == ["g-0", "g-1", "y"]


@pytest.mark.parametrize("seed", range(40))
def test_members_that_interact_take_no_victim_that_another_arrangement_spares(seed):
    rng = random.Random(seed)
    cluster = [node(f"n{n}", 16, gpu=8, labels={"rack": f"r{n // 2}"}) for n in range(4)]
    running = [
        pod(f"{on.name}-{n}", gpu=gpus, on=on.name, labels={"app": rng.choice("xyy")})
        for on in cluster
        for n, gpus in enumerate(rng.choice([(8,), (4, 4), (4, 2, 1), (2, 2, 2, 2)]))
    ]
    shy = keeps_from(rng.choice("gx"), "kubernetes.io/hostname")
    large, small = (
        members("g", 4, {"app": "g"}, gpu=rng.choice(sizes), priority=1, affinity=shy)
        for sizes in ((2, 4, 8), (1, 2))
    )

    def victims(pods):
        return World(*cluster, *pods, pod_group("g", 4), *large[:2], *small[2:]).run().evicted

    taken = victims(running)
    assert taken
    for spared in taken:
        assert victims(each for each in running if each.name == spared or each.name not in taken)


@pytest.mark.parametrize("minimum", [2, 3], ids=["a spare member", "a missing member"])
def test_a_member_never_evicts_its_own_gang(minimum):
    late = members("g", 3, cpu=2, priority=5)[2]
    world = World(node("a"), pod_group("g", minimum), *members("g", 2, cpu=2, on="aa"), late)
    assert world.run(60).evicted == []


def test_an_executor_never_evicts_its_driver():
    def spark(role, **keywords):
        return pod(role, labels={"spark-role": role, "spark-app-selector": "s"} | own, **keywords)

    own, config = in_queue("b"), two_queues(**{"moorage.dev/priority-preemption": "true"})
    running = spark("driver", on="a", at=5), borrower("other", priority=1)
    world = World(node("a", 2), *running, spark("executor", priority=5), queues=config, now=100)
    assert world.run().evicted == ["other"]


def test_a_declared_total_does_not_count_on_room_that_another_has_evicted_for():
    running = [pod(name, 4, on=name) for name in "ab"]
    world = World(node("a"), node("b"), *running, pod("first", 4, priority=9)).run()
    group = make(VolcanoPodGroup, "spark", spec={"minMember": 1, "minResources": {"cpu": "4"}})
    driver = pod("driver", 0, annotations={"scheduling.k8s.io/group-name": "spark"}, priority=5)
    assert sorted(world.add(group, driver).run().evicted) == ["a", "b"]


def test_a_queue_that_eviction_takes_below_its_guarantee_goes_before_borrowers():
    """The gang of `lent` frees more than `owner` needs, and the rest is owed to `lent` again."""
    properties = {"preemption.delay": "1s", "moorage.dev/priority-preemption": "true"}
    tree = queues(
        *({"name": name, "resources": {"guaranteed": {"vcore": 4}}} for name in ("lent", "owner")),
        {"name": "other", "resources": {"guaranteed": {"vcore": 4}}},
        properties=properties,
    )
    lent = [pod_group("g", 2), *members("g", 2, in_queue("lent", "g"), on="ab", cpu=4)]
    running = [*lent, pod("old", 4, on="c", labels=in_queue("other"))]
    waiting = [
        pod(name, 4, labels=in_queue(name, f"new-{name}")) for name in ("owner", "other", "lent")
    ]
    world = World(*map(node, "abc"), *running, *waiting, queues=tree, now=100).run()
    world.finish(*world.evicted).run(60)
    assert sorted(world.evicted) == ["g-0", "g-1"] and {"owner", "lent"} <= set(world.placed)


def two_teams(guarantee, **properties):
    teams = ({"name": name, "resources": {"guaranteed": {"vcore": guarantee}}} for name in "xy")
    return queues(*teams, properties={"preemption.delay": "1s"} | properties)


def driver_of(name, total):
    group = make(VolcanoPodGroup, name, spec={"minMember": 1, "minResources": {"cpu": str(total)}})
    member = {"scheduling.k8s.io/group-name": name}
    return group, pod(name, 1, annotations=member, labels=in_queue("x", name))


@pytest.mark.parametrize(("totals", "evictions"), [([4], 4), ([5], 0), ([3, 3], 3), ([2, 2], 4)])
def test_declared_totals_are_reclaimed_only_within_the_guarantee(totals, evictions):
    running = [pod(f"old-{n}", 1, on="a", labels=in_queue("y")) for n in range(12)]
    drivers = [each for n, total in enumerate(totals) for each in driver_of(f"d{n}", total)]
    world = World(node("a", 12), *running, *drivers, queues=two_teams(4), now=100).run(10)
    assert len(world.evicted) == evictions


def test_a_borrower_gets_no_hold_on_room_that_is_coming_free_anyway():
    tree = two_teams(4, **{"moorage.dev/priority-preemption": "true"})
    running = [pod(name, 4, on=name, labels=in_queue("y")) for name in "ab"]
    world = World(node("a"), node("b"), *running, queues=tree, now=100).run()
    world.edit("a", metadata={"deletionTimestamp": stamp(130)})
    world.add(pod("borrower", 4, labels=in_queue("y"))).run(2)
    world.add(pod("owner", 4, labels=in_queue("x"))).run(2).finish("a").run(10)
    assert world.evicted == [] and set(world.placed) == {"b", "owner"}


@pytest.mark.parametrize(
    "borrower",
    [
        [pod_group("g", 2), *members("g", 2, in_queue("y", "g"), cpu=2)],
        [pod("g", 4, labels=in_queue("y", "g")), pod("huge", 9, priority=9, labels=in_queue("y"))],
    ],
    ids=["one member would fit its guarantee", "a pod that cannot start lifts its queue"],
)
def test_a_borrower_does_not_start_only_to_be_reclaimed(borrower):
    tree = queues(
        {"name": "x", "resources": {"guaranteed": {"vcore": 4}}},
        {"name": "y", "resources": {"guaranteed": {"vcore": 2}}},
    )
    owner = pod("owner", 4, labels=in_queue("x"), at=1)
    world = World(node("a"), *borrower, owner, queues=tree, now=100).run(10)
    assert (list(world.placed), world.evicted) == (["owner"], [])


@pytest.mark.parametrize("size", [1, 2])
def test_a_gang_spares_the_pod_that_it_must_be_near(size):
    term = {"labelSelector": {"matchLabels": {"app": "cache"}}, "topologyKey": "host"}
    near = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    cluster = [node(name, labels={"host": name}) for name in "ab"]
    running = pod("cache", on="a", labels={"app": "cache"}), pod("filler", 3, on="a", priority=1)
    gang = pod_group("g", size), *members("g", size, priority=9, affinity=near)
    world = World(*cluster, *running, *gang).run()
    assert world.evicted == ["filler"]
    assert world.finish("filler").run().placed["g-0"] == "a"


def test_a_gang_spares_only_one_of_the_pods_that_it_could_be_near():
    term = {"labelSelector": {"matchLabels": {"app": "cache"}}, "topologyKey": "host"}
    near = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    caches = [pod(f"c{n}", 2, on="a", labels={"app": "cache"}, priority=n) for n in (2, 1)]
    gang = pod_group("g", 1), *members("g", 1, cpu=2, priority=9, affinity=near)
    cluster = [node(name, labels={"host": name}) for name in "ab"]
    assert World(*cluster, *caches, *gang).run().evicted == ["c1"]
