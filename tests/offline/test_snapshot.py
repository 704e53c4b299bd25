import asyncio
import json
import re
import sys
from importlib import import_module
from importlib.resources import files
from inspect import getsource
from pathlib import Path
from pkgutil import walk_packages

import pytest

import moorage as package
from moorage.cpus.qos import read_qos
from moorage.cpus.request import request_of
from moorage.offline.reading.allow_list import AllowList
from tests.support import builders, sandbox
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


def test_the_first_format_opens_whole(moorage):
    stored = CASES / "snapshot-v1.json"
    assert json.loads(moorage("snapshot", stored).out) == json.loads(stored.read_text())


@pytest.mark.parametrize("source", sorted((CASES / "reports").iterdir()), ids=lambda p: p.stem)
def test_a_snapshot_of_a_reported_case_plans_like_it(moorage, tmp_path, source):
    assert moorage("snapshot", source, "--to", tmp_path / "s.json").code == 0
    original, copy = (moorage("plan", e, "-o", "json").json for e in (source, tmp_path / "s.json"))
    assert copy | {"warnings": []} == original | {"warnings": []}


@pytest.mark.parametrize(("command", "flag"), [("snapshot", "--to"), ("plan", "--html")])
def test_what_is_written_holds_no_secret_and_is_private(moorage, tmp_path, command, flag):
    out = tmp_path / "out.html"
    for _ in ("new", "over a file that all may read"):
        assert moorage(command, CASES / "files/secrets.yaml", flag, out).code == 0
        assert "FAKE" not in out.read_text()
        assert out.stat().st_mode & 0o777 == 0o600
        out.chmod(0o644)


def test_free_text_and_untyped_maps_are_left_out(moorage, tmp_path):
    noted = {"annotations": {"a": SECRET}}
    claim = {"metadata": noted | {"labels": {"a": SECRET}}, "spec": {"volumeName": "kept-1"}}
    volumes = [
        {"name": "a", "iscsi": {"iqn": "kept-2", "secretRef": {"name": SECRET}}},
        {"name": "b", "rbd": {"image": "kept-3", "keyring": SECRET}},
        {"name": "c", "ephemeral": {"volumeClaimTemplate": claim}},
    ]
    group = {"name": "kept-4", "minMember": 1, "minResource": {}, "Annotations": {"a": SECRET}}
    ours = {"yunikorn.apache.org/task-groups": json.dumps([group])}
    condition = {"type": "Ready", "status": "False", "reason": "kept-5", "message": SECRET}
    config = [{"opaque": {"driver": "d", "parameters": {"key": SECRET}}}]
    devices = {"devices": {"config": config}}
    dra = "resource.k8s.io/v1"
    path = write(
        tmp_path / "in.yaml",
        pod(
            "p",
            meta={"annotations": ours},
            labels={"yunikorn.apache.org/username": "kept-6", "any": "kept-7"},
            volumes=volumes,
            imagePullSecrets=[{"name": SECRET}],
            status={"conditions": [condition], "podIP": SECRET},
        ),
        workload("StatefulSet", "s", meta={"labels": {"a": SECRET}}, volumeClaimTemplates=[claim]),
        manifest("DeviceClass", "c", dra, spec={"config": config}),
        manifest("ResourceClaim", "c", dra, spec=devices, status={"allocation": devices}),
        manifest("ResourceClaimTemplate", "c", dra, spec={"spec": devices}),
        manifest(
            "PodGroup", "g", "scheduling.volcano.sh/v1beta1", status={"conditions": [condition]}
        ),
        manifest(
            "ConfigMap",
            "yunikorn-configs",
            data={"service.policyGroup": "own", "own.yaml": "kept-8", "ldap.yaml": SECRET},
        ),
    )
    text = moorage("snapshot", path).out
    assert SECRET not in text
    assert [n for n in range(1, 9) if f"kept-{n}" not in text] == []


def test_every_annotation_that_the_engine_names_is_kept():
    """Fails when code starts to read an annotation that the allow-list lacks."""
    named = set()
    for module in walk_packages(package.__path__, "moorage."):
        if module.name.split(".")[1] in ("engine", "queues", "jobs", "plugins", "objects", "cpus"):
            code = import_module(module.name)
            for key in re.findall(
                r'annotations(?:\.get\(|\[)("[^"]+"|_?[A-Z_]{2,})', getsource(code)
            ):
                named.add(key.strip('"') if key[0] == '"' else getattr(code, key))
    assert len(named) > 10
    assert named - AllowList().annotations(dict.fromkeys(named, "")).keys() == set()


