import pytest

from moorage.engine import actions
from moorage.objects.kinds import PodDisruptionBudget
from tests.support.builders import in_queue, make, members, node, pod, pod_group, queues, stamp
from tests.support.world import Waits, World


def budget(app, allowed):
    spec = {"selector": {"matchLabels": {"app": app}}}
    return make(PodDisruptionBudget, app, spec=spec, status={"disruptionsAllowed": allowed})


def on(name, *pods):
    """Each of `pods` is its cpu, its priority and perhaps more keywords."""
    return [
        pod(f"{name}{index}", cpu, on=name, priority=priority, **(more[0] if more else {}))
        for index, (cpu, priority, *more) in enumerate(pods)
    ]


GUARDED = {"labels": {"app": "guarded"}}
PORT = {"containers": [{"ports": [{"hostPort": 80}]}]}


@pytest.mark.parametrize(
    ("a", "b", "victims"),
    [
        pytest.param([(4, 2)], [(4, 1)], ["b0"], id="the lowest priority"),
        pytest.param([(4, 1, GUARDED)], [(4, 2)], ["b0"], id="no budget violated, before that"),
        pytest.param([(2, 1), (2, 1)], [(4, 1)], ["b0"], id="the fewest"),
        pytest.param([(4, 1)], [(4, 1, {"at": 5})], ["b0"], id="the latest to start"),
        pytest.param([(4, 9)], [(4, 1, GUARDED)], ["b0"], id="a budget is no veto"),
        pytest.param([(1, 1), (3, 9)], [(2, 9), (2, 1)], [], id="nobody, if it would not help"),
    ],
)
def test_the_choice_of_victims(a, b, victims):
    world = World(node("a"), node("b"), budget("guarded", 0), *on("a", *a), *on("b", *b))
    assert world.add(pod("high", 4, priority=5)).run().evicted == victims


def test_only_as_many_go_as_must():
    world = World(node("a"), *on("a", (1, 3), (1, 1), (2, 2)), pod("high", 2, priority=5)).run()
    assert world.evicted == ["a2"]


def test_a_victim_is_found_for_a_host_port_too():
    world = World(node("a"), *on("a", (1, 1), (1, 2, PORT)), pod("high", priority=5, **PORT)).run()
    assert world.evicted == ["a1"]


def test_the_freed_room_goes_to_the_preemptor_however_slowly_it_comes():
    world = World(
        node("a"), *on("a", (2, 1), (2, 1)), pod("high", 4, priority=5), pod("low", 2)
    ).run()
    assert world.of(actions.SetCondition)[0].nominated_node == "a"
    assert list(world.finish("a0").run(20).placed) == ["a1"]
    assert list(world.finish("a1").run().placed) == ["high"]
    assert world.evicted == ["a0", "a1"]


def test_nobody_is_evicted_if_pods_already_leaving_make_the_room():
    world = World(node("a"), node("b"), *on("a", (4, 9)), *on("b", (4, 1)))
    world.edit("a0", metadata={"deletionTimestamp": stamp(30)}).add(pod("high", 4, priority=5))
    assert world.run().evicted == []
    assert world.finish("a0").run().placed["high"] == "a"


def test_a_victim_that_never_leaves_is_given_up_on():
    world = World(
        node("a"), node("b"), *on("a", (4, 1)), *on("b", (4, 2)), pod("high", 4, priority=5)
    )
    assert world.run(20).evicted == ["a0"]
    assert world.run(60).evicted == ["a0", "b0"]


def test_a_nomination_is_honoured_after_a_restart():
    high = pod("high", 4, at=5, status={"nominatedNodeName": "a"})
    world = World(node("a"), *on("a", (2, -1)), pod("older", 2), high)
    assert list(world.edit("a0", metadata={"deletionTimestamp": stamp(30)}).run().placed) == ["a0"]
    assert list(world.finish("a0").run().placed) == ["high"]


