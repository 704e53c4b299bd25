import pytest

from moorage.engine import actions
from moorage.framework.binding import Refused
from tests.support.builders import (
    START,
    in_queue,
    members,
    node,
    pod,
    pod_group,
    queues,
    task_group_member,
)
from tests.support.world import Waits, World

SPARK = {"driver": (1, 1), "executor": (2, 2)}


def nodes(count, cpu=4, **keywords):
    return [node(f"n{index}", cpu, **keywords) for index in range(count)]


def driver(policy="", **keywords):
    return task_group_member("driver", "spark", "driver", SPARK, policy, **keywords)


def executor(name, cpu=2):
    return task_group_member(name, "spark", "executor", {}, cpu=cpu)


def test_a_gang_starts_whole_or_not_at_all():
    world = World(*nodes(2), pod_group("g", 3), *members("g", 3, cpu=4)).run()
    assert world.placed == {}
    assert world.why("g-0") == (
        "gang default/g needs 3 pods at once: there is room for 2, and then "
        "0/2 nodes are available: 2 Insufficient cpu. "
        "It can never start on these nodes: even empty, they take only 2 of 3 pods."
    )
    assert len(world.add(node("more")).run(10).placed) == 3


def test_a_pod_group_waits_for_its_members_without_calling_for_nodes():
    first, second = members("g", 2)
    world = World(*nodes(1), pod_group("g", 2), first).run(5)
    assert [(c.reason, c.message) for c in world.of(actions.SetCondition)] == [
        ("WaitingForGang", "gang default/g has 1 of the 2 pods that it needs")
    ]
    assert len(world.add(second).run().placed) == 2


def test_members_wait_for_a_missing_pod_group():
    world = World(*nodes(1), *members("g", 2)).run()
    assert world.why("g-0") == "waiting for PodGroup default/g to exist"
    assert len(world.add(pod_group("g", 2)).run().placed) == 2


def test_members_above_the_minimum_follow_one_by_one():
    world = World(*nodes(1), pod_group("g", 2), *members("g", 6)).run()
    assert sorted(world.placed) == ["g-0", "g-1", "g-2", "g-3"]


def test_two_gangs_never_each_hold_half_the_room():
    a, b = members("a", 2, cpu=4), members("b", 2, cpu=4)
    world = World(*nodes(2), pod_group("a", 2), pod_group("b", 2), a[0], b[0], a[1], b[1]).run()
    assert sorted(world.placed) == ["a-0", "a-1"]
    assert sorted(world.finish("a-0", "a-1").run().placed) == ["b-0", "b-1"]


def test_unequal_members_are_packed_when_spreading_them_would_fail():
    labels = {"scheduling.x-k8s.io/pod-group": "g"}
    pods = [pod(f"p{index}", cpu, labels=labels) for index, cpu in enumerate([3, 3, 2, 2, 2])]
    assert len(World(*nodes(2, cpu=6), pod_group("g", 5), *pods).run().placed) == 5


def test_the_member_with_fewest_choices_gets_its_node():
    labels = {"scheduling.x-k8s.io/pod-group": "g"}
    pods = [pod("any", 4, labels=labels), pod("picky", 3, labels=labels, nodeSelector={"a": "b"})]
    world = World(node("plain", 4), node("special", 6, labels={"a": "b"}), pod_group("g", 2), *pods)
    assert world.run().placed == {"any": "plain", "picky": "special"}


def test_the_last_pods_of_a_job_need_no_company_once_the_others_succeeded():
    done = members("g", 3, status={"phase": "Succeeded"})[1:]
    world = World(*nodes(1), pod_group("g", 3), *done, members("g", 1)[0]).run(3)
    assert list(world.placed) == ["g-0"]


def test_no_member_is_bound_until_all_have_passed_permit():
    world = World(*nodes(2), pod_group("g", 2), *members("g", 2), plugins=[Waits])
    world.answering = False
    (prepare,) = world.run().of(actions.Prepare)
    assert len(prepare.binds) == 2
    world.engine.prepare_failed(prepare.attempt, Refused("Waits", "not now"))
    assert not world.run().of(actions.Bind)
    assert not world.engine.view.assumed
    assert world.why("g-1") == "0/1 nodes are available: 1 not now."


