"""Fields of Kubernetes 1.35 to 1.37, which no server that the tests can install has."""

from pathlib import Path

import msgspec
import pytest

from moorage.objects.affinity import Toleration
from moorage.objects.node import Node, Taint
from moorage.objects.pod import Pod
from tests.support import manifests
from tests.support.world import World, profiles

FILES = Path(__file__).parents[1] / "cases/files"


@pytest.mark.parametrize(
    ("name", "placed"),
    [
        ("declared-features", {"default/p0": "new", "default/p1": "new"}),
        ("pod-level-resize", {}),
        ("toleration-gt", {"default/p": "a"}),
    ],
)
def test_a_plan_and_one_of_its_snapshot_honour_the_field(moorage, tmp_path, name, placed):
    moorage("snapshot", FILES / f"{name}.yaml", "--to", tmp_path / "snapshot.json")
    for file in (FILES / f"{name}.yaml", tmp_path / "snapshot.json"):
        plan = moorage("plan", file, "--config", FILES / "scheduler-1.37.yaml", "-o", "json").json
        assert (plan["placed"], plan["warnings"]) == (placed, [])


def test_the_plugins_and_points_for_pod_groups_are_accepted():
    def enabled(*names):
        return {"enabled": [{"name": name} for name in names]}

    plugins = {
        "multiPoint": enabled("GangScheduling", "DeferredPodScheduling", "PodGroupPodsCount"),
        "placementGenerate": enabled("TopologyPlacementGenerator"),
        "placementScore": enabled("NodeResourcesFit"),
        "podGroupPostFilter": enabled("DefaultPreemption"),
        "score": enabled("DynamicResources", "VolumeBinding"),
    }
    built = profiles(profile={"plugins": plugins}).default
    assert built.steps.keys() == profiles().default.steps.keys()


@pytest.mark.parametrize(
    ("feature", "spec"),
    [
        ("UserNamespacesHostNetworkSupport", {"hostNetwork": True, "hostUsers": False}),
        (
            "VolumeBindMountOptions",
            {"containers": [{"volumeMounts": [{"bindMountOptions": ["noexec"]}]}]},
        ),
        (
            "RestartAllContainersOnContainerExits",
            {"initContainers": [{"restartPolicyRules": [{"action": "RestartAllContainers"}]}]},
        ),
    ],
)
def test_a_pod_starts_once_a_node_declares_its_feature(feature, spec):
    def node(*declared):
        status = {"allocatable": {"pods": 9, "cpu": 9}, "declaredFeatures": declared}
        return msgspec.convert({"metadata": {"name": "n"}, "status": status}, Node)

    pod = msgspec.convert(manifests.pod("p", meta={"uid": "p"}, **spec), Pod)
    world = World(node("Another"), pod).run(20)
    assert "1 node(s) didn't match Pod's required features" in world.why("p")
    assert world.add(node("Another", feature)).run(20).placed == {"p": "n"}


@pytest.mark.parametrize(
    ("operator", "own", "taints", "expected"),
    [
        ("Gt", "900", "901", True),
        ("Gt", "900", "900", False),
        ("Lt", "0", "-5", True),
        ("Lt", "9", "10", False),
        *(("Gt", "1", odd, False) for odd in ("", "02", "+2", "2.0", str(2**63))),
        ("Gt", "-0", "2", False),
    ],
)
def test_tolerations_compare_whole_numbers(operator, own, taints, expected):
    assert Toleration("k", operator, own).tolerates(Taint("k", taints, "NoSchedule")) is expected


@pytest.mark.parametrize(("reason", "cpu"), [("Deferred", 8000), ("Infeasible", 2000)])
def test_a_pod_that_grows_counts_in_full_unless_it_never_can(reason, cpu):
    status = {
        "resources": {"requests": {"cpu": "1"}},
        "allocatedResources": {"cpu": "2"},
        "conditions": [{"type": "PodResizePending", "reason": reason}],
    }
    pod = manifests.pod("p", resources={"requests": {"cpu": "8"}}) | {"status": status}
    assert msgspec.convert(pod, Pod).requests["cpu"] == cpu
