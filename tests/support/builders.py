"""Small typed objects for engine tests."""

import json
from datetime import UTC, datetime

import msgspec

from moorage.jobs.conventions.coscheduling import CoschedulingPodGroup
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.queues import read_queues
from tests.support import manifests

START = 1_700_000_000
GPU = "nvidia.com/gpu"


def stamp(seconds):
    return datetime.fromtimestamp(START + seconds, UTC).isoformat()


def _amounts(cpu, memory, gpu):
    amounts = {"cpu": cpu, "memory": memory, GPU: gpu}
    return {name: str(amount) for name, amount in amounts.items() if amount is not None}


def node(name, cpu=4, memory="16Gi", gpu=None, pods=110, labels=None, images=(), **spec):
    manifest = manifests.node(name, labels=labels, spec=spec)
    allocatable = _amounts(cpu, memory, gpu) | {"pods": str(pods)}
    manifest["status"] = {"allocatable": allocatable, "images": list(images)}
    return msgspec.convert(manifest, Node)


def pod(
    name,
    cpu=1,
    memory=None,
    gpu=None,
    *,
    on="",
    at=0,
    namespace="default",
    labels=None,
    annotations=None,
    owner=None,
    meta=None,
    status=None,
    **spec,
):
    """`on` is its node, `at` its age in seconds after START. Other keywords go in its spec."""
    metadata = {
        "namespace": namespace,
        "uid": f"uid-{name}",
        "creationTimestamp": stamp(at),
        "labels": labels or {},
        "annotations": annotations or {},
        "ownerReferences": [{"kind": owner, "name": "owner", "controller": True}] if owner else [],
    }
    container = {"name": "main", "resources": {"requests": _amounts(cpu, memory, gpu)}}
    status = ({"phase": "Running", "startTime": stamp(at)} if on else {}) | (status or {})
    spec = {"containers": [container], "nodeName": on, **spec}
    manifest = manifests.pod(name, meta=metadata | (meta or {}), status=status, **spec)
    return msgspec.convert(manifest, Pod)


def make(kind, name, namespace="default", labels=None, annotations=None, **fields):
    metadata = {"name": name, "labels": labels or {}, "annotations": annotations or {}}
    if kind.NAMESPACED:
        metadata["namespace"] = namespace
    return msgspec.convert({"metadata": metadata, **fields}, kind)


def pod_group(name, size, annotations=None):
    return make(CoschedulingPodGroup, name, annotations=annotations, spec={"minMember": size})


def members(group, count, labels=None, on=(), **keywords):
    labels = {"scheduling.x-k8s.io/pod-group": group, **(labels or {})}
    return [
        pod(f"{group}-{index}", labels=labels, on=on[index] if on else "", **keywords)
        for index in range(count)
    ]


def task_group_member(name, app, role, groups, policy="", labels=None, **keywords):
    """`groups` maps each role to its minimum and the cpu of one member."""
    declared = [
        {"name": each, "minMember": count, "minResource": {"cpu": str(cpu)}}
        for each, (count, cpu) in groups.items()
    ]
    annotations = {
        "yunikorn.apache.org/task-group-name": role,
        "yunikorn.apache.org/task-groups": json.dumps(declared) if groups else "",
        "yunikorn.apache.org/schedulingPolicyParameters": policy,
    }
    labels = {"applicationId": app, **(labels or {})}
    return pod(name, labels=labels, annotations=annotations, **keywords)


def queues(*children, properties=None, **partition):
    root = {"name": "root", "submitacl": "*", "queues": list(children), "properties": properties}
    document = {"partitions": [{"name": "default", "queues": [root], **partition}]}
    return read_queues(json.dumps(document), "queues.yaml")


def in_queue(queue, app=None):
    return {"queue": f"root.{queue}", "applicationId": app or queue}
