import json

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from moorage.queues import read_queues
from tests.support.builders import GPU, START, in_queue, node, pod, task_group_member
from tests.support.readers import USER, RecordedWorld, reclaim, serving, team_queues

P = "/ws/v1/partition/default"
GI = 2**30
RICH = """\
partitions:
- name: default
  nodesortpolicy: {type: binpacking, resourceweights: {vcore: 2}}
  placementrules:
  - name: user
    create: true
    filter: {type: deny, users: [bob, ann], groups: ["^ext.*"]}
    parent: {name: fixed, value: root.users}
  - {name: tag, value: namespace}
  queues:
  - name: root
    submitacl: "*"
    queues:
    - name: users
      parent: true
      maxapplications: 9
      adminacl: " admins"
      childtemplate: {maxapplications: 2, resources: {max: {vcore: 1500m, memory: 2Gi}}}
      limits: [{limit: each, users: ["*"], maxresources: {memory: 10G}}]
    - {name: "a/b", properties: {Mixed.Case: kept, priority.policy: fence}}
- name: spare
  queues: [{name: root, queues: [{name: idle}]}]
"""


async def test_a_partition_and_its_cluster(site):
    (partition,) = await site.json("/ws/v1/partitions")
    assert partition.pop("lastStateTransitionTime") > 10**18
    assert partition == {
        "clusterId": "mycluster",
        "name": "default",
        "state": "Active",
        "capacity": {
            "capacity": {"vcore": 20000, "memory": 48 * GI, GPU: 8, "pods": 330},
            "usedCapacity": {"vcore": 4000, GPU: 7, "pods": 2},
            "utilization": {"vcore": 20, "memory": 0, GPU: 87, "pods": 0},
        },
        "nodeSortingPolicy": {"type": "fair", "resourceWeights": {"vcore": 1, "memory": 1}},
        "preemptionEnabled": True,
        "quotaPreemptionEnabled": False,
        "totalNodes": 3,
        "totalContainers": 2,
        "applications": {"Running": 1, "Accepted": 1, "total": 2},
    }
    (cluster,) = await site.json("/ws/v1/clusters")
    assert (cluster["partition"], cluster["clusterName"]) == ("default", "kubernetes")


async def test_queues(site):
    root = await site.json(f"{P}/queues")
    a, b = root["children"]
    assert (root["partition"], root["childNames"]) == ("default", ["root.a", "root.b"])
    assert root["maxResource"][GPU] == 8
    assert a == {
        "queuename": "root.a",
        "partition": "",
        "parent": "root",
        "status": "Active",
        "isLeaf": True,
        "isManaged": True,
        "guaranteedResource": {GPU: 2},
        "maxResource": {GPU: 8, "vcore": 40000},
        "allocatedResource": {"vcore": 4000, GPU: 7, "pods": 2},
        "pendingResource": {"vcore": 1000, GPU: 2, "pods": 1},
        "headroom": {GPU: 1, "vcore": 16000, "memory": 48 * GI, "pods": 328},
        "absUsedCapacity": {GPU: 87, "vcore": 10},
        "runningApps": 1,
        "currentPriority": 0,
        "sortingPolicy": "fifo",
        "prioritySorting": True,
        "preemptionEnabled": True,
        "isPreemptionFence": False,
        "isPriorityFence": False,
        "preemptionDelay": "30s",
        "quotaPreemptionDelay": "0s",
    }
    assert (b["currentPriority"], b["preemptionDelay"]) == (-2147483648, "1m30s")
    assert await site.json(f"{P}/queue/ROOT.A") == a
    assert "children" not in await site.json(f"{P}/queue/root")
    assert (await site.json(f"{P}/queue/root?subtree"))["children"] == [a, b]


async def test_applications_with_their_asks_and_allocations(site):
    train, tune = await site.json(f"{P}/applications/active")
    assert train["usedResource"] == train["maxUsedResource"] == {"vcore": 4000, GPU: 7, "pods": 2}
    assert [each["applicationState"] for each in train["stateLog"]] == [
        "New",
        "Accepted",
        "Running",
    ]
    assert (train["user"], train["groups"], train["startTime"]) == ("sue", ["dev"], START * 1000)
    assert train["allocations"][1] == {
        "allocationKey": "uid-train-1",
        "allocationTags": {
            "kubernetes.io/label/queue": "root.a",
            "kubernetes.io/label/applicationId": "train",
            "kubernetes.io/meta/namespace": "default",
            "kubernetes.io/meta/podName": "train-1",
            "creationTime": str(START + 1),
        },
        "requestTime": (START + 1) * 10**9,
        "allocationTime": (START + 10) * 10**9,
        "allocationDelay": 9 * 10**9,
        "resource": {"vcore": 2000, GPU: 3, "pods": 1},
        "priority": "0",
        "nodeId": "n2",
        "applicationId": "train",
    }
    (ask,) = tune["requests"]
    assert "past its maximum of 8" in ask["allocationLog"][0]["message"]
    assert ask["schedulingAttempted"] and ask["originator"] and "triggeredScaleUp" not in ask
    for path in ("applications/Active", "queue/root.a/applications/active"):
        assert await site.json(f"{P}/{path}?status=ACCEPTED") == [tune]
    assert await site.json(f"{P}/queue/root.a/applications") == [train, tune]
    assert await site.json(f"{P}/queue/root/applications") == []
    for path in ("application/tune", "queue/root.a/application/tune"):
        assert await site.json(f"{P}/{path}") == tune


