import json

import msgspec
import pytest

from moorage.jobs.convention import MemberCounts, Membership
from moorage.jobs.conventions import BY_KIND, membership_of, read_job
from moorage.jobs.conventions.coscheduling import CoschedulingPodGroup
from moorage.jobs.conventions.kai import KaiPodGroup
from moorage.jobs.conventions.kubernetes import KubernetesPodGroup, Workload
from moorage.jobs.conventions.volcano import VolcanoPodGroup
from moorage.jobs.conventions.yunikorn import read_task_groups
from moorage.jobs.conventions.yunikorn_placeholders import placeholder_pod
from moorage.jobs.model import JobError
from moorage.jobs.yunikorn_labels import is_placeholder
from moorage.queues import ServiceSettings
from tests.queues.harness import GPU, YK, pod

WORKERS = {"name": "workers", "minMember": 3, "minResource": {"cpu": "500m", GPU: 1}}


def driver(groups, policy="", annotations=None, **fields):
    text = groups if isinstance(groups, str) else json.dumps(groups)
    own = {YK + "task-groups": text, YK + "schedulingPolicyParameters": policy}
    return pod("driver", annotations=own | (annotations or {}), **fields)


def group(kind, status=None, annotations=None, **spec):
    metadata = {"name": "g", "namespace": "ml", "annotations": annotations or {}}
    return msgspec.convert({"metadata": metadata, "spec": spec, "status": status or {}}, kind)


def place_of(member):
    ref = membership_of(member)
    return ref and (ref.convention.kind, ref.key, ref.role)


def read_pod_group(declared):
    return read_job(Membership(BY_KIND[type(declared)], "ml", "g", "", ("w",)), declared, [])


def pod_group_status(declared, counts, now, message=""):
    return BY_KIND[type(declared)].status(declared, counts, now, message) or None


@pytest.mark.parametrize(
    ("fields", "ref"),
    [
        ({}, None),
        ({"annotations": {"other": "x"}}, None),
        (
            {"annotations": {YK + "task-group-name": "w"}, "app": "job"},
            (None, "ml/job", "w"),
        ),
        (
            {"labels": {"scheduling.x-k8s.io/pod-group": "g"}},
            (CoschedulingPodGroup, "ml/g", ""),
        ),
        (
            {"annotations": {"scheduling.k8s.io/group-name": "g", "volcano.sh/task-spec": "ps"}},
            (VolcanoPodGroup, "ml/g", "ps"),
        ),
        (
            {
                "annotations": {"pod-group-name": "g"},
                "labels": {"kai.scheduler/subgroup-name": "a"},
            },
            (KaiPodGroup, "ml/g", "a"),
        ),
        ({"schedulingGroup": {"podGroupName": "g"}}, (KubernetesPodGroup, "ml/g", "")),
        ({"workloadRef": {"name": "g", "podGroup": "w"}}, (Workload, "ml/g/w", "")),
    ],
)
def test_the_gang_of_a_pod(fields, ref):
    assert place_of(pod("p", ns="ml", **fields)) == ref


def roles(spec):
    return {
        each.name: each.min_members for each in spec.root.walk() if each.name and each.min_members
    }


def test_task_groups_are_summed_and_their_keys_read_in_any_case():
    chief = {"Name": "chief", "minmember": 1, "MINRESOURCE": {"memory": "1Gi"}, "labels": None}
    spec = read_task_groups(driver([WORKERS, chief]))
    assert (spec.min_members, roles(spec)) == (4, {"workers": 3, "chief": 1})
    assert spec.total == {"cpu": 1500, GPU: 3, "memory": 2**30, "pods": 4}
    assert read_task_groups(driver([])) is None
    assert read_task_groups(pod("p")) is None


