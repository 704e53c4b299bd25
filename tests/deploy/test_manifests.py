"""The API server accepts deploy/, and each program works with the flags and rights it is given."""

import asyncio
import contextlib
import json
import re
import shutil
from pathlib import Path

import aiohttp
import pytest
import yaml

from moorage.sandbox.control_plane import free_port
from tests.support.sandbox import eventually, node, pod

DEPLOY = Path(__file__).parents[2] / "deploy"


async def kubectl(cluster, *args):
    flags = [f"--kubeconfig={cluster.kubeconfig}", "--cache-dir=kubectl-cache", *map(str, args)]
    process = await cluster.plane.start_program(cluster.lifetime, "kubectl", flags)
    assert await process.wait() == 0, process.log()
    return process.log()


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


class Container:
    """A workload's command, run here under its service account, with its ports on loopback."""

    def __init__(self, cluster, workload):
        self._cluster = cluster
        self._namespace = workload["metadata"]["namespace"]
        self._spec = workload["spec"]["template"]["spec"]
        [self._container] = self._spec["containers"]
        self.ports = {each["name"]: free_port() for each in self._container["ports"]}

    async def start(self, *flags):
        """`flags` come last, so they replace the workload's own."""
        args = [arg.replace("0.0.0.0", "127.0.0.1") for arg in self._container["args"]]
        args = [arg.replace("$(NAMESPACE)", self._namespace) for arg in args]
        for port in self._container["ports"]:
            pattern, here = rf"\b{port['containerPort']}$", str(self.ports[port["name"]])
            args = [re.sub(pattern, here, arg) for arg in args]
        token = await self._cluster.token(self._namespace, self._spec["serviceAccountName"])
        kubeconfig = self._cluster.write_kubeconfig(token=token)
        self.process = self._cluster.start_moorage(*args, f"--kubeconfig={kubeconfig}", *flags)
        for probe in ("livenessProbe", "readinessProbe"):
            await eventually(
                lambda p=probe: self._passes(self._container[p]["httpGet"]), what=probe
            )
        return self

    async def _passes(self, probe):
        self.process.check()
        url = f"{probe['scheme'].lower()}://127.0.0.1:{self.ports[probe['port']]}{probe['path']}"
        with contextlib.suppress(aiohttp.ClientError):
            # Like kubelet's, this probe does not check the certificate.
            async with aiohttp.ClientSession() as session, session.get(url, ssl=False) as answer:
                return answer.ok
        return False

    def check_nothing_was_forbidden(self):
        assert "forbidden" not in self.process.log().lower()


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


async def test_the_webhook_registers_itself_and_spares_moorages_own_pods(cluster, workloads):
    webhook = Container(cluster, workloads["moorage-admission"])
    # No Service leads anywhere here.
    url = f"https://127.0.0.1:{webhook.ports['https']}"
    await webhook.start("--namespace=moorage", "--service=", f"--url={url}")

    async def scheduler_given(labels):
        body = pod("p", labels=labels, schedulerName="default-scheduler")
        path = "/api/v1/namespaces/default/pods"
        answer = await cluster.client.request("POST", path, body, params={"dryRun": "All"})
        return json.loads(answer)["spec"]["schedulerName"]

    async def claims_pods():
        return await scheduler_given({}) == "moorage"

    await eventually(claims_pods)
    for workload in workloads.values():
        labels = workload["spec"]["template"]["metadata"]["labels"]
        assert await scheduler_given(labels) == "default-scheduler"
    webhook.check_nothing_was_forbidden()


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
