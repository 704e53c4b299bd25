"""Finding the queues' ConfigMaps, and keeping their limits in force."""

import json

import pytest

from moorage.objects.kinds import ConfigMap
from tests.live.tools import metric, wait_metric
from tests.support.sandbox import eventually, node, pod

RELOADS = "moorage_config_reloads_total"
COPY = "moorage-last-valid-queues"


def queues(vcore, namespace="default", name="yunikorn-configs"):
    team = {"name": "team", "resources": {"max": {"vcore": vcore}}}
    root = {"name": "root", "submitacl": "*", "queues": [team]}
    data = {"queues.yaml": json.dumps({"partitions": [{"name": "default", "queues": [root]}]})}
    metadata = {"name": name, "namespace": namespace}
    return [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}},
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data},
    ]


def member(name):
    return pod(name, "1", labels={"applicationId": name, "queue": "root.team"})


async def assert_limited(cluster, name):
    """A new pod is held back by the queue, which `first` has filled."""
    await cluster.apply(member(name))
    await cluster.wait_unscheduled(f"default/{name}", "root.team")
    assert await cluster.placements() == {"default/first": "n"}


async def wait_for_copy(cluster):
    await eventually(lambda: cluster.client.get(ConfigMap, COPY, "default"))


@pytest.fixture(autouse=True)
async def first(cluster):
    await cluster.apply(node("n"), member("first"))


async def test_limits_outlast_a_deletion_and_a_restart(cluster):
    await cluster.apply(queues(9, name="yunikorn-defaults"), queues(1))
    moorage = await cluster.run_moorage()
    await wait_for_copy(cluster)

    await cluster.client.delete(ConfigMap, "yunikorn-configs", "default")
    await eventually(lambda: cluster.events("ConfigurationKept"))
    await assert_limited(cluster, "a")
    await cluster.client.delete(ConfigMap, "yunikorn-defaults", "default")
    await moorage.stop()
    moorage = await cluster.run_moorage()
    await assert_limited(cluster, "b")

    await cluster.apply(queues(2))
    await cluster.wait_bound("default/a")
    await cluster.client.delete(ConfigMap, "yunikorn-configs", "default")
    await moorage.stop()
    await cluster.client.delete(ConfigMap, COPY, "default")
    await cluster.run_moorage()
    await cluster.wait_bound("default/b")


@pytest.mark.parametrize(
    "data", [{"queues.yaml": "partitions: 7"}, {"queues.yaml": None, "queue.yaml": "typo"}]
)
async def test_limits_outlast_a_bad_edit_and_a_restart(cluster, data):
    await cluster.apply(queues(1))
    moorage = await cluster.run_moorage()
    await wait_for_copy(cluster)

    await cluster.client.patch(ConfigMap, "yunikorn-configs", "default", {"data": data})
    await wait_metric(moorage, RELOADS, 1, result="refused")
    await assert_limited(cluster, "a")
    await moorage.stop()
    moorage = await cluster.run_moorage()

    await assert_limited(cluster, "b")
    assert await metric(moorage, RELOADS, result="refused") == 1
    await cluster.apply(queues(3))
    await cluster.wait_bound("default/a", "default/b")


@pytest.mark.parametrize("namespace", ["moorage", "batch-system"])
async def test_the_queues_are_found_and_a_tenant_cannot_replace_them(cluster, namespace):
    await cluster.apply(queues(1, namespace))
    moorage = await cluster.run_moorage(kubeconfig=cluster.kubeconfig)
    await wait_for_copy(cluster)
    await assert_limited(cluster, "a")

    await cluster.apply(queues(9, "tenant"))
    await cluster.client.delete(ConfigMap, "yunikorn-configs", namespace)
    await eventually(lambda: cluster.events("ConfigurationKept"))
    await assert_limited(cluster, "b")
    await moorage.stop()
    await cluster.run_moorage(kubeconfig=cluster.kubeconfig)
    await assert_limited(cluster, "c")


async def test_a_tenant_cannot_give_queues_to_a_scheduler_that_has_none(cluster):
    moorage = await cluster.run_moorage(kubeconfig=cluster.kubeconfig)
    await cluster.wait_bound("default/first")

    await cluster.apply(queues(1, "tenant"))
    await wait_metric(moorage, RELOADS, 1, result="refused")
    await cluster.apply(member("a"))
    await cluster.wait_bound("default/a")
    await moorage.stop()

    again = await cluster.run_moorage(kubeconfig=cluster.kubeconfig, wait=False)
    assert await again.process.wait() == 2
    assert "tenant/yunikorn-configs; give --namespace" in again.process.log()


async def test_queues_that_come_later_to_the_usual_namespace_are_taken(cluster):
    moorage = await cluster.run_moorage(kubeconfig=cluster.kubeconfig)
    await cluster.wait_bound("default/first")

    await cluster.apply(queues(1, "moorage"))

    await wait_metric(moorage, RELOADS, 1, result="applied")
    await assert_limited(cluster, "a")


async def test_two_candidates_are_an_error_for_run_and_for_plan(cluster):
    await cluster.apply(queues(1, "moorage"), queues(9, "tenant", "yunikorn-defaults"))

    for command in (["run", "--listen="], ["plan"]):
        process = cluster.start_moorage(*command, "--kubeconfig", cluster.kubeconfig)
        assert await process.wait() == 2
        assert "moorage/yunikorn-configs" in process.log()
        assert "tenant/yunikorn-defaults" in process.log()

    await cluster.run_moorage("--namespace=moorage", kubeconfig=cluster.kubeconfig)
    await assert_limited(cluster, "a")
