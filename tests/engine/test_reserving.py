"""Room and quota that are kept for a job that waits, and who may use them meanwhile."""

import random

import pytest

from moorage.engine.making_room.reserving.nodes import PLACES
from moorage.engine.view import Stage
from moorage.jobs.conventions.volcano import VolcanoPodGroup
from tests.support.builders import in_queue, make, members, node, pod, pod_group, queues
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


@pytest.mark.parametrize(
    ("maximum", "starts"), [("900", True), ("1100", False), ("0", False), ("15m", False)]
)
def test_kueues_maximum_time_is_a_limit(maximum, starts):
    small = pod("small", labels={"kueue.x-k8s.io/max-exec-time-seconds": maximum}, at=5)
    assert ("small" in half_cleared(activeDeadlineSeconds=1000).add(small).run().placed) == starts


def with_a_default(limit):
    """A gang needs both nodes, of which one is busy for 1,000 s."""
    short = {"name": "short", "properties": {"moorage.dev/default-time-limit": limit}}
    return World(
        node("a"),
        node("b"),
        pod("busy", 4, on="a", labels=in_queue("long", "busy"), activeDeadlineSeconds=1000),
        *gang("g", 2, cpu=4, labels=in_queue("long")),
        queues=queues(short, {"name": "long"}),
    ).run()


@pytest.mark.parametrize(
    ("default", "own", "starts"),
    [
        ("15m", {}, True),
        ("20m", {}, False),
        ("20m", {"activeDeadlineSeconds": 900}, True),
        ("15m", {"activeDeadlineSeconds": 1100}, False),
        ("15m", {"owner": "ReplicaSet"}, False),
    ],
)
def test_a_queues_default_is_the_limit_of_a_batch_pod_that_states_none(default, own, starts):
    small = pod("small", labels=in_queue("short"), at=5, **own)
    assert ("small" in with_a_default(default).add(small).run().placed) == starts


@pytest.mark.parametrize("busy_for", [100, 950])
def test_a_pod_that_outruns_the_default_goes_only_when_it_alone_is_in_the_way(busy_for):
    world = with_a_default("15m").add(pod("small", labels=in_queue("short"), at=5))
    world.run(busy_for - 1)
    assert world.evicted == []
    assert world.finish("busy").run().evicted == (["small"] if busy_for > 900 else [])
    assert world.run(801).evicted == ["small"]
    assert sorted(world.finish("small").run().placed) == ["g-0", "g-1"]


def test_a_pod_that_was_there_first_may_outrun_the_default():
    short = {"name": "short", "properties": {"moorage.dev/default-time-limit": "1m"}}
    there = pod("there", on="a", labels=in_queue("short", "there"))
    asker = gang("g", 1, cpu=4, labels=in_queue("short"))
    assert World(node("a"), there, *asker, queues=queues(short)).run(600).evicted == []


def test_jobs_that_differ_only_in_their_limits_wait_untried_behind_a_shorter_one():
    limits = [3000, 4000, 2000, 5000, 2500, 900, 800]
    waiting = [
        pod(f"p{limit}", 4, at=5 + n / 10, activeDeadlineSeconds=limit)
        for n, limit in enumerate(limits)
    ]
    world = World(
        *map(node, "ab"),
        pod("long", 4, on="a", activeDeadlineSeconds=1000),
        pod("short", 4, on="b", activeDeadlineSeconds=10),
        *gang("g", 2, cpu=4),
        *waiting,
    ).run()
    following = [t.pod.name for t in world.engine.view.tasks.values() if t.stage is Stage.FOLLOWING]
    assert following == ["p4000", "p5000", "p2500"]
    assert "p900" in world.finish("short", "p3000").run(10).placed
    assert "p800" in world.finish("p900").run(10).placed


