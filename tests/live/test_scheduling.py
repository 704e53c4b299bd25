"""What `moorage run` writes when nothing goes wrong."""

import json

from tests.support.live import STATUS_PATCHES, assert_sound, metric, settings, wait_metric
from tests.support.sandbox import eventually, node, pod, priority_class


async def test_pods_are_bound_or_told_why_not_in_kube_schedulers_words(cluster):
    await cluster.apply(
        node("n", cpu="2"),
        pod("fits", "1"),
        pod("large", "3"),
        pod("theirs", schedulerName="other"),
    )
    moorage = await cluster.run_moorage()

    assert await cluster.wait_bound("default/fits") == {"default/fits": "n"}
    condition = await cluster.wait_unscheduled("default/large")
    assert condition.reason == "Unschedulable"
    assert condition.message.startswith("0/1 nodes are available: 1 Insufficient cpu.")
    (scheduled,) = await eventually(lambda: cluster.events("Scheduled"))
    assert scheduled["note"] == "Successfully assigned default/fits to n"
    assert (scheduled["action"], scheduled["reportingController"]) == ("Binding", "moorage")
    assert scheduled["regarding"]["uid"] == (await cluster.pods())["default/fits"].uid
    (failed,) = await eventually(lambda: cluster.events("FailedScheduling"))
    assert (failed["type"], failed["note"]) == ("Warning", condition.message)
    assert await metric(moorage, "scheduler_schedule_attempts_total", result="scheduled") == 1
    assert await metric(moorage, "scheduler_pending_pods", queue="unschedulable") == 1
    assert await metric(moorage, "scheduler_pod_scheduling_attempts_count") == 1
    assert await metric(moorage, "rest_client_requests_total", method="POST", code="201") >= 1
    assert (
        'kube_pod_resource_request{namespace="default",node="n",pod="fits",priority="0",'
        'resource="cpu",scheduler="moorage",unit="cores"} 1.0'
    ) in (await moorage.get("/metrics/resources"))[1]

    await cluster.apply(node("roomy", cpu="4"))

    assert await cluster.wait_bound("default/large") == {"default/large": "roomy"}
    assert (await cluster.pods())["default/theirs"].status.conditions == ()
    await assert_sound(cluster, moorage)
    assert await moorage.stop() == 0


async def test_a_backlog_is_taken_oldest_first_whatever_the_names(cluster):
    await cluster.apply(node("n", cpu="2"), *(pod(name, "1") for name in "zyxwba"))

    await cluster.run_moorage()

    await cluster.wait_unscheduled("default/a")
    assert await cluster.wait_bound("default/z", "default/y") == await cluster.placements()


async def test_a_victim_is_marked_deleted_and_told_who_displaced_it(cluster):
    await cluster.apply(
        node("n", cpu="1"), priority_class("high", 10), pod("low", "1", nodeName="n")
    )
    await cluster.run_moorage()

    (urgent,) = await cluster.apply(pod("urgent", "1", priorityClassName="high"))

    (event,) = await eventually(lambda: cluster.events("Preempted"))
    assert event["regarding"]["name"] == "low"
    assert event["related"]["uid"] == urgent["metadata"]["uid"]
    await cluster.wait_unscheduled("default/urgent")
    pods = await cluster.pods()
    assert pods["default/low"].terminating
    assert pods["default/low"].condition("DisruptionTarget").reason == "PreemptionByScheduler"
    assert pods["default/urgent"].status.nominated_node_name == "n"
    await cluster.delete_pod("default/low")
    await cluster.wait_bound("default/urgent")


async def test_a_plugin_may_bind_through_the_api(cluster, tmp_path):
    (tmp_path / "policy.py").write_text("""
import moorage

class OwnBinder(moorage.PodPlugin):
    async def bind(self, pod, node):
        metadata = {"name": pod.name, "annotations": {"by": "me"}}
        path = f"/api/v1/namespaces/default/pods/{pod.name}/binding"
        binding = {"metadata": metadata, "target": {"name": node}}
        await self.cluster.api.request("POST", path, binding)
        raise OSError("the reply was lost")
""")
    bind = {"enabled": [{"name": "OwnBinder"}], "disabled": [{"name": "*"}]}
    (tmp_path / "config").write_text(json.dumps(settings(profiles=[{"plugins": {"bind": bind}}])))
    await cluster.apply(node("n"), pod("p"))

    moorage = await cluster.run_moorage(
        "--plugin", tmp_path / "policy.py", "--config", tmp_path / "config"
    )

    await eventually(lambda: cluster.events("Scheduled"))
    assert (await cluster.pods())["default/p"].annotations == {"by": "me"}
    await assert_sound(cluster, moorage)


async def test_pods_that_fit_flow_past_many_that_do_not(cluster, proxy):
    await cluster.apply(node("n", cpu="2"))
    await cluster.apply_many([pod(f"large-{i}", "3") for i in range(150)])
    moorage = await cluster.run_moorage(server=proxy.url)
    await cluster.apply(pod("fits"))
    await cluster.wait_bound("default/fits")
    await wait_metric(moorage, "scheduler_pending_pods", 150, queue="unschedulable")
    await wait_metric(moorage, "moorage_backlog", 0, of="conditions")

    await cluster.delete_pod("default/fits")
    await cluster.apply(pod("fits-too"))
    await cluster.wait_bound("default/fits-too")
    await moorage.stop()
    restarted = await cluster.run_moorage(server=proxy.url)
    await wait_metric(restarted, "scheduler_pending_pods", 150, queue="unschedulable")
    await wait_metric(restarted, "moorage_backlog", 0, of="conditions")

    assert len(proxy.seen(STATUS_PATCHES)) == 150
