import asyncio
import json
import sys
from importlib.resources import files
from pathlib import Path

import pytest

from tests.support import sandbox
from tests.support.manifests import manifest, node, pod, pod_spec, workload, write

EXAMPLE = files("moorage") / "examples/cluster.yaml"
CASES = Path(__file__).parents[1] / "cases"
SECRET = "hunter2"


@pytest.mark.parametrize("source", [EXAMPLE, CASES / "parity/cluster-1.json.gz"])
@pytest.mark.parametrize("name", ["snapshot.json", "snapshot.json.gz"])
def test_a_snapshot_plans_like_its_source(moorage, tmp_path, source, name):
    assert moorage("snapshot", source, "--to", tmp_path / name).code == 0
    original, copy = (
        moorage("plan", each, "-o", "json").json for each in (source, tmp_path / name)
    )
    assert copy == original
    assert [each.name for each in tmp_path.iterdir()] == [name]


def test_the_first_format_still_opens(moorage):
    """Never regenerate this file: it stands for what users have stored."""
    plan = moorage("plan", CASES / "snapshot-v1.json", "-o", "json").json
    assert (len(plan["placed"]), len(plan["pending"])) == (9, 2)
    assert (list(plan["evicted"]), plan["warnings"]) == (["analytics/embed-backfill"], [])


def test_nothing_secret_gets_in(moorage, tmp_path):
    spec = pod_spec()
    spec["containers"][0] |= {"env": [{"name": "A", "value": SECRET}], "args": [SECRET]}
    copies = {
        "kubectl.kubernetes.io/last-applied-configuration": json.dumps({"spec": spec}),
        "some.tool/original": f"env:\n- value: {SECRET}",
        "kept": "yes",
    }
    job = workload("Job", "j", template=spec, meta={"annotations": copies})
    job["spec"]["template"]["metadata"]["annotations"] = copies
    path = write(
        tmp_path / "in.yaml",
        job,
        pod("p", meta={"annotations": copies}, containers=spec["containers"]),
        manifest("Secret", "s", stringData={"a": SECRET}),
        manifest("ConfigMap", "settings", data={"a": SECRET}),
    )
    text = moorage("snapshot", path).out
    assert SECRET not in text
    assert [each["kind"] for each in json.loads(text)["items"]] == ["Snapshot", "Job", "Pod"]
    assert text.count('"kept"') == 3


def test_a_kubeflow_template_is_stripped_too_and_task_groups_are_kept(moorage, tmp_path):
    groups = json.dumps([{"name": "w", "minMember": 2, "nodeSelector": {"env": "prod"}}])
    annotations = {
        "some.tool/original": f"env: {SECRET}",
        "yunikorn.apache.org/task-groups": groups,
    }
    template = {"metadata": {"annotations": annotations}, "spec": pod_spec()}
    spec = {"pytorchReplicaSpecs": {"Worker": {"template": template}}}
    path = write(tmp_path / "in.yaml", manifest("PyTorchJob", "j", "kubeflow.org/v1", spec=spec))
    text = moorage("snapshot", path, "-o", "json").out
    assert SECRET not in text and "task-groups" in text


def test_a_failure_leaves_the_earlier_snapshot_alone(moorage, tmp_path):
    (tmp_path / "old.json").write_text("earlier")
    bad = write(tmp_path / "in.yaml", node("n", cpu="x"))
    assert moorage("snapshot", bad, "--to", tmp_path / "old.json").code == 2
    assert (tmp_path / "old.json").read_text() == "earlier"
    assert "cannot write it" in moorage("snapshot", EXAMPLE, "--to", tmp_path / "no/such").err


async def run(*args):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "moorage", *map(str, args), stdout=asyncio.subprocess.PIPE
    )
    out, _ = await process.communicate()
    assert process.returncode == 0
    return json.loads(out or "null")


async def test_a_real_cluster_is_read_and_never_written(cluster, tmp_path):
    await cluster.apply(
        sandbox.node("n", cpu="4"), sandbox.pod("fits", "3"), sandbox.pod("huge", "6")
    )
    before = await cluster.pods()
    source = "--kubeconfig", cluster.kubeconfig
    plan, explained, more, _ = await asyncio.gather(
        run("plan", *source, "-o", "json"),
        run("explain", *source, "--pod", "default/huge", "-o", "json"),
        run("plan", *source, write(tmp_path / "more.yaml", pod("new")), "-o", "json"),
        run("snapshot", *source, "--to", tmp_path / "snapshot.json"),
    )
    assert (plan["placed"], plan["warnings"]) == ({"default/fits": "n"}, [])
    assert explained["why"]["default/huge"]["nearest_miss"]["node"] == "n"
    assert more["difference"]["starts"] == {"default/new": "n"}
    assert await run("plan", tmp_path / "snapshot.json", "-o", "json") == plan
    assert await cluster.pods() == before
