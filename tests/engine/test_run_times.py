"""What the engine expects of a pod, by its limit and by its owner's past."""

import msgspec
import pytest

from moorage.queues.memory import Memory
from tests.support.builders import START, members, node, pod, pod_group, stamp
from tests.support.world import World


def of(user):
    return {"yunikorn.apache.org/username": user}


def ran(world, seconds, *objects):
    world.add(*objects).run(seconds)
    return world.finish(*(each.name for each in objects if each.name in world.pods)).run()


def expected(world, probe):
    return world.add(probe).engine.view.expected_run(world.engine.view.tasks[probe.uid])


def finished(name, start, end, **keywords):
    state = {"terminated": {"finishedAt": stamp(end)}}
    status = {"phase": "Succeeded", "containerStatuses": [{"name": "main", "state": state}]}
    return pod(name, on="a", at=start, status=status, **keywords)


@pytest.fixture
def world():
    world = World(node("a", cpu=64, gpu=8))
    for index, seconds in enumerate((100, 300, 5000)):
        ran(world, seconds, pod(f"past-{index}", gpu=1, labels=of("ann")))
    return world


@pytest.mark.parametrize(
    ("keywords", "answer"),
    [
        ({"labels": of("ann"), "gpu": 1}, (300, "past_runs")),
        ({"labels": of("ann"), "gpu": 4}, (300, "past_runs")),
        ({"labels": of("ann"), "activeDeadlineSeconds": 77}, (77, "limits")),
        ({"labels": of("bob"), "gpu": 1}, None),
        ({"labels": of("ann"), "gpu": 1, "namespace": "other"}, None),
        ({"labels": of("ann"), "gpu": 1, "owner": "ReplicaSet"}, None),
    ],
)
def test_what_is_expected(world, keywords, answer):
    assert expected(world, pod("new", **keywords)) == answer


def test_a_running_pod_is_compared_with_the_runs_that_lasted_longer(world):
    probe = pod("new", gpu=1, labels=of("ann"))
    world.add(probe).run(400)
    assert expected(world, world.pods["new"]) == (5000, "past_runs")
    assert expected(world.run(5000), world.pods["new"]) is None


def test_a_gang_is_one_run_of_its_own_kind(world):
    ran(world, 40, pod_group("g", 3), *members("g", 3, of("ann"), gpu=1))
    assert [runs.seconds for runs in world.engine.view.memory().run_times] == [
        (100, 300, 5000),
        (40,),
    ]
    *others, probe = members("h", 3, of("ann"), gpu=1)
    assert expected(world.add(pod_group("h", 3), *others), probe) == (40, "past_runs")


def test_an_evicted_run_teaches_nothing():
    world = World(node("a", cpu=1), pod("low")).run(50)
    world.add(pod("high", priority=9)).run()
    assert world.evicted == ["low"]
    world.edit("low", status={"conditions": [{"type": "DisruptionTarget", "status": "True"}]})
    assert world.finish("low").engine.view.memory().run_times == ()


def test_another_engine_takes_the_memory_and_adds_only_what_ended_since(world):
    stored = msgspec.json.encode(world.engine.view.memory())
    then = world.engine.now - START
    other = World(now=then + 1000)
    other.engine.remember(msgspec.json.decode(stored, type=Memory))
    known = finished("known", then - 70, then - 10, gpu=1, labels=of("ann"))
    since = finished("since", then - 70, then + 10, gpu=1, labels=of("ann"))
    other.add(known, since, since)
    assert [runs.seconds for runs in other.engine.view.memory().run_times] == [(100, 300, 5000, 80)]
