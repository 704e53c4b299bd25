"""Each source of queues on a real API server, under the shipped rights."""

import json

import pytest

from moorage.jobs.conventions.kueue_workloads import KueueWorkload
from moorage.queues.sources import SOURCES
from moorage.queues.sources.kai import KaiQueue
from tests.support import manifests
from tests.support import queue_objects as make
from tests.support.crds import definition_of
from tests.support.queue_objects import GPU, QUEUE_LABELS
from tests.support.sandbox import eventually, node, pod

ANY = make.flavor("any")
QUEUES = {
    "volcano": lambda name, gpus: [make.volcano_queue(name, capability={GPU: str(gpus)})],
    "kai": lambda name, gpus: [make.kai_queue(name, 0, gpus)],
    "kueue": lambda name, gpus: [ANY, *make.cluster_queue(name, {"any": gpus})],
}


def definitions(project):
    return [definition_of(each) for each in SOURCES[project].kinds if each.API_VERSION != "v1"]


def member(name, project, queue, **more):
    labels = {QUEUE_LABELS[project]: queue}
    return pod(name, labels=labels, resources={GPU: "4"}, **more)


async def notes(cluster, reason):
    return " ".join(each["note"] for each in await cluster.events(reason))


async def wait_for_event(cluster, reason, saying):
    async def told():
        return saying in await notes(cluster, reason)

    await eventually(told)


@pytest.fixture(autouse=True)
async def gpus(cluster):
    await cluster.apply(node("n", resources={GPU: "32"}))


@pytest.mark.parametrize("project", QUEUES)
async def test_a_cap_holds_through_edits_faults_and_a_restart(cluster, project):
    queue = QUEUES[project]
    await cluster.apply(*definitions(project), queue("a", 4), member("a-0", project, "a"))
    moorage = await cluster.run_moorage("--leader-elect=false")
    await cluster.wait_bound("default/a-0")
    await cluster.apply(member("a-1", project, "a"), member("b-0", project, "b"))
    await cluster.wait_unscheduled("default/a-1", "root.a past its maximum of 4")
    await cluster.wait_unscheduled("default/b-0", "b does not exist")

    for page in ("/ws/v1/partition/default/queues", "/ws/v1/config", "/moorage/dashboard/view"):
        assert (await moorage.get(page))[0] == 200
    asking = cluster.start_moorage("queue", "--server", moorage.url)
    assert await asking.wait() == 0 and "maximum of 4" in asking.log()

    await cluster.apply(queue("a", -2), queue("b", 4))
    await wait_for_event(cluster, "ConfigurationRefused", "spec.")
    await cluster.wait_bound("default/b-0")
    await cluster.apply(member("a-2", project, "a"))
    await cluster.wait_unscheduled("default/a-2", "maximum of 4")

    await moorage.stop()
    await cluster.run_moorage("--leader-elect=false")
    await wait_for_event(cluster, "InvalidQueue", "spec.")
    await cluster.wait_unscheduled("default/a-1", "is invalid")
    await cluster.apply(queue("a", 8))
    await cluster.wait_bound("default/a-1")
    await cluster.wait_unscheduled("default/a-2", "maximum of 8")


async def test_a_source_installed_later_is_picked_up_and_a_second_is_refused(cluster):
    await cluster.apply(member("a-0", "kai", "a"))
    moorage = await cluster.run_moorage()
    await cluster.wait_bound("default/a-0")
    await cluster.apply(definitions("kai"), QUEUES["kai"]("a", 4))
    await wait_for_event(cluster, "ConfigurationReloaded", "Queue a")
    await cluster.apply(member("a-1", "kai", "a"))
    await cluster.wait_unscheduled("default/a-1", "maximum of 4")

    await cluster.apply(
        manifests.queues({"name": "a"})
        | {"metadata": {"name": "yunikorn-configs", "namespace": "default"}}
    )
    await wait_for_event(cluster, "ConfigurationRefused", "disagree")
    await cluster.apply(make.kai_queue("top", 0, 4), make.kai_queue("a", 0, 32, parentQueue="top"))
    await cluster.wait_unscheduled("default/a-1", "root.top past its maximum of 4")
    checking = cluster.start_moorage("check", "--kubeconfig", cluster.kubeconfig)
    assert await checking.wait() == 1 and "KAI's Queues disagree" in checking.log()
    await moorage.stop()
    await cluster.run_moorage()
    await cluster.apply(member("a-2", "kai", "a"))
    await cluster.wait_unscheduled("default/a-2", "root.top past its maximum of 4")
    await cluster.client.delete(KaiQueue, "a", "")
    await cluster.wait_unscheduled("default/a-2", "a does not exist")


