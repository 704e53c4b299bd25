"""Victims that are not where they were, pods that race, and other writers."""

import pytest

from moorage.engine import actions
from moorage.jobs.model import STARTS_WITH
from tests.engine.situations import PORT
from tests.support.builders import members, node, pod, pod_group
from tests.support.world import World


def unanswered(*objects):
    world = World(*objects)
    world.answering = False
    return world.run()


def test_a_victim_that_had_gone_before_its_eviction_wakes_the_preemptor_at_once():
    world = unanswered(node("a"), pod("victim", 4, on="a"), pod("high", 4, priority=5))
    assert world.evicted == ["victim"]
    world.answering = True
    assert world.finish("victim").run().placed == {"high": "a"}


@pytest.mark.parametrize("lands", [True, False])
def test_a_victim_whose_bind_is_in_flight_holds_its_room_until_the_outcome(lands):
    world = unanswered(node("a"), pod("victim", 4))
    assert world.add(pod("high", 4, priority=5)).run().evicted == ["victim"]
    (bind,) = world.of(actions.Bind)
    world.answering = True
    if lands:
        world.carry_out(bind)
        assert world.run().placed == {"victim": "a"}
        world.finish("victim")
    else:
        world.engine.bind_failed(bind, "is being deleted")
    assert world.run().placed == {"high": "a"}


def test_a_preemptor_evicts_nobody_more_while_the_watch_shows_nothing_of_its_eviction():
    running = [pod(f"on-{name}", 4, on=name, priority=rank) for rank, name in enumerate("ab")]
    world = unanswered(node("a"), node("b"), *running, pod("high", 4, priority=5))
    for second in range(20):
        world.add(node(f"tiny-{second}", 0)).run(1)
    assert world.evicted == ["on-a"]


def test_an_eviction_that_failed_is_repeated_and_no_other_victim_is_taken():
    running = [pod(f"on-{name}", 4, on=name, priority=rank) for rank, name in enumerate("ab")]
    world = unanswered(node("a"), node("b"), *running, pod("high", 4, priority=5))
    world.engine.write_failed(world.of(actions.Evict)[0], "forbidden")
    assert world.run(20).evicted == ["on-a", "on-a"]


def test_a_victim_whose_bind_and_eviction_both_failed_is_scheduled_again():
    world = unanswered(node("a"), pod("low", 4))
    world.add(pod("high", 4, priority=5)).run()
    (bind,), (eviction,) = world.of(actions.Bind), world.of(actions.Evict)
    world.answering = True
    world.engine.bind_failed(bind, "refused")
    world.engine.write_failed(eviction, "refused")
    assert world.run(20).add(node("b")).run(20).placed == {"high": "a", "low": "b"}


@pytest.mark.parametrize(("nominations", "winner"), [(["a"], "preemptor"), (["a", ""], "older")])
def test_a_standby_that_takes_over_honours_the_leaders_last_nomination(nominations, winner):
    standby = World(node("a"), pod("victim", 4, on="a"), pod("older", 4), pod("preemptor", 4, at=5))
    for each in nominations:
        standby.edit("preemptor", status={"nominatedNodeName": each})
    assert list(standby.finish("victim").run().placed) == [winner]


def test_of_pods_that_race_for_a_host_port_one_wins_though_the_watch_lags():
    world = unanswered(node("a"), *(pod(name, **PORT) for name in "pqr")).run(600)
    assert [each.pod.name for each in world.of(actions.Bind)] == ["p"]


@pytest.mark.parametrize(
    "growth", [pod("x", 4, on="a"), pod("foreign", 3, on="a")], ids=["resize", "nodeName"]
)
def test_room_that_another_writer_takes_is_not_given_away(growth):
    world = World(node("a"), pod("x", 1, on="a")).run()
    assert "p" not in world.add(growth, pod("p", 1)).run(60).placed
    assert "p" in world.finish(growth.name).run().placed


def test_thousands_of_gated_pods_cost_no_attempt_and_no_write():
    gated = (pod(f"gated-{index}", schedulingGates=[{"name": "g"}]) for index in range(2000))
    world = World(node("a"), *gated, pod("p")).run().add(node("b")).finish("p").run(600)
    assert [type(each) for each in world.actions] == [actions.Bind]
    assert world.engine.view.attempts.total() == 1


def test_of_two_gangs_found_each_with_half_the_room_one_proceeds_after_the_timeout():
    def half_started(name, on):
        bound = members(name, 1, on=[on], cpu=4, annotations={STARTS_WITH: f"uid-{name}-1"})
        return pod_group(name, 2), *bound, members(name, 2, cpu=4)[1]

    world = World(node("a"), node("b"), *half_started("g", "a"), *half_started("h", "b"))
    assert world.run(800).evicted == []
    evicted = world.run(200).evicted
    assert evicted and not world.engine.view.assumed

    world.finish(*evicted)
    world.add(*(members(name[0], 1, cpu=4, at=1010)[0] for name in evicted))  # by their controller

    assert sorted(world.run(10).placed) in (["g-0", "g-1"], ["h-0", "h-1"])
