"""What is wrong, absurd or not modelled makes that pod wait, with a reason that names it."""

import subprocess
import sys

import pytest

from moorage.objects.errors import InputError
from moorage.plugins.dynamic_resources import selectors
from tests.plugins.storage import manifests as m
from tests.plugins.storage.cases import GPU, NO_DEVICES
from tests.plugins.storage.memory import Memory
from tests.support.world import profiles

TAINT = {"key": "hot", "effect": "NoSchedule"}
NESTED = "lists.range(999).all(a, lists.range(999).all(b, lists.range(999).all(c, true)))"


def outcome(claim, *offered):
    world = Memory(GPU, offered or m.devices("n1", "d0"), claim, m.pod("p", claims="a"))
    return world.run().outcome("p")


@pytest.mark.parametrize(
    ("claim", "reason"),
    [
        (m.device_claim("a", m.want(capacity={"requests": {"memory": "1Gi"}})), "r0 has capacity"),
        (m.device_claim("a", constraints=[{"distinctAttribute": "x/y"}]), "has distinctAttribute"),
        (m.device_claim("a", constraints=[{}]), "needs matchAttribute"),
        (m.device_claim("a", requests=[{"name": "old"}]), "old needs exactly or firstAvailable"),
        (m.device_claim("a", m.want(allocationMode="Some")), "allocationMode must be"),
        (m.device_claim("a", m.want(10**18)), "devices; the limit is 32"),
        (m.device_claim("a", m.want(1, "device.driver ==")), "selectors: Moorage cannot compile"),
        (m.device_claim("a", m.want(1, "url('x') != null")), "undeclared reference to 'url'"),
        (
            m.device_claim("a", m.want(1, m.attribute("nope"))),
            'CEL runtime error: Key not found in map : "nope"',
        ),
        (m.device_claim("a", m.want(1, "device.driver")), "the result is not a bool"),
        (m.device_claim("a", m.want(1, "quantity('x') == quantity('1')")), "is not a quantity"),
        (m.device_claim("a", m.want(1, NESTED)), "budget exceeded"),
        (
            m.device_claim("a", metadata={"deletionTimestamp": "2025-01-01T00:00:00Z"}),
            "is being deleted",
        ),
        (m.allocated("a", "n1", "d0", map(str, range(256))), "resourceclaim in use"),
        (m.device_claim("b"), 'could not find ResourceClaim "case/a"'),
    ],
)
def test_a_claim_that_cannot_be_served(claim, reason):
    assert reason in outcome(claim)


@pytest.mark.parametrize(
    "fields",
    [
        {"nodeAllocatableResources": {"cpu": {}}},
        {"allowMultipleAllocations": True},
        {"bindingConditions": ["Attached"]},
    ],
)
def test_a_device_with_rules_that_are_not_modelled_is_never_given(fields):
    special = m.devices("n1", m.device("d0") | fields)
    assert f"1 node(s) had devices with {next(iter(fields))}" in outcome(
        m.device_claim("a"), special
    )
    assert outcome(m.device_claim("a"), special, m.devices("n2", "d0")) == "n2"


def test_a_tainted_device_needs_a_toleration():
    tainted = m.devices("n1", m.device("d0") | {"taints": [TAINT]})
    assert NO_DEVICES in outcome(m.device_claim("a"), tainted)
    assert outcome(m.device_claim("a", m.want(tolerations=[TAINT])), tainted) == "n1"


def test_a_device_may_name_its_own_node():
    slice_ = m.devices(None, m.device("d0") | {"nodeName": "side-n3"})
    slice_["spec"] |= {"allNodes": False, "perDeviceNodeSelection": True}
    assert outcome(m.device_claim("a"), slice_) == "n3"


def test_all_of_a_pool_waits_for_all_its_slices():
    first, second = (m.devices("n1", name, name=name, pool="p", slices=2) for name in "xy")
    assert NO_DEVICES in outcome(m.device_claim("a", m.want("All")), first)
    assert outcome(m.device_claim("a", m.want("All")), first, second) == "n1"


def test_a_selector_that_fails_on_one_device_may_still_find_another():
    offered = m.devices("n1", "plain", m.device("fast", fast=True))
    assert outcome(m.device_claim("a", m.want(1, m.attribute("fast"))), offered) == "n1"


def test_a_search_with_no_end_is_given_up():
    """Each request shuns one device, so no two devices are alike, and there is one too few."""
    offered = m.devices("n1", *(m.device(f"d{n}", index=n) for n in range(20)))
    wants = [m.want(1, f"{m.attribute('index')} != {n}") for n in range(21)]
    assert "1 timed out trying to allocate devices" in outcome(m.device_claim("a", *wants), offered)


def test_without_the_library_only_pods_with_selectors_wait(monkeypatch):
    monkeypatch.setitem(sys.modules, "cel_expr_python", None)
    selectors.compile_selector.cache_clear()
    selectors._environment.cache_clear()
    assert "pip install '.[devices]'" in outcome(m.device_claim("a"))
    anything = m.device_class("any") | {"spec": {}}
    assert outcome(m.device_claim("a", m.want(of="any")), anything, m.devices("n1", "d0")) == "n1"


def test_the_library_is_not_imported_with_the_plugins():
    program = "import sys, moorage.plugins; sys.exit('cel_expr_python' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("plugin", "args", "problem"),
    [
        ("VolumeBinding", {"bindTimeoutSeconds": -1}, "bindTimeoutSeconds"),
        ("VolumeBinding", {"shape": 2 * [{"utilization": 0, "score": 0}]}, "shape"),
        ("DynamicResources", {"filterTimeout": "soon"}, "filterTimeout"),
    ],
)
def test_bad_arguments_are_refused(plugin, args, problem):
    with pytest.raises(InputError, match=problem):
        profiles(profile={"pluginConfig": [{"name": plugin, "args": args}]})
