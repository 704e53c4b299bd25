import pytest

from tests.storage.cases import CASES
from tests.storage.manifests import ZONES
from tests.storage.memory import Memory


@pytest.mark.parametrize("name", CASES)
def test_each_pod_ends_as_expected(name):
    world = Memory(CASES[name].objects)
    for manifest, expected in CASES[name].steps:
        outcome = world.put(manifest).run().outcome(manifest["metadata"]["name"])
        assert outcome == expected or (expected not in ZONES and expected in outcome)
