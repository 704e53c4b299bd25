"""Dumps of clusters that run Volcano, KAI or Kueue, planned with no flags."""

import json
from collections import Counter
from pathlib import Path

import pytest
import yaml

from tests.support.manifests import manifest, node, pod, pod_spec, queues, workload, write
from tests.support.queue_objects import (
    GPU,
    KUEUE,
    admitted_marks,
    cluster_queue,
    cohort,
    flavor,
    kai_queue,
    kueue_workload,
    pods,
    resource_groups,
    volcano_config,
    volcano_queue,
)

NODES = [node(f"n{n}", cpu=64, gpu=8, labels={"pool": "ab"[n // 2]}) for n in range(4)]
FULL = [f"n{n // 2}" for n in range(8)]
ANY = flavor("any")


def started(result):
    return Counter(key.partition("/")[2].rpartition("-")[0] for key in result["placed"])


def why(result):
    return " ".join(dict.fromkeys(result["pending"].values()))


CAPPED = {
    "volcano": [volcano_queue("a", capability={GPU: 8, "cpu": 0})],
    "kai": [kai_queue("top", -1), kai_queue("a", 0, 8, parentQueue="top")],
    "kueue": [ANY, *cluster_queue("a", {"any": 8})],
}
SCHEDULERS = {"volcano": "volcano", "kai": "kai-scheduler", "kueue": "default-scheduler"}


@pytest.mark.parametrize("project", CAPPED)
def test_a_cap_holds_counts_running_pods_and_survives_a_snapshot(project, plan, moorage, tmp_path):
    running = pods(project, "a", 1, "old", ["n0"], schedulerName=SCHEDULERS[project])
    waiting = pods(project, "a", 8, schedulerName="moorage")
    result = plan(
        *NODES, *CAPPED[project], *running, *waiting, *pods(project, "gone", 1), pod("web-0")
    )
    assert started(result) == {"a": 1, "web": 1} and result["warnings"] == []
    assert "maximum of 8" in why(result) and "gone does not exist" in why(result)
    assert project in result["queue_source"].lower()
    assert [use["used"][GPU] for path, use in result["queues"].items() if path[-2:] == ".a"] == [
        "8"
    ]
    assert moorage("snapshot", tmp_path / "in.yaml", "--to", tmp_path / "s.json").code == 0
    assert moorage("plan", tmp_path / "s.json", "-o", "json").json == result
    fates = moorage("explain", tmp_path / "s.json", "-o", "json").json["why"]
    assert fates["default/a-7"]["cause"]["kind"] == "quota"


def reclaiming(reclaims):
    return {"cohortName": "c", "preemption": {"reclaimWithinCohort": reclaims}}


def kueue_pair(reclaims, **other):
    own = cluster_queue("a", {"any": 8}, **reclaiming(reclaims))
    return [ANY, *own, *cluster_queue("b", {"any": 24}, **{"cohortName": "c"} | other)]


DESERVING = [volcano_queue("a", deserved={GPU: 8}), volcano_queue("b")]


@pytest.mark.parametrize(
    "project, objects, evicted",
    [
        ("volcano", DESERVING, 2),
        ("volcano", [*DESERVING, volcano_config("allocate, reclaim", "capacity")], 2),
        ("volcano", [*DESERVING, volcano_config("enqueue, allocate", "capacity")], 0),
        ("volcano", [*DESERVING, volcano_config("allocate, reclaim", "proportion")], 0),
        ("volcano", [DESERVING[0], volcano_queue("b", reclaimable=False)], 0),
        ("volcano", [DESERVING[0], volcano_queue("b", deserved={GPU: 28}, priority=9)], 1),
        ("kai", [kai_queue("a", 8), kai_queue("b")], 2),
        ("kai", [kai_queue("a", 8), kai_queue("b", -1)], 0),
        ("kueue", kueue_pair("Any"), 2),
        ("kueue", kueue_pair("LowerPriority"), 0),
        ("kueue", kueue_pair("Never"), 0),
        ("kueue", kueue_pair("Any", cohortName="other"), 0),
    ],
)
def test_a_full_cluster_reclaims_as_the_project_would(project, objects, evicted, plan):
    running = pods(project, "b", 8, on=FULL, priority=5)
    result = plan(*NODES, *objects, *running, *pods(project, "a", 4))
    assert (len(result["evicted"]), len(result["placed"])) == (evicted, evicted)


def test_a_snapshot_keeps_volcanos_actions_and_not_its_plugins_arguments(plan, moorage, tmp_path):
    config = volcano_config("allocate", "capacity", "{name: extender, arguments: {url: secret}}")
    result = plan(
        *NODES, *DESERVING, config, *pods("volcano", "b", 8, on=FULL), *pods("volcano", "a", 1)
    )
    moorage("snapshot", tmp_path / "in.yaml", "--to", snapshot := tmp_path / "s.json")
    assert "secret" not in snapshot.read_text() and not result["evicted"]
    assert moorage("plan", snapshot, "-o", "json").json == result


def test_volcano_keeps_a_guarantee_idle_and_shares_the_rest_by_weight(plan):
    objects = volcano_queue("idle", guarantee={"resource": {GPU: 16}}), volcano_queue("a", weight=3)
    waiting = [*pods("volcano", "a", 16, gpu=1), *pods("volcano", "b", 16, gpu=1)]
    assert started(plan(*NODES, *objects, volcano_queue("b"), *waiting)) == {"a": 12, "b": 4}


def test_volcanos_own_pods_go_to_default_or_to_their_namespaces_queue(plan):
    named = {"annotations": {"scheduling.volcano.sh/queue-name": "a"}}
    own = [
        pod(f"{space}-{n}", gpu=4, schedulerName="volcano", meta={"namespace": space})
        for space in ("default", "team")
        for n in range(3)
    ]
    objects = volcano_queue("default", capability={GPU: 4}), *CAPPED["volcano"]
    result = plan(*NODES, *objects, manifest("Namespace", "team", meta=named), *own)
    assert started(result) == {"default": 1, "team": 2}


def test_volcanos_node_groups_confine_a_queue_and_those_below_it(plan):
    nodes = [node(f"n{n}", gpu=8, labels={"volcano.sh/nodegroup-name": f"g{n}"}) for n in range(3)]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": ["g1"]}
    top = volcano_queue("top", affinity={"nodeGroupAffinity": required})
    result = plan(*nodes, top, volcano_queue("a", parent="top"), *pods("volcano", "a", 3))
    assert list(result["placed"].values()) == ["n1", "n1"] and "node group g1" in why(result)


def test_kais_non_preemptible_work_stays_within_quota(plan):
    kai = {"schedulerName": "kai-scheduler"}
    waiting = [*pods("kai", "a", 4, "serve", priority=125, **kai), *pods("kai", "a", 4, **kai)]
    result = plan(*NODES, kai_queue("a", 8), *waiting)
    assert started(result) == {"serve": 2, "a": 4} and "non-preemptible" in why(result)


def test_kais_units_and_its_omitted_limit(plan):
    limits = {"cpu": {"limit": 2500}, "memory": {"limit": 1000}}
    result = plan(*NODES, kai_queue("a", resources=limits), *pods("kai", "a", 3, gpu=0))
    assert started(result) == {"a": 2} and result["queues"]["root.a"]["max"]["memory"] == "1G"
    result = plan(*NODES, kai_queue("a", resources={}), *pods("kai", "a", 1, gpu=0))
    assert not result["placed"] and "spec.resources.cpu.limit" in result["warnings"][0]


@pytest.mark.parametrize("queue, count", [("a", 10), ("b", 21)])
def test_kueues_lending_limit(queue, count, plan):
    lending = cluster_queue("b", {"any": {"nominalQuota": 12, "lendingLimit": 1}}, cohortName="c")
    objects = ANY, *cluster_queue("a", {"any": 9}, cohortName="c"), *lending
    assert started(plan(*NODES, *objects, *pods("kueue", queue, 30, gpu=1))) == {queue: count}


def test_a_cohort_adds_its_own_quota_and_a_borrowing_limit_bounds_a_member(plan):
    cohorts = cohort("top", resourceGroups=resource_groups(any=20)), cohort("a", parentName="top")
    limited = cluster_queue("a", {"any": {"nominalQuota": 4, "borrowingLimit": 4}}, cohortName="a")
    objects = ANY, *cohorts, *limited, *cluster_queue("b", {"any": 0}, cohortName="top")
    result = plan(*NODES, *objects, *pods("kueue", "a", 8), *pods("kueue", "b", 8))
    assert started(result) == {"a": 2, "b": 4}


@pytest.mark.parametrize("when, first", [("MayStopSearch", "n0 n1"), ("TryNextFlavor", "n2 n3")])
def test_flavours_are_tried_in_order_each_on_its_own_nodes(when, first, plan):
    own = cluster_queue(
        "a", {"x": 0, "y": 8}, cohortName="c", flavorFungibility={"whenCanBorrow": when}
    )
    objects = flavor("x", pool="a"), flavor("y", pool="b"), *own
    result = plan(
        *NODES, *objects, *cluster_queue("b", {"x": 4}, cohortName="c"), *pods("kueue", "a", 5)
    )
    assert result["placed"]["default/a-0"] in first
    assert Counter(on in "n0 n1" for on in result["placed"].values()) == {True: 1, False: 2}


@pytest.mark.parametrize(
    "size, least, placed", [(2, None, 2), (4, None, 0), (4, "2", 2), (4, "3", 0)]
)
def test_a_job_in_a_local_queue_starts_whole_or_with_its_stated_minimum(size, least, placed, plan):
    said = {f"{KUEUE}job-min-parallelism": least} if least else {}
    meta = {"labels": {f"{KUEUE}queue-name": "a"}, "annotations": said}
    job = workload("Job", "x", meta=meta, template=pod_spec(gpu=4), parallelism=size)
    result = plan(*NODES, *CAPPED["kueue"], job)
    assert len(result["placed"]) == placed and (placed == size or "maximum of 8" in why(result))


def test_a_queue_object_takes_our_properties_and_its_typos_are_pointed_out(plan):
    said = {"moorage.dev/weight": "3", "moorage.dev/min-runtime": "1h"}
    objects = volcano_queue("a", {"annotations": said}), volcano_queue("b", capabilty={GPU: 1})
    waiting = [*pods("volcano", "a", 32, gpu=1), *pods("volcano", "b", 32, gpu=1)]
    result = plan(*NODES, *objects, *waiting)
    assert started(result) == {"a": 24, "b": 8}
    meant = [each.rpartition("did you mean ")[2] for each in result["warnings"]]
    assert meant == ["capability?", "moorage.dev/min-run-time?"]


def others(name, gpus=8, **spec):
    return [ANY, *cluster_queue("fine", {"any": 8}), *cluster_queue(name, {"any": gpus}, **spec)]


@pytest.mark.parametrize(
    "project, objects, said",
    [
        ("volcano", [volcano_queue("a", capability={GPU: "lots"})], "spec.capability"),
        ("volcano", [volcano_queue("a", parent="gone")], "spec.parent: gone does not exist"),
        ("volcano", [volcano_queue("a", parent="b"), volcano_queue("b", parent="a")], "ancestors"),
        ("volcano", [volcano_queue("a", status={"state": "Closed"})], "Closed"),
        ("volcano", [volcano_queue("a"), volcano_queue("b", parent="a")], "only to leaves"),
        ("kai", [kai_queue("a", -2)], "spec.resources.gpu.quota"),
        ("kai", [kai_queue("a", parentQueue="b"), kai_queue("b", parentQueue="c")], "parentQueue"),
        ("kueue", others("a", -1), "is negative"),
        ("kueue", others("a", namespaceSelector=None), "namespaceSelector is absent"),
        ("kueue", others("a", namespaceSelector={"matchLabels": {"x": "y"}}), "does not match"),
        ("kueue", others("a", stopPolicy="Hold"), "stopPolicy"),
        ("kueue", others("a", admissionChecks=["provisioning"]), "admissionChecks"),
        ("kueue", others("a", resourceGroups=resource_groups(gone=8)), "gone does not exist"),
        ("kueue", others("a", resourceGroups=[]), "no quota of cpu"),
        ("kueue", [*others("a", cohortName="c"), cohort("c", parentName="c")], "ancestors"),
    ],
)
def test_a_queue_that_cannot_be_used_says_why_and_harms_no_other(project, objects, said, plan):
    fine = {"volcano": [volcano_queue("fine")], "kai": [kai_queue("fine")], "kueue": []}[project]
    result = plan(*NODES, *objects, *fine, *pods(project, "a", 1), *pods(project, "fine", 1))
    assert started(result) == {"fine": 1} and said in why(result)


def document(gpus):
    return queues({"name": "a", "resources": {"max": {GPU: gpus}}}, {"name": "default"})


def test_two_sources_that_disagree_are_an_error_until_one_is_chosen(moorage, plan, tmp_path):
    rest = *NODES, *CAPPED["volcano"], *pods("volcano", "a", 8)
    assert "yunikorn-configs" in plan(document(8), *rest)["queue_source"]
    result = moorage("plan", write(tmp_path / "in.yaml", document(16), *rest))
    assert result.code == 2 and "disagree: queue a has a maximum of 16" in result.err
    assert "disagree" in moorage("validate", tmp_path / "in.yaml").err
    for source, count in (("volcano", 2), ("yunikorn", 4)):
        assert len(plan(document(16), *rest, flags=["--queue-source", source])["placed"]) == count
    result = plan(*rest, flags=["--queues", write(tmp_path / "q.yaml", document(16))])
    assert len(result["placed"]) == 4 and "Only --queues is in force" in result["warnings"][0]
    assert moorage("plan", write(tmp_path / "in.yaml", kai_queue("b", 4), *rest)).code == 2
    both = "--queues", tmp_path / "q.yaml", "--queue-source", "volcano"
    assert "give one" in moorage("plan", tmp_path / "in.yaml", *both).err
    assert "Volcano" in plan(kai_queue("default-queue"), *rest)["queue_source"]


def admitted(job, count, **spec):
    return [pod(f"{job}-{n}", gpu=8, meta=admitted_marks(job), **spec) for n in range(count)]


@pytest.mark.parametrize("other", [[], [document(8)], CAPPED["volcano"]])
def test_what_kueue_admits_is_under_no_second_quota_and_keeps_to_its_count(other, plan):
    objects = *NODES, *CAPPED["kueue"], *other
    result = plan(*objects, kueue_workload("x", "a", 4, admitted=3), *admitted("x", 4))
    assert started(result) == {"x": 3} and "with 3 pod(s) of main" in why(result)
    assert result["queues"]["root.@admitted@" if other else "root.a"]["used"][GPU] == "24"
    assert not plan(*objects, kueue_workload("x", "a", 5, admitted=5), *admitted("x", 5))["placed"]


def test_kueues_marks_alone_do_not_lift_another_sources_quota(plan):
    forged = admitted("x", 3, schedulerName="volcano")
    result = plan(*NODES, volcano_queue("default", capability={GPU: 8}), *forged)
    assert not result["placed"] and "over quota" in why(result)


def test_admitted_jobs_evict_nobody_and_other_pods_preempt_them_as_ever(plan):
    running = [kueue_workload("low", "a", 1, admitted=1), *admitted("low", 1, nodeName="n0")]
    objects = NODES[0], *CAPPED["kueue"], *running
    urgent = kueue_workload("x", "a", 1, admitted=1), *admitted("x", 1, priority=9)
    assert not plan(*objects, *urgent)["evicted"]
    assert list(plan(*objects, pod("web", gpu=8, priority=9))["evicted"]) == ["default/low-0"]


def test_a_job_that_kueue_holds_is_explained_in_kueues_words(moorage, plan, tmp_path):
    said = "insufficient unused quota for nvidia.com/gpu in flavor any, 8 more needed"
    gates = [{"name": f"{KUEUE}admission"}]
    gated = pod("g", labels={f"{KUEUE}pod-group-name": "job-g-1a2b3"}, schedulingGates=gates)
    held = kueue_workload("x", "a", 2, why=said), kueue_workload("g", "a", 1, why=said)
    result = plan(*NODES, *CAPPED["kueue"], *held, gated)
    assert said in result["pending"]["default/g"]
    assert [said in each for each in result["warnings"]] == [True]
    assert moorage("snapshot", tmp_path / "in.yaml", "--to", tmp_path / "s.json").code == 0
    for job in ("default/x", "x", "default/job-x-1a2b3"):
        answer = moorage("explain", tmp_path / "s.json", "--job", job, "-o", "json").json
        assert said in answer["why"]["default/x"]["cause"]["message"]
    assert said in " ".join(moorage("explain", tmp_path / "in.yaml", "--job", "x").out.split())
    fates = moorage("explain", tmp_path / "in.yaml", "-o", "json").json["why"]
    assert fates.keys() == {"default/x", "default/g"} and not fates["default/g"]["remedies"]
    line = moorage("queue", tmp_path / "in.yaml", "-o", "json").json["jobs"]
    assert [(job["position"], job["job"], job["pods"], job["expected_start"]) for job in line] == [
        (1, "default/g", 1, None),
        (2, "default/x", 2, None),
    ]
    assert said in line[1]["reason"]


def test_validate_names_the_faulty_object(moorage, tmp_path):
    result = moorage("validate", write(tmp_path / "q.yaml", kai_queue("a", -2)), "-o", "json")
    assert (
        not result.json["valid"] and "Queue a: spec.resources.gpu.quota" in result.json["errors"][0]
    )


CASES = Path(__file__).parents[1] / "cases" / "queues"


def test_a_volcano_gang_is_held_by_its_queue_in_either_source(moorage):
    for flags in ([], ["--queues", CASES / "q-two.yaml"]):
        result = moorage("plan", CASES / "vcqueue.json", *flags, "-o", "json").json
        assert not result["placed"] and "root.small has a maximum of 8" in why(result)


def test_devices_taken_through_claims_count(moorage, plan, tmp_path):
    result = moorage(
        "plan", CASES / "dra.yaml", "--queues", CASES / "q-dra.yaml", "-o", "json"
    ).json
    assert len(result["placed"]) == 1 and result["queues"]["root.small"]["used"][GPU] == "1"
    *cluster, template, job = yaml.safe_load_all((CASES / "dra.yaml").read_text())
    shared = manifest("ResourceClaim", "one", template["apiVersion"], spec=template["spec"]["spec"])
    job["spec"]["template"]["spec"]["resourceClaims"] = [
        {"name": "gpu", "resourceClaimName": "one"}
    ]
    result = plan(*cluster, shared, job, queues({"name": "small", "resources": {"max": {GPU: 1}}}))
    assert len(result["placed"]) == 3 and result["queues"]["root.small"]["used"][GPU] == "1"


@pytest.mark.parametrize("key", ["yunikornDefaults", "configuration"])
def test_yunikorns_helm_values_serve_as_queues(key, moorage, plan, tmp_path):
    sort = {"application.sort.policy": "stateaware"}
    data = queues({"name": "a", "resources": {"max": {GPU: 8}}, "properties": sort})["data"]
    given = data | {"service.enableConfigHotRefresh": True}
    values = {"replicaCount": 1, key: data["queues.yaml"] if key == "configuration" else given}
    path = write(tmp_path / "values.yaml", values)
    result = plan(*NODES, *pods("volcano", "a", 4), flags=["--queues", path])
    assert len(result["placed"]) == 2 and "stateaware is taken for fifo" in result["warnings"][0]
    assert moorage("validate", path).code == 0


@pytest.mark.parametrize(
    "file, label, queue, placed",
    [
        ("kueue/v1beta1-single-queue.yaml", "kueue", "user-queue", 9),
        ("kueue/admission-fair-sharing.yaml", "kueue", "lq-a", 9),
        ("kueue/topology-gpu-queues.yaml", "kueue", "tas-user-queue", 100),
        ("kueue/shared-quota.yaml", "kueue", "team-queue", "cpu_credits"),
        ("kueue/lending-limit.yaml", "kueue", "team-a-cq", 10),
        ("kueue/two-flavours-borrowing.yaml", "kueue", "team-a-cq", 15),
        ("kueue/cohort-tree.yaml", "kueue", "my-cluster-queue", "namespaceSelector"),
        ("kai/limited-queue.yaml", "kai", "test", 110),
        ("kai/time-based-queues.yaml", "kai", "team-a", 110),
        ("volcano/queue-tree.yaml", "volcano", "subchild-queue-a2", 110),
        ("volcano/queues-hierarchy-annotations.yaml", "volcano", "root-eng-dev", 110),
    ],
)
def test_the_projects_own_examples(file, label, queue, placed, shared_data, plan):
    objects = list(filter(None, yaml.safe_load_all((shared_data / "batch" / file).read_text())))
    pool = {"cloud.provider.com/node-group": "tas-group"}
    nodes = [
        node(each, cpu=200, gpu=8, labels=pool | {"cpu-arch": each}) for each in ("arm", "x86")
    ]
    if label == "kueue" and "LocalQueue" not in json.dumps(objects):
        objects += flavor("default-flavor"), cluster_queue(queue, {})[1]
    result = plan(*nodes, *objects, *pods(label, queue, 110, "p", gpu=0))
    assert started(result)["p"] == placed or (placed in why(result) and not result["placed"])


def test_a_guarantee_reclaims_devices_that_were_taken_through_claims(plan):
    *cluster, template, _ = yaml.safe_load_all((CASES / "dra.yaml").read_text())

    def claim(name, device):
        result = {"request": "gpu", "driver": "gpu.nvidia.com", "pool": "n1", "device": device}
        users = [{"resource": "pods", "name": name, "uid": name}]
        status = {"allocation": {"devices": {"results": [result]}}, "reservedFor": users}
        owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": name, "controller": True}
        meta, spec = {"ownerReferences": [owner]}, template["spec"]["spec"]
        return manifest(
            "ResourceClaim", name, template["apiVersion"], meta=meta, spec=spec, status=status
        )

    def holder(name):
        claims = [{"name": "gpu", "resourceClaimName": name}]
        return pod(
            name,
            meta={"uid": name},
            labels={"queue": "root.team.b"},
            nodeName="n1",
            resourceClaims=claims,
        )

    claims = [{"name": "gpu", "resourceClaimTemplateName": "one-gpu"}]
    inner = [{"name": "a", "resources": {"guaranteed": {GPU: 1}}}, {"name": "b"}]
    tree = queues({"name": "team", "resources": {"max": {GPU: 2}}, "queues": inner})
    running = [each for n in range(2) for each in (claim(f"b{n}", f"gpu-{n}"), holder(f"b{n}"))]
    asker = pod("a", labels={"queue": "root.team.a"}, resourceClaims=claims)
    result = plan(*cluster, template, tree, *running, asker)
    assert (len(result["evicted"]), list(result["placed"])) == (1, ["default/a"])