def test_a_pod_asks_for_the_same_cpus_in_a_snapshot():
    annotations = {
        "scheduling.koordinator.sh/resource-spec": '{"requiredCPUBindPolicy": "FullPCPUs"}',
        "scheduling.koordinator.sh/numa-topology-spec": '{"numaTopologyPolicy": "SingleNUMANode"}',
    }
    given = builders.pod("p", labels={"koordinator.sh/qosClass": "LSR"}, annotations=annotations)
    asked = read_qos(request_of(AllowList().copy(given)))
    assert (asked.level, asked.cores, asked.numa_binding) == ("dedicated_cores", "FullPCPUs", True)


POLICY = """
import moorage
DOMAIN = "example.com"
ZONE = f"{DOMAIN}/zone"
class Zones(moorage.PodPlugin):
    reads = moorage.Reads(pod=["annotations"], node=["labels"], kinds=["ConfigMap"])
    def filter_node(self, pod, node):
        closed = self.cluster.get("ConfigMap", "zones", "default").data["closed"]
        wanted = pod.annotations.get(ZONE) or pod.annotations["example.com/fallback"]
        return None if node.name == wanted != closed else "elsewhere"
"""


def test_what_a_given_plugin_reads_is_kept(moorage, tmp_path):
    (policy := tmp_path / "policy.py").write_text(POLICY)
    source = write(
        tmp_path / "in.yaml",
        *map(node, "abc"),
        pod("p", meta={"annotations": {"example.com/zone": "a", "example.com/key": SECRET}}),
        pod("q", meta={"annotations": {"example.com/fallback": "b", "x.io/a": "asked-for"}}),
        pod("r", meta={"annotations": {"example.com/zone": "c"}}),
        manifest("ConfigMap", "zones", data={"closed": "c", "password": SECRET}),
    )
    copy = tmp_path / "s.json"
    done = moorage("snapshot", source, "--plugin", policy, "--keep", "x.io/*", "--to", copy)
    assert "Zones may need --keep for an annotation that is left out: example.com/key" in done.err
    assert SECRET not in copy.read_text() and "asked-for" in copy.read_text()
    for each in (source, copy):
        plan = moorage("plan", each, "--plugin", policy, "-o", "json").json
        assert plan["placed"] == {"default/p": "a", "default/q": "b"}


def test_an_unchanged_chart_is_no_rollout_on_a_snapshot(moorage, tmp_path):
    web = workload("StatefulSet", "web", replicas=1)
    web["spec"]["template"]["metadata"]["annotations"] = {"checksum/config": "abc"}
    owner = {"kind": "StatefulSet", "name": "web", "controller": True}
    running = pod("web-0", meta={"ownerReferences": [owner]}, nodeName="n")
    source = write(tmp_path / "in.yaml", node("n"), web, running)
    moorage("snapshot", source, "--to", tmp_path / "s.json")
    chart = write(tmp_path / "chart.yaml", web)
    assert moorage("plan", tmp_path / "s.json", "--add", chart, "-o", "json").json["placed"] == {}


def test_nothing_secret_gets_in(moorage, tmp_path):
    spec = pod_spec()
    spec["containers"][0] |= {"env": [{"name": "A", "value": SECRET}], "args": [SECRET]}
    copies = {
        "kubectl.kubernetes.io/last-applied-configuration": json.dumps({"spec": spec}),
        "some.tool/original": f"env:\n- value: {SECRET}",
        "moorage.dev/kept": "yes",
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
    assert text.count("moorage.dev/kept") == 3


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
    earlier = (CASES / "snapshot-v1.json").read_text()
    (tmp_path / "old.json").write_text(earlier)
    bad = write(tmp_path / "in.yaml", node("n", cpu="x"))
    assert moorage("snapshot", bad, "--to", tmp_path / "old.json").code == 2
    assert (tmp_path / "old.json").read_text() == earlier
    assert "there is no folder" in moorage("snapshot", EXAMPLE, "--to", tmp_path / "no/such").err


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
