import json

from moorage.kube.client import Patch
from moorage.objects.pod import Pod
from tests.support.live import metric, wait_metric
from tests.support.sandbox import node, pod

DECISIONS = "moorage_shadow_decisions_total"


async def test_a_shadow_reports_on_each_decision_and_writes_nothing(cluster, proxy):
    theirs = {"schedulerName": "default-scheduler"}
    await cluster.apply(node("small", cpu="2"), node("large", cpu="32"))
    await cluster.apply(*(pod(name, "1", **theirs) for name in ("good", "worse", "refused")))
    await cluster.apply(pod("too-big", "2", **theirs), pod("lost", **theirs))
    shadow = await cluster.run_moorage("--shadow", "--leader-elect", server=proxy.url)

    for name, target in (
        ("good", "large"),
        ("worse", "small"),
        ("too-big", "small"),
        ("lost", "x"),
    ):
        binding = {"metadata": {"name": name}, "target": {"name": target}}
        await cluster.client.request(
            "POST", f"/api/v1/namespaces/default/pods/{name}/binding", binding
        )
    no = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "Full."}
    patch = {"status": {"conditions": [no]}}
    await cluster.client.patch(
        Pod, "refused", "default", patch, subresource="status", how=Patch.STRATEGIC
    )

    await wait_metric(shadow, DECISIONS, 5)
    report = json.loads((await shadow.get("/shadow"))[1])
    assert set(report["counts"].values()) == {1}
    found = {each["verdict"]: each for each in report["findings"]}
    assert found["illegal"] == {
        "pod": "default/too-big",
        "verdict": "illegal",
        "theirs": "small",
        "ours": "large",
        "why": "small is ruled out: Insufficient cpu",
    }
    assert (found["differs"]["pod"], found["differs"]["ours"]) == ("default/worse", "large")
    assert "NodeResourcesFit" in found["differs"]["why"]
    assert found["placeable"]["why"] == "it fits large, but they said: Full."
    assert await shadow.stop() == 0
    assert {call.request.method for call in proxy.calls} == {"GET"}


async def test_a_shadow_agrees_with_the_real_kube_scheduler(cluster):
    await cluster.apply(*(node(f"n{i}", cpu=str(2 + i)) for i in range(4)))
    await cluster.plane.start_kube_scheduler(cluster.lifetime)
    shadow = await cluster.run_moorage("--shadow")

    for number in range(10):
        await cluster.apply(
            pod(f"p{number}", f"{300 + 100 * number}m", schedulerName="default-scheduler")
        )
        await wait_metric(shadow, DECISIONS, number + 1)

    assert await metric(shadow, DECISIONS, verdict="agreed") == 10
