"""Manifests for volumes and devices.

Names that are global start with `case`, or with `side` for nodes, so that one cluster can hold
many cases for two schedulers once those words are replaced.
"""

from moorage.objects.node import HOSTNAME, ZONE
from moorage.objects.storage import BIND_COMPLETED
from moorage.sandbox.nodes import pretend_node
from tests.support import manifests

ZONES = {"n1": "a", "n2": "a", "n3": "b", "n4": None}
CSI = "case.csi.example.com"
GPUS = "case.gpu.example.com"
GPU_LIMIT = "case.example.com/gpu"
NO_PROVISIONER = "kubernetes.io/no-provisioner"


def _manifest(version, kind, name, namespaced=False, metadata=None, **fields):
    place = {"name": name, "namespace": "case"} if namespaced else {"name": f"case-{name}"}
    return {"apiVersion": version, "kind": kind, "metadata": place | (metadata or {}), **fields}


def _given(**fields):
    return {name: value for name, value in fields.items() if value is not None}


def node(name, zone=None, cpu="10000"):
    labels = _given(group="side", **{ZONE: zone})
    return pretend_node(f"side-{name}", {"cpu": cpu, "memory": "100Ti", "pods": "9999"}, labels)


def nodes():
    return [node(name, zone) for name, zone in ZONES.items()]


def _label(place):
    """A place is a node or a zone."""
    return (HOSTNAME, f"side-{place}") if place.startswith("n") else (ZONE, place)


def selector(place):
    key, value = _label(place)
    rule = {"key": key, "operator": "In", "values": [value]}
    return {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}


def container(name="main", gpus=None, cpu=None, resource=GPU_LIMIT, **fields):
    limits = {resource: str(gpus)} if gpus else {}
    resources = {"requests": _given(cpu=cpu) | limits, "limits": limits}
    return {"name": name, "image": "pause", "resources": resources, **fields}


def pod(name, *volumes, claims=(), only=None, on=None, cpu=None, gpus=None, metadata=None, **spec):
    """It prefers n1 to n2, and so on. A volume is a claim's name, or a source."""
    sources = [
        {"persistentVolumeClaim": {"claimName": each}} if isinstance(each, str) else each
        for each in volumes
    ]
    preferred = [
        {"weight": 100 - 30 * rank, "preference": selector(each)["nodeSelectorTerms"][0]}
        for rank, each in enumerate(ZONES)
    ]
    spec = {
        "schedulerName": "side",
        "containers": [container(gpus=gpus, cpu=cpu)],
        "nodeSelector": dict([_label(only)] if only else [], group="side"),
        "affinity": {
            "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}
        },
        "volumes": [{"name": f"v{number}", **each} for number, each in enumerate(sources)],
        "resourceClaims": [
            {"name": each, "resourceClaimName": each} if isinstance(each, str) else each
            for each in claims
        ],
        **_given(nodeName=on and f"side-{on}"),
        **spec,
    }
    return manifests.pod(name, meta={"namespace": "case", **(metadata or {})}, **spec)


def storage_class(name="disks", provisioner=NO_PROVISIONER, zones=None, immediate=False):
    allowed = zones and [{"matchLabelExpressions": [{"key": ZONE, "values": list(zones)}]}]
    return _manifest(
        "storage.k8s.io/v1",
        "StorageClass",
        name,
        provisioner=provisioner,
        volumeBindingMode="Immediate" if immediate else "WaitForFirstConsumer",
        **_given(allowedTopologies=allowed),
    )


def volume(name, place=None, gi=1, *, of="disks", modes=None, labels=None, kept_for=None, **spec):
    if "awsElasticBlockStore" not in spec:
        spec.setdefault("csi", {"driver": CSI, "volumeHandle": name})
    spec |= _given(
        capacity={"storage": f"{gi}Gi"},
        accessModes=modes or ["ReadWriteOnce"],
        storageClassName=f"case-{of}",
        nodeAffinity=place and {"required": selector(place)},
        claimRef=kept_for and {"namespace": "case", "name": kept_for},
    )
    metadata, status = {"labels": labels or {}}, {"phase": "Available"}
    return _manifest("v1", "PersistentVolume", name, False, metadata, spec=spec, status=status)


def claim(name, gi=1, *, of="disks", modes=None, metadata=None, **spec):
    spec |= {
        "accessModes": modes or ["ReadWriteOnce"],
        "resources": {"requests": {"storage": f"{gi}Gi"}},
        "storageClassName": f"case-{of}",
    }
    return _manifest("v1", "PersistentVolumeClaim", name, True, metadata, spec=spec)


def bound(name, place=None, modes=None, **keywords):
    """A volume, and the claim of that name that is bound to it."""
    metadata = {"annotations": {BIND_COMPLETED: "yes"}}
    return [
        volume(name, place, modes=modes, kept_for=name, **keywords),
        claim(name, modes=modes, metadata=metadata, volumeName=f"case-{name}"),
    ]


def capacity_tracking():
    metadata, spec = {"name": CSI}, {"storageCapacity": True}
    return _manifest("storage.k8s.io/v1", "CSIDriver", "", False, metadata, spec=spec)


def capacity(name, place, gi, *, of="disks", largest=None):
    fields = _given(
        storageClassName=f"case-{of}",
        nodeTopology=place and {"matchLabels": dict([_label(place)])},
        capacity=f"{gi}Gi",
        maximumVolumeSize=largest and f"{largest}Gi",
    )
    return _manifest("storage.k8s.io/v1", "CSIStorageCapacity", name, True, **fields)


