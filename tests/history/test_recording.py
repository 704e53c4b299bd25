"""An eviction is recorded when the pod goes, not when it is decided."""

import pytest

from moorage.engine.actions import Evict
from tests.support.builders import node, pod, stamp
from tests.support.readers import RecordedWorld


@pytest.mark.parametrize(
    ("refused", "marked", "phase", "outcome"),
    [
        (False, True, "Running", "evicted"),
        (True, True, "Running", "evicted"),  # the answer was lost, but the deletion got through
        (True, True, "Succeeded", "succeeded"),
        (True, False, "Running", "deleted"),
        (False, False, "Succeeded", "succeeded"),
    ],
)
def test_only_an_eviction_that_happened_is_recorded(refused, marked, phase, outcome):
    world = RecordedWorld(node("n"), pod("low", 4, on="n"), pod("high", 4, priority=9))
    [eviction] = [each for each in world.engine.step(10) if type(each) is Evict]
    world.driver.report([eviction], 0.002)
    if refused:
        world.driver.write_failed(eviction, "denied")
    record = world.recording.present[eviction.pod.uid]
    assert (record.evicted, record.displaced_by) == (None, "")

    mark = {"type": "DisruptionTarget", "status": "True", "message": eviction.message}
    status = {"phase": phase, "conditions": [mark] * marked}
    meta = {"deletionTimestamp": stamp(30)} if phase == "Running" else {}
    world.add(pod("low", 4, on="n", status=status, meta=meta | {"uid": record.uid})).finish("low")
    assert record.outcome == outcome
    assert record.displaced_by == ("default/high" if outcome == "evicted" else "")
