"""Each family of workloads on a real API server, under the shipped rights.

No operator runs: the test creates the pods that `plan` says the operator would.
"""

import msgspec
import pytest

from moorage.jobs.conventions import GROUP_KINDS, TEMPLATE_KINDS, WORKLOAD_KINDS
from moorage.jobs.conventions.koordinator import KoordinatorPodGroup
from moorage.jobs.model import NOT_MADE
from moorage.objects.pod import Pod
from moorage.offline.reading.creation import create_all
from moorage.offline.reading.reader import Reader
from tests.support import workloads
from tests.support.crds import definition_of
from tests.support.manifests import manifest
from tests.support.sandbox import eventually, node, pod, priority_class
from tests.support.workloads import BUILDERS, GPU

KINDS = {
    (kind.API_VERSION, kind.KIND): kind for kind in (*GROUP_KINDS, *WORKLOAD_KINDS, *TEMPLATE_KINDS)
}
FAMILIES = "PyTorchJob MPIJob TrainJob LeaderWorkerSet RayJob SparkApplication VolcanoJob"


async def define(cluster, manifests):
    kinds = {KINDS[each["apiVersion"], each["kind"]] for each in manifests}
    await cluster.apply([definition_of(kind) for kind in kinds if "." in kind.API_VERSION])


def as_manifest(obj):
    return {"apiVersion": obj.API_VERSION, "kind": obj.KIND} | msgspec.to_builtins(obj)


def made_for(manifests):
    """The JobSet or RayCluster that it makes, if any, and its first and its later pods."""
    reader = Reader(GROUP_KINDS)
    for each in manifests:
        reader.add_document(each, "test")
    dump, first, later = create_all(reader, whole_cluster=False), [], []
    for each in dump.of(Pod).values():
        made = as_manifest(each)
        made["spec"]["schedulerName"] = "moorage"
        made["spec"]["containers"][0]["image"] = "app"
        for field in ("priority", "preemptionPolicy", "tolerations"):
            made["spec"].pop(field, None)
        (later if made["metadata"].get("annotations", {}).pop(NOT_MADE, "") else first).append(made)
    kind = manifests[-1]["kind"]
    if kind == "RayJob":
        return workloads.ray_cluster(2), first, later
    if kind == "TrainJob":
        jobs = [workloads.replicated("node", 2, workloads.template(8))]
        inner = manifest("JobSet", "job", "jobset.x-k8s.io/v1alpha2", spec={"replicatedJobs": jobs})
        return [inner], first, later
    return [], first, later


def keys(pods):
    return [f"default/{each['metadata']['name']}" for each in pods]


def gpu_node(name):
    return node(name, resources={GPU: "8"})


@pytest.mark.parametrize("family", FAMILIES.split())
async def test_a_workload_starts_whole_once_there_is_room(cluster, family):
    job = BUILDERS[family](2)
    inner, first, later = made_for(job)
    await define(cluster, job + inner)
    await cluster.apply(
        gpu_node("a"), gpu_node("b"), pod("busy", resources={GPU: "8"}, nodeName="b")
    )
    moorage = await cluster.run_moorage("--leader-elect=false")

    await cluster.apply(job, inner, first[0])
    # Only the workload can have told it of pods that do not exist.
    await cluster.wait_unscheduled(
        keys(first)[0], f"has 1 of the {len(first)}" if first[1:] else ""
    )
    await cluster.apply(first[1:])
    for key in keys(first):
        await cluster.wait_unscheduled(key, GPU)
    assert list(await cluster.placements()) == ["default/busy"]

    await cluster.delete_pod("default/busy")
    await cluster.wait_bound(*keys(first))
    await cluster.apply(later)
    await cluster.wait_bound(*keys(first + later))
    assert "going on without" not in moorage.process.log()