@pytest.mark.parametrize("seed", range(6))
def test_no_job_that_would_end_in_time_sleeps_behind_a_longer_one(seed):
    rng, jobs = random.Random(seed), []
    for number in range(40):
        limit = {"activeDeadlineSeconds": rng.choice([None, 300, rng.randint(50, 3000)])}
        labels = in_queue(rng.choice("ab"), f"g{number}")
        size = rng.choice([1, 1, 2, 5])
        jobs += gang(
            f"g{number}", size, cpu=rng.choice([2, 4]), at=number / 9, labels=labels, **limit
        )
    tree = queues({"name": "a"}, {"name": "b"}) if seed % 2 else None
    world = World(*(node(f"n{n}") for n in range(8)), *jobs, queues=tree).run(10)
    view = world.engine.view
    while running := [task for task in view.tasks.values() if task.placed]:
        for job in {task.job for task in view.tasks.values() if not task.placed}:
            assert view.assess(job.want) is not None, job
        first = min(running, key=lambda task: task.since + min(task.limit, 1000))
        world.run(max(first.since + min(first.limit, 1000) - view.now, 0))
        world.finish(*[task.pod.name for task in running if task.job is first.job]).run(10)
    assert not world.pods


def test_an_interruptible_pod_uses_it_and_goes_when_only_it_is_in_the_way():
    world = half_cleared().add(pod("guest", annotations=INTERRUPTIBLE, at=5)).run(60)
    assert (world.placed["guest"], world.evicted) == ("b", [])
    assert world.finish("busy").run().evicted == ["guest"]
    assert sorted(world.finish("guest").run().placed) == ["g-0", "g-1"]


def test_an_interruptible_pod_is_not_let_in_when_the_gang_can_start():
    waiting = gang("g", 2, cpu=4, labels=in_queue("a"))
    cluster = node("a", 8), node("b", 1), pod("stays", on="b", labels=in_queue("a", "stays"))
    world = World(
        *cluster,
        pod("busy", 8, on="a", labels=in_queue("a", "busy")),
        *waiting,
        queues=queues({"name": "a"}, {"name": "b"}),
    ).run(60)
    world.add(pod("guest", labels=in_queue("b"), annotations=INTERRUPTIBLE, at=5)).run(60)
    world.finish("busy").run(60)
    assert (sorted(world.placed), world.evicted) == (["g-0", "g-1", "stays"], [])


def test_guests_stay_while_the_quota_is_reserved_for_another_job():
    def of(name, **keywords):
        return {"labels": in_queue("q", name), "nodeSelector": {"pool": name[0]}} | keywords

    world = World(
        *(node(name, labels={"pool": name[0]}) for name in ("f", "g1", "g2")),
        node("x", 64),
        pod("f-busy", 4, on="f", labels=in_queue("r", "f-busy")),
        pod("g-busy", 4, on="g1", labels=in_queue("r", "g-busy")),
        *gang("g", 2, cpu=4, **of("g")),
        queues=queues({"name": "q", "resources": {"max": {"vcore": 8}}}, {"name": "r"}),
    ).run(10)
    guest = pod("guest", annotations=INTERRUPTIBLE, at=5, **of("g", labels=in_queue("r", "guest")))
    world.add(guest).run(10).add(*gang("f", 1, cpu=4, **of("f", priority=1, at=6))).run(10)
    assert world.placed["guest"] == "g2" and "gang default/f" in world.reserved
    assert world.finish("g-busy").run(60).evicted == []
    assert "f-0" in world.finish("f-busy").run(10).placed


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


@pytest.mark.parametrize(
    "bound",
    [
        {"resources": {"max": {"vcore": 4}}},
        {"limits": [{"users": ["*"], "maxresources": {"vcore": 4}}]},
    ],
    ids=["a queue's", "a user's"],
)
def test_smaller_pods_cannot_keep_taking_the_quota_that_a_gang_waits_for(bound):
    config = queues({"name": "q"} | bound)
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


@pytest.mark.parametrize(
    "change",
    [
        gang("g", 3, cpu=4),
        [pod_group("g", 2, {"moorage.dev/required-topology": "rack"})],
        [pod("server", priority=5, owner="ReplicaSet")],
        [pod("server", priority=5, owner="Deployment")],
        [pod("agent", on="b", owner="DaemonSet")],
    ],
    ids=[
        "it grows",
        "it gets a topology",
        "a service passes it",
        "Flink does",
        "another scheduler binds one",
    ],
)
def test_room_is_not_kept_for_a_gang_that_can_no_longer_start(change):
    world = half_cleared().add(pod("small", at=5)).run(60)
    assert "small" not in world.placed
    assert "small" in world.add(*change).run(15).placed
    assert world.reserved == {}


