import pytest

from tests.support.manifests import gang, manifest, node, pod, pod_spec, queues, workload, write

IN_QUEUE = {"queue": "root.a", "applicationId": "a"}


def owned_by(kind, name="owner"):
    return {"ownerReferences": [{"kind": kind, "name": name, "controller": True}]}


def replica(name):
    owner = owned_by("ReplicaSet", "web-7d9c")
    return pod(f"web-7d9c-{name}", nodeName="n", labels={"app": "web"}, meta=owner)


def limited(vcore):
    return queues({"name": "a", "resources": {"max": {"vcore": vcore}}})


def test_new_manifests_show_who_starts_waits_and_is_evicted(plan, tmp_path):
    more = write(tmp_path / "more.yaml", pod("urgent", cpu=4, priority=9))
    cluster = node("n"), pod("running", nodeName="n"), pod("next"), pod("huge", cpu=9)
    difference = plan(*cluster, flags=["--add", more])["difference"]
    assert difference["starts"] == {"default/urgent": "n"}
    assert list(difference["waits"]) == ["default/next"]
    assert list(difference["evicted"]) == ["default/running"]


def test_scaling_a_deployment_adds_only_the_missing_replicas(plan, tmp_path):
    more = write(tmp_path / "more.yaml", workload("Deployment", "web", replicas=3))
    result = plan(node("n"), workload("Deployment", "web"), replica("x"), flags=["--add", more])
    assert list(result["difference"]["starts"]) == ["default/web-0", "default/web-1"]


@pytest.mark.parametrize("dump_has_deployment", [True, False])
@pytest.mark.parametrize(
    ("changed", "starts", "waits"),
    [
        ({"replicas": 3, "template": pod_spec(cpu="1000m")}, 0, 0),
        ({"replicas": 3, "template": pod_spec(cpu=2)}, 2, 1),
        ({"template": pod_spec(cpu=2)}, 2, 1),
        ({"replicas": 3, "template": pod_spec(nodeSelector={"a": "b"})}, 0, 3),
        ({"replicas": 1, "template": pod_spec(cpu=4)}, 1, 0),
    ],
)
def test_a_new_template_is_rolled_out(plan, tmp_path, dump_has_deployment, changed, starts, waits):
    more = write(tmp_path / "more.yaml", workload("Deployment", "web", **changed))
    old = [workload("Deployment", "web", replicas=3)] * dump_has_deployment
    difference = plan(node("n"), *old, *map(replica, "xyz"), flags=["--add", more])["difference"]
    assert (len(difference["starts"]), len(difference["waits"])) == (starts, waits)


def test_scaling_down_makes_room(plan, tmp_path):
    more = write(tmp_path / "more.yaml", workload("Deployment", "web", replicas=1))
    result = plan(node("n"), *map(replica, "xyz"), pod("next", cpu=3), flags=["--add", more])
    assert result["difference"]["starts"] == {"default/next": "n"}
    assert result["warnings"] == ["Deployment default/web: scaling down deletes 2 of its pods"]


@pytest.mark.parametrize(("least", "warned"), [(1, False), (2, True)])
def test_a_budget_that_would_block_a_drain_is_named(plan, least, warned):
    spec = {"minAvailable": least, "selector": {"matchLabels": {"app": "web"}}}
    budget = manifest("PodDisruptionBudget", "web", "policy/v1", spec=spec)
    result = plan(node("n"), node("m"), budget, *map(replica, "xy"), flags=["--drain", "n"])
    assert any("a real drain of n would wait" in each for each in result["warnings"]) == warned


@pytest.mark.parametrize("which", ["old", "pool=old"])
def test_a_drain_moves_what_has_a_controller(plan, which):
    result = plan(
        node("old", labels={"pool": "old"}),
        node("other"),
        pod("replica", nodeName="old", meta=owned_by("ReplicaSet")),
        pod("daemon", nodeName="old", meta=owned_by("DaemonSet")),
        pod("bare", nodeName="old"),
        flags=["--drain", which],
    )
    assert result["placed"] == {"default/replica": "other"}
    assert list(result["evicted"]) == ["default/bare"]
    assert result["difference"]["drained"] == {"default/replica": "old", "default/bare": "old"}


