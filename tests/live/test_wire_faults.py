"""`moorage run` on a real API server, with faults injected between the two."""

import asyncio

import pytest

from moorage.kube.client import Patch
from moorage.live.binder import CONCURRENT_BINDS
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from tests.support.faults import BINDINGS, hold, lose_reply, lose_request, refuse
from tests.support.live import (
    POD_LISTS,
    STATUS_PATCHES,
    assert_sound,
    holder,
    metric,
    wait_metric,
)
from tests.support.sandbox import eventually, node, pod, priority_class


def on(name):
    return {"nodeSelector": {"kubernetes.io/hostname": name}}


async def test_nothing_is_placed_until_every_list_is_applied(cluster, proxy):
    await cluster.apply(node("n", cpu="1"), pod("new", "1"), pod("running", "1", nodeName="n"))
    gate = asyncio.Event()
    proxy.inject(POD_LISTS, hold(gate))
    moorage = await cluster.run_moorage(server=proxy.url, wait=False)

    async def only_pods_are_missing():
        status, text = await moorage.get("/readyz")
        return status == 500 and "waiting for the list of pods\n" in text

    await eventually(only_pods_are_missing)
    assert await moorage.get("/livez") == (200, "ok")
    gate.set()

    await cluster.wait_unscheduled("default/new", "Insufficient cpu")
    assert await moorage.get("/readyz") == (200, "ok")
    assert not proxy.seen(BINDINGS)


async def test_a_bind_whose_reply_is_lost_counts_once(cluster, proxy):
    async def time_out(call):
        await call.forward()
        return await refuse(504)(call)

    await cluster.apply(node("n", cpu="3"))
    moorage = await cluster.run_moorage(server=proxy.url)
    proxy.inject("POST .*/reset/binding", lose_reply)
    proxy.inject("POST .*/timeout/binding", time_out)
    proxy.inject("POST .*/never-arrived/binding", lose_request, times=1)

    await cluster.apply(pod("reset", "1"), pod("timeout", "1"), pod("never-arrived", "1"))

    await wait_metric(moorage, "scheduler_schedule_attempts_total", 3, result="scheduled")
    assert len(await cluster.placements()) == 3
    assert not proxy.seen(STATUS_PATCHES)
    assert await metric(moorage, "moorage_ambiguous_binds_total") == 3
    await assert_sound(cluster, moorage)


@pytest.mark.parametrize("fault", [lose_request, refuse(409)], ids=["lost", "unexplained 409"])
async def test_a_bind_that_was_given_up_cannot_land_later(cluster, proxy, fault):
    await cluster.apply(node("n", cpu="1"), pod("unlucky", "1"), pod("next", "1"))
    proxy.inject("POST .*/unlucky/binding", fault)
    moorage = await cluster.run_moorage(server=proxy.url)
    await cluster.wait_bound("default/next")

    late = [await call.forward() for call in proxy.seen("POST .*/unlucky/binding")]

    assert {answer.status for answer in late} == {409}
    await assert_sound(cluster, moorage)


@pytest.mark.parametrize(
    ("code", "message"),
    [(403, "denied by policy"), (404, "no route"), (500, 'failed calling webhook "check"')],
)
async def test_a_refused_bind_frees_the_room_and_backs_off(cluster, proxy, journal, code, message):
    await cluster.apply(node("n", cpu="1"), pod("refused", "1"), pod("waiting", "1"))
    proxy.inject("POST .*/refused/binding", refuse(code, message))
    moorage = await cluster.run_moorage(*journal.flags(), server=proxy.url)

    condition = await cluster.wait_unscheduled("default/refused", message)
    assert condition.reason == "SchedulerError"
    assert condition.message.startswith('running Bind plugin "DefaultBinder": ')
    await cluster.wait_bound("default/waiting")
    assert "unreserve first refused" in journal.lines()
    assert len(proxy.seen("POST .*/refused/binding")) <= 8
    await assert_sound(cluster, moorage)


async def test_room_stays_taken_while_the_watch_lags(cluster, proxy):
    await cluster.apply(node("n", cpu="1"), pod("first", "1"), pod("second", "1"))
    proxy.pause("pods")
    moorage = await cluster.run_moorage(server=proxy.url)
    await cluster.wait_bound("default/first")

    await cluster.apply(node("tiny", cpu="500m"))  # makes the scheduler look at the second again
    await cluster.apply(node("small", cpu="1"))

    assert await cluster.wait_bound("default/second") == {"default/second": "small"}
    assert await metric(moorage, "scheduler_cache_size", type="pods") == 2
    proxy.resume("pods")
    await assert_sound(cluster, moorage)


