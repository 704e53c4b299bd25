"""Races, lagging watches and kills, on a real API server, with only the rights in deploy/."""

import asyncio
import json

import pytest

from moorage.kube.client import Patch
from moorage.objects.resource_claims import ResourceClaim
from moorage.objects.storage import SELECTED_NODE, PersistentVolume, PersistentVolumeClaim
from tests.plugins.storage import manifests as m
from tests.plugins.storage.cases import DYNAMIC, GPU, LOCAL, NO_DEVICES, NO_MATCH, ONE_POD, SERVING
from tests.plugins.storage.server import NAMESPACE, start_provisioner, start_pv_controller
from tests.support.faults import BINDINGS, Proxy, hold, lose_reply, refuse
from tests.support.live import wait_metric
from tests.support.sandbox import eventually

ALLOCATIONS = r"PATCH .*/resourceclaims/[^/]+/status"
POD_GROUPS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: podgroups.scheduling.x-k8s.io}
spec:
  group: scheduling.x-k8s.io
  names: {kind: PodGroup, plural: podgroups}
  scope: Namespaced
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources: {status: {}}
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


def by_pod(held):
    return {pod: devices for devices, pods in held.values() for pod in pods}


class Rig:
    def __init__(self, cluster, proxy):
        self.cluster, self.proxy = cluster, proxy

    async def put(self, *manifests):
        await self.cluster.apply(m.flatten(manifests))

    async def start(self, *flags):
        flags = "--scheduler-name", "side", *flags
        return await self.cluster.run_moorage(*flags, server=self.proxy.url)

    async def node_of(self, name):
        (node,) = (await self.cluster.wait_bound(f"case/{name}")).values()
        return node.removeprefix("side-")

    async def waits(self, name, reason):
        await self.cluster.wait_unscheduled(f"case/{name}", reason)

    async def devices(self):
        """For each allocated claim, its devices and the pods that it is reserved for."""
        return {
            claim.name: (
                [f"{pool}/{name}" for _, pool, name in claim.status.allocation.exclusive],
                sorted(each.name for each in claim.status.reserved_for),
            )
            for claim in await self.cluster.client.list(ResourceClaim)
            if claim.status.allocation
        }

    async def until_devices(self, wanted):
        async def check():
            assert await self.devices() == wanted
            return True

        await eventually(check)

    async def claim(self, name):
        return await self.cluster.client.get(PersistentVolumeClaim, name, "case")

    async def selected_node(self, name):
        async def selected():
            return (await self.claim(name)).annotations.get(SELECTED_NODE)

        return await eventually(selected)


@pytest.fixture
async def rig(cluster):
    await cluster.apply(NAMESPACE, m.nodes())
    return Rig(cluster, await Proxy(cluster).start())


async def test_of_pods_that_race_exactly_one_wins_though_the_watches_lag(rig):
    names = "abcd"
    await rig.put(LOCAL, m.volume("x"), GPU, m.devices(None, "d0"), m.bound("one", modes=ONE_POD))
    await rig.put([[m.claim(name), m.device_claim(name)] for name in names])
    await start_pv_controller(rig.cluster)
    await rig.start()
    for plural in ("persistentvolumes", "persistentvolumeclaims", "resourceclaims"):
        rig.proxy.pause(plural)
    races = {
        NO_MATCH: [m.pod(f"volume-{name}", name) for name in names],
        NO_DEVICES: [m.pod(f"device-{name}", claims=name) for name in names],
        "ReadWriteOncePod": [m.pod(f"exclusive-{name}", "one") for name in names],
    }
    await rig.cluster.apply_many(m.flatten(races.values()))

    async def three_placed():
        return len(placed := await rig.cluster.placements()) >= 3 and placed

    placed = await eventually(three_placed)
    for reason, pods in races.items():
        losers = [n for each in pods if f"case/{(n := each['metadata']['name'])}" not in placed]
        assert len(losers) == 3
        for name in losers:
            await rig.waits(name, reason)
    assert len(await rig.devices()) == 1


@pytest.mark.parametrize("reply_lost", [False, True])
async def test_a_device_stays_taken_after_its_pod_until_the_watch_shows_our_write(rig, reply_lost):
    await rig.put(GPU, m.devices("n2", "d0"), m.device_claim("a"), m.device_claim("b"))
    await rig.start()
    rig.proxy.pause("resourceclaims")
    rig.proxy.inject(ALLOCATIONS, lose_reply, times=int(reply_lost))
    await rig.put(m.pod("p", claims="a"))
    assert await rig.node_of("p") == "n2"
    await rig.cluster.delete_pod("case/p")
    await rig.put(m.pod("q", claims="b"))
    await rig.waits("q", NO_DEVICES)
    assert await rig.devices() == {"a": (["n2/d0"], ["p"])}
    rig.proxy.resume("resourceclaims")
    await rig.cluster.start_controllers("resourceclaim-controller")
    assert await rig.node_of("q") == "n2"
    assert await rig.devices() == {"b": (["n2/d0"], ["q"])}


