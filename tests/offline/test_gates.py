"""`--fail-on` passes only what it could judge, and a snapshot keeps what it could not."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from tests.support import sandbox
from tests.support.manifests import manifest, node, pod, queues, workload, write

FILES = Path(__file__).parents[1] / "cases/files"
GATE = "--fail-on", "pending,evicted"
RAY = manifest("Workflow", "train", "argoproj.io/v1alpha1")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("cut-short.yaml --add new.json", "may be cut short"),
        ("drain-pdb.yaml --drain n0", "allows no disruption"),
        ("small.yaml --add susp.yaml", "is suspended"),
        ("small.yaml susp.yaml", "is suspended"),
    ],
)
def test_a_gate_fails_on_what_it_cannot_judge(moorage, monkeypatch, args, cause):
    monkeypatch.chdir(FILES)
    assert moorage("plan", *args.split()).code == 0
    result = moorage("plan", *args.split(), *GATE, "-o", "json")
    assert result.code == 1 and cause in result.err
    assert cause in result.json["gaps"][0] and result.json["gaps"][0] in result.json["warnings"]


@pytest.mark.parametrize(
    ("kind", "version", "code"),
    [
        ("Service", "v1", 0),
        ("Secret", "v1", 0),
        ("ServiceAccount", "v1", 0),
        ("Ingress", "networking.k8s.io/v1", 0),
        ("Role", "rbac.authorization.k8s.io/v1", 0),
        ("HorizontalPodAutoscaler", "autoscaling/v2", 0),
        ("ServiceMonitor", "monitoring.coreos.com/v1", 0),
        ("CronJob", "batch/v1", 1),
        ("Deploymnet", "apps/v1", 1),
        ("Deployment", "extensions/v1beta1", 1),
        ("Service", "serving.knative.dev/v1", 1),
        ("FlinkDeployment", "flink.apache.org/v1beta1", 1),
    ],
)
def test_only_an_added_kind_that_may_make_pods_fails(moorage, tmp_path, kind, version, code):
    chart = write(tmp_path / "chart.yaml", manifest(kind, "x", version, meta={"uid": "u"}))
    args = "plan", FILES / "small.yaml", "--add", chart, *GATE
    assert moorage(*args).code == code
    assert moorage(*args, "--ignore-kind", kind).code == 0


def test_what_the_cluster_holds_already_is_no_gap(moorage, tmp_path):
    stored = {"uid": "u", "resourceVersion": "1"}
    held = (
        manifest("Workflow", "r", "argoproj.io/v1alpha1", meta=stored),
        workload("Job", "j", meta=stored, suspend=True),
    )
    assert moorage("plan", write(tmp_path / "in.yaml", node("n"), *held), *GATE).code == 0


@pytest.mark.parametrize(
    "manifests",
    [
        [{"apiVersion": "v1", "items": [node("n")]}],
        [
            {
                "apiVersion": "v1",
                "kind": "NodeList",
                "metadata": {"continue": "x"},
                "items": [node("n")],
            }
        ],
        [node("n"), RAY],
    ],
)
def test_a_snapshot_records_its_gaps(moorage, tmp_path, manifests):
    source = write(tmp_path / "in.yaml", *manifests)
    gaps = moorage("plan", source, "-o", "json").json["gaps"]
    moorage("snapshot", source, "--to", tmp_path / "a.json")
    moorage("snapshot", tmp_path / "a.json", "--to", tmp_path / "b.json")
    result = moorage("plan", tmp_path / "b.json", *GATE, "-o", "json")
    assert (result.code, result.json["gaps"]) == (1, gaps)


@pytest.mark.parametrize(("room", "budgets", "code"), [(4, 1, 0), (0, 1, 1), (4, 2, 1)])
def test_a_budget_blocks_a_drain_if_it_is_never_repaid(moorage, tmp_path, room, budgets, code):
    meta = {"ownerReferences": [{"kind": "ReplicaSet", "name": "r", "controller": True}]}
    pods = [pod(name, meta=meta, labels={"a": "b"}, nodeName="old") for name in "pq"]
    spec = {"maxUnavailable": 1, "selector": {"matchLabels": {"a": "b"}}}
    guards = [
        manifest("PodDisruptionBudget", f"b{n}", "policy/v1", spec=spec) for n in range(budgets)
    ]
    path = write(tmp_path / "in.yaml", node("old"), node("new", cpu=room), *pods, *guards)
    assert moorage("plan", path, "--drain", "old", "--fail-on", "evicted").code == code


@pytest.mark.parametrize("args", ["in", "in/a.yaml in/b.json", "in/a.yaml --add in"])
def test_an_empty_file_among_others_is_a_gap(moorage, tmp_path, monkeypatch, args):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    write(tmp_path / "in/a.yaml", node("n"))
    Path("in/b.json").touch()
    result = moorage("plan", *args.split(), *GATE)
    assert result.code == 1 and "cannot pass: in/b.json: empty" in result.err
    Path("in/b.json").write_text("---\n# Source: a template that is switched off\n")
    assert moorage("plan", *args.split(), *GATE).code == 0


def job(kind, cpu):
    template = {"spec": pod("p", cpu=cpu)["spec"]}
    if kind == "Job":
        return manifest(kind, "j", "batch/v1", spec={"template": template})
    roles = {"pytorchReplicaSpecs": {"Worker": {"template": template}}}
    return manifest(kind, "j", "kubeflow.org/v1", spec=roles)


@pytest.mark.parametrize("kind", ["Job", "PyTorchJob"])
@pytest.mark.parametrize("job_is_dumped", [True, False])
def test_a_changed_job_does_not_pass_as_its_namesake(moorage, tmp_path, kind, job_is_dumped):
    meta = {"ownerReferences": [{"kind": kind, "name": "j", "controller": True}]}
    labels = {"training.kubeflow.org/replica-type": "worker"}
    running = pod("j-x", cpu=1, meta=meta, labels=labels, nodeName="n")
    held = [node("n"), running, *[job(kind, 1)] * job_is_dumped]
    args = "plan", write(tmp_path / "in.yaml", *held), *GATE, "--add"
    assert moorage(*args, write(tmp_path / "same.yaml", job(kind, 1))).code == 0
    result = moorage(*args, write(tmp_path / "larger.yaml", job(kind, 999)))
    assert result.code == 1 and "pods of another template" in result.err


def test_a_training_job_whose_roles_are_not_found_is_a_gap(moorage, tmp_path):
    added = write(tmp_path / "job.yaml", job("PyTorchJob", 1) | {"kind": "TFJob"})
    result = moorage("plan", FILES / "small.yaml", "--add", added, *GATE)
    assert result.code == 1 and "has no spec.tfReplicaSpecs" in result.err


def test_a_support_bundles_own_version_file_is_no_gap(moorage, tmp_path):
    write(tmp_path / "nodes.yaml", node("n"))
    version = {"apiVersion": "troubleshoot.sh/v1beta2", "kind": "SupportBundle", "spec": {}}
    write(tmp_path / "version.yaml", version)
    assert moorage("plan", tmp_path, *GATE).code == 0


def test_validate_knows_a_list_that_is_cut_short(moorage):
    result = moorage("validate", FILES / "cut-short.yaml", "-o", "json").json
    assert result["errors"] == [] and "may be cut short" in result["warnings"][0]


def test_how_many_does_not_count_a_part_of_the_sample(moorage, tmp_path):
    sample = write(tmp_path / "sample.yaml", pod("p"), RAY)
    assert "cannot count" in moorage("plan", FILES / "small.yaml", "--how-many", sample).err


async def test_a_forbidden_kind_fails_the_gate_also_through_a_snapshot(cluster, tmp_path):
    rbac = "rbac.authorization.k8s.io"
    await cluster.apply(
        sandbox.node("n"),
        manifest("ServiceAccount", "narrow", meta={"namespace": "default"}),
        manifest(
            "ClusterRole",
            "narrow",
            f"{rbac}/v1",
            rules=[{"apiGroups": [""], "resources": ["nodes", "pods"], "verbs": ["list"]}],
        ),
        manifest(
            "ClusterRoleBinding",
            "narrow",
            f"{rbac}/v1",
            roleRef={"apiGroup": rbac, "kind": "ClusterRole", "name": "narrow"},
            subjects=[{"kind": "ServiceAccount", "name": "narrow", "namespace": "default"}],
        ),
    )
    source = (
        "--kubeconfig",
        cluster.write_kubeconfig(token=await cluster.token("default", "narrow")),
    )

    async def run(*args):
        command = sys.executable, "-m", "moorage", *map(str, args)
        process = await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE)
        err = (await process.communicate())[1].decode()
        return process.returncode, err

    async def taken():
        return (await run("snapshot", *source, "--to", tmp_path / "s.json"))[0] == 0

    await sandbox.eventually(taken)
    for given in (source, [tmp_path / "s.json"]):
        code, err = await run("plan", *given, *GATE)
        assert code == 1 and "cannot pass: not allowed to list" in err


def bundle(folder, more):
    lists = {"nodes.json": ("NodeList", node("a")), "pods/shop.json": ("PodList", pod("web"))}
    texts = {
        name: json.dumps({"apiVersion": "v1", "kind": kind, "items": [item]})
        for name, (kind, item) in lists.items()
    }
    for name, text in (texts | more).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_other_files_in_a_support_bundle_are_counted(moorage, tmp_path):
    others = {
        "auth/default.json": '{"/pods": ["get"]}',
        "groups.json": '[{"name": "apps", "versions": []}]',
        "names.json": '["a", 1]',
        "Chart.yaml": "apiVersion: v2\nname: x",
    }
    result = moorage("plan", bundle(tmp_path, others), *GATE, "-o", "json")
    assert (result.code, result.json["placed"]) == (0, {"default/web": "a"})
    assert "skipped 4 file(s)" in result.json["warnings"][0]
    assert moorage("plan", tmp_path / "nodes.json", tmp_path / "groups.json").code == 2


@pytest.mark.parametrize(
    ("name", "text", "code"),
    [
        ("no-kind.yaml", "metadata: {name: p}", 2),
        ("queues.yaml", "partitions: []", 2),
        ("cut.json", '{"kind": "PodList", "items": [{"a', 2),
        ("mixed.yaml", f"text\n---\n{json.dumps(pod('p'))}", 2),
        ("pods-errors.json", '["pods is forbidden"]', 1),
    ],
)
def test_a_broken_file_in_a_folder_is_not_passed_over(moorage, tmp_path, name, text, code):
    assert moorage("plan", bundle(tmp_path, {name: text}), *GATE).code == code


@pytest.mark.parametrize("name", ["mixed.json", "mixed-one-stuck.json"])
def test_another_schedulers_running_pods_use_no_quota(moorage, name):
    plan = moorage("plan", FILES / name, "--queues", FILES / "q-mixed.yaml", "-o", "json").json
    assert "team/job" in plan["placed"]


def test_too_many_pods_are_refused_before_any_is_made(moorage, tmp_path, monkeypatch):
    monkeypatch.delattr("moorage.offline.reading.workloads.Controllers.missing")
    many = [workload("Deployment", name, replicas=300_000) for name in "ab"]
    assert "500,000 pods" in moorage("plan", write(tmp_path / "in.yaml", *many)).err


def test_a_folder_of_nothing_but_other_files_is_no_change_to_pass(moorage, tmp_path):
    (tmp_path / "values.yaml").write_text("replicas: 3")
    assert moorage("plan", FILES / "small.yaml", "--add", tmp_path, *GATE).code == 2


def test_queues_are_found_behind_another_config_map(moorage, tmp_path):
    other = manifest("ConfigMap", "other", data={"a": "b"})
    path = write(tmp_path / "q.yaml", other, queues({"name": "ours"}))
    args = "plan", FILES / "small.yaml", "--queues", path, "-o", "json"
    assert "root.ours" in moorage(*args).json["queues"]
    write(path, other)
    assert "0 ConfigMaps hold a queues.yaml" in moorage(*args).err


def test_a_manifest_after_a_large_dump_is_proofread(plan):
    stored = [manifest("Namespace", f"n{n}", meta={"uid": str(n)}) for n in range(501)]
    assert (
        "did you mean nodeSelector"
        in plan(*stored, node("n"), pod("p", nodeselector={}))["warnings"][0]
    )
