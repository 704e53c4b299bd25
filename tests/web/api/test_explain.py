import asyncio
import sys

import aiohttp
import pytest
from aiohttp import web

from moorage.jobs.conventions.coscheduling import CoschedulingPodGroup
from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError, MoorageError
from moorage.sandbox.control_plane import free_port
from moorage.web import explaining, trials
from moorage.web.asking import ask, read_explanation
from moorage.web.server import serve
from tests.support import sandbox
from tests.support.builders import in_queue, make, members, node, pod, pod_group
from tests.support.readers import reclaim
from tests.support.world import World, why


async def test_a_pending_pod_has_a_cause_and_remedies_that_leave_no_trace(world, site):
    world.add(*(pod(f"wide-{n}", 7, labels=in_queue("b", "wide")) for n in range(3))).run()
    before = await site.json("/ws/v1/partition/default/nodes")
    found = read_explanation(await ask(site.url, None, [], []), site.url)
    tune, wide = found.fates["default/tune"].why, found.fates["default/wide-0"].why
    assert (tune.cause.kind, wide.cause.kind, len(wide.pods)) == ("quota", "nodes", 3)
    assert "request at most 1 nvidia.com/gpu" in [each.description for each in tune.remedies]
    assert "add 3 nodes like n2" in [each.description for each in wide.remedies]
    assert await site.json("/ws/v1/partition/default/nodes") == before
    assert not world.engine.ready and world.engine.view.recount() == []


async def test_an_evicted_pod_names_who_displaced_it_even_once_it_is_gone(world, site):
    reclaim(world)
    for names in (["train-1"], []), ([], ["default/train"]):
        fate = (await ask(site.url, None, *names))["why"]["default/train-1"]
        assert (fate["state"], fate["node"]) == ("evicted", "n2")
        assert fate["message"].startswith("Preempted on node n2: default/serve needs the room")
        world.finish(*{"train-1"} & {*world.pods}).run()
    answer = await ask(site.url, None, ["serve"], [])
    assert answer["why"]["default/serve"]["state"] == "running"
    assert list(answer["pods"]["default/serve"]["scores"]) == ["n2"]


async def test_a_large_cluster_gets_the_same_answers_from_a_fork(world, site, monkeypatch):
    reclaim(world)
    in_place = [await ask(site.url, None, pods, []) for pods in ([], ["train-1"])]
    explained = []
    explain = explaining.Explainer.explain
    monkeypatch.setattr(
        explaining.Explainer, "explain", lambda *a: explained.append(1) or explain(*a)
    )
    monkeypatch.setattr(trials, "MOST_NODES_IN_PLACE", 2)
    assert [await ask(site.url, None, pods, []) for pods in ([], ["train-1"])] == in_place
    assert not explained, "nothing was tried in the scheduler's own process"
    with pytest.raises(InputError, match="did you mean default/tune"):
        await ask(site.url, None, ["other/tune"], [])


async def test_the_size_of_an_answer_is_bounded(world, site, monkeypatch):
    monkeypatch.setattr(explaining, "MOST_PODS", 3)
    monkeypatch.setattr(explaining, "MOST_JOBS_REMEDIED", 1)
    world.add(*(pod(f"p{n}", 7, labels=in_queue("b", f"app{n}")) for n in range(5))).run()
    answer = await ask(site.url, None, [], [])
    assert [bool(each["remedies"]) for each in answer["why"].values()] == [True, False, False]
    assert "for 1 of 3" in answer["warnings"][0] and "only 3 of 6 pods" in answer["warnings"][1]
    with pytest.raises(InputError, match="at most 100"):
        await ask(site.url, None, ["p0"] * 101, [])


async def test_what_goes_wrong_is_named(site):
    async def other(request):
        return web.Response(text="<html>")

    with pytest.raises(InputError, match=r"no pod other/tune .*did you mean default/tune"):
        await ask(site.url, None, ["other/tune"], [])
    with pytest.raises(InputError, match="is not a URL"):
        await ask("ftp://x", None, [], [])
    with pytest.raises(MoorageError, match="cannot ask"):
        await ask(f"127.0.0.1:{free_port()}", None, [], [])
    with pytest.raises(MoorageError, match="no explanation that we can read"):
        read_explanation({"pods": 1}, "it")
    async with Lifetime() as lifetime:
        address = await serve(lifetime, "127.0.0.1:0", [web.get("/moorage/v1/explain", other)])
        with pytest.raises(MoorageError, match="is that a Moorage"):
            await ask(str(address), None, [], [])


