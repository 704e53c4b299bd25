"""Situations from public bug reports end as they should on a real API server."""

from pathlib import Path

import pytest
import yaml

from moorage.jobs.yunikorn_labels import is_placeholder
from tests.support.sandbox import eventually

CASES = Path(__file__).parents[1] / "cases"
EXPECTED = yaml.safe_load((CASES / "reports.expect.yaml").read_text())


def is_waiting_pod(manifest):
    return manifest["kind"] == "Pod" and not manifest["spec"].get("nodeName")


def move_counters(manifests):
    """Kubernetes 1.34 wants shared counters in their devices' slice, and later ones in another."""
    slices = [each for each in manifests if each["kind"] == "ResourceSlice"]
    for apart in [each for each in slices if "devices" not in each["spec"]]:
        manifests.remove(apart)
        slices[-1]["spec"]["sharedCounters"] = apart["spec"]["sharedCounters"]
        slices[-1]["spec"]["pool"]["resourceSliceCount"] -= 1


@pytest.mark.parametrize(
    ("name", "arrival"),
    [(name, "backlog") for name in EXPECTED]
    + [(name, "one by one") for name in EXPECTED if "gang" in name],
)
async def test_report(cluster, name, arrival):
    manifests = [*filter(None, yaml.safe_load_all((CASES / f"reports/{name}.yaml").read_text()))]
    move_counters(manifests)
    waiting = sorted(
        filter(is_waiting_pod, manifests), key=lambda pod: pod["metadata"]["creationTimestamp"]
    )
    expected = EXPECTED[name]

    async def ends_as_expected():
        pods = {key: pod for key, pod in (await cluster.pods()).items() if not is_placeholder(pod)}
        assert {*pods} == {*expected["placed"], *expected["pending"]}
        for key, nodes in expected["placed"].items():
            assert pods[key].spec.node_name in nodes, key
            assert not pods[key].terminating, key
        for key in expected["pending"]:
            condition = pods[key].condition("PodScheduled")
            assert condition and condition.status == "False" and condition.message, key
        told = {event["regarding"]["name"] for event in await cluster.events("Preempted")}
        assert told == {key.partition("/")[2] for key in expected["evicted"]}
        return True

    await cluster.apply([each for each in manifests if not is_waiting_pod(each)])
    await cluster.start_kubelet()
    if arrival == "backlog":
        await cluster.apply(waiting)
    moorage = await cluster.run_moorage(
        "--scheduler-name=default-scheduler", "--namespace=yunikorn"
    )
    if arrival == "one by one":
        await cluster.apply(waiting)
    await eventually(ends_as_expected)
    # A stop finishes the writes under way, so a wrong one cannot slip in after the check.
    assert await moorage.stop() == 0
    await ends_as_expected()
