"""A waiting pod is placed within its backoff of the event that makes room, not at a sweep."""

import pytest

from moorage.objects.node import ZONE
from moorage.objects.storage import SELECTED_NODE
from tests.plugins.storage import manifests as m
from tests.plugins.storage.cases import DYNAMIC, GPU, LOCAL, ONE_POD, SERVING
from tests.plugins.storage.memory import Memory

WITH_VOLUME, WITH_DEVICE = m.pod("p", "a"), m.pod("p", claims="a")
NODE, IN_ZONE_C = m.node("n1"), m.node("n1", "c")
DISK = {"gcePersistentDisk": {"pdName": "disk"}}
TRACKED = [DYNAMIC, m.claim("a"), m.capacity_tracking()]
FULL = [m.limit("n1", 1), m.bound("a"), m.bound("b")]
TAKEN = [GPU, m.devices("n1", "d0"), m.device_claim("a"), m.allocated("b", "n1", "d0", "x")]
TEMPLATED = m.pod("p", claims=[{"name": "gpu", "resourceClaimTemplateName": "template"}])
OWNED = {"ownerReferences": [{"kind": "Pod", "name": "p", "uid": "uid-p", "controller": True}]}
CLAIM_STATUS = {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "a"}]}


def put(*manifests):
    return lambda world: world.put(manifests)


def remove(*manifests):
    return lambda world: world.remove(manifests)


def holder(*volumes):
    return m.pod("holder", *volumes, on="n1")


