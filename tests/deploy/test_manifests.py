"""The API server accepts deploy/, and each program works with the flags and rights it is given."""

import asyncio
import json
import shutil

import aiohttp
import pytest
import yaml

from tests.support.deploy import DEPLOY, Container, kubectl
from tests.support.sandbox import eventually, node, pod


@pytest.fixture
async def workloads(cluster, tmp_path):
    """Installs every part, and gives the stored Deployments and DaemonSets by name."""
    folder = await asyncio.to_thread(shutil.copytree, DEPLOY, tmp_path / "deploy")
    top = folder / "kustomization.yaml"
    top.write_text(top.read_text().replace("# - ", "- "))
    parts = {each.parent.name for each in folder.glob("*/kustomization.yaml")}
    assert parts <= {*yaml.safe_load(top.read_text())["resources"]}
    await kubectl(cluster, "apply", "--server-side", "--warnings-as-errors", "--kustomize", folder)
    kinds = [await cluster.get(f"/apis/apps/v1/{kind}") for kind in ("deployments", "daemonsets")]
    return {each["metadata"]["name"]: each for kind in kinds for each in kind["items"]}


async def test_pods_are_admitted_and_all_but_the_agent_are_restricted(cluster, workloads):
    assert len(workloads) == 5
    for level in ("restricted", "privileged"):
        metadata = {"name": level, "labels": {"pod-security.kubernetes.io/enforce": level}}
        await cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    for name, workload in workloads.items():
        spec = workload["spec"]["template"]["spec"]
        metadata = {"name": name, "namespace": "privileged" if "agent" in name else "restricted"}
        await cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        [container] = spec["containers"]
        assert container["image"].startswith("registry.example.com/moorage:")
        assert {*container["resources"]["requests"]} == {"cpu", "memory"}


async def may(cluster, account, verb, resource, group="", subresource="", namespace="default"):
    what = {"verb": verb, "resource": resource, "group": group, "subresource": subresource}
    spec = {
        "user": f"system:serviceaccount:moorage:{account}",
        "resourceAttributes": what | {"namespace": namespace},
    }
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    return json.loads(await cluster.client.request("POST", path, {"spec": spec}))["status"][
        "allowed"
    ]


async def test_the_scheduler_leads_and_binds_beside_its_shadow(cluster, workloads):
    await cluster.apply(node("n1"))
    flags = ["--namespace=moorage", "--listen="]
    scheduler, shadow = await asyncio.gather(
        Container(cluster, workloads["moorage-scheduler"]).start(*flags),
        Container(cluster, workloads["moorage-scheduler-shadow"]).start(*flags),
    )
    await cluster.apply(pod("p"))
    await cluster.wait_bound("default/p")
    await eventually(lambda: cluster.events("Scheduled"))
    lease = await cluster.get("/apis/coordination.k8s.io/v1/namespaces/moorage/leases/moorage")
    assert lease["spec"]["holderIdentity"]
    scheduler.check_nothing_was_forbidden()
    shadow.check_nothing_was_forbidden()
    for right in [("create", "pods", "", "binding"), ("delete", "pods")]:
        assert await may(cluster, "moorage-scheduler", *right)
        assert not await may(cluster, "moorage-scheduler-shadow", *right)
    for right in [("get", "secrets"), ("list", "configmaps"), ("patch", "nodes")]:
        assert not await may(cluster, "moorage-scheduler", *right, namespace="moorage")


async def test_the_agent_publishes_its_node(cluster, workloads, tmp_path_factory):
    await cluster.apply(node("n1"))
    folder = tmp_path_factory.mktemp("node")  # short, for the socket's sake
    folders = ("cgroup-root", "procfs", "kubelet-root-dir", "qrm-state-dir", "qrm-socket-dirs")
    agent = await Container(cluster, workloads["moorage-agent"]).start(
        "--node-name=n1", "--enable-reclaim", *(f"--{flag}={folder}" for flag in folders)
    )
    path = "/apis/topology.node.k8s.io/v1alpha2/noderesourcetopologies/n1"
    assert (await eventually(lambda: cluster.get(path)))["zones"]

    async def reports_reclaimed_resources():
        capacity = (await cluster.get("/api/v1/nodes/n1"))["status"]["capacity"]
        return any("reclaimed" in resource for resource in capacity)

    await eventually(reports_reclaimed_resources)
    agent.check_nothing_was_forbidden()


POOL = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencepools.inference.networking.k8s.io
  annotations: {api-approved.kubernetes.io: unapproved}
spec:
  group: inference.networking.k8s.io
  scope: Namespaced
  names: {kind: InferencePool, plural: inferencepools}
  versions:
  - name: v1
    served: true
    storage: true
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {name: my-pool}
spec: {selector: {matchLabels: {app: model}}, targetPorts: [{number: 8000}]}
"""


async def test_the_router_gets_ready_once_it_has_read_its_pool(cluster, workloads):
    await cluster.apply(POOL)
    router = await Container(cluster, workloads["moorage-router"]).start()
    token = await cluster.token("default", "moorage-router")
    async with aiohttp.ClientSession(f"http://127.0.0.1:{router.ports['metrics']}") as session:
        for headers, status in (({}, 401), ({"authorization": f"Bearer {token}"}, 403)):
            async with session.get("/metrics", headers=headers) as answer:
                assert answer.status == status
    router.check_nothing_was_forbidden()
