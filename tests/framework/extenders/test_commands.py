"""Extenders through `run` and `plan`, and beside the real kube-scheduler."""

import asyncio
import json
import sys

import pytest

from moorage.lifetime import Lifetime
from tests.framework.extenders.stand_in import names, only
from tests.support.live import settings
from tests.support.sandbox import eventually, node, pod

LICENCE = "example.com/licence"
CARDS = """
import moorage

class Cards(moorage.PodPlugin):
    def allocate(self, pod, node):
        return moorage.Allocation({"example.com/card": "3"})
"""


@pytest.fixture
def config(tmp_path):
    def config(*extenders):
        (tmp_path / "config.json").write_text(json.dumps(settings(extenders=extenders)))
        return tmp_path / "config.json"

    return config


def binding_through(cluster):
    async def bind(request):
        metadata = {"name": request["PodName"], "uid": request["PodUID"]}
        path = f"/api/v1/namespaces/{request['PodNamespace']}/pods/{request['PodName']}/binding"
        body = {"metadata": metadata, "target": {"name": request["Node"]}}
        await cluster.client.request("POST", path, body)
        return {}

    return bind


def outline(request):
    """Without what differs from one run to the next."""

    def pod_(manifest):
        return manifest["metadata"].get("name"), manifest["spec"]["containers"]

    brief = {key: value and True for key, value in request.items()}
    if "Pod" in request:
        brief["Pod"] = pod_(request["Pod"])
    if request.get("NodeNames") or request.get("Nodes"):
        brief["names"] = sorted(names(request))
        items = (request["Nodes"] or {}).get("items", [])
        brief["statuses"] = sorted(sorted(each["status"]) for each in items)
    for key in ("NodeNameToVictims", "NodeNameToMetaVictims"):
        for name, victims in (request.get(key) or {}).items():
            pods = [pod_(each) if "spec" in each else list(each) for each in victims["Pods"]]
            brief[key] = name, pods, victims["NumPDBViolations"]
    return brief | {key: request[key] for key in ("PodName", "Node") if key in request}


@pytest.mark.parametrize("cache", [True, False])
async def test_it_hears_from_us_what_it_hears_from_kube_scheduler(cluster, serve, config, cache):
    def filter_(request):
        if cache:
            return {"NodeNames": [name for name in names(request) if name != "a"]}
        items = request["Nodes"]["items"]
        return {"Nodes": {"items": [each for each in items if each["metadata"]["name"] != "a"]}}

    async def preempt(request):
        uid = (await cluster.pods())["default/first"].uid
        return {"NodeNameToMetaVictims": {"c": {"Pods": [{"UID": uid}]}}}

    async def schedule(name):
        extender.calls.clear()
        await cluster.apply(pod("first", "2", schedulerName=name))
        assert await cluster.wait_bound("default/first") == {"default/first": "c"}
        there = {"nodeSelector": {"kubernetes.io/hostname": "c"}, "priorityClassName": "high"}
        await cluster.apply(pod("urgent", "2", schedulerName=name, **there))
        await cluster.wait_bound("default/urgent")
        await cluster.delete_pod("default/urgent")
        return {verb: outline(extender.asked(verb)[0]) for verb in extender.verbs}

    extender = await serve(
        filter=filter_,
        prioritize=lambda request: [{"Host": "c", "Score": 10}],
        preempt=preempt,
        bind=binding_through(cluster),
    )
    high = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 9}
    await cluster.apply(node("a"), node("b"), node("c", "3"), high | {"metadata": {"name": "high"}})
    await cluster.start_kubelet()
    entry = extender.entry(nodeCacheCapable=cache)
    async with Lifetime() as lifetime:
        await cluster.plane.start_kube_scheduler(lifetime, {"extenders": [entry]})
        theirs = await schedule("default-scheduler")
    await cluster.run_moorage("--config", config(entry))

    assert await schedule("moorage") == theirs


async def test_one_that_hangs_delays_only_its_own_pods(cluster, serve, config, tmp_path):
    async def slow(request):
        await released.wait()
        return {"NodeNames": names(request)}

    released = asyncio.Event()
    extender = await serve(filter=slow, bind=binding_through(cluster))
    entry = extender.entry(managedResources=[{"name": LICENCE, "ignoredByScheduler": True}])
    (tmp_path / "cards.py").write_text(CARDS)
    await cluster.apply(node("n"), pod("licensed", resources={LICENCE: "1"}))
    moorage = await cluster.run_moorage(
        "--config", config(entry), "--plugin", tmp_path / "cards.py"
    )
    await eventually(lambda: extender.calls)

    await cluster.apply(pod("plain"))
    await cluster.wait_bound("default/plain")
    assert await cluster.placements() == {"default/plain": "n"}

    released.set()
    await cluster.wait_bound("default/licensed")
    assert [each["PodName"] for each in extender.asked("bind")] == ["licensed"]
    assert (await cluster.pods())["default/licensed"].annotations == {"example.com/card": "3"}

    released.clear()
    await cluster.apply(pod("last", resources={LICENCE: "1"}))
    await eventually(lambda: len(extender.asked("filter")) == 2)
    assert await moorage.stop() == 0
    assert "Unclosed" not in moorage.process.log()


async def test_a_refused_bind_is_reported_and_tried_again(cluster, serve, config):
    extender = await serve(bind=lambda request: {"Error": "the card is locked"})
    await cluster.apply(node("n"), pod("p"))
    await cluster.run_moorage("--config", config(extender.entry()))

    assert (await cluster.wait_unscheduled("default/p", "is locked")).reason == "SchedulerError"
    extender.verbs["bind"] = binding_through(cluster)
    assert await cluster.wait_bound("default/p") == {"default/p": "n"}


async def test_a_plan_asks_but_never_binds(serve, config, tmp_path):
    extender = await serve(filter=only("small"), bind=lambda request: {})
    objects = [node("large", "64"), node("small", "1"), pod("p")]
    (tmp_path / "in.json").write_text(json.dumps({"kind": "List", "items": objects}))
    words = "plan", tmp_path / "in.json", "--config", config(extender.entry()), "-o", "json"

    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "moorage", *words, stdout=asyncio.subprocess.PIPE
    )

    assert json.loads((await process.communicate())[0])["placed"] == {"default/p": "small"}
    assert [verb for verb, _ in extender.calls] == ["filter"]