@pytest.mark.parametrize(
    "change",
    [node("a", 2), pod("server", 2, priority=5, owner="ReplicaSet", labels=in_queue("q", "s"))],
    ids=["no node is large enough", "a service takes the quota"],
)
def test_nor_is_quota(change):
    config = queues({"name": "q", "resources": {"max": {"vcore": 4}}})
    running = pod("r", on="b", labels=in_queue("q", "r"))
    waiting = gang("g", 1, cpu=4, labels=in_queue("q", "g"))
    world = World(node("a"), node("b", 2), running, *waiting, queues=config).run()
    assert "small" not in world.add(pod("small", at=20, labels=in_queue("q"))).run(60).placed
    assert "small" in world.add(change).run(15).placed


@pytest.mark.parametrize(
    "event",
    [lambda w: w.add(node("c", 0)), lambda w: w.engine.configure(w.engine.profiles, None)],
    ids=["a node is added", "a reload"],
)
def test_an_interruptible_service_still_goes_after_the_reservation_is_planned_afresh(event):
    world = half_cleared().add(pod("guest", annotations=INTERRUPTIBLE, owner="ReplicaSet")).run()
    event(world)
    assert world.run(15).reserved == {"gang default/g": {"a", "b"}}
    assert world.finish("busy").run().evicted == ["guest"]


def test_an_interruptible_pod_gives_back_reserved_quota_too():
    config = queues({"name": "other"}, {"name": "q", "resources": {"max": {"vcore": 8}}})
    cluster = node("a"), node("b"), node("c", 2, labels={"small": "yes"})
    busy = pod("busy", 4, on="a", labels=in_queue("other"))
    world = World(*cluster, busy, *gang("g", 2, cpu=4, labels=in_queue("q", "g")), queues=config)
    guest = {"annotations": INTERRUPTIBLE, "nodeSelector": {"small": "yes"}, "at": 11}
    assert world.run().add(pod("guest", labels=in_queue("q"), **guest)).run().placed["guest"] == "c"
    assert world.finish("busy").run(15).evicted == ["guest"]
    assert sorted(world.finish("guest").run().placed) == ["g-0", "g-1"]


def test_a_gang_that_never_preempts_admits_no_interruptible_pod():
    waiting = gang("g", 2, cpu=4, preemptionPolicy="Never")
    world = World(node("a"), node("b"), pod("busy", 4, on="a"), *waiting).run()
    assert "guest" not in world.add(pod("guest", annotations=INTERRUPTIBLE, at=5)).run().placed
    assert (sorted(world.finish("busy").run().placed), world.evicted) == (["g-0", "g-1"], [])


def declared(name, cpu):
    return make(VolcanoPodGroup, name, spec={"minMember": 1, "minResources": {"cpu": str(cpu)}})


def member_of(group, name, **keywords):
    return pod(name, annotations={"scheduling.k8s.io/group-name": group}, **keywords)


def test_a_pod_for_which_a_total_is_kept_does_not_wait_behind_one_that_looks_alike():
    drivers = member_of("x", "x-driver", on="a"), member_of("y", "y-driver")
    world = World(node("a", 5), declared("x", 1), declared("y", 4), *drivers).run()
    world.add(member_of("x", "x-executor", at=11)).run(5).add(member_of("y", "y-executor", at=12))
    assert sorted(world.run().placed) == ["x-driver", "y-driver", "y-executor"]


def test_a_gang_starts_when_its_declared_total_is_lowered():
    world = World(node("a"), declared("x", 9), member_of("x", "driver")).run(60)
    assert world.placed == {}
    assert "driver" in world.add(declared("x", 2)).run(15).placed


def test_small_pods_cannot_starve_a_declared_total():
    running = [pod(f"r{n}", on="a") for n in range(4)]
    world = World(node("a"), *running, declared("x", 4), member_of("x", "driver")).run(60)
    for n in range(4):
        world.finish(f"r{n}").run().add(pod(f"small{n}", at=20)).run(15)
    assert list(world.placed) == ["driver"]


