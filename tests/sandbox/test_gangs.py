"""Gangs on a real API server, with the real Job controller and real signals."""

import asyncio
import json
from collections import Counter

import pytest

from moorage.jobs.yunikorn_labels import is_placeholder
from moorage.objects.pod import Pod
from moorage.sandbox.nodes import GPU, RUN_SECONDS, STOP_SECONDS
from tests.support.faults import BINDINGS, Proxy, lose_request
from tests.support.sandbox import eventually, node, pod

YUNIKORN = "yunikorn.apache.org"


def gpu_nodes(count):
    return [node(f"n{index}", resources={GPU: "1"}) for index in range(count)]


def gpu_pod(name, **more):
    return pod(name, resources={GPU: "1"}, **more)


def member(name, app, role, *, annotations=None, **sizes):
    """A pod of a gang that has `sizes[role]` members in each role, with one GPU each."""
    groups = [
        {"name": each, "minMember": size, "minResource": {"cpu": "100m", GPU: "1"}}
        for each, size in sizes.items()
    ]
    gang = {f"{YUNIKORN}/task-group-name": role, f"{YUNIKORN}/task-groups": json.dumps(groups)}
    return gpu_pod(name, labels={f"{YUNIKORN}/app-id": app}, annotations=gang | (annotations or {}))


def gang_job(name, size, run_seconds):
    template = member("", name, "workers", annotations={RUN_SECONDS: run_seconds}, workers=size)
    metadata = {field: template["metadata"][field] for field in ("labels", "annotations")}
    spec = template["spec"] | {"restartPolicy": "Never"}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name},
        "spec": {
            "parallelism": size,
            "completions": size,
            "template": {"metadata": metadata, "spec": spec},
        },
    }


async def members_and_placeholders(cluster, app):
    pods = [p for p in (await cluster.pods()).values() if p.labels.get(f"{YUNIKORN}/app-id") == app]
    return [p for p in pods if not is_placeholder(p)], [p for p in pods if is_placeholder(p)]


def bound(pods):
    return [each for each in pods if each.spec.node_name]


async def wait_whole(cluster, app, size):
    """Wait until every member has a node of its own and no placeholder is left."""

    async def whole():
        members, placeholders = await members_and_placeholders(cluster, app)
        assert len(bound(members)) == size
        assert not placeholders
        return True

    await eventually(whole)
    running = [each for each in bound((await cluster.pods()).values()) if not each.finished]
    assert max(Counter(each.spec.node_name for each in running).values(), default=1) == 1


async def wait_placeholders(cluster, app, count):
    async def held():
        return len(bound((await members_and_placeholders(cluster, app))[1])) == count

    await eventually(held, what=f"{count} bound placeholders")


async def test_a_gang_job_starts_whole_or_not_at_all(cluster):
    await cluster.apply(gpu_nodes(4), gpu_pod("in-the-way", nodeName="n0"))
    await cluster.start_kubelet()
    await cluster.start_controllers("job-controller")
    await cluster.run_moorage()
    await cluster.apply(gang_job("train", 4, run_seconds="1"))

    async def all_told_to_wait():
        members, _ = await members_and_placeholders(cluster, "train")
        return len(members) == 4 and all(each.condition("PodScheduled") for each in members)

    await eventually(all_told_to_wait)
    assert await cluster.placements() == {"default/in-the-way": "n0"}
    await cluster.delete_pod("default/in-the-way")
    await wait_whole(cluster, "train", 4)

    async def job_succeeded():
        job = await cluster.get("/apis/batch/v1/namespaces/default/jobs/train")
        assert not job["status"].get("failed")
        return job["status"].get("succeeded") == 4

    await eventually(job_succeeded)


async def test_two_gang_jobs_that_fit_only_in_turn_both_finish(cluster):
    await cluster.apply(gpu_nodes(4), gang_job("first", 3, "0.5"), gang_job("second", 3, "0.5"))
    await cluster.start_kubelet()
    await cluster.run_moorage()
    await cluster.start_controllers("job-controller")

    async def both_succeeded():
        jobs = (await cluster.get("/apis/batch/v1/jobs"))["items"]
        return [job["status"].get("succeeded") for job in jobs] == [3, 3]

    await eventually(both_succeeded)


