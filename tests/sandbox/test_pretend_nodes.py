import pytest

from moorage.sandbox.nodes import RUN_SECONDS, STOP_SECONDS
from tests.support.sandbox import eventually, node, pod


async def phases(cluster):
    return {each.name: each.status.phase for each in (await cluster.pods()).values()}


async def test_a_new_node_has_its_capacity_and_no_taint(cluster):
    [stored] = await cluster.apply(node("n1", cpu="4"))
    assert stored["status"]["allocatable"]["cpu"] == "4"
    assert "taints" not in stored["spec"]


async def test_bound_pods_run_and_end_as_told(cluster):
    await cluster.start_kubelet()
    await cluster.apply(
        pod("unbound"),
        pod("server", nodeName="n1"),
        pod("typo", nodeName="n1", annotations={RUN_SECONDS: "soon"}),
        pod("short", nodeName="n1", annotations={RUN_SECONDS: "0.1"}),
        pod("overdue", nodeName="n1", annotations={RUN_SECONDS: "60"}, activeDeadlineSeconds=1),
    )
    expected = {
        "unbound": "Pending",
        "server": "Running",
        "typo": "Running",
        "short": "Succeeded",
        "overdue": "Failed",
    }

    async def settled():
        assert await phases(cluster) == expected
        return True

    await eventually(settled)
    server = (await cluster.pods())["default/server"]
    assert server.condition("Ready").status == "True"
    assert server.status.start_time is not None


async def test_deleted_pods_finish_terminating_within_their_grace_period(cluster):
    slow = {"nodeName": "n1", "annotations": {STOP_SECONDS: "600"}}
    await cluster.apply(
        pod("quick", nodeName="n1"),
        pod("slow", terminationGracePeriodSeconds=600, **slow),
        pod("killed", terminationGracePeriodSeconds=1, **slow),
    )
    await cluster.start_kubelet()
    for key in await cluster.pods():
        await cluster.delete_pod(key, grace_seconds=None)

    async def only_slow_is_left():
        return [*await phases(cluster)] == ["slow"]

    await eventually(only_slow_is_left)


LEFTOVERS = """
{apiVersion: v1, kind: Namespace, metadata: {name: team}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: held, namespace: team, finalizers: [example.com/hold]}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: things.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Thing, plural: things}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
---
{apiVersion: example.com/v1, kind: Thing, metadata: {name: one, namespace: team}}
"""


@pytest.mark.parametrize("turn", [1, 2])
async def test_each_test_gets_a_clean_cluster(cluster, turn):
    assert not await cluster.pods()
    for path in ("/api/v1/namespaces", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"):
        names = {each["metadata"]["name"] for each in (await cluster.get(path))["items"]}
        assert not names & {"team", "things.example.com"}
    await cluster.apply(LEFTOVERS, pod("team/p", nodeName="n1"))
