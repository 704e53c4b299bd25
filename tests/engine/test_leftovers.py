"""A pod that is gone leaves nothing behind, on a leader or on a standby."""

import gc
from types import FunctionType, ModuleType

import pytest
from msgspec.structs import replace

from moorage.engine import actions
from moorage.engine.state.tasks import Job
from moorage.framework.binding import Refused
from moorage.objects.resource_claims import DeviceClass
from tests.support.builders import in_queue, make, members, node, pod, pod_group, queues
from tests.support.world import Waits, World

GATED = {"schedulingGates": [{"name": "g"}]}
QUEUES = {
    "by priority": lambda: None,
    "with queues": lambda: queues({"name": "q", "resources": {"max": {"vcore": 4}}}),
}


def namesake(of):
    return replace(of, metadata=replace(of.metadata, uid=f"second-{of.uid}"))


def queued(world):
    return lambda: None


def parked(world):
    world.add(pod("blocker", 4, on="a", labels=in_queue("q"))).run().finish("blocker")
    return lambda: None


def in_permit(world):
    (prepare,) = world.run().of(actions.Prepare)
    return lambda: world.engine.prepared(prepare.attempt)


def refused_by_permit(world):
    (prepare,) = world.run().of(actions.Prepare)
    return lambda: world.engine.prepare_failed(prepare.attempt, Refused("Waits", "no"))


def binding(world):
    in_permit(world)()
    (bind,) = world.run().of(actions.Bind)
    return lambda: world.engine.bound(bind)


def failing_to_bind(world):
    in_permit(world)()
    (bind,) = world.run().of(actions.Bind)
    return lambda: world.engine.bind_failed(bind, "not found")


@pytest.mark.parametrize("config", QUEUES.values(), ids=QUEUES)
@pytest.mark.parametrize(
    "stage", [queued, parked, in_permit, refused_by_permit, binding, failing_to_bind]
)
def test_a_namesake_inherits_nothing_whatever_the_stage(stage, config):
    old = pod("p", 4, labels=in_queue("q"))
    world = World(node("a"), old, plugins=[Waits], queues=config())
    world.answering = False
    late_answer = stage(world)

    world.finish("p").add(new := namesake(old))
    world.actions.clear()
    late_answer()
    world.answering = True

    assert world.run().placed == {"p": "a"}
    assert [(each.pod.uid, each.attempts) for each in world.of(actions.Bind)] == [(new.uid, 1)]
    assert not world.of(actions.SetCondition)
    assert list(world.engine.view.tasks) == [new.uid]


def records_within(engine):
    """How many records of pods and gangs it can still reach."""
    seen, todo, records = set(), [engine], 0
    while todo:
        each = todo.pop()
        if id(each) not in seen and not isinstance(each, type | ModuleType | FunctionType):
            seen.add(id(each))
            records += isinstance(each, Job)
            todo += gc.get_referents(each)
    return records


def crowd(turn):
    labels = in_queue("q", f"app-{turn}")
    return [
        pod(f"fits-{turn}", labels=labels),
        pod(f"large-{turn}", 9, labels=labels),
        pod(f"gated-{turn}", labels=labels, **GATED),
        pod(f"claiming-{turn}", labels=labels, resourceClaims=[{"resourceClaimName": "missing"}]),
        *members(f"gang-{turn}", 2, labels=labels),
    ]


def as_leader(world, turn):
    """Pods go before their turn, in Permit, while being bound, or after running."""
    pods, group = crowd(turn), pod_group(f"gang-{turn}", 2)
    world.add(group, *pods)
    for _ in range(turn % 4):
        world.actions.clear()
        for action in world.run().actions:
            world.carry_out(action)
    world.finish(*(each.name for each in pods)).engine.delete(group)
    world.run(10)


def as_standby(world, turn):
    pods, group = crowd(turn), pod_group(f"gang-{turn}", 2)
    world.add(group, *pods).edit(f"fits-{turn}", spec={"nodeName": "a"})
    world.edit(f"gated-{turn}", spec={"schedulingGates": []})
    world.add(make(DeviceClass, "changing", labels={"turn": str(turn)}))  # wakes the claiming pod
    world.finish(*(each.name for each in pods)).engine.delete(group)


@pytest.mark.parametrize("config", QUEUES.values(), ids=QUEUES)
@pytest.mark.parametrize("live_through", [as_leader, as_standby])
def test_churn_leaves_no_more_than_the_heaps_slack(live_through, config):
    world = World(node("a"), pod("stays", 9), plugins=[Waits], queues=config())
    world.answering = False
    for turn in range(700):
        live_through(world, turn)
    engine = world.engine
    assert records_within(engine) < 550
    assert [task.pod.name for task in engine.view.tasks.values()] == ["stays"]
    assert not (engine.view.assumed or engine._memberships.gangs or engine.view.recount())