async def test_a_volume_taken_behind_a_lagging_watch_is_left_alone(rig):
    await rig.put(LOCAL, m.volume("x", "n1"), m.volume("y", "n3"), m.claim("a"))
    await start_pv_controller(rig.cluster)
    await rig.start()
    rig.proxy.pause("persistentvolumes")
    await rig.put(m.volume("x", "n1", kept_for="stranger"), m.pod("p", "a"))
    await rig.waits("p", 'persistentvolume "case-x" is no longer available')
    rig.proxy.resume("persistentvolumes")
    assert await rig.node_of("p") == "n3"
    assert (
        await rig.cluster.client.get(PersistentVolume, "case-x")
    ).spec.claim_ref.name == "stranger"


async def test_after_a_kill_between_pre_bind_and_bind_the_gang_keeps_what_it_was_given(rig):
    await rig.cluster.apply(POD_GROUPS)
    await rig.put(LOCAL, m.volume("x", "n2"), m.claim("static"))
    await rig.put(m.storage_class("cloud", m.CSI, zones="b"), m.claim("new", of="cloud"))
    await rig.put(GPU, m.devices("n4", "d0"), m.device_claim("a"), m.device_claim("b"))
    await rig.put(m.gang(m.pod("p", "static"), m.pod("q", "new"), m.pod("r", claims="a")))
    await start_pv_controller(rig.cluster)
    await start_provisioner(rig.cluster)
    rig.proxy.inject(BINDINGS, hold(asyncio.Event()))
    first = await rig.start()
    await eventually(lambda: len(rig.proxy.seen(BINDINGS)) >= 3)
    await rig.cluster.kill(first)
    rig.proxy.heal()
    # Each would now choose n1, and another pod wants the device.
    await rig.put(m.volume("better", "n1"), m.devices("n1", "d0"))
    await rig.put(m.pod("thief", claims="b", only="n4"))
    assert await rig.cluster.placements() == {}
    await rig.start()
    assert [await rig.node_of(name) for name in "pqr"] == ["n2", "n3", "n4"]
    await rig.waits("thief", NO_DEVICES)
    assert await rig.devices() == {"a": (["n4/d0"], ["r"])}


async def test_after_a_kill_during_provisioning_the_selected_node_is_kept(rig):
    await rig.put(DYNAMIC, m.claim("a"), m.node("n1", "a") | {"spec": {"unschedulable": True}})
    await start_pv_controller(rig.cluster)
    first = await rig.start()
    await rig.put(m.pod("p", "a"))
    assert await rig.selected_node("a") == "side-n2"
    await rig.cluster.kill(first)
    await rig.put(m.node("n1", "a") | {"spec": {"unschedulable": False}})
    polls = len(rig.proxy.seen("GET .*/persistentvolumeclaims/a"))
    await rig.start()
    await eventually(lambda: len(rig.proxy.seen("GET .*/persistentvolumeclaims/a")) > polls)
    assert await rig.cluster.placements() == {}
    await start_provisioner(rig.cluster)
    assert await rig.node_of("p") == "n2"


async def test_a_provisioner_may_refuse_a_node_or_take_too_long(rig, tmp_path):
    profile = {"pluginConfig": [{"name": "VolumeBinding", "args": {"bindTimeoutSeconds": 4}}]}
    kind = {"apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration"}
    (config := tmp_path / "config.json").write_text(json.dumps(kind | {"profiles": [profile]}))
    await rig.put(DYNAMIC, m.claim("a"), m.claim("b"))
    await rig.start("--config", config)
    await rig.put(m.pod("refused", "a"), m.pod("slow", "b"))
    await rig.selected_node("a")
    withdrawal = {"metadata": {"annotations": {SELECTED_NODE: None}}}
    await rig.cluster.client.patch(PersistentVolumeClaim, "a", "case", withdrawal, how=Patch.MERGE)
    await rig.waits("refused", 'provisioning failed for PVC "a"')
    await rig.waits("slow", "binding volumes: context deadline exceeded")
    assert await rig.cluster.placements() == {}


async def test_a_gang_that_fails_in_pre_bind_holds_no_devices(rig):
    await rig.cluster.apply(POD_GROUPS)
    await rig.put(GPU, m.devices("n2", *"012"), [m.device_claim(name) for name in "abs"])
    await rig.put(m.gang(m.pod("p", claims="sa"), m.pod("q", claims="sb")))

    async def refuse_once_the_others_are_written(call):
        if (await rig.devices()).keys() != {"a", "s"}:
            await eventually(lambda: rig.proxy.seen("PATCH .*/resourceclaims/a/status"))
        return await refuse(403)(call)

    rig.proxy.inject("PATCH .*/resourceclaims/b/status", refuse_once_the_others_are_written)
    await rig.start()
    await rig.waits("p", 'running PreBind plugin "DynamicResources"')
    await rig.until_devices({})
    assert await rig.cluster.placements() == {}
    rig.proxy.heal()
    assert [await rig.node_of(name) for name in "pq"] == ["n2", "n2"]
    held = await rig.devices()
    assert {name: pods for name, (_, pods) in held.items()} == {
        "a": ["p"],
        "b": ["q"],
        "s": ["p", "q"],
    }
    assert len({device for (device,), _ in held.values()}) == 3