def test_a_total_that_services_leave_no_room_for_is_not_reserved():
    server = pod("server", on="a", owner="ReplicaSet")
    world = World(node("a"), server, declared("x", 4), member_of("x", "driver")).run(60)
    assert "small" in world.add(pod("small", at=20)).run().placed


def test_two_drivers_do_not_split_a_quota_that_only_one_job_fits():
    def spark(name, role):
        return member_of(name, f"{name}-{role}", labels=in_queue("q", name))

    config = queues({"name": "q", "resources": {"max": {"vcore": 6}}})
    drivers = declared("x", 4), declared("y", 4), spark("x", "driver"), spark("y", "driver")
    world = World(node("a", 64), *drivers, queues=config).run(5)
    world.add(*(spark("x", n) for n in range(3))).run(15)
    assert sorted(world.placed) == ["x-0", "x-1", "x-2", "x-driver"]
    assert "4 more cpu would take queue root.q past its maximum" in world.why("y-driver")
    assert list(world.finish(*world.placed).run(15).placed) == ["y-driver"]


def test_a_declared_total_is_evicted_for_in_the_quota_too():
    queue = {"name": "q", "resources": {"max": {"vcore": 4}}}
    config = queues(queue | {"properties": {"moorage.dev/priority-preemption": "true"}})
    running = [pod(f"r{n}", on="a", at=n, labels=in_queue("q", f"r{n}")) for n in range(3)]
    driver = member_of("x", "driver", priority=5, labels=in_queue("q", "x"))
    world = World(node("a", 64), *running, declared("x", 3), driver, queues=config).run(30)
    assert world.evicted == ["r1", "r2"]
    assert sorted(world.finish("r1", "r2").run(15).placed) == ["driver", "r0"]


def test_a_pod_passes_a_borrowers_reserved_quota_once_within_its_own_guarantee():
    leaves = [{"name": "a", "resources": {"guaranteed": {"vcore": 2}}}, {"name": "b"}]
    config = queues({"name": "p", "resources": {"max": {"vcore": 6}}, "queues": leaves})
    running = [pod(f"r{leaf}", 2, on="n", labels=in_queue(f"p.{leaf}", leaf)) for leaf in "ab"]
    waiting = gang("g", 1, cpu=6, labels=in_queue("p.b", "g"))
    world = World(node("n", 64), *running, *waiting, queues=config).run()
    assert "s" not in world.add(pod("s", at=10, labels=in_queue("p.a", "s"))).run(60).placed
    assert "s" in world.finish("ra").run(15).placed


def test_jobs_that_outrank_each_other_in_a_circle_come_to_rest():
    """In each queue the older gang is beyond the guarantee, and the younger within it."""
    config = queues(*({"name": name, "resources": {"guaranteed": {"vcore": 4}}} for name in "xyz"))
    running = [
        each
        for n in range(60)
        for each in (node(f"n{n}"), pod(f"r{n}", 4, on=f"n{n}", schedulerName="other"))
    ]
    world = World(*running, queues=config, also_ours=())
    for at, size in enumerate([2, 1]):
        for name in "xyz":
            world.add(
                *gang(f"{name}{size}", size, cpu=4, at=at, labels=in_queue(name, f"{name}{size}"))
            )
    assert len(world.run(60).reserved) == PLACES


def test_a_pod_that_reclaimed_reserved_room_for_its_guarantee_is_no_guest():
    config = queues({"name": "owner", "resources": {"guaranteed": {"vcore": 4}}}, {"name": "b"})
    running = [pod(f"r{on}", 4, on=on, labels=in_queue("b", on)) for on in "ab"]
    waiting = gang("g", 2, cpu=4, labels=in_queue("b", "g"))
    world = World(node("a"), node("b"), *running, *waiting, queues=config).run()
    world.add(pod("own", 4, annotations=INTERRUPTIBLE, labels=in_queue("owner"))).run(30)
    (victim,) = world.evicted
    assert "own" in world.finish(victim).run().placed
    assert world.finish(*{"ra", "rb"} - {victim}).run(60).evicted == [victim]