@pytest.mark.parametrize("kill", [False, True], ids=["undisturbed", "killed meanwhile"])
async def test_a_driver_that_creates_its_executors_later_gets_their_room(cluster, kill):
    await cluster.apply(gpu_nodes(4))
    await cluster.start_kubelet()
    moorage = await cluster.run_moorage()
    await cluster.apply(member("driver", "spark", "driver", driver=1, executor=3))
    await cluster.wait_bound("default/driver")
    await wait_placeholders(cluster, "spark", 3)
    if kill:
        await cluster.kill(moorage)
    await cluster.apply(gpu_pod("intruder"))
    if kill:
        await cluster.run_moorage()
    await cluster.wait_unscheduled("default/intruder", f"Insufficient {GPU}")
    executors = [member(f"executor-{i}", "spark", "executor") for i in range(3)]
    for each in executors:
        del each["metadata"]["annotations"][f"{YUNIKORN}/task-groups"]
    await cluster.apply(executors)
    await wait_whole(cluster, "spark", 4)
    assert "default/intruder" not in await cluster.placements()


async def let_through(call):
    return await call.forward()


async def kill_with_half_the_gang_bound(cluster):
    proxy = await Proxy(cluster).start()
    proxy.inject(BINDINGS, let_through, times=3)
    proxy.inject(BINDINGS, lose_request)
    await cluster.apply(member(f"w{i}", "train", "workers", workers=6) for i in range(6))
    moorage = await cluster.run_moorage(server=proxy.url)

    async def half_bound():
        placements = await cluster.placements()
        return len(placements) == 3 and placements

    before = await eventually(half_bound)
    await cluster.kill(moorage)
    return before


async def test_a_kill_between_the_binds_of_a_gang_loses_nothing(cluster):
    # The rivals are older than the gang, and are let go while no scheduler runs.
    gate = [{"name": "example.com/later"}]
    rivals = [gpu_pod(f"rival-{index}", schedulingGates=gate) for index in range(3)]
    await cluster.apply(gpu_nodes(6), rivals)
    await cluster.start_kubelet()
    before = await kill_with_half_the_gang_bound(cluster)
    for index in range(3):
        await cluster.client.patch(
            Pod, f"rival-{index}", "default", {"spec": {"schedulingGates": []}}
        )
    await cluster.run_moorage()
    await wait_whole(cluster, "train", 6)
    assert before.items() <= (await cluster.placements()).items()


async def test_a_kill_between_eviction_and_binding_evicts_nobody_more(cluster):
    high = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 1000}
    slow = {"annotations": {STOP_SECONDS: "600"}, "terminationGracePeriodSeconds": 600}
    fillers = [gpu_pod(f"filler-{index}", nodeName=f"n{index}", **slow) for index in range(4)]
    await cluster.apply(gpu_nodes(4), fillers, high | {"metadata": {"name": "high"}})
    await cluster.start_kubelet()
    members = [member(f"w{index}", "train", "workers", workers=2) for index in range(2)]
    for each in members:
        each["spec"]["priorityClassName"] = "high"
    await cluster.apply(members)
    moorage = await cluster.run_moorage()

    async def victims():
        pods = await cluster.pods()
        assert all(pods[f"default/w{index}"].status.nominated_node_name for index in range(2))
        terminating = [key for key, each in pods.items() if each.terminating]
        assert len(terminating) == 2
        return terminating

    chosen = await eventually(victims)
    await cluster.kill(moorage)
    await cluster.run_moorage()
    # Binding a later, lesser pod shows that the restarted scheduler has judged the gang.
    await cluster.apply(pod("fence"))
    await cluster.wait_bound("default/fence")
    await cluster.delete_pod("default/fence")
    await asyncio.gather(*map(cluster.delete_pod, chosen))
    await wait_whole(cluster, "train", 2)
    pods = await cluster.pods()
    assert len(pods) == 4
    assert not any(each.terminating for each in pods.values())