async def test_applications_that_complete_or_are_rejected(world, site):
    world.finish("tune").run(50).finish("train-0", "train-1").run(29)
    assert (await site.json(f"{P}/application/train"))["applicationState"] == "Completing"
    world.add(pod("lost", labels=in_queue("nowhere", "lost"))).run(1)
    _, train = await site.json(f"{P}/applications/completed")
    assert (train["applicationState"], train["finishedTime"]) == ("Completed", (START + 90) * 10**9)
    assert "usedResource" not in train and train["maxUsedResource"][GPU] == 7
    assert train["resourceHistory"]["resourceUsage"]["UNKNOWN"][GPU] == 4 * 60 + 3 * 50
    (lost,) = await site.json(f"{P}/applications/rejected")
    assert lost["applicationState"] == "Rejected" and "root.nowhere" in lost["rejectedMessage"]
    counts = (await site.json("/ws/v1/partitions"))[0]["applications"]
    assert counts == {"Completed": 2, "Rejected": 1, "total": 3}


async def test_placeholders_are_counted_as_they_are_replaced_or_time_out():
    def member(name, role, groups):
        policy = "placeholderTimeoutInSeconds=60"
        return task_group_member(name, "spark", role, groups, policy, {"queue": "root.b"})

    groups = {"driver": (1, 1), "executor": (2, 1)}
    world = RecordedWorld(node("n"), member("d", "driver", groups), queues=team_queues()).run(5)
    world.add(member("e", "executor", {})).run(5)
    world.finish(*(name for name in world.placeholders if world.pods[name].terminating)).run(70)
    world.finish(*world.placeholders).run()
    async with serving(world) as site:
        (data,) = (await site.json(f"{P}/application/spark"))["placeholderData"]
    assert data == {
        "taskGroupName": "executor",
        "count": 2,
        "minResource": {"vcore": 1000, "pods": 1},
        "replaced": 1,
        "timedout": 1,
    }


async def test_nodes(world, site):
    n1, _, n3 = await site.json(f"{P}/nodes")
    assert n1 == await site.json(f"{P}/node/n1")
    assert n1["allocated"] == {"vcore": 2000, GPU: 4, "pods": 1}
    assert n1["occupied"] == {"vcore": 500, "pods": 1}
    assert n1["available"] == {"vcore": 5500, "memory": 16 * GI, "pods": 108}
    assert [each["allocationKey"] for each in n1["foreignAllocations"]] == ["uid-agent"]
    assert (n1["schedulable"], n1["isReserved"], n3["schedulable"]) == (True, False, False)

    reclaim(world)  # the room held for the newcomer overlaps that of its victim
    (held,) = [each for each in await site.json(f"{P}/nodes") if each["isReserved"]]
    assert held["reservations"] == ["serve|uid-serve"] and held["allocations"][0]["preempted"]
    (usage,) = await site.json("/ws/v1/scheduler/node-utilizations")
    buckets = next(each["utilization"] for each in usage["utilizations"] if each["type"] == GPU)
    assert [each for each in buckets if len(each) > 1] == [
        {"bucketName": "70-80%", "numOfNodes": 1, "nodeNames": ["n2"]},
        {"bucketName": "90-100%", "numOfNodes": 1, "nodeNames": ["n1"]},
    ]
    assert (await site.json("/ws/v1/scheduler/healthcheck"))["Healthy"]


