"""Situations, and what becomes of each pod in turn: a node, or part of the reason that it waits.

They run on the engine alone, and beside the real kube-scheduler.
"""

from typing import NamedTuple

from moorage.objects.node import ZONE
from moorage.objects.storage import BIND_COMPLETED, SELECTED_NODE
from tests.plugins.storage.manifests import (
    CSI,
    GPU_LIMIT,
    GPUS,
    MEMORY,
    ZONES,
    allocated,
    attachment,
    attribute,
    bound,
    capacity,
    capacity_tracking,
    claim,
    container,
    device,
    device_claim,
    device_class,
    devices,
    limit,
    mig,
    part,
    pod,
    storage_class,
    taint_rule,
    volume,
    want,
)


class Case(NamedTuple):
    objects: list
    steps: list[tuple[dict, str | None]]


def is_as_expected(outcome, expected):
    return outcome == expected or (expected not in ZONES and expected in outcome)


NO_MATCH = "node(s) didn't find available persistent volumes to bind"
NO_SPACE = "node(s) did not have enough free storage"
TOO_MANY = "node(s) exceed max volume count"
NO_DISK = "node(s) had no available disk"
NO_DEVICES = "cannot allocate all claims"
LOCAL, DYNAMIC = storage_class(), storage_class(provisioner=CSI)
SHARED, ONE_POD = ["ReadWriteMany"], ["ReadWriteOncePod"]


def _claims(*names):
    return [claim(name) for name in names]


def _gce(read_only):
    return {"gcePersistentDisk": {"pdName": "case", "readOnly": read_only}}


def _rbd(*monitors):
    return {"rbd": {"monitors": list(monitors), "image": "case"}}


def _aws(name):
    return {"awsElasticBlockStore": {"volumeID": f"vol-{name}"}}


_EPHEMERAL = {"ephemeral": {"volumeClaimTemplate": {"spec": claim("")["spec"]}}}
_ISCSI = {"iscsi": {"targetPortal": "portal", "iqn": "iqn.2001-04.com.example:case", "lun": 0}}