async def test_a_namesake_inherits_no_bind_and_no_condition(cluster, proxy):
    await cluster.apply(node("a", cpu="1"), node("b", cpu="1"), node("c", cpu="1"))
    await cluster.apply(pod("binding", "1", **on("a")), pod("failing", "9"))
    gate = asyncio.Event()
    proxy.inject(BINDINGS, hold(gate), times=1)
    proxy.inject(STATUS_PATCHES, hold(gate), times=1)
    moorage = await cluster.run_moorage(server=proxy.url)
    await eventually(lambda: proxy.seen(BINDINGS) and proxy.seen(STATUS_PATCHES))
    proxy.pause("pods")
    await cluster.delete_pod("default/binding")
    await cluster.delete_pod("default/failing")
    await cluster.apply(pod("binding", "1", **on("b")), pod("failing", "1", **on("c")))

    gate.set()
    await wait_metric(moorage, "moorage_backlog", 0)
    assert all(not each.status.conditions for each in (await cluster.pods()).values())
    proxy.resume("pods")

    placed = await cluster.wait_bound("default/binding", "default/failing")
    assert placed == {"default/binding": "b", "default/failing": "c"}
    await assert_sound(cluster, moorage)


async def test_a_relist_frees_and_moves_usage_exactly(cluster, proxy):
    await cluster.apply(*(node(name, cpu="1") for name in "abcd"))
    await cluster.apply(pod("deleted", "1", nodeName="a"), pod("moved", "1", nodeName="b"))
    await cluster.apply(pod("assumed", "1", **on("c")))
    proxy.pause("pods")
    moorage = await cluster.run_moorage(server=proxy.url)
    await cluster.wait_bound("default/assumed")
    for name in ("deleted", "moved", "assumed"):
        await cluster.delete_pod(f"default/{name}")
    await cluster.apply(pod("moved", "1", nodeName="d"), *(pod(f"new-{i}", "1") for i in range(4)))

    await proxy.expire("pods")

    placed = await cluster.wait_bound(*(f"default/new-{i}" for i in range(3)))
    assert sorted(placed.values()) == ["a", "b", "c"]
    await cluster.wait_unscheduled("default/new-3", "4 Insufficient cpu")
    await assert_sound(cluster, moorage)


async def test_scheduling_resumes_after_the_server_was_away(cluster, proxy):
    await cluster.apply(node("n", cpu="2"))
    moorage = await cluster.run_moorage(server=proxy.url)
    await eventually(lambda: proxy.watching("pods") and proxy.watching("nodes"))
    proxy.inject("", lose_request)
    await cluster.apply(pod("in-flight", "1"))
    await eventually(lambda: proxy.seen(BINDINGS))
    await proxy.cut("pods", b'{"type":"ADD')
    await proxy.cut("nodes")
    await cluster.apply(node("m", cpu="4"), pod("meanwhile", "4"))
    await wait_metric(moorage, "moorage_watch_up", 0, resource="pods")

    proxy.heal()

    await cluster.wait_bound("default/in-flight", "default/meanwhile")
    await assert_sound(cluster, moorage)


async def test_usage_outlives_a_node_that_is_recreated_under_a_bind(cluster, proxy):
    await cluster.apply(node("n", cpu="2"), pod("running", "1", nodeName="n"), pod("binding", "1"))
    gate = asyncio.Event()
    proxy.inject(BINDINGS, hold(gate))
    moorage = await cluster.run_moorage(server=proxy.url)
    await eventually(lambda: proxy.seen(BINDINGS))

    await cluster.client.delete(Node, "n")
    await wait_metric(moorage, "scheduler_cache_size", 0, type="nodes")
    await cluster.apply(pod("late", "1"))
    await cluster.wait_unscheduled("default/late", "no nodes available")
    gate.set()
    await cluster.wait_bound("default/binding")
    await cluster.apply(node("n", cpu="2"))
    await wait_metric(moorage, "scheduler_cache_size", 1, type="nodes")
    await cluster.apply(pod("later", "1"))

    await cluster.wait_unscheduled("default/later", "Insufficient cpu")
    await assert_sound(cluster, moorage)