async def test_volcanos_configuration_decides_whether_a_parent_counts(cluster):
    space = manifests.manifest("Namespace", "volcano-system")
    tree = make.volcano_queue("top", capability={GPU: 0}), make.volcano_queue("a", parent="top")
    config = make.volcano_config("allocate", "{name: capacity, enableHierarchy: true}")
    await cluster.apply(definitions("volcano"), space, config, *tree, member("a-0", "volcano", "a"))
    await cluster.run_moorage()
    await cluster.wait_unscheduled("default/a-0", "root.top has a maximum of 0")
    await cluster.apply(make.volcano_config("allocate", "proportion"))
    await cluster.wait_bound("default/a-0")


async def test_beneath_kueue(cluster):
    workloads = definition_of(KueueWorkload)
    held = make.kueue_workload("y", "a", 1, why="insufficient unused quota")
    await cluster.apply(*definitions("kueue"), workloads, QUEUES["kueue"]("a", 4))
    await cluster.apply(make.kueue_workload("x", "a", 3, admitted=2), held)
    moorage = await cluster.run_moorage()
    marks = make.admitted_marks("x")
    await cluster.apply(pod("x-0", resources={GPU: "4"}, **marks))
    await cluster.wait_unscheduled("default/x-0", "1 of the 2 pods")
    await cluster.apply([pod(f"x-{n}", resources={GPU: "4"}, **marks) for n in (1, 2)])
    await cluster.wait_bound("default/x-0", "default/x-1")
    await cluster.wait_unscheduled("default/x-2", "with 2 pod(s)")
    await cluster.delete_pod("default/x-0")
    await cluster.wait_bound("default/x-2")
    asking = cluster.start_moorage("explain", "--server", moorage.url, "--job", "y", "-o", "json")
    await eventually(lambda: asking.exit_code == 0)
    assert "insufficient unused" in json.loads(asking.log())["why"]["default/y"]["cause"]["message"]


async def test_a_shared_gpu_is_counted_and_never_given_and_a_deployment_names_the_queue(cluster):
    shared = {"labels": {QUEUE_LABELS["kai"]: "a"}, "annotations": {"gpu-fraction": "0.25"}}
    await cluster.apply(definitions("kai"), QUEUES["kai"]("a", 4.2))
    await cluster.apply(pod("runs", nodeName="n", **shared), pod("waits", **shared))
    moorage = await cluster.run_moorage("--leader-elect=false")
    await cluster.wait_unscheduled("default/waits", "gpu-fraction")
    template = manifests.pod_spec(gpu=4, schedulerName="moorage")
    deployment = manifests.workload("Deployment", "d", template=template, meta=shared, replicas=0)
    replicas = manifests.workload("ReplicaSet", "d-1", template=template, replicas=0)
    await cluster.apply(deployment, owned(replicas, "Deployment", "d"))
    await cluster.apply(owned(pod("d-1-a", resources={GPU: "4"}), "ReplicaSet", "d-1"))
    await cluster.wait_unscheduled("default/d-1-a", "root.a past its maximum of 4.2")
    for page in ("/ws/v1/partition/default/queues", "/ws/v1/config", "/moorage/dashboard/view"):
        assert (await moorage.get(page))[0] == 200
    await cluster.delete_pod("default/runs")
    await cluster.wait_bound("default/d-1-a")


def owned(manifest, kind, name):
    owner = {"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": name, "controller": True}
    return manifest | {"metadata": manifest["metadata"] | {"ownerReferences": [owner]}}