async def test_a_refused_bind_gives_back_only_its_own_reservation(rig):
    await rig.put(GPU, m.devices("n2", "d0"), m.device_claim("a"), m.pod("p", claims="a"))
    await rig.start()
    await rig.node_of("p")
    rig.proxy.inject(BINDINGS, refuse(403))
    await rig.put(m.pod("q", claims="a"))
    await rig.waits("q", "running Bind plugin")
    await rig.until_devices({"a": (["n2/d0"], ["p"])})


async def test_an_idle_allocation_in_the_way_is_freed_and_made_again(rig):
    await rig.put(GPU, m.devices("n1", "d0"), m.devices("n3", "d0"), m.allocated("a", "n1", "d0"))
    await rig.put(m.pod("p", claims="a", only="b"))
    await rig.start()
    assert await rig.node_of("p") == "n3"
    assert await rig.devices() == {"a": (["n3/d0"], ["p"])}


@pytest.mark.parametrize("taken", [False, True], ids=["only its version", "reserved by another"])
async def test_a_claim_that_changed_unseen_is_freed_only_if_still_idle(rig, taken):
    await rig.put(GPU, m.devices("n1", "d0"), m.devices("n3", "d0"), m.allocated("a", "n1", "d0"))
    moorage = await rig.start()
    rig.proxy.pause("resourceclaims")
    unread = {"devices": [{"driver": m.GPUS, "pool": "n1", "device": "d0", "data": {"up": True}}]}
    change = m.allocated("a", "n1", "d0", consumers=["other"])["status"] if taken else unread
    await rig.cluster.client.patch(
        ResourceClaim, "a", "case", {"status": change}, subresource="status"
    )

    await rig.put(m.pod("p", claims="a", only="b"))
    await rig.waits("p", "deallocation of ResourceClaim completed")
    await wait_metric(moorage, "moorage_backlog", 0)

    assert await rig.devices() == ({"a": (["n1/d0"], ["other"])} if taken else {})
    rig.proxy.resume("resourceclaims")
    await (rig.waits("p", "still not schedulable") if taken else rig.node_of("p"))


async def test_a_pod_waits_for_the_controllers_to_make_its_claims(rig):
    template = m.device_claim("template")
    template |= {"kind": "ResourceClaimTemplate", "spec": {"spec": template["spec"]}}
    scratch = {"ephemeral": {"volumeClaimTemplate": {"spec": m.claim("")["spec"]}}}
    await rig.put(GPU, m.devices("b", "d0"), template, LOCAL, m.volume("x"))
    await rig.put(
        m.pod("p", scratch, claims=[{"name": "gpu", "resourceClaimTemplateName": "template"}])
    )
    await rig.start()
    await start_pv_controller(
        rig.cluster, "resourceclaim-controller", "ephemeral-volume-controller"
    )
    assert await rig.node_of("p") == "n3"
    assert (await rig.claim("p-v0")).spec.volume_name == "case-x"
    assert list((await rig.devices()).values()) == [(["b/d0"], ["p"])]


async def test_claims_for_limits_outlive_no_failure_and_no_pod(rig):
    """No controller runs here, so whatever is cleared away, Moorage clears."""

    async def claim_of(name):
        status = (await rig.cluster.pods())[f"case/{name}"].status.extended_resource_claim_status
        return status and status.resource_claim_name

    await rig.put(SERVING, m.devices("n2", "d0", "d1"), m.pod("p", gpus=1))
    rig.proxy.inject(BINDINGS, refuse(403))
    first = await rig.start("--leader-elect=false")
    await rig.waits("p", "running Bind plugin")
    await rig.until_devices({})
    rig.proxy.heal()
    rig.proxy.inject(BINDINGS, hold(asyncio.Event()))
    await eventually(lambda: claim_of("p"))
    await eventually(rig.devices)
    await rig.cluster.kill(first)
    rig.proxy.heal()

    await rig.put(m.devices("n1", "d0"))  # which p now prefers
    rig.proxy.inject("POST .*/resourceclaims$", lose_reply, times=1)
    await rig.start("--leader-elect=false")
    assert await rig.node_of("p") == "n1"
    await rig.put(m.pod("q", gpus=2))
    await rig.node_of("q")
    await rig.cluster.delete_pod("case/p")
    await rig.put(m.device_claim("a"), m.pod("r", claims="a"))
    await rig.node_of("r")

    assert by_pod(await rig.devices()) == {"q": ["n2/d0", "n2/d1"], "r": ["n1/d0"]}
    claims = await rig.cluster.client.list(ResourceClaim)
    assert {each.name for each in claims} == {"a", await claim_of("q")}
