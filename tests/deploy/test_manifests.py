"""The API server accepts deploy/, by `kubectl apply`, and its scheduler runs."""

import asyncio
import json
import re
import shutil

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
    flags = ["--listen="]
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


async def test_the_manuals_patch_gives_the_scheduler_and_the_shadow_their_files(cluster, tmp_path):
    folder = await asyncio.to_thread(shutil.copytree, DEPLOY, tmp_path / "deploy")
    page = (DEPLOY.parent / "docs/chart.md").read_text()
    top = folder / "kustomization.yaml"
    patch = re.search(r"```yaml\n(configMapGenerator.*?)```", page, re.DOTALL)[1]
    top.write_text(top.read_text().replace("# - ", "- ") + patch)
    for name in ("scheduler.yaml", "policy.py"):
        (folder / name).touch()
    await kubectl(cluster, "kustomize", folder, "--output", tmp_path / "all.yaml")
    objects = yaml.safe_load_all((tmp_path / "all.yaml").read_text())
    patched = {each["metadata"]["name"] for each in objects if "--plugin=" in json.dumps(each)}
    assert patched == {"moorage-scheduler", "moorage-scheduler-shadow"}
