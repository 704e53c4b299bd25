"""PodGroups on a real API server, with only the rights that deploy/ grants."""

import pytest

from moorage.objects.podgroup import CoschedulingPodGroup, KaiPodGroup, VolcanoPodGroup
from tests.support.sandbox import eventually, node, pod

VOLCANO = {"annotations": {"scheduling.k8s.io/group-name": "g"}}


def definition(kind, subresources):
    group, _, version = kind.API_VERSION.partition("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "schema": schema}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"podgroups.{group}"},
        "spec": {
            "group": group,
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "scope": "Namespaced",
            "versions": [served | {"subresources": subresources}],
        },
    }


@pytest.mark.parametrize(
    ("kind", "subresources", "joins", "phases"),
    [
        (VolcanoPodGroup, {}, VOLCANO, ("Inqueue", "Running")),
        (VolcanoPodGroup, {"status": {}}, VOLCANO, ("Inqueue", "Running")),
        (
            CoschedulingPodGroup,
            {"status": {}},
            {"labels": {"scheduling.x-k8s.io/pod-group": "g"}},
            ("Pending", "Running"),
        ),
        (KaiPodGroup, {"status": {}}, {"annotations": {"pod-group-name": "g"}}, (None, None)),
    ],
    ids=["Volcano as it ships", "Volcano with a status subresource", "scheduler-plugins", "KAI"],
)
async def test_a_pod_group_starts_whole_and_has_the_phase_that_operators_wait_for(
    cluster, kind, subresources, joins, phases
):
    group = {"apiVersion": kind.API_VERSION, "kind": "PodGroup", "metadata": {"name": "g"}}
    await cluster.apply(definition(kind, subresources), group | {"spec": {"minMember": 2}})
    await cluster.apply(node("a", "1"))
    await cluster.start_kubelet()
    await cluster.run_moorage()

    async def has_phase(phase):
        stored = await cluster.client.get_manifest(kind, "g", "default")
        return stored.get("status", {}).get("phase") == phase

    await eventually(lambda: has_phase(phases[0]), what=f"the phase {phases[0]}")
    await cluster.apply(pod("first", "1", **joins), pod("second", "1", **joins))
    await cluster.wait_unscheduled("default/second", "needs 2 pods at once")
    assert await cluster.placements() == {}
    await cluster.apply(node("b", "1"))
    await cluster.wait_bound("default/first", "default/second")
    await eventually(lambda: has_phase(phases[1]), what=f"the phase {phases[1]}")