def limit(node_name, count, driver=CSI):
    spec = {"drivers": [{"name": driver, "nodeID": "id", "allocatable": {"count": count}}]}
    metadata = {"name": f"side-{node_name}"}
    return _manifest("storage.k8s.io/v1", "CSINode", "", False, metadata, spec=spec)


def attachment(volume_name, node_name):
    source = {"persistentVolumeName": f"case-{volume_name}"}
    spec = {"attacher": CSI, "nodeName": f"side-{node_name}", "source": source}
    return _manifest("storage.k8s.io/v1", "VolumeAttachment", volume_name, spec=spec)


def _selectors(expressions):
    return [{"cel": {"expression": each}} for each in expressions]


def device_class(name="gpu", *expressions, **spec):
    spec["selectors"] = _selectors(expressions or [f'device.driver == "{GPUS}"'])
    return _manifest("resource.k8s.io/v1", "DeviceClass", name, spec=spec)


def device(name, memory=None, version=None, **attributes):
    kinds = {bool: "bool", int: "int", str: "string"}
    typed = {key: {kinds[type(value)]: value} for key, value in attributes.items()}
    return {
        "name": name,
        "attributes": typed | _given(firmware=version and {"version": version}),
        "capacity": _given(memory=memory and {"value": memory}),
    }


def devices(place, *listed, name=None, pool=None, generation=1, slices=1, **more):
    """A slice for a node, a zone, or with None for all nodes. A device may be just a name."""
    reach = {"allNodes": True}
    if place:
        on_node = place.startswith("n")
        reach = {"nodeName": f"side-{place}"} if on_node else {"nodeSelector": selector(place)}
    name = name or place or "all"
    spec = {
        "driver": GPUS,
        "pool": {"name": pool or name, "generation": generation, "resourceSliceCount": slices},
        "devices": [device(each) if isinstance(each, str) else each for each in listed],
        **reach,
        **more,
    }
    return _manifest("resource.k8s.io/v1", "ResourceSlice", name, spec=spec)


def _counters(amounts):
    return {name: {"value": str(amount)} for name, amount in amounts.items()}


def partitioned(*gpus):
    """The counters and devices of GPUs that are each offered whole, in halves and in quarters."""
    counters, partitions = [], []
    for gpu in gpus:
        slices = [f"slice-{n}" for n in range(4)]
        everything = {"memory": "80Gi"} | dict.fromkeys(slices, 1)
        counters.append({"name": gpu, "counters": _counters(everything)})
        for size, width in (("whole", 4), ("half", 2), ("quarter", 1)):
            for start in range(0, 4, width):
                used = {"memory": f"{20 * width}Gi"} | dict.fromkeys(slices[start:][:width], 1)
                consumes = [{"counterSet": gpu, "counters": _counters(used)}]
                partition = device(f"{gpu}-{size}-{start}", size=size, parent=gpu)
                partitions.append(partition | {"consumesCounters": consumes})
    return counters, partitions


def mig(place, *gpus):
    """In one slice, as Kubernetes 1.34 wants it."""
    counters, partitions = partitioned(*gpus)
    return devices(place, *partitions, sharedCounters=counters)


def part(size, count=1):
    return want(count, f"{attribute('size')} == '{size}'")


def taint_rule(name="rule", effect="NoSchedule", **selector):
    spec = {"deviceSelector": {"driver": GPUS, **selector}}
    spec["taint"] = {"key": "broken", "effect": effect}
    return _manifest("resource.k8s.io/v1alpha3", "DeviceTaintRule", name, spec=spec)


def want(count=1, *expressions, of="gpu", **fields):
    """`count` may be "All"."""
    amount = {"allocationMode": "All"} if count == "All" else {"count": count}
    return {"deviceClassName": f"case-{of}", "selectors": _selectors(expressions)} | amount | fields


def device_claim(name, *wants, match=None, metadata=None, **fields):
    """Its requests are r0, r1 and so on. A list of wants is a `firstAvailable` of s0, s1..."""
    requests = [
        {"name": f"r{number}", "exactly": each}
        if isinstance(each, dict)
        else {
            "name": f"r{number}",
            "firstAvailable": [{"name": f"s{n}", **one} for n, one in enumerate(each)],
        }
        for number, each in enumerate(wants or [want()])
    ]
    constraints = [{"matchAttribute": f"{GPUS}/{match}"}] if match else []
    spec = {"devices": {"requests": requests, "constraints": constraints, **fields}}
    return _manifest("resource.k8s.io/v1", "ResourceClaim", name, True, metadata, spec=spec)


def allocated(name, node_name, device_name, consumers=()):
    result = {"request": "r0", "driver": GPUS, "pool": node_name, "device": device_name}
    status = {
        "allocation": {"devices": {"results": [result]}, "nodeSelector": selector(node_name)},
        "reservedFor": [{"resource": "pods", "name": each, "uid": each} for each in consumers],
    }
    finalizers = {"finalizers": ["resource.kubernetes.io/delete-protection"]}
    return device_claim(name, metadata=finalizers) | {"status": status}


def attribute(name):
    return f'device.attributes["{GPUS}"].{name}'


MEMORY = f'device.capacity["{GPUS}"].memory'


def flatten(*manifests):
    for each in manifests:
        if isinstance(each, dict):
            yield each
        else:
            yield from flatten(*each)


def gang(*pods, name="gang"):
    label = {"labels": {"scheduling.x-k8s.io/pod-group": name}}
    spec = {"minMember": len(pods)}
    group = _manifest("scheduling.x-k8s.io/v1alpha1", "PodGroup", name, True, spec=spec)
    return [group, *(each | {"metadata": each["metadata"] | label} for each in pods)]
