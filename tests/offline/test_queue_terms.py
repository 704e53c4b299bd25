"""What pods, groups and owners say, under the queue objects of Volcano, KAI and Kueue."""

import pytest

from tests.support import queue_objects as make
from tests.support.manifests import manifest, node, pod, pod_spec, workload, write
from tests.support.queue_objects import GPU, KUEUE, QUEUE_LABELS
from tests.support.workloads import batch_job, gpu_nodes

RUNNING = {"phase": "Running", "startTime": "2026-01-05T08:00:00Z"}
ANY = make.flavor("any")
RECLAIMS = {"cohortName": "all", "preemption": {"reclaimWithinCohort": "Any"}}
OWED = {
    "volcano": lambda name, gpus: [make.volcano_queue(name, deserved={GPU: gpus})],
    "kai": lambda name, gpus: [make.kai_queue(name, gpus)],
    "kueue": lambda name, gpus: [ANY, *make.cluster_queue(name, {"any": gpus}, **RECLAIMS)],
}


def member(name, project, queue, on="", gpu=8, said=None, labels=None, meta=None, **spec):
    spec |= {"nodeName": on, "status": RUNNING} if on else {}
    labels = {QUEUE_LABELS[project]: queue} | (labels or {})
    meta = {"annotations": said or {}} | (meta or {})
    return pod(name, gpu=gpu, labels=labels, meta=meta, **spec)


@pytest.mark.parametrize("project", OWED)
@pytest.mark.parametrize(
    ("borrower", "evicted"),
    [
        ({}, True),
        ({"said": {"volcano.sh/preemptable": "false"}}, False),
        ({"labels": {"kai.scheduler/preemptibility": "non-preemptible"}}, False),
        ({"priorityClassName": "system-cluster-critical"}, False),
        ({"meta": {"namespace": "kube-system"}, "schedulerName": "volcano"}, False),
        ({"said": {"volcano.sh/cooldown-time": "10m"}}, False),
        ({"said": {"volcano.sh/cooldown-time": "soon"}}, True),
    ],
)
def test_reclaim_passes_no_veto(plan, project, borrower, evicted):
    objects = *OWED[project]("a", 0), *OWED[project]("b", 8), *gpu_nodes(1)
    pods = member("old", project, "a", "n0", **borrower), member("new", project, "b")
    assert bool(plan(*objects, *pods)["evicted"]) == evicted


def test_a_queue_does_not_make_a_marked_pod_interruptible(plan):
    loose = make.volcano_queue("a", meta={"annotations": {"moorage.dev/interruptible": "true"}})
    for said, moved in (("true", 1), ("false", 0)):
        marked = {"gpu": 4, "said": {"volcano.sh/preemptable": said}}
        halves = [member(f"p{n}", "volcano", "a", f"n{n}", **marked) for n in range(2)]
        outcome = plan(loose, *gpu_nodes(2), *halves, member("whole", "volcano", "a"))
        assert len(outcome["evicted"]) == moved


@pytest.mark.parametrize(("priority", "preemptible"), [(99, True), (100, False)])
def test_kais_queues_protect_by_priority_whatever_the_schedulers_name(plan, priority, preemptible):
    class_ = manifest("PriorityClass", "own", "scheduling.k8s.io/v1", value=priority)
    objects = class_, make.kai_queue("a", 0), make.kai_queue("b", 8), *gpu_nodes(1)
    fields = {"priorityClassName": "own", "schedulerName": "moorage"}
    assert bool(plan(*objects, member("p", "kai", "a", **fields))["placed"]) == preemptible
    pods = member("p", "kai", "a", "n0", **fields), member("new", "kai", "b")
    assert bool(plan(*objects, *pods)["evicted"]) == preemptible


def test_a_kai_group_evicts_only_after_its_delay(moorage, tmp_path):
    spec = {"minMember": 1, "queue": "b", "preemptionDelay": "10m"}
    group = manifest("PodGroup", "g", "scheduling.run.ai/v2alpha2", spec=spec)
    pods = member("old", "kai", "a", "n0"), member("new", "kai", "b", said={"pod-group-name": "g"})
    objects = make.kai_queue("a", 0), make.kai_queue("b", 8), *gpu_nodes(1), group, *pods
    (job,) = moorage("queue", write(tmp_path / "in.yaml", *objects), "-o", "json").json["jobs"]
    assert "2026-01-05T08:10:00Z" <= job["expected_start"] < "2026-01-05T08:11:00Z"


