"""Tenants, limits and started gangs under `moorage run`, with default flags."""

import json
import signal

import pytest
import yaml

from moorage.objects.podgroup import CoschedulingPodGroup
from tests.support.sandbox import definition, eventually, node, pod

YK = "yunikorn.apache.org/"
BY_NAMESPACE = [{"name": "provided"}, {"name": "tag", "value": "namespace", "create": True}]


def queues(*leaves, **partition):
    root = {"name": "root", "submitacl": "*", "queues": list(leaves)}
    document = {"partitions": [{"name": "default", "queues": [root], **partition}]}
    data = {"queues.yaml": yaml.safe_dump(document)}
    metadata = {"name": "yunikorn-configs"}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def capped(name, cpus):
    return {"name": name, "resources": {"max": {"vcore": cpus}}}


def namespace(name, **annotations):
    metadata = {"name": name, "annotations": {YK + key: text for key, text in annotations.items()}}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}


def of(app, queue):
    return {"applicationId": app, "queue": f"root.{queue}"}


async def test_applications_belong_to_their_namespace_user_and_queue(cluster):
    limited = {"name": "dev", "limits": [{"users": ["bob"], "maxresources": {"vcore": 1}}]}
    await cluster.apply(node("n", "32"), namespace("a"), namespace("b"))
    await cluster.apply(queues(capped("rich", 16), capped("poor", 1), limited))
    moorage = await cluster.run_moorage()
    await cluster.apply(
        pod("a/train", "1", labels=of("train", "rich")),
        pod("b/train", "2", labels=of("train", "poor")),
        pod("b/small", "1", labels=of("train", "poor")),
        pod("a/sue", "1", labels={"queue": "root.rich", YK + "username": "sue"}),
        pod("a/bob", "2", labels={"queue": "root.dev", YK + "username": "bob"}),
    )
    await cluster.wait_bound("a/train", "a/sue", "b/small")
    await cluster.wait_unscheduled("b/train", "queue root.poor")
    await cluster.wait_unscheduled("a/bob", "user bob in queue root.dev")
    _, text = await moorage.get("/ws/v1/partition/default/applications/active")
    ids = [each["applicationID"] for each in json.loads(text)]
    assert len(set(ids)) == len(ids) == 4 and "train" in ids


async def test_a_typo_in_a_namespaces_quota_lifts_nothing(cluster):
    await cluster.apply(node("n", "32"), queues(placementrules=BY_NAMESPACE))
    await cluster.apply(namespace("team", **{"namespace.quota": '{"cpu":"4"}'}))
    moorage = await cluster.run_moorage()
    await cluster.apply(pod("team/first", "4"))
    await cluster.wait_bound("team/first")
    await cluster.apply(namespace("team", **{"namespace.quota": '{"cpu":"4",}'}))
    (event,) = await eventually(lambda: cluster.events("InvalidQuota"))
    assert event["regarding"]["name"] == "team"
    await cluster.apply(pod("team/second", "4"))
    await cluster.wait_unscheduled("team/second", "past its maximum of 4")
    await moorage.stop()
    await cluster.run_moorage()
    await cluster.wait_unscheduled("team/second", "the quota of queue root.team is unknown")


async def test_after_a_queue_is_renamed_its_waiting_pods_wait_until_it_is_back(cluster):
    await cluster.apply(node("n", "32"), queues(capped("renamed", 10)))
    await cluster.apply(pod("driver", "2", labels=of("job", "small"), nodeName="n"))
    await cluster.apply(pod(f"exec-{n}", "6", labels=of("job", "small")) for n in range(2))
    moorage = await cluster.run_moorage()
    waiting = await cluster.wait_unscheduled("default/exec-1", "root.small does not exist")
    assert waiting.reason == "ApplicationRejected"
    assert "root.small does not exist" in moorage.process.log()
    await cluster.apply(queues(capped("small", 10)))
    await cluster.wait_bound("default/exec-0")
    await cluster.wait_unscheduled("default/exec-1", "past its maximum of 10")


@pytest.mark.parametrize(
    "bound",
    [
        {"resources": {"max": {"vcore": 10}}},
        {"limits": [{"users": ["*"], "maxresources": {"vcore": 10}}]},
        {"maxapplications": 2},
    ],
    ids=["max", "user", "applications"],
)
async def test_only_pods_that_quota_admits_together_are_unschedulable(cluster, bound):
    await cluster.apply(node("n", "32"), queues({"name": "small", **bound}, {"name": "other"}))
    await cluster.apply(pod("filler", "32", labels=of("filler", "other"), nodeName="n"))
    await cluster.apply(pod(f"p{n}", "4", labels=of(f"job{n}", "small")) for n in range(8))
    await cluster.run_moorage()
    found = [(await cluster.wait_unscheduled(f"default/p{n}")).reason for n in range(8)]
    assert sorted(found) == 6 * ["QuotaExceeded"] + 2 * ["Unschedulable"]