def test_a_member_deleted_while_the_others_wait_releases_them_all():
    world = World(*nodes(1), pod_group("g", 2), *members("g", 2, cpu=2), plugins=[Waits])
    world.answering = False
    (prepare,) = world.run().of(actions.Prepare)
    world.finish("g-0").engine.prepared(prepare.attempt)
    world.answering = True
    assert list(world.add(pod("other", 4)).run().placed) == ["other"]
    assert [each.attempt for each in world.of(actions.Abandon)] == [prepare.attempt]


def test_a_failed_bind_keeps_its_slot_and_is_tried_again():
    world = World(*nodes(2), pod_group("g", 2), *members("g", 2, cpu=4))
    world.answering = False
    first, second = world.run().of(actions.Bind)
    world.carry_out(first)
    world.engine.bind_failed(second, "a webhook said no")
    world.answering = True
    world.add(pod("other", 4)).run(1)
    assert world.placed == {first.pod.name: first.node, second.pod.name: second.node}


def test_after_a_restart_in_mid_gang_the_rest_go_before_anyone_else():
    bound, pending = members("g", 1, on=["n0"], cpu=4, at=5), members("g", 2, cpu=4, at=5)[1]
    world = World(*nodes(2), pod_group("g", 2), pod("older", 4), *bound, pending).run()
    assert world.placed == {"g-0": "n0", "g-1": "n1"}


def restarted(world, *others):
    return World(*others, *world.pods.values(), now=world.engine.now - START)


def test_a_half_started_gang_that_cannot_be_completed_is_released():
    world = World(*nodes(2), pod_group("g", 2), *members("g", 2, cpu=4))
    world.answering = False
    first, _ = world.run().of(actions.Bind)
    world.carry_out(first)
    world = restarted(world, node(first.node), pod_group("g", 2))
    assert world.run(800).evicted == []
    assert world.run(200).evicted == [first.pod.name]


@pytest.mark.parametrize("bound_by_us", [True, False])
def test_a_gang_that_lost_a_member_stays_started_across_a_restart(bound_by_us):
    on = [""] * 5 if bound_by_us else ["n0", "n1", "n2", "n3", ""]
    world = World(*nodes(4), pod_group("g", 4), *members("g", 5, cpu=4, on=on)).run()
    lost = world.placed["g-0"]
    others = [each for each in nodes(4) if each.name != lost]
    world = restarted(world.finish("g-0"), *others, pod_group("g", 4))
    assert world.run(4000).evicted == []
    assert len(world.placed) == 3


def test_a_driver_reserves_room_for_executors_that_do_not_exist_yet():
    world = World(*nodes(1, cpu=5), driver())
    assert not world.run(1).placeholders
    assert len(world.run(2).placeholders) == 2
    assert len(world.placed) == 3
    world.add(pod("other"), executor("e1"), executor("e2")).run()
    assert set(world.placed) == {"driver", *world.placeholders}
    assert all(world.pods[name].terminating for name in world.placeholders)
    assert set(world.finish(*world.placeholders).run().placed) == {"driver", "e1", "e2"}


@pytest.mark.parametrize(("failures", "winner"), [(3, "e1"), (9, "other")])
@pytest.mark.parametrize("plugins", [[], [Waits]], ids=["bind", "permit"])
def test_an_executor_keeps_its_slot_through_passing_errors_only(plugins, failures, winner):
    world = World(*nodes(1, cpu=5), driver(), plugins=plugins).run(3)
    world.add(pod("other", 2), executor("e1"), executor("e2")).run()
    carry_out, left = world.carry_out, iter(range(failures))

    def failing(action):
        binds = getattr(action, "binds", [action])
        first = isinstance(action, actions.Prepare if plugins else actions.Bind)
        if not first or binds[0].pod.name != "e1" or next(left, None) is None:
            carry_out(action)
        elif plugins:
            world.engine.prepare_failed(action.attempt, Refused("Waits", "not yet"))
        else:
            world.engine.bind_failed(action, "a webhook is down")

    world.carry_out = failing
    assert set(world.finish(*world.placeholders).run(90).placed) == {"driver", "e2", winner}