# The plugin that the pod waits on, what happens, the cluster before it, the pod, and the event.
ROWS = [
    ("VolumeRestrictions", "claim added", [], WITH_VOLUME, put(m.bound("a"))),
    ("VolumeRestrictions", "disk freed", [holder(DISK)], m.pod("p", DISK), remove(holder())),
    (
        "VolumeRestrictions",
        "claim freed",
        [m.bound("a", modes=ONE_POD), holder("a")],
        WITH_VOLUME,
        remove(holder()),
    ),
    ("VolumeBinding", "volume added", [LOCAL, m.claim("a")], WITH_VOLUME, put(m.volume("x"))),
    (
        "VolumeBinding",
        "volume freed",
        [LOCAL, m.claim("a"), m.volume("x", kept_for="b")],
        WITH_VOLUME,
        put(m.volume("x")),
    ),
    ("VolumeBinding", "claim bound", [m.claim("a")], WITH_VOLUME, put(m.bound("a"))),
    (
        "VolumeBinding",
        "selection withdrawn",
        [DYNAMIC, m.claim("a", metadata={"annotations": {SELECTED_NODE: "gone"}})],
        WITH_VOLUME,
        put(m.claim("a")),
    ),
    ("VolumeBinding", "class added", [m.claim("a")], WITH_VOLUME, put(DYNAMIC)),
    ("VolumeBinding", "class changed", [LOCAL, m.claim("a")], WITH_VOLUME, put(DYNAMIC)),
    (
        "VolumeBinding",
        "node relabelled",
        [LOCAL, m.claim("a"), m.volume("x", "c")],
        WITH_VOLUME,
        put(IN_ZONE_C),
    ),
    (
        "VolumeBinding",
        "node added",
        [LOCAL, m.claim("a"), m.volume("x", "n2")],
        WITH_VOLUME,
        put(m.node("n2")),
    ),
    ("VolumeBinding", "capacity added", TRACKED, WITH_VOLUME, put(m.capacity("k", "n1", 5))),
    (
        "VolumeBinding",
        "capacity raised",
        [TRACKED, m.capacity("k", "n1", 0)],
        WITH_VOLUME,
        put(m.capacity("k", "n1", 5)),
    ),
    ("VolumeBinding", "driver stops tracking", TRACKED, WITH_VOLUME, remove(m.capacity_tracking())),
    (
        "VolumeBinding",
        "promise dropped",
        [LOCAL, m.volume("x"), m.claim("a"), m.claim("b"), m.pod("holder", "b")],
        WITH_VOLUME,
        remove(holder()),
    ),
    ("VolumeZone", "volume added", m.bound("a")[1:], WITH_VOLUME, put(m.bound("a")[0])),
    (
        "VolumeZone",
        "volume relabelled",
        [m.node("n1", "a"), m.bound("a", labels={ZONE: "c"})],
        WITH_VOLUME,
        put(m.bound("a")),
    ),
    (
        "VolumeZone",
        "node relabelled",
        [m.node("n1", "a"), m.bound("a", labels={ZONE: "c"})],
        WITH_VOLUME,
        put(IN_ZONE_C),
    ),
    ("NodeVolumeLimits", "limit raised", [FULL, holder("b")], WITH_VOLUME, put(m.limit("n1", 2))),
    ("NodeVolumeLimits", "pod deleted", [FULL, holder("b")], WITH_VOLUME, remove(holder())),
    (
        "NodeVolumeLimits",
        "volume detached",
        [FULL, m.attachment("b", "n1")],
        WITH_VOLUME,
        remove(m.attachment("b", "n1")),
    ),
    (
        "NodeVolumeLimits",
        "claim turns out to share a disk",
        [FULL, holder("b")],
        WITH_VOLUME,
        put(m.bound("b", csi={"driver": m.CSI, "volumeHandle": "a"})),
    ),
    (
        "DynamicResources",
        "claim added",
        [GPU, m.devices("n1", "d0")],
        WITH_DEVICE,
        put(m.device_claim("a")),
    ),
    (
        "DynamicResources",
        "class added",
        [m.devices("n1", "d0"), m.device_claim("a")],
        WITH_DEVICE,
        put(GPU),
    ),
    (
        "DynamicResources",
        "class changed",
        [m.device_class("gpu", "false"), m.devices("n1", "d0"), m.device_claim("a")],
        WITH_DEVICE,
        put(GPU),
    ),
    (
        "DynamicResources",
        "slice added",
        [GPU, m.device_claim("a")],
        WITH_DEVICE,
        put(m.devices("n1", "d0")),
    ),
    ("DynamicResources", "slice changed", TAKEN, WITH_DEVICE, put(m.devices("n1", "d0", "d1"))),
    ("DynamicResources", "other claim freed", TAKEN, WITH_DEVICE, put(m.device_claim("b"))),
    ("DynamicResources", "other claim deleted", TAKEN, WITH_DEVICE, remove(m.device_claim("b"))),
    (
        "DynamicResources",
        "node relabelled",
        [GPU, m.devices("c", "d0"), m.device_claim("a")],
        WITH_DEVICE,
        put(IN_ZONE_C),
    ),
    (
        "DynamicResources",
        "node added",
        [GPU, m.devices("n2", "d0"), m.device_claim("a")],
        WITH_DEVICE,
        put(m.node("n2")),
    ),
    (
        "DynamicResources",
        "grant dropped",
        [TAKEN, m.device_claim("b"), m.pod("holder", claims="b")],
        WITH_DEVICE,
        remove(holder()),
    ),
    (
        "DynamicResources",
        "taint rule deleted",
        [GPU, m.devices("n1", "d0"), m.device_claim("a"), m.taint_rule()],
        WITH_DEVICE,
        remove(m.taint_rule()),
    ),
    (
        "NodeResourcesFit",
        "devices for a limit added",
        [SERVING],
        m.pod("p", gpus=1),
        put(m.devices("n1", "d0")),
    ),
    (
        "NodeVolumeLimits",
        "required driver installed",
        [m.bound("a"), m.capacity_tracking() | {"spec": {"preventPodSchedulingIfMissing": True}}],
        WITH_VOLUME,
        put(m.limit("n1", 9)),
    ),
    (
        "DynamicResources",
        "own status set",
        [GPU, m.devices("n1", "d0"), m.device_claim("a", metadata=OWNED)],
        TEMPLATED,
        put(TEMPLATED | {"status": CLAIM_STATUS}),
    ),
]


@pytest.mark.parametrize(
    ("plugin", "before", "pod", "event"),
    [pytest.param(plugin, *rest, id=f"{plugin}: {what}") for plugin, what, *rest in ROWS],
)
def test_the_event_wakes_the_pod(plugin, before, pod, event):
    world = Memory(before, cluster=[NODE]).run().put(pod).run(20)
    assert world.engine.view.tasks["uid-p"].cause.plugins == (plugin,)
    event(world)
    assert "p" in world.run(10).placed


def test_pods_that_only_arrive_wake_nobody():
    world = Memory(LOCAL, GPU, m.claim("a"), m.device_claim("a"), cluster=[NODE])
    world.put(WITH_VOLUME, m.pod("q", claims="a")).run(20)
    world.put(m.pod("plain"), NODE).run(20)
    assert [world.engine.view.tasks[f"uid-{name}"].attempts for name in "pq"] == [1, 1]
