"""What the map is told of the nodes."""

from msgspec.structs import replace

from moorage.objects.node import NodeCondition
from moorage.web.dashboard.nodes import node_columns
from moorage.web.pacing import at_once
from tests.support.builders import node
from tests.support.world import World


def test_a_node_is_marked_by_its_ready_condition_before_it_has_a_taint():
    plain = node("n")
    world = World(plain)
    view = world.engine.view
    for ready, marks in ("False", ["not_ready"]), ("True", []), ("Unknown", ["not_ready"]):
        conditions = NodeCondition("DiskPressure", "False"), NodeCondition("Ready", ready)
        world.add(replace(plain, status=replace(plain.status, conditions=conditions)))
        assert list(at_once(node_columns(view, view.usage(), 0)).unusable.values()) == marks