def test_no_placeholder_is_made_when_every_member_is_there():
    world = World(*nodes(2), driver(), executor("e1"), executor("e2")).run(5)
    assert len(world.placed) == 3
    assert not world.of(actions.CreatePod)


def test_placeholders_that_do_not_fit_stay_pending_for_autoscalers():
    world = World(*nodes(1), driver()).run(5)
    told = {c.pod.name: c.reason for c in world.of(actions.SetCondition)}
    assert told == dict.fromkeys(["driver", *world.placeholders], "Unschedulable")
    assert len(told) == 3


def test_a_swap_needs_no_more_quota():
    config = queues({"name": "q", "resources": {"max": {"vcore": 5}}})
    world = World(*nodes(2), driver(labels=in_queue("q", "spark")), queues=config).run(3)
    world.add(executor("e1"), executor("e2")).run().finish(*world.placeholders).run()
    assert set(world.placed) == {"driver", "e1", "e2"}


def test_after_a_restart_in_mid_swap_a_member_gets_its_slot_before_anyone_else():
    before = World(*nodes(1, cpu=5), driver()).run(3)
    before.add(pod("urgent", 2, priority=9, preemptionPolicy="Never"))
    before.add(executor("e1"), executor("e2")).run()
    world = World(*nodes(1, cpu=5), *before.pods.values(), now=14).run()
    assert set(world.finish(*world.placeholders).run(5).placed) == {"driver", "e1", "e2"}


def rigid(name, role, **keywords):
    return task_group_member(name, "mpi", role, {"a": (1, 1), "b": (2, 2)}, **keywords)


def test_a_member_whose_slot_went_while_we_were_stopped_goes_before_anyone_else():
    before = World(*nodes(1, cpu=5), rigid("a0", "a"), rigid("b0", "b", cpu=2)).run(3)
    before.finish(*before.placeholders)
    late = pod("urgent", 2, priority=9, preemptionPolicy="Never"), rigid("b1", "b", cpu=2)
    world = World(*nodes(1, cpu=5), *before.pods.values(), *late, now=14).run(5)
    assert set(world.placed) == {"a0", "b0", "b1"}


@pytest.mark.parametrize(("role", "starts"), [("b", True), ("a", False)])
def test_only_a_member_that_a_started_gang_lacks_passes_a_reservation(role, starts):
    world = World(*nodes(1, cpu=5), rigid("a0", "a"), rigid("b0", "b", cpu=2)).run(3)
    world.finish(*world.placeholders).add(pod_group("g", 1), *members("g", 1, cpu=5)).run(10)
    assert "gang default/g" in world.reserved
    assert ("late" in world.add(rigid("late", role, at=20)).run(10).placed) == starts


def test_a_member_larger_than_its_slot_is_placed_and_warned():
    world = World(*nodes(1, cpu=6), driver()).run(3).add(executor("big", cpu=3)).run()
    world.finish(*(name for name in world.placeholders if world.pods[name].terminating)).run()
    assert "big" in world.placed
    assert "more than the minResource" in world.of(actions.Record)[0].note


@pytest.mark.parametrize("style", ["Hard", "Soft"])
def test_a_gang_that_waits_for_room_never_times_out(style):
    policy = f"gangSchedulingStyle={style} placeholderTimeoutInSeconds=30"
    world = World(*nodes(2), pod("busy", 4, on="n1"), driver(policy)).run(3600)
    assert (list(world.placed), world.of(actions.FailPod)) == (["busy"], [])
    assert len(world.finish("busy").run(25).placed) == 3


class RefusingPlaceholders(World):
    def carry_out(self, action):
        if isinstance(action, actions.CreatePod):
            self.engine.write_failed(action, "forbidden")
        else:
            super().carry_out(action)


def test_a_hard_gang_that_cannot_have_its_placeholders_fails_at_its_timeout():
    policy = "gangSchedulingStyle=Hard placeholderTimeoutInSeconds=30"
    world = RefusingPlaceholders(*nodes(2), driver(policy)).run(25)
    assert not world.of(actions.FailPod)
    failed = world.run(10).of(actions.FailPod)
    assert [(each.pod.name, each.reason) for each in failed] == [
        ("driver", "ResourceReservationTimeout")
    ]