VOLUMES = {
    "a bound volume decides the node": Case(
        [bound("a", "n3"), bound("b", "n2")],
        [
            (pod("p", "a"), "n3"),
            (pod("q", "a", "b"), "4 node(s) didn't match PersistentVolume's node affinity"),
        ],
    ),
    "claims that cannot be used": Case(
        [
            storage_class(immediate=True),
            claim("unbound"),
            claim("classless", of="missing"),
            claim("deleted", metadata={"deletionTimestamp": "2025-01-01T00:00:00Z"}),
            claim("lost", metadata={"annotations": {BIND_COMPLETED: "yes"}}, volumeName="gone")
            | {"status": {"phase": "Lost"}},
            claim("stranger-v0"),
        ],
        [
            (pod("p", "missing"), 'persistentvolumeclaim "missing" not found'),
            (pod("q", "unbound"), "pod has unbound immediate PersistentVolumeClaims"),
            (pod("r", "classless"), "pod has unbound immediate PersistentVolumeClaims"),
            (pod("s", "deleted"), 'persistentvolumeclaim "deleted" is being deleted'),
            (pod("t", "lost"), 'bound to non-existent persistentvolume "gone"'),
            (pod("early", _EPHEMERAL), "waiting for ephemeral volume controller"),
            (pod("stranger", _EPHEMERAL), "(pod is not owner)"),
        ],
    ),
    "each volume serves one claim, the smallest first": Case(
        [
            LOCAL,
            [volume("big", "n2", 9), volume("small", "n2", 2), volume("far", "n3", 2)],
            [_claims("a", "c", "d"), claim("b", 5)],
        ],
        [
            (pod("p", "a"), "n2"),
            (pod("q", "b"), "n2"),
            (pod("r", "c"), "n3"),
            (pod("s", "d"), NO_MATCH),
        ],
    ),
    "two claims need two volumes on one node": Case(
        [
            LOCAL,
            [volume("x", "n1", 9), volume("y", "n3", 9), volume("z", "b", 1)],
            [claim("a", 5), claim("b", 1)],
        ],
        [(pod("p", "a", "b"), "n3")],
    ),
    "modes, selectors and attribute classes must agree": Case(
        [
            LOCAL,
            volume("block", "n1", volumeMode="Block"),
            volume("gold", "n1", volumeAttributesClassName="gold"),
            volume("plain", "n2"),
            volume("many", "n3", modes=SHARED),
            volume("labelled", "n4", labels={"tier": "1"}),
            claim("many", modes=SHARED),
            claim("picky", selector={"matchLabels": {"tier": "1"}}),
            claim("plain"),
            claim("block", volumeMode="Block"),
        ],
        [
            (pod("p", "many"), "n3"),
            (pod("q", "picky"), "n4"),
            (pod("r", "plain"), "n2"),
            (pod("s", "block"), "n1"),
        ],
    ),
    "a volume kept for a claim is its only choice": Case(
        [LOCAL, volume("free", "n1"), volume("kept", "n3", kept_for="a"), _claims("a", "b", "c")],
        [(pod("p", "b"), "n1"), (pod("q", "c"), NO_MATCH), (pod("r", "a"), "n3")],
    ),
    "pods that share a claim follow its volume": Case(
        [LOCAL, volume("x", "n2"), volume("y", "n3"), claim("a")],
        [(pod("p", "a"), "n2"), (pod("q", "a"), "n2"), (pod("r", "a", only="n3"), "0/")],
    ),
    "provisioning keeps to the allowed topologies": Case(
        [storage_class(provisioner=CSI, zones="b"), volume("x", "n2"), _claims("a", "b", "c")],
        [(pod("p", "a"), "n2"), (pod("q", "b"), "n3"), (pod("r", "c", only="a"), f"2 {NO_MATCH}")],
    ),
    "a selected node is kept": Case(
        [DYNAMIC, claim("a", metadata={"annotations": {SELECTED_NODE: "side-n4"}})],
        [(pod("p", "a"), "n4")],
    ),
    "storage capacity": Case(
        [
            [DYNAMIC, capacity_tracking()],
            [capacity("x", "n1", 100, largest=2), capacity("y", "b", 5), capacity("z", None, 100)],
            [claim("a", 2), claim("b", 5), claim("c", 5), claim("d", 6)],
        ],
        [
            (pod("p", "a"), "n1"),
            (pod("q", "b", "c"), "n3"),
            (pod("r", "d"), f"4 {NO_SPACE}"),
        ],
    ),
    "a node can fail for a bound and for an unbound claim": Case(
        [LOCAL, bound("a", "n1"), volume("x", "n2"), claim("b")],
        [(pod("p", "a", "b"), f"3 {NO_MATCH}, 3 node(s) didn't match PersistentVolume's")],
    ),
    "zone labels": Case(
        [
            bound("b", labels={ZONE: "b__c"}),
            bound("old", labels={"failure-domain.beta.kubernetes.io/zone": "b"}),
            bound("c", labels={ZONE: "c"}),
        ],
        [
            (pod("p", "b"), "n3"),
            (pod("q", "old"), "n3"),
            (pod("r", "c"), "n4"),
            (pod("s", "c", only="a"), "2 node(s) had no available volume zone"),
        ],
    ),
    "ReadWriteOncePod": Case(
        [bound("a", modes=ONE_POD)],
        [
            (pod("p", "a"), "n1"),
            (pod("q", "a"), "4 node(s) unavailable due to PersistentVolumeClaim"),
        ],
    ),
    "inline disks": Case(
        [],
        [
            (pod("read", _gce(True)), "n1"),
            (pod("read-too", _gce(True)), "n1"),
            (pod("write", _gce(False)), "n2"),
            (pod("late", _gce(True), only="n2"), f"1 {NO_DISK}"),
            (pod("rbd", _rbd("m1", "m2")), "n1"),
            (pod("rbd-apart", _rbd("m3")), "n1"),
            (pod("rbd-same", _rbd("m2", "m4")), "n2"),
            (pod("iscsi", _ISCSI), "n1"),
            (pod("iscsi-too", _ISCSI), "n2"),
        ],
    ),
    "limits count each volume once": Case(
        [
            [limit("n1", 2), limit("n2", 0), DYNAMIC, claim("new")],
            [bound("a"), bound("b"), bound("c"), pod("old", "a", on="n1")],
            bound("alias", csi={"driver": CSI, "volumeHandle": "a"}),
        ],
        [
            (pod("p", "a", "b"), "n1"),
            (pod("q", "alias"), "n1"),
            (pod("r", "c"), "n3"),
            (pod("s", "new", only="a"), f"2 {TOO_MANY}"),
        ],
    ),
    "limits count attachments that no pod uses": Case(
        [limit("n1", 1), bound("a"), bound("b"), attachment("a", "n1")],
        [(pod("p", "b"), "n2")],
    ),
    "limits count volumes of in-tree plugins": Case(
        [limit("n1", 2, "ebs.csi.aws.com"), bound("a", **_aws("a"))],
        [
            (pod("p", "a"), "n1"),
            (pod("q", _aws("b")), "n1"),
            (pod("r", _aws("c")), "n2"),
            (pod("s", _aws("c"), only="a"), f"1 {TOO_MANY}, 1 {NO_DISK}"),
        ],
    ),
}