async def test_usage_by_user_and_group(site):
    use = {"resourceUsage": {"vcore": 4000, GPU: 7, "pods": 2}, "runningApplications": ["train"]}
    leaf = {"queuePath": "root.a", **use, "maxResources": {"vcore": 20000}, "maxApplications": 5}
    tree = {"queuePath": "root", **use, "children": [leaf]}
    sue = {"userName": "sue", "groups": {"train": "dev"}, "queues": tree}
    assert await site.json(f"{P}/usage/users") == [sue]
    assert await site.json(f"{P}/usage/user/sue") == sue
    (dev,) = await site.json(f"{P}/usage/groups")
    assert dev == await site.json(f"{P}/usage/group/dev")
    assert dev["applications"] == ["train"]
    assert dev["queues"]["children"][0]["maxResources"] == {"vcore": 30000}


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/ws/v1/partition/other/nodes", 404, "Partition not found"),
        (f"{P}/queue/root.c", 404, "Queue not found"),
        (f"{P}/queue/root..a", 400, "not a queue's path"),
        (f"{P}/queue/root.b/application/train", 404, "Application not found"),
        (f"{P}/queue/root.a/applications/completed", 400, "only active"),
        (f"{P}/applications/lost", 400, "active, rejected or completed"),
        (f"{P}/applications/active?status=done", 400, "must be one of"),
        (f"{P}/node/n9", 404, "Node not found"),
        (f"{P}/usage/user/bob", 404, "User not found"),
        (f"{P}/usage/group/ops", 404, "Group not found"),
        ("/ws/v1/events/batch?count=0", 400, "above 0"),
        ("/ws/v1/events/batch?start=-1", 400, "whole number"),
        ("/ws/v1/events/stream?count=²", 400, "whole number"),
        ("/ws/v1/validate-conf", 405, "Method Not Allowed"),
        ("/ws/v2", 404, "Not Found"),
    ],
)
async def test_errors_have_yunikorns_form(site, path, status, message):
    answer = await site.ask(path)
    error = await answer.json()
    assert (answer.status, error["status_code"]) == (status, status)
    assert message in error["message"] and error["description"] == error["message"]


async def test_the_configuration_reads_back_as_itself():
    config = read_queues(RICH, "queues.yaml")
    async with serving(RecordedWorld(queues=config)) as site:
        as_yaml = await (await site.ask("/ws/v1/config")).text()
        as_json = await site.json("/ws/v1/config", headers={"Accept": "application/json"})
        rules = await site.json(f"{P}/placementrules")
        assert (await site.json(f"{P}/queue/root.a%2Fb"))["isPriorityFence"]
        template = (await site.json(f"{P}/queue/root.users"))["template"]
        idle = await site.json("/ws/v1/partition/spare/queues")
        assert await site.json("/ws/v1/partition/spare/nodes") == []
    async with serving(RecordedWorld(queues=read_queues(as_yaml, "served"))) as site:
        again = yaml.safe_load(await (await site.ask("/ws/v1/config")).text())
    assert again | {"checksum": config.checksum} == yaml.safe_load(as_yaml)
    users, other = as_json["Partitions"][0]["Queues"][0]["Queues"]
    assert users["ChildTemplate"]["Resources"] == {"Max": {"vcore": "1500m", "memory": "2Gi"}}
    assert (users["AdminACL"], users["Limits"][0]["MaxResources"]) == (" admins", {"memory": "10G"})
    assert "Mixed.Case: kept" in as_yaml and other["Properties"]["Mixed.Case"] == "kept"
    assert template == {"maxApplications": 2, "maxResource": {"vcore": 1500, "memory": 2 * GI}}
    assert (idle["partition"], idle["childNames"]) == ("spare", ["root.idle"])
    parent = {"create": "false", "queue": "root.users", "qualified": "true"}
    assert rules == [
        {
            "name": "user",
            "parameters": {"create": "true"},
            "filter": {"type": "deny", "userList": ["ann", "bob"], "groupExp": "^ext.*"},
            "parentRule": {"name": "fixed", "parameters": parent},
        },
        {"name": "tag", "parameters": {"create": "false", "tagName": "namespace"}},
        {"name": "recovery", "parameters": {"queue": "root.@recovery@"}},
    ]


async def test_validate_conf_always_answers_200(site):
    async def check(body):
        return await site.json("/ws/v1/validate-conf", method="POST", data=body)

    async def endless():
        for _ in range(9):
            yield b"#" * 2**20

    checksum = read_queues(RICH, "").checksum
    verdict = await check(RICH)
    assert "spare: stays idle" in verdict.pop("warnings")[0]
    assert verdict == {"allowed": True, "checksum": checksum}
    assert (await check(f"{RICH}checksum: {checksum}\n"))["checksumMatch"]
    assert (await check(RICH + "# " + "x" * 2**21))["allowed"]
    for body, reason in [
        (RICH.replace("maxapplications: 9", "maxapps: 9"), "maxapps"),
        (b"\xff\x00\xfe", "queues.yaml"),
        (b"", "partitions"),
        (b"[" * 100_000, "queues.yaml"),
        (endless(), "larger than the limit of 8 MiB"),
    ]:
        verdict = await check(body)
        assert verdict["allowed"] is False and reason in verdict["reason"]


