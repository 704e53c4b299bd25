"""No wake-up is lost, even one that comes while the attempt that is about to fail is under way."""

import pytest

from moorage import PodPlugin, Reads
from moorage.engine import actions
from moorage.framework.binding import Refused
from moorage.objects.kinds import Service
from tests.engine.situations import TAINT, WAKE_UPS, ZONES, X, spread, terms
from tests.support.builders import in_queue, make, node, pod, queues
from tests.support.world import Waits, World

LONGEST_BACKOFF = 10
SHUNS_X = pod("x", on="a", **terms("podAntiAffinity"))
EMPTY_ZONE_TAINTED = [ZONES[0], node("b", labels={"zone": "2"}, **TAINT), X]
BY_ZONE = terms("podAffinity", topologyKey="zone")


def honouring_taints():
    spec = spread()
    spec["topologySpreadConstraints"][0]["nodeTaintsPolicy"] = "Honor"
    return spec


EVENTS = WAKE_UPS | {
    "the pod itself shrunk": ([node("a", 1)], {"cpu": 2}, lambda w: w.add(pod("p", 1))),
    "rival deleted": ([node("a"), X], terms("podAntiAffinity"), lambda w: w.finish("x")),
    "own labels no longer shunned": (
        [node("a"), SHUNS_X],
        {"labels": {"app": "x"}},
        lambda w: w.add(pod("p")),
    ),
    "node moved into the companion's domain": (
        [node("a", 1, labels={"zone": "1"}), node("b"), X],
        BY_ZONE,
        lambda w: w.add(node("b", labels={"zone": "1"})),
    ),
    "pod of the fuller domain deleted": (ZONES, spread(), lambda w: w.finish("x")),
    "pod of the fuller domain relabelled": (ZONES, spread(), lambda w: w.add(pod("x", on="a"))),
    "own labels no longer spread": (
        ZONES,
        spread(),
        lambda w: w.add(pod("p", **spread() | {"labels": {}})),
    ),
    "other domain relabelled": (ZONES, spread(), lambda w: w.add(node("b", 0))),
    "other domain tainted": (
        ZONES,
        honouring_taints(),
        lambda w: w.add(node("b", 0, labels={"zone": "2"}, **TAINT)),
    ),
    "other domain tolerated": (
        EMPTY_ZONE_TAINTED,
        spread(),
        lambda w: w.add(pod("p", tolerations=[{"operator": "Exists"}], **spread())),
    ),
}


@pytest.mark.parametrize(("present", "spec", "event"), EVENTS.values(), ids=EVENTS)
def test_an_event_that_comes_before_the_failure_is_written_still_wakes(present, spec, event):
    world = World(*present, pod("p", **spec))
    world.answering = False
    assert not world.run().of(actions.Bind)
    event(world)
    world.answering = True
    assert "p" in world.run(LONGEST_BACKOFF).placed


def test_deleting_a_nominated_pod_wakes_those_that_its_room_kept_out():
    world = World(node("a"), pod("victim", 2, on="a"), pod("high", 4, priority=5), pod("p", 2))
    assert world.run(20).evicted == ["victim"] and "p" not in world.placed
    assert "p" in world.finish("high").run(LONGEST_BACKOFF).placed


def permit_that_reads(declared):
    class Judge(PodPlugin):
        reads = declared

        def permit(self, pod, node):
            return None

    return Judge


DURING_PERMIT = {
    "node added": (Reads(), lambda w: w.add(node("b"))),
    "node labelled": (Reads(node=["labels"]), lambda w: w.add(node("a", labels={"k": "v"}))),
    "pod deleted": (Reads(node=["requested"]), lambda w: w.finish("x")),
    "pod placed": (Reads(node=["pods"]), lambda w: w.add(pod("y", on="a"))),
    "object added": (Reads(kinds=[Service]), lambda w: w.add(make(Service, "s"))),
    "anything, if nothing is declared": (None, lambda w: w.add(make(Service, "s"))),
    "the pod itself edited": (Reads(pod=["labels"]), lambda w: w.add(pod("p", labels={"k": "v"}))),
}


def refused_after(reads, event):
    world = World(node("a"), X, pod("p"), plugins=[permit_that_reads(reads)])
    world.answering = False
    (prepare,) = world.run().of(actions.Prepare)
    event(world)
    world.run(1).engine.prepare_failed(prepare.attempt, Refused("Judge", "not yet"))
    world.answering = True
    return world.run(LONGEST_BACKOFF)


@pytest.mark.parametrize(("reads", "event"), DURING_PERMIT.values(), ids=DURING_PERMIT)
def test_an_event_during_permit_wakes_the_pod_that_permit_then_refuses(reads, event):
    assert "p" in refused_after(reads, event).placed


def test_an_unrelated_event_during_permit_does_not():
    assert "p" not in refused_after(Reads(kinds=[Service]), lambda w: w.finish("x")).placed


@pytest.mark.parametrize("failure", ["permit", "bind"])
def test_an_attempt_that_fails_late_hands_its_quota_to_the_next_pod(failure):
    config = queues({"name": "q", "resources": {"max": {"vcore": 1}}})
    pods = (pod(name, labels=in_queue("q")) for name in "pq")
    world = World(node("a"), *pods, queues=config, plugins=[Waits] * (failure == "permit"))
    world.answering = False
    (first,) = world.run().of(actions.Prepare | actions.Bind)
    assert "root.q" in world.why("q")
    if failure == "permit":
        world.engine.prepare_failed(first.attempt, Refused("Waits", "no"))
    else:
        world.engine.bind_failed(first, "forbidden")
    world.answering = True
    assert list(world.run().placed) == ["q"]


def test_pods_that_a_departure_cannot_help_are_not_tried_again():
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "missing"}}]
    hopeless = pod("larger than the node", 5), pod("without its claim", volumes=volumes)
    world = World(node("a"), X, pod("y", on="a"), *hopeless, pod("hopeful", 4)).run()
    world.finish("x").run(20)
    tried = {task.pod.name: task.attempts for task in world.engine.view.tasks.values()}
    assert tried == {"y": 0, "larger than the node": 1, "without its claim": 1, "hopeful": 1}
    assert "hopeful" in world.finish("y").run().placed