def test_a_soft_one_goes_on_pod_by_pod():
    world = RefusingPlaceholders(*nodes(2), driver("placeholderTimeoutInSeconds=30"))
    assert not world.run(25).placed
    assert list(world.run(10).placed) == ["driver"]


def test_the_timeout_does_not_run_while_quota_keeps_the_gang_out():
    config = queues({"name": "q", "resources": {"max": {"vcore": 5}}})
    policy = "gangSchedulingStyle=Hard placeholderTimeoutInSeconds=30"
    resident = pod("resident", on="n0", labels=in_queue("q"))
    world = World(*nodes(2), resident, driver(policy, labels=in_queue("q", "spark")), queues=config)
    assert not world.run(100).of(actions.FailPod)
    assert "driver" in world.finish("resident").run().placed


@pytest.mark.parametrize("ending", ["timeout", "driver"])
def test_unused_placeholders_are_cleaned_up_with_retries(ending):
    world = World(*nodes(2), driver("placeholderTimeoutInSeconds=30")).run(3)
    world.answering = False
    if ending == "driver":
        world.finish("driver")
    deletions = world.run(31).of(actions.DeletePod)
    assert sorted(each.pod.name for each in deletions) == world.placeholders
    world.engine.write_failed(deletions[0], "try later")
    assert world.run(6).of(actions.DeletePod)[2:] == deletions[:1]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[{", "not valid JSON"),
        ('[{"name": "w", "minMember": 20001, "minResource": {}}]', "limited to 20,000 members"),
    ],
)
def test_a_pod_with_task_groups_that_cannot_be_used_waits_and_harms_no_other(text, said):
    bad = pod("bad", annotations={"yunikorn.apache.org/task-groups": text})
    world = World(*nodes(3), bad, driver(), executor("e1"), executor("e2")).run()
    assert sorted(world.placed) == ["driver", "e1", "e2"]
    assert said in world.why("bad")


def racks(**sizes):
    return [
        node(f"{rack}{i}", labels={"rack": rack}) for rack, n in sizes.items() for i in range(n)
    ]


def confined(how, size, **keywords):
    return pod_group("g", size, {f"moorage.dev/{how}-topology": "rack"}), *members(
        "g", size, cpu=4, **keywords
    )


@pytest.mark.parametrize("how", ["required", "preferred"])
def test_a_gang_takes_the_tightest_domain_that_fits(how):
    world = World(*racks(a=2, b=5, c=3), *confined(how, 3)).run()
    assert sorted(world.placed.values()) == ["c0", "c1", "c2"]


def test_a_required_domain_is_never_left_but_a_preferred_one_is():
    world = World(*racks(a=2, b=2), *confined("required", 3)).run()
    assert world.placed == {}
    assert "no rack is that large; the largest, empty, takes 2 of 3 pods" in world.why("g-0")
    assert len(World(*racks(a=2, b=2), *confined("preferred", 3)).run().placed) == 3


def test_preemption_clears_one_domain_only():
    fillers = [pod(f"on-{name}", 4, on=name) for name in ("a0", "a1", "b0")]
    world = World(*racks(a=2, b=2), *fillers, *confined("required", 2, priority=5)).run()
    assert world.evicted == ["on-b0"]


def test_a_waiting_gang_keeps_nodes_as_they_empty():
    busy = [pod(f"old{index}", 2, on=f"n{index % 2}") for index in range(4)]
    world = World(*nodes(2), *busy, pod_group("g", 2), *members("g", 2, cpu=4)).run()
    for index in range(4):
        world.add(pod(f"small{index}", 2, at=20)).finish(f"old{index}").run(15)
    assert sorted(world.placed) == ["g-0", "g-1"]
    assert world.evicted == []