async def test_an_annotated_job_starts_whole_under_the_real_job_controller(cluster):
    (job,) = workloads.batch_job(3)
    job["spec"]["template"]["spec"]["schedulerName"] = "moorage"
    await cluster.apply(gpu_node("a"), gpu_node("b"))
    await cluster.start_controllers("job-controller")
    await cluster.run_moorage("--leader-elect=false")

    await cluster.apply(job)

    async def all_made():
        return len(pods := await cluster.pods()) == 3 and list(pods)

    for key in (made := await eventually(all_made)):
        await cluster.wait_unscheduled(key, "needs 3 pods at once")
    await cluster.apply(gpu_node("c"))
    await cluster.wait_bound(*made)


async def test_a_definition_that_comes_later_is_picked_up_with_all_that_its_group_says(cluster):
    fabric = [
        manifest(
            "HyperNode", name, "topology.volcano.sh/v1alpha1", spec={"tier": 1, "members": [member]}
        )
        for name in "ab"
        for member in [{"type": "Node", "selector": {"regexMatch": {"pattern": f"^{name}"}}}]
    ]
    spec = {
        "minMember": 2,
        "priorityClassName": "high",
        "networkTopology": {"highestTierAllowed": 1},
    }
    group = manifest("PodGroup", "g", "scheduling.volcano.sh/v1beta1", spec=spec)
    old = manifest("PodGroup", "old", KoordinatorPodGroup.API_VERSION, spec={"minMember": 1})
    await cluster.apply(*map(gpu_node, ("a1", "b1", "b2")), priority_class("high", 10))
    await cluster.start_kubelet()
    await cluster.run_moorage("--leader-elect=false")
    await define(cluster, [group, old, *fabric])
    in_old = {"pod-group.scheduling.sigs.k8s.io": "old"}
    on_b1 = {"kubernetes.io/hostname": "b1"}
    await cluster.apply(
        fabric, old, pod("low", resources={GPU: "8"}, labels=in_old, nodeSelector=on_b1)
    )

    async def reported():
        return (await cluster.client.get(KoordinatorPodGroup, "old", "default")).status.running

    await eventually(reported)
    in_group = {"scheduling.k8s.io/group-name": "g"}
    await cluster.apply(
        group, [pod(name, resources={GPU: "8"}, annotations=in_group) for name in "xy"]
    )

    assert set((await cluster.wait_bound("default/x", "default/y")).values()) == {"b1", "b2"}
    assert "default/low" not in await cluster.pods()


async def test_kais_group_with_its_real_definitions(cluster, shared_data):
    levels = [{"nodeLabel": "example.com/rack", "alias": "rack"}]
    rack = {"topology": "racks", "requiredTopologyLevel": "rack"}
    spec = {"minMember": 2, "priorityClassName": "high", "topologyConstraint": rack}
    kept = {"kai.scheduler/preemptibility": "non-preemptible"}
    await cluster.apply(
        (shared_data / "batch/crds/kai.yaml").read_text(), priority_class("high", 9)
    )
    for name in ("a1", "a2", "b1", "b2"):
        await cluster.apply(
            node(name, resources={GPU: "8"}, labels={"example.com/rack": name[0]}),
            pod(name, resources={GPU: "8"}, nodeName=name, labels=kept if name == "b2" else {}),
        )
    await cluster.delete_pod("default/b1")  # so that rack b would be the cheaper
    await cluster.start_kubelet()
    await cluster.run_moorage("--leader-elect=false")

    await cluster.apply(
        manifest("Topology", "racks", "kai.scheduler/v1alpha1", spec={"levels": levels}),
        manifest("PodGroup", "g", "scheduling.run.ai/v2alpha2", spec=spec),
        [pod(name, resources={GPU: "8"}, annotations={"pod-group-name": "g"}) for name in "xy"],
        pod("share", annotations={"gpu-fraction": "0.5"}),
    )

    assert set((await cluster.wait_bound("default/x", "default/y")).values()) == {"a1", "a2"}
    assert (await cluster.wait_unscheduled("default/share", "gpu-fraction")).reason == "Unsupported"
