"""`plan` on operators' workloads, and on what their groups and annotations say."""

import msgspec
import pytest
import yaml

from moorage.objects.pod import Pod
from tests.support import workloads as w
from tests.support.manifests import manifest, node, pod, pod_spec, queues, workload, write
from tests.support.workloads import BUILDERS, gpu_nodes

KUEUE = "kueue.x-k8s.io/podset-"
HIGH = manifest("PriorityClass", "high", "scheduling.k8s.io/v1", value=1000)


def minimum(value):
    return {"annotations": {"moorage.dev/min-member": value}}


def filler(name, on, **fields):
    return pod(name, gpu=8, nodeName=on, status={"phase": "Running"}, **fields)


def racks(outcome, part="", per_rack=2):
    return {int(node[1:]) // per_rack for key, node in outcome["placed"].items() if part in key}


@pytest.mark.parametrize("kind", BUILDERS)
def test_a_workload_starts_whole_or_not_at_all(plan, moorage, tmp_path, kind):
    job = BUILDERS[kind](3)
    whole, short = plan(*gpu_nodes(3), *job), plan(*gpu_nodes(2), *job)
    assert len(whole["placed"]) >= 3 and not whole["pending"] and not whole["warnings"]
    assert not short["placed"] and short["pending"].keys() == whole["placed"].keys()

    source, copy = write(tmp_path / "all.yaml", *gpu_nodes(2), *job), tmp_path / "snapshot.json"
    assert moorage("snapshot", source, "--to", copy).code == 0
    assert moorage("plan", copy, "-o", "json").json["pending"] == short["pending"]
    why = moorage("explain", source, "--job", "default/job", "-o", "json").json["why"]
    assert why.keys() == short["pending"].keys()

    cluster, sample = write(tmp_path / "c.yaml", *gpu_nodes(8)), write(tmp_path / "s.yaml", *job)
    assert moorage("plan", cluster, "--how-many", sample, "-o", "json").json["fits"]["count"] == 2


@pytest.mark.parametrize(("workers", "evicted"), [(2, 2), (3, 0)])
def test_an_mpi_job_evicts_only_if_all_of_it_then_fits(plan, workers, evicted):
    job = w.mpi_job(workers, runPolicy={"schedulingPolicy": {"priorityClass": "high"}})
    outcome = plan(HIGH, *gpu_nodes(2), filler("a", "n0"), filler("b", "n1"), *job)
    assert (len(outcome["evicted"]), len(outcome["placed"])) == (evicted, evicted and 3)


WAITS = {"launcherCreationPolicy": "WaitForWorkersReady"}
IN_ORDER = {"startupPolicy": {"startupPolicyOrder": "InOrder"}}


def at_least(count):
    return {"schedulingPolicy": {"minAvailable": count}}


@pytest.mark.parametrize(
    ("job", "placed", "pending"),
    [
        (w.pytorch_job(3, runPolicy=at_least(3)), 3, 1),
        (w.pytorch_job(3, elasticPolicy={"minReplicas": 2}), 3, 1),
        (w.pytorch_job(3, meta=minimum("0")), 3, 1),
        (w.pytorch_job(3, meta=minimum("all"), elasticPolicy={"minReplicas": 2}), 0, 4),
        (w.mpi_job(2, **WAITS), 3, 0),
        (w.mpi_job(3, **WAITS), 0, 4),
        (w.mpi_job(2, runPolicy=at_least(3), **WAITS), 0, 3),
        (w.jobset(2, **IN_ORDER), 3, 0),
        (w.jobset(3, **IN_ORDER), 1, 3),
        (w.leader_worker_set(1, replicas=3), 4, 2),
        (w.leader_worker_set(2, startupPolicy="LeaderReady"), 3, 0),
        (w.leader_worker_set(3, startupPolicy="LeaderReady"), 0, 4),
        (w.ray_cluster(3, minReplicas=1), 3, 1),
        (w.ray_cluster(2, minReplicas=1, numOfHosts=2), 3, 2),
        (w.ray_cluster(3, suspend=True), 1, 0),
        (w.volcano_job(3, minAvailable=3), 3, 1),
        (w.volcano_job(2, task={"dependsOn": {"name": ["master"]}}), 3, 0),
        (w.train_job(3, meta=minimum("2")), 2, 1),
        (w.batch_job(3, {"moorage.dev/min-member": "2"}), 2, 1),
        (
            [workload("Deployment", "d", replicas=3, template=pod_spec(gpu=8), meta=minimum("3"))],
            0,
            3,
        ),
    ],
)
def test_minimums_and_stages_on_two_nodes(plan, job, placed, pending):
    outcome = plan(*gpu_nodes(2), *job)
    assert (len(outcome["placed"]), len(outcome["pending"])) == (placed, pending), outcome


def test_a_ray_replica_of_several_hosts_starts_whole(plan):
    outcome = plan(*gpu_nodes(3), *w.ray_cluster(2, minReplicas=1, numOfHosts=2))
    assert (len(outcome["placed"]), len(outcome["pending"])) == (3, 2)


def test_spark_pods_are_sized_as_spark_sizes_them(read):
    conf = {"spark.executor.pyspark.memory": "100"}
    pods = read(*w.spark(1, type="Python", sparkConf=conf)).pending_pods()
    assert [each.requests["memory"] >> 20 for each in pods] == [512 + 384, 1024 + 409 + 100]


def test_a_snapshot_leaves_out_sparks_settings(moorage, tmp_path):
    job = w.spark(1, sparkConf={"key": "hunter2"}, driver={"annotations": {"key": "hunter2"}})
    copy = tmp_path / "snapshot.json"
    assert moorage("snapshot", write(tmp_path / "in.yaml", node("n"), *job), "--to", copy).code == 0
    assert "SparkApplication" in copy.read_text() and "hunter2" not in copy.read_text()


def test_an_ordered_stateful_set_stops_at_its_first_pod_that_waits(plan):
    pending = plan(node("n", cpu=2), workload("StatefulSet", "s", replicas=4))["pending"]
    assert "Insufficient cpu" in pending["default/s-2"]
    assert pending["default/s-3"] == "it is not created until default/s-2 runs"


@pytest.mark.parametrize(
    ("spec", "placed"),
    [
        ({"hard": {"pods": 3}}, 2),
        ({"hard": {"limits.cpu": 2}}, 1),
        ({"hard": {"memory": "9Gi"}}, 0),
        ({"hard": {"pods": 1}, "scopes": ["BestEffort"]}, 3),
        ({"hard": {"pods": 2}, "scopes": ["NotTerminating"]}, 1),
        ({"hard": {"services": 0, "requests.nvidia.com/gpu": 0}}, 3),
    ],
)
def test_a_resource_quota_refuses_pods(plan, spec, placed):
    quota, job = manifest("ResourceQuota", "q", spec=spec), workload("Job", "j", parallelism=3)
    outcome = plan(node("n"), pod("old", nodeName="n"), quota, job)
    assert len(outcome["placed"]) == placed
    assert all("ResourceQuota default/q" in why for why in outcome["pending"].values())


@pytest.mark.parametrize(
    "job",
    [
        w.batch_job(2, {f"{KUEUE}required-topology": "rack"}),
        w.batch_job(2, meta={"annotations": {"kai.scheduler/topology-required-placement": "rack"}}),
        w.batch_job(2, {"moorage.dev/required-topology": "rack"}),
        w.pytorch_job(2, {f"{KUEUE}required-topology": "rack"}),
        w.pytorch_job(2, {"moorage.dev/required-topology": "rack"}),
        w.jobset(2, {f"{KUEUE}slice-required-topology": "rack"}),
        w.jobset(2, of_job={"annotations": {"kai.scheduler/topology-required-placement": "rack"}}),
        w.leader_worker_set(2, {f"{KUEUE}required-topology": "rack", f"{KUEUE}group-name": "g"}),
    ],
)
def test_a_required_topology_is_kept_whoever_states_it(plan, job):
    split = plan(*gpu_nodes(4), filler("a", "n0"), filler("b", "n2"), *job)
    assert not split["placed"]
    outcome = plan(*gpu_nodes(4), filler("a", "n0"), *job)
    assert not outcome["pending"] and {"n2", "n3"} <= {*outcome["placed"].values()}


def test_what_kueue_has_applied_is_not_applied_again(plan):
    said = {f"{KUEUE}required-topology": "rack", "kueue.x-k8s.io/workload": "w"}
    assert len(plan(*gpu_nodes(3), *w.batch_job(3, said))["placed"]) == 3


@pytest.mark.parametrize(
    "job",
    [
        w.pytorch_job(4, {f"{KUEUE}slice-required-topology": "rack", f"{KUEUE}slice-size": "2"}),
        w.pytorch_job(
            4, {f"{KUEUE}slice-required-topology-constraints": '[{"topology": "rack", "size": 2}]'}
        ),
        w.pytorch_job(
            4,
            meta={
                "annotations": {
                    "kai.scheduler/segment-size": "2",
                    "kai.scheduler/segment-topology-required-placement": "rack",
                }
            },
        ),
    ],
)
def test_each_slice_has_one_domain(plan, job):
    assert not plan(*gpu_nodes(6), filler("a", "n0"), filler("b", "n2"), *job)["placed"]
    placed = plan(*gpu_nodes(6), filler("a", "n0"), *job)["placed"]
    first, second, third, fourth = (
        int(placed[f"default/job-worker-{n}"][1]) // 2 for n in range(4)
    )
    assert first == second != third == fourth


def test_a_job_with_an_exclusive_topology_has_a_domain_to_itself(plan):
    said = {"annotations": {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}}
    outcome = plan(*gpu_nodes(9, 3), *w.jobset(2, replicas=2, of_job=said))
    assert not outcome["pending"]
    (first,), (second,) = racks(outcome, "workers-0", 3), racks(outcome, "workers-1", 3)
    assert first != second


def hyper_node(name, tier, kind, *selectors):
    members = [{"type": kind, "selector": each} for each in selectors]
    spec = {"tier": tier, "tierName": f"level-{tier}", "members": members}
    return manifest("HyperNode", name, "topology.volcano.sh/v1alpha1", spec=spec)


FABRIC = [
    hyper_node("a", 1, "Node", {"exactMatch": {"name": "n0"}}, {"exactMatch": {"name": "n1"}}),
    hyper_node("b", 1, "Node", {"regexMatch": {"pattern": "^n[23]$"}}),
    hyper_node("c", 1, "Node", {"labelMatch": {"matchLabels": {"rack": "r2"}}}),
    hyper_node("ab", 2, "HyperNode", {"exactMatch": {"name": "a"}}, {"exactMatch": {"name": "b"}}),
]


@pytest.mark.parametrize(
    ("workers", "topology", "starts"),
    [
        (2, {"highestTierAllowed": 1}, True),
        (3, {"highestTierAllowed": 1}, False),
        (4, {"highestTierName": "level-2"}, True),
        (5, {"highestTierAllowed": 7}, False),
        (5, {"mode": "soft", "highestTierAllowed": 1}, True),
    ],
)
def test_hyper_nodes_bound_a_job(plan, workers, topology, starts):
    outcome = plan(*gpu_nodes(6), *FABRIC, *w.volcano_job(workers, networkTopology=topology))
    assert bool(outcome["placed"]) is starts is (not outcome["pending"])
    assert len(racks(outcome)) == (starts and (workers + 1) // 2)


def test_partitions_start_whole_and_each_inside_its_tier(plan):
    policy = {"partitionSize": 2, "minPartitions": 1, "networkTopology": {"highestTierAllowed": 1}}
    job = w.volcano_job(6, task={"partitionPolicy": policy})
    outcome = plan(*gpu_nodes(6), *FABRIC, filler("a", "n0"), *job)
    assert racks(outcome, "worker") == {1, 2}
    assert list(outcome["pending"]) == ["default/job-worker-4", "default/job-worker-5"]


def annotated(name, said, **fields):
    return pod(name, meta={"annotations": said}, **fields)


@pytest.mark.parametrize(
    ("manifests", "field"),
    [
        ([annotated("p", {"gpu-fraction": "0.5"})], "gpu-fraction"),
        ([annotated("p", {"gpu-memory": "2000"})], "gpu-memory"),
        (w.volcano_job(1, networkTopology={"highestTierAllowed": 1}), "spec.networkTopology"),
        (w.batch_job(1, {"volcano.sh/numa-topology-policy": "restricted"}), "numa-topology-policy"),
        (w.pytorch_job(1, meta=minimum("some")), "moorage.dev/min-member"),
        ([workload("StatefulSet", "s", replicas=2, meta=minimum("2"))], "podManagementPolicy"),
        (
            w.pytorch_job(
                1, {"gang.scheduling.koordinator.sh/network-topology-spec": "MustGather"}
            ),
            "network-topology-spec",
        ),
    ],
)
def test_what_cannot_be_kept_is_named(plan, moorage, tmp_path, manifests, field):
    outcome = plan(*gpu_nodes(2), *manifests)
    assert not outcome["placed"] and field in next(iter(outcome["pending"].values()))
    assert field in moorage("explain", tmp_path / "in.yaml", "-o", "json").out


def test_koordinators_tied_gangs_start_together(plan):
    def member(name, gang, size):
        marks = {"name": gang, "min-available": size, "groups": '["default/a", "default/b"]'}
        said = {f"gang.scheduling.koordinator.sh/{key}": text for key, text in marks.items()}
        return annotated(name, said, gpu=8)

    pods = member("a0", "a", "1"), member("b0", "b", "2"), member("b1", "b", "2")
    assert [len(plan(*gpu_nodes(n), *pods)["placed"]) for n in (2, 3)] == [0, 3]


@pytest.mark.parametrize(
    "job",
    [
        w.volcano_job(2, queue="small"),
        w.pytorch_job(2, runPolicy={"schedulingPolicy": {"queue": "small"}}),
        w.ray_job(2, meta={"labels": {"volcano.sh/queue-name": "small"}}),
        w.train_job(2, meta={"labels": {"kai.scheduler/queue": "small"}}),
        w.spark(2, batchSchedulerOptions={"queue": "small"}),
        w.batch_job(2, meta={"labels": {"kai.scheduler/queue": "small"}} | minimum("2")),
    ],
)
def test_a_job_goes_to_the_queue_that_it_names(plan, job):
    tree = queues({"name": "small", "resources": {"max": {w.GPU: 8}}}, {"name": "default"})
    outcome = plan(*gpu_nodes(2), tree, *job)
    assert not outcome["placed"] and "root.small" in next(iter(outcome["pending"].values()))


@pytest.mark.parametrize(
    ("fields", "evicted"),
    [
        ({}, True),
        ({"labels": {"volcano.sh/preemptable": "false"}}, False),
        ({"labels": {"kai.scheduler/preemptibility": "non-preemptible"}}, False),
        ({"labels": {"quota.scheduling.koordinator.sh/preemptible": "false"}}, False),
        ({"labels": {"runai-gpu-group": "card"}}, False),
        ({"schedulerName": "kai-scheduler", "priority": 99}, True),
        ({"schedulerName": "kai-scheduler", "priority": 100}, False),
    ],
)
def test_a_do_not_evict_mark_stops_all_but_critical_pods(plan, fields, evicted):
    cluster = *gpu_nodes(1), filler("old", "n0", **fields)
    assert bool(plan(*cluster, pod("new", gpu=8, priority=10**9))["evicted"]) is evicted
    assert plan(*cluster, pod("new", gpu=8, priorityClassName="system-node-critical"))["evicted"]


def test_a_group_cannot_make_its_pods_critical(plan):
    critical = manifest("PriorityClass", "top", "scheduling.k8s.io/v1", value=2_000_000_000)
    kept = filler("old", "n0", labels={"volcano.sh/preemptable": "false"})
    job = w.volcano_job(1, priorityClassName="top")
    assert not plan(critical, *gpu_nodes(1), kept, *job)["evicted"]


@pytest.mark.parametrize(
    "plugins",
    [
        {"multiPoint": {"enabled": [{"name": "Coscheduling"}]}},
        {"queueSort": {"enabled": [{"name": "Coscheduling"}], "disabled": [{"name": "*"}]}},
        {
            "multiPoint": {
                "enabled": [{"name": "Coscheduling"}],
                "disabled": [{"name": "PrioritySort"}],
            }
        },
    ],
)
def test_a_configuration_may_name_coscheduling(plan, tmp_path, plugins):
    args = [{"name": "Coscheduling", "args": {"permitWaitingTimeSeconds": 10}}]
    settings = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "profiles": [{"plugins": plugins, "pluginConfig": args}],
    }
    pods = pod("low", cpu=4), pod("high", cpu=4, priority=1)
    outcome = plan(node("n"), *pods, flags=["--config", write(tmp_path / "c.yaml", settings)])
    assert list(outcome["placed"]) == ["default/high"]


# By file: how many pods it has, and how many may start together.
PUBLISHED = {
    "kai/subgroups-two-topologies": (6, 6),
    "kai/pytorchjob-elastic": (2, 1),
    "kueue/plain-pod-group": (2, 2),
    "kueue/leaderworkerset-topology": (6, 3),
    "kueue/jobset-slices": (8, 8),
    "volcano/job-partitions": (8, 4),
    "volcano/job-mpi": (3, 3),
    "workloads/mpijob-gpu": (3, 3),
    "workloads/leaderworkerset-vllm": (4, 2),
    "workloads/jobset-kubernetes-podgroup": (4, 4),
    "workloads/rayjob-volcano-queue": (3, 3),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_projects_own_example_starts_whole_or_not_at_all(plan, shared_data, name):
    def documents(name):
        return filter(None, yaml.safe_load_all((shared_data / f"batch/{name}.yaml").read_text()))

    size, unit = PUBLISHED[name]
    domains = (
        "topology.test/rack-domain",
        "topology.test/zone-domain",
        "cloud.provider.com/topology-rack",
    )
    amounts = {"cpu": 128, "memory": "2Ti", "ephemeral-storage": "1Ti", "gpu": 16}
    given = [each for each in documents(name) if each["kind"] != "Queue" or "ray" in name]
    given += [*documents("volcano/hypernodes"), HIGH | {"metadata": {"name": "high-priority"}}]
    for slots in (size - 1, size):
        nodes = [
            node(
                f"node-{n}",
                labels=dict.fromkeys(domains, "one"),
                pods=1 + 3 * (size == 8),
                **amounts,
            )
            for n in range(slots // 4 if size == 8 else slots)
        ]
        outcome = plan(*nodes, *given)
        assert len(outcome["placed"]) == slots // unit * unit, outcome
        assert len(outcome["placed"]) + len(outcome["pending"]) == size


@pytest.mark.parametrize("kind", ["RayCluster", "SparkApplication", "LeaderWorkerSet"])
def test_a_pod_whose_name_is_taken_gets_another(plan, kind):
    taken = [pod(name, nodeName="n0") for name in ("job-head", "job-driver", "job-0")]
    assert len(plan(*gpu_nodes(2), node("spare"), *taken, *BUILDERS[kind](2))["placed"]) == 3


def test_a_dump_without_a_groups_priority_class_gets_a_warning(plan):
    (warning,) = plan(*gpu_nodes(1), *w.volcano_job(1, priorityClassName="high"))["warnings"]
    assert warning.startswith("high: no such PriorityClass")


def test_the_waiting_line_has_one_entry_for_a_job_with_later_pods(moorage, tmp_path):
    path = write(tmp_path / "in.yaml", *gpu_nodes(1), *w.spark(2))
    assert [job["job"] for job in moorage("queue", path, "-o", "json").json["jobs"]] == [
        "default/job"
    ]


@pytest.mark.parametrize("kind", ["RayJob", "TrainJob", "SparkApplication", "LeaderWorkerSet"])
def test_a_workload_that_has_its_pods_gets_no_more(read, moorage, tmp_path, kind):
    job = BUILDERS[kind](2)
    dump = read(*gpu_nodes(2), *job)
    made = [
        {"apiVersion": obj.API_VERSION, "kind": obj.KIND} | msgspec.to_builtins(obj)
        for each in dump.kinds
        for obj in dump.of(each).values()
    ]
    cluster, again = write(tmp_path / "all.yaml", *made), write(tmp_path / "job.yaml", *job)
    for flags in ((), ("--add", again)):
        outcome = moorage("plan", cluster, *flags, "-o", "json").json
        assert {*outcome["placed"], *outcome["pending"]} == dump.of(Pod).keys()
        assert not outcome["warnings"]


@pytest.mark.parametrize(
    ("name", "slots", "placed", "reason"),
    [
        ("kai/gpu-fraction", 9, 0, "gpu-fraction"),
        ("kai/nested-subgroups", 9, 0, "has 3 of the 6 pods"),
        ("workloads/jobset-in-order", 4, 1, "needs 4 pods at once"),
        ("workloads/jobset-in-order", 5, 5, ""),
    ],
)
def test_examples_that_wait_say_why(moorage, tmp_path, shared_data, name, slots, placed, reason):
    cluster = write(tmp_path / "node.yaml", node("n", pods=slots))
    outcome = moorage("plan", cluster, shared_data / f"batch/{name}.yaml", "-o", "json").json
    assert len(outcome["placed"]) == placed
    assert all(reason in each for each in outcome["pending"].values())


def test_jobs_that_have_no_pods_yet_take_turns_by_their_own_age(plan):
    (new,) = w.volcano_job(1, meta={"name": "new", "creationTimestamp": "2026-01-02T00:00:00Z"})
    (old,) = w.volcano_job(1, meta={"name": "old", "creationTimestamp": "2026-01-01T00:00:00Z"})
    assert "default/old-worker-0" in plan(*gpu_nodes(1), new, old)["placed"]


def of_kai(value):
    return {"annotations": {"kai.scheduler/batch-min-member": value}}


@pytest.mark.parametrize(
    ("fields", "placed"),
    [({"meta": of_kai("1")}, 1), ({"meta": of_kai("2")}, 0), ({"of_job": of_kai("2")}, 3)],
)
def test_kais_minimum_counts_a_jobsets_jobs_or_one_jobs_pods(plan, fields, placed):
    assert len(plan(*gpu_nodes(2), *w.jobset(3, **fields))["placed"]) == placed


@pytest.mark.parametrize(("least", "placed"), [(1, 2), (2, 0)])
def test_spark_with_dynamic_allocation_needs_room_only_for_its_fewest(plan, least, placed):
    job = w.spark(3, dynamicAllocation={"enabled": True, "minExecutors": least})
    assert len(plan(*gpu_nodes(1), *job)["placed"]) == placed


def test_a_sub_group_policy_with_no_keys_makes_one_sub_group(plan):
    policy = {"name": "p", "subGroupSize": 2, "minSubGroups": 1, "labelSelector": {}}
    spec = {"minMember": 1, "subGroupPolicy": [policy]}
    group = manifest("PodGroup", "g", "scheduling.volcano.sh/v1beta1", spec=spec)
    meta = {"annotations": {"scheduling.k8s.io/group-name": "g"}}
    pods = [pod(f"p{n}", gpu=8, meta=meta) for n in range(2)]
    assert [len(plan(*gpu_nodes(n), group, *pods)["placed"]) for n in (1, 2)] == [0, 2]


def test_an_absurd_workload_in_a_cluster_stops_no_plan(plan):
    job = w.pytorch_job(2**31 - 1, meta={"resourceVersion": "1", "uid": "u"})
    outcome = plan(*gpu_nodes(1), *job, pod("other"))
    assert list(outcome["placed"]) == ["default/other"] and "500,000" in outcome["warnings"][0]