GPU = device_class()
_MODELS = [
    devices("n1", device("d0", "16Gi", "1.2.3", model="t4", cores=8, fast=False)),
    devices("n2", device("d0", "40Gi", "1.10.0-rc.1", model="A100", cores=64, fast=True)),
    devices("n3", device("d0", "80Gi", "1.10.0", model="H100", cores=128, fast=True, extra=1)),
]
_PAIRS = [
    devices("n1", device("d0", numa=0), device("d1", numa=1), device("d2")),
    devices("n2", device("d0", numa=0), device("d1", numa=1), device("d2", numa=1)),
]


def _config(name, **fields):
    return {"opaque": {"driver": GPUS, "parameters": {"name": name}}, **fields}


def _in_turn(objects, *wanted):
    """Each of `wanted` is a claim's requests, then what becomes of its pod."""
    claims = [device_claim(f"c{n}", *each[:-1]) for n, each in enumerate(wanted)]
    steps = [(pod(f"p{n}", claims=[f"c{n}"]), each[-1]) for n, each in enumerate(wanted)]
    return Case([GPU, objects, claims], steps)


DEVICES = {
    "each device serves one claim": _in_turn(
        [devices("n2", "d0", "d1", "d2"), devices("n3", "d0", "d1")],
        (want(2), "n2"),
        (want(2), "n3"),
        (want(2), f"4 {NO_DEVICES}"),
        (want(1), "n2"),
    ),
    "devices of a zone, and of every node": _in_turn(
        [devices("b", device("d0", zonal=True)), devices(None, device("d0", zonal=False))],
        (want(1, attribute("zonal")), "n3"),
        (want(), "n1"),
        (want(), NO_DEVICES),
    ),
    "only a pool's newest generation counts": _in_turn(
        [
            devices("n1", "d0", "d1", name="old", pool="p"),
            devices("n1", "d2", pool="p", generation=2),
        ],
        (want(2), NO_DEVICES),
        (want(), "n1"),
    ),
    "All takes every match, and needs them free": _in_turn(
        [devices("n1", "d0", "d1"), devices("n3", "d0", "d1", "d2")],
        (want(), "n1"),
        (want("All"), "n3"),
        (want("All"), f"4 {NO_DEVICES}"),
    ),
    "admin access neither needs nor takes a device": _in_turn(
        [devices("n2", "d0")],
        (want(adminAccess=True), "n2"),
        (want(), "n2"),
        (want("All", adminAccess=True), "n2"),
    ),
    "alternatives are tried in order": _in_turn(
        [devices("n1", "d0", "d1", "d2")],
        ([want(4), want(2), want(1)], "n1"),
        ([want(2), want(1)], "n1"),
        ([want(2), want(1)], NO_DEVICES),
    ),
    "an early choice is taken back": _in_turn(
        [devices("n1", device("d0", big=True), device("d1", big=False))],
        (want(), want(1, attribute("big")), "n1"),
    ),
    "a class must exist": _in_turn(
        [], (want(of="missing"), "request r0: device class case-missing does not exist")
    ),
    "an attribute must match across devices": Case(
        [GPU, _PAIRS, [device_claim(name, want(), want(), match="numa") for name in "ab"]],
        [(pod("p", claims="a"), "n2"), (pod("q", claims="b"), NO_DEVICES)],
    ),
    "a constraint covers only its requests": Case(
        [
            [GPU, _PAIRS],
            device_claim(
                "a",
                want(),
                [want(2)],
                constraints=[{"matchAttribute": f"{GPUS}/numa", "requests": ["r1"]}],
            ),
        ],
        [(pod("p", claims="a"), "n2")],
    ),
    "a pod's claims are solved together": Case(
        [GPU, devices("n1", "d0"), devices("n2", "d0", "d1"), device_claim("a"), device_claim("b")],
        [(pod("p", claims="ab"), "n2")],
    ),
    "pods that share a claim share its node": Case(
        [GPU, devices("n2", "d0"), devices("n3", "d0"), device_claim("a")],
        [
            (pod("p", claims="a"), "n2"),
            (pod("q", claims="a"), "n2"),
            (pod("r", claims="a", only="b"), "1 resourceclaim not available on the node"),
        ],
    ),
    "an earlier allocation is honoured": Case(
        [
            GPU,
            devices("n1", "d0"),
            devices("n3", "d0"),
            allocated("a", "n3", "d0"),
            device_claim("b"),
        ],
        [(pod("p", claims="b", only="b"), NO_DEVICES), (pod("q", claims="a"), "n3")],
    ),
    "a class's configuration covers its requests": _in_turn(
        [device_class("set", config=[_config("x"), _config("y")]), devices("n1", *"abcdef")],
        (want(of="set"), "n1"),
        (want(of="set"), want(), want(of="set"), "n1"),
    ),
    "configuration is copied to the allocation": Case(
        [
            [device_class(config=[_config("class")]), devices("n1", "d0", "d1")],
            device_claim(
                "a",
                want(),
                [want(2), want(1)],
                config=[_config(name, requests=[name]) for name in ("r0", "r1/s0", "r1/s1", "r1")]
                + [_config("all")],
            ),
        ],
        [(pod("p", claims="a"), "n1")],
    ),
    "a volume and a device together": Case(
        [
            [GPU, devices("n1", "d0"), devices("n3", "d0"), device_claim("b")],
            [LOCAL, volume("x", "b"), claim("a")],
        ],
        [(pod("p", "a", claims="b"), "n3")],
    ),
}