@pytest.mark.parametrize("size", [4, 2], ids=["whole nodes", "halves"])
def test_two_gangs_do_not_each_sit_on_half_of_what_either_needs(size):
    running = [pod(f"r{n}", size, on=f"n{n % 4}") for n in range(16 // size)]
    world, count = World(*nodes(4), *running), 8 // size
    for name in ("old", "young"):
        world.add(pod_group(name, count), *members(name, count, cpu=size)).run(5)
    world.add(pod("small"))
    olds = world.reserved["gang default/old"]
    one_of_each = min(olds), min({"n0", "n1", "n2", "n3"} - olds, default="")
    half = running[:4] if size == 2 else [p for p in running if p.spec.node_name in one_of_each]

    world.finish(*(each.name for each in half)).run(15)
    assert {name for name in world.placed if name[0] != "r"} == {f"old-{n}" for n in range(count)}

    for each in running:
        if each not in half:
            world.finish(each.name).run(15)
    assert set(world.pods) - set(world.placed) == {"small"}


def test_a_spare_member_does_not_start_alone_once_its_gang_is_evicted():
    world = World(
        node("n", 6), pod_group("g", 2), *members("g", 3, cpu=2), pod("x", 2, on="n", priority=9)
    )
    assert len(world.run(30).placed) == 3

    evictions = world.add(pod("urgent", 1, priority=9, at=40)).engine.step(1)
    assert sum(isinstance(each, actions.Evict) for each in evictions) == 2
    assert set(world.finish("g-0", "g-1").run(30).placed) == {"x", "urgent"}


@pytest.mark.parametrize(("config", "starts"), [(queues({"name": "q"}), True), (None, False)])
def test_under_queues_small_pods_do_not_starve_a_large_one(config, starts):
    def job(name, cpu, **keywords):
        return pod(name, cpu, labels=in_queue("q", name), **keywords)

    old = [job(f"old{n}", 1, on=f"n{n % 2}") for n in range(8)]
    world = World(*nodes(2), *old, job("large", 4), job("next", 4, at=1), queues=config).run(5)
    for index, each in enumerate(old):
        world.add(job(f"small{index}", 1, at=20)).finish(each.name).run(15)

    assert ("large" in world.placed) is starts
    assert sum(name.startswith("small") for name in world.placed) == (4 if starts else 8)


def test_pods_sure_to_end_in_time_backfill_the_reserved_room():
    blocker = pod("blocker", 4, on="n0", activeDeadlineSeconds=600)
    world = World(*nodes(2), blocker, pod_group("g", 2), *members("g", 2, cpu=4)).run()
    world.add(
        pod("endless"),
        pod("long", activeDeadlineSeconds=700),
        pod("short", activeDeadlineSeconds=60),
    )
    assert world.run().placed == {"blocker": "n0", "short": "n1"}


def test_a_pod_of_higher_priority_passes_a_reservation():
    world = World(
        *nodes(2), pod("job", 4, on="n0"), pod_group("g", 2), *members("g", 2, cpu=4)
    ).run()
    assert world.add(pod("equal"), pod("urgent", priority=1)).run().placed == {
        "job": "n0",
        "urgent": "n1",
    }


@pytest.mark.parametrize("resident", [[], [pod("server", 1, on="n0", owner="ReplicaSet")]])
def test_a_gang_that_can_never_fit_holds_nothing(resident):
    size = 3 - len(resident)
    world = World(*nodes(2), *resident, pod_group("g", size), *members("g", size, cpu=4)).run(30)
    assert "small" in world.add(pod("small", 4)).run().placed


def test_a_reservation_is_dropped_when_the_gang_can_no_longer_fit():
    world = World(*nodes(2), pod("job", 4, on="n0"), pod_group("g", 2), *members("g", 2, cpu=4))
    assert "small" not in world.run().add(pod("small")).run().placed
    assert "small" in world.add(node("n0", unschedulable=True)).run(15).placed


@pytest.mark.parametrize(
    ("owner", "count", "start"),
    [("second", 4, 0), ("first", 4, 2), ("second", 1, 1)],
    ids=["a second run", "a second wave", "a last step"],
)
def test_members_that_succeeded_count_for_their_own_run_alone(owner, count, start):
    def of_job(job, name, **keywords):
        meta = {"ownerReferences": [{"kind": "Job", "name": job, "uid": job, "controller": True}]}
        return pod(name, 2, labels={"scheduling.x-k8s.io/pod-group": "g"}, meta=meta, **keywords)

    done = [of_job("first", f"done{n}", status={"phase": "Succeeded"}) for n in range(4)]
    world = World(node("a"), pod_group("g", 4), *done).run(5)
    for n in range(count):
        world.add(of_job(owner, f"new{n}", at=15)).run(0.5)
    assert len(world.run(5).placed) == start
    assert len(world.add(node("b")).run(15).placed) == count
