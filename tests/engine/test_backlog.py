import pytest

from moorage import PodPlugin, Reads, Reject
from moorage.engine import actions
from moorage.objects.kinds import Namespace, Service
from tests.support.builders import in_queue, make, node, pod, queues
from tests.support.world import Waits, World, profiles

TAINT = {"taints": [{"key": "k", "effect": "NoSchedule"}]}
PORT = {"containers": [{"ports": [{"hostPort": 80}]}]}


def terms(kind, **more):
    term = {"labelSelector": {"matchLabels": {"app": "x"}}, "topologyKey": "kubernetes.io/hostname"}
    return {"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term | more]}}}


def spread():
    rule = {
        "maxSkew": 1,
        "topologyKey": "zone",
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": "x"}},
    }
    return {"labels": {"app": "x"}, "topologySpreadConstraints": [rule]}


X = pod("x", on="a", labels={"app": "x"})
ZONES = [node("a", labels={"zone": "1"}), node("b", 0, labels={"zone": "2"}), X]
# What is there, the pod that must wait, and the event that lets it in.
WAKE_UPS = {
    "node added": ([node("a", 0)], {}, lambda w: w.add(node("b"))),
    "pod deleted": ([node("a", 1), X], {}, lambda w: w.finish("x")),
    "pod finished": ([node("a", 1), X], {}, lambda w: w.edit("x", status={"phase": "Succeeded"})),
    "pod shrunk": ([node("a", 1), X], {}, lambda w: w.add(pod("x", 0, on="a"))),
    "allocatable raised": ([node("a", 0)], {}, lambda w: w.add(node("a"))),
    "taint removed": ([node("a", **TAINT)], {}, lambda w: w.add(node("a"))),
    "toleration added": (
        [node("a", **TAINT)],
        {},
        lambda w: w.add(pod("p", tolerations=[{"operator": "Exists"}])),
    ),
    "uncordoned": ([node("a", unschedulable=True)], {}, lambda w: w.add(node("a"))),
    "node labelled": (
        [node("a")],
        {"nodeSelector": {"k": "v"}},
        lambda w: w.add(node("a", labels={"k": "v"})),
    ),
    "port freed": ([node("a"), pod("x", on="a", **PORT)], PORT, lambda w: w.finish("x")),
    "companion placed": ([node("a")], terms("podAffinity"), lambda w: w.add(X)),
    "rival relabelled": (
        [node("a"), X],
        terms("podAntiAffinity"),
        lambda w: w.add(pod("x", on="a")),
    ),
    "namespace labelled": (
        [node("a"), X],
        terms("podAffinity", namespaceSelector={"matchLabels": {"k": "v"}}),
        lambda w: w.add(make(Namespace, "default", labels={"k": "v"})),
    ),
    "other domain filled": (
        ZONES,
        spread(),
        lambda w: w.add(pod("y", on="b", labels={"app": "x"})),
    ),
    "other domain removed": (ZONES, spread(), lambda w: w.engine.delete(ZONES[1])),
    "gate removed": ([node("a")], {"schedulingGates": [{"name": "g"}]}, lambda w: w.add(pod("p"))),
}


@pytest.mark.parametrize(("present", "spec", "event"), WAKE_UPS.values(), ids=WAKE_UPS)
def test_the_event_that_lets_a_pod_in_wakes_it_at_once(present, spec, event):
    world = World(*present, pod("p", **spec)).run()
    assert "p" not in world.placed
    event(world)
    assert "p" in world.run().placed


def attempts(world):
    return world.engine.outbox.attempts["unschedulable", "default-scheduler"]


def test_heartbeats_our_own_writes_and_unrelated_changes_wake_nothing():
    world = World(node("a", **TAINT), X, pod("p")).run()
    world.add(node("a", **TAINT), node("a", 9, **TAINT), make(Service, "s")).finish("x")
    world.edit("p", status={"conditions": [{"type": "PodScheduled", "status": "False"}]})
    assert attempts(world.run(60)) == 1


def test_freed_quota_wakes_a_pod_that_was_never_called_unschedulable():
    config = queues({"name": "q", "resources": {"max": {"vcore": 1}}})
    world = World(
        node("a"), *(pod(name, labels=in_queue("q")) for name in "pq"), queues=config
    ).run()
    assert [each.reason for each in world.of(actions.SetCondition)] == ["QuotaExceeded"]
    assert list(world.finish("p").run().placed) == ["q"]


def test_higher_priority_goes_first_then_the_older():
    pods = [pod("old"), pod("young"), pod("urgent", priority=1, preemptionPolicy="Never")]
    assert sorted(World(node("a", 2), *pods).run().placed) == ["old", "urgent"]


def test_a_gated_pod_gets_no_condition():
    world = World(node("a"), pod("p", schedulingGates=[{"name": "a"}, {"name": "b"}])).run(600)
    assert (world.actions, world.why("p")) == ([], "waiting for scheduling gates: [a b]")


def test_refused_binds_free_the_node_and_back_off():
    world = World(node("a"), pod("p"))
    world.answering, times = False, []
    while len(times) < 7:
        world.actions.clear()
        for bind in world.run(1 if times else 0).of(actions.Bind):
            times.append(world.engine.now)
            world.engine.bind_failed(bind, "forbidden")
    assert [time - times[0] for time in times] == [0, 1, 3, 7, 15, 25, 35]
    assert world.why("p") == "forbidden"
    assert not world.engine.ledger.cluster.pods


def test_an_assumed_pod_keeps_its_room_however_late_the_watch_is():
    world = World(node("a", 1), pod("p"), pod("q"))
    world.answering = False
    assert [each.pod.name for each in world.run(3600).of(actions.Bind)] == ["p"]


def test_the_watch_is_the_truth_even_if_it_names_another_node():
    world = World(node("a", 1), node("b", 0), pod("p"), pod("q"))
    world.answering = False
    (bind,) = world.run().of(actions.Bind)
    world.answering = True
    world.add(pod("p", on="b")).engine.bound(bind)
    assert world.run().placed == {"p": "b", "q": "a"}


def test_an_overfull_node_takes_no_more_of_that_resource():
    world = World(node("a", 1), pod("foreign", 3, on="a"), pod("p"), pod("q", None, "1Gi")).run()
    assert sorted(world.placed) == ["foreign", "q"]


def test_usage_outlives_its_node_and_precedes_it():
    world = World(pod("early", 4, on="a"), node("a"), node("b", 0), pod("p")).run()
    world.engine.delete(node("a"))
    assert list(world.run().add(node("a")).run(15).placed) == ["early"]
    assert list(world.finish("early").run(15).placed) == ["p"]


def test_a_choice_is_checked_again_after_a_wait():
    world = World(node("a", 8), node("b", 1), pod("p"), plugins=[Waits])
    world.answering = False
    (prepare,) = world.run().of(actions.Prepare)
    world.add(node("a", 8, unschedulable=True)).answering = True
    world.engine.prepared(prepare.attempt)
    assert (prepare.binds[0].node, world.run().placed) == ("a", {"p": "b"})


def test_thousands_of_hopeless_pods_neither_block_others_nor_repeat_themselves():
    world = World(node("a"), *(pod(f"big{index}", 5) for index in range(2000))).run()
    for index in range(3):
        assert f"p{index}" in world.add(pod(f"p{index}")).run().placed
        world.finish(f"p{index}").run(15)
    assert len(world.of(actions.SetCondition)) == 2000


def test_nothing_is_kept_of_pods_deleted_at_any_stage():
    world = World(node("a"), plugins=[Waits])
    world.answering = False
    world.add(pod("assumed"), pod("parked", 9), pod("gated", schedulingGates=[{"name": "g"}])).run()
    world.add(pod("active")).finish("assumed", "parked", "gated", "active").run()
    engine = world.engine
    assert not (engine.ledger.tasks or engine.attempts.open or engine.backlog.resting)
    assert engine.next_time() is None


@pytest.mark.parametrize("cpu", ["1e30", "9223372036854775807", 10**30])
def test_an_absurd_request_fits_nowhere(cpu):
    world = World(node("a", "1e30"), pod("absurd", cpu), pod("p")).run()
    assert list(world.placed) == ["p"]


def test_absurd_pods_on_a_node_do_not_wrap_its_totals_round():
    crowd = [pod(f"x{index}", "1e30", on="a") for index in range(200)]
    world = World(node("a", pods=999), *crowd, pod("p"))
    assert "p" not in world.run().placed
    assert "p" in world.finish(*(each.name for each in crowd)).run().placed


def test_a_malformed_pod_fails_alone():
    world = World(node("a"), pod("bad", "lots"), pod("p")).run()
    assert list(world.placed) == ["p"]
    assert "'lots' is not a quantity" in world.of(actions.SetCondition)[0].message


class OnlyB(PodPlugin):
    reads = Reads(node_local=True)

    def filter(self, pod, nodes):
        return Reject(~nodes.has_name(["b"]), "node(s) were not b")


def test_a_reload_wakes_pods_and_old_plugins_are_used_until_their_attempts_end():
    world = World(node("a"), node("b", 1), pod("p"), pod("q"), plugins=[OnlyB])
    world.answering, old = False, world.engine.profiles
    (first,) = world.run().of(actions.Bind)
    world.engine.configure(profiles(), None)
    assert [each.node for each in world.run().of(actions.Bind)] == ["b", "a"]
    assert world.engine.uses(old)
    world.engine.bound(first)
    assert not world.engine.uses(old)


def test_a_node_sort_policy_sets_the_resource_scorer():
    def chosen(kind):
        config = queues({"name": "q"}, nodesortpolicy={"type": kind})
        pods = [pod("x", 2, "8Gi", on="a"), pod("p", 1, "4Gi", labels=in_queue("q"))]
        return World(node("a"), node("b"), *pods, queues=config).run().placed["p"]

    assert (chosen("fair"), chosen("binpacking")) == ("b", "a")


def test_the_seed_breaks_ties():
    def chosen(seed):
        return World(*map(node, "abcd"), pod("p"), seed=seed).run().placed["p"]

    assert {chosen(seed) for seed in range(30)} == set("abcd")
