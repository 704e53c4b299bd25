"""PodGroups on a real API server, with only the rights that deploy/ grants."""

import pytest

from moorage.objects.podgroup import CoschedulingPodGroup, KaiPodGroup, VolcanoPodGroup
from tests.support.sandbox import definition, eventually, node, pod

VOLCANO = {"annotations": {"scheduling.k8s.io/group-name": "g"}}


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

    await cluster.apply(pod("first", "1", **joins))
    await eventually(lambda: has_phase(phases[0]), what=f"the phase {phases[0]}")
    await cluster.apply(pod("second", "1", **joins))
    await cluster.wait_unscheduled("default/second", "needs 2 pods at once")
    assert await cluster.placements() == {}
    await cluster.apply(node("b", "1"))
    await cluster.wait_bound("default/first", "default/second")
    await eventually(lambda: has_phase(phases[1]), what=f"the phase {phases[1]}")


async def volcano_group(cluster, name, scheduler=None, **fields):
    """With a `scheduler`, it is owned by a Job whose pod template names that."""
    metadata = {"name": name}
    if scheduler:
        template = {"spec": pod(name, schedulerName=scheduler, restartPolicy="Never")["spec"]}
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}}
        (stored,) = await cluster.apply(job | {"spec": {"template": template}})
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name}
        metadata["ownerReferences"] = [owner | {"uid": stored["metadata"]["uid"]}]
    group = {"apiVersion": VolcanoPodGroup.API_VERSION, "kind": "PodGroup", "metadata": metadata}
    await cluster.apply(group | {"spec": {"minMember": 2}, "status": {"phase": "Pending"}} | fields)


@pytest.mark.parametrize(("served", "unowned"), [("moorage", "Pending"), ("volcano", "Inqueue")])
async def test_only_groups_that_are_ours_are_written(cluster, served, unowned):
    await cluster.apply(definition(VolcanoPodGroup, {"status": {}}))
    done = {"phase": "Completed", "succeeded": 2}
    await volcano_group(cluster, "finished", served, status=done)
    await volcano_group(cluster, "theirs", "volcano")
    await volcano_group(cluster, "unowned")
    await cluster.run_moorage("--scheduler-name", served)

    async def status(name):
        return (await cluster.client.get_manifest(VolcanoPodGroup, name, "default"))["status"]

    async def is_let_in(name):
        return (await status(name))["phase"] == "Inqueue"

    for name in ("ours", "ours-too"):  # by the second, any write to the others has landed
        await volcano_group(cluster, name, served)
        await eventually(lambda name=name: is_let_in(name))
    assert await status("finished") == done
    assert [(await status(name))["phase"] for name in ("theirs", "unowned")] == [unowned] * 2