async def test_health_checks_find_each_fault(world, site):
    async def failing():
        health = await site.json("/ws/v1/scheduler/healthcheck")
        failed = [each for each in health["HealthChecks"] if not each["Succeeded"]]
        assert health["Healthy"] == (not failed)
        return [(each["Name"], each["DiagnosisMessage"]) for each in failed]

    assert await failing() == []
    ledger = world.engine._ledger
    world.add(node("n1", 1, gpu=4), node("odd", "lots"), pod("bad", "lots")).run()
    ledger.cluster.table.requested["memory"].add(1, 5)
    ledger.tree.queues["root.b"].account.used[GPU] = -1
    ledger.tasks["uid-train-0"].ask.charged = False
    del ledger.tasks["uid-agent"]
    found = await failing()
    assert found.pop(0)[1].startswith("default/bad: 'lots' is not a quantity")
    assert found == [
        ("Failed nodes", "odd"),
        ("Negative resources", f"{GPU} in root.b"),
        ("Negative resources", "cpu on n1"),
        ("Consistency of data", f"{GPU} in root; {GPU} in root.b"),
        ("Consistency of data", "memory on n2"),
        ("Orphan allocation on node check", "default/agent on n1"),
        ("Orphan allocation on app check", "default/train-0"),
    ]


async def test_metrics_have_yunikorns_names(world, site):
    reclaim(world).finish(*world.evicted).run()
    text = await (await site.ask("/ws/v1/metrics")).text()
    assert list(text_string_to_metric_families(text))
    for line in [
        'yunikorn_scheduler_container_allocation_attempt_total{state="allocated"} 3',
        'yunikorn_scheduler_container_allocation_attempt_total{state="released"} 1',
        'yunikorn_scheduler_application_submission_total{result="accepted"} 3',
        'yunikorn_scheduler_application_total{state="running"} 2',
        'yunikorn_scheduler_node{state="draining"} 1',
        'yunikorn_scheduler_nvidia_com_gpu_node_usage_total{range="(90%,100%]"} 1',
        'yunikorn_scheduler_memory_node_usage_total{range="[0,10%]"} 3',
        'yunikorn_queue_app{queue="root.b",state="running"} 1',
        'yunikorn_queue_resource{queue="root.a",resource="vcore",state="max"} 40000',
        f'yunikorn_queue_resource{{queue="root.b",resource="{GPU}",state="allocated"}} 3',
        "# TYPE yunikorn_root_a_queue_container counter",
        'yunikorn_root_a_queue_container{state="released"} 1',
        'yunikorn_scheduler_scheduling_latency_milliseconds_bucket{le="0.0001"} 0',
        f"yunikorn_event_total_stored {world.records.events.next_id}",
    ]:
        assert f"\n{line}\n" in text
    assert "yunikorn_scheduler_trypreemption_latency_milliseconds_count 0" not in text
    assert "\nscheduler_scheduling_algorithm_duration_seconds_count" in text


async def test_the_state_dump_and_the_stacks(site):
    moved = await site.ask("/ws/v1/fullstatedump", allow_redirects=False)
    assert (moved.status, moved.headers["Location"]) == (301, "/debug/fullstatedump")
    dump = await site.json("/debug/fullstatedump")
    assert dump["nodes"] == [
        {"partitionName": "default", "nodesInfo": await site.json(f"{P}/nodes")}
    ]
    assert dump["queues"] == [await site.json(f"{P}/queues")]
    assert dump["applications"] == await site.json(f"{P}/applications/active")
    sample = {"timestamp": (START + 10) * 10**9}
    assert await site.json("/ws/v1/history/apps") == [sample | {"totalApplications": "1"}]
    assert await site.json("/ws/v1/history/containers") == [sample | {"totalContainers": "2"}]
    assert "_keep_up" in await (await site.ask("/ws/v1/stack")).text()


async def test_without_queues_there_is_one_and_reloads_move_the_pods():
    world = RecordedWorld(node("n"), pod("p", labels=in_queue("b"))).run()
    async with serving(world) as site:
        for config, path in [(None, "root.default"), (team_queues(), "root.b")] * 2:
            world.engine.configure(world.engine.profiles, config)
            world.run()
            (app,) = await site.json(f"{P}/applications/active")
            queue = await site.json(f"{P}/queue/{path}")
            assert (app["queueName"], len(app["allocations"])) == (path, 1)
            assert queue["allocatedResource"] == {"vcore": 1000, "pods": 1}


async def test_half_a_surrogate_in_an_annotation_breaks_no_answer(world, site):
    user = "x\ud800"
    world.add(pod("p", labels=in_queue("b"), annotations={USER: json.dumps({"user": user})})).run()
    assert (await site.json(f"{P}/application/b"))["user"] == user
    for path in ("/debug/fullstatedump", "/ws/v1/events/batch", "/moorage/dashboard/view"):
        assert await site.json(path)