def test_new_nodes_come_with_their_daemons_and_spare_victims(plan):
    result = plan(
        node("n"),
        pod("daemon", nodeName="n", priority=99, meta=owned_by("DaemonSet")),
        pod("victim", cpu=3, nodeName="n"),
        pod("urgent", cpu=3, priority=9),
        pod("whole", cpu=4),
        flags=["--add-nodes", "n:2"],
    )
    assert result["placed"]["default/urgent"] in ("n-new-1", "n-new-2")
    assert list(result["pending"]) == ["default/whole"]
    assert result["difference"]["spared"] == ["default/victim"]


def test_other_queues_show_the_use_before_and_after(moorage, tmp_path):
    cluster = write(
        tmp_path / "in.yaml", node("n"), limited(1), *(pod(n, labels=IN_QUEUE) for n in "ab")
    )
    args = "plan", cluster, "--try-queues", write(tmp_path / "queues.yaml", limited(2))
    result = moorage(*args, "-o", "json").json
    assert result["difference"]["starts"] == {"default/b": "n"}
    assert result["difference"]["baseline_queues"]["root.a"]["used"]["cpu"] == "1"
    assert "1 -> 2" in moorage(*args).out


def test_another_configuration(plan, tmp_path):
    config = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "profiles": [{"plugins": {"multiPoint": {"disabled": [{"name": "NodeAffinity"}]}}}],
    }
    flags = ["--try-config", write(tmp_path / "config.yaml", config)]
    result = plan(node("n"), pod("p", nodeSelector={"a": "b"}), flags=flags)
    assert result["difference"]["starts"] == {"default/p": "n"}


ONE_PER_HOST = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {
                "topologyKey": "kubernetes.io/hostname",
                "labelSelector": {"matchLabels": {"app": "g"}},
            }
        ]
    }
}
TASK_GROUP = {
    "yunikorn.apache.org/task-groups": '[{"name": "w", "minMember": 4, "minResource": {"cpu": 1}}]',
    "yunikorn.apache.org/task-group-name": "w",
}


@pytest.mark.parametrize(
    ("sample", "others", "count"),
    [
        ([pod("running")], [], 29),
        ([pod("p", cpu=3, priority=9)], [], 9),
        ([pod("p", cpu=11)], [], 0),
        ([workload("Job", "j", parallelism=4, template=pod_spec())], [], 7),
        ([pod("small"), pod("large", cpu=6)], [], 3),
        (gang("g", 4), [], 7),
        (gang("g", 2, labels={"app": "g"}, affinity=ONE_PER_HOST), [], 1),
        ([pod("p", meta={"annotations": TASK_GROUP})], [], 7),
        ([pod("p", labels=IN_QUEUE)], [limited(5)], 5),
    ],
)
def test_how_many_more_would_fit(plan, tmp_path, sample, others, count):
    cluster = [*(node(name, cpu=10) for name in "abc"), pod("running", nodeName="a"), *others]
    result = plan(*cluster, flags=["--how-many", write(tmp_path / "sample.yaml", *sample)])
    assert result["fits"]["count"] == count
    assert result["fits"]["reason"] and "preemptionPolicy" not in result["fits"]["reason"]
    assert (result["placed"], result["pending"], result["evicted"]) == ({}, {}, {})


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ([], 0),
        (["--fail-on", "pending"], 1),
        (["--fail-on", "evicted"], 0),
        (["--fail-on", "pending", "--drain", "n"], 0),
        (["--fail-on", "pending", "--fail-on", "evicted", "--drain", "n"], 1),
        (["--fail-on", "pending,evicted", "--drain", "n"], 1),
    ],
)
def test_a_ci_job_fails_only_on_what_it_asks_about(moorage, tmp_path, flags, code):
    path = write(tmp_path / "in.yaml", node("n"), pod("huge", cpu=9), pod("bare", nodeName="n"))
    result = moorage("plan", path, *flags, "-o", "json")
    assert (result.code, list(result.json["pending"])) == (code, ["default/huge"])