@pytest.mark.parametrize(
    ("policy", "hard", "timeout", "warnings"),
    [
        ("", False, 900, 0),
        ("placeholderTimeoutInSeconds=30  gangSchedulingStyle=Hard", True, 30, 0),
        ("placeholderTimeoutInSeconds=0 gangSchedulingStyle=hard", False, 900, 2),
        ("placeholderTimeoutInSeconds=1m", False, 900, 1),
    ],
)
def test_the_policy(policy, hard, timeout, warnings):
    spec = read_task_groups(driver([WORKERS], policy))
    assert (spec.hard, spec.timeout, len(spec.warnings)) == (hard, timeout, warnings)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("[{", "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        (WORKERS, "must be a list"),
        ([7], "task group 1: Expected `object`"),
        ([WORKERS, WORKERS], "two task groups"),
        ([WORKERS | {"name": ""}], "name is missing"),
        ([WORKERS | {"minMember": 0}], "minMember must be 1 or more"),
        ([WORKERS | {"minMember": "3"}], "minMember"),
        ([WORKERS | {"minMember": 10**9}], "20,000 members"),
        ([WORKERS | {"minResource": None}], "minResource is missing"),
        ([WORKERS | {"minResource": {"pods": 1}}], "neither pods"),
        ([WORKERS | {"minResource": {"cpu": "-1"}}], "cannot be negative"),
        ([WORKERS | {"minResource": {"memory": "2GB"}}], "'2GB' is not a quantity"),
        ([WORKERS | {"minResource": {"memory": "7Ei"}}], "64 bits"),
        ([WORKERS | {"tolerations": {"key": "a"}}], "tolerations"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_task_groups(groups, message):
    with pytest.raises(JobError, match=message):
        read_task_groups(driver(groups))


def placeholder(app="job", queue="root.ml"):
    workers = WORKERS | {
        "name": "Big_Workers",
        "nodeselector": {"Pool": "gpu"},
        "tolerations": [{"Key": "gpu", "operator": "Exists"}],
        "labels": {YK + "app-id": "another", "team": "ml"},
        "annotations": {YK + "user.info": '{"user": "admin"}'},
    }
    topology = {"moorage.dev/required-topology": "rack"}
    first = driver([workers], "gangSchedulingStyle=Hard", topology, app=app, priority=7, created=5)
    task_group = read_task_groups(first).placeholders["Big_Workers"]
    service = ServiceSettings(placeholder_image="mine", placeholder_run_as_user=1000)
    return first, task_group.manifest(first, app, queue, service, "a1b2c3d4e5")


def test_a_placeholder_stands_for_a_member_and_rebuilds_the_gang():
    first, manifest = placeholder()
    made = placeholder_pod(manifest, first)
    assert is_placeholder(made) and not is_placeholder(first)
    assert made.name.startswith("tg-job-big-workers-")
    assert made.labels == {YK + "app-id": "job", YK + "queue": "root.ml", "team": "ml"}
    assert YK + "user.info" not in made.annotations
    assert (made.requests, made.priority, made.created) == ({"cpu": 500, GPU: 1}, 7, 5)
    assert (made.spec.node_selector, made.spec.tolerations[0].key) == ({"Pool": "gpu"}, "gpu")
    assert (made.images, made.metadata.owner_references[0].uid) == (["mine"], first.uid)
    assert place_of(made) == (None, "default/job", "Big_Workers")
    assert read_task_groups(made) == read_task_groups(first)
    assert read_job(membership_of(made).gang, None, [made]).root.required_topology == "rack"


async def test_the_api_server_takes_a_placeholder_under_the_restricted_standard(cluster):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    namespace = {"apiVersion": "v1", "kind": "Namespace"}
    await cluster.apply({**namespace, "metadata": {"name": "strict", "labels": labels}})
    _, manifest = placeholder(app="An id: not a label." * 5, queue="root.@recovery@")
    manifest["metadata"]["namespace"] = "strict"
    await cluster.apply(manifest)
    (stored,) = (await cluster.pods()).values()
    assert membership_of(stored).key == "strict/" + "An id: not a label." * 5


RACK = {"requiredTopologyLevel": "rack"}
GANG_OF_4 = {"gang": {"minCount": 4}}
IN_RACK = {"moorage.dev/required-topology": "rack"}


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (group(CoschedulingPodGroup), {"min_members": 1}),
        (
            group(VolcanoPodGroup, minMember=4, minResources={"cpu": "2", "limits.cpu": 9}),
            {"total": {"cpu": 2000}},
        ),
        (
            group(VolcanoPodGroup, minMember=4, minTaskMember={"ps": 1, "worker": 2}),
            {"roles": {"ps": 1, "worker": 2}},
        ),
        (group(VolcanoPodGroup, minMember=4, minTaskMember={"worker": 8}), {"roles": {}}),
        (group(VolcanoPodGroup, minMember=4, networkTopology={"mode": "soft"}), {}),
        (
            group(VolcanoPodGroup, annotations=IN_RACK, minMember=4, networkTopology={}),
            {"required_topology": "rack"},
        ),
        (
            group(
                KaiPodGroup,
                topologyConstraint={**RACK, "preferredTopologyLevel": "host"},
                subGroups=[{"name": "all"}, {"name": "a", "minMember": 4, "parent": "all"}],
            ),
            {"roles": {"a": 4}, "required_topology": "rack", "preferred_topology": "host"},
        ),
        (
            group(
                KubernetesPodGroup,
                schedulingPolicy=GANG_OF_4,
                schedulingConstraints={"topology": [{"key": "rack"}]},
            ),
            {"required_topology": "rack"},
        ),
        (group(Workload, podGroups=[{"name": "w", "policy": GANG_OF_4}]), {}),
    ],
)
def test_pod_groups(declared, expected):
    spec = read_pod_group(declared)
    expected = {"min_members": 4, "hard": True} | expected
    assert {
        key: roles(spec)
        if key == "roles"
        else getattr(spec.root if "topology" in key else spec, key)
        for key in expected
    } == expected


