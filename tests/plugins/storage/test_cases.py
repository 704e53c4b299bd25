import pytest

from tests.plugins.storage.cases import CASES, is_as_expected
from tests.plugins.storage.memory import Memory


@pytest.mark.parametrize("name", CASES)
def test_each_pod_ends_as_expected(name):
    world = Memory(CASES[name].objects)
    for manifest, expected in CASES[name].steps:
        outcome = world.put(manifest).run().outcome(manifest["metadata"]["name"])
        assert is_as_expected(outcome, expected), outcome