async def test_a_storm_of_429s_loses_nothing(cluster, proxy):
    await cluster.apply(node("n", cpu="100"))
    await cluster.apply_many([pod(f"p-{i}") for i in range(100)])
    proxy.inject(BINDINGS, refuse(429, **{"Retry-After": "1"}))
    moorage = await cluster.run_moorage(
        "--leader-elect", "--leader-elect-retry-period=200ms", server=proxy.url
    )
    await eventually(lambda: len(proxy.seen(BINDINGS)) >= 2 * CONCURRENT_BINDS)
    await eventually(lambda: len(proxy.seen("PUT .*/leases/")) >= 2)
    times = {}
    for call in proxy.seen(BINDINGS):
        times.setdefault(call.line, []).append(call.time)
    proxy.heal()

    assert len(times) == CONCURRENT_BINDS
    assert all(each[1] - each[0] >= 0.99 for each in times.values() if each[1:])
    await cluster.wait_bound(*(f"default/p-{i}" for i in range(100)))
    assert await holder(cluster) and not proxy.seen(STATUS_PATCHES)
    await assert_sound(cluster, moorage)


async def test_a_namesake_of_a_victim_is_never_deleted(cluster, proxy):
    await cluster.apply(node("n", cpu="1"), node("spare", cpu="100m"), priority_class("high", 10))
    await cluster.apply(
        pod("victim", "1", nodeName="n"), pod("urgent", "1", priorityClassName="high")
    )
    gate = asyncio.Event()
    proxy.inject("PATCH .*/victim/status", hold(gate))
    moorage = await cluster.run_moorage(server=proxy.url)
    await eventually(lambda: proxy.seen("PATCH .*/victim/status"))
    await cluster.delete_pod("default/victim")
    await cluster.apply(pod("victim", nodeName="spare"))

    gate.set()

    await cluster.wait_bound("default/urgent")
    await eventually(lambda: proxy.seen("DELETE"))
    await wait_metric(moorage, "moorage_backlog", 0)
    namesake = (await cluster.pods())["default/victim"]
    assert not namesake.terminating and namesake.condition("DisruptionTarget") is None
    assert await cluster.events("Preempted") == []


async def test_the_view_follows_another_writers_bind(cluster, proxy):
    await cluster.apply(node("ours", cpu="1"), node("theirs", cpu="1"), pod("p", "1", **on("ours")))
    gate = asyncio.Event()
    proxy.inject(BINDINGS, hold(gate))
    moorage = await cluster.run_moorage(server=proxy.url)
    await eventually(lambda: proxy.seen(BINDINGS))
    proxy.pause("pods")
    binding = {"metadata": {"name": "p"}, "target": {"name": "theirs"}}
    await cluster.client.request("POST", "/api/v1/namespaces/default/pods/p/binding", binding)
    gate.set()
    await wait_metric(moorage, "scheduler_schedule_attempts_total", 1, result="error")
    await wait_metric(moorage, "moorage_backlog", 0)
    proxy.resume("pods")

    await cluster.apply(pod("next", "1"), pod("one-too-many", "1"))

    assert await cluster.wait_bound("default/next") == {"default/next": "ours"}
    await cluster.wait_unscheduled("default/one-too-many", "2 Insufficient cpu")
    assert (await cluster.pods())["default/p"].condition("PodScheduled").status == "True"
    await assert_sound(cluster, moorage)


async def test_the_view_follows_a_resize_and_a_pod_made_with_its_node(cluster):
    async def resize(cpu):
        container = {"name": "main", "resources": {"requests": {"cpu": cpu}}}
        patch = {"spec": {"containers": [container]}}
        await cluster.client.patch(
            Pod, "elastic", "default", patch, subresource="resize", how=Patch.STRATEGIC
        )

    await cluster.apply(node("n", cpu="3"), pod("elastic", "1", nodeName="n"))
    moorage = await cluster.run_moorage()
    await resize("2")
    await cluster.apply(pod("static", "1", nodeName="n"), pod("p", "1"))
    await cluster.wait_unscheduled("default/p", "Insufficient cpu")

    await resize("1")

    await cluster.wait_bound("default/p")
    await assert_sound(cluster, moorage)