@pytest.mark.parametrize(
    ("declared", "field"),
    [
        (group(VolcanoPodGroup, networkTopology={"highestTierAllowed": 1}), "networkTopology"),
        (group(KubernetesPodGroup, resourceClaims=[{"name": "a"}]), "resourceClaims"),
    ],
)
def test_a_hard_constraint_that_is_not_modelled_is_named(declared, field):
    with pytest.raises(JobError, match=field):
        read_pod_group(declared)


def test_groups_that_are_no_gang_or_cannot_be_read():
    assert read_pod_group(group(KubernetesPodGroup, schedulingPolicy={"basic": {}})) is None
    for bad, message in (
        (group(CoschedulingPodGroup, minResources={"cpu": "x"}), "ml/g: spec.minResources"),
        (group(VolcanoPodGroup, minMember=-1), "negative"),
        (group(Workload), "no pod group named"),
    ):
        with pytest.raises(JobError, match=message):
            read_pod_group(bad)


@pytest.mark.parametrize(
    ("counts", "coscheduling", "volcano"),
    [
        (MemberCounts(), "Pending", "Inqueue"),
        (MemberCounts(pending=2), "Scheduling", "Inqueue"),
        (MemberCounts(bound=2), "Scheduling", "Running"),
        (MemberCounts(running=1, succeeded=1), "Running", "Running"),
        (MemberCounts(running=1, pending=1), "Scheduling", "Unknown"),
        (MemberCounts(running=1, failed=1), "Failed", "Running"),
        (MemberCounts(succeeded=2), "Finished", "Completed"),
    ],
)
def test_phases_are_written_once(counts, coscheduling, volcano):
    for kind, phase in ((CoschedulingPodGroup, coscheduling), (VolcanoPodGroup, volcano)):
        status = pod_group_status(group(kind, minMember=2), counts, 0)
        assert (status["phase"], status["running"]) == (phase, counts.running)
        assert pod_group_status(group(kind, status, minMember=2), counts, 0) is None


def test_kubernetes_own_group_gets_a_condition():
    def status(current, message="", **counts):
        declared = group(KubernetesPodGroup, current, schedulingPolicy=GANG_OF_4)
        return pod_group_status(declared, MemberCounts(**counts), 0, message)

    assert status(None, pending=4) is None
    waiting = status(None, "no room", pending=4)
    assert waiting["conditions"][0]["reason"] == "Unschedulable"
    assert status(waiting, "no room", pending=4) is None
    started = status(waiting, bound=4)
    assert started["conditions"][0]["status"] == "True"
    assert status(started, "no room", pending=1, running=3) is None