def test_an_owner_reclaims_from_a_borrower_whose_room_was_only_held_at_first():
    outranks = {"name": "b", "properties": {"moorage.dev/priority-preemption": "true"}}
    config = queues({"name": "owner", "resources": {"guaranteed": {"vcore": 4}}}, outranks)
    low, high = pod("low", 4, on="a", labels=in_queue("b")), {"cpu": 4, "priority": 5}
    world = World(node("a"), low, pod("x", labels=in_queue("b"), **high), queues=config, now=100)
    world.run().add(pod("own", labels=in_queue("owner"), **high)).run(15)
    assert world.finish("low").run(15).evicted == ["low", "x"]


def test_a_guest_goes_once_a_declared_total_is_no_longer_in_the_way_too():
    world = World(node("a", 6), declared("x", 3), member_of("x", "driver")).run()
    world.add(*gang("g", 1, cpu=5, at=5)).run(5)
    assert "guest" in world.add(pod("guest", annotations=INTERRUPTIBLE, at=15)).run().placed
    assert world.add(node("b", 0)).run(800).evicted == []
    assert world.run(100).evicted == ["guest"]


def limited(cpus, kind="queue"):
    most = {"vcore": cpus}
    if kind == "user":
        return {"name": "big", "limits": [{"users": ["*"], "maxresources": most}]}
    return {"name": "big", "resources": {"max": most}}


def edit_queues(world, *children):
    world.engine.configure(world.engine.profiles, queues(*children))
    return world.run(60)


@pytest.mark.parametrize(("cpus", "kept"), [(9, True), (7, False)])
def test_reserved_nodes_outlive_an_edit_of_the_queues_unless_the_job_then_cannot_start(cpus, kept):
    big, other = in_queue("big", "g"), {"name": "other"}
    busy = pod("busy", 4, on="a", labels=in_queue("other", "busy"))
    elder = pod("elder", 1, on="c", labels=big)  # so that the other queues' turns come first
    cluster = node("a"), node("b"), node("c", 1), busy, elder
    world = World(*cluster, *gang("g", 2, cpu=4, labels=big), queues=queues(limited(9), other))
    world.run().add(pod("small", labels=in_queue("idle"), at=11)).run(5)
    edit_queues(world, {"name": "idle"}, limited(cpus), other)
    assert (bool(world.reserved), "small" in world.placed) == (kept, not kept)
    assert ("g-0" in world.finish("busy").run().placed) == kept


@pytest.mark.parametrize("kind", ["queue", "user"])
def test_reserved_quota_outlives_an_edit_of_the_queues(kind):
    busy = pod("busy", 4, on="a", labels=in_queue("big", "busy"))
    waiting = gang("g", 2, cpu=4, labels=in_queue("big", "g"))
    world = World(node("a", 64), busy, *waiting, queues=queues(limited(8, kind))).run()
    (before,) = world.engine.view.reservations.values()
    world.add(pod("small", labels=in_queue("big", "small"), at=11)).run(5)
    edit_queues(world, limited(8, kind), {"name": "new"})
    assert list(world.engine.view.reservations.values()) == [before]
    assert world.finish("busy").run().placed.keys() == {"g-0", "g-1"}


def test_a_holder_whose_node_is_taken_by_a_job_ahead_of_it_plans_afresh():
    busy = pod("x", 4, on="a"), pod("y1", 2, on="c"), pod("y2", 2, on="c")
    world = World(node("a"), node("b"), node("c"), node("d"), *busy, pod("z", 4, on="d"))
    world.edit("z", spec={"activeDeadlineSeconds": 9000}).edit(
        "x", spec={"activeDeadlineSeconds": 900}
    )
    assert world.add(*gang("g", 2, cpu=4)).run(5).reserved == {"gang default/g": {"a", "b"}}
    assert world.add(pod("urgent", 4, priority=9)).run(5).placed["urgent"] == "b"
    assert world.finish("y1", "y2").run(5).reserved == {"gang default/g": {"a", "c"}}
    assert "small" not in world.add(pod("small", at=15)).run(5).placed