def test_a_pod_that_may_not_preempt_says_so():
    world = World(node("a"), *on("a", (4, 1)), pod("high", 4, priority=5, preemptionPolicy="Never"))
    assert (
        world.run().why("high").endswith("preemption: not eligible due to preemptionPolicy=Never.")
    )


def test_a_victim_that_is_only_assumed_is_sent_back_and_not_deleted():
    world = World(node("a"), pod("low", 4), plugins=[Waits])
    world.answering = False
    world.run().answering = True
    assert list(world.add(pod("high", 4, priority=5)).run().placed) == ["high"]
    assert world.evicted == []


def test_nobody_is_evicted_unless_the_whole_gang_then_fits():
    world = World(node("a"), node("b"), *on("a", (4, 1)), *on("b", (4, 9)), pod_group("g", 2))
    assert world.add(*members("g", 2, cpu=4, priority=5)).run().evicted == []


def test_a_victim_that_a_later_one_makes_unnecessary_is_spared():
    world = World(node("a", 6), *on("a", (2, 1), (4, 2)), pod_group("g", 2))
    assert world.add(*members("g", 2, cpu=2, priority=5)).run().evicted == ["a1"]


@pytest.mark.parametrize(("minimum", "victims"), [(3, 3), (2, 1)])
def test_a_gang_is_evicted_whole_or_only_above_its_minimum(minimum, victims):
    running = members("g", 3, on="abc", cpu=4)
    world = World(*map(node, "abc"), pod_group("g", minimum), *running, pod("high", 4, priority=5))
    assert len(world.run().evicted) == victims


def test_a_lone_pod_is_a_cheaper_victim_than_a_gang():
    running = members("g", 2, on="ab", cpu=4, at=5)
    world = World(*map(node, "abc"), pod_group("g", 2), *running, *on("c", (4, 0)))
    (evict,) = world.add(pod("high", 4, priority=5)).run().of(actions.Evict)
    assert evict.note == (
        "Preempted by pod uid-high on node c: default/high needs the room, "
        "and it has a higher priority (5)"
    )


def leaf(name, guaranteed=0, **properties):
    resources = {"guaranteed": {"vcore": guaranteed}} if guaranteed else {}
    return {
        "name": name,
        "resources": resources,
        "properties": {"preemption.delay": "15s", **properties},
    }


def borrowers(count=4, **keywords):
    return [
        pod(f"b{i}", on="a", at=i, labels=in_queue("borrower"), **keywords) for i in range(count)
    ]


def test_a_queue_reclaims_its_guarantee_after_the_delay_and_no_more():
    owners = [pod(f"o{index}", at=10, labels=in_queue("owner")) for index in range(3)]
    world = World(
        node("a"), *borrowers(), *owners, queues=queues(leaf("owner", 2), leaf("borrower"))
    )
    assert world.run(14).evicted == []
    assert world.run(2).evicted == ["b2", "b3"]
    world.add(pod("greedy", priority=9, labels=in_queue("borrower"))).finish("b2", "b3").run(60)
    assert sorted(world.placed) == ["b0", "b1", "o0", "o1"]


def test_reclaim_leaves_the_victims_queue_its_guarantee():
    config = queues(leaf("owner", 2), leaf("borrower", 3))
    world = World(node("a"), *borrowers(), pod("o", 2, labels=in_queue("owner")), queues=config)
    assert world.run(60).evicted == []


def test_reclaim_honours_budgets():
    guarded = pod("newest", on="a", at=9, labels=in_queue("borrower") | {"app": "guarded"})
    world = World(
        node("a"),
        budget("guarded", 0),
        *borrowers(3),
        guarded,
        queues=queues(leaf("owner", 1), leaf("borrower")),
    )
    assert world.add(pod("o", labels=in_queue("owner"))).run(20).evicted == ["b2"]


def test_reclaim_frees_a_parents_quota_even_when_nodes_have_room():
    team = {
        "name": "team",
        "resources": {"max": {"vcore": 2}},
        "queues": [leaf("owner", 1), leaf("borrower")],
    }
    running = [pod(f"b{i}", on="a", at=i, labels=in_queue("team.borrower")) for i in range(2)]
    world = World(node("a"), *running, pod("o", labels=in_queue("team.owner")), queues=queues(team))
    assert world.run(20).evicted == ["b1"]
    assert "o" not in world.placed
    assert "o" in world.finish("b1").run().placed