_EXPRESSIONS = {
    f"{attribute('model')} == 'A100'": "n2",
    f"{attribute('model')}.lowerAscii().matches('^h[0-9]+$')": "n3",
    f"{attribute('cores')} > 8 && {attribute('fast')}": "n2",
    f"{attribute('model')} in ['x', 'y']": NO_DEVICES,
    f"{MEMORY}.compareTo(quantity('41Gi')) >= 0": "n3",
    f"{MEMORY} == quantity('40960Mi')": "n2",
    f"{MEMORY}.sub(quantity('16Gi')).isGreaterThan(quantity('0'))": "n2",
    f"{MEMORY}.add(1).asInteger() == 85899345921": "n3",
    f"sign({MEMORY}.sub(quantity('17Gi'))) == 1 && isQuantity('1k') && !isQuantity('1K')": "n2",
    f"{attribute('firmware')}.isGreaterThan(semver('1.9.0'))": "n2",
    f"!{attribute('firmware')}.isLessThan(semver('v1.10', true))": "n3",
    f"{attribute('firmware')}.minor() == 10 && isSemver('1.0.0') && !isSemver('1.0')": "n2",
    f"has({attribute('extra')})": "n3",
    f"{attribute('?extra')}.orValue(0) == 1": "n3",
    f"'extra' in device.attributes['{GPUS}']": "n3",
    "!has(device.attributes['other.example.com'].model)": "n1",
    "'other.example.com' in device.attributes": NO_DEVICES,
    f"cel.bind(gpu, device.attributes['{GPUS}'], gpu.cores == 64)": "n2",
    f"device.attributes['{GPUS}'].exists(name, name.startsWith('ext'))": "n3",
}
SELECTORS = {
    expression: _in_turn(_MODELS, (want(1, expression), outcome))
    for expression, outcome in _EXPRESSIONS.items()
}

SERVING = device_class(extendedResourceName=GPU_LIMIT)
_TOLERANT = want(tolerations=[{"key": "broken", "operator": "Exists"}])
NVIDIA = {
    "partitions draw on their GPU's counters": _in_turn(
        [mig("n1", "g0"), mig("n2", "g0")],
        (part("quarter"), "n1"),
        (part("whole"), "n2"),
        (part("half"), "n1"),
        (part("half"), NO_DEVICES),
        (part("quarter"), "n1"),
    ),
    "partitions of one claim make way for each other": _in_turn(
        [mig("n1", "g0", "g1")],
        (part("quarter", 2), part("half"), part("whole"), "n1"),
        (want(), NO_DEVICES),
    ),
    "overlapping partitions cannot all be had": _in_turn(
        [mig("n1", "g0")], (want(5), NO_DEVICES), (part("half", "All"), "n1")
    ),
    "a rule takes a device out of service": _in_turn(
        [devices("n1", "d0", "d1"), devices("n2", "d0"), taint_rule(device="d0")],
        (want(), "n1"),
        (want(), NO_DEVICES),
        (_TOLERANT, "n1"),
    ),
    "a rule picks a pool, or by CEL": _in_turn(
        [
            _MODELS,
            taint_rule("a", pool="n1"),
            taint_rule("b", selectors=[{"cel": {"expression": f"{attribute('cores')} == 64"}}]),
            taint_rule("c", deviceClassName="case-absent"),
        ],
        (want(), "n3"),
        (want(), NO_DEVICES),
    ),
    "a class serves limits, beside claims": Case(
        [SERVING, devices("n1", "d0", "d1"), devices("n2", "d0", "d1"), device_claim("a")],
        [(pod("p", claims="a"), "n1"), (pod("q", gpus=2), "n2"), (pod("r", gpus=1), "n1")],
    ),
    "each container has a request, and a pod may have a claim too": Case(
        [SERVING, devices("n1", "d0", "d1", "d2"), devices("n2", *"abcd"), device_claim("a")],
        [(pod("p", claims="a", containers=[container("x", 2, "1m"), container("y", 1)]), "n2")],
    ),
}

CASES = VOLUMES | DEVICES | SELECTORS | NVIDIA
