"""With default flags, one copy writes, and only on a view that it can trust."""

import asyncio
import json

from moorage.live.leadership import lease_name
from moorage.objects.node import Node
from tests.support.faults import BINDINGS, hold
from tests.support.live import SHORT_LEASE, assert_sound, holder, metric, wait_metric
from tests.support.sandbox import eventually, node, pod

LEADING = "leader_election_master_status"
GPU = "nvidia.com/gpu"


async def test_of_two_copies_one_leads_whatever_their_namespaces(cluster):
    await cluster.apply_many([node(f"n-{i}", resources={GPU: "8"}) for i in range(5)])
    await cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "other"}})
    first = await cluster.run_moorage()
    same = await cluster.run_moorage("--seed=1")
    elsewhere = await cluster.run_moorage(
        "--seed=2", "--namespace=other", kubeconfig=cluster.kubeconfig
    )

    await cluster.apply_many([pod(f"p-{i}", resources={GPU: "8"}) for i in range(15)])

    await wait_metric(first, "scheduler_pending_pods", 10, queue="unschedulable")
    assert [await metric(copy, LEADING) for copy in (first, same, elsewhere)] == [1, 0, 0]
    await wait_metric(first, "scheduler_cache_size", 0, type="assumed_pods")
    assert sorted((await cluster.placements()).values()) == [f"n-{i}" for i in range(5)]
    assert "holds the Lease kube-system/moorage.moorage" in elsewhere.process.log()
    await same.stop()
    await first.stop()
    await wait_metric(elsewhere, LEADING, 1)


async def test_without_the_right_to_the_lease_it_stops_and_says_what_to_grant(cluster):
    account = {"name": "nobody", "namespace": "default"}
    await cluster.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account})
    kubeconfig = cluster.write_kubeconfig(token=await cluster.token("default", "nobody"))

    denied = await cluster.run_moorage(kubeconfig=kubeconfig, wait=False)
    homeless = await cluster.run_moorage(
        "--namespace=typo", kubeconfig=cluster.kubeconfig, wait=False
    )

    assert await asyncio.wait_for(denied.process.wait(), 60) == 1
    assert "grant create, get, list, update and watch on leases" in denied.process.log()
    assert await asyncio.wait_for(homeless.process.wait(), 60) == 1
    assert "create the namespace typo" in homeless.process.log()


async def test_a_copy_that_finds_the_lease_free_lists_once(cluster, proxy):
    await cluster.run_moorage(*SHORT_LEASE, server=proxy.url)

    assert await holder(cluster) and len(proxy.seen(r"GET /api/v1/pods\?limit")) == 1


def test_any_scheduler_name_gives_a_valid_lease_name():
    names = ["default-scheduler", "My_Scheduler", "example.com/gpu-", "..", "a.b"]
    valid = ["default-scheduler", "my-scheduler", "example.com-gpu", "unnamed", "a.b"]
    assert list(map(lease_name, names)) == valid


async def test_a_silent_watch_shows_in_readiness_until_it_speaks(cluster, proxy, tmp_path):
    (tmp_path / "quick.py").write_text("""
import moorage, moorage.kube.informer as informer

assert 1.2 * informer.WATCH_SECONDS + 2 * informer.LATE_SECONDS < 60
informer.WATCH_SECONDS, informer.LATE_SECONDS = 1, 1

class Nothing(moorage.PodPlugin):
    def filter(self, pod, nodes): ...
""")
    await cluster.apply(node("n"))
    moorage = await cluster.run_moorage("--plugin", tmp_path / "quick.py", server=proxy.url)

    async def readiness(text):
        return text in (await moorage.get("/readyz"))[1]

    proxy.pause("pods")
    await cluster.apply(pod("unseen"))

    await eventually(lambda: readiness("pods: the watch has gone silent"))
    await cluster.wait_bound("default/unseen")  # by a list
    proxy.resume("pods")
    await moorage.wait_ready()


async def test_unsent_binds_do_not_go_to_a_deleted_node(cluster, proxy):
    count = 40  # more than are sent at once
    groups = [{"name": "w", "minMember": count, "minResource": {"cpu": "100m"}}]
    annotations = {
        "yunikorn.apache.org/task-group-name": "w",
        "yunikorn.apache.org/task-groups": json.dumps(groups),
    }
    labels = {"applicationId": "job"}
    await cluster.apply(node("doomed"))
    await cluster.apply_many(
        [pod(f"m-{i}", labels=labels, annotations=annotations) for i in range(count)]
    )
    proxy.inject(BINDINGS, hold(gate := asyncio.Event()))
    moorage = await cluster.run_moorage(server=proxy.url)
    await eventually(lambda: len(proxy.seen(BINDINGS)) == 8)

    await cluster.client.delete(Node, "doomed")
    await wait_metric(moorage, "scheduler_cache_size", 0, type="nodes")
    await cluster.apply(node("spare"))
    gate.set()

    placed = await cluster.wait_bound(*(f"default/m-{i}" for i in range(count)))
    assert list(placed.values()).count("spare") == count - 8
    await assert_sound(cluster, moorage)