def test_priority_alone_evicts_nobody_under_queues():
    high = pod("high", priority=9, labels=in_queue("borrower", "other"))
    assert (
        World(node("a"), *borrowers(), high, queues=queues(leaf("borrower"))).run(60).evicted == []
    )


def daemon(**fields):
    field = {"key": "metadata.name", "operator": "In", "values": ["a"]}
    required = {
        "requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [{"matchFields": [field]}]
        }
    }
    labels, affinity = in_queue("system"), {"nodeAffinity": required}
    return pod("daemon", owner="DaemonSet", affinity=affinity, labels=labels, **fields)


CRITICAL = 2_000_000_000
DISABLED = {"properties": {"preemption.policy": "disabled"}}


@pytest.mark.parametrize(
    ("fields", "victims", "evicts"),
    [
        ({}, {"name": "v"}, True),
        ({}, {"name": "v", "resources": {"guaranteed": {"vcore": 4}}}, False),
        ({}, {"name": "v", **DISABLED}, False),
        ({"namespace": "kube-system"}, {"name": "v", **DISABLED}, True),
        ({"priority": CRITICAL}, {"name": "v", **DISABLED}, True),
    ],
)
def test_only_system_daemon_sets_pass_guarantees_and_opt_outs(fields, victims, evicts):
    running = pod("victim", 4, on="a", labels=in_queue("v"))
    world = World(node("a"), running, daemon(**fields), queues=queues(leaf("system"), victims))
    assert world.run(60).evicted == ["victim"] * evicts


def test_a_tenants_daemon_set_spares_a_pod_that_opted_out():
    opted_out = {"yunikorn.apache.org/allow-preemption": "false"}
    running = pod("victim", 4, on="a", labels=in_queue("v"), annotations=opted_out)
    world = World(node("a"), running, daemon(), queues=queues(leaf("system"), {"name": "v"}))
    assert world.run(60).evicted == []


@pytest.mark.parametrize(
    ("queue", "namespace", "cpus"),
    [("v", "team", 4), ("nowhere", "kube-system", 4), ("v", "kube-system", 8)],
    ids=["for a node", "with no queue of its own", "for quota"],
)
def test_a_critical_pod_preempts_whatever_the_queues_say(queue, namespace, cpus):
    bounds = {"guaranteed": {"vcore": 4}, "max": {"vcore": 4 if cpus == 8 else 100}}
    config = queues({"name": "v", "resources": bounds, **DISABLED}, preemption={"enabled": False})
    critical = pod("dns", namespace=namespace, priority=CRITICAL, labels=in_queue(queue))
    running = pod("batch", 4, on="a", labels=in_queue("v", "batch"))
    world = World(node("a", cpus), running, critical, queues=config)
    assert world.run().evicted == ["batch"]
    assert list(world.finish("batch").run().placed) == ["dns"]


def test_a_system_daemon_sets_pod_ignores_guarantees():
    config = queues(leaf("system"), leaf("borrower", 4))
    world = World(
        node("a"), node("b"), *borrowers(), daemon(namespace="kube-system"), queues=config
    )
    assert world.run().evicted == ["b3"]


def test_a_lowered_maximum_is_enforced_where_that_is_turned_on():
    def config(most):
        queue = leaf("borrower", **{"quota.preemption.delay": "10s"}) | {
            "resources": {"max": {"vcore": most}}
        }
        return queues(queue, preemption={"quotapreemptionenabled": True})

    world = World(node("a"), *borrowers(), queues=config(4)).run()
    world.engine.configure(world.engine.profiles, config(2))
    assert world.run(9).evicted == []
    assert world.run(30).evicted == ["b2", "b3"]
    assert "over its maximum" in world.of(actions.Evict)[0].note
