"""Gangs whose reservations overlap, or whose attempts fail at an awkward moment."""

import pytest

from moorage.engine import actions
from moorage.framework.binding import Refused
from moorage.framework.step import PluginError
from tests.support.builders import members, node, pod, pod_group
from tests.support.world import Waits, World


def test_an_older_gang_starts_on_a_node_that_both_have_reserved():
    old = members("old", 2, cpu=4)
    world = World(
        node("idle"),
        node("left"),
        node("right"),
        pod("on-left", 4, on="left"),
        pod("on-right", 4, on="right"),
        pod_group("old", 2),
        pod_group("young", 2),
        old[0],
    ).run(5)
    world.add(*members("young", 2, cpu=4)).run(5)
    world.add(old[1]).run(5)
    held = world.reserved["gang default/old"]
    assert "idle" in held
    (other,) = held - {"idle"}
    world.finish(f"on-{other}").run()
    assert {world.placed.get("old-0"), world.placed.get("old-1")} == held


def test_a_running_gangs_replacement_backs_off_when_its_bind_fails():
    class Refusing(World):
        refusing = True

        def carry_out(self, action):
            if self.refusing and isinstance(action, actions.Bind):
                self.engine.bind_failed(action, "denied by a webhook")
            else:
                super().carry_out(action)

    world = Refusing(node("a"), pod_group("g", 2), *members("g", 2, on=["a", "a"])).run()
    world.finish("g-1").add(members("g", 3)[2]).run(6)
    assert len(world.of(actions.Bind)) == 3  # at 0, 1 and 3 s
    world.refusing = False
    assert world.run(2).placed == {"g-0": "a", "g-2": "a"}


@pytest.mark.parametrize("error", [PluginError("Waits", "permit", "broke"), Refused("Waits", "no")])
def test_a_gangs_backoff_may_end_before_the_next_step(error):
    world = World(node("a"), pod_group("g", 2), *members("g", 2), plugins=[Waits])
    world.answering = False
    (prepare,) = world.run().of(actions.Prepare)
    world.engine.prepare_failed(prepare.attempt, error)
    world.engine.set_time(world.engine.now + 5)
    world.answering = True
    assert world.add(node("b")).run().placed.keys() == {"g-0", "g-1"}


@pytest.mark.parametrize("running", [0, 1])
def test_a_plan_gives_up_on_a_gang_that_permit_keeps_refusing(running):
    gang = members("g", 2, on=["a" * running, ""])
    world = World(node("a"), pod_group("g", 2), *gang, plugins=[Waits], planning=True)
    world.answering = False
    for _ in range(5):
        prepare = world.run(60).of(actions.Prepare)[-1]
        world.engine.prepare_failed(prepare.attempt, Refused("Waits", "no"))

    assert len(world.of(actions.Prepare)) <= 2