async def test_critical_pods_preempt_under_queues(cluster):
    await cluster.apply(node("n", "8"), queues({"name": "team"}))
    await cluster.apply(pod("batch", "8", labels=of("batch", "team"), nodeName="n"))
    await cluster.start_kubelet()
    await cluster.run_moorage()
    await cluster.apply(pod("kube-system/dns", priorityClassName="system-cluster-critical"))
    await cluster.wait_bound("kube-system/dns")


async def test_bindings_show_a_later_scheduler_that_the_whole_gang_started(cluster):
    group = {"apiVersion": CoschedulingPodGroup.API_VERSION, "kind": "PodGroup"}
    await cluster.apply(definition(CoschedulingPodGroup, {"status": {}}), node("n", "4"))
    await cluster.apply(group | {"metadata": {"name": "g"}, "spec": {"minMember": 4}})
    labels = {"scheduling.x-k8s.io/pod-group": "g"}
    await cluster.apply(pod(f"g{n}", "1", labels=labels) for n in range(4))
    moorage = await cluster.run_moorage()
    await cluster.wait_bound(*(f"default/g{n}" for n in range(4)))
    await moorage.stop(signal.SIGKILL)
    pods = (await cluster.pods()).values()
    assert {each.annotations["moorage.dev/starts-with"] for each in pods} == {p.uid for p in pods}


def gang_member(key, app, count, seconds, **group):
    groups = [{"name": "w", "minMember": count, "minResource": {"cpu": "1"}, **group}]
    policy = f"gangSchedulingStyle=Hard placeholderTimeoutInSeconds={seconds}"
    annotations = {"task-group-name": "w", "task-groups": json.dumps(groups)}
    annotations["schedulingPolicyParameters"] = policy
    annotations = {YK + key: text for key, text in annotations.items()}
    return pod(key, "1", labels=of(app, "team"), annotations=annotations)


async def let_a_gang_time_out(cluster, key, app, *others):
    """The server refuses its placeholders, so it fails some seconds from now."""
    await cluster.apply(gang_member(key, app, 3, 2, labels={"bad": "not a value"}), *others)

    async def failed():
        return (await cluster.pods())[key].finished

    await eventually(failed)


async def test_one_teams_timeout_fails_no_pod_of_another(cluster):
    await cluster.apply(node("n"), namespace("a"), namespace("b"), queues({"name": "team"}))
    await cluster.run_moorage()
    await let_a_gang_time_out(cluster, "a/doomed", "train", gang_member("b/other", "train", 1, 900))
    await cluster.wait_bound("b/other")
    assert not (await cluster.pods())["b/other"].finished


async def test_a_gang_that_lost_a_member_outlasts_its_timeout_after_a_restart(cluster):
    await cluster.apply(node("n", "3"), queues({"name": "team"}))
    await cluster.apply(gang_member(f"g{n}", "job", 3, 1) for n in range(4))
    moorage = await cluster.run_moorage()
    await cluster.wait_bound(*(f"default/g{n}" for n in range(3)))
    await moorage.stop()
    await cluster.delete_pod("default/g0")
    await cluster.apply(pod("filler", "1", nodeName="n", schedulerName="other"))
    await cluster.run_moorage()
    await let_a_gang_time_out(cluster, "default/later", "later")
    pods = await cluster.pods()
    assert not any(pods[f"default/g{n}"].terminating for n in (1, 2))
    assert not pods["default/g3"].finished


def daemon(key, node_name):
    field = {"key": "metadata.name", "operator": "In", "values": [node_name]}
    terms = {"nodeSelectorTerms": [{"matchFields": [field]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    manifest = pod(key, "1", labels=of("daemon", "tenant"), affinity=affinity)
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d"}
    manifest["metadata"]["ownerReferences"] = [owner]
    return manifest


async def test_a_tenants_daemon_set_makes_room_but_passes_no_guarantee_or_opt_out(cluster):
    victims = [
        {"name": "guaranteed", "resources": {"guaranteed": {"vcore": 8}}},
        {"name": "disabled", "properties": {"preemption.policy": "disabled"}},
        {"name": "borrower"},
    ]
    await cluster.apply(namespace("tenant"), queues({"name": "tenant"}, *victims))
    for name in (each["name"] for each in victims):
        await cluster.apply(node(name), pod(name, "8", labels=of(name, name), nodeName=name))
        await cluster.apply(daemon(f"tenant/on-{name}", name))
    await cluster.start_kubelet()
    await cluster.run_moorage()
    await cluster.wait_bound("tenant/on-borrower")
    for name in ("guaranteed", "disabled"):
        await cluster.wait_unscheduled(f"tenant/on-{name}")
        assert not (await cluster.pods())[f"default/{name}"].terminating