async def test_against_a_real_moorage(cluster, tmp_path):
    async def explain(*flags):
        command = [sys.executable, "-m", "moorage", "explain", "--server", moorage.url, *flags]
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
        out, err = await process.communicate()
        return process.returncode, (out + err).decode()

    async def read(path):
        headers = {"Authorization": "Bearer secret"}
        async with aiohttp.request("GET", moorage.url + path, headers=headers) as answer:
            return await answer.json()

    (token := tmp_path / "token").write_text("secret\n")
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    await cluster.apply(
        kind | {"metadata": {"name": "high"}, "value": 9},
        sandbox.node("n1", cpu="2"),
        sandbox.pod("low", "2", terminationGracePeriodSeconds=0),
        sandbox.pod("stray", schedulerName="elsewhere"),
    )
    (config := tmp_path / "config.yaml").write_text(
        "{apiVersion: kubescheduler.config.k8s.io/v1, kind: KubeSchedulerConfiguration}"
    )
    moorage = await cluster.run_moorage("--token-file", token, "--config", config)
    await cluster.wait_bound("default/low")
    await cluster.apply(sandbox.pod("high", "2", priorityClassName="high"))
    await cluster.wait_bound("default/high")
    await cluster.apply(sandbox.pod("late", "1"))
    await cluster.wait_unscheduled("default/late")

    code, text = await explain()
    assert code == 1 and "give it in --token-file" in text
    pods = [word for name in ("low", "late", "stray", "high") for word in ("--pod", name)]
    code, text = await explain("--token-file", token, *pods)
    assert code == 0, text
    assert "default/low is evicted from n1\n  Preempted on node n1: default/high needs" in text
    assert "add 1 node like n1" in text and "its schedulerName is elsewhere" in text
    assert "default/high runs on n1" in text and "NodeResourcesFit" in text

    config.write_text("{apiVersion: v1")

    async def refused():
        return (await read("/moorage/dashboard/view"))["configuration"]["reloads"]

    (reload,) = await sandbox.eventually(refused)
    assert reload["source"] == "config" and "config.yaml" in reload["problem"]
    (app,) = await read("/ws/v1/partition/default/applications/active")
    assert (len(app["allocations"]), len(app["requests"])) == (1, 1)
    assert app["requests"][0]["triggeredScaleUp"] and "preemptedResource" in app["resourceHistory"]
    assert (await read("/ws/v1/scheduler/healthcheck"))["Healthy"]


def remedies_for(world, name):
    return [each.description for each in why(world.engine, f"uid-{name}").remedies]


def test_a_pod_larger_than_any_node_is_cut_to_the_size_of_a_new_one():
    world = World(node("n", 4), pod("r", 4, on="n"), pod("p", 6)).run()
    assert remedies_for(world, "p") == ["request at most 4 cpu, and add 1 node like n"]


def test_raising_a_quota_is_offered_even_if_it_needs_a_node_too(world):
    assert remedies_for(world, "tune") == [
        "request at most 1 nvidia.com/gpu",
        "raise the maximum of queue root.a to 9 nvidia.com/gpu, and add 1 node like n2",
    ]


def test_a_pod_that_bars_a_zone_is_named_and_new_nodes_go_elsewhere():
    term = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "x"}}}
    away = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    world = World(
        node("a", labels={"zone": "west"}),
        node("b", labels={"zone": "east"}, taints=[{"key": "k", "effect": "NoSchedule"}]),
        pod("hermit", on="a", affinity=away),
        pod("filler", 4, on="b"),
        pod("p", labels={"app": "x"}),
    ).run()
    reasons = why(world.engine, "uid-p").nearest_miss.reasons
    assert reasons == ["the anti-affinity of pod default/hermit keeps it off zone=west"]
    assert remedies_for(world, "p") == ["tolerate the taint k:NoSchedule, and add 1 node like b"]


def test_idle_room_that_is_kept_for_a_gang_is_not_called_full():
    world = World(node("a"), node("b"), pod("r", 4, on="b"))
    world.add(pod_group("g", 2), *members("g", 2, cpu=4)).run(5).add(pod("p", at=15)).run()
    found = why(world.engine, "uid-p")
    assert found.cause.kind == "order" and "reserved for gang default/g" in found.cause.message
    assert remedies_for(world, "p") == [
        'annotate its pods with moorage.dev/interruptible: "true"',
        "add 1 node like a",
    ]
    assert why(world.engine, "uid-g-0").cause.kind == "gang"


def test_a_gang_that_waits_for_its_declared_total_says_so():
    group = make(CoschedulingPodGroup, "g", spec={"minMember": 1, "minResources": {"cpu": "9"}})
    cause = why(World(node("a"), group, *members("g", 1)).run().engine, "uid-g-0").cause
    assert cause.kind == "gang" and "minResources" in cause.message