@pytest.mark.parametrize(
    ("said", "limit", "placed"),
    [
        ({"gpu-fraction": "0.1"}, 3, 2),
        ({"gpu-fraction": "0.11"}, 3, 1),
        ({"gpu-fraction": "0.11"}, 3.1, 2),
        ({"gpu-fraction": "0.1", "gpu-fraction-num-devices": "2"}, 3, 1),
        ({"gpu-memory": "4000"}, 3, 2),
        ({"gpu-memory": "4001"}, 3, 1),
        ({"gpu-fraction": "nan"}, 3, 3),
    ],
)
def test_running_shares_of_a_gpu_count_against_their_queue(plan, said, limit, placed):
    machine = node("n", cpu=64, gpu=8, labels={"nvidia.com/gpu.memory": "40000"})
    sharers = [member(f"s{n}", "kai", "a", "n", 0, said) for n in range(10)]
    whole = make.pods("kai", "a", 4, gpu=1)
    assert len(plan(machine, make.kai_queue("a", 0, limit), *sharers, *whole)["placed"]) == placed


@pytest.mark.parametrize("project", ["kai", "kueue"])
def test_a_deployments_label_names_the_queue(plan, project):
    capped = {"kai": [make.kai_queue("a", 0, 8)], "kueue": OWED["kueue"]("a", 8)}[project]
    meta = {"labels": {QUEUE_LABELS[project]: "a"}}
    service = workload("Deployment", "d", template=pod_spec(gpu=8), meta=meta, replicas=2)
    assert len(plan(*gpu_nodes(2), *capped, service)["placed"]) == 1


@pytest.mark.parametrize("label", [f"{KUEUE}cluster-queue-name", "queue"])
@pytest.mark.parametrize(("namespace", "billed"), [("default", True), ("other", False)])
def test_only_a_namespace_with_a_local_queue_bills_a_cluster_queue(plan, label, namespace, billed):
    meta = {"namespace": namespace}
    first = pod("first", gpu=8, labels={label: "a"}, meta=meta, nodeName="n0", status=RUNNING)
    outcome = plan(*gpu_nodes(2), *OWED["kueue"]("a", 8), first, member("own", "kueue", "a"))
    assert bool(outcome["pending"]) == billed


def test_a_workload_class_gives_no_priority_to_a_pod_in_no_queue(plan):
    class_ = manifest("WorkloadPriorityClass", "high", f"{KUEUE}v1beta2", value=9)
    pods = (
        member("old", "kueue", "a", "n0"),
        pod("new", gpu=8, labels={f"{KUEUE}priority-class": "high"}),
    )
    assert not plan(*gpu_nodes(1), *OWED["kueue"]("a", 8), class_, *pods)["evicted"]


@pytest.mark.parametrize("version", ["kai.scheduler/v1alpha1", f"{KUEUE}v1beta2"])
def test_racks_of_one_name_in_two_blocks_are_two_racks(plan, version):
    levels = {"levels": [{"nodeLabel": "block"}, {"nodeLabel": "rack"}]}
    nodes = [node(f"n{n}", gpu=8, labels={"block": f"b{n % 2}", "rack": "r"}) for n in range(3)]
    objects = *nodes, manifest("Topology", "t", version, spec=levels)
    said = {f"{KUEUE}podset-required-topology": "rack"}
    assert set(plan(*objects, *batch_job(2, said))["placed"].values()) == {"n0", "n2"}
    assert not plan(*objects, *batch_job(3, said))["placed"]


def test_an_admitted_job_is_whole_even_if_its_workload_is_not_in_the_dump(plan):
    marks = make.admitted_marks("x")
    pods = [pod(f"x-{n}", gpu=8, labels=marks["labels"], meta=marks) for n in range(2)]
    assert [len(plan(*gpu_nodes(n), *pods)["placed"]) for n in (1, 2)] == [0, 2]


@pytest.mark.parametrize(("name", "placed"), [("job-x-ab1a6", 2), ("job-x-other", 0)])
def test_pods_that_kueue_has_not_marked_are_admitted_by_their_jobs_workload(plan, name, placed):
    meta = {"uid": "uid-x", "labels": {QUEUE_LABELS["kueue"]: "a"}}
    job = workload("Job", "x", template=pod_spec(gpu=8), meta=meta, parallelism=2)
    admitted = make.kueue_workload("x", "a", 2, admitted=2)
    admitted["metadata"]["name"] = name
    assert len(plan(*gpu_nodes(2), *OWED["kueue"]("a", 8), job, admitted)["placed"]) == placed
